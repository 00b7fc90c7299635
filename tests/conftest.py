import jax
import pytest

# Importing these scripts for doctests would run them, and change JAX's settings for other tests.
collect_ignore = ["solver/on_four_devices.py", "solver/as_on_a_gpu.py"]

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
