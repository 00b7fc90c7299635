"""The estimators that take a table as it comes, and need no settings."""

import abc
import math
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.polynomial.polynomial import polyval
from scipy.special import log_softmax
from scipy.stats import skew
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.inputs import checked_classes, checked_targets, forget_fit
from jaxkern.estimators.inspection import total_effects
from jaxkern.estimators.recipe import Member, Recipe
from jaxkern.estimators.stacking import as_logits, blend_classes, blend_numbers, mean_of_square
from jaxkern.estimators.table_kernel import starting_kernel
from jaxkern.io.encoder import TableEncoder
from jaxkern.io.names import count, listing
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.catalogue.tabular import Tabular
from jaxkern.kernels.domains import NON_NEGATIVE
from jaxkern.kernels.parameters import whole_number
from jaxkern.kernels.parse import in_short
from jaxkern.machines.arguments import hyperparameter
from jaxkern.machines.targets import dominant
from jaxkern.tuning.copies import copies, with_equal_targets
from jaxkern.tuning.folds import Fold, folds, folds_among

MAX_COLUMNS, MAX_CLASSES = 10_000, 500
# Far-out targets are explained if the held-out squared error is less than this share of theirs.
_UNEXPLAINED = 0.75


class Result(NamedTuple):
    """What a recipe gave, with its members' values and the targets on the rows that it held out."""

    recipe: Recipe
    kernel: Kernel
    members: list[Member]
    held_out: Float[np.ndarray, "t m k"]
    y: np.ndarray


