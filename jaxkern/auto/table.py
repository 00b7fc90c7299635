"""The training rows of an automatic estimator, in a form that depends on neither their order nor
on whether repeats came as rows or as weights."""

import dataclasses
import itertools
import numbers
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from jaxkern.machines.repeats import Points, distinct_rows, partition
from jaxkern.tables.numerals import are_whole
from jaxkern.tuning.copies import COMMON, NOISELESS, mixed_share, without_copies
from jaxkern.tuning.folds import Fold, folds

_FOLDS = 5
# Larger weights are scaled down together, since they would make a fit ill-conditioned.
_HEAVIEST = 1e6
# Proportions are taken for those of at most 1 / this many observations.
_FINEST = 1e-3


@dataclasses.dataclass(frozen=True)
class TrainingTable:
    """An entry for each distinct combination of features, group and target, with its weight.

    Attributes:
        features: Those of all the user's rows, as an array or a wide CSR matrix.
        categorical: The columns of those that hold codes.
        cv: The user's folds of those rows, or a number of folds, or None.
        rows: For each entry, one of those rows.
        numbers: The same for entries with identical features.
        weights: Their total weight, truncated so that no distinct row decides the whole model.
        full_weights: Those before the truncation.
        draws: The independent observations that an entry stands for, at most.
    """

    features: Any
    categorical: tuple[int, ...]
    cv: list[Fold] | int | None
    rows: Int[np.ndarray, " n"]
    numbers: Int[np.ndarray, " n"]
    groups: Int[np.ndarray, " n"] | None
    y: np.ndarray
    weights: Float[np.ndarray, " n"]
    full_weights: Float[np.ndarray, " n"]
    draws: Float[np.ndarray, " n"]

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
        if isinstance(cv, list):
            chosen = _drawn(places, weights[used], _fold_keys(cv, len(weights))[used])
        rows, distinct = used[chosen], keys[0][chosen]
        totals, draws = _totals_and_draws(distinct, y[rows], places, weights[used])
        kept = _truncated(distinct, totals)
        # Weights that are all below one, such as shares, give only proportions.
        unit = np.clip(kept.max(), 1, _HEAVIEST) / kept.max()
        groups = None if groups is None else groups[rows]
        sizes = unit * kept, unit * totals, draws
        return cls(features, categorical, cv, rows, distinct, groups, y[rows], *sizes)

    def take(self, chosen: np.ndarray) -> Self:
        """Some of the entries."""
        return dataclasses.replace(
            self,
            rows=self.rows[chosen],
            numbers=self.numbers[chosen],
            groups=None if self.groups is None else self.groups[chosen],
            y=self.y[chosen],
            weights=self.weights[chosen],
            full_weights=self.full_weights[chosen],
            draws=self.draws[chosen],
        )

    def with_targets(self, y: np.ndarray) -> Self:
        return dataclasses.replace(self, y=y)

    def points(self, targets: Float[np.ndarray, "n k"]) -> tuple[Points, Int[np.ndarray, " n"]]:
        """Its points, whose `rows` are those of `features`, and the point of each entry."""
        points, places = Points.of(self.numbers, targets, self.weights, self.groups)
        return dataclasses.replace(points, rows=self.rows[points.rows]), places

    def folds(self, points: Points, strata: np.ndarray, classifies: bool) -> list[Fold]:
        """Folds of some points, as positions among them. A point goes where its row does."""
        if isinstance(self.cv, list):
            sides = [[np.flatnonzero(np.isin(points.rows, s)) for s in fold] for fold in self.cv]
            found = [(train, tested) for train, tested in sides if len(train) and len(tested)]
            if found := _judging_classes(found, strata) if classifies else found:
                return found
        groups = points.effects.get("groups")
        available = len(points) if groups is None else len(np.unique(groups))
        count = min(self.cv if isinstance(self.cv, numbers.Integral) else _FOLDS, available)
        return folds(strata, count, groups) if available > 1 else []

    @property
    def has_folds(self) -> bool:
        """Whether a row may not be judged by all the others."""
        return self.cv is not None or self.groups is not None


def _judging_classes(splits: list[Fold], labels: Int[np.ndarray, " m"]) -> list[Fold]:
    """The folds that train on two classes, and on enough of those that they test.

    If many do not, the rows are sorted by class. The others then misjudge too, so none is given.
    """

    def is_fair(train: np.ndarray, tested: np.ndarray) -> bool:
        known, asked = (np.bincount(s, minlength=tested.max() + 1)[tested] for s in (train, tested))
        return np.ptp(train) > 0 and np.mean(known / len(train) < asked / len(tested) / 4) < 0.1

    fair = [(train, tested) for train, tested in splits if is_fair(labels[train], labels[tested])]
    classes = {label for _, tested in fair for label in labels[tested]}
    return fair if len(fair) >= 3 / 4 * len(splits) and len(classes) > 1 else []


def _truncated(distinct: np.ndarray, weights: np.ndarray) -> Float[np.ndarray, " n"]:
    """Weights of which none of `m` distinct rows has over √m times the mean (Ionides, 2008)."""
    totals = kept = np.bincount(distinct, weights)
    while kept.max() > 1.01 * (most := kept.sum() / np.sqrt(len(kept))):
        kept = np.minimum(totals, most)
    return weights * (kept / totals)[distinct]


def _totals_and_draws(
    distinct: np.ndarray, y: np.ndarray, places: np.ndarray, weights: np.ndarray
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """The entries' total weights and `draws`, given the entry and the weight of each row."""
    totals, mixed = np.bincount(places, weights), mixed_share(distinct, y)
    values, whole = np.unique(y, return_inverse=True)[1], are_whole(weights)
    is_contingency_table = len(totals) == len(weights) > 2 * values.max() + 2 and mixed > 0.5
    if is_contingency_table and not whole:
        # Its cells may hold proportions, and even the lightest stands for an observation.
        totals = totals / min(1, max(totals.min(), _FINEST * totals.max()))
    if totals.max() > 2**53 or not (whole or is_contingency_table):
        # Fractions are no repeats. This is Kish's effective number of rows.
        return totals, 1 / np.bincount(places, (weights / totals[places]) ** 2)
    counts = totals.round().clip(1).astype(int)
    common = totals > COMMON * totals.sum()
    if whole and mixed and not common.any():
        # A noisy table was given this often. A few large entries may share a factor by chance.
        totals = totals / np.gcd.reduce(counts)
    if mixed > NOISELESS:
        kept = np.isin(values, values[common])
        counts = np.where(kept, counts, without_copies(distinct, values, counts))
    return totals, counts.astype(float)


def _fold_keys(cv: list[Fold], n_rows: int) -> Int[np.ndarray, " n"]:
    """A hash of the training and validation sets that each row is in."""
    keys, random = np.zeros(n_rows, int), np.random.default_rng(0)
    for side in itertools.chain.from_iterable(cv):
        keys[side] ^= random.integers(2**62)
    return keys


def _drawn(places: np.ndarray, weights: np.ndarray, keys: np.ndarray) -> Int[np.ndarray, " m"]:
    """A row for each entry, drawn by weight. Its `keys` do not depend on the order of the rows."""
    order, totals = np.lexsort([keys, places]), np.bincount(places, weights)
    ends = np.cumsum((weights / totals[places])[order])
    draws = np.random.default_rng(0).uniform(0.001, 0.999, len(totals))
    return order[np.searchsorted(ends, np.arange(len(totals)) + draws)]
