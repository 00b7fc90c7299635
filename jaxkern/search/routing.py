"""The metadata of a search: which step, splitter or score takes which argument of `fit`.

It follows scikit-learn's two conventions. Without metadata routing a name says whose it is, as
`svc__sample_weight` does. With it, each step requests what it wants. Either way the machine takes
`sample_weight` and the folds take `groups`, unless they were told otherwise.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import get_routing_for_object

from jaxkern.estimators.wrappers import WRAPPERS, split_pipeline, wrappers_of
from jaxkern.tuning.folds import FoldPieces


class Metadata(NamedTuple):
    """The machine's weights, the folds' groups, and what earlier steps and the scores request."""

    sample_weight: Any
    groups: Any
    steps: dict[str, Any]
    scores: dict[str, Any]


def route(
    given: Mapping[str, Any],
    head: Pipeline | None,
    estimator: BaseEstimator,
    prefix: str,
    cv: Any,
    scored: set[str],
) -> Metadata:
    """Share out what was `given` to `fit`, among the parts from `split_pipeline` and the folds.

    Args:
        scored: The keys that the scores request.
    """
    given = {name: value for name, value in given.items() if value is not None}
    weights, groups = requested(estimator, "fit", "sample_weight"), requested(cv, "split", "groups")
    if get_config()["enable_metadata_routing"]:
        steps = get_routing_for_object(head).consumes("fit_transform", given)
    else:
        if prefix and prefix + "sample_weight" in given:
            if "sample_weight" in given:
                raise TypeError(f"Pass sample_weight or {prefix}sample_weight, and not both.")
            weights = prefix + "sample_weight"
        known = {} if head is None else head.get_params()
        steps = {name for name in given if name.rpartition("__")[0] in known}
    if unknown := given.keys() - steps - scored - {weights, groups, "sample_weight", "groups"}:
        raise TypeError(
            f"fit got {', '.join(sorted(unknown))}, which nothing in the model takes. Name a "
            "pipeline's step, as in svc__sample_weight, or with metadata routing let the step "
            "request it."
        )
    others = ({name: given[name] for name in names} for names in (steps, scored & given.keys()))
    return Metadata(given.get(weights), given.get(groups), *others)


def requested(consumer: Any, method: str, name: str) -> str:
    """The key under which `consumer` takes `name`. It is empty if the consumer declined it."""
    if not get_config()["enable_metadata_routing"]:
        return name
    request = getattr(get_routing_for_object(consumer), method).requests.get(name)
    return request if isinstance(request, str) else "" if request is False else name


def score_requests(scorer: Any, model: BaseEstimator) -> dict[str, Any]:
    """Under metadata routing, the requests of a metric's scorer, or else of the model's `score`."""
    if not get_config()["enable_metadata_routing"]:
        return {}
    owner = scorer if hasattr(scorer, "_score_func") else split_pipeline(model)[1]
    own = _own_requests(owner)
    return {"sample_weight": False} if own is None else dict(own.score.requests)


def _own_requests(owner: Any) -> Any:
    """An object's own requests. One that routes metadata to others has them in a private field."""
    routing = get_routing_for_object(owner)
    return getattr(routing, "_self_request", routing)


def score_keys(scoring: Any, model: BaseEstimator) -> set[str]:
    """The keys of the metadata that a `scoring` argument asks for."""
    several = scoring.values() if isinstance(scoring, dict) else [scoring]
    requests = (pair for scorer in several for pair in score_requests(scorer, model).items())
    return {name if request is True else request for name, request in requests if request}


def with_default_requests(model: BaseEstimator) -> BaseEstimator:
    """Set each open request for weights in `fit`: the machine takes them, and no other step does.

    scikit-learn's own `fit` of the whole model then routes them as the search does.
    """
    if get_config()["enable_metadata_routing"]:
        machine = split_pipeline(model, WRAPPERS)[1]
        for part in [model, *model.get_params().values()]:
            if isinstance(part, BaseEstimator) and hasattr(part, "set_fit_request"):
                requests = (_own_requests(part) or part._get_metadata_request()).fit.requests
                if requests.get("sample_weight", False) is None:
                    part.set_fit_request(
                        sample_weight=part is machine or part in wrappers_of(model)
                    )
    return model


def on_rows(metadata: Mapping[str, Any], rows: np.ndarray, n_rows: int) -> dict[str, Any]:
    """The metadata of some rows. A value that has no entry per row is passed whole."""

    def per_row(value: Any) -> bool:
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        return tuple(shape[:1]) == (n_rows,)

    return {n: _safe_indexing(v, rows) if per_row(v) else v for n, v in metadata.items()}


def on_pieces(metadata: Mapping[str, Any], pieces: FoldPieces, weights: Any) -> dict[str, Any]:
    """The metadata with a row for each piece. Where it holds the `weights`, they are shared out."""
    found = on_rows(metadata, pieces.rows, len(weights))
    return found | {n: found[n] * pieces.shares for n, v in metadata.items() if v is weights}
