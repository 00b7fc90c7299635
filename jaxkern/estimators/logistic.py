"""Kernel logistic regression."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin

from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.inputs import Training, checked_classes, checked_flag
from jaxkern.estimators.process import ProcessEstimator
from jaxkern.kernels.domains import POSITIVE
from jaxkern.machines.arguments import hyperparameter
from jaxkern.machines.local.fit import LocalFit
from jaxkern.machines.logistic import Logistic, against_rest
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.problems import Problem
from jaxkern.tuning.calibration import as_logits


class LogitClassifier(ClassifierMixin, abc.ABC):
    """A classifier whose probabilities are the softmax of some logits."""

    classes_: np.ndarray
    # The estimator that it is mixed into has this method.
    _values: Callable[..., Float[np.ndarray, "m k"]]

    @abc.abstractmethod
    def _logits(self, values: Float[np.ndarray, "m k"]) -> Float[np.ndarray, "m c"]:
        """One for each class, from the model's values."""

    def decision_function(self, X: Any) -> Float[np.ndarray, " m *k"]:
        """The log odds of the second of two classes, or with more a value for each."""
        values = self._values(X)
        return values[:, 0] if values.shape[1] == 1 else values

    def predict_log_proba(self, X: Any) -> Float[np.ndarray, "m c"]:
        """The logarithm of `predict_proba`."""
        return log_softmax(self._logits(self._values(X)), axis=1)

    def predict_proba(self, X: Any) -> Float[np.ndarray, "m c"]:
        """The probability of each of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        best = as_logits(self._values(X)).argmax(axis=1)
        return self.classes_[best]


class KernelLogistic(LogitClassifier, ProcessEstimator):
    """Kernel logistic regression, with one machine for each class against the rest.

    It gives probabilities, and a search can learn its kernel from one fit, with `loss="evidence"`
    or `loss="leave_one_out"`.

    Args:
        C: The factor on the log loss, as in scikit-learn's `LogisticRegression`.
        kernel: As for `SVC`. It must be PSD.
        solver: As for `KernelRidge`.

    Attributes:
        X_fit_: The training rows.
        dual_coef_: One row for each of them and one column for each machine. Two classes have one.
        C_, has_intercept_, weights_: The fit's `C`, `fit_intercept` and sample weights.

    Examples:
        >>> import jaxkern as jk
        >>> model = jk.KernelLogistic(kernel="linear").fit([[-1.0], [1.0]], ["low", "high"])
        >>> model.predict_proba([[0.0]]).round(3).tolist()
        [[0.5, 0.5]]
    """

    def __init__(
        self,
        *,
        C: Any = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: Any = 0.0,
        fit_intercept: bool = True,
        solver: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.n_jobs = n_jobs

    def decision_function(self, X: Any, return_std: bool = False) -> Any:
        """The log odds of the second of two classes, or with more those of each against the rest.

        Args:
            return_std: Whether to give their standard deviations too, by Laplace's approximation.
                It costs what it does for `KernelRidge`.
        """
        return self._with_std(X, return_std)

    def _logits(self, values: Float[np.ndarray, "m k"]) -> Float[np.ndarray, "m c"]:
        """Each class's probability against the rest is divided by the sum of them all."""
        return log_expit(np.hstack([-values, values]) if values.shape[1] == 1 else values)

    def _store(self, machine: Machine, training: Training, fits: list[Fit]) -> None:
        self._store_exact(training, fits, (len(training.y), len(fits)))
        self._store_machine(np.array([fit.intercept for fit in fits]))

    def _store_local(self, training: Training, fit: LocalFit) -> None:
        self._store_machine(fit.posterior.weights[-1].copy())

    def _store_machine(self, intercept: np.ndarray) -> None:
        machine = self._machine()
        self.intercept_, self.C_, self.has_intercept_ = (
            intercept,
            float(machine.C),
            machine.intercept,
        )

    def _pairs(self, training: Training) -> list[tuple[Logistic, Problem]]:
        return [(self._machine(), problem) for problem in training.problems]

    def _fitted_machines(self) -> list[Logistic]:
        return [Logistic(self.C_, intercept=self.has_intercept_)] * len(self.intercept_)

    def _exact_expansion(self, kernel: Any) -> Expansion:
        return Expansion(kernel, self.X_fit_, self.dual_coef_, self.intercept_)

    def _machine(self) -> Logistic:
        intercept = checked_flag("fit_intercept", self.fit_intercept)
        return Logistic(hyperparameter("C", self.C, POSITIVE), intercept=intercept)

    def _problems(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, list[Problem]]:
        self.classes_, labels = checked_classes(y, weights)
        rows = np.flatnonzero(weights)
        signs = against_rest(labels[rows], len(self.classes_))
        return labels, [Problem(rows, each, weights[rows]) for each in signs.T]
