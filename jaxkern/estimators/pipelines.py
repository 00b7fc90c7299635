"""A search's model, which may be a pipeline: its parts, their metadata, and each fold's data.

Metadata follows scikit-learn's two conventions. Without metadata routing a name says whose it is,
as `svc__sample_weight` does. With it, each step requests what it wants. Either way the machine
takes `sample_weight` and the folds take `groups`, unless they were told otherwise.
"""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from sklearn import get_config
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, get_tags, indexable
from sklearn.utils.metadata_routing import get_routing_for_object

from jaxkern.estimators.base import MachineEstimator
from jaxkern.estimators.inputs import (
    ROWS,
    Training,
    as_points,
    copies_among,
    count_rows,
    decode,
    is_precomputed,
)
from jaxkern.estimators.named_kernels import ARGUMENTS
from jaxkern.estimators.ridge import KernelRidge
from jaxkern.kernels.base import Columns, Kernel
from jaxkern.kernels.catalogue.custom import Precomputed
from jaxkern.kernels.parameters import describe, plain
from jaxkern.kernels.sparse_rows import SparseRows
from jaxkern.machines.targets import dominant
from jaxkern.tuning.copies import copies
from jaxkern.tuning.folds import Fold, FoldData
from jaxkern.tuning.losses import is_robust
from jaxkern.tuning.space import Setting


class Metadata(NamedTuple):
    """The machine's weights, the folds' groups, and the arguments of a pipeline's earlier steps."""

    sample_weight: Any
    groups: Any
    steps: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class SplitModel:
    """A copy of a user's model, split before its last step, with the data that each part sees.

    Attributes:
        head: The steps before the `estimator`, fitted on all rows, or None.
        prefix: What the model puts before the names of the estimator's arguments.
        features: What the head makes of `X`.
    """

    model: Any
    head: Any
    estimator: Any
    prefix: str
    X: Any
    y: Any
    metadata: Metadata
    features: Any
    training: Training

    @classmethod
    def of(cls, model: Any, X: Any, y: Any, metadata: Mapping[str, Any], cv: Any) -> Self:
        """Check the model and its data. `cv` may have a request for some of the `metadata`."""
        estimator = split_pipeline(model)[1]
        if not (
            isinstance(estimator, MachineEstimator) and get_tags(estimator).target_tags.required
        ):
            raise TypeError(
                "GradientSearchCV tunes jaxkern's classifiers and regressors, such as "
                f"jaxkern.SVC(), or a Pipeline that ends in one, but got {estimator!r}."
            )
        model, features = clone(model), X
        head, estimator, prefix = split_pipeline(model)
        routed = route(metadata, head, estimator, prefix, cv)
        if head is not None:
            features = head.fit_transform(X, y, **routed.steps)
        training = estimator._training(features, y, routed.sample_weight)
        X, y = (X, y) if head is None else indexable(X, y)
        return cls(model, head, estimator, prefix, X, y, routed, features, training)

    def for_loss(self, loss: Any) -> Self:
        """For a robust loss, without the targets that would ruin any least-squares fit."""
        if not (isinstance(self.estimator, KernelRidge) and is_robust(loss)):
            return self
        y, weights = self.training.y.reshape(len(self.training.y), -1), self.training.weights
        ruinous = np.any([dominant(column, weights) for column in y.T], axis=0)
        if not len(rows := np.flatnonzero(ruinous)):
            return self
        warnings.warn(
            f"The targets at positions {rows[:10].tolist()} lie so far out that each would "
            f"outweigh all the ordinary ones, so the search and its model leave {len(rows)} "
            "out. Correct them, or pass loss='squared_error' to keep them.",
            stacklevel=4,
        )
        metadata = self.metadata._replace(sample_weight=np.where(ruinous, 0, weights))
        training = self.estimator._training(self.features, self.y, metadata.sample_weight)
        return dataclasses.replace(self, metadata=metadata, training=training)

    def copies(self) -> np.ndarray | None:
        """The `copies` among the rows. Earlier steps can drop what told rows apart, or add it."""
        found = [copies_among(self.estimator, self.training)]
        if self.head is not None:
            found.append(copies(self.X, self.training.y))
        groupings = [first for first in found if first is not None]
        return min(groupings, key=lambda first: len(np.unique(first)), default=None)

    def arguments(self, setting: Setting, names: Sequence[str]) -> dict[str, Any]:
        """Some of a setting's values, as `set_params` takes them."""
        known = setting.parameters()
        values = {n: getattr(setting.machine, n) for n in setting.machine.hyperparameters}
        values = {n: value for n, value in values.items() if setting.source(n) in names}
        values |= {name: known[name].value for name in names}
        renamed = {} if isinstance(self.estimator.kernel, Kernel) else ARGUMENTS
        return {self.prefix + renamed.get(n, n): plain(value) for n, value in values.items()}

    def refit(self, arguments: dict[str, Any]) -> Any:
        """The model with these arguments, fitted on all rows."""
        self.model.set_params(**arguments)
        self.estimator.fit(self.features, self.y, sample_weight=self.metadata.sample_weight)
        return self.model

    def fold_data(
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
        kernel = decode(self.estimator, self.training.kernel)
        for train, held_out in folds:
            validation = np.union1d(held_out, np.setdiff1d(np.asarray(landmarks, int), train))
            head, (X, y) = clone(self.head).set_params(memory=self.model.memory), (self.X, self.y)
            # As in a real fit: a target encoder's fit_transform differs from its transform.
            fitted = head.fit_transform(
                *(_safe_indexing(part, rows[train]) for part in (X, y)),
                **on_rows(self.metadata.steps, rows[train], count_rows(X)),
            )
            tested = head.transform(_safe_indexing(X, rows[validation]))
            parts = [check_array(part, **ROWS) for part in (fitted, tested)]
            sparse = scipy.sparse.issparse(parts[0])
            features = scipy.sparse.vstack(parts, format="csr") if sparse else np.vstack(parts)
            own, found = as_points(self.estimator, kernel, self._aligned(head, features))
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


def last_step(model: Any, X: Any) -> tuple[Any, Any]:
    """The estimator inside a fitted search or pipeline, and what reaches it of the rows `X`."""
    head, estimator, _ = split_pipeline(getattr(model, "best_estimator_", model))
    return estimator, X if head is None or X is None else head.transform(X)


def feature_names(model: Any) -> list[str] | None:
    """The names of the columns that reach a fitted model's kernel, if they have any."""
    head, estimator, _ = split_pipeline(model)
    names = getattr(estimator, "feature_names_in_", None)
    if names is None and head is not None:
        names = _names_out(head)
    return None if names is None else list(map(str, names))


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
