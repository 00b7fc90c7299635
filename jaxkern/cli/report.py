"""The report as plain data: what `--json` prints, and what a model file keeps."""

import collections
import contextlib
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from jaxkern.cli.design import on_columns
from jaxkern.cli.scores import details, headline, scores
from jaxkern.estimators.auto import AutoEstimator
from jaxkern.estimators.base import MachineEstimator
from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.inspection import relevance
from jaxkern.estimators.pipelines import split_pipeline
from jaxkern.io.names import numbered
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import unmark

Report = dict[str, Any]

# Relevance works on dense rows.
_WIDEST = 5000
_MOST_RELEVANT = 1000


def of_model(model: Any) -> Report:
    """What a fitted model says about itself."""
    if isinstance(model, Kernel):
        return {"kernel": repr(model)}
    estimator = split_pipeline(getattr(model, "best_estimator_", model))[1]
    kernel = getattr(estimator, "kernel_", None)
    settings = estimator.get_params(deep=False)
    found = {
        "estimator": type(estimator).__name__,
        "features": getattr(estimator, "n_features_in_", None),
        "kernel": kernel and repr(kernel),
        **{n: unmark(settings[n])[0] for n in ("C", "nu", "epsilon", "alpha") if n in settings},
    }
    if isinstance(estimator, MachineEstimator) and kernel:
        name = "landmarks" if settings.get("n_landmarks") else "support_vectors"
        found[name] = Expansion.of(estimator).coef.shape[0]
    if isinstance(estimator, AutoEstimator) and kernel:
        found |= {"machines": estimator.machines_, "steps": estimator.notes_}
    return found | (of_search(model) if hasattr(model, "history_") else {})


def of_pipeline(model: Pipeline) -> Report:
    """As `of_model`, in terms of the file's columns."""
    prepare, estimator = model[0], model[-1]
    sources = list(prepare.feature_sources())
    found = of_model(model) | {"kernel": repr(on_columns(estimator.kernel_, sources))}
    if len(sources) > _WIDEST:
        return found
    # A very large model has no relevance, and that must not cost the model.
    with contextlib.suppress(TypeError):
        # Alone, the estimator numbers its features. Their names need not be distinct.
        shares: Any = collections.Counter()
        for feature, share in relevance(estimator).items():
            shares[sources[int(feature.removeprefix("x"))]] += share
        found["relevance"] = dict(shares.most_common(_MOST_RELEVANT))
    return found


def of_automatic(model: AutoEstimator, columns: list[str]) -> Report:
    """As `of_model`, with the relevance. A file without `columns` numbers its features from 1."""
    found, names = of_model(model), columns or numbered(model.n_features_in_)
    renamed = dict(zip(model.encoder_.columns_ or (), names, strict=True))
    with contextlib.suppress(TypeError):
        shares = list(model.relevance_.items())[:_MOST_RELEVANT]
        found["relevance"] = {renamed[name]: share for name, share in shares}
    return found


def of_search(search: Any) -> Report:
    """Of a search, or of an automatic estimator's."""
    best = next(step for step in reversed(search.history_) if step["accepted"])
    return {
        "tuning": {
            "loss_name": search.history_[-1]["loss_name"],
            "loss": getattr(search, "best_loss_", best["loss"]),
            "evaluations": len(search.history_),
            "stop_reason": search.stop_reason_,
        }
    }


def of_predictions(
    y: np.ndarray, predicted: dict[str, np.ndarray], source: str, classes: tuple[str, ...]
) -> Report:
    """`predicted` holds the model's predictions under "model", and any baselines'."""
    found = {name: scores(y, each, classes) for name, each in predicted.items()}
    return {
        "test_score" if source == "test" else "held_out_score": headline(found["model"]),
        "scores": {"source": source, "rows": len(y), **found}
        | details(y, predicted["model"], classes),
    }
