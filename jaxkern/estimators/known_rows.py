"""What the training rows say of a new row that is identical to some of them.

Such rows share a random effect. Its variance is estimated from how well the repeats agree with each
other, beside how well they agree with the model. So a noiseless category is remembered, while the
noisy mean of a few replicates is not. A row that occurs once gets the effect in proportion to the
share of the table that is repeated.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy.special import expit, gammaln

from jaxkern.machines.repeats import Points

# The correlations among identical rows that are tried.
_CORRELATIONS = np.append(0, expit(np.arange(-10, 20, 0.1)))
# A point of this many rows has a variance of its own, which is drawn to the pooled one with these
# degrees of freedom (Smyth, 2004). Fewer rows of a skewed target would mislead.
_MANY, _POOLED = 30, 2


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
    # The prior is as many replicates as are expected to agree before one differs.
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
    correlation, weights = min(_CORRELATIONS, key=cost), points.weights
    shares = precisions * correlation / (1 + (precisions - 1) * correlation)
    repeated = weights[weights > 1].sum() / weights.sum()
    return shares * np.where(weights > 1, 1, repeated)
