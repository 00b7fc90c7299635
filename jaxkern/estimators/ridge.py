"""Kernel ridge regression."""

from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float
from sklearn.base import MultiOutputMixin, RegressorMixin

from jaxkern.estimators.base import (
    MachineEstimator,
    store_landmarks,
    store_rows,
)
from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.inputs import Training
from jaxkern.kernels.domains import NON_NEGATIVE, unmark
from jaxkern.machines.arguments import hyperparameter
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.nystrom.machine import LowRankRidge
from jaxkern.machines.ridge import Ridge


class KernelRidge(MultiOutputMixin, RegressorMixin, MachineEstimator):
    """Kernel ridge regression with scikit-learn's arguments and attributes. It has no intercept.

    Args:
        alpha: The penalty: one number, or one for each column of `y`.
        kernel: Any jaxkern kernel, one of scikit-learn's strings, or a function of two rows and
            `kernel_params`.
        n_landmarks: As for `SVC`. `landmark_coef_` then has as many axes as `y`.

    Examples:
        >>> import jaxkern as jk
        >>> jk.KernelRidge(alpha=1.0).fit([[1.0]], [4.0]).predict([[1.0]]).round(6).tolist()
        [2.0]
    """

    calls_on_pairs: ClassVar[bool] = True

    def __init__(
        self,
        alpha: Any = 1,
        *,
        kernel: Any = "linear",
        gamma: Any = None,
        degree: int = 3,
        coef0: Any = 1,
        kernel_params: dict[str, Any] | None = None,
        n_landmarks: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.n_landmarks = n_landmarks
        self.n_jobs = n_jobs

    def predict(self, X: Any) -> Float[np.ndarray, " m *k"]:
        """The fitted function on each row."""
        values = self._values(X)
        coef = self.landmark_coef_ if self.has_landmarks else self.dual_coef_
        return values if coef.ndim == 2 else values[:, 0]

    def _exact_expansion(self, kernel: Any) -> Expansion:
        coef = self.dual_coef_.reshape(len(self.dual_coef_), -1)
        return Expansion(kernel, self.X_fit_, coef, np.zeros(coef.shape[1]))

    def _alphas(self) -> list[Any]:
        given = np.ravel(self.alpha) if np.ndim(unmark(self.alpha)[0]) else [self.alpha]
        if not len(given):
            raise ValueError("alpha is empty. Give one number, or one for each column of y.")
        return [hyperparameter("alpha", alpha, NON_NEGATIVE) for alpha in given]

    def _machine(self) -> Machine:
        return Ridge(self._alphas()[0])

    def _solve(self, machine: Machine, training: Training, inits: list[Fit] | None) -> list[Fit]:
        """Fits that cover the columns of the target, in order."""
        alphas, problems, options = self._alphas(), training.problems, training.options
        if len(alphas) not in (1, len(problems)):
            raise ValueError(
                f"y has {len(problems)} columns, but alpha has {len(alphas)} values. Give one "
                "value, or one for each column."
            )
        if isinstance(machine, LowRankRidge):
            return machine.train_each(training.kernel, training.X, problems, alphas, options)
        if len(alphas) < len(problems):
            # Targets with the same penalty share one factorisation.
            problems = [problems[0]._replace(y=training.y[problems[0].rows])]
        with jax.enable_x64(True):
            return [
                Ridge(alpha).train_one(training.kernel, problem.data(training.X), options)
                for alpha, problem in zip(alphas, problems, strict=True)
            ]

    def _store(self, machine: Machine, training: Training, fits: list[Fit]) -> None:
        if isinstance(machine, LowRankRidge):
            store_landmarks(self, machine, training, fits)
            self.landmark_coef_ = self.landmark_coef_.reshape(-1, *training.y.shape[1:])
        else:
            store_rows(self, training, fits, training.y.shape)
