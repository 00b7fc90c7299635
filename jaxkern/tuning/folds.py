"""Splits of the rows into training and validation rows."""

import numbers
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import ArrayLike, Int

from jaxkern.tuning.copies import copies

Fold: TypeAlias = tuple[Int[np.ndarray, " t"], Int[np.ndarray, " v"]]

# A subsample takes this many rows of every class before it takes more of any.
_RARE = 25


def folds(y: ArrayLike, cv: Any = 5, groups: Any = None, X: Any = None) -> list[Fold]:
    """Pairs of training and validation row numbers. Make them outside `jit`.

    Args:
        cv: A number of folds, which are shuffled with a fixed seed and each get an even share of
            every class, or of every range of a numeric target. Or a scikit-learn splitter, or
            pairs of row numbers or masks.
        groups: Rows of one group stay in one fold.
        X: The rows. With a number of folds and no groups, copies of a row stay in one fold.

    >>> import jaxkern as jk
    >>> [len(validation) for _, validation in jk.folds([0, 0, 0, 1, 1, 1], cv=3)]
    [2, 2, 2]
    """
    y = np.asarray(y)
    rows = np.arange(len(y))
    if isinstance(cv, numbers.Integral):
        if groups is not None:
            return _pairs(_deal_groups(y, int(cv), groups))
        if X is not None and (size := X.shape[0] if hasattr(X, "shape") else len(X)) != len(y):
            raise ValueError(f"X has {size} rows, but y has {len(y)}.")
        return folds_of_copies(y, int(cv), None if X is None else copies(X, y))
    if isinstance(cv, str) or not (hasattr(cv, "split") or np.iterable(cv)):
        raise ValueError(
            "cv must be a number of folds, a scikit-learn splitter or pairs of training and "
            f"validation rows, but it is {cv!r}."
        )
    if hasattr(cv, "split"):
        cv = cv.split(rows[:, None] if X is None else X, y, groups)
    pairs = [(_numbers(train, rows), _numbers(validation, rows)) for train, validation in cv]
    if not pairs:
        raise ValueError("cv gave no folds. A generator can be used only once: pass a list.")
    return pairs


def folds_of_copies(y: np.ndarray, count: int, first: np.ndarray | None) -> list[Fold]:
    """`count` folds that keep `copies` together, or fewer if there are fewer distinct rows."""
    _check_count(count, len(y), "rows")
    if first is None or (distinct := len(np.unique(first))) < 2:
        return _pairs(_deal(y, count))
    return _pairs(_deal_groups(y, min(count, distinct), first))


def subsample(y: np.ndarray, size: int, classifies: bool) -> Int[np.ndarray, " k"]:
    """`size` rows in their order, spread evenly over the targets. Rare classes are kept."""
    if size >= len(y):
        return np.arange(len(y))
    order = _shuffled_then_sorted(y)
    if not classifies:
        # Even strides could fall in step with the deal, and fill each fold from one range of `y`.
        edges = np.arange(size + 1) * len(y) // size
        return np.sort(order[np.random.default_rng(0).integers(edges[:-1], edges[1:])])
    _, first, label, counts = np.unique(y[order], True, True, True)
    rank = np.arange(len(y)) - first[label]
    priority = np.where(rank < _RARE, rank - _RARE, (rank + 0.5) / counts[label])
    return np.sort(order[np.argsort(priority, kind="stable")[:size]])


def _pairs(fold: Int[np.ndarray, " n"]) -> list[Fold]:
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(fold.max() + 1)]


def _shuffled_then_sorted(y: np.ndarray) -> Int[np.ndarray, " n"]:
    shuffled = np.random.default_rng(0).permutation(len(y))
    return shuffled[np.argsort(y[shuffled].reshape(len(y), -1)[:, 0], kind="stable")]


def _deal(y: np.ndarray, count: int) -> Int[np.ndarray, " n"]:
    """Each row's fold, from dealing out the rows like cards, sorted by target."""
    fold = np.empty(len(y), int)
    fold[_shuffled_then_sorted(y)] = np.arange(len(y)) % count
    return fold


def _deal_groups(y: np.ndarray, count: int, groups: Any) -> Int[np.ndarray, " n"]:
    """Each row's fold, from dealing out whole groups by the target of their first row."""
    if np.shape(groups) != (len(y),):
        raise ValueError(f"groups must have one entry per row, {len(y)}, not {np.shape(groups)}.")
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    _check_count(count, len(first), "groups")
    return _deal(y[first], count)[group]


def _check_count(count: int, available: int, what: str) -> None:
    if not 2 <= count <= available:
        raise ValueError(
            f"cv must be at least 2 and at most the number of {what}, {available}, but is {count}."
        )


def _numbers(chosen: Any, rows: np.ndarray) -> np.ndarray:
    if not np.size(chosen):
        raise ValueError("Every fold needs at least one training row and one validation row.")
    try:
        return rows[np.asarray(chosen)]
    except IndexError as error:
        raise ValueError(f"A fold does not fit the {len(rows)} rows of the data: {error}") from None
