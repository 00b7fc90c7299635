"""The support vector classifiers: labels, pairs of classes, votes and probabilities."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators import one_vs_one
from jaxkern.estimators.inputs import (
    Training,
    check_class_weights,
    checked_classes,
    checked_flag,
    observations_in,
)
from jaxkern.estimators.probabilities import calibrate, probabilities
from jaxkern.estimators.svm import SupportVectorMachine
from jaxkern.kernels.domains import POSITIVE
from jaxkern.machines.arguments import SHARE, hyperparameter
from jaxkern.machines.duals import NuMargin, SoftMargin
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.problems import Problem
from jaxkern.solver.host import Options


def _has_probabilities(classifier: "Classifier") -> bool:
    if not classifier._calibrates():
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class Classifier(ClassifierMixin, SupportVectorMachine):
    """One machine for each pair of classes."""

    probability: bool | str
    class_weight: Any
    decision_function_shape: str
    break_ties: bool
    random_state: Any
    probA_: np.ndarray
    probB_: np.ndarray

    def _store(self, machine: Machine, training: Training, fits: list[Fit]) -> None:
        super()._store(machine, training, fits)
        self.n_iter_ = np.array([fit.rounds for fit in fits], np.int32)
        self.probA_, self.probB_ = np.empty((2, 0))
        if self._calibrates():
            seed = check_random_state(self.random_state or 0).randint(2**31 - 1)
            observations = observations_in(self, training)
            self.probA_, offsets = calibrate(machine, training, fits, observations, seed)
            self.probB_ = one_vs_one.sign(len(self.classes_)) * offsets

    def decision_function(self, X: Any) -> Float[np.ndarray, " m *k"]:
        """With two classes, a value that is positive for the second. With more, one per class,
        or one per pair if `decision_function_shape` is "ovo"."""
        check_is_fitted(self)
        if len(self.classes_) == 2:
            return self._values(X)[:, 0]
        if self.decision_function_shape == "ovo":
            return self._values(X)
        return self._by_class(X, one_vs_one.scores)

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins most pairs, or with `probability=True` the most probable one."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        check_is_fitted(self)
        merit = one_vs_one.scores if self.break_ties else one_vs_one.votes
        if self._calibrates() and len(self.probA_):
            merit = self._probabilities
        return self.classes_[self._by_class(X, lambda *both: merit(*both).argmax(axis=1))]

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Float[np.ndarray, "m c"]:
        """The probability of each of `classes_`. The largest is that of `predict`."""
        return self._by_class(X, self._probabilities)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Float[np.ndarray, "m c"]:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    def _by_class(self, X: Any, combine: Callable[[np.ndarray, int], np.ndarray]) -> np.ndarray:
        """`combine(values, n_classes)`, where a pair's value is positive for its first class."""

        def combined(values: np.ndarray) -> np.ndarray:
            return combine(-values if len(self.classes_) == 2 else values, len(self.classes_))

        return self._values(X, combined)

    def _probabilities(self, values: np.ndarray, n_classes: int) -> Float[np.ndarray, "m c"]:
        if not len(self.probA_):
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return probabilities(values, self.probA_, self.probB_, n_classes)

    def _calibrates(self) -> bool:
        """scikit-learn's default for `probability` is "deprecated", which means False."""
        return self.probability != "deprecated" and bool(self.probability)

    def _options(self) -> Options:
        if self.probability != "deprecated":
            checked_flag("probability", self.probability)
        checked_flag("break_ties", self.break_ties)
        if self.decision_function_shape not in ("ovr", "ovo"):
            raise ValueError(
                "decision_function_shape must be 'ovr' or 'ovo', "
                f"but it is {self.decision_function_shape!r}."
            )
        return super()._options()

    def _problems(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, list[Problem]]:
        """The class numbers, and one problem for each pair of classes."""
        (self.classes_, labels), counted = checked_classes(y, weights), weights > 0
        given = self.class_weight
        if isinstance(given, dict):
            absent = set(np.setdiff1d(y[~counted], self.classes_).tolist())
            given = {label: weight for label, weight in given.items() if label not in absent}
        self.class_weight_ = np.ones(len(self.classes_))
        # Even without class weights, this call would spend a tenth of a first fit on imports.
        if given is not None:
            self.class_weight_ = compute_class_weight(
                given, classes=self.classes_, y=y[counted], sample_weight=weights[counted]
            )
        check_class_weights(self.class_weight_, self.class_weight)
        weights = weights * self._class_factors()[labels]
        return labels, one_vs_one.pair_problems(labels, weights, len(self.classes_))

    def _class_factors(self) -> Float[np.ndarray, " c"]:
        return self.class_weight_


