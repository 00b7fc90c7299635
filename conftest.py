"""Tests run in JAX's strict modes, and in float64 unless they ask otherwise."""

import os

import jax
import pytest

from jaxkern.runtime.compiling import OPTIONS

# Compiling is most of the suite's time. The pure functions get the estimators' options, which
# halve it, and one thread, since the tests themselves fill the cores.
_FLAGS = OPTIONS | {"xla_cpu_parallel_codegen_split_count": 1}
_GIVEN = os.environ.get("XLA_FLAGS", "")
os.environ["XLA_FLAGS"] = " ".join(
    [_GIVEN]
    + [f"--{name}={str(value).lower()}" for name, value in _FLAGS.items() if name not in _GIVEN]
).strip()
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Set for all threads, and for the processes that tests start.
for _name, _value in [("numpy_rank_promotion", "raise"), ("numpy_dtype_promotion", "strict")]:
    jax.config.update(f"jax_{_name}", _value)
    os.environ[f"JAX_{_name.upper()}"] = _value


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow, full crossings")
    parser.addoption("--jitter", type=int, metavar="SEED", help="disturb the data's last bits")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")
    if (seed := config.getoption("--jitter")) is not None:
        from tests import jitter

        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        jitter.install(patch, seed)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield
