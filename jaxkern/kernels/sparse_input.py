"""Sparse input on the host: when to make it dense, and what to do when it is too wide for that.

A narrow matrix is made dense, since dense products are faster. A wide one stays sparse: its kernel
is initialized from the columns' moments here, and evaluated by `sparse_rows.SparseRows`.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxkern.kernels.base import (
    Columns,
    Kernel,
    Mapped,
)
from jaxkern.kernels.initialize import initialize

Sparse: TypeAlias = sparse.sparray | sparse.spmatrix
# A NumPy array or a SciPy sparse matrix. `issparse` tells them apart, but does not narrow a union.
Matrix: TypeAlias = Any

# The most entries that are made dense at once.
PART = 2**22


def is_wide(X: Matrix, weights: np.ndarray | None = None) -> bool:
    """Whether `X` is sparse and should stay so. Per entry, dense products are 30 times faster."""
    if not sparse.issparse(X):
        return False
    n_rows, width = X.shape
    if weights is None:
        per_row = X.nnz / max(n_rows, 1)
    else:
        per_row = np.average(np.diff(X.tocsr().indptr), weights=weights)
    return bool(width > np.clip(32 * per_row, 512, 4096))


def dense(X: Matrix) -> np.ndarray:
    """A sparse matrix as an array. Other input is unchanged."""
    return X.toarray() if sparse.issparse(X) else X


def dense_parts(X: Matrix) -> Iterator[Float[np.ndarray, "k d"]]:
    """The rows of `X` as dense float64 arrays. Those that are copies have a bounded size."""
    ready = isinstance(X, np.ndarray) and X.dtype == float and X.flags.c_contiguous
    step = len(X) if ready else max(256, PART // X.shape[1])
    for start in range(0, X.shape[0], step):
        yield np.ascontiguousarray(dense(X[start : start + step]), float)


def canonical(X: Sparse) -> sparse.csr_array:
    """A CSR copy with sorted indices and no duplicates, in which NaN has become zero."""
    rows = sparse.csr_array(X, dtype=float, copy=True)
    rows.sum_duplicates()
    rows.data[np.isnan(rows.data)] = 0
    rows.eliminate_zeros()
    return rows


def row_numbers(start: int, stop: int) -> Float[np.ndarray, "n 1"]:
    """Row numbers in one column: the points that `SparseRows` and `Precomputed` take."""
    return np.arange(start, stop, dtype=float)[:, None]


def mean_squares(
    X: Sparse, centre: Float[np.ndarray, " d"], share: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " d"]:
    """Each column's weighted mean of `(X − centre)²`, in which a large offset does not cancel."""
    entries = sparse.coo_array(X, copy=True)
    entries.sum_duplicates()
    columns, shares, width = entries.col, share[entries.row], X.shape[1]
    filled = np.bincount(columns, shares * (entries.data - centre[columns]) ** 2, width)
    # A column without zeros must get a share of exactly 0, which 1 − Σ shares would not be.
    full = np.bincount(columns, shares > 0, width) == np.count_nonzero(share)
    zeros = np.where(full, 0, 1 - np.bincount(columns, shares, width)).clip(0)
    return filled + zeros * centre**2


def initialize_wide(kernel: Kernel, X: Sparse, weights: Float[np.ndarray, " n"]) -> Kernel:
    """`initialize` for a wide matrix, from its columns' moments or from a dense sample."""
    share = weights / weights.sum()
    if any(isinstance(node, Mapped) and not isinstance(node, Columns) for node in kernel.walk()):
        rows = dense(X[np.random.default_rng(0).choice(len(share), 256, p=share)])
    else:
        # Lengths depend only on each column's mean and variance. These two rows have the same.
        mean = share @ X
        deviation = np.sqrt(mean_squares(X, mean, share))
        rows = np.stack([mean - deviation, mean + deviation])
    with jax.enable_x64(True):
        return initialize(kernel, rows)


def copyable_rows(weights: Float[np.ndarray, " n"], n_features: int) -> np.ndarray:
    """The rows with weight, or as many drawn from them as can be copied at once."""
    rows, most = np.flatnonzero(weights), max(PART // n_features, 4096)
    if len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
