"""Rows that are copies of one another.

A copy among the training rows gives a validation row's target away, so that memorising wins.
Copies must therefore stay in one fold. The exception is a table that draws on so few rows that
they recur by chance. New rows will be among them, and remembering is then what a model is for.
"""

import math
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import joblib
import numpy as np
import scipy.sparse
from jaxtyping import Int

# Entries that are read at once. The rows may be a mapped file that does not fit in memory.
_PART = 2**20
# A row that makes up more of the table than this would fill a fold, and is a common case.
_COMMON = 1 / 5
# The share of repeated rows with a target of their own, from which they are new observations.
_DISAGREEING = 0.1
# The share of rows that occur once, below which a new row is expected to be a known one.
_UNSEEN = 0.05


def copies(X: Any, y: Any, pairwise: bool = False) -> Int[np.ndarray, " n"] | None:
    """For each row, the position of the first that must share its fold. None if each is alone.

    Args:
        X: An array, a sparse matrix, a DataFrame or a sequence of any objects.
        pairwise: Whether `X` is a Gram matrix, in which copies differ by rounding.
    """
    X = _indexable(X)
    first = first_equal(_hashes(X, pairwise))
    alone = np.arange(len(first))
    if (first == alone).all():
        return None
    counts, exact = np.unique(first, return_counts=True)[1], with_equal_targets(first, y)
    # If every row occurs a multiple of some number of times, that much is no chance.
    times = int(np.gcd.reduce(counts))
    if _exhausts_its_source(counts // times):
        return None
    disagreeing = np.count_nonzero(exact != exact[first]) / (len(first) - len(counts))
    observed_anew = times == 1 and disagreeing > _DISAGREEING
    if observed_anew or _few_are_possible(first, times, [] if pairwise else _columns(X)):
        # A measured target does not recur by chance, so it still tells the copies.
        first, targets = exact, len(np.unique(_hashes(_indexable(y))))
        if targets**2 <= len(first) or 2 * targets <= len(np.unique(first)):
            return None
    first = np.where(np.bincount(first)[first] > _COMMON * len(first), alone, first)
    return None if (first == alone).all() else first


def with_equal_targets(first: Int[np.ndarray, " n"], y: Any) -> Int[np.ndarray, " n"]:
    """For each row, the position of the first that is in its group and has its target."""
    return first_equal(first * len(first) + first_equal(_hashes(_indexable(y))))


def _exhausts_its_source(counts: Int[np.ndarray, " m"]) -> bool:
    """Whether rows that occur this often are random draws that have found nearly all there are.

    The share of rows that occur once is the Good–Turing estimate of the chance that a new row is
    unknown. It holds for random draws, whose counts have a variance of at least about their mean.
    """
    drawn = counts.mean() >= 4 and counts.var() >= counts.mean() / 3
    return bool(drawn and np.count_nonzero(counts == 1) < _UNSEEN * counts.sum())


def _few_are_possible(first: np.ndarray, times: int, columns: Iterable[np.ndarray]) -> bool:
    """Whether the columns' values can form so few rows that a table of this size repeats them.

    Their number is the exponential of the columns' summed entropies. That overstates it where
    columns depend on each other, as indicators do, so the limit is the table's size times its
    mean number of repeats. One column always seems to be filled, and so counts as two.

    Args:
        times: How often the whole table was repeated, which does not add to its size.
    """
    size, distinct = len(first), len(np.unique(first))
    if distinct**2 <= size:
        return True
    limit, total = math.log((size / times) ** 2 / distinct) + 1e-9, 0.0
    for column in columns:
        entropy = _entropy(column)
        total += entropy
        if max(total, 2 * entropy) > limit:
            return False
    return total > 0 or 2 * _entropy(first) <= limit


def _entropy(values: np.ndarray) -> float:
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return -float(shares @ np.log(shares))


def first_equal(keys: np.ndarray) -> Int[np.ndarray, " n"]:
    """For each key, the position of the first that equals it."""
    _, first, key = np.unique(keys, return_index=True, return_inverse=True)
    return first[key]


def _indexable(X: Any) -> Any:
    """`X` as a canonical sparse matrix, a matrix of numbers, or a matrix of objects."""
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csr_array(X, copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
        return X
    if hasattr(X, "columns") and hasattr(X, "items"):
        # Column by column, the numbers of a mixed table need not become objects.
        return np.column_stack([_codes(np.asarray(column)) for _, column in X.items()])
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


def _columns(X: Any) -> Iterator[np.ndarray]:
    if scipy.sparse.issparse(X):
        X = X.tocsc()
        filled = np.diff(X.indptr)
        # The fullest columns decide soonest.
        for j in np.argsort(-filled)[: np.count_nonzero(filled)]:
            yield X[:, [j]].toarray()
    else:
        yield from (_codes(X[:, j]) for j in range(X.shape[1]))


def _codes(column: np.ndarray) -> Int[np.ndarray, " n"]:
    return first_equal(_hashes(column[:, None]) if column.dtype == object else column)
