"""A search's scores in scikit-learn's sense: those of each fold, and `cv_results_`."""

import inspect
import numbers
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier

from jaxkern.estimators.inputs import count_rows
from jaxkern.estimators.wrappers import split_pipeline
from jaxkern.machines.machine import Fit
from jaxkern.machines.problems import Problem, Rows
from jaxkern.operators.streamed import Streamed
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.threads import serial_blas
from jaxkern.search.pipelines import SplitModel
from jaxkern.search.routing import on_rows, score_requests
from jaxkern.search.setup import Setup
from jaxkern.tuning.criteria import Criterion, HeldOutValues
from jaxkern.tuning.folds import Fold
from jaxkern.tuning.held_out import HeldOut
from jaxkern.tuning.losses import LOSSES
from jaxkern.tuning.space import Setting

# The smooth loss that is nearest to each of scikit-learn's metrics. Any other gets the default.
_NEAREST = {
    "accuracy": "accuracy_score zero_one_loss",
    "balanced_accuracy": "balanced_accuracy_score",
    "f1": "f1_score fbeta_score jaccard_score",
    "roc_auc": "roc_auc_score",
    "average_precision": "average_precision_score",
    "squared_error": "r2_score explained_variance_score mean_squared_error root_mean_squared_error",
    "absolute_error": "mean_absolute_error median_absolute_error d2_absolute_error_score",
}
Scores = dict[str, list[float]]


def default_score(model: BaseEstimator, X: Any, y: Any, sample_weight: Any = None) -> float:
    """The accuracy or R². Unlike a pipeline's own `score`, it needs no request for the weights."""
    if is_classifier(model) and not scipy.sparse.issparse(y) and np.shape(y)[1:] > (1,):
        return float(np.average((model.predict(X) == np.asarray(y)).all(1), weights=sample_weight))
    mixin = ClassifierMixin if is_classifier(model) else RegressorMixin
    return mixin.score(model, X, y, sample_weight)


def scorers(model: BaseEstimator, scoring: Any) -> dict[str, Any]:
    """Each scorer by name. A single one is called "score"."""
    # A search without `scoring` does not wait for this import.
    from sklearn.metrics import check_scoring

    if isinstance(scoring, list | tuple | set):
        scoring = {name: name for name in scoring}
    named = scoring if isinstance(scoring, dict) else {"score": scoring}
    found = {name: check_scoring(model, each) for name, each in named.items()}
    for name, scorer in found.items():
        # scikit-learn has no public way to ask a scorer what it will call.
        methods = np.atleast_1d(getattr(scorer, "_response_method", "predict"))
        if not any(hasattr(model, method) for method in methods):
            raise TypeError(
                f"scoring={named[name]!r} needs {methods[0]}. SVC has it with probability=True."
            )
    return found


def nearest_loss(scorer: Any, model: SplitModel) -> str | None:
    """The name of the loss to descend for a scorer, or None for the default."""
    metric = getattr(getattr(scorer, "_score_func", None), "__name__", "")
    options, classes = getattr(scorer, "_kwargs", {}), model.classes
    name = next((loss for loss, metrics in _NEAREST.items() if metric in metrics.split()), None)
    if name is None or LOSSES[name].classifies != is_classifier(model.estimator):
        return None
    if name == "f1" and options.get("average") == "macro" and not model.independent:
        return "balanced_accuracy"
    # These two single out the second class.
    if name in ("f1", "average_precision") and len(classes) == 2 and not model.independent:
        return name if options.get("pos_label", classes[1]) == classes[1] else None
    return None if LOSSES[name].binary and len(classes) > 2 else name


def fold_scorer(
    setup: Setup, scoring: dict[str, Any], train: bool
) -> tuple[
    list[str], Callable[[Criterion, Setting, list[Fit], dict[str, Any]], Float[np.ndarray, "s f"]]
]:
    """The names of a search's scores, and what gives them on each fold for one evaluation.

    That takes its criterion, setting and fits, and the setting as the model's arguments. A
    criterion without folds has no default score.
    """
    model, criterion = setup.data.model, setup.criterion
    predicts_as_fitted = model.against_rest or not model.wrappers
    if not (scoring or train) and predicts_as_fitted and _scores_as_it_fits(model):
        # The default score can be had from the search's own fits.
        if not isinstance(criterion, HeldOut):
            return [], lambda *_: np.zeros((0, 0))
        return ["test_score"], lambda *found: np.array([_held_out_scores(*found[:3])])
    named, folds = scoring or {"score": default_score}, setup.data.folds()
    sides = ["test", "train"] if train else ["test"]
    names = [f"{side}_{name}" for side in sides for name in named] + ["fit_time", "score_time"]

    def score(_: Criterion, __: Setting, ___: list[Fit], arguments: dict[str, Any]) -> np.ndarray:
        scores = _refitted_scores(model, arguments, named, folds, train)
        return np.array([scores[name] for name in names])

    return names, score


