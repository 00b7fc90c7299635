"""The model that a search tunes: one of our estimators, alone or at the end of a pipeline."""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, get_tags, indexable

from jaxkern.estimators.base import KernelEstimator
from jaxkern.estimators.kernel_model import ROWS, count_rows, is_precomputed
from jaxkern.estimators.named_kernels import ARGUMENTS
from jaxkern.estimators.ridge import LeastSquares
from jaxkern.estimators.routing import on_rows, route
from jaxkern.kernels.base import Columns, Kernel
from jaxkern.kernels.catalogue.custom import Precomputed
from jaxkern.kernels.parameters import describe, plain
from jaxkern.kernels.sparse_rows import SparseRows
from jaxkern.machines.targets import dominant
from jaxkern.tuning.copies import copies
from jaxkern.tuning.folds import Fold
from jaxkern.tuning.scoring import is_robust
from jaxkern.tuning.setting import Setting
from jaxkern.tuning.tasks import FoldData


def split_pipeline(model: Any) -> tuple[Pipeline | None, Any, str]:
    """The steps before the estimator, the estimator, and the prefix of its arguments.

    The steps are the model's own objects, and fitting them fits it.
    """
    if not isinstance(model, Pipeline):
        return None, model, ""
    *steps, (name, last) = model.steps
    inner, estimator, prefix = split_pipeline(last)
    steps = [pair for pair in [*steps, (name, inner)] if pair[1] not in (None, "passthrough")]
    head = Pipeline(steps, transform_input=model.transform_input) if steps else None
    return head, estimator, f"{name}__{prefix}"


def feature_names(model: Any) -> list[str] | None:
    """The names of the columns that reach a fitted model's kernel, if they have any."""
    head, estimator, _ = split_pipeline(model)
    names = getattr(estimator, "feature_names_in_", None)
    if names is None and head is not None:
        names = _names_out(head)
    return None if names is None else list(map(str, names))


