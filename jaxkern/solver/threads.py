"""Independent solves side by side. Compiled code releases the GIL, so threads are enough."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

import jax
import joblib

Item = TypeVar("Item")
Result = TypeVar("Result")

_worker = threading.local()


def in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], n_jobs: int | None = None
) -> list[Result]:
    """`function` of each item, in float64, in order. An error or Ctrl-C stops all of them.

    `n_jobs` counts threads as scikit-learn does, except that None means one per core. Cores
    beyond the process's affinity or its container's quota do not count.
    """
    n_jobs = -1 if n_jobs is None else n_jobs
    count = min(len(items), n_jobs if n_jobs > 0 else joblib.cpu_count() + 1 + n_jobs)
    if count <= 1 or hasattr(_worker, "cancelled"):
        # A caller's mesh is set aside, as it is in a new thread.
        with jax.enable_x64(True), jax.set_mesh(None):
            return [function(item) for item in items]
    cancelled, device = threading.Event(), jax.config.values["jax_default_device"]

    def run(item: Item) -> Result:
        _worker.cancelled = cancelled
        stop_if_cancelled()
        # Threads do not inherit these settings, and programs compiled under others are not reused.
        with jax.enable_x64(True), jax.set_mesh(None), jax.default_device(device):
            return function(item)

    pool = ThreadPoolExecutor(count)
    try:
        return list(pool.map(run, items))
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def stop_if_cancelled() -> None:
    """Raise in a thread of `in_threads` whose result is no longer awaited."""
    if hasattr(_worker, "cancelled") and _worker.cancelled.is_set():
        raise CancelledError
