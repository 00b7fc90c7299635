"""The real metrics behind the losses, in NumPy. Each is `metric(predicted, y, weights)`.

Classes are numbers from zero, and with two of them the positive one is 1. A metric of ranks is
given decision values in place of predictions.
"""

import numpy as np


def accuracy(predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    return np.average(predicted == y, weights=weights)


def balanced_accuracy(predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    return accuracy(predicted, y, weights / np.bincount(y, weights)[y])


def f1(predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    return 2 * (weights @ (predicted * y)) / (weights @ (predicted + y))


def roc_auc(values: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    hits, alarms = (np.append(0, count) / count[-1] for count in _counts(values, y, weights))
    return np.trapezoid(hits, alarms)


def recall_at(precision: float, values: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    hits, alarms = _counts(values, y, weights)
    return hits[hits >= precision * (hits + alarms)].max(initial=0) / hits[-1]


def rmse(predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    return np.sqrt(np.average((predicted - y) ** 2, weights=weights))


def mae(predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    return np.average(np.abs(predicted - y), weights=weights)


def _counts(values: np.ndarray, y: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """The weight of the positive and of the negative rows at or above each distinct value."""
    rank = np.unique(-values, return_inverse=True)[1]
    return [np.cumsum(np.bincount(rank, weights * (y == side))) for side in (1, 0)]
