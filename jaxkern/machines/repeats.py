"""Identical rows, merged into points without loss: each has a weight, a mean and a sum of squares.

Repeated rows may be replicates, whose mean has less noise than one of them, or copies, whose mean
has as much. A random effect for each distinct row covers both: copies share all their noise, and
replicates none. A random effect for each group does the same for the rows of a group.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int, UInt64

from jaxkern.machines.problems import Problem

# The last bits of a float are ignored, since two parsers of one text may differ in them.
_IGNORED_BITS = 12
# Targets agree if less than this share of their variance lies within points.
_ROUNDING = 1e-9
# Where repeats are copies, a point counts as one whole observation from this share of the upper
# quartile of the points' weights, or from a weight of one if that is more. Lighter ones count less.
_WHOLE = 1 / 4


def row_keys(X: Any) -> UInt64[np.ndarray, " n"]:
    """A hash of each row of a dense or CSR matrix. Model files hold these: keep it as it is."""
    if scipy.sparse.issparse(X):
        sums = np.cumsum(np.append(np.uint64(0), _hashed(X.data, X.indices)))
        return np.diff(sums[X.indptr])
    columns, step = np.arange(X.shape[1]), max(1, 2**18 // X.shape[1])
    parts = (X[start : start + step] for start in range(0, len(X), step))
    return np.concatenate([_hashed(part, columns).sum(axis=1) for part in parts])


def _hashed(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A hash of each value with its column, which is zero for a zero."""
    bits = np.ascontiguousarray(values, float).view(np.uint64)
    rounded = (bits + (1 << _IGNORED_BITS - 1)) >> _IGNORED_BITS
    return np.where(values == 0, 0, _mixed(rounded ^ _mixed(columns.astype(np.uint64) + 1)))


def _mixed(bits: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> 31


def distinct_rows(X: Any) -> Int[np.ndarray, " n"]:
    """A number for each row, the same for identical ones, whatever the order of the rows."""
    _, first, numbers = np.unique(row_keys(X), return_index=True, return_inverse=True)
    if scipy.sparse.issparse(X):
        return numbers
    # Unlike the order of the keys, that of the values does not depend on their units.
    return np.argsort(np.lexsort(X[first].T))[numbers]


def partition(*keys: np.ndarray) -> tuple[Int[np.ndarray, " m"], Int[np.ndarray, " n"]]:
    """Group rows by equal keys: a random member of each group, and each row's group number."""
    shuffled = np.random.default_rng(0).permutation(len(keys[0]))
    order = shuffled[np.lexsort([key[shuffled] for key in reversed(keys)])]
    starts = np.append(True, np.any([np.diff(key[order]) != 0 for key in keys], axis=0))
    numbers = np.empty(len(order), int)
    numbers[order] = np.cumsum(starts) - 1
    return order[starts], numbers


@dataclasses.dataclass(frozen=True)
class Points:
    """Distinct rows, or with groups the distinct rows of each group.

    Attributes:
        rows: For each point, one of the rows that it stands for.
        weights: Their total weight.
        means: Their mean targets.
        squares: Their weighted squared deviations from those.
        counts: The observations that the point counts as. That is its weight, unless all repeats in
            the table agree: the noise is then all in the random effect, and copies count once.
        effects: Codes by the name of a random effect. Points with one code share its value.
    """

    rows: Int[np.ndarray, " m"]
    weights: Float[np.ndarray, " m"]
    means: Float[np.ndarray, "m k"]
    squares: Float[np.ndarray, "m k"]
    counts: Float[np.ndarray, " m"]
    effects: Mapping[str, Int[np.ndarray, " m"]]

    @classmethod
    def of(
        cls,
        numbers: Int[np.ndarray, " n"],
        targets: Float[np.ndarray, "n k"],
        weights: Float[np.ndarray, " n"],
        groups: Int[np.ndarray, " n"] | None = None,
    ) -> tuple[Self, Int[np.ndarray, " n"]]:
        """The points of rows with these `distinct_rows` numbers, and the point of each row."""
        rows, places = partition(numbers)
        totals, means, squares = _moments(rows, places, targets, weights)
        effects = {}
        if squares.sum() <= _ROUNDING * weights.sum() * targets.var(axis=0).sum():
            whole = max(1, _WHOLE * np.quantile(totals, 0.75))
            counts, squares = np.minimum(totals / whole, 1), np.zeros_like(squares)
        else:
            if groups is not None:
                rows, places = partition(numbers, groups)
                totals, means, squares = _moments(rows, places, targets, weights)
            counts, effects["repeats"] = totals, numbers[rows]
        if groups is not None:
            effects["groups"] = groups[rows]
        return cls(rows, totals, means, squares, counts, effects), places

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: np.ndarray, pool: bool = True) -> Self:
        """Some points. With `pool`, their `squares` are pooled, as a few may be zero by chance."""
        squares = self.squares
        if pool and (spare := (self.counts - 1).clip(0)).any():
            squares = np.outer(spare / spare.sum(), squares.sum(axis=0))
        arrays = (self.rows, self.weights, self.means, squares, self.counts)
        effects = {name: codes[chosen] for name, codes in self.effects.items()}
        rows, weights, means, squares, counts = (array[chosen] for array in arrays)
        return type(self)(rows, weights, means, squares, counts, effects)

    def problems(self) -> list[Problem]:
        """One for each column of the targets."""
        return [Problem(self.rows, column, self.counts) for column in self.means.T]


def _moments(
    rows: np.ndarray, places: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    total = scipy.sparse.csr_array((weights, (places, np.arange(len(places)))))
    totals = total.sum(axis=1)
    # Subtracting one of a point's targets first makes the mean of equal ones exact.
    means = targets[rows] + total @ (targets - targets[rows][places]) / totals[:, None]
    return totals, means, total @ (targets - means[places]) ** 2
