"""Which rows of a table are identical, in any form that an estimator takes."""

import pickle
from collections.abc import Iterator
from typing import Any

import joblib
import numpy as np
import scipy.sparse
from jaxtyping import Int

# Entries that are read at once. The rows may be a mapped file that does not fit in memory.
_PART = 2**20


def first_equal_row(X: Any, rounded: bool = False) -> Int[np.ndarray, " n"]:
    """For each row of an `as_matrix`, the position of the first that equals it.

    Args:
        rounded: Whether to compare in float32, as for a Gram matrix, whose equal rows differ by
            rounding.
    """
    return first_equal(_hashes(X, rounded))


def first_equal(keys: np.ndarray) -> Int[np.ndarray, " n"]:
    """For each key, the position of the first that equals it."""
    _, first, key = np.unique(keys, return_index=True, return_inverse=True)
    return first[key]


def as_matrix(X: Any) -> Any:
    """`X` as a canonical sparse matrix, a matrix of numbers, or a matrix of objects."""
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csr_array(X, copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
        return X
    if hasattr(X, "columns") and hasattr(X, "items"):
        # Column by column, the numbers of a mixed table need not become objects.
        return np.column_stack([_ranks(np.asarray(column)) for _, column in X.items()])
    if not hasattr(X, "shape"):
        numbers = all(np.isscalar(row) or _is_vector(row, X[0]) for row in X)
        text = any(isinstance(row, str | bytes) for row in X)
        X = X if numbers and not text else np.fromiter(X, object, len(X))
    X = np.asarray(X)
    return X.reshape(len(X), -1)


def _is_vector(row: Any, like: Any) -> bool:
    kinds = list | tuple | np.ndarray
    return isinstance(row, kinds) and len(row) == len(like) and all(map(np.isscalar, row))


def _hashes(X: Any, rounded: bool = False) -> Int[np.ndarray, " n"]:
    if scipy.sparse.issparse(X):
        parts = (np.split(each, X.indptr[1:-1]) for each in (X.indices, X.data))
        return np.array([hash((i.tobytes(), v.tobytes())) for i, v in zip(*parts, strict=True)])
    found, step = [], max(1, _PART // max(1, X.shape[1]))
    for start in range(0, len(X), step):
        part = X[start : start + step]
        if part.dtype == object:
            found += [hash(tuple(map(_key, row))) for row in part]
            continue
        if part.dtype.kind == "f":
            # Adding zero gives −0.0 the bits of 0.0.
            part = (part.astype(np.float32) if rounded else part) + 0.0
        found += [hash(row.tobytes()) for row in part]
    return np.array(found)


def _key(value: Any) -> str:
    """Text that is equal for equal values, NaN among them."""
    if value is None or np.isscalar(value):
        return repr(value)
    try:
        return joblib.hash(value)
    except (pickle.PicklingError, TypeError):
        return str(id(value))


def columns(X: Any) -> Iterator[Int[np.ndarray, " n"]]:
    """Each column of an `as_matrix` as ranks. Empty sparse ones are left out."""
    if scipy.sparse.issparse(X):
        X = X.tocsc()
        filled = np.flatnonzero(np.diff(X.indptr))
        yield from (_ranks(X[:, [j]].toarray()[:, 0]) for j in filled)
    else:
        yield from (_ranks(X[:, j]) for j in range(X.shape[1]))


def _ranks(column: np.ndarray) -> Int[np.ndarray, " n"]:
    """Objects get theirs in the order in which they first occur."""
    keys = first_equal_row(column[:, None]) if column.dtype == object else column
    return np.unique(keys, return_inverse=True)[1]
