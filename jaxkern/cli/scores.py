"""How well predictions match targets, as plain data. A weight is that many copies of a row."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn import metrics

# A larger table of confusions would not be read.
_MOST_CONFUSED = 30


@dataclasses.dataclass(frozen=True)
class Predictions:
    """True targets, and the predictions of "model" and of any baselines, "guess" and "untuned".

    Attributes:
        lines: Each row's line in its file. A row of counts may occur once for each fold.
        source: "test" or "held out".
        folds: The number of models that made them, each for rows of its own.
    """

    y: np.ndarray
    predicted: dict[str, np.ndarray]
    weights: np.ndarray | None
    lines: np.ndarray
    source: str
    folds: int = 1

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        first = parts[0]
        predicted = {n: np.concatenate([p.predicted[n] for p in parts]) for n in first.predicted}
        weights = [part.weights for part in parts if part.weights is not None]
        return cls(
            np.concatenate([part.y for part in parts]),
            predicted,
            np.concatenate(weights) if weights else None,
            np.concatenate([part.lines for part in parts]),
            first.source,
            len(parts),
        )


def scores(
    y: np.ndarray, predicted: np.ndarray, classes: Sequence[str], weights: np.ndarray | None = None
) -> dict[str, float]:
    """Accuracy with precision, recall and F1, or without `classes` R² with RMSE and MAE.

    The three are means over the classes that occur in `y` or are predicted.
    """
    if not classes:
        weighted = {"sample_weight": weights}
        return {
            "r2": float(metrics.r2_score(y, predicted, **weighted)) if np.ptp(y) else math.nan,
            "rmse": float(metrics.root_mean_squared_error(y, predicted, **weighted)),
            "mae": float(metrics.mean_absolute_error(y, predicted, **weighted)),
        }
    _, true, guessed = _coded(y, predicted, classes)
    with _without_label_warnings():
        precision, recall, f1, _ = metrics.precision_recall_fscore_support(
            true, guessed, average="macro", sample_weight=weights, zero_division=0
        )
    accuracy = float(np.average(true == guessed, weights=weights))
    return {"accuracy": accuracy, "precision": precision, "recall": recall, "f1": f1}


def details(
    y: np.ndarray, predicted: np.ndarray, classes: Sequence[str], weights: np.ndarray | None
) -> dict[str, Any]:
    """For classes: each one's scores, their confusions, and a 95 % interval of accuracy."""
    if not classes:
        return {}
    labels, true, guessed = _coded(y, predicted, classes)
    with _without_label_warnings():
        table = metrics.confusion_matrix(true, guessed, sample_weight=weights)
        *by_class, _ = metrics.precision_recall_fscore_support(
            true, guessed, sample_weight=weights, zero_division=0
        )
    rows = zip(labels, *np.array(by_class).tolist(), table.sum(axis=1).tolist(), strict=True)
    names = ("class", "precision", "recall", "f1", "rows")
    return {
        "interval": _wilson(float(np.trace(table)), float(table.sum())),
        "classes": [dict(zip(names, row, strict=True)) for row in rows],
        "confusion": table.tolist() if len(labels) <= _MOST_CONFUSED else None,
    }


def headline(found: dict[str, float]) -> float:
    return found["accuracy" if "accuracy" in found else "r2"]


def guess(y: np.ndarray, weights: np.ndarray | None, count: int, classifies: bool) -> np.ndarray:
    """The baseline without a model: the commonest class, or the mean."""
    if not classifies:
        return np.full(count, np.average(y, weights=weights))
    labels, codes = np.unique(y, return_inverse=True)
    return np.full(count, labels[np.bincount(codes, weights).argmax()], dtype=object)


def _without_label_warnings() -> AbstractContextManager[None]:
    """scikit-learn warns of a single label or of very many. Either is normal in a few test rows."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _wilson(right: float, total: float) -> list[float]:
    """Wilson's score interval. SciPy's takes only whole counts."""
    z = float(ndtri(0.975))
    middle = right + z**2 / 2
    radius = z * math.sqrt(right * max(1 - right / total, 0) + z**2 / 4)
    return [min(max((middle + side) / (total + z**2), 0.0), 1.0) for side in (-radius, radius)]


def _coded(
    y: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The labels that occur, training's first, and each true and predicted one's position there."""
    texts = list(map(str, y)), list(map(str, predicted))
    present = {*texts[0], *texts[1]}
    labels = [label for label in classes if label in present] + sorted(present - set(classes))
    true, guessed = (pd.Index(labels).get_indexer(each) for each in texts)
    return labels, true, guessed
