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
from jaxkern.estimators.given import uses_given
from jaxkern.estimators.inputs import Training, checked_rows
from jaxkern.gp.likelihoods import Normal
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import NON_NEGATIVE, unmark
from jaxkern.kernels.points import widened
from jaxkern.kernels.sparse_input import Matrix, dense, is_wide
from jaxkern.machines.arguments import hyperparameter
from jaxkern.machines.gaussian_process import enough_memory
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.nystrom.machine import LowRankRidge
from jaxkern.machines.posterior import fit_posterior
from jaxkern.machines.problems import Problem
from jaxkern.machines.ridge import Ridge
from jaxkern.runtime.arrays import pad, slices

# The rows whose variances are computed at once.
_STD_ROWS = 256


class KernelRidge(MultiOutputMixin, RegressorMixin, MachineEstimator):
    """Kernel ridge regression with scikit-learn's arguments and attributes. It has no intercept.

    Args:
        alpha: The penalty: one number, or one for each column of `y`.
        kernel: Any jaxkern kernel, one of scikit-learn's strings, or a function of two rows and
            `kernel_params`.
        n_landmarks: As for `SVC`. `landmark_coef_` then has as many axes as `y`.

    Attributes:
        noise_variance_: After an exact fit, that of each target's noise on a row of weight one. It
            has the most evidence, given the kernel and `alpha`.
        alpha_: After an exact fit, its `alpha` as an array.
        weights_: After an exact fit, those of the training rows.

    Examples:
        >>> import jaxkern as jk
        >>> jk.KernelRidge(alpha=1.0).fit([[1.0]], [4.0]).predict([[1.0]]).round(6).tolist()
        [2.0]
    """

    alpha_: np.ndarray | None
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

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The fitted function on each row.

        Args:
            return_std: Whether to give its standard deviation too, in the target's units and
                without the noise. Each such call factors the training rows' matrix again.
        """
        values = self._values(X)
        coef = self.landmark_coef_ if self.has_landmarks else self.dual_coef_
        columns = slice(None) if coef.ndim == 2 else 0
        if not return_std:
            return values[:, columns]
        return values[:, columns], np.sqrt(self._variances(checked_rows(self, X)))[:, columns]

    @jax.enable_x64(True)
    def _variances(self, X: Matrix) -> Float[np.ndarray, "m k"]:
        """Those of the Gaussian process whose mean is the fit, at its most likely scale."""
        kernel = self.kernel_
        on_rows = isinstance(kernel, Kernel) and not uses_given(kernel)
        if self.has_landmarks or not on_rows or is_wide(self.X_fit_):
            raise ValueError(
                "return_std needs a kernel object or name on dense rows, without n_landmarks."
            )
        if self.alpha_ is None:
            raise ValueError("This model was saved without its noise. Fit it again for return_std.")
        if not self.alpha_.min() > 0:
            raise ValueError("return_std needs a positive alpha, which stands for the noise.")
        rows, X = np.flatnonzero(self.weights_), dense(X)
        centres = widened(dense(self.X_fit_), X.shape[1])
        data = Problem(rows, np.zeros(len(rows)), self.weights_[rows]).data(centres)
        found = []
        for alpha in self.alpha_:
            with enough_memory(len(rows)):
                posterior = fit_posterior(Normal(alpha), kernel, data)
                parts = (X[span] for span in slices(len(X), _STD_ROWS))
                own = [posterior.variance(pad(p, _STD_ROWS, p[0]))[: len(p)] for p in parts]
            found.append(np.concatenate(own) / alpha)
            if not (posterior.converged and np.isfinite(found[-1]).all()):
                raise ValueError(
                    "The kernel matrix is indefinite or singular to rounding, and gives no "
                    "variance. Use a PSD kernel, scale the features, or raise alpha."
                )
        return np.column_stack(found) * self.noise_variance_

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
            weights = self.weights_ = training.weights.copy()
            # Weights that are all below one, such as shares, give only proportions.
            count = weights.sum() / min(weights.max(), 1)
            with np.errstate(over="ignore", invalid="ignore"):
                scales = np.sum(self.dual_coef_ * training.y, axis=0) / count
            self.alpha_ = np.array(self._alphas(), float)
            self.noise_variance_ = self.alpha_ * scales
