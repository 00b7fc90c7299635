"""Blending machines by their held-out values (Wolpert, 1992), which also calibrates classes."""

import math

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize, nnls
from scipy.special import log_softmax

# The precision of the prior that the machines deserve equal weights.
_EQUAL = 10.0


def blend_numbers(
    held_out: Float[np.ndarray, "t m"], y: Float[np.ndarray, " m"], weights: Float[np.ndarray, " m"]
) -> Float[np.ndarray, " t"]:
    """The factors of the best average, shrunk to zero as far as the held-out values ask."""
    held_out, y = held_out * np.sqrt(weights), y * np.sqrt(weights)
    errors = held_out - y
    noise = np.sum(errors**2) / len(errors) / (min(len(y), weights.sum()) or 1) or 1
    prior = math.sqrt(_EQUAL) * np.eye(len(errors))
    design = np.vstack([errors.T / np.sqrt(noise), prior, np.ones(len(errors))])
    # Least squares on the simplex, by NNLS and then normalising.
    shares = nnls(design, np.eye(1, len(design), len(design) - 1)[0])[0]
    shares /= shares.sum()
    values = shares @ held_out
    return shares * np.clip((values @ y + noise) / (values @ values + noise), 0, 1)


def blend_classes(
    held_out: Float[np.ndarray, "t m k"],
    counts: Float[np.ndarray, "m c"],
    shares: Float[np.ndarray, " c"],
) -> tuple[Float[np.ndarray, " t"], Float[np.ndarray, " k"]]:
    """A factor for each member and an offset for each class, whose sum is calibrated logits.

    Args:
        counts: The weight of each class at each point.
        shares: Those of the classes in the whole table. A sample favours rare classes, and folds
            may test some hardly or never. The prior correction of case-control studies undoes that.
    """
    size, even = counts.sum(), 1 / len(shares)
    # Label smoothing, as in Platt scaling, keeps the factors finite where classes are separated.
    targets = (counts * size + even * counts.sum(axis=1, keepdims=True)) / (size + 1)
    shift = np.log((counts.sum(axis=0) + even) / (size * shares + even))
    alone = [_softmax_fit(each[None], targets, shift, np.ones(1), 1)[0] for each in held_out]
    return _softmax_fit(held_out, targets, shift, np.concatenate(alone) / len(alone), _EQUAL)


def _softmax_fit(
    values: np.ndarray, targets: np.ndarray, shift: np.ndarray, centre: np.ndarray, precision: float
) -> tuple[np.ndarray, np.ndarray]:
    """Multinomial logistic regression with factors that are not negative, drawn to `centre`."""
    count, _, width = values.shape
    weights, unit = targets.sum(axis=1, keepdims=True), np.where(centre > 0, centre * count, 1)

    def cost(point: np.ndarray) -> tuple[float, np.ndarray]:
        factors, offsets = point[:count], point[count:]
        logs = log_softmax(as_logits(np.tensordot(factors, values, 1) + offsets) + shift, axis=1)
        slopes = (weights * np.exp(logs) - targets)[:, -width:]
        away = precision * (factors - centre) / unit**2
        value = (away @ (factors - centre) + offsets @ offsets) / 2 - np.sum(targets * logs)
        return value, np.append(np.tensordot(values, slopes, 2) + away, slopes.sum(0) + offsets)

    bounds = [(0, None)] * count + [(None, None)] * width
    start, options = np.append(centre, np.zeros(width)), {"ftol": 1e-15, "gtol": 1e-9}
    point = minimize(cost, start, jac=True, bounds=bounds, options=options).x
    return point[:count], point[count:]


def as_logits(values: Float[np.ndarray, "m k"]) -> Float[np.ndarray, "m c"]:
    """A column for each class. The one machine of two classes gives the log odds of the second."""
    return np.hstack([np.zeros_like(values), values]) if values.shape[1] == 1 else values
