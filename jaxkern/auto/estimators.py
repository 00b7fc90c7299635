"""The estimators that take a table as it comes, and need no settings."""

import abc
import dataclasses
import math
import numbers
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import softmax
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_is_fitted

from jaxkern.auto.ensemble import Ensemble, blend_classes
from jaxkern.auto.known_rows import distinct_points, effect_parts, known_chances, known_means
from jaxkern.auto.plan import Limits
from jaxkern.auto.recipe import Recipe
from jaxkern.auto.table import TrainingTable
from jaxkern.auto.targets import Link, few_outliers_note, lone_outlier, regress
from jaxkern.estimators.inputs import (
    check_class_weights,
    checked_classes,
    checked_targets,
    forget_fit,
)
from jaxkern.estimators.logistic import LogitClassifier
from jaxkern.inspection.relevance import TableModel, column_effects
from jaxkern.kernels.catalogue.table import TableKernel
from jaxkern.kernels.catalogue.tabular import Tabular
from jaxkern.kernels.domains import NON_NEGATIVE
from jaxkern.kernels.parameters import whole_number
from jaxkern.kernels.parse import in_short
from jaxkern.kernels.sparse_input import is_wide
from jaxkern.machines.arguments import hyperparameter
from jaxkern.machines.repeats import Points, row_keys
from jaxkern.tables.column_reader import as_table
from jaxkern.tables.encoder import TableEncoder
from jaxkern.tables.names import count
from jaxkern.tables.numerals import are_whole
from jaxkern.tables.weights import checked_weights
from jaxkern.tuning.calibration import as_logits
from jaxkern.tuning.folds import Fold, folds, group_numbers
from jaxkern.tuning.progress import with_progress
from jaxkern.tuning.tune import Budget, Step

MAX_COLUMNS, MAX_CLASSES = 10_000, 500
# The features that a summary lists.
_SHOWN = 30
# "balanced" counts a smaller class as this many rows, or as that part of the largest if it is less.
_SMALLEST_CLASS = 10


