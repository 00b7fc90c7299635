"""Folds of a file's rows, which keep copies and groups together and never train on the future."""

import dataclasses
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
from sklearn.utils import _safe_indexing

from jaxkern.tables.numerals import are_whole
from jaxkern.tables.schema import Dataset
from jaxkern.tables.weights import row_codes
from jaxkern.tuning.folds import Fold, folds

OUTER_FOLDS = 5

# The weight with which each row is trained on, and that with which it is scored.
Split: TypeAlias = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Examples:
    """Rows with their targets, and any times, groups and weights.

    A time that is missing is the earliest.
    """

    X: Any
    y: np.ndarray
    lines: np.ndarray
    times: np.ndarray | None = None
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None

    @classmethod
    def of(cls, data: Dataset) -> Self:
        assert data.y is not None
        times = None if data.time is None else np.nan_to_num(data.time.values, nan=-np.inf)
        groups = None if data.group is None else data.group.values
        return cls(data.X, data.y, data.lines, times, groups, data.weights)

    def take(self, rows: np.ndarray) -> Self:
        parts = (self.X, self.y, self.lines, self.times, self.groups, self.weights)
        taken: Any = (None if part is None else _safe_indexing(part, rows) for part in parts)
        return type(self)(*taken)

    def weighted(self, side: np.ndarray) -> Self:
        """The rows on one side of a `Split`, with their weights there."""
        whole = self if self.weights is None else dataclasses.replace(self, weights=side)
        return whole.take(np.flatnonzero(side))

    def observations(self) -> np.ndarray:
        """How many independent cases each row holds: its count in a contingency table, else one."""
        if self.weights is None or self._cases() is None or not are_whole(self.weights):
            return np.ones(len(self.y), np.int64)
        return self.weights.astype(np.int64)

    def for_scores(self) -> list[Split]:
        """Fifths of the rows, the groups or the counts. In time, only the latest is held out."""
        if (counts := self.observations()).max() > 1:
            return [(counts - held, held) for held in _divided(counts, OUTER_FOLDS)]
        weights = np.ones(len(self.y)) if self.weights is None else self.weights
        rows = np.arange(len(weights))
        return [
            (weights * np.isin(rows, a), weights * np.isin(rows, b)) for a, b in self._outer_folds()
        ]

    def _outer_folds(self) -> list[Fold]:
        if self.times is None:
            return self._usable(self._at_random(OUTER_FOLDS))
        late = self.times >= self._cuts(OUTER_FOLDS)[-1]
        sides = self._at_random(OUTER_FOLDS) if self.groups is not None else [self._all()]
        return self._usable([(train[~late[train]], held[late[held]]) for train, held in sides])

    def for_tuning(self, count: int) -> int | list[Fold] | None:
        """The `cv` of a search. None means that no fold in time has two targets to train on."""
        if self.times is None:
            independent = self.groups is None and self._cases() is None
            return min(count, len(self.y)) if independent else self._at_random(count)
        times, cuts, found = self.times, self._cuts(count + 1), []
        sides = self._at_random(count) if self.groups is not None else [self._all()]
        for k, (start, end) in enumerate(zip(cuts, [*cuts[1:], np.inf], strict=True)):
            # With groups, one period would leave few rows to validate on, so take all later ones.
            (train, held), end = sides[k % len(sides)], end if self.groups is None else np.inf
            held = held[(times[held] >= start) & (times[held] < end)]
            found.append((train[times[train] < start], held))
        return self._usable(found) or None

    def counts_in_folds(self, count: int) -> tuple[Self, list[Fold]]:
        """A contingency table with each count divided among the folds as rows, and those folds."""
        parts = _divided(self.observations(), count)
        fold, rows = np.nonzero(parts)
        pairs = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in np.unique(fold)]
        return dataclasses.replace(self.take(rows), weights=parts[fold, rows]), pairs

    def _all(self) -> Fold:
        return np.arange(len(self.y)), np.arange(len(self.y))

    def _at_random(self, count: int) -> list[Fold]:
        if (groups := self._cases() if self.groups is None else self.groups) is None:
            return folds(self.y, count, X=self.X)
        if (n_groups := len(np.unique(groups))) < 2:
            raise ValueError("Tuning needs two groups beside those that are held out. Add groups.")
        return folds(self.y, min(count, n_groups), groups)

    def _cases(self) -> np.ndarray | None:
        """A number for each row's features, if the rows are a contingency table.

        That has one weighted row for each combination of features and target, a target that
        recurs, and most of its weight in features that have several targets.
        """
        if self.weights is None or self.times is not None or self.groups is not None:
            return None
        cases = row_codes(self.X)
        outcomes = pd.factorize(self.y)[0]
        once = not pd.MultiIndex.from_arrays([cases, outcomes]).has_duplicates
        shared = np.average(np.bincount(cases)[cases] > 1, weights=self.weights) > 0.5
        recurs = 2 * (outcomes.max() + 1) <= len(outcomes)
        return cases if once and shared and recurs and cases.any() else None

    def _cuts(self, count: int) -> np.ndarray:
        """The times at which all but the first of `count` equal periods start."""
        assert self.times is not None
        return np.unique(np.sort(self.times)[np.arange(1, count) * len(self.y) // count])

    def _usable(self, found: list[Fold]) -> list[Fold]:
        """The folds that have rows on both sides, and two different targets to train on."""
        return [(a, b) for a, b in found if len(a) and len(b) and (self.y[a] != self.y[a[0]]).any()]


def _divided(counts: np.ndarray, n_folds: int) -> np.ndarray:
    """Each fold's random share of each count.

    Holding out a whole row would take all of one outcome from its features, and a model would then
    learn from the other rows that it never occurs.
    """
    shares = np.full(n_folds, 1 / n_folds)
    return np.random.default_rng(0).multinomial(counts, shares).T.astype(float)