def _refitted_scores(
    model: SplitModel,
    arguments: dict[str, Any],
    named: dict[str, Any],
    folds: list[Fold],
    train: bool,
) -> Scores:
    """What `GridSearchCV` gives the model with these arguments, by the names of its results."""
    found, n_rows = defaultdict(list), count_rows(model.y)
    metadata = {name: _metadata_for(scorer, model) for name, scorer in named.items()}
    for fitted, held_out in folds:
        began, candidate = time.perf_counter(), model.unfitted().set_params(**arguments)
        candidate.fit(*model.part(fitted, fitted), **on_rows(model.fit_params, fitted, n_rows))
        found["fit_time"].append(time.perf_counter() - began)
        for side, rows in [("test", held_out), ("train", fitted)][: 1 + train]:
            began, part = time.perf_counter(), model.part(rows, fitted)
            for name, scorer in named.items():
                given = on_rows(metadata[name], rows, n_rows)
                found[f"{side}_{name}"].append(checked_score(scorer(candidate, *part, **given)))
            found["score_time"] += [time.perf_counter() - began] * (side == "test")
    return found


def score_arguments(
    scorer: Any, model: BaseEstimator, weights: Any, given: Mapping[str, Any]
) -> dict[str, Any]:
    """What a scorer requests of the `given` metadata. With no request it takes the `weights`."""
    requests = {"sample_weight": None} | score_requests(scorer, model)
    found = {n: given.get(n if key is True else key) for n, key in requests.items() if key}
    if requests["sample_weight"] is None:
        found["sample_weight"] = weights
    if not takes_weights(scorer):
        found.pop("sample_weight", None)
    return {name: value for name, value in found.items() if value is not None}


def _metadata_for(scorer: Any, model: SplitModel) -> dict[str, Any]:
    if scorer is default_score and not takes_weights(split_pipeline(model.model)[1].score):
        return {}
    return score_arguments(scorer, model.model, model.metadata.sample_weight, model.metadata.scores)


def _scores_as_it_fits(model: SplitModel) -> bool:
    """Whether the default score has the machine's weights."""
    weights: Any = _metadata_for(default_score, model).get("sample_weight")
    return np.array_equal(weights, model.metadata.sample_weight)


def takes_weights(scorer: Any) -> bool:
    """Whether a scorer or a function can take `sample_weight`."""
    if hasattr(scorer, "_accept_sample_weight"):
        return scorer._accept_sample_weight()
    names = inspect.signature(scorer).parameters
    return "sample_weight" in names or any(p.kind is p.VAR_KEYWORD for p in names.values())


def checked_score(score: Any) -> float:
    if isinstance(score, dict) or np.ndim(score):
        raise TypeError(f"scoring must return one number, but it gave {score!r}.")
    return float(score)


@serial_blas()
def _held_out_scores(criterion: Criterion, setting: Setting, fits: list[Fit]) -> list[float]:
    """Each fold's accuracy or R², from the fits that the search has made."""
    assert isinstance(criterion, HeldOut)
    held_out, weights, scores = criterion.held_out(fits), criterion.sample_weights, []
    for fold in criterion.by_fold:
        own = [held_out[position] for position in fold]
        # On batches, a problem has several fits.
        problems = {each.problem for each in own}
        if not criterion.loss.classifies:
            parts = (_joined([each for each in own if each.problem == k]) for k in problems)
            scores.append(np.mean([_r2(y, values, weights[rows]) for rows, y, values in parts]))
            continue
        rows, y, values = _joined(own)
        if criterion.labels is None:
            # Each class has a machine against the rest, and the largest value wins.
            order = np.argsort(-values, kind="stable")
            largest = order[np.unique(rows[order], return_index=True)[1]]
            wrong = rows[largest][y[largest] < 0]
        else:
            wrong = np.unique(rows[(values > 0) != (y > 0)])
            if len(problems) > 1 and len(wrong):
                # A row that loses one of its pairs may still win the vote.
                wrong = wrong[
                    _votes(criterion, setting, fits, fold, wrong) != criterion.labels[wrong]
                ]
        scores.append(1 - weights[wrong].sum() / weights[np.unique(rows)].sum())
    return list(map(float, scores))


