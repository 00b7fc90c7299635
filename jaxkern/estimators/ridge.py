"""Kernel ridge regression."""

from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float
from sklearn.base import MultiOutputMixin, RegressorMixin

from jaxkern.estimators.base import store_landmarks
from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.inputs import Training
from jaxkern.estimators.process import ProcessEstimator
from jaxkern.kernels.domains import NON_NEGATIVE, unmark
from jaxkern.machines.arguments import hyperparameter
from jaxkern.machines.local.fit import LocalFit
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.nystrom.machine import LowRankRidge
from jaxkern.machines.problems import Problem
from jaxkern.machines.ridge import Ridge


class KernelRidge(MultiOutputMixin, RegressorMixin, ProcessEstimator):
    """Kernel ridge regression with scikit-learn's arguments and attributes. It has no intercept.

    Args:
        alpha: The penalty: one number, or one for each column of `y`.
        kernel: Any jaxkern kernel, one of scikit-learn's strings, or a function of two rows and
            `kernel_params`.
        solver: "exact" takes time cubic in the rows. "local" takes linear time, by landmarks and
            cells of near neighbours, and has no `dual_coef_`. "auto" is exact up to 10,000 rows.
        n_landmarks: As for `SVC`. `landmark_coef_` then has as many axes as `y`.

    Attributes:
        noise_variance_: That of each target's noise on a row of weight one. It has the most
            evidence, given the kernel and `alpha`. With `n_landmarks` these three are not set.
        alpha_: The fit's `alpha`, as an array.
        weights_: Those of the training rows.

    Examples:
        >>> import jaxkern as jk
        >>> jk.KernelRidge(alpha=1.0).fit([[1.0]], [4.0]).predict([[1.0]]).round(6).tolist()
        [2.0]
    """

    alpha_: np.ndarray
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
        solver: str = "auto",
        n_landmarks: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.solver = solver
        self.n_landmarks = n_landmarks
        self.n_jobs = n_jobs

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The fitted function on each row.

        Args:
            return_std: Whether to give its standard deviation too, in the target's units and
                without the noise. Each such call factors a matrix again: that of all training rows
                after an exact fit, and after a local one that of each cell that it needs.
        """
        return self._with_std(X, return_std)

    def _shaped(self, values: Float[np.ndarray, "m k"]) -> Float[np.ndarray, " m *k"]:
        if "cells_" in vars(self):
            return values.reshape(len(values), *self.cells_["target_shape"])
        coef = self.landmark_coef_ if self.has_landmarks else self.dual_coef_
        return values.reshape(len(values), *coef.shape[1:])

    def _noise_variances(self) -> np.ndarray:
        return self.noise_variance_

    def _fitted_machines(self) -> list[Ridge]:
        return [Ridge(alpha) for alpha in self.alpha_]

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

    def _pairs(self, training: Training) -> list[tuple[Ridge, Problem]]:
        alphas, problems = self._alphas(), training.problems
        if len(alphas) not in (1, len(problems)):
            raise ValueError(
                f"y has {len(problems)} columns, but alpha has {len(alphas)} values. Give one "
                "value, or one for each column."
            )
        if len(alphas) < len(problems):
            # Targets with the same penalty share one factorisation.
            problems = [problems[0]._replace(y=training.y[problems[0].rows])]
        return [(Ridge(alpha), problem) for alpha, problem in zip(alphas, problems, strict=True)]

    def _solve(self, machine: Machine, training: Training, inits: list[Fit] | None) -> list[Fit]:
        """Fits that cover the columns of the target, in order."""
        pairs, kernel, options = self._pairs(training), training.kernel, training.options
        if isinstance(machine, LowRankRidge):
            alphas = [own.alpha for own, _ in pairs]
            return machine.train_each(kernel, training.X, training.problems, alphas, options)
        with jax.enable_x64(True):
            return [own.train_one(kernel, p.data(training.X), options) for own, p in pairs]

    def _store(self, machine: Machine, training: Training, fits: list[Fit]) -> None:
        if isinstance(machine, LowRankRidge):
            store_landmarks(self, machine, training, fits)
            self.landmark_coef_ = self.landmark_coef_.reshape(-1, *training.y.shape[1:])
        else:
            self._store_exact(training, fits, training.y.shape)
            self.alpha_ = np.array(self._alphas(), float)
            with np.errstate(over="ignore", invalid="ignore"):
                squares = self.alpha_ * np.sum(self.dual_coef_ * training.y, axis=0)
            self.noise_variance_ = squares / _count(training.weights)

    def _store_local(self, training: Training, fit: LocalFit) -> None:
        self.alpha_ = np.array(self._alphas(), float)
        self.noise_variance_ = 2 * fit.costs / _count(training.weights)
        self.cells_["target_shape"] = np.array(training.y.shape[1:], int)


def _count(weights: np.ndarray) -> float:
    """The observations. Weights that are all below one, such as shares, give only proportions."""
    return weights.sum() / min(weights.max(), 1)