class AutoEstimator(BaseEstimator, abc.ABC):
    """What the two share. The fitted model is one expansion in the learned kernel."""

    max_time: float | None
    max_samples: int | None
    cv: Any
    callback: Callable[[dict[str, Any]], Any] | None
    n_jobs: int | None

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Learn a kernel and fit with it.

        Args:
            groups: Rows of one group, such as a patient, are held out together.
        """
        deadline = time.perf_counter() + self._checked_seconds(X)
        forget_fit(self)
        encoder = TableEncoder()
        features = encoder.fit_transform(X)
        given = checked_targets(self, _plain(y), len(features))
        y, n_classes = self._targets(given)
        splits, notes = self._splits(features, given, groups), _ignored(encoder, features)
        rows = np.arange(len(y))
        if (first := copies(features, y)) is not None:
            rows = np.unique(with_equal_targets(first, y))
        if len(rows) < len(y):
            notes.append(f"Left out {count(len(y) - len(rows), 'row')} that repeat others.")

        def run(rows: np.ndarray, y: np.ndarray) -> Result:
            own = splits and folds_among(splits, rows)
            settings = deadline, self.max_samples, self.callback, self.n_jobs
            recipe = Recipe(features[rows], y, n_classes, own, *settings, list(notes))
            labels = y if n_classes else None
            kernel, members = recipe.run(starting_kernel(recipe.X, labels, encoder.categorical_))
            held_out = np.array([member.held_out for member in members])
            known = np.isfinite(held_out).all(axis=(0, 2))
            return Result(recipe, kernel, members, held_out[:, known], y[recipe.stored[known]])

        found, factors, offsets = self._blended(run, rows, y)
        self._store(found.recipe, found.members, factors, offsets)
        self.encoder_, self.n_features_in_ = encoder, encoder.n_features_in_
        if encoder.named_ and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = np.array(encoder.columns_, dtype=object)
        self.kernel_ = found.kernel
        return self

    @abc.abstractmethod
    def _targets(self, y: np.ndarray) -> tuple[np.ndarray, int]:
        """The checked targets as numbers, and the number of classes."""

    @abc.abstractmethod
    def _blended(
        self, run: Callable[[np.ndarray, np.ndarray], Result], rows: np.ndarray, y: np.ndarray
    ) -> tuple[Result, Float[np.ndarray, " t"], Float[np.ndarray, " k"]]:
        """What `run` gives for these rows, a factor for each member, and an offset per column."""

    def _splits(self, features: np.ndarray, y: np.ndarray, groups: Any) -> list[Fold] | None:
        if self.cv is not None:
            return folds(y, self.cv, groups, features)
        if groups is None:
            return None
        if (n_groups := len(np.unique(groups))) < 2:
            raise ValueError("All rows are in one group, so none can be held out. Omit groups.")
        return folds(y, min(5, n_groups), groups)

    def _checked_seconds(self, X: Any) -> float:
        """`max_time`, once the arguments and the size of `X` are checked."""
        if self.max_time is not None:
            hyperparameter("max_time", self.max_time, NON_NEGATIVE, infinite=True)
        if self.max_samples is not None:
            whole_number("max_samples", self.max_samples, least=10, most=2**16)
        shape: Any = getattr(X, "shape", ())
        if len(shape) == 2 and shape[1] > MAX_COLUMNS:
            raise ValueError(
                f"{type(self).__name__} takes at most {MAX_COLUMNS:,} columns, but X has "
                f"{shape[1]:,}. Use GradientSearchCV with a kernel of one length, or Linear()."
            )
        return math.inf if self.max_time is None else self.max_time

    def _store(
        self, recipe: Recipe, members: list[Member], factors: np.ndarray, offsets: np.ndarray
    ) -> None:
        coef = np.tensordot(factors, [member.coef for member in members], 1)
        used = coef.any(axis=1) | (np.arange(len(coef)) == 0)
        self.X_fit_, self.dual_coef_ = recipe.X[used], coef[used]
        self.intercept_ = factors @ [member.intercept for member in members] + offsets
        sizes = factors * [np.nanstd(member.held_out) for member in members]
        shares = sizes / sizes.sum() if sizes.any() else np.full(len(sizes), 1 / len(sizes))
        self.machines_ = {m.name: float(share) for m, share in zip(members, shares, strict=True)}
        self.notes_, self.history_ = recipe.notes, recipe.history
        self.stop_reason_ = recipe.stop_reason

    @property
    def relevance_(self) -> dict[str, float]:
        """Each column's share of the model's variation, by name, largest first."""
        check_is_fitted(self)
        shares = dict.fromkeys(sources := self.encoder_.feature_sources(), 0.0)
        effects = total_effects(self._expansion())
        for name, effect in zip(sources, effects / (effects.sum() or 1), strict=True):
            shares[name] += float(effect)
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    def summary(self) -> str:
        """What was done, the kernel in short, and each column's relevance and lengths."""
        relevance, sources = self.relevance_, self.encoder_.feature_sources()
        table = pd.DataFrame(index=self.encoder_.get_feature_names_out())
        table["relevance"] = [f"{relevance[name]:.1%}" for name in sources]
        table.iloc[self.n_features_in_ :] = ""
        terms = [node for node in self.kernel_.walk() if isinstance(node, Tabular)]
        table["sigma"] = terms[0].sigma
        table["height"] = np.where(terms[0].has_ramps(), terms[0].height, np.nan)
        for term in terms[1:]:
            table["second sigma"] = term.sigma
        table = table.iloc[np.argsort([-relevance[name] for name in sources], kind="stable")]
        shares = ", ".join(f"{name} {share:.0%}" for name, share in self.machines_.items())
        head = [*self.notes_, f"Machines: {shares}", f"Kernel: {in_short(repr(self.kernel_))}", ""]
        return "\n".join([*head, table.to_string(float_format="{:.3g}".format, na_rep="")])

    def _expansion(self) -> Expansion:
        return Expansion(self.kernel_, self.X_fit_, slice(None), self.dual_coef_, self.intercept_)

    def _values(self, X: Any) -> Float[np.ndarray, "m k"]:
        check_is_fitted(self)
        return self._expansion()(self.encoder_.features_for(self, X), self.n_jobs)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "kernel_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