def _joined(parts: list[HeldOutValues]) -> list[np.ndarray]:
    """Their rows, targets and values."""
    return [
        np.concatenate(each) for each in zip(*((h.rows, h.y, h.values) for h in parts), strict=True)
    ]


def _r2(y: np.ndarray, values: np.ndarray, weights: np.ndarray) -> float:
    total = weights @ (y - np.average(y, weights=weights)) ** 2
    return 1 - weights @ (y - values) ** 2 / total if total else np.nan


def _votes(
    criterion: HeldOut, setting: Setting, fits: list[Fit], fold: list[int], rows: np.ndarray
) -> np.ndarray:
    """The class that one fold's machines predict for some rows."""
    labels = criterion.labels
    assert labels is not None
    problems, fits = [criterion.tasks[k].problem for k in fold], [fits[k] for k in fold]
    pairs = np.array([(labels[each.rows].min(), labels[each.rows].max()) for each in problems])
    matrix, landmarks = criterion.matrix(setting, fold[0]), setting.machine.landmarks
    if landmarks is None:
        values = _pair_values(matrix, labels, pairs, problems, fits, rows)
    else:
        gram = Streamed(matrix.kernel, Rows(matrix.X, rows), matrix.X[landmarks]).dense()
        values = gram @ np.column_stack([fit.coef for fit in fits])
    winners = np.where(values + [fit.intercept for fit in fits] > 0, *pairs.T)
    return np.array([np.bincount(each).argmax() for each in winners])


def _pair_values(
    matrix: Tiled,
    labels: Int[np.ndarray, " n"],
    pairs: Int[np.ndarray, "k 2"],
    problems: list[Problem],
    fits: list[Fit],
    rows: Int[np.ndarray, " m"],
) -> Float[np.ndarray, "m k"]:
    """The exact machines' values on some rows, without intercepts, in one pass over the kernel."""
    coef = np.zeros((len(labels), pairs.max() + 1))
    for (own, y, _), fit, (first, second) in zip(problems, fits, pairs, strict=True):
        coef[own, np.where(y > 0, second, first)] = fit.coef[: len(own)]
    # Each class's rows against each other class, of which a pair's value is the sum of two.
    sums, support = np.zeros((len(rows), *coef.shape[1:] * 2)), np.flatnonzero(coef.any(axis=1))
    support = support[np.argsort(labels[support], kind="stable")]
    for span, block in matrix.between(rows, support):
        classes = labels[support[span]]
        for label in np.unique(classes):
            run = slice(*np.searchsorted(classes, [label, label + 1]))
            sums[:, label] += block[:, run] @ coef[support[span][run]]
    first, second = pairs.T
    return sums[:, first, second] + sums[:, second, first]


def results(history: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`cv_results_`, with a candidate for each evaluation. One without scores has NaN."""
    params = [step["params"] for step in history]
    table: dict[str, Any] = {"params": params}
    for name in params[0]:
        values = [each[name] for each in params]
        scalar = isinstance(values[0], numbers.Real)
        table[f"param_{name}"] = np.ma.array(values if scalar else np.fromiter(values, object))
    scores = [step.get("scores", {}) for step in history]
    known = max(scores, key=len) or {"test_score": [np.nan]}
    for key, example in known.items():
        splits = np.array([each.get(key, [np.nan] * len(example)) for each in scores], float)
        means = table[f"mean_{key}"] = splits.mean(axis=1)
        table[f"std_{key}"] = splits.std(axis=1)
        if not key.endswith("_time"):
            table |= {f"split{k}_{key}": column for k, column in enumerate(splits.T)}
        if key.startswith("test_"):
            worst = np.where(np.isnan(means), np.inf, -means)
            table[f"rank_{key}"] = np.searchsorted(np.sort(worst), worst).astype(np.int32) + 1
    return table
