import types

import jax
import numpy as np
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


@pytest.fixture
def table():
    """Rows of four features, with a target of each kind. One width keeps compilations few."""
    random = np.random.default_rng(0)
    X = random.normal(size=(150, 4))
    target = np.sin(X[:, 0]) + X[:, 1] + 0.3 * random.normal(size=150)
    return types.SimpleNamespace(
        X=X,
        target=target,
        two=(target > 0).astype(int),
        three=np.array(["low", "mid", "high"])[np.digitize(target, [-0.5, 0.5])],
        weights=random.uniform(0.5, 2, 150),
        new=random.normal(size=(30, 4)),
    )
