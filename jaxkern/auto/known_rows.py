"""What the training rows say of a new row that is identical to some of them.

Such rows share a random effect. Its variance is estimated from how well the repeats agree with each
other, beside how well they agree with the model. So a noiseless category is remembered, while the
noisy mean of a few replicates is not. A row that occurs once gets a part of the effect, which grows
with the share of the table that is repeated.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float
from scipy.special import expit, gammaln

from jaxkern.auto.table import TrainingTable
from jaxkern.machines.repeats import Points, partition
from jaxkern.tuning.copies import NOISELESS, copy_factor

# The correlations among identical rows that are tried.
_CORRELATIONS = np.append(0, expit(np.arange(-10, 20, 0.1)))
# A point of this many rows has a variance of its own, which is drawn to the pooled one with these
# degrees of freedom (Smyth, 2004). Fewer rows of a skewed target would mislead.
_MANY, _POOLED = 30, 2
# Fewer observations of a row than this may owe their agreement to copying.
_BEYOND_COPIES = 10
# A bootstrap sample has more than this share of distinct rows that occur once.
_MANY_SINGLES = 1 / 5
# Up to this share of repeated rows, the others get no effect, and so need no prediction.
_FEW_REPEATS = 0.1


def distinct_points(
    table: TrainingTable, targets: Float[np.ndarray, "n k"], group_correlation: float
) -> Points:
    """A table's distinct rows, each weighted by the independent observations that it holds."""
    weights, draws = table.weights, table.draws
    if table.groups is not None:
        # Repeats within a group count less, as they share its effect.
        places = partition(table.numbers, table.groups)[1]
        design_effect = 1 + (np.bincount(places, draws)[places] - 1) * group_correlation
        weights, draws = weights / design_effect, draws / design_effect
    points, places = dataclasses.replace(table, weights=weights, groups=None).points(targets)
    # Kish's effective number, since an entry's weight may exceed its draws.
    sizes = 1 / np.bincount(places, (weights / points.weights[places]) ** 2 / draws)
    chosen, pairs = partition(places, table.y)
    sizes = np.maximum(sizes.round(9) / copy_factor(places[chosen], np.bincount(pairs, draws)), 1)
    noisy = np.mean(points.squares.any(axis=1)) > NOISELESS
    if noisy and np.mean(sizes < 1.5) > _MANY_SINGLES:
        # Unlike an experiment, a sample has many rows that occur once, and a few equal targets in
        # it may be copies. They count as one, unless their row has a value that no other row has.
        doubtful = (np.bincount(places, draws > 1) > 0) & (sizes < _BEYOND_COPIES)
        sizes[doubtful & _has_peers(table.features[points.rows])] = 1
    squares = points.squares * (sizes / points.weights)[:, None]
    return dataclasses.replace(points, weights=sizes, squares=squares)


def _has_peers(X: Any) -> Bool[np.ndarray, " m"]:
    """Which rows share each of their values with another. Sparse rows count as having none."""
    found = np.full(X.shape[0], not scipy.sparse.issparse(X))
    for column in X.T if found.any() else ():
        _, which, counts = np.unique(column, return_inverse=True, return_counts=True)
        found &= counts[which] > 1
    return found


def known_means(
    points: Points, fitted: Float[np.ndarray, " m"], agreement: float
) -> Float[np.ndarray, " m"]:
    """Each point's posterior mean under normal effects and noise, given the model's value.

    Args:
        agreement: The chance that two unrelated rows have the same target.
    """
    repeated, residuals = points.weights > 1, points.means[:, 0] - fitted
    weights, squares = points.weights[repeated], residuals[repeated] ** 2
    within, precisions = points.squares[repeated].sum(), points.weights.copy()
    if not squares.any():
        return fitted
    if within > 0:
        own = points.squares[repeated, 0] * np.sum(weights - 1) / within
        ratios = (_POOLED + weights - 1) / (_POOLED + own)
        precisions[repeated] *= np.where(weights < _MANY, 1, ratios)
    # Discrete targets agree by chance. The prior adds as many replicates, with the total variance,
    # as are expected to agree before one differs.
    prior = agreement / (1 - agreement) if agreement < 1 else 0
    within += prior * (within + weights @ squares) / weights.sum()
    replicates = np.sum(weights - 1) + prior

    def cost(correlation: float) -> float:
        variances = correlation + (1 - correlation) / precisions[repeated]
        total = np.sum(squares / variances) + within / (1 - correlation)
        spread = np.log(variances).sum() + replicates * np.log1p(-correlation)
        return spread + (replicates + len(weights)) * np.log(total)

    return fitted + _shares(points, precisions, cost) * residuals


def known_chances(points: Points, fitted: Float[np.ndarray, "m c"]) -> Float[np.ndarray, "m c"]:
    """Each point's posterior mean under a Dirichlet prior about the model's probabilities.

    The points' means are their classes' shares.
    """
    repeated = points.weights > 1
    weights, counts = points.weights[repeated], (points.weights[:, None] * points.means)[repeated]
    chances, counts = fitted[repeated][counts > 0].clip(1e-300), counts[counts > 0]

    def cost(correlation: float) -> float:
        if not correlation:
            return -counts @ np.log(chances)
        size = 1 / correlation - 1
        each = gammaln(size * chances + counts) - gammaln(size * chances)
        total = gammaln(size + weights) - gammaln(size)
        # The prior is one pair of identical rows that differ in class.
        return total.sum() - each.sum() - np.log1p(-correlation)

    return fitted + _shares(points, points.weights, cost)[:, None] * (points.means - fitted)


def _shares(
    points: Points, precisions: Float[np.ndarray, " m"], cost: Callable[[float], float]
) -> Float[np.ndarray, " m"]:
    """The weight of each point's own mean, at the correlation of least cost.

    Args:
        precisions: Those of the means, in units of that of one row.
    """
    correlation = min(_CORRELATIONS, key=cost)
    return effect_parts(points) * precisions * correlation / (1 + (precisions - 1) * correlation)


def effect_parts(points: Points) -> Float[np.ndarray, " m"]:
    """The part of its random effect that each point gets."""
    weights = points.weights
    repeated = weights[weights > 1].sum() / weights.sum()
    return np.where(weights > 1, 1, max(repeated - _FEW_REPEATS, 0) / (1 - _FEW_REPEATS))
