"""SciPy matrices as training rows and as rows to predict."""

from typing import Any

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Float

from jaxkern.kernels.base import Columns, Kernel, Mapped
from jaxkern.kernels.initialize import initialize

# Entries that are made dense at once.
_PART = 2**23


def is_wide(X: Any) -> bool:
    """Whether `X` is sparse and better left so. Dense products are some 30 times faster a term."""
    if not scipy.sparse.issparse(X):
        return False
    n_rows, width = X.shape
    return width > np.clip(32 * X.nnz / max(n_rows, 1), 512, 4096)


def dense(X: Any) -> np.ndarray:
    return X.toarray() if scipy.sparse.issparse(X) else X


def dense_parts(X: Any) -> Any:
    """The rows of `X` as dense arrays of a bounded size."""
    step = max(256, _PART // X.shape[1]) if scipy.sparse.issparse(X) else len(X)
    return (dense(X[start : start + step]) for start in range(0, X.shape[0], step))


def row_numbers(start: int, stop: int) -> Float[np.ndarray, "n 1"]:
    """The points of a kernel that looks its rows up."""
    return np.arange(start, stop, dtype=float)[:, None]


def mean_squares(
    X: Any, centre: Float[np.ndarray, " d"], share: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " d"]:
    """Each column's weighted mean of `(X − centre)²`, in which a large offset does not cancel."""
    entries = scipy.sparse.coo_array(X, copy=True)
    entries.sum_duplicates()
    columns, shares, width = entries.col, share[entries.row], X.shape[1]
    filled = np.bincount(columns, shares * (entries.data - centre[columns]) ** 2, width)
    # Counting makes the share of zeros exact where there are none.
    full = np.bincount(columns, shares > 0, width) == np.count_nonzero(share)
    zeros = np.where(full, 0, 1 - np.bincount(columns, shares, width)).clip(0)
    return filled + zeros * centre**2


def initialize_wide(kernel: Kernel, X: Any, weights: Float[np.ndarray, " n"]) -> Kernel:
    """`initialize`, on a few dense rows that stand for all."""
    share = weights / weights.sum()
    if any(isinstance(node, Mapped) and not isinstance(node, Columns) for node in kernel.walk()):
        rows = dense(X[np.random.default_rng(0).choice(len(share), 256, p=share)])
    else:
        # These two have every column's mean and variance, which is all that lengths depend on.
        mean = share @ X
        deviation = np.sqrt(mean_squares(X, mean, share))
        rows = np.stack([mean - deviation, mean + deviation])
    with jax.enable_x64(True):
        return initialize(kernel, rows)
