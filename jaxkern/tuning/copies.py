"""How many independent observations the repeated rows of a table are.

A copy among the training rows gives a validation row's target away, so that memorising wins.
Copies are therefore one observation, which stays in one fold. Replicates are new observations of
a known row. Future rows will be such too, so each is held out by itself. A whole weight is that
many repeats: all that follows depends only on how often each pair of a row and a target occurs.
"""

import dataclasses
import pickle
from collections.abc import Iterator
from typing import Any, Self

import joblib
import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxkern.machines.repeats import partition, row_keys

# Identical rows are replicates if they disagree this often, relative to any two rows.
_DISAGREEMENT = 1 / 5
# A row with a larger share of the table would fill half a fold. It is sure to occur again.
COMMON = 1 / 10
# The share of rows that occur once, below which a new row is expected to be a known one.
_UNSEEN = 0.05
_NEIGHBOURS = 5
# A table is not taken for copies of fewer observations than this.
_FEWEST_OBSERVATIONS = 100
# The coefficient of variation of the rows' counts, beyond which they were not designed.
_UNEVEN = 0.4
# Up to this share of the distinct rows may have several targets in a table that has no noise.
NOISELESS = 0.05
# The limit of NumPy's hypergeometric sampler. Weights with a larger total are not counts.
_MOST_REPEATS = 10**9


@dataclasses.dataclass(frozen=True)
class Observations:
    """The rows of a table as independent observations.

    Attributes:
        repeats: The repeats that each row stands for: its weight if all are whole, and otherwise
            one for any positive weight.
        identical: For each row, the position of the first with its features.
        equal: The same for its features and its target.
        counts: For each row, the observations among all those that it equals.
        groups: For each row, the position of the first in its group. A group has the `counts` of
            its first row. Identical rows that are no replicates are a group of one observation.
    """

    repeats: Int[np.ndarray, " n"]
    identical: Int[np.ndarray, " n"]
    equal: Int[np.ndarray, " n"]
    counts: Int[np.ndarray, " n"]
    groups: Int[np.ndarray, " n"]

    @classmethod
    def single(cls, repeats: Int[np.ndarray, " n"]) -> Self:
        """Each row as one observation."""
        rows = np.arange(len(repeats))
        return cls(repeats, rows, rows, np.ones(len(rows), int), rows)

    @classmethod
    def of(cls, X: Any, y: Any, weights: Float[np.ndarray, " n"] | None = None) -> Self:
        """Read an array, a sparse matrix, a DataFrame or a sequence of any objects."""
        X, targets = as_numbers(X), first_equal_row(as_numbers(y))
        size, repeats = len(targets), _repeats(weights, len(targets))
        # A row without weight is absent, so it equals no other.
        identical = first_equal(np.where(repeats > 0, first_equal_row(X), -1 - np.arange(size)))
        totals = np.bincount(identical, repeats, size)
        if totals.max() < 2:
            return cls.single(repeats)
        equal = first_equal(identical * size + targets)
        given = np.bincount(equal, repeats, size).astype(int)
        pairs, distinct = np.flatnonzero(given), np.flatnonzero(totals)

        reduced = np.zeros(size, int)
        reduced[pairs] = without_copies(identical[pairs], targets[pairs], given[pairs])
        sizes = np.bincount(identical, reduced)[distinct]
        noisy = mixed_share(identical[pairs], targets[pairs]) > NOISELESS
        disagreement = _disagreement(identical[pairs], targets[pairs], reduced[pairs])
        copied = disagreement < 1 / 2 and copy_factor(identical[pairs], reduced[pairs]) > 1.5
        uneven = sizes.std() > _UNEVEN * sizes.mean()
        # A design fixes the number of replicates. Copies of a whole table would never disagree.
        designed = noisy and not uneven and np.median(sizes) > 2
        if designed or (disagreement > _DISAGREEMENT and not copied):
            counts, groups = reduced, equal
        elif noisy and uneven:
            # The target varies, yet most repeats agree, and no design has fixed their number.
            counts, groups = np.ones(size, int), identical
        elif variables := _covering_variables(X, distinct):
            # A target that no other row has is a continuous measurement, so its repeats are copies.
            # With only one variable they still count: there is nothing to learn but its levels.
            measured = np.bincount(targets[pairs], minlength=size)[targets] == 1
            counts, groups = np.where(measured & (variables > 1), 1, given), equal
        elif _are_revisits(X, distinct, targets, sizes):
            counts, groups = reduced, equal
        else:
            counts, groups = np.ones(size, int), identical
        common = totals[identical] > COMMON * repeats.sum()
        counts = np.where(common, given, counts)[equal].clip(1)
        return cls(repeats, identical, equal, counts, np.where(common, equal, groups))

    @property
    def leaders(self) -> Int[np.ndarray, " g"]:
        """The first row of each group that has weight."""
        return np.unique(self.groups[self.repeats > 0])

    def __len__(self) -> int:
        return int(self.counts[self.leaders].sum())


def mixed_share(rows: Int[np.ndarray, " p"], targets: np.ndarray) -> float:
    """The share of the distinct rows that occur with several targets."""
    sizes = np.bincount(rows[partition(rows, targets)[0]])
    return float(np.mean(sizes[sizes > 0] > 1))


