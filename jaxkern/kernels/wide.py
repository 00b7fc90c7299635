"""Sparse matrices that are too wide to be made dense."""

from typing import Any

import numpy as np
from scipy import sparse


def is_wide(X: Any, weights: np.ndarray | None = None) -> bool:
    """Whether `X` is sparse and better left so. Dense products are some 30 times faster a term."""
    if not sparse.issparse(X):
        return False
    n_rows, width = X.shape
    if weights is None:
        per_row = X.nnz / max(n_rows, 1)
    else:
        per_row = np.average(np.diff(X.tocsr().indptr), weights=weights)
    return bool(width > np.clip(32 * per_row, 512, 4096))


def canonical(X: Any) -> sparse.csr_array:
    """A copy with sorted indices and one entry for each, in which a missing number is zero."""
    rows = sparse.csr_array(X, dtype=float, copy=True)
    rows.sum_duplicates()
    rows.data[np.isnan(rows.data)] = 0
    rows.eliminate_zeros()
    return rows
