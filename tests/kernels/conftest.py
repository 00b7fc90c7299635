import jax
import pytest


@pytest.fixture(autouse=True)
def _quick_compilation():
    """These tests compile hundreds of small programs, and run each only once or twice."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, True)
    yield
    jax.config.update(name, before)
