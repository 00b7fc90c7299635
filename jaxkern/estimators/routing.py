"""Where the weights, groups and other metadata of a search go, by scikit-learn's two conventions.

Without metadata routing a name says whose it is, as `svc__sample_weight` does. With it, each step
requests what it wants. Either way the machine takes `sample_weight` and the folds take `groups`,
unless they were told otherwise.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import get_routing_for_object


class Metadata(NamedTuple):
    """The machine's weights, the folds' groups, and the arguments of a pipeline's earlier steps."""

    sample_weight: Any
    groups: Any
    steps: dict[str, Any]


def route(
    given: Mapping[str, Any], head: Pipeline | None, estimator: Any, prefix: str, cv: Any
) -> Metadata:
    """Share out what was `given` to `fit`, among the parts from `split_pipeline` and the folds."""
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
    if unknown := given.keys() - steps - {weights, groups, "sample_weight", "groups"}:
        raise TypeError(
            f"fit got {', '.join(sorted(unknown))}, which nothing in the model takes. Name a "
            "pipeline's step, as in svc__sample_weight, or with metadata routing let the step "
            "request it."
        )
    return Metadata(given.get(weights), given.get(groups), {name: given[name] for name in steps})


def requested(consumer: Any, method: str, name: str) -> str:
    """The key under which `consumer` takes `name`. It is empty if the consumer declined it."""
    if not get_config()["enable_metadata_routing"]:
        return name
    request = getattr(get_routing_for_object(consumer), method).requests.get(name)
    return request if isinstance(request, str) else "" if request is False else name


def on_rows(metadata: Mapping[str, Any], rows: np.ndarray, n_rows: int) -> dict[str, Any]:
    """The metadata of some rows. A value that has no entry per row is passed whole."""

    def per_row(value: Any) -> bool:
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        return tuple(shape[:1]) == (n_rows,)

    return {n: _safe_indexing(v, rows) if per_row(v) else v for n, v in metadata.items()}
