"""Fit and predict on a sparse matrix of 50,000 columns, beside scikit-learn's SVC.

    python benchmarks/sparse_input.py [--rows 3000] [--on-the-fly]

Rows are synthetic documents: about 110 distinct words each, drawn by Zipf's law, with unit norm.
"""

import argparse
import resource
import time

import numpy as np
import scipy.sparse
from sklearn import svm
from sklearn.preprocessing import normalize

import jaxkern as jk
from jaxkern.kernels import sparse_rows

COLUMNS = 50_000


def documents(n_rows, random):
    rows = np.repeat(
        np.arange(n_rows, dtype=np.int32), random.lognormal(4.5, 0.8, n_rows).astype(int)
    )
    frequency = 1 / np.arange(10, COLUMNS + 10)
    words = random.choice(COLUMNS, len(rows), p=frequency / frequency.sum()).astype(np.int32)
    return normalize(scipy.sparse.csr_array((np.ones(len(rows)), (rows, words)), (n_rows, COLUMNS)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--on-the-fly", action="store_true", help="store no inner products")
    options = parser.parse_args()
    if options.on_the_fly:
        sparse_rows.MAX_STORED = 0
    random = np.random.default_rng(0)
    X, X_test = (documents(options.rows, random) for _ in range(2))
    y = X @ random.normal(size=COLUMNS) > 0
    found = []
    for title, kind in [("jaxkern, first call", jk.SVC), ("jaxkern", jk.SVC), ("LIBSVM", svm.SVC)]:
        began = time.perf_counter()
        model = kind().fit(X, y)
        fitted = time.perf_counter()
        found.append(model.decision_function(X_test))
        print(
            f"{title:20} fit {fitted - began:6.2f} s, predict {time.perf_counter() - fitted:6.2f} s"
        )
    print(f"largest difference {np.ptp(found, axis=0).max():.1e}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"peak memory {peak:.2f} GB; X would take {8e-9 * options.rows * COLUMNS:.1f} GB if dense"
    )
