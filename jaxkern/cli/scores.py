"""How well predictions match targets, as plain data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest
from sklearn import metrics

# A larger table of confusions would not be read.
_MOST_CONFUSED = 30


def scores(y: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Accuracy with precision, recall and F1, or without `classes` R² with RMSE and MAE.

    The three are means over the classes that occur in `y` or are predicted.
    """
    if not classes:
        return {
            "r2": float(metrics.r2_score(y, predicted)) if np.ptp(y) else math.nan,
            "rmse": float(metrics.root_mean_squared_error(y, predicted)),
            "mae": float(metrics.mean_absolute_error(y, predicted)),
        }
    _, table = _confusion(y, predicted, classes)
    precision, recall, f1 = _per_class(table).mean(axis=1).tolist()
    accuracy = float(np.trace(table) / table.sum())
    return {"accuracy": accuracy, "precision": precision, "recall": recall, "f1": f1}


def details(y: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """For classes: each one's scores, their confusions, and Wilson's 95 % interval of accuracy."""
    if not classes:
        return {}
    labels, table = _confusion(y, predicted, classes)
    rows = zip(labels, *_per_class(table).tolist(), table.sum(axis=1).tolist(), strict=True)
    interval = binomtest(int(np.trace(table)), len(y)).proportion_ci(method="wilson")
    names = ("class", "precision", "recall", "f1", "rows")
    return {
        "interval": [float(interval.low), float(interval.high)],
        "classes": [dict(zip(names, row, strict=True)) for row in rows],
        "confusion": table.tolist() if len(labels) <= _MOST_CONFUSED else None,
    }


def headline(found: dict[str, Any]) -> float:
    return found["accuracy" if "accuracy" in found else "r2"]


def guess(y: np.ndarray, count: int, classifies: bool) -> np.ndarray:
    """What needs no model: the commonest class, or the mean."""
    if not classifies:
        return np.full(count, y.mean())
    labels, counts = np.unique(y, return_counts=True)
    return np.full(count, labels[counts.argmax()], dtype=object)


def _confusion(y: Any, predicted: Any, classes: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The labels that occur, and the counts with a row for each true one."""
    y, predicted = list(map(str, y)), list(map(str, predicted))
    present = {*y, *predicted}
    labels = [label for label in classes if label in present] + sorted(present - set(classes))
    position = {label: k for k, label in enumerate(labels)}
    table = np.zeros((len(labels), len(labels)), int)
    np.add.at(table, ([position[a] for a in y], [position[b] for b in predicted]), 1)
    return labels, table


def _per_class(table: np.ndarray) -> np.ndarray:
    right, predicted, true = np.diag(table), table.sum(axis=0), table.sum(axis=1)
    return right / np.maximum([predicted, true, (predicted + true) / 2], 0.5)
