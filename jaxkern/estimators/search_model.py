"""The model that a search tunes: one of our estimators, alone or at the end of a pipeline."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, get_tags, indexable

from jaxkern.estimators.base import KernelEstimator
from jaxkern.estimators.named_kernels import ARGUMENTS
from jaxkern.kernels.algebra import Columns
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.parameters import describe, plain
from jaxkern.kernels.precomputed import Precomputed
from jaxkern.tuning.folds import Fold
from jaxkern.tuning.setting import Setting


def split_pipeline(model: Any) -> tuple[Pipeline | None, Any, str]:
    """The steps before the estimator, the estimator, and the prefix of its arguments."""
    if not isinstance(model, Pipeline):
        return None, model, ""
    name, estimator = model.steps[-1]
    return model[:-1] if len(model) > 1 else None, estimator, f"{name}__"


def feature_names(model: Any) -> list[str] | None:
    """The names of the columns that reach a fitted model's kernel, if they have any."""
    head, estimator, _ = split_pipeline(model)
    names = getattr(estimator, "feature_names_in_", None)
    if names is None and head is not None:
        names = _names_out(head)
    return None if names is None else list(map(str, names))


class SearchModel:
    """A copy of the user's model with its training data. Earlier steps are fitted on all rows."""

    def __init__(self, model: Any, X: Any, y: Any, sample_weight: Any) -> None:
        estimator = split_pipeline(model)[1]
        if (
            not isinstance(estimator, KernelEstimator)
            or not get_tags(estimator).target_tags.required
        ):
            raise TypeError(
                "GradientSearchCV tunes jaxkern's classifiers and regressors, such as "
                f"jaxkern.SVC(), or a Pipeline that ends in one, but got {estimator!r}."
            )
        self.model, self.X, self.y, self.sample_weight = clone(model), X, y, sample_weight
        self.head, self.estimator, self.prefix = split_pipeline(self.model)
        self.features = X
        if self.head is not None:
            self.X, self.y = indexable(X, y)
            self.blank = clone(self.head)
            self.features = self.head.fit_transform(X, y)
            self.model.steps[:-1] = self.head.steps
        self.training = self.estimator._training(self.features, y, sample_weight)

    def arguments(self, setting: Setting, names: Sequence[str]) -> dict[str, Any]:
        """Some of a setting's values, as `set_params` takes them."""
        known = setting.parameters()
        values = {n: getattr(setting.machine, n) for n in setting.machine.domains}
        values = {n: value for n, value in values.items() if setting.source(n) in names}
        values |= {name: known[name].value for name in names}
        renamed = {} if isinstance(self.estimator.kernel, Kernel) else ARGUMENTS
        return {self.prefix + renamed.get(n, n): plain(value) for n, value in values.items()}

    def refit(self, arguments: dict[str, Any]) -> Any:
        """The model with these arguments, fitted on all rows."""
        self.model.set_params(**arguments)
        self.estimator.fit(self.features, self.y, sample_weight=self.sample_weight)
        return self.model

    def tables(
        self, points: np.ndarray, rows: np.ndarray, folds: Sequence[Fold]
    ) -> Iterator[np.ndarray]:
        """For each fold of `rows`, what the kernel sees in place of their final `points`."""
        if self.head is None:
            yield from [points] * len(folds)
            return
        if isinstance(self.training.kernel, Precomputed):
            raise ValueError(
                "A pipeline's earlier steps change the rows in every fold, so its kernel cannot be "
                "precomputed or a Python callable. Use a kernel object such as jaxkern.Function."
            )
        for train, validation in folds:
            head, (X, y) = clone(self.blank), (self.X, self.y)
            # As in a real fit: a target encoder's fit_transform differs from its transform.
            fitted = head.fit_transform(*(_safe_indexing(part, rows[train]) for part in (X, y)))
            parts = [fitted, head.transform(_safe_indexing(X, rows[validation]))]
            found = self._aligned(head, np.vstack([_dense(part) for part in parts]))
            # Rows outside the fold have no weight, so any valid point can stand for them.
            position = np.zeros(len(rows), int)
            position[np.concatenate([train, validation])] = np.arange(len(found))
            yield found[position]

    def _aligned(self, head: Pipeline, table: np.ndarray) -> np.ndarray:
        """A fold's features in the final model's columns, if the kernel tells columns apart."""
        kernel, width = self.training.kernel, self.training.X.shape[1]
        by_column = any(isinstance(node, Columns) for node in kernel.walk()) or any(
            np.ndim(found.value) and (found.declaration.per_feature or found.declaration.rank)
            for found in describe(kernel).values()
        )
        own, final = _names_out(head), _names_out(self.head)
        if own is not None and final is not None and own != final and set(own) <= set(final):
            # A category that this fold lacks is a column of zeros, which keeps the shape too.
            aligned, place = np.zeros((len(table), width)), {n: j for j, n in enumerate(final)}
            aligned[:, [place[name] for name in own]] = table
            return aligned
        if by_column and (own != final or table.shape[1] != width):
            raise ValueError(
                "The pipeline gives other features in one fold than on all rows, so a kernel with "
                "a length per feature, or on chosen columns, cannot be tuned behind it. Use one "
                "shared length, or drop the step that selects features."
            )
        return table


def _names_out(head: Any) -> list[str] | None:
    try:
        return list(head.get_feature_names_out())
    except AttributeError:
        # Some transformers name nothing, and a pipeline shows that only when it is asked.
        return None


def _dense(part: Any) -> np.ndarray:
    part = check_array(part, accept_sparse=True, dtype=np.float64)
    return part.toarray() if scipy.sparse.issparse(part) else part
