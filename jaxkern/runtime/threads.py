"""Independent batches side by side, in threads, since compiled code releases the GIL."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

import jax
import joblib
import threadpoolctl

Item = TypeVar("Item")
Result = TypeVar("Result")

_worker = threading.local()
# joblib reads the container's quota from files, so it is asked once.
_cores = functools.cache(joblib.cpu_count)


class _SerialBlas:
    """A context in which BLAS has one thread. For work that mixes small products with XLA's calls.

    Between two products, BLAS's other threads would spin on the cores that XLA needs.
    The setting is the whole process's, so the last of several threads to leave restores it.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    @functools.cached_property
    def _libraries(self) -> threadpoolctl.ThreadpoolController:
        return threadpoolctl.ThreadpoolController().select(user_api="blas")

    @contextlib.contextmanager
    def __call__(self, wanted: bool = True) -> Iterator[None]:
        if not wanted:
            yield
            return
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._libraries.limit(limits=1))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


serial_blas = _SerialBlas()


@contextlib.contextmanager
def host_settings() -> Iterator[None]:
    """float64, and no mesh of the caller's, as in a new thread."""
    with jax.enable_x64(True), jax.set_mesh(None):
        yield


def in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], n_jobs: int | None = None
) -> list[Result]:
    """`function` of each item in order, under `host_settings`. An error or Ctrl-C stops them all.

    `n_jobs` counts threads as scikit-learn does, except that None means one per core. Cores
    beyond the process's affinity or its container's quota do not count.
    """
    count = count_threads(len(items), n_jobs)
    if count <= 1:
        with host_settings():
            return [function(item) for item in items]
    cancelled, device = threading.Event(), jax.config.values["jax_default_device"]

    def run(item: Item) -> Result:
        _worker.cancelled = cancelled
        stop_if_cancelled()
        # Threads do not inherit these settings, and programs compiled under others are not reused.
        with host_settings(), jax.default_device(device):
            return function(item)

    pool = ThreadPoolExecutor(count)
    try:
        return list(pool.map(run, items))
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def count_threads(n_items: int, n_jobs: int | None) -> int:
    """The threads that `in_threads` would use here."""
    if n_items <= 1 or hasattr(_worker, "cancelled"):
        return 1
    n_jobs = -1 if n_jobs is None else n_jobs
    return max(1, min(n_items, n_jobs if n_jobs > 0 else _cores() + 1 + n_jobs))


def stop_if_cancelled() -> None:
    """Raise in a thread of `in_threads` whose result is no longer awaited."""
    if hasattr(_worker, "cancelled") and _worker.cancelled.is_set():
        raise CancelledError
