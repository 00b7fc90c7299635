"""From the options to an unfitted model, and a kernel's columns to the model's features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.pipeline import Pipeline

from jaxkern.auto.estimators import (
    MAX_CLASSES,
    MAX_COLUMNS,
    AutoClassifier,
    AutoEstimator,
    AutoRegressor,
)
from jaxkern.cli.options import Design, Job
from jaxkern.estimators.svc import SVC
from jaxkern.estimators.svr import SVR
from jaxkern.io.preprocess import Preprocessor
from jaxkern.kernels.base import Columns, Kernel, Mapped
from jaxkern.kernels.catalogue.featurewise import Periodic
from jaxkern.kernels.parse import parse
from jaxkern.tables.names import listing, locate, quote
from jaxkern.tables.schema import Dataset

# LIBSVM's and scikit-learn's names for kernels.
_NAMED = {"rbf": "RBF()", "linear": "Linear()", "poly": "Polynomial()", "sigmoid": "Tanh()"}
DEFAULT_KERNEL = "Gaussian()"
# One SVM has a dense feature for each category of a column.
_MOST_CATEGORIES = 1000


def read_kernel(text: str, scale: bool) -> Kernel:
    kernel = parse(_NAMED.get(text, text))
    if scale and any(isinstance(node, Periodic) for node in kernel.walk()):
        raise ValueError(
            "A period is in its column's own units, which standardising would change. "
            "Add --no-scale, and give the other columns per_feature=True."
        )
    return kernel


def obstacle(job: Job, data: Dataset) -> str | None:
    """The option or size, if any, for which `tune` cannot use an automatic estimator."""
    assert job.search is not None
    wide = data.schema.width > MAX_COLUMNS and not scipy.sparse.issparse(data.X)
    found = {
        "--no-scale": not job.design.scale,
        "--landmarks": job.design.landmarks,
        f"more than {MAX_COLUMNS:,} columns": wide,
        f"more than {MAX_CLASSES} classes": len(data.schema.classes or ()) > MAX_CLASSES,
    }
    return next((name for name, applies in found.items() if applies), None)


def too_many_categories(data: Dataset) -> dict[str, int]:
    """The columns with more categories than one SVM takes, and their numbers."""
    names = (column.name for column in data.schema.features if column.kind == "category")
    sizes = {name: len(data.X[name].cat.categories) for name in names}
    return {name: size for name, size in sizes.items() if size > _MOST_CATEGORIES}


def preprocessor(data: Dataset, scale: bool) -> Preprocessor:
    """The preprocessing for a single SVM, fitted to all rows."""
    for name, size in too_many_categories(data).items():
        raise ValueError(
            f"Column {quote(name)} has {size:,} categories, and one SVM takes at most "
            f"{_MOST_CATEGORIES:,}. Use tune without --kernel, or leave it out with --drop."
        )
    return Preprocessor(scale).fit(data.X)


def automatic(job: Job, data: Dataset) -> AutoEstimator:
    """The automatic estimator. It keeps all columns, as the reader has dropped any row numbers."""
    assert job.search is not None
    classifies = data.schema.task == "classification"
    remedy = "Remove the option, or tune one SVM by adding --kernel rbf."
    if job.search.loss not in (None, own := "log_loss" if classifies else "squared_error"):
        raise ValueError(
            f"The automatic model cannot learn by --loss {job.search.loss}: its kernels and their "
            f"blend need a likelihood, which here is {own}. {remedy}"
        )
    if job.search.checkpoint:
        raise ValueError(
            "The automatic model keeps no --checkpoint: its searches take seconds on a table of "
            f"any size, and Ctrl-C leaves the best model so far. {remedy}"
        )
    if classifies:
        return AutoClassifier(class_weight="balanced" if job.design.balanced else None, keep=True)
    return AutoRegressor(keep=True)


def pipeline(design: Design, kernel: Kernel, data: Dataset) -> Pipeline:
    """The model to tune. `kernel` is one from `on_features`."""
    common: dict[str, Any] = {"kernel": kernel}
    if design.landmarks:
        common["n_landmarks"] = design.landmarks
    if data.schema.task == "classification":
        if design.epsilon is not None:
            raise ValueError("--epsilon is for regression. Remove it, or add --task regression.")
        weights = "balanced" if design.balanced else None
        estimator: SVC | SVR = SVC(probability=design.probability, class_weight=weights, **common)
    elif design.balanced or design.probability:
        raise ValueError(
            "--balanced and --probability are for classes. Remove them, or add "
            "--task classification."
        )
    else:
        estimator = SVR(**common)
    return Pipeline([("prepare", Preprocessor(design.scale)), ("svm", estimator)])


def untuned(
    design: Design, model: Pipeline, y: np.ndarray, weights: np.ndarray | None
) -> dict[str, float]:
    """The values that `fit` uses. For regression they are LIBSVM's on a standardised target."""
    if isinstance(model[-1], SVC):
        return {"svm__C": 1.0 if design.C is None else design.C}
    deviations = y - np.average(y, weights=weights)
    spread = float(np.sqrt(np.average(deviations**2, weights=weights))) or 1.0
    return {
        "svm__C": spread if design.C is None else design.C,
        "svm__epsilon": spread / 10 if design.epsilon is None else design.epsilon,
    }


def on_features(kernel: Kernel, sources: Sequence[str]) -> Kernel:
    """`kernel` with each column in `on` replaced by its features. `sources` are their columns."""
    if isinstance(kernel, Columns):
        columns = list(dict.fromkeys(sources))
        chosen = [_column(given, columns) for given in kernel.columns]
        features = [j for name in chosen for j, source in enumerate(sources) if source == name]
        inner = on_features(kernel.kernel, [sources[j] for j in features])
        return inner.on(features)
    if isinstance(kernel, Mapped):
        return kernel
    return kernel.map_parts(lambda part: on_features(part, sources))


def on_columns(kernel: Kernel, sources: Sequence[str]) -> Kernel:
    """The inverse of `on_features`."""
    if isinstance(kernel, Columns):
        chosen = [sources[j] for j in kernel.positions(len(sources))]
        return on_columns(kernel.kernel, chosen).on(list(dict.fromkeys(chosen)))
    if isinstance(kernel, Mapped):
        return kernel
    return kernel.map_parts(lambda part: on_columns(part, sources))


def _column(given: int | str, columns: list[str]) -> str:
    if isinstance(given, str):
        return columns[locate([given], columns)[0]]
    if not -len(columns) <= given < len(columns):
        raise ValueError(
            f"The kernel uses column {given}, but it is given {len(columns)}, numbered from 0: "
            f"{listing(columns)}. Name the column instead."
        )
    return columns[given]
