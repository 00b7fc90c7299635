"""The one-class SVM."""

from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int
from sklearn.base import OutlierMixin

from jaxkern.estimators.base import checked_training
from jaxkern.estimators.inputs import Training
from jaxkern.estimators.svm import SupportVectorMachine
from jaxkern.machines.arguments import SHARE, hyperparameter
from jaxkern.machines.duals import OneClass
from jaxkern.machines.machine import Fit, Machine


class OneClassSVM(OutlierMixin, SupportVectorMachine):
    """Novelty detection with scikit-learn's arguments. See `SVC` for those they share.

    Args:
        nu: At most this share of the training rows are outliers, and at least this share are
            support vectors.
        tol: It shrinks where the values can differ by less than one: with `nu` times the total
            weight, and with the range of the kernel's values.

    Examples:
        >>> import jaxkern as jk
        >>> jk.OneClassSVM(nu=0.1, gamma=0.5).fit([[0.0], [1.0]]).predict([[0.5], [3.0]]).tolist()
        [1, -1]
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
        self.solver = solver
        self.n_jobs = n_jobs
        self.mesh = mesh

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to the rows of `X`. `y` is ignored."""
        return self._fit(checked_training(self, X, y, sample_weight))

    def _store(self, machine: Machine, training: Training, fits: list[Fit]) -> None:
        super()._store(machine, training, fits)
        self.offset_ = -self.intercept_

    def decision_function(self, X: Any) -> Float[np.ndarray, " m"]:
        """A value that is negative for an outlier."""
        return self._values(X)[:, 0]

    def score_samples(self, X: Any) -> Float[np.ndarray, " m"]:
        """`decision_function` without its intercept."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> Int[np.ndarray, " m"]:
        """1 for an inlier and −1 for an outlier."""
        return np.where(self.decision_function(X) >= 0, 1, -1).astype(np.intp)

    def _machine(self) -> Machine:
        return OneClass(hyperparameter("nu", self.nu, SHARE))
