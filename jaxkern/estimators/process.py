"""What the estimators of Gaussian processes share: two solvers, variances and left-out values."""

import abc
import warnings
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.base import MachineEstimator, finish_fit, store_rows
from jaxkern.estimators.expansion import Expansion, LocalExpansion
from jaxkern.estimators.given import uses_given
from jaxkern.estimators.inputs import Training, checked_rows, decode
from jaxkern.kernels.base import Kernel, Validity
from jaxkern.kernels.sparse_input import dense, is_wide
from jaxkern.kernels.validity import validity
from jaxkern.machines.gaussian_process import MAX_ROWS, ExactModel, GaussianProcess
from jaxkern.machines.local.fit import Layout, LocalFit, fit_locally
from jaxkern.machines.local.model import LocalModel, LocalPosterior
from jaxkern.machines.machine import Fit
from jaxkern.machines.problems import Problem
from jaxkern.solver.state import Status

# The most rows that `solver="auto"` fits exactly: in any case, and if far rows matter.
_EXACT_ROWS, _EXACT_IF_NEEDED = 10_000, 20_000
# From the first `halo_gain` a local fit may have 1 % more error than the exact one. From the second
# it usually has over 10 % more.
_SOME_GAIN, _MUCH_GAIN = 0.0075, 0.025
_FAR_ROWS = (
    "With this kernel and penalty, far rows say much about each other. An exact fit would be more "
    "accurate than this local one: pass solver='exact' if its time and memory are affordable, or "
    "solver='local' to accept this one."
)
_NO_VARIANCE = (
    "The kernel matrix is indefinite or singular to rounding. Use a PSD kernel, scale the "
    "features, or strengthen the penalty."
)


