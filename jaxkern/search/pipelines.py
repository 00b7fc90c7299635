"""A search's model, which may be a pipeline: its parts, and the data of each fold."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse
from jaxtyping import Bool
from sklearn import get_config
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, get_tags, indexable

from jaxkern.estimators.base import MachineEstimator, checked_training, fit_warm, problems_for
from jaxkern.estimators.given import stacked, uses_given
from jaxkern.estimators.inputs import (
    ROWS,
    Training,
    as_points,
    count_rows,
    decode,
    flattened,
    is_precomputed,
    observations_in,
)
from jaxkern.estimators.logistic import KernelLogistic
from jaxkern.estimators.named_kernels import ARGUMENTS
from jaxkern.estimators.ridge import KernelRidge
from jaxkern.estimators.svc import SVC, NuSVC
from jaxkern.estimators.svr import SVR, NuSVR
from jaxkern.estimators.wrappers import WRAPPERS, fit_prefix, names_out, split_pipeline, wrappers_of
from jaxkern.kernels.base import Columns, Kernel
from jaxkern.kernels.catalogue.custom import Precomputed
from jaxkern.kernels.parameters import describe, plain
from jaxkern.kernels.sparse_input import dense
from jaxkern.kernels.sparse_rows import SparseRows
from jaxkern.machines.problems import Problem
from jaxkern.machines.targets import dominant
from jaxkern.search.routing import (
    Metadata,
    on_pieces,
    on_rows,
    requested,
    route,
    score_keys,
    with_default_requests,
)
from jaxkern.tuning.copies import Observations
from jaxkern.tuning.evidence import PROCESS_CRITERIA
from jaxkern.tuning.folds import Fold, FoldData, FoldPieces, merged
from jaxkern.tuning.losses import LossLike, is_robust
from jaxkern.tuning.periods import has_periods
from jaxkern.tuning.space import Setting
from jaxkern.tuning.tune import Tuned


@dataclasses.dataclass(frozen=True)
class SplitModel:
    """A copy of a user's model, split before its last step, with the data that each part sees.

    Attributes:
        head: The steps before the `estimator`, fitted on all rows, or None.
        prefix: What the model puts before the names of the estimator's arguments.
        features: What the head makes of `X`.
        wrappers: scikit-learn's estimators around the last step that change its targets.
    """

    model: BaseEstimator
    head: Pipeline | None
    estimator: MachineEstimator
    prefix: str
    X: Any
    y: Any
    metadata: Metadata
    features: Any
    training: Training
    wrappers: list[BaseEstimator]

    @property
    def fit_params(self) -> dict[str, Any]:
        """What the whole model's `fit` takes beside `X` and `y`."""
        weights, _, steps, _ = self.metadata
        if weights is None:
            return steps
        if get_config()["enable_metadata_routing"]:
            return steps | {requested(self.estimator, "fit", "sample_weight"): weights}
        return steps | {fit_prefix(self.model) + "sample_weight": weights}

    @property
    def classes(self) -> Sequence[Any]:
        """Those of the estimator. A regressor has none."""
        return vars(self.estimator).get("classes_", ())

    @property
    def independent(self) -> bool:
        """Whether each label is a problem on all rows, where otherwise each pair of classes is."""
        return is_classifier(self.estimator) and (bool(self.wrappers) or self.against_rest)

    @property
    def against_rest(self) -> bool:
        """Whether it predicts the one among several classes whose machine has the largest value."""
        kinds = [type(wrapper).__name__ for wrapper in self.wrappers]
        own = not kinds and isinstance(self.estimator, KernelLogistic)
        wrapped = kinds == ["OneVsRestClassifier"] and np.ndim(self.y) == 1
        return (own or wrapped) and len(self.training.problems) > 1

    @property
    def unset(self) -> list[str]:
        """The kernel's parameters to which the user gave no value."""
        kernel = self.estimator.kernel
        known = describe(kernel) if isinstance(kernel, Kernel) else {}
        return [name for name, found in known.items() if found.value is None]

    @classmethod
    def of(
        cls,
        model: BaseEstimator,
        X: Any,
        y: Any,
        metadata: Mapping[str, Any],
        cv: Any,
        scoring: Any = None,
    ) -> Self:
        """Check the model and its data. `cv` and `scoring` may request some of the `metadata`."""
        model = with_our_estimator(model)
        (head, estimator, prefix), wrappers = split_pipeline(model, WRAPPERS), wrappers_of(model)
        if not (
            isinstance(estimator, MachineEstimator) and get_tags(estimator).target_tags.required
        ):
            raise TypeError(
                "GradientSearchCV tunes jaxkern's classifiers and regressors, such as "
                f"jaxkern.SVC(), or a Pipeline that ends in one, but got {estimator!r}."
            )
        if uses_given(estimator.kernel):
            X = stacked(estimator.kernel, X)
        scored = score_keys(scoring, model)
        routed, features = route(metadata, head, estimator, fit_prefix(model), cv, scored), X
        targets = functools.reduce(_inner_targets, wrappers, y)
        if head is not None:
            features = head.fit_transform(X, y, **routed.steps)
        training = _training(estimator, features, targets, routed.sample_weight, wrappers)
        X, y = (X, y) if head is None else indexable(X, y)
        return cls(model, head, estimator, prefix, X, y, routed, features, training, wrappers)

    def lone_outliers(self) -> Bool[np.ndarray, " n"]:
        """The rows of a `dominant` target that was observed once, however often it was copied."""
        y, weights = self.training.y.reshape(len(self.training.y), -1), self.training.weights
        rows, equal = np.flatnonzero(weights), self.observations.equal
        lone = np.zeros(len(y), bool)
        for column in y.T:
            distinct = merged(Problem(rows, column[rows], weights[rows]), equal)
            lone[distinct.rows] |= dominant(distinct.y, distinct.weights)
        return (lone & (self.observations.counts == 1))[equal]

    def for_loss(self, loss: LossLike) -> Self:
        """The model to tune by this loss. Unless that is the squared error, kernel ridge gives no
        weight to a lone outlier, which would ruin least squares."""
        if not (
            isinstance(self.estimator, KernelRidge)
            and (is_robust(loss) or (isinstance(loss, str) and loss in PROCESS_CRITERIA))
        ):
            return self
        ruinous, weights = self.lone_outliers(), self.training.weights
        if not len(rows := np.flatnonzero(ruinous)):
            return self
        warnings.warn(
            f"The targets at positions {rows[:10].tolist()} lie so far out that each would "
            f"outweigh all the others, so the search and its model leave {len(rows)} "
            "out. Correct them, or pass loss='squared_error' to keep them.",
            stacklevel=4,
        )
        kept, (before, *_, scores) = np.where(ruinous, 0, weights), self.metadata
        scores = {key: kept if value is before else value for key, value in scores.items()}
        metadata = self.metadata._replace(sample_weight=kept, scores=scores)
        given = self.estimator, self.features, self.training.y, metadata.sample_weight
        training = _training(*given, self.wrappers)
        return dataclasses.replace(self, metadata=metadata, training=training)

    def part(self, rows: np.ndarray, train: np.ndarray) -> tuple[Any, Any]:
        """`X` and `y` of some rows, for a model that is fitted on the rows `train`."""
        X, y = (_safe_indexing(whole, rows) for whole in indexable(self.X, self.y))
        if get_tags(self.model).input_tags.pairwise:
            X = np.asarray(X)[:, train] if np.ndim(X) == 3 else _safe_indexing(X, train, axis=1)
        return X, y

    @functools.cached_property
    def observations(self) -> Observations:
        """Those of the user's rows, or of the features, whichever has fewer distinct rows.

        A pipeline's earlier steps can drop a column that told copies apart, or add one.
        """
        found = [observations_in(self.estimator, self.training)]
        if self.head is not None:
            found.append(Observations.of(self.X, self.training.y, self.training.weights))
        return min(found, key=lambda each: len(np.unique(each.equal)))

    def in_pieces(self, pieces: FoldPieces) -> Self:
        """The same fitted steps and estimator, with a row for each piece."""
        rows, weights = pieces.rows, self.training.weights[pieces.rows] * pieces.shares
        whole, _, *others = self.metadata
        X, y = self.part(rows, rows)
        features = X if self.head is None else _safe_indexing(indexable(self.features)[0], rows)
        targets = _safe_indexing(functools.reduce(_inner_targets, self.wrappers, self.y), rows)
        training = _training(self.estimator, features, targets, weights, self.wrappers)
        metadata = Metadata(weights, None, *(on_pieces(each, pieces, whole) for each in others))
        return dataclasses.replace(
            self, X=X, y=y, metadata=metadata, features=features, training=training
        )

    def arguments(self, setting: Setting, names: Sequence[str]) -> dict[str, Any]:
        """Some of a setting's values, as `set_params` takes them. It takes no random effect."""
        known = Setting.parameters(setting)
        values = {n: getattr(setting.machine, n) for n in setting.machine.hyperparameters}
        values = {n: value for n, value in values.items() if setting.source(n) in names}
        values |= {name: known[name].value for name in names if name in known}
        renamed = {} if isinstance(self.estimator.kernel, Kernel) else ARGUMENTS
        return {self.prefix + renamed.get(n, n): plain(value) for n, value in values.items()}

    def unfitted(self) -> BaseEstimator:
        """A copy of the whole model, whose `fit` accepts the `fit_params`."""
        return with_default_requests(clone(self.model))

    def refit(self, arguments: dict[str, Any], tuned: Tuned) -> BaseEstimator:
        """The model with these arguments, fitted on all rows from where a search ended."""
        self.model.set_params(**arguments)
        if self.wrappers:
            return self.unfitted().fit(self.X, self.y, **self.fit_params)
        fit_warm(
            self.estimator, self.features, self.y, self.metadata.sample_weight, tuned.warm_starts
        )
        return self.model

    def fold_data(
        self,
        points: np.ndarray,
        rows: np.ndarray,
        folds: Sequence[Fold],
        landmarks: np.ndarray | None,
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
            validation = (
                held_out
                if landmarks is None
                else np.append(held_out, np.setdiff1d(landmarks, train))
            )
            validation = np.unique(validation)
            head, (X, y) = (
                clone(self.head).set_params(memory=getattr(self.model, "memory", None)),
                (self.X, self.y),
            )
            # As in a real fit: a target encoder's fit_transform differs from its transform.
            fitted = head.fit_transform(
                *(_safe_indexing(part, rows[train]) for part in (X, y)),
                **on_rows(self.metadata.steps, rows[train], count_rows(X)),
            )
            tested = head.transform(_safe_indexing(X, rows[validation]))
            if isinstance(kernel, Kernel):
                fitted, tested = (flattened(kernel, part)[0] for part in (fitted, tested))
            parts = [check_array(part, **ROWS) for part in (fitted, tested)]
            sparse = scipy.sparse.issparse(parts[0])
            features = scipy.sparse.vstack(parts, format="csr") if sparse else np.vstack(parts)
            own, found = as_points(self.estimator, kernel, self._aligned(head, features))
            seen = np.concatenate([train, validation])
            if has_periods(own) and found.shape[1] == features.shape[1] == points.shape[1]:
                found = _in_final_units(found, points[seen])
            # The other rows have no weight, so any valid point can stand for them.
            position = np.zeros(len(rows), int)
            position[seen] = np.arange(len(found))
            yield FoldData(found[position], functools.partial(_bind, own))

    def _aligned(self, head: Pipeline, features: Any) -> Any:
        """A fold's features in the final model's columns, as far as that is possible."""
        kernel, width = self.training.kernel, self.estimator.n_features_in_
        own, final = names_out(head), names_out(self.head)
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


def with_our_estimator(model: BaseEstimator) -> BaseEstimator:
    """An unfitted copy, in which ours replaces scikit-learn's estimator of the same name."""
    model = clone(model) if hasattr(model, "get_params") else model
    _, last, prefix = split_pipeline(model, WRAPPERS)
    ours = {kind.__name__: kind for kind in (SVC, NuSVC, SVR, NuSVR, KernelRidge)}
    if not (type(last).__module__.startswith("sklearn.") and type(last).__name__ in ours):
        return model
    theirs, last = last, ours[type(last).__name__](**last.get_params(deep=False))
    if hasattr(theirs, "_metadata_request"):
        last._metadata_request = theirs._metadata_request
    return model.set_params(**{prefix.removesuffix("__"): last}) if prefix else last


def _inner_targets(y: Any, wrapper: BaseEstimator) -> np.ndarray:
    """The targets that a wrapper gives its estimator, with a column for each of its copies."""
    y = np.asarray(dense(y))
    if type(wrapper).__name__ == "TransformedTargetRegressor":
        # Around a regressor that learns nothing, only its transformer is fitted.
        from sklearn.dummy import DummyRegressor

        fitted = clone(wrapper).set_params(regressor=DummyRegressor()).fit(np.zeros((len(y), 1)), y)
        found = np.asarray(fitted.transformer_.transform(y.reshape(len(y), -1).astype(float)))
        return found[:, 0] if found.shape[1] == 1 else found
    if type(wrapper).__name__ == "OneVsRestClassifier" and y.reshape(len(y), -1).shape[1] == 1:
        classes = np.unique(y)
        return y.reshape(-1, 1) == classes[1:] if len(classes) == 2 else y.reshape(-1, 1) == classes
    if y.ndim != 2:
        raise ValueError(f"{type(wrapper).__name__} needs a y with a column for each target.")
    return y


def _training(
    estimator: MachineEstimator, X: Any, y: Any, weights: Any, wrappers: list[BaseEstimator]
) -> Training:
    """The estimator's training data. Inside a wrapper, each column of `y` has its own problems."""
    if not wrappers or np.ndim(y) == 1:
        return checked_training(estimator, X, y, weights)
    varied = [column for column in y.T if (column != column[0]).any()] or [y[:, 0]]
    training = checked_training(estimator, X, varied[0], weights)
    problems = [each for own in varied for each in problems_for(estimator, own, training.weights)]
    if is_classifier(estimator):
        # Folds are stratified by the combination of a row's labels.
        y = np.unique(y.astype(str), axis=0, return_inverse=True)[1].ravel()
    return dataclasses.replace(training, y=y, problems=problems)


def _in_final_units(own: np.ndarray, final: np.ndarray) -> np.ndarray:
    """A fold's features, with the final model's in place of those that differ only in their units.

    A scaler gives each fold its own unit of time, in which one period would drift out of phase.
    """
    a, b = (part - part.mean(axis=0) for part in (own.astype(float), final.astype(float)))
    norms = np.linalg.norm(a, axis=0) * np.linalg.norm(b, axis=0)
    return np.where(np.abs(np.sum(a * b, axis=0)) > (1 - 1e-9) * norms, final, own)


def _bind(own: Kernel, kernel: Kernel) -> Kernel:
    """`kernel`'s parameters, on the data that a fold's `own` kernel holds."""
    kernel = kernel.kernel if isinstance(kernel, SparseRows) else kernel
    if isinstance(own, SparseRows):
        return own.replace(kernel=kernel)
    return own if isinstance(own, Precomputed) else kernel
