"""What may surround an estimator: a pipeline, one of scikit-learn's wrappers, a search."""

from collections.abc import Collection
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

# scikit-learn's estimators that fit copies of another to other targets, and where they hold it.
WRAPPERS = {
    "OneVsRestClassifier": "estimator",
    "MultiOutputClassifier": "estimator",
    "MultiOutputRegressor": "estimator",
    "TransformedTargetRegressor": "regressor",
}


def split_pipeline(model: Any, through: Collection[str] = ()) -> tuple[Pipeline | None, Any, str]:
    """The steps before the estimator, the estimator, and the prefix of its arguments.

    The steps are the model's own objects, and fitting them fits it.

    Args:
        through: The `WRAPPERS` inside which the estimator is sought.
    """
    if (kind := type(model).__name__) in through:
        head, estimator, prefix = split_pipeline(getattr(model, WRAPPERS[kind]), through)
        return head, estimator, f"{WRAPPERS[kind]}__{prefix}"
    if not isinstance(model, Pipeline):
        return None, model, ""
    *steps, (name, last) = model.steps
    inner, estimator, prefix = split_pipeline(last, through)
    steps = [pair for pair in [*steps, (name, inner)] if pair[1] not in (None, "passthrough")]
    head = Pipeline(steps, transform_input=model.transform_input) if steps else None
    return head, estimator, f"{name}__{prefix}"


def wrappers_of(model: BaseEstimator) -> list[BaseEstimator]:
    """The `WRAPPERS` around a model's last step, outermost first."""
    if inside := WRAPPERS.get(type(model).__name__):
        return [model, *wrappers_of(getattr(model, inside))]
    return wrappers_of(model[-1]) if isinstance(model, Pipeline) else []


def fit_prefix(model: BaseEstimator) -> str:
    """What a model puts before an argument for its last step's `fit`. A wrapper passes that on."""
    if inside := WRAPPERS.get(type(model).__name__):
        return fit_prefix(getattr(model, inside))
    return f"{model.steps[-1][0]}__{fit_prefix(model[-1])}" if isinstance(model, Pipeline) else ""


def final_model(model: Any) -> Any:
    """What a search, ours or scikit-learn's, has fitted on all rows. Any other model stays."""
    return getattr(model, "best_estimator_", model)


def last_step(model: Any, X: Any) -> tuple[Any, Any]:
    """The estimator inside a fitted search or pipeline, and what reaches it of the rows `X`."""
    head, estimator, _ = split_pipeline(final_model(model))
    return estimator, X if head is None or X is None else head.transform(X)


def feature_names(model: BaseEstimator) -> list[str] | None:
    """The names of the columns that reach a fitted model's kernel, if they have any."""
    head, estimator, _ = split_pipeline(model)
    names = getattr(estimator, "feature_names_in_", None)
    if names is None and head is not None:
        names = names_out(head)
    return None if names is None else list(map(str, names))


def names_out(head: Pipeline) -> list[str] | None:
    """Those of the features that a pipeline's earlier steps give, if it can tell them."""
    try:
        return list(head.get_feature_names_out())
    except AttributeError:
        # Some transformers name nothing, and a pipeline shows that only when it is asked.
        return None
