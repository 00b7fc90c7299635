"""The training rows of an automatic estimator, in a form that depends on neither their order nor
on whether repeats came as rows or as weights."""

import dataclasses
import itertools
import numbers
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from jaxkern.machines.repeats import Points, distinct_rows, partition
from jaxkern.tuning.folds import Fold, folds

_FOLDS = 5
# Larger weights are scaled down together. They would leave a fit to rounding.
_HEAVIEST = 1e6


@dataclasses.dataclass(frozen=True)
class TrainingTable:
    """An entry for each distinct combination of features, group and target, with its weight.

    Attributes:
        features: Those of all the user's rows, as an array or a wide CSR matrix.
        categorical: The columns of those that hold codes.
        cv: The user's folds of those rows, or a number of folds, or None.
        rows: For each entry, one of those rows.
        numbers: The same for entries with identical features.
    """

    features: Any
    categorical: tuple[int, ...]
    cv: list[Fold] | int | None
    rows: Int[np.ndarray, " n"]
    numbers: Int[np.ndarray, " n"]
    groups: Int[np.ndarray, " n"] | None
    y: np.ndarray
    weights: Float[np.ndarray, " n"]

    @classmethod
    def of(
        cls,
        features: Any,
        categorical: tuple[int, ...],
        cv: list[Fold] | int | None,
        y: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None,
    ) -> Self:
        used = np.flatnonzero(weights)
        keys = [distinct_rows(features[used]), y[used], *([] if groups is None else [groups[used]])]
        chosen, places = partition(*keys)
        totals = np.bincount(places, weights[used])
        if isinstance(cv, list):
            chosen = _drawn(places, weights[used], _fold_keys(cv, len(weights))[used])
        rows = used[chosen]
        # Weights that are all below one, such as shares, give only proportions.
        totals *= np.clip(totals.max(), 1, _HEAVIEST) / totals.max()
        groups = None if groups is None else groups[rows]
        return cls(features, categorical, cv, rows, keys[0][chosen], groups, y[rows], totals)

    def take(self, chosen: np.ndarray) -> Self:
        names = ("rows", "numbers", "y", "weights", *["groups"] * (self.groups is not None))
        return dataclasses.replace(self, **{name: getattr(self, name)[chosen] for name in names})

    def with_targets(self, y: np.ndarray) -> Self:
        return dataclasses.replace(self, y=y)

    def points(self, targets: Float[np.ndarray, "n k"]) -> tuple[Points, Int[np.ndarray, " n"]]:
        """Its points, whose `rows` are those of `features`, and the point of each entry."""
        points, places = Points.of(self.numbers, targets, self.weights, self.groups)
        return dataclasses.replace(points, rows=self.rows[points.rows]), places

    def folds(self, points: Points, strata: np.ndarray) -> list[Fold]:
        """Folds of some points, as positions among them. A point goes where its row does."""
        if isinstance(self.cv, list):
            sides = [[np.flatnonzero(np.isin(points.rows, s)) for s in fold] for fold in self.cv]
            if found := [(train, tested) for train, tested in sides if len(train) and len(tested)]:
                return found
        groups = points.effects.get("groups")
        available = len(points) if groups is None else len(np.unique(groups))
        count = min(self.cv if isinstance(self.cv, numbers.Integral) else _FOLDS, available)
        return folds(strata, count, groups) if available > 1 else []

    @property
    def has_folds(self) -> bool:
        """Whether a row may not be judged by all the others."""
        return self.cv is not None or self.groups is not None


def _fold_keys(cv: list[Fold], n_rows: int) -> Int[np.ndarray, " n"]:
    """A hash of the sides that each row is on."""
    keys, random = np.zeros(n_rows, int), np.random.default_rng(0)
    for side in itertools.chain.from_iterable(cv):
        keys[side] ^= random.integers(2**62)
    return keys


def _drawn(places: np.ndarray, weights: np.ndarray, keys: np.ndarray) -> Int[np.ndarray, " m"]:
    """A row for each place, drawn by weight. Its key does not depend on the order of the rows."""
    order, totals = np.lexsort([keys, places]), np.bincount(places, weights)
    ends = np.cumsum((weights / totals[places])[order])
    draws = np.random.default_rng(0).uniform(0.001, 0.999, len(totals))
    return order[np.searchsorted(ends, np.arange(len(totals)) + draws)]
