"""The report as plain data: what `--json` prints, and what a model file keeps."""

import collections
import contextlib
import json
import math
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from jaxkern.auto.estimators import AutoEstimator
from jaxkern.cli.design import on_columns
from jaxkern.cli.scores import Predictions, details, headline, scores
from jaxkern.estimators.base import KernelEstimator, MachineEstimator
from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.wrappers import final_model, split_pipeline
from jaxkern.inspection.relevance import relevance
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import unmark
from jaxkern.machines.model import Model
from jaxkern.machines.targets import dominant
from jaxkern.search.gradient_search import GradientSearchCV
from jaxkern.tuning.tune import best_index

Report = dict[str, Any]

# The most features for which relevance is computed, since it makes the rows dense.
_WIDEST = 5000
_MOST_RELEVANT = 1000


def of_model(model: BaseEstimator | Kernel | Model) -> Report:
    """What a fitted model says about itself."""
    if isinstance(model, Kernel | Model):
        return {"kernel": repr(model if isinstance(model, Kernel) else model.kernel)}
    estimator = split_pipeline(final_model(model))[1]
    has_kernel = isinstance(estimator, KernelEstimator | AutoEstimator)
    settings = estimator.get_params(deep=False)
    found = {
        "estimator": type(estimator).__name__,
        # A search without a final fit has none, nor has a model of texts.
        "features": getattr(estimator, "n_features_in_", None),
        "kernel": repr(estimator.kernel_) if has_kernel else None,
        **{n: unmark(settings[n])[0] for n in ("C", "nu", "epsilon", "alpha") if n in settings},
    }
    if isinstance(estimator, MachineEstimator):
        name = "landmarks" if estimator.has_landmarks else "support_vectors"
        fitted = estimator.function()
        found[name] = fitted.coef.shape[0] if isinstance(fitted, Expansion) else len(fitted.centres)
    if isinstance(estimator, AutoEstimator):
        found |= {"machines": estimator.machines_, "steps": estimator.notes_}
    if isinstance(model, GradientSearchCV | AutoEstimator):
        found |= of_search(model)
    return found


def of_pipeline(model: Pipeline) -> Report:
    """As `of_model`, in terms of the file's columns."""
    prepare, estimator = model[0], model[-1]
    sources = list(prepare.feature_sources())
    found = of_model(model) | {"kernel": repr(on_columns(estimator.kernel_, sources))}
    if len(sources) > _WIDEST:
        return found
    # `relevance` refuses a very large model. The report then does without it.
    with contextlib.suppress(TypeError):
        # Outside its pipeline the estimator's features are x0, x1 and so on. Those are distinct,
        # as the names in the pipeline may not be.
        shares = collections.defaultdict[str, float](float)
        for feature, share in relevance(estimator).items():
            shares[sources[int(feature.removeprefix("x"))]] += share
        found["relevance"] = dict(
            sorted(shares.items(), key=lambda item: -item[1])[:_MOST_RELEVANT]
        )
    return found


def of_automatic(model: AutoEstimator, warned: Collection[str]) -> Report:
    """As `of_model`, with the relevance, and without the steps of which the fit has `warned`."""
    found = of_model(model) | {"steps": [note for note in model.notes_ if note not in warned]}
    with contextlib.suppress(TypeError):
        shares = list(model.relevance_.items())[:_MOST_RELEVANT]
        if not model.encoder_.named_:
            # A file numbers its features from 1, and an array from 0.
            shares = [(f"x{int(name[1:]) + 1}", share) for name, share in shares]
        found["relevance"] = dict(shares)
    return found


def of_search(search: GradientSearchCV | AutoEstimator) -> Report:
    """How the tuning went, in a search or an automatic estimator."""
    best = search.history_[best_index(search.history_)]
    return {
        "tuning": {
            "loss_name": search.history_[-1]["loss_name"],
            "loss": search.best_loss_ if isinstance(search, GradientSearchCV) else best["loss"],
            "evaluations": len(search.history_),
            "stop_reason": search.stop_reason_,
        }
    }


def of_predictions(scored: Predictions, classes: tuple[str, ...]) -> Report:
    y, predicted, weights = scored.y, scored.predicted, scored.weights
    found = {name: scores(y, each, classes, weights) for name, each in predicted.items()}
    size: Report = {"rows": len(np.unique(scored.lines))}
    if weights is not None:
        size["weight"] = float(weights.sum())
    return {
        "test_score" if scored.source == "test" else "held_out_score": headline(found["model"]),
        "scores": {"source": scored.source, "folds": scored.folds, **size, **found}
        | details(y, predicted["model"], classes, weights),
    }


def lone_target_notes(scored: Predictions, classes: tuple[str, ...]) -> list[str]:
    """A sentence on a scored row that decides the score by itself, with the score of the rest."""
    y, weights = scored.y, np.ones(len(scored.y)) if scored.weights is None else scored.weights
    if classes or not (lone := dominant(y, weights)).any():
        return []
    rest = scores(y[~lone], scored.predicted["model"][~lone], classes, weights[~lone])
    return [
        f"The target {y[lone][0]:g} at line {scored.lines[lone][0]} outweighs all other scored "
        f"rows together. Without it, R² is {rest['r2']:z.3f} and RMSE {rest['rmse']:.4g}."
    ]


def as_json(value: object) -> str:
    return json.dumps(plain(value), indent=2) + "\n"


def plain(value: Any) -> Any:
    """Data that strict JSON can hold: lists for arrays, and None for what is not finite."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, int | float | str) else str(value)