def without_copies(
    rows: Int[np.ndarray, " p"], targets: Int[np.ndarray, " p"], counts: Int[np.ndarray, " p"]
) -> Int[np.ndarray, " p"]:
    """The counts of pairs of a row and a target, without a factor that those of a target share.

    Such a factor comes from a table given twice or an oversampled class, or is the whole count of a
    measurement that was copied. But it is also the number of an experiment's replicates, where they
    agree. Removing copies makes the rows' totals more even, and removing replicates less so.
    """
    divisors = np.zeros(targets.max() + 1, int)
    np.gcd.at(divisors, targets, counts)
    readings = counts // divisors[targets], counts // np.gcd.reduce(divisors)
    return min(readings, key=lambda each: np.bincount(rows, each)[np.unique(rows)].var())


def copy_factor(rows: np.ndarray, counts: np.ndarray) -> float:
    """How often each observation was copied, given the count of each pair of a row and a target.

    The Gini impurity of `n` observations of a row is proportional to `1 − 1/n`. If each was
    copied `c` times, it is proportional to `1 − c/repeats`, and `c` is fitted to that.
    """
    sizes, squares = np.bincount(rows, counts), np.bincount(rows, np.square(counts, dtype=float))
    most = min(sizes.max(), sizes.sum() / _FEWEST_OBSERVATIONS)
    sizes, impurity = sizes[sizes > 1], 1 - squares[sizes > 1] / sizes[sizes > 1] ** 2

    def criterion(copies: float) -> float:
        """Akaike's criterion of the regression of the impurity on that shape."""
        shape = 1 - 1 / np.maximum(sizes / copies, 1)
        errors = impurity - shape * (shape @ impurity) / (shape @ shape or 1)
        return len(sizes) * np.log(errors @ errors + 1e-9) + 2 * (copies > 1)

    return min(np.geomspace(1, max(most, 1)), key=criterion)


def _repeats(weights: Float[np.ndarray, " n"] | None, n_rows: int) -> Int[np.ndarray, " n"]:
    if weights is None:
        return np.ones(n_rows, int)
    whole = (weights == np.round(weights)).all() and weights.sum() < _MOST_REPEATS
    return (weights if whole else weights > 0).astype(int)


def _disagreement(rows: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> float:
    """How often two observations of a repeated row differ in their target, relative to any two.

    That is one minus Fleiss's kappa: zero for copies, and one where the row says nothing of its
    target. Two observations alone count as agreeing, since a table may have been given twice with
    its targets rounded in another way.
    """
    sizes, alike = (np.bincount(rows, each) for each in (counts, counts * (counts - 1.0)))
    chance = 1 - np.sum((np.bincount(targets, counts) / counts.sum()) ** 2)
    if not (chance > 0 and (several := sizes > 2).any()):
        return 0.0
    unlike = 1 - alike[several] / (sizes * (sizes - 1))[several]
    return float(unlike.sum() / np.count_nonzero(sizes > 1) / chance)


def _covering_variables(X: Any, distinct: Int[np.ndarray, " m"]) -> int:
    """The number of variables, if the rows are over half of those that they can form. Else zero.

    Neighbouring indicators that exclude each other are one variable. A lone column of other values
    always seems to be covered, and does not count.
    """
    levels: list[int] = []
    last, indicators = np.zeros(len(distinct), int), False
    for column in columns(X, distinct):
        if (size := int(column.max()) + 1) == 1:
            continue
        joint = np.unique(last * size + column, return_inverse=True)[1]
        if indicators and size == 2 and joint.max() <= levels[-1]:
            last, levels[-1] = joint, int(joint.max()) + 1
        else:
            last, indicators, levels = column, size == 2, [*levels, size]
        if np.prod(levels, dtype=float) >= 2 * len(distinct):
            return 0
    return len(levels) if indicators or len(levels) > 1 else 0


def _are_revisits(
    X: Any, distinct: Int[np.ndarray, " m"], targets: np.ndarray, counts: Float[np.ndarray, " m"]
) -> bool:
    """Whether rows are random draws from a few that can be remembered, and not otherwise learned.

    The share of rows that occur once is the Good–Turing estimate of the chance that a new row is
    unknown. It holds for random draws, whose counts have about the variance of Poisson's. A large
    bootstrap sample looks the same, so the nearest neighbours must also predict nothing.
    """
    # Fisher's test of the index of dispersion, at three standard errors.
    drawn = abs(counts.var() / counts.mean() - 1) <= 3 * np.sqrt(2 / len(counts))
    if not drawn or np.count_nonzero(counts == 1) >= _UNSEEN * counts.sum():
        return False
    rows, targets = X[distinct].astype(float), targets[distinct]
    if len(distinct) <= _NEIGHBOURS or not np.isfinite(rows.sum()):
        return False
    # Few tables get this far, and `cv_loss` does not wait for these imports.
    from sklearn.neighbors import NearestNeighbors
    from sklearn.preprocessing import StandardScaler

    rows = StandardScaler(with_mean=False).fit_transform(rows)
    nearest = NearestNeighbors(n_neighbors=_NEIGHBOURS).fit(rows).kneighbors(return_distance=False)
    chance = np.mean(np.bincount(targets)[targets] - 1) / (len(targets) - 1)
    # Two standard errors, if most pairs of neighbours are counted twice.
    noise = 2 * np.sqrt(2 * chance * (1 - chance) / nearest.size)
    return bool(np.mean(targets[nearest] == targets[:, None]) <= chance + noise)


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