class AutoClassifier(ClassifierMixin, AutoEstimator):
    """Learns a kernel for a table, and blends an SVM with logistic regression in that kernel.

    It takes a data frame or an array with text, dates, missing values and any units.

    Args:
        max_time: The seconds within which to finish, if it can. One evaluation and one fit are made
            in any case.
        max_samples: The most rows on which the kernel is learned. None means about 2,000.
        cv: Folds, as for `GradientSearchCV`, if rows are not independent, as in a time series. With
            them or with `groups`, the SVM alone learns the kernel, on those folds.
        class_weight: "balanced", or a weight for each class. The probabilities are then those of a
            world in which the classes are so weighted.
        callback: Is given each entry of `history_` as it is made. Returning True ends the search.
        n_jobs: Threads. None means one per core.

    Attributes:
        kernel_: The learned kernel, on the output of `encoder_`.
        encoder_: The fitted `TableEncoder`.
        machines_: Each machine's share of the blend.
        notes_: Sentences on what was done, such as on how many rows.
        history_: The evaluations of the search for the kernel, as in `GradientSearchCV`.
        stop_reason_: Why that search ended.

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
        callback: Callable[[dict[str, Any]], Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.max_time = max_time
        self.max_samples = max_samples
        self.cv = cv
        self.class_weight = class_weight
        self.callback = callback
        self.n_jobs = n_jobs

    def decision_function(self, X: Any) -> Float[np.ndarray, " m *k"]:
        """The log odds of the second of two classes, or with more a logit for each."""
        values = self._values(X)
        return values[:, 0] if values.shape[1] == 1 else values

    def predict_log_proba(self, X: Any) -> Float[np.ndarray, "m c"]:
        """The logarithm of `predict_proba`."""
        return log_softmax(as_logits(self._values(X)), axis=1)

    def predict_proba(self, X: Any) -> Float[np.ndarray, "m c"]:
        """The probability of each of `classes_`, calibrated on held-out rows."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        best = as_logits(self._values(X)).argmax(axis=1)
        return self.classes_[best]

    def _targets(self, y: np.ndarray) -> tuple[np.ndarray, int]:
        self.classes_, labels = checked_classes(y, np.ones(len(y)))
        if len(self.classes_) > MAX_CLASSES:
            raise ValueError(
                f"AutoClassifier takes at most {MAX_CLASSES} classes, but y has "
                f"{len(self.classes_):,}. If y holds quantities, use AutoRegressor."
            )
        self._log_weights(labels)
        return labels, len(self.classes_)

    def _log_weights(self, labels: np.ndarray) -> Float[np.ndarray, " c"]:
        weights = compute_sample_weight(self.class_weight, self.classes_[labels])
        if not (np.isfinite(weights) & (weights > 0)).all():
            raise ValueError(f"class_weight must be positive and finite: {self.class_weight!r}.")
        return np.log(np.bincount(labels, weights) / np.bincount(labels))

    def _blended(self, run: Any, rows: np.ndarray, y: np.ndarray) -> Any:
        found = run(rows, y[rows])
        # A sample favours rare classes, which must not make them seem more likely.
        weights = np.bincount(y)[found.y] / np.bincount(found.y)[found.y] * len(found.y) / len(y)
        factors, offsets = blend_classes(found.held_out, found.y, weights)
        shifts = self._log_weights(y)
        return found, factors, offsets + (np.diff(shifts) if len(shifts) == 2 else shifts)


