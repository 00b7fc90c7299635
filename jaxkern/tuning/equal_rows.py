"""Which rows of a table are identical, in any form that an estimator takes."""

import pickle
from collections.abc import Iterator
from typing import Any

import joblib
import numpy as np
import scipy.sparse
from jaxtyping import Int

from jaxkern.machines.repeats import row_keys


def first_equal(keys: np.ndarray) -> Int[np.ndarray, " n"]:
    """For each key, the position of the first that equals it."""
    _, first, key = np.unique(keys, return_index=True, return_inverse=True)
    return first[key]


def first_equal_row(X: Any) -> Int[np.ndarray, " n"]:
    """For each row of an `as_numbers`, the position of the first that equals it."""
    return first_equal(row_keys(X)) if X.shape[1] else np.zeros(X.shape[0], int)


def as_numbers(X: Any) -> Any:
    """`X` as a dense or CSR matrix. Text, other objects and a frame's columns become ranks."""
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csr_array(X, copy=True)
        X.sum_duplicates()
        return X
    if hasattr(X, "columns") and hasattr(X, "items"):
        # Column by column, the numbers of a mixed table need not become objects.
        return np.column_stack([_ranks(np.asarray(column)) for _, column in X.items()])
    if not hasattr(X, "shape") and not all(_is_vector(row, X[0]) for row in X):
        X = np.fromiter(X, object, len(X))
    X = np.asarray(X).reshape(len(X), -1)
    return X if X.dtype.kind in "biuf" else np.column_stack(list(columns(X)))


def columns(X: Any, rows: Any = slice(None)) -> Iterator[Int[np.ndarray, " n"]]:
    """Each column of some rows as ranks. Empty sparse ones are left out."""
    if scipy.sparse.issparse(X):
        X = X[rows].tocsc()
        filled = np.flatnonzero(np.diff(X.indptr))
        yield from (_ranks(X[:, [j]].toarray()[:, 0]) for j in filled)
    else:
        yield from (_ranks(X[rows, j]) for j in range(X.shape[1]))


def _is_vector(row: Any, like: Any) -> bool:
    kinds = list | tuple | np.ndarray
    return isinstance(row, kinds) and len(row) == len(like) and all(map(np.isscalar, row))


def _ranks(column: np.ndarray) -> Int[np.ndarray, " n"]:
    """Objects get theirs in the order in which they first occur."""
    if column.dtype != object:
        return np.unique(column, return_inverse=True)[1]
    seen: dict[str, int] = {}
    return np.array([seen.setdefault(_key(value), len(seen)) for value in column])


def _key(value: Any) -> str:
    """Text that is equal for equal values, NaN among them."""
    if value is None or np.isscalar(value):
        return repr(value)
    try:
        return joblib.hash(value)
    except (pickle.PicklingError, TypeError):
        return str(id(value))
