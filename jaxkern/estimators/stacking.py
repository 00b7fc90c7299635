"""Blending machines by their held-out values (Wolpert, 1992), which also calibrates classes."""

import math

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize, nnls
from scipy.special import log_softmax

# The precision of the prior that the machines deserve equal weights.
_EQUAL = 10.0
_STEPS = 300


def blend_numbers(
    held_out: Float[np.ndarray, "t m"], y: Float[np.ndarray, " m"]
) -> Float[np.ndarray, " t"]:
    """The factors of the best average, shrunk to zero as far as the held-out values ask."""
    errors = held_out - y
    noise = np.mean(errors**2) or 1
    pulls = math.sqrt(_EQUAL) * np.eye(len(errors))
    design = np.vstack([errors.T / np.sqrt(noise), pulls, np.ones(len(errors))])
    # The least of a sum of squares on the simplex lies on the ray of this solution.
    weights = nnls(design, np.eye(1, len(design), len(design) - 1)[0])[0]
    weights /= weights.sum()
    values = weights @ held_out
    return weights * np.clip((values @ y + noise) / (values @ values + noise), 0, 1)


def mean_of_square(
    roots: Float[np.ndarray, " m"], truth: Float[np.ndarray, " m"]
) -> Float[np.ndarray, " 3"]:
    """The polynomial, lowest power first, that gives a target's mean from its predicted root.

    It is the square plus a variance that may grow with the root. That variance is found by
    multiplicative steps on Poisson's loss, in which large errors do not drown the small.
    """
    basis, squares = np.vander(roots, 3, increasing=True), (truth - roots) ** 2
    totals = basis.sum(axis=0).clip(1e-300)
    coef = basis.any(axis=0) * squares.sum() / 3 / totals
    for _ in range(_STEPS):
        coef *= (squares / (basis @ coef).clip(1e-300)) @ basis / totals
    coef[2] += 1
    # An SVM tends to the median, which for a skewed target lies below the mean.
    return coef * np.sum(truth**2) / (totals @ coef)


def blend_classes(
    held_out: Float[np.ndarray, "t m k"], labels: np.ndarray, weights: Float[np.ndarray, " m"]
) -> tuple[Float[np.ndarray, " t"], Float[np.ndarray, " k"]]:
    """A factor for each member and an offset for each class, whose sum is calibrated logits."""
    alone = [_softmax_fit(each[None], labels, weights, np.ones(1), 1)[0] for each in held_out]
    return _softmax_fit(held_out, labels, weights, np.concatenate(alone) / len(alone), _EQUAL)


def _softmax_fit(
    values: np.ndarray, labels: np.ndarray, weights: np.ndarray, centre: np.ndarray, pull: float
) -> tuple[np.ndarray, np.ndarray]:
    """Multinomial logistic regression with factors that are not negative, drawn to `centre`."""
    count, size, width = values.shape
    n_classes, unit = max(width, 2), np.where(centre > 0, centre * count, 1)
    # One row's worth of doubt keeps the factors finite where the classes are separated.
    targets = np.eye(n_classes)[labels] * size / (size + 1) + 1 / (size + 1) / n_classes

    def cost(point: np.ndarray) -> tuple[float, np.ndarray]:
        factors, offsets = point[:count], point[count:]
        logs = log_softmax(as_logits(np.tensordot(factors, values, 1) + offsets), axis=1)
        slopes = (weights[:, None] * (np.exp(logs) - targets))[:, -width:]
        away = pull * (factors - centre) / unit**2
        value = (away @ (factors - centre) + offsets @ offsets) / 2 - weights @ (
            targets * logs
        ).sum(1)
        return value, np.append(np.tensordot(values, slopes, 2) + away, slopes.sum(0) + offsets)

    bounds = [(0, None)] * count + [(None, None)] * width
    point = minimize(cost, np.append(centre, np.zeros(width)), jac=True, bounds=bounds).x
    return point[:count], point[count:]


def as_logits(values: Float[np.ndarray, "m k"]) -> Float[np.ndarray, "m c"]:
    """A column for each class. The one machine of two classes gives the log odds of the second."""
    return np.hstack([np.zeros_like(values), values]) if values.shape[1] == 1 else values
