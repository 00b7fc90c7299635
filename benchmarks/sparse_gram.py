"""Time and peak memory of a sparse Gram matrix, beside scikit-learn's neighbour graph.

The points are uniform in a square, with about 30 neighbours each. Every measurement has its own
process, whose peak resident memory includes the imports. The time includes compilation.

Usage: python benchmarks/sparse_gram.py [ROWS ...]
"""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

NEIGHBOURS = 30


def ours() -> Callable[[np.ndarray, float], Any]:
    import jax

    from jaxkern import Circular, sparse_gram

    jax.config.update("jax_enable_x64", True)
    return lambda X, sigma: sparse_gram(Circular(sigma), X)


def peer() -> Callable[[np.ndarray, float], Any]:
    from sklearn.neighbors import radius_neighbors_graph

    def build(X: np.ndarray, sigma: float) -> Any:
        K = radius_neighbors_graph(X, sigma, mode="distance", include_self=True)
        u = K.data / sigma
        K.data = 2 / np.pi * (np.arccos(u) - u * np.sqrt(1 - u**2))
        return K

    return build


def measure(load: Callable[[], Any], rows: int) -> str:
    build, X = load(), np.random.default_rng(0).uniform(size=(rows, 2))
    began = time.perf_counter()
    K = build(X, np.sqrt(NEIGHBOURS / (np.pi * rows)))
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e9
    return f"{K.nnz:>11,} non-zeros  sum {K.sum():.6f}  {seconds:5.2f} s  {gigabytes:.2f} GB"


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for rows in map(int, sys.argv[1:] or [50_000, 200_000, 800_000]):
            for name, load in ("jaxkern", ours), ("scikit-learn", peer):
                print(f"{rows:>8,} rows  {name:<12}", pool.submit(measure, load, rows).result())