class SearchModel:
    """A copy of the user's model with its training data. Earlier steps are fitted on all rows."""

    def __init__(self, model: Any, X: Any, y: Any, metadata: Mapping[str, Any], cv: Any) -> None:
        estimator = split_pipeline(model)[1]
        if (
            not isinstance(estimator, KernelEstimator)
            or not get_tags(estimator).target_tags.required
        ):
            raise TypeError(
                "GradientSearchCV tunes jaxkern's classifiers and regressors, such as "
                f"jaxkern.SVC(), or a Pipeline that ends in one, but got {estimator!r}."
            )
        self.model, self.X, self.y = clone(model), X, y
        # The folds may be needed twice.
        self.cv: Any = list(cv) if isinstance(cv, Iterator) else cv
        self.head, self.estimator, self.prefix = split_pipeline(self.model)
        self.sample_weight, self.groups, self.step_metadata = route(
            metadata, self.head, self.estimator, self.prefix, cv
        )
        self.features = X
        if self.head is not None:
            self.X, self.y = indexable(X, y)
            self.blank = clone(self.head).set_params(memory=model.memory)
            self.features = self.head.fit_transform(X, y, **self.step_metadata)
        self.training = self.estimator._training(self.features, y, self.sample_weight)

    def copies(self) -> np.ndarray | None:
        """The `copies` among the rows. Earlier steps can drop what told rows apart, or add it."""
        found = [self.estimator._copies(self.training)]
        if self.head is not None:
            found.append(copies(self.X, self.training.y))
        groupings = [first for first in found if first is not None]
        return min(groupings, key=lambda first: len(np.unique(first)), default=None)

    def suit(self, loss: Any) -> None:
        """For a robust loss, leave out the targets that would ruin any least-squares fit."""
        if not (isinstance(self.estimator, LeastSquares) and is_robust(loss)):
            return
        y, weights = self.training.y.reshape(len(self.training.y), -1), self.training.weights
        rows = np.flatnonzero(np.any([dominant(column, weights) for column in y.T], axis=0))
        if len(rows):
            warnings.warn(
                f"The targets at positions {rows[:10].tolist()} lie so far out that each would "
                f"outweigh all the ordinary ones, so the search and its model leave {len(rows)} "
                "out. Correct them, or pass loss='squared_error' to keep them.",
                stacklevel=4,
            )
            self.sample_weight = np.where(np.isin(np.arange(len(y)), rows), 0, weights)
            self.training = self.estimator._training(self.features, self.y, self.sample_weight)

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
        self, points: np.ndarray, rows: np.ndarray, folds: Sequence[Fold], landmarks: Any
    ) -> Iterator[FoldData]:
        """For each fold of `rows`, what the kernel sees in place of their final `points`.

        The rows at the positions `landmarks` are needed in every fold.
        """
        if self.head is None:
            yield from [FoldData(points)] * len(folds)
            return
        if is_precomputed(self.estimator.kernel):
            raise ValueError(
                "A pipeline's earlier steps are fitted anew in every fold, so its kernel cannot be "
                "'precomputed'. Pass the Gram matrix to the estimator alone, or use a callable."
            )
        kernel = self.estimator._decode(self.training.kernel)
        for train, held_out in folds:
            validation = np.union1d(held_out, np.setdiff1d(np.asarray(landmarks, int), train))
            head, (X, y) = clone(self.blank), (self.X, self.y)
            # As in a real fit: a target encoder's fit_transform differs from its transform.
            fitted = head.fit_transform(
                *(_safe_indexing(part, rows[train]) for part in (X, y)),
                **on_rows(self.step_metadata, rows[train], count_rows(X)),
            )
            tested = head.transform(_safe_indexing(X, rows[validation]))
            parts = [check_array(part, **ROWS) for part in (fitted, tested)]
            sparse = scipy.sparse.issparse(parts[0])
            features = scipy.sparse.vstack(parts, format="csr") if sparse else np.vstack(parts)
            own, found = self.estimator._points(kernel, self._aligned(head, features))
            # The other rows have no weight, so any valid point can stand for them.
            position = np.zeros(len(rows), int)
            position[np.concatenate([train, validation])] = np.arange(len(found))
            yield FoldData(found[position], functools.partial(_bind, own))

    def _aligned(self, head: Pipeline, features: Any) -> Any:
        """A fold's features in the final model's columns, as far as that is possible."""
        kernel, width = self.training.kernel, self.estimator.n_features_in_
        own, final = _names_out(head), _names_out(self.head)
        if own is not None and final is not None and own != final and set(own) <= set(final):
            # A category or a word that this fold lacks is a column of zeros.
            place = {name: j for j, name in enumerate(final)}
            moves = np.arange(len(own)), [place[name] for name in own]
            return features @ scipy.sparse.csr_array((np.ones(len(own)), moves), (len(own), width))
        by_column = any(isinstance(node, Columns) for node in kernel.walk()) or any(
            np.ndim(found.value) and (found.declaration.per_feature or found.declaration.rank)
            for found in describe(kernel).values()
        )
        if by_column and (own != final or features.shape[1] != width):
            raise ValueError(
                "The pipeline gives other features in one fold than on all rows, so a kernel with "
                "a length per feature, or on chosen columns, cannot be tuned behind it. Use one "
                "shared length, or drop the step that selects features."
            )
        return features


def _bind(own: Kernel, kernel: Kernel) -> Kernel:
    """`kernel`'s parameters, on the data that a fold's `own` kernel holds."""
    kernel = kernel.kernel if isinstance(kernel, SparseRows) else kernel
    if isinstance(own, SparseRows):
        return own.replace(kernel=kernel)
    return own if isinstance(own, Precomputed) else kernel


def _names_out(head: Any) -> list[str] | None:
    try:
        return list(head.get_feature_names_out())
    except AttributeError:
        # Some transformers name nothing, and a pipeline shows that only when it is asked.
        return None
