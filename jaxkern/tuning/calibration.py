"""From decision values to log odds: logistic regression on held-out values (Platt, 1999).

`fit_logits` serves the probabilities of an SVM and the blend of an automatic classifier. The losses
need only one factor, but need it under `jit` and with derivatives, which is `scaled_logits`.
"""

from typing import Any, TypeAlias

import jax
import numpy as np
import scipy
from jaxtyping import Float
from scipy.special import expit, log_softmax

from jaxkern.solver.arrays import constant, namespace, while_loop

Vector: TypeAlias = Float[Any, " n"]

_MAX_NEWTON_STEPS = 100


def smoothed_targets(y: Any, weights: Any, counts: Any = None) -> Any:
    """Label smoothing, as in Platt scaling, which keeps the slope finite.

    Args:
        counts: The observations that each row stands for. None means one, if it has weight.
    """
    counts = (weights > 0).astype(y.dtype) if counts is None else counts
    positives, negatives = (namespace(y).where(side, counts, 0).sum() for side in (y > 0, y < 0))
    return namespace(y).where(y > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))


def scaled_logits(values: Vector, y: Vector, weights: Vector) -> tuple[Vector, Any]:
    """Temperature scaling: the best log odds that are a multiple of the values, and that factor."""
    xp, share, targets = namespace(values), weights / weights.sum(), smoothed_targets(y, weights)
    values = xp.where(weights > 0, values, 0)
    size = constant(xp, abs(values).max())
    size = xp.where(size > 0, size, 1)
    values, known = values / size, constant(xp, (values / size, share, targets))

    def newton(slope: Any, values: Vector, share: Vector, targets: Vector) -> Any:
        chance = logistic(slope * values)
        rise = (share * values * (chance - targets)).sum()
        bend = (share * values**2 * chance * (1 - chance)).sum()
        return xp.maximum(slope - rise / xp.where(bend > 0, bend, 1), 0)

    # The derivative in the slope is concave, so Newton's method climbs to its root from zero.
    zero, enough = xp.zeros((), values.dtype), 1 - xp.finfo(values.dtype).eps ** 0.5
    slope = while_loop(
        xp,
        lambda carry: (carry[1] < enough * carry[0]) & (carry[2] < _MAX_NEWTON_STEPS),
        lambda carry: (newton(carry[0], *known), carry[0], carry[2] + 1),
        (zero, zero - 1, 0),
    )[0]
    # The loop saw no gradients. One more step on the traced values gives the slope its first
    # derivative, and two its second.
    for _ in range(0 if xp is np else 2):
        slope = newton(slope, values, share, targets)
    return slope * values, slope / size


def logistic(logits: Vector) -> Vector:
    """The sigmoid, in NumPy or JAX."""
    return expit(logits) if namespace(logits) is np else jax.nn.sigmoid(logits)


def as_logits(values: Float[np.ndarray, "m k"]) -> Float[np.ndarray, "m c"]:
    """A column for each class. The one machine of two classes gives the log odds of the second."""
    return np.hstack([np.zeros_like(values), values]) if values.shape[1] == 1 else values


def fit_logits(
    values: Float[np.ndarray, "t m k"],
    targets: Float[np.ndarray, "m c"],
    start: Float[np.ndarray, " t"],
    *,
    least: float = 0.0,
    precisions: tuple[Float[np.ndarray, " t"] | float, float] = (0.0, 0.0),
    shift: Float[np.ndarray, " c"] | float = 0.0,
) -> tuple[Float[np.ndarray, " t"], Float[np.ndarray, " k"]]:
    """The most likely factor on each model's values, and offset for each of their columns.

    Args:
        targets: The weight of each class in each row.
        start: The factors from which the search starts. They are at `least` that large.
        precisions: Of a normal prior on the factors about `start`, and on the offsets about zero.
        shift: Is added to the logits while they are fitted.
    """
    count, _, width = values.shape
    weights, centre = targets.sum(axis=1, keepdims=True), np.append(start, np.zeros(width))
    precision = np.append(np.broadcast_to(precisions[0], count), np.full(width, precisions[1]))

    def cost(point: np.ndarray) -> tuple[float, np.ndarray]:
        outputs = np.tensordot(point[:count], values, 1) + point[count:]
        logs, prior = log_softmax(as_logits(outputs) + shift, axis=1), precision * (point - centre)
        slopes = (weights * np.exp(logs) - targets)[:, -width:]
        gradient = np.append(np.tensordot(values, slopes, 2), slopes.sum(axis=0)) + prior
        return prior @ (point - centre) / 2 - np.sum(targets * logs), gradient

    bounds = [(least, None)] * count + [(None, None)] * width
    options = {"ftol": 1e-15, "gtol": 1e-10}
    point = scipy.optimize.minimize(cost, centre, jac=True, bounds=bounds, options=options).x
    return point[:count], point[count:]
