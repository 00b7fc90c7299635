"""The support vector regressors."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.base import RegressorMixin

from jaxkern.estimators.inputs import Training, checked_flag
from jaxkern.estimators.svm import SupportVectorMachine
from jaxkern.kernels.domains import NON_NEGATIVE, POSITIVE
from jaxkern.machines.arguments import SHARE, hyperparameter
from jaxkern.machines.duals import EpsilonTube, NuTube
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.targets import spread, tolerance_unit


class Regressor(RegressorMixin, SupportVectorMachine):
    """One machine, whose value is the prediction."""

    def _solve(self, machine: Machine, training: Training, inits: list[Fit] | None) -> list[Fit]:
        # The user's tolerance is in the target's units, and the machine's relative to its spread.
        _, y, weights = training.problems[0]
        tol = training.options.tol * float(tolerance_unit(y, weights) / spread(y, weights))
        options = dataclasses.replace(training.options, tol=tol)
        return super()._solve(machine, dataclasses.replace(training, options=options), inits)

    def predict(self, X: Any) -> Float[np.ndarray, " m"]:
        """The fitted function on each row."""
        return self._values(X)[:, 0]


class SVR(Regressor):
    """Support vector regression with scikit-learn's arguments. See `SVC` for those they share.

    Args:
        epsilon: Errors up to this size cost nothing.
        tol: In the units of the target. It follows the target's spread where that is below 1 or
            above 1000. Outlying targets do not count in that spread.

    Examples:
        >>> import jaxkern as jk
        >>> model = jk.SVR(kernel="linear", epsilon=1.0).fit([[0.0], [4.0]], [0.0, 4.0])
        >>> model.predict([[2.0], [4.0]]).round(2).tolist()
        [2.0, 3.0]
    """

    def __init__(
        self,
        *,
        C: Any = 1.0,
        epsilon: Any = 0.1,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: Any = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        fit_intercept: bool = True,
        n_landmarks: int | None = None,
        solver: str = "auto",
        n_jobs: int | None = None,
        mesh: Any = None,
    ) -> None:
        self.C = C
        self.epsilon = epsilon
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.fit_intercept = fit_intercept
        self.n_landmarks = n_landmarks
        self.solver = solver
        self.n_jobs = n_jobs
        self.mesh = mesh

    def _machine(self) -> Machine:
        return EpsilonTube(
            hyperparameter("C", self.C, POSITIVE, infinite=True),
            hyperparameter("epsilon", self.epsilon, NON_NEGATIVE),
            intercept=checked_flag("fit_intercept", self.fit_intercept),
        )


class NuSVR(Regressor):
    """As `SVR`, with `nu` in place of `epsilon`.

    Args:
        nu: At most this share of the rows is outside the tube, and at least this share are
            support vectors.
    """

    def __init__(
        self,
        *,
        nu: Any = 0.5,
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
        solver: str = "auto",
        n_jobs: int | None = None,
        mesh: Any = None,
    ) -> None:
        self.nu = nu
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
        self.solver = solver
        self.n_jobs = n_jobs
        self.mesh = mesh

    def _machine(self) -> Machine:
        return NuTube(hyperparameter("C", self.C, POSITIVE), hyperparameter("nu", self.nu, SHARE))
