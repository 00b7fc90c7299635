"""What the support vector estimators share: the solver's options and LIBSVM's attributes."""

import dataclasses
import numbers
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.base import KernelEstimator, Training
from jaxkern.estimators.kernel_model import is_callable, is_precomputed
from jaxkern.kernels.domains import POSITIVE
from jaxkern.kernels.dot import Linear
from jaxkern.machines.arguments import hyperparameter
from jaxkern.machines.machine import Machine, Trained
from jaxkern.solver.host import Options
from jaxkern.solver.status import Status


class SupportVectorMachine(KernelEstimator):
    """An estimator on the dual solver. By default it has one problem."""

    tol: Any
    max_iter: Any
    verbose: Any
    n_iter_: Any
    # Completes "C=inf has no solution: ".
    _unbounded = ""

    @property
    def coef_(self) -> Any:
        """With the linear kernel, each machine's weights on the features."""
        check_is_fitted(self)
        if type(self.kernel_) is not Linear:
            raise AttributeError("coef_ is only available when using a linear kernel")
        signed, vectors = self._signed_coefficients().T, self.support_vectors_
        sparse = scipy.sparse.issparse(vectors)
        coef: Any = (type(vectors)(signed) if sparse else signed) @ vectors
        # It is computed anew each time, so a change to it would be lost.
        (coef.data if sparse else coef).flags.writeable = False
        return coef

    def _signed_coefficients(self) -> Float[np.ndarray, "s k"]:
        """Each machine's coefficients, with the signs of `decision_function`."""
        return self._coefficients()[0]

    def _options(self) -> Options:
        options = Options(float(hyperparameter("tol", self.tol, POSITIVE)))
        if not isinstance(self.max_iter, numbers.Integral) or int(self.max_iter) < -1:
            raise ValueError(f"max_iter must be -1 or a count, but it is {self.max_iter!r}.")
        if int(self.max_iter) >= 0:
            options = dataclasses.replace(options, max_rounds=min(int(self.max_iter), 2**31 - 1))
        if self.verbose:
            options = dataclasses.replace(options, progress=_print_progress)
        return options

    def _train(self, machine: Machine, training: Training, options: Options) -> list[Trained]:
        fits = super()._train(machine, training, options)
        failed = [Status.ROUNDING] + [Status.MAX_ITER] * (self.max_iter < 0)
        if np.isinf(getattr(machine, "C", 0)) and any(fit.status in failed for fit in fits):
            raise ValueError(f"C=inf has no solution: {self._unbounded}. Use a finite C.")
        return fits

    def _store(self, training: Training, fits: list[Trained]) -> None:
        (problem,), (fit,) = training.problems, fits
        used = np.flatnonzero(fit.coef)
        self._store_support(training, problem.rows[used], fits)
        self.n_support_ = np.array([len(used)], np.int32)
        self.dual_coef_, self.intercept_ = fit.coef[None, used], np.array([fit.intercept])
        self.n_iter_ = fit.rounds

    def _store_support(
        self, training: Training, support: Int[np.ndarray, " s"], fits: list[Trained]
    ) -> None:
        self.support_ = support.astype(np.int32)
        self.gap_ = np.array([fit.gap for fit in fits])
        self.violation_ = np.array([fit.violation for fit in fits])
        looked_up = is_precomputed(self.kernel) or is_callable(self.kernel)
        self.support_vectors_ = np.empty((0, 0)) if looked_up else training.data[support]
        if is_callable(self.kernel):
            self.X_fit_ = training.data

    def _centres(self) -> tuple[Any, Any]:
        return self.X_fit_ if is_callable(self.kernel_) else self.support_vectors_, self.support_

    def _coefficients(self) -> tuple[Float[np.ndarray, "s k"], Float[np.ndarray, " k"]]:
        return self.dual_coef_.T, self.intercept_


def _print_progress(rounds: int, violation: float) -> None:
    print(f"round {rounds}: violation {violation:.3g}", flush=True)