class AutoEstimator(BaseEstimator, TableModel):
    """What the classifier and the regressor share. A model is a sum of kernel expansions."""

    max_time: float | None
    max_samples: int | None
    cv: Any
    keep: Sequence[str] | bool
    callback: Callable[[Step], object] | None
    n_jobs: int | None
    verbose: bool
    notes_: list[str]

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Learn the kernels and fit with them.

        Args:
            groups: Rows of one group, such as a patient, share an effect that a new group lacks,
                and are held out together.
            sample_weight: A whole weight equals that many copies of its row.
        """
        began, X = time.perf_counter(), as_table(X, infer=True)
        seconds = self._checked_seconds(X)
        forget_fit(self)
        given = checked_targets(self, _plain(y), X.shape[0])
        weights = checked_weights(sample_weight, len(given))
        y, codes = self._targets(given, weights), _group_codes(groups, weights)
        encoder = TableEncoder(self.keep)
        features = encoder.fit_features(X, y, weights)
        for note in encoder.fit_notes_:
            warnings.warn(note, stacklevel=2)
        cv = self._checked_folds(features, y, groups)
        table = TrainingTable.of(features, encoder.categorical_, cv, y, weights, codes)
        with with_progress(Budget(callback=self.callback), self.verbose) as shown:
            limits = Limits(seconds, began + seconds, self.max_samples, shown.callback, self.n_jobs)
            self._learn(table, limits)
        self.notes_ = encoder.fit_notes_ + self.notes_
        self.encoder_, self.n_features_in_ = encoder, encoder.n_features_in_
        if hasattr(encoder, "feature_names_in_"):
            self.feature_names_in_ = encoder.feature_names_in_
        return self

    @abc.abstractmethod
    def _targets(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The checked targets as numbers."""

    @abc.abstractmethod
    def _learn(self, table: TrainingTable, limits: Limits) -> None:
        """Set the attributes of the model."""

    @abc.abstractmethod
    def _function(self, features: Any) -> Float[np.ndarray, "m k"]:
        """The model's outputs for rows that were not in training."""

    def _checked_folds(self, features: Any, y: np.ndarray, groups: Any) -> list[Fold] | int | None:
        if self.cv is None:
            return None
        found = folds(
            y, self.cv, groups, None if isinstance(self.cv, numbers.Integral) else features
        )
        return int(self.cv) if isinstance(self.cv, numbers.Integral) else found

    def _checked_seconds(self, X: Any) -> float:
        """Check the arguments and the size of `X`, and give `max_time` as a number."""
        if self.max_time is not None:
            hyperparameter("max_time", self.max_time, NON_NEGATIVE, infinite=True)
        if self.max_samples is not None:
            whole_number("max_samples", self.max_samples, least=10, most=2**16)
        if X.shape[1] > MAX_COLUMNS and not is_wide(X):
            raise ValueError(
                f"{type(self).__name__} takes at most {MAX_COLUMNS:,} columns, but X has "
                f"{X.shape[1]:,}. Use GradientSearchCV with a kernel of one length, or Linear()."
            )
        return math.inf if self.max_time is None else self.max_time

    def _store(self, recipe: Recipe, factors: np.ndarray, fitted: Ensemble) -> None:
        self.kernel_, self.X_fit_ = fitted.members[0].kernel, fitted.centres
        self.members_, self.intercept_ = fitted.as_dict()["members"], fitted.intercept
        shares = (
            factors / factors.sum() if factors.any() else np.full(len(factors), 1 / len(factors))
        )
        self.machines_ = dict.fromkeys((loss.machine for loss in recipe.losses), 0.0)
        for loss, share in zip(recipe.losses, shares, strict=True):
            self.machines_[loss.machine] += float(share)
        self.notes_, self.history_ = recipe.notes, recipe.history
        self.stop_reason_ = recipe.stop_reason

    def _remember(
        self,
        table: TrainingTable,
        points: Points,
        known: Callable[[Float[np.ndarray, "m k"]], Float[np.ndarray, "m k"]],
    ) -> None:
        """Store what the repeats of a training row add to the model's output for an identical row.

        Args:
            known: Gives the points' posterior outputs, from those of the model.
        """
        self.known_keys_: np.ndarray | None = None
        self.known_offsets_: np.ndarray | None = None
        if (affected := effect_parts(points) > 0).any():
            rows = table.features[points.rows[affected]]
            outputs = np.zeros((len(points), len(self.intercept_)))
            outputs[affected] = self._function(rows)
            offsets = (known(outputs) - outputs)[affected]
            keys, used = row_keys(rows), np.flatnonzero(offsets.any(axis=1))
            order = used[np.argsort(keys[used])]
            if len(order):
                self.known_keys_, self.known_offsets_ = keys[order], offsets[order]

    @property
    def relevance_(self) -> dict[str, float]:
        """Each column's share of the model's variation, by name, largest first."""
        check_is_fitted(self)
        shares = dict.fromkeys(sources := self.encoder_.feature_sources(), 0.0)
        effects = column_effects(self.X_fit_, self._outputs)
        for name, effect in zip(sources, effects / (effects.sum() or 1), strict=True):
            shares[name] += float(effect)
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    def summary(self) -> str:
        """What was done, the kernel in short, and the leading columns' relevance and lengths."""
        relevance, sources = self.relevance_, self.encoder_.feature_sources()
        table = pd.DataFrame(index=self.encoder_.get_feature_names_out())
        table["relevance"] = [f"{relevance[name]:.1%}" for name in sources]
        table.iloc[self.n_features_in_ :] = ""
        for node in self.kernel_.walk():
            if isinstance(node, TableKernel | Tabular):
                # The models of release 0.1.0 have a `Tabular`.
                table["sigma"] = (
                    node.sigma if isinstance(node, Tabular) else node.lengths(len(table))
                )
                break
        leading = list(relevance)[:_SHOWN]
        table = table.iloc[np.concatenate([np.flatnonzero(sources == name) for name in leading])]
        shares = ", ".join(f"{name} {share:.0%}" for name, share in self.machines_.items())
        head = [*self.notes_, f"Machines: {shares}", f"Kernel: {in_short(repr(self.kernel_))}", ""]
        lines = [*head, table.to_string(float_format="{:.3g}".format, na_rep="")]
        if rest := list(relevance.values())[_SHOWN:]:
            lines.append(f"{sum(rest):.1%} is spread over {count(len(rest), 'more column')}.")
        return "\n".join(lines)

    def ensemble(self) -> Ensemble:
        """On the features of `encoder_`, without a regressor's link or the known rows' offsets."""
        check_is_fitted(self, "kernel_")
        return Ensemble.from_dicts(self.X_fit_, self.members_, self.intercept_)

    def _outputs(self, features: Any) -> Float[np.ndarray, "m k"]:
        outputs = self._function(features)
        if self.known_keys_ is not None and self.known_offsets_ is not None:
            keys = row_keys(features)
            places = np.searchsorted(self.known_keys_[:-1], keys)
            outputs += (self.known_keys_[places] == keys)[:, None] * self.known_offsets_[places]
        return outputs

    def _values(self, X: Any) -> Float[np.ndarray, "m k"]:
        check_is_fitted(self)
        return self._outputs(self.encoder_.features_for(self, X))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "encoder_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


