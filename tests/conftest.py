import jax
import pytest

# Importing this script for doctests would run it, and change JAX's settings for every other test.
collect_ignore = ["solver/on_four_devices.py"]

# JAX leaves the flag out of the key of its compiled programs. Without this context, a test would
# run whichever kind an earlier test had compiled, and so round differently than it does alone.
_QUICK = jax.make_user_context(False)


@pytest.fixture
def quick_compilation():
    """For tests that compile many programs and run each on a few rows."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    # Both are set for all threads, since estimators compile in their own.
    jax.config.update(name, True)
    _QUICK.set_global(True)
    yield
    jax.config.update(name, before)
    _QUICK.set_global(False)
