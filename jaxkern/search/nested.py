"""An estimate of a tuned model's future score, from rows that tuning never saw."""

import inspect
import numbers
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import PredefinedSplit
from sklearn.utils import indexable

from jaxkern.search.gradient_search import GradientSearchCV
from jaxkern.search.pipelines import SplitModel
from jaxkern.search.routing import on_pieces, on_rows, requested
from jaxkern.search.scoring import checked_score, scorers, takes_weights
from jaxkern.tuning.folds import assign_folds, folds, is_splitter


class NestedScore(NamedTuple):
    """The mean of the outer folds' `scores`.

    The standard error treats the folds as independent. They share training rows, so it is low.
    """

    mean: float
    standard_error: float
    scores: Float[np.ndarray, " k"]


def nested_score(
    search: BaseEstimator,
    X: Any,
    y: Any,
    *,
    cv: Any = None,
    scoring: Any = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    **params: Any,
) -> NestedScore:
    """Repeat a whole search on each outer fold's training rows, and score it on the rest.

    Args:
        search: A `GradientSearchCV`, or a model to tune with the defaults.
        cv: The outer folds, as for `folds`. None means the search's splitter if it has one, so
            that a split by time holds outside too, and otherwise five.
        scoring: One of scikit-learn's names, or a function `scoring(model, X, y)`. None means
            the search's `score`.
        sample_weight: It weights the fits and the scores.
        groups: They keep together in the outer folds and in the inner ones.
        params: For a pipeline's steps, as in `GradientSearchCV.fit`.

    Returns:
        The outer folds' `scores`, with their `mean` and its `standard_error`. The folds share
            training rows, so that error is on the low side.
    """
    if not isinstance(search, GradientSearchCV):
        search = GradientSearchCV(search)
    if np.iterable(search.cv) or isinstance(search.cv, PredefinedSplit):
        raise ValueError(
            "The search's cv names fixed rows, which an outer fold does not have. Give it a number "
            "of folds or a splitter."
        )
    if cv is None:
        cv = search.cv if is_splitter(search.cv) else 5
    search = clone(search).set_params(checkpoint=None, refit=True)
    y, _, _ = indexable(y, sample_weight, groups)
    metadata = {"sample_weight": sample_weight, "groups": groups, **params}
    # On all rows this only finds the observations and the machine's weights, and no score.
    model = SplitModel.of(
        search.estimator, X, y, metadata, cv if is_splitter(cv) else search.cv, search.scoring
    )
    sample_weight = model.metadata.sample_weight if sample_weight is None else sample_weight
    weights = {} if sample_weight is None else {"sample_weight": sample_weight}
    scorer = _scorer(search, scoring, weights)
    if scoring is None:
        weights |= model.metadata.scores
    groups = metadata.get(requested(cv, "split", "groups"))
    if isinstance(cv, numbers.Integral) and groups is None:
        pieces = assign_folds(model.observations, np.asarray(y), int(cv))
        if pieces.cuts_rows:
            whole = model.metadata.sample_weight
            metadata, weights = (on_pieces(each, pieces, whole) for each in (metadata, weights))
            model, pieces = model.in_pieces(pieces), pieces.as_rows()
        splits = pieces.splits()
    else:
        splits = folds(y, cv, groups, model.X)

    scores, n_rows = [], len(model.training.y)
    for train, test in splits:
        search.fit(*model.part(train, train), **on_rows(metadata, train, n_rows))
        if search.stop_reason_ == "interrupted":
            raise KeyboardInterrupt
        score = scorer(search, *model.part(test, train), **on_rows(weights, test, n_rows))
        scores.append(checked_score(score))
    error = np.std(scores, ddof=1) / np.sqrt(len(scores)) if len(scores) > 1 else np.nan
    return NestedScore(float(np.mean(scores)), float(error), np.array(scores))


def _scorer(search: GradientSearchCV, scoring: Any, weights: dict[str, Any]) -> Any:
    """The scorer, or an error now for one that would fail after a search."""
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise TypeError(
            f"scoring must be one name or one function, not {scoring!r}. For several scores, pass "
            "the search to scikit-learn's cross_validate."
        )
    scorer = scorers(search, scoring)["score"]
    try:
        inspect.signature(scorer).bind(search, "X", "y", **weights)
    except TypeError as error:
        arguments = ", ".join(["model", "X", "y", *weights])
        raise TypeError(f"scoring must take ({arguments}): {error}.") from None
    if weights and not takes_weights(scorer):
        raise TypeError(f"scoring={scoring!r} takes no sample_weight. Choose a score that does.")
    return scorer