class AutoClassifier(LogitClassifier, AutoEstimator):
    """Learns several kernels for a table, and blends their Gaussian processes.

    It takes a data frame or an array with text, dates, missing values and any units. Its
    probabilities are calibrated on held-out rows.

    Args:
        max_time: The seconds within which to finish. More than it would take by default buy more
            kernels and longer searches. Ten steps and one fit are made in any case.
        max_samples: The most rows on which a kernel is learned. None means all but those that are
            held out. A step takes the same time however many they are.
        cv: Folds, as for `GradientSearchCV`, if rows are not independent, as in a time series. They
            decide how the members are validated.
        class_weight: "balanced", or a weight for each class. The probabilities are then those of a
            world in which the classes are so weighted.
        keep: The names of columns to use even if they look like row numbers, or True for all.
        callback: Is given each entry of `history_` as it is made. Returning True ends the search.
        n_jobs: Threads. None means one per core.
        verbose: Whether to show progress on standard error.

    Attributes:
        kernel_: The leading member's kernel, on the output of `encoder_`.
        members_: Each member's `kernel`, and its `coef` for the rows `X_fit_` or its `cells`.
        encoder_: The fitted `TableEncoder`.
        machines_: Each machine's share of the blend.
        notes_: Sentences on what was done, such as on how many rows.
        history_: An entry for every ten steps of the searches, as in `GradientSearchCV`.
        stop_reason_: Why they ended.
        known_keys_: Hashes of the training rows whose repeats say more than the kernel, or None.
        known_offsets_: What is added to the output for a row with one of those hashes.

    Examples:
        >>> import jaxkern as jk
        >>> rows = [[1.0, "red"], [2.0, "red"], [None, "blue"], [9.0, "blue"]] * 2
        >>> model = jk.AutoClassifier().fit(rows, ["low", "low", "high", "high"] * 2)
        >>> model.predict([[1.5, "red"]]).tolist()
        ['low']
    """

    def __init__(
        self,
        *,
        max_time: float | None = None,
        max_samples: int | None = None,
        cv: Any = None,
        class_weight: Any = None,
        keep: Sequence[str] | bool = False,
        callback: Callable[[Step], object] | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.max_time = max_time
        self.max_samples = max_samples
        self.cv = cv
        self.class_weight = class_weight
        self.keep = keep
        self.callback = callback
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _logits(self, values: Float[np.ndarray, "m k"]) -> Float[np.ndarray, "m c"]:
        return as_logits(values)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        predicted = self.predict(X)
        right = predicted == checked_targets(self, _plain(y), len(predicted))
        return float(np.average(right, weights=checked_weights(sample_weight, len(right))))

    def _targets(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if y.dtype == object and len({isinstance(label, str) for label in y}) > 1:
            raise ValueError("y mixes text with other labels. Convert it with astype(str).")
        self.classes_, labels = checked_classes(y, weights)
        if len(self.classes_) > MAX_CLASSES:
            raise ValueError(
                f"AutoClassifier takes at most {MAX_CLASSES} classes, but y has "
                f"{len(self.classes_):,}. If y holds quantities, use AutoRegressor."
            )
        return labels

    def _log_weights(self, table: TrainingTable) -> Float[np.ndarray, " k"]:
        """What `class_weight` adds to the outputs."""
        if self.class_weight == "balanced":
            # A class of a few rows says too little of where it lies to be given an equal share.
            sizes = np.bincount(table.y, table.full_weights)
            least = min(_SMALLEST_CLASS, sizes.max() / _SMALLEST_CLASS)
            weights = sizes.mean() / np.maximum(sizes, least)
        else:
            weights = compute_class_weight(
                self.class_weight, classes=self.classes_, y=self.classes_
            )
        check_class_weights(weights, self.class_weight)
        return _as_outputs(np.log(weights))

    def _learn(self, table: TrainingTable, limits: Limits) -> None:
        shifts, indicators = self._log_weights(table), np.eye(len(self.classes_))[table.y]
        recipe = Recipe(table, len(self.classes_), limits)
        recipe.run()
        held_out = recipe.held_out()
        known = np.isfinite(held_out).all(axis=(0, 2))
        # If each class has only one row, no held-out value can be right.
        known = np.flatnonzero(known & (len(recipe.points) > len(self.classes_)))
        seen = recipe.points.means[known]
        residuals = seen - softmax(as_logits(held_out[:, known].mean(axis=0)), axis=1)
        counts = recipe.evidential_weights(known, residuals)[:, None] * seen
        shares = table.weights @ indicators / table.weights.sum()
        factors, offsets = blend_classes(held_out[:, known], counts, shares)
        self._store(recipe, factors, recipe.blended(factors, offsets))

        drawn = dataclasses.replace(table, weights=table.draws)
        points = distinct_points(drawn, indicators, recipe.group_correlation())
        # The model's odds follow the weights, and the points' shares the observations. This is
        # each class's mean log weight of an observation, which one huge weight hardly moves.
        logs = np.log(table.full_weights / table.draws)
        favour = (table.draws * logs) @ indicators / (table.draws @ indicators)

        def outputs(values: np.ndarray) -> np.ndarray:
            chances = softmax(as_logits(values) - favour, axis=1)
            moved = np.log(known_chances(points, chances).clip(1e-300) / chances.clip(1e-300))
            return values + _as_outputs(moved)

        self._remember(table, points, outputs)
        self.intercept_ = self.intercept_ + shifts

    def _function(self, features: Any) -> Float[np.ndarray, "m k"]:
        return self.ensemble()(features, self.n_jobs)


def _as_outputs(logits: Float[np.ndarray, "*m c"]) -> Float[np.ndarray, "*m k"]:
    return np.diff(logits) if logits.shape[-1] == 2 else logits


class AutoRegressor(RegressorMixin, AutoEstimator):
    """Learns several kernels for a table, and blends their ridge regressions.

    Its arguments and attributes are those of `AutoClassifier`, but for `class_weight`. Like a
    tree, it predicts no trend beyond the range of its training rows.

    Attributes:
        root_: Whether it models the target's square root, as it does if that is less skewed and
            still skewed to the right. Predictions are means of the target itself in either case.
        center_: The mean of what it models.
        scale_: Its standard deviation.
        polynomial_: With `root_`, it gives the target's mean from its root, in units of `scale_`.
        correction_: None, or the `centres`, `members` and `intercept` of a second ensemble that
            is added to the mean.
        left_out_: The position of a lone target that outweighed all other rows together, or None.
        least_: No prediction is below it. It is zero if no target was negative.
    """

    def __init__(
        self,
        *,
        max_time: float | None = None,
        max_samples: int | None = None,
        cv: Any = None,
        keep: Sequence[str] | bool = False,
        callback: Callable[[Step], object] | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.max_time = max_time
        self.max_samples = max_samples
        self.cv = cv
        self.keep = keep
        self.callback = callback
        self.n_jobs = n_jobs
        self.verbose = verbose

    def predict(self, X: Any) -> Float[np.ndarray, " m"]:
        """The expected target of each row."""
        return np.maximum(self._values(X)[:, 0], self.least_)

    def _targets(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if y.dtype.kind in "mM" or np.isnan(pd.to_numeric(y, errors="coerce")).any():
            raise ValueError("y must hold numbers. Convert it, or for classes use AutoClassifier.")
        return check_array(y, ensure_2d=False, dtype=float, input_name="y", ensure_min_samples=2)

    def _learn(self, table: TrainingTable, limits: Limits) -> None:
        lone = lone_outlier(table)
        found, correction = regress(table.take(~lone), limits)
        self._store(found.recipe, found.factors, found.ensemble)
        self.root_, self.center_, self.scale_, self.polynomial_ = dataclasses.astuple(found.link)
        self.correction_ = correction and correction.as_dict()
        self.least_ = 0.0 if table.y[~lone].min() >= 0 else -math.inf
        self.left_out_ = int(table.rows[lone][0]) if lone.any() else None
        if lone.any():
            note = (
                f"Left out the target {table.y[lone][0]:g}, at position {self.left_out_}. "
                "It alone would outweigh all other rows together. Correct it if it is an error."
            )
            self.notes_.insert(0, note)
            warnings.warn(note, stacklevel=3)

        if found.is_winsorized and (few := few_outliers_note(table.take(~lone))):
            self.notes_.insert(0, few)
            warnings.warn(few, stacklevel=3)

        # If the row of a lone outlier is repeated, an identical new row still gets its target.
        table = table.take(~lone | (table.draws > 1))
        unit = np.abs(table.y).max() or 1
        sizes = np.bincount(np.unique(table.y, return_inverse=True)[1], table.draws)
        agreement = sizes @ sizes / sizes.sum() ** 2
        points = distinct_points(table, table.y[:, None] / unit, found.recipe.group_correlation())

        def outputs(values: np.ndarray) -> np.ndarray:
            fitted = values[:, 0] / unit
            return values + unit * (known_means(points, fitted, agreement) - fitted)[:, None]

        self._remember(table, points, outputs)

    def _function(self, features: Any) -> Float[np.ndarray, "m 1"]:
        link = Link(self.root_, self.center_, self.scale_, self.polynomial_)
        means = link(self.ensemble()(features, self.n_jobs))
        if self.correction_:
            means += Ensemble.from_dicts(**self.correction_)(features, self.n_jobs)
        return means


def _plain(y: Any) -> Any:
    """A column of pandas in NumPy's nearest dtype. It must have no gaps."""
    if not isinstance(y, pd.Series | pd.Categorical):
        return y
    for position in np.flatnonzero(y.isna())[:1]:
        raise ValueError(f"y is missing (NaN) at position {position}. Drop the rows that lack it.")
    return pd.Series(y).astype(object).infer_objects().to_numpy()


def _group_codes(groups: Any, weights: np.ndarray) -> np.ndarray | None:
    if groups is None:
        return None
    codes = group_numbers(groups, weights > 0)
    if (groups := np.asarray(groups)).dtype.kind == "f" and not are_whole(groups):
        warnings.warn(
            "groups holds fractions. If they are weights, pass them as sample_weight=.",
            stacklevel=3,
        )
    if not np.ptp(codes[weights > 0]):
        raise ValueError("All rows are in one group, so none can be held out. Omit groups.")
    return codes