class ProcessEstimator(MachineEstimator):
    """An estimator whose fit is the mode of a Gaussian process's posterior.

    Attributes:
        cells_: After a local fit, the arrays of its `LocalPosterior` by name.
    """

    solver: str = "auto"
    weights_: np.ndarray | None
    cells_: dict[str, np.ndarray]

    @abc.abstractmethod
    def _pairs(self, training: Training) -> Sequence[tuple[GaussianProcess, Problem]]:
        """The machines, with problems that cover the columns of the target in order."""

    @abc.abstractmethod
    def _fitted_machines(self) -> Sequence[GaussianProcess]:
        """Those of `_pairs`, as the fitted attributes record them."""

    @abc.abstractmethod
    def _store_local(self, training: Training, fit: LocalFit) -> None:
        """Set any attributes of its own after a local fit."""

    def solves_locally(self, training: Training) -> bool:
        if not (isinstance(self.solver, str) and self.solver in ("auto", "exact", "local")):
            raise ValueError(f"solver must be 'auto', 'exact' or 'local', not {self.solver!r}.")
        large = len(training.problems[0].rows) > _EXACT_ROWS
        if self.solver == "exact" or (self.solver == "auto" and not large):
            return False
        possible = (
            self.n_landmarks is None
            and _on_dense_rows(decode(self, training.kernel), training.data)
            and validity(training.kernel, training.X.shape[1]) in (Validity.PSD, Validity.UNKNOWN)
            and all(machine.is_penalised for machine, _ in self._pairs(training))
        )
        if self.solver == "local" and not possible:
            raise ValueError(
                "solver='local' needs a PSD kernel object or name on dense rows, a positive "
                "penalty and no n_landmarks. Use solver='auto'."
            )
        return possible

    @jax.enable_x64(True)
    def _fit(self, training: Training, inits: list[Fit] | None = None) -> Self:
        if not self.solves_locally(training):
            return super()._fit(training, inits)
        machines, problems = zip(*self._pairs(training), strict=True)
        largest = max(float(machine.amplitude) / machine.noise for machine in machines)
        layout = Layout.of(training.matrix, largest * training.weights, self.n_jobs)
        size = len(problems[0].rows)
        if self.solver == "auto":
            if size <= _EXACT_IF_NEEDED and layout.halo_gain > _SOME_GAIN:
                return super()._fit(training, inits)
            if size <= MAX_ROWS and layout.halo_gain > _MUCH_GAIN:
                warnings.warn(_FAR_ROWS, stacklevel=4)
        try:
            fit = fit_locally(layout, machines, problems, self.n_jobs)
        except np.linalg.LinAlgError:
            if self.solver == "local" or size > MAX_ROWS:
                raise ValueError(_NO_VARIANCE) from None
            return super()._fit(training, inits)
        if not fit.converged:
            message = "The fit did not converge. Scale the features, or strengthen the penalty."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        self.cells_ = fit.posterior.arrays()
        self.X_fit_, self.weights_ = np.array(training.X), training.weights.copy()
        self._store_local(training, fit)
        return finish_fit(self, training, Status.CONVERGED if fit.converged else Status.MAX_ITER)

    def _store_exact(self, training: Training, fits: list[Fit], shape: tuple[int, ...]) -> None:
        store_rows(self, training, fits, shape)
        self.weights_ = training.weights.copy()

    def function(self) -> Expansion | LocalExpansion:
        if "cells_" not in vars(self):
            return self.expansion()
        posterior = LocalPosterior.from_arrays(self.cells_)
        model = LocalModel(self.kernel_, self.X_fit_, posterior)
        return LocalExpansion(self.kernel_, model, posterior.weights[-1])

    def expansion(self) -> Expansion:
        if "cells_" in vars(self):
            raise AttributeError(
                "This model has an expansion for each cell of its rows, and no single one. Fit it "
                "with solver='exact' for that."
            )
        return super().expansion()

    @jax.enable_x64(True)
    def left_out(self) -> tuple[Float[np.ndarray, " n *k"], Float[np.ndarray, " n *k"]]:
        """The function's mean and standard deviation on each training row, without that row.

        No fit is repeated. For classes they are one Newton step from the fit. After a local fit
        they are those of the same landmarks and cells.
        """
        model, machines, weights = self._posterior()
        means, variances = model.left_out(machines, weights, self.n_jobs)
        if len(rest := np.flatnonzero(weights == 0)):
            rows = model.X[rest]
            means[rest] = self.function()(rows, self.n_jobs)
            variances[rest] = model.variances(machines, weights, rows, self.n_jobs)
        return self._shaped(means), self._deviations(variances)

    @jax.enable_x64(True)
    def _with_std(self, X: Any, return_std: bool) -> Any:
        """The values on a user's rows, and if asked for, their standard deviations."""
        values = self._shaped(self._values(X))
        if not return_std:
            return values
        (model, machines, weights), X = self._posterior(), dense(checked_rows(self, X))
        variances = model.widened(X.shape[1]).variances(machines, weights, X, self.n_jobs)
        return values, self._deviations(variances)

    def _posterior(self) -> tuple[ExactModel | LocalModel, Sequence[GaussianProcess], np.ndarray]:
        check_is_fitted(self)
        if self.has_landmarks or not _on_dense_rows(self.kernel_, self.X_fit_):
            raise ValueError(
                "return_std and left_out need a kernel object or name on dense rows, without "
                "n_landmarks."
            )
        if self.weights_ is None:
            raise ValueError("This model was saved without its noise. Fit it again for variances.")
        machines, fitted = self._fitted_machines(), self.function()
        if not all(machine.is_penalised for machine in machines):
            raise ValueError("A variance needs a positive alpha, which stands for the noise.")
        if isinstance(fitted, LocalExpansion):
            return fitted.model, machines, self.weights_
        model = ExactModel(fitted.kernel, dense(fitted.centres), fitted.coef, fitted.intercept)
        return model, machines, self.weights_

    def _deviations(self, variances: Float[np.ndarray, "m k"]) -> Float[np.ndarray, " m *k"]:
        if not np.isfinite(variances).all():
            raise ValueError(_NO_VARIANCE)
        return self._shaped(np.sqrt(variances * self._noise_variances()))

    def _noise_variances(self) -> np.ndarray | float:
        """The unit of each target's variances."""
        return 1.0

    def _shaped(self, values: Float[np.ndarray, "m k"]) -> Float[np.ndarray, " m *k"]:
        """Without the axis of the targets, if users do not expect one."""
        return values[:, 0] if values.shape[1] == 1 else values


def _on_dense_rows(kernel: Any, X: Any) -> bool:
    return isinstance(kernel, Kernel) and not uses_given(kernel) and not is_wide(X)
