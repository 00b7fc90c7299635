"""An estimate of a tuned model's future score, from rows that tuning never saw."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from sklearn.base import clone
from sklearn.metrics import check_scoring
from sklearn.model_selection import PredefinedSplit
from sklearn.utils import _safe_indexing, get_tags, indexable

from jaxkern.estimators.search import GradientSearchCV
from jaxkern.tuning.folds import folds


class NestedScore(NamedTuple):
    """The mean of the outer folds' `scores`.

    The standard error treats the folds as independent. They share training rows, so it is low.
    """

    mean: float
    standard_error: float
    scores: Float[np.ndarray, " k"]


def nested_score(
    search: Any,
    X: Any,
    y: Any,
    *,
    cv: Any = None,
    scoring: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
) -> NestedScore:
    """Repeat a whole search on each outer fold's training rows, and score it on the rest.

    Args:
        search: A `GradientSearchCV`, or a model to tune with the defaults.
        cv: The outer folds, as for `folds`. None means the search's splitter if it has one, so
            that a split by time holds outside too, and otherwise five.
        scoring: Any of scikit-learn's. None means accuracy, or R² for regression.
        sample_weight: It weights the fits and the scores.
        groups: They keep together in the outer folds and in the inner ones.
    """
    if not isinstance(search, GradientSearchCV):
        search = GradientSearchCV(search)
    if np.iterable(search.cv) or isinstance(search.cv, PredefinedSplit):
        raise ValueError(
            "The search's cv names fixed rows, which an outer fold does not have. Give it a number "
            "of folds or a splitter."
        )
    if cv is None:
        cv = search.cv if hasattr(search.cv, "split") else 5
    search = clone(search).set_params(checkpoint=None, refit=True)
    scorer, pairwise = check_scoring(search, scoring), get_tags(search).input_tags.pairwise
    X, y, sample_weight, groups = indexable(X, y, sample_weight, groups)

    def take(rows: np.ndarray, train: np.ndarray) -> list[Any]:
        parts = [a if a is None else _safe_indexing(a, rows) for a in (X, y, sample_weight, groups)]
        if pairwise:
            parts[0] = _safe_indexing(parts[0], train, axis=1)
        return parts

    scores = []
    for train, test in folds(y, cv, groups, X):
        if search.fit(*take(train, train)).stop_reason_ == "interrupted":
            raise KeyboardInterrupt
        rows, targets, weights, _ = take(test, train)
        scores.append(scorer(search, rows, targets, sample_weight=weights))
    error = np.std(scores, ddof=1) / np.sqrt(len(scores)) if len(scores) > 1 else np.nan
    return NestedScore(float(np.mean(scores)), float(error), np.array(scores))
