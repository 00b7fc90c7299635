"""Folds of a file's rows in which no row, no group and no later time helps to predict a row."""

import dataclasses
from typing import Any, Self

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from sklearn.utils import _safe_indexing

from jaxkern.io.schema import Dataset
from jaxkern.tuning.copies import copies, first_equal
from jaxkern.tuning.folds import Fold, folds

OUTER_FOLDS = 5


@dataclasses.dataclass(frozen=True)
class Examples:
    """Rows with their targets, and any times and groups. A time that is missing is the earliest."""

    X: Any
    y: np.ndarray
    times: np.ndarray | None = None
    groups: np.ndarray | None = None

    @classmethod
    def of(cls, data: Dataset) -> Self:
        assert data.y is not None
        times = None if data.time is None else np.nan_to_num(data.time.values, nan=-np.inf)
        groups = None if data.group is None else _with_copies(data.group.values, data.X, data.y)
        return cls(data.X, data.y, times, groups)

    def take(self, rows: np.ndarray) -> Self:
        parts = (self.X, self.y, self.times, self.groups)
        taken: Any = (None if part is None else _safe_indexing(part, rows) for part in parts)
        return type(self)(*taken)

    def for_scores(self) -> list[Fold]:
        """Fifths of the rows or the groups. In time, only the latest fifth is held out."""
        if self.times is None:
            return self._usable(self._at_random(OUTER_FOLDS))
        late = self.times >= self._cuts(OUTER_FOLDS)[-1]
        sides = self._at_random(OUTER_FOLDS) if self.groups is not None else [self._all()]
        return self._usable([(train[~late[train]], held[late[held]]) for train, held in sides])

    def for_tuning(self, count: int) -> int | list[Fold] | None:
        """The `cv` of a search. None means that no fold in time has two targets to train on."""
        if self.times is None:
            return min(count, len(self.y)) if self.groups is None else self._at_random(count)
        times, cuts, found = self.times, self._cuts(count + 1), []
        sides = self._at_random(count) if self.groups is not None else [self._all()]
        for k, (start, end) in enumerate(zip(cuts, [*cuts[1:], np.inf], strict=True)):
            # A share of the groups has few rows in one period, and so takes all later ones.
            (train, held), end = sides[k % len(sides)], end if self.groups is None else np.inf
            held = held[(times[held] >= start) & (times[held] < end)]
            found.append((train[times[train] < start], held))
        return self._usable(found) or None

    def _all(self) -> Fold:
        return np.arange(len(self.y)), np.arange(len(self.y))

    def _at_random(self, count: int) -> list[Fold]:
        if self.groups is None:
            return folds(self.y, count, X=self.X)
        if (n_groups := len(np.unique(self.groups))) < 2:
            raise ValueError("Tuning needs two groups beside those that are held out. Add groups.")
        return folds(self.y, min(count, n_groups), self.groups)

    def _cuts(self, count: int) -> np.ndarray:
        """The times at which all but the first of `count` equal periods start."""
        assert self.times is not None
        return np.unique(np.sort(self.times)[np.arange(1, count) * len(self.y) // count])

    def _usable(self, found: list[Fold]) -> list[Fold]:
        return [(a, b) for a, b in found if len(a) and len(b) and (self.y[a] != self.y[a[0]]).any()]


def _with_copies(groups: np.ndarray, X: Any, y: np.ndarray) -> np.ndarray:
    """The groups, joined where they share copies of a row, unless that would join most rows."""
    if (first := copies(X, y)) is None:
        return groups
    rows, others = np.tile(np.arange(len(y)), 2), np.append(first, first_equal(groups))
    links = scipy.sparse.coo_array((np.ones(len(rows)), (rows, others)), (len(y), len(y)))
    joined = connected_components(links, directed=False)[1]
    return joined if 2 * np.bincount(joined).max() <= len(y) else groups