class SVC(Classifier):
    """A support vector classifier with scikit-learn's arguments and attributes.

    Args:
        C: The price of a row inside the margin. Infinity asks for a hard margin.
        kernel: Any jaxkern kernel, one of scikit-learn's strings, or a function of two sets of
            rows that returns their Gram matrix. Only a string reads `gamma`, `degree` and `coef0`.
        tol: The largest violation of the optimality conditions that is accepted, as in LIBSVM.
        shrinking: Whether a large problem leaves out rows that are settled, until its check.
        cache_size: Megabytes for kernel values that are kept. The rest are computed on demand.
        max_iter: The most rounds, each on one working set, or -1 for the solver's own limit.
        probability: Calibrates on five folds. `predict` is then the most probable class.
        random_state: Shuffles those folds. None gives the same ones every time.
        fit_intercept: Whether the model has an intercept.
        n_landmarks: Fits a low-rank model on this many of the rows, in time proportional to all
            of them. It has `landmarks_` and `landmark_coef_` in place of support vectors.
        solver: "projected_gradient" runs that method alone, without SMO and ADMM to speed it up.
        n_jobs: Threads for pairs of classes and for prediction. None means one per core.
        mesh: A JAX mesh with one axis, among whose devices the rows are split. It is not saved.

    Attributes:
        kernel_: The kernel that was used, with every length set.
        status_: The worst `Status` among the pairs of classes.
        gap_: Each pair's duality gap.
        violation_: Each pair's violation of the optimality conditions.
        landmarks_: With `n_landmarks`, the landmarks. The values of the model are then
            `gram(kernel_, X, landmarks_) @ landmark_coef_ + intercept_`.
        landmark_indices_: Their positions among the training rows.
        landmark_coef_: One row per landmark, and one column per pair of classes.

    Examples:
        >>> import jaxkern as jk
        >>> model = jk.SVC(kernel=jk.Linear()).fit([[0.0], [1.0], [3.0]], ["low", "low", "high"])
        >>> model.predict([[2.5]]).tolist()
        ['high']
    """

    def __init__(
        self,
        *,
        C: Any = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: Any = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        probability: bool | str = False,
        class_weight: Any = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        fit_intercept: bool = True,
        n_landmarks: int | None = None,
        solver: str = "auto",
        n_jobs: int | None = None,
        mesh: Any = None,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.probability = probability
        self.class_weight = class_weight
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.fit_intercept = fit_intercept
        self.n_landmarks = n_landmarks
        self.solver = solver
        self.n_jobs = n_jobs
        self.mesh = mesh

    def _machine(self) -> Machine:
        return SoftMargin(
            hyperparameter("C", self.C, POSITIVE, infinite=True),
            intercept=checked_flag("fit_intercept", self.fit_intercept),
        )


class NuSVC(Classifier):
    """As `SVC`, with `nu` in place of `C`.

    Args:
        nu: At most this share of the rows is inside the margin or beyond it, and at least this
            share are support vectors.
        class_weight: It has no effect, as in scikit-learn, and warns of that. Use `sample_weight`.
    """

    def __init__(
        self,
        *,
        nu: Any = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: Any = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        probability: bool | str = False,
        class_weight: Any = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        solver: str = "auto",
        n_jobs: int | None = None,
        mesh: Any = None,
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.probability = probability
        self.class_weight = class_weight
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.solver = solver
        self.n_jobs = n_jobs
        self.mesh = mesh

    def _machine(self) -> NuMargin:
        return NuMargin(hyperparameter("nu", self.nu, SHARE))

    def _class_factors(self) -> np.ndarray:
        # scikit-learn ignores them. Applying them could make a `nu` that works there infeasible.
        if np.ptp(self.class_weight_):
            message = "class_weight has no effect on NuSVC, as in scikit-learn. Use sample_weight."
            warnings.warn(message, stacklevel=5)
        return np.ones(len(self.classes_))