class AutoRegressor(RegressorMixin, AutoEstimator):
    """Learns a kernel for a table, and blends an SVM with ridge regression in that kernel.

    Its arguments and attributes are those of `AutoClassifier`, but for `class_weight`. Like a
    tree, it predicts no trend beyond the range of its training rows.

    Attributes:
        root_: Whether it models the target's square root, as it does if that is less skewed and
            still skewed to the right. Predictions are means of the target itself in either case.
        center_: The mean of what it models.
        scale_: Its standard deviation.
        polynomial_: With `root_`, it gives the target's mean from its root, in units of `scale_`.
    """

    def __init__(
        self,
        *,
        max_time: float | None = None,
        max_samples: int | None = None,
        cv: Any = None,
        callback: Callable[[dict[str, Any]], Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.max_time = max_time
        self.max_samples = max_samples
        self.cv = cv
        self.callback = callback
        self.n_jobs = n_jobs

    def predict(self, X: Any) -> Float[np.ndarray, " m"]:
        """The expected target of each row."""
        values = self._values(X)[:, 0]
        if not self.root_:
            return values * self.scale_ + self.center_
        roots = np.maximum(values + self.center_ / self.scale_, 0)
        return polyval(roots, self.polynomial_) * self.scale_**2

    def _targets(self, y: np.ndarray) -> tuple[np.ndarray, int]:
        if y.dtype.kind in "mM" or np.isnan(pd.to_numeric(y, errors="coerce")).any():
            raise ValueError("y must hold numbers. Convert it, or for classes use AutoClassifier.")
        return check_array(y, ensure_2d=False, dtype=float, input_name="y", ensure_min_samples=2), 0

    def _blended(self, run: Any, rows: np.ndarray, y: np.ndarray) -> Any:
        found = run(rows, self._standardised(y[rows]))
        # Such targets may be slips or the very thing to predict, and only a fit can tell which.
        if (far := dominant(found.recipe.y, np.ones(len(rows)))).any():
            error = np.mean((found.held_out[..., 0] - found.y) ** 2, axis=1).min()
            if error > _UNEXPLAINED * np.mean(far * (found.recipe.y - np.median(found.y)) ** 2):
                found = run(rows[~far], self._standardised(y[rows[~far]]))
                note = (
                    f"Left out {count(far.sum(), 'row')}, first at the positions "
                    f"{rows[far][:10].tolist()}. Nothing explains their targets, and each would "
                    "outweigh all the ordinary ones."
                )
                found.recipe.notes.insert(0, note)
                warnings.warn(note, stacklevel=3)
        factors, self.polynomial_ = blend_numbers(found.held_out[..., 0], found.y), np.zeros(3)
        if self.root_:
            offset = self.center_ / self.scale_
            roots = np.maximum(factors @ found.held_out[..., 0] + offset, 0)
            self.polynomial_ = mean_of_square(roots, found.y + offset)
            found.recipe.notes.append("Modelled the square root of the target.")
        return found, factors, np.zeros(1)

    def _standardised(self, y: np.ndarray) -> np.ndarray:
        self.root_ = bool(y.min() >= 0 and np.ptp(y) > 0 and skew(np.sqrt(y / y.max())) > 0)
        y = np.sqrt(y) if self.root_ else y
        # In this unit, squares neither overflow nor vanish.
        unit = np.abs(y).max() or 1
        self.center_, self.scale_ = float(np.mean(y / unit) * unit), float(np.std(y / unit) * unit)
        return (y - self.center_) / (self.scale_ or 1)


def _plain(y: Any) -> Any:
    """A column of pandas in NumPy's nearest dtype. It must have no gaps."""
    if not isinstance(y, pd.Series):
        return y
    for position in np.flatnonzero(y.isna())[:1]:
        raise ValueError(f"y is missing (NaN) at position {position}. Drop the rows that lack it.")
    return y.astype(object).infer_objects().to_numpy()


def _ignored(encoder: TableEncoder, features: np.ndarray) -> list[str]:
    """Warn of the columns of text in which most values occur once, and give the same as a note."""
    names = [
        encoder.feature_sources()[j]
        for j in encoder.categorical_
        if np.sum(np.unique(features[:, j], return_counts=True)[1] == 1) > len(features) / 2
    ]
    if not names:
        return []
    note = (
        f"Most values of {listing(names)} are text that occurs once, which says nothing of other "
        "rows. If they are quantities, such as $12 or 5 kg, convert them to numbers."
    )
    warnings.warn(note, stacklevel=3)
    return [note]
