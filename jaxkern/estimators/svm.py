"""What the support vector estimators share: the solver's options and LIBSVM's attributes."""

import dataclasses
import numbers
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.base import KernelEstimator, Training
from jaxkern.estimators.kernel_model import count_rows, is_callable, is_precomputed
from jaxkern.estimators.sparse_input import dense
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.catalogue.dot import Linear
from jaxkern.kernels.domains import NON_NEGATIVE, POSITIVE
from jaxkern.machines.arguments import accelerates, hyperparameter
from jaxkern.machines.dual_machine import DualMachine, Summary
from jaxkern.machines.machine import Fit, Machine
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status

# The most rows and problems of a fit that is polished, and the rounds that this may take.
_SMALL, _FEW, _POLISH_ROUNDS = 128, 10, 16


class SupportVectorMachine(KernelEstimator):
    """An estimator on the dual solver. By default it has one problem."""

    tol: Any
    max_iter: Any
    verbose: Any
    shrinking: Any
    cache_size: Any
    solver: Any
    n_iter_: Any
    # Completes "C=inf has no solution: ".
    _unbounded = ""

    @property
    def coef_(self) -> Any:
        """With the linear kernel, each machine's weights on the features."""
        check_is_fitted(self)
        if type(self.kernel_) is not Linear:
            raise AttributeError("coef_ is only available when using a linear kernel")
        signed, vectors = self._sign() * self._coefficients()[0].T, self._centres()[0]
        sparse = scipy.sparse.issparse(vectors)
        coef: Any = (type(vectors)(signed) if sparse else signed) @ vectors
        # It is computed anew each time, so a change to it would be lost.
        (coef.data if sparse else coef).flags.writeable = False
        return coef

    def _options(self) -> Options:
        options = Options(
            float(hyperparameter("tol", self.tol, POSITIVE)),
            accelerate=accelerates(self.solver),
            shrinking=bool(self.shrinking),
            cache_bytes=2**20 * float(hyperparameter("cache_size", self.cache_size, NON_NEGATIVE)),
            n_jobs=self.n_jobs,
        )
        if not isinstance(self.max_iter, numbers.Integral) or int(self.max_iter) < -1:
            raise ValueError(f"max_iter must be -1 or a count, but it is {self.max_iter!r}.")
        if int(self.max_iter) >= 0:
            options = dataclasses.replace(options, max_rounds=min(int(self.max_iter), 2**31 - 1))
        if self.verbose:
            options = dataclasses.replace(options, progress=_print_progress)
        return options

    def _train(self, machine: Machine, training: Training, options: Options) -> list[Fit]:
        fits = super()._train(machine, training, options)
        failed = [Status.ROUNDING] + [Status.MAX_ITER] * (self.max_iter < 0)
        if np.isinf(getattr(machine, "C", 0)) and any(fit.status in failed for fit in fits):
            raise ValueError(
                f"C=inf has no solution: {self._unbounded}, at least within float64's precision. "
                "Use a finite C, or scale the features if they are not."
            )
        sizes = [len(problem.rows) for problem in training.problems]
        if isinstance(machine, DualMachine) and max(sizes) <= _SMALL and len(sizes) <= _FEW:
            return _polished(machine, training, options, fits)
        return fits

    def _store(self, training: Training, fits: list[Fit]) -> None:
        summaries = Summary.of_fits(fits)
        table = self._pack(training, [fit.coef for fit in fits])
        support = self._support(training, table)
        self.support_, self.dual_coef_ = support.astype(np.int32), self._sign() * table[:, support]
        self.intercept_ = self._sign() * np.array([fit.intercept for fit in fits])
        self.n_support_, self.n_iter_ = np.array([len(support)], np.int32), fits[0].rounds
        self.slacks_ = self._pack(training, [each.slacks for each in summaries])[:, support]
        self.at_bound_ = self._pack(training, [each.bound for each in summaries])[:, support] > 0
        totals = np.transpose([(s.norm, s.penalty, s.gap) for s in summaries]).copy()
        self.squared_norm_, self.penalty_, self.gap_ = totals
        self.violation_ = np.array([fit.violation for fit in fits])
        self.n_rows_ = np.array([len(problem.rows) for problem in training.problems])
        looked_up = is_precomputed(self.kernel) or is_callable(self.kernel)
        self.support_vectors_ = np.empty((0, 0)) if looked_up else training.data[support]
        if is_callable(self.kernel):
            self.X_fit_ = training.data
        if scipy.sparse.issparse(self.support_vectors_):
            self.dual_coef_ = type(self.support_vectors_)(self.dual_coef_)

    def _pack(self, training: Training, values: list[np.ndarray]) -> Float[np.ndarray, "r n"]:
        """Each machine's values on its rows, laid out as `dual_coef_` over all training rows."""
        table, rows = np.zeros((1, len(training.X))), training.problems[0].rows
        table[0, rows] = values[0][: len(rows)]
        return table

    def _unpack(self, table: Float[np.ndarray, "r s"]) -> Float[np.ndarray, "s k"]:
        """A table that is laid out as `dual_coef_`, with one column per machine."""
        return table.T

    def _support(self, training: Training, table: np.ndarray) -> Int[np.ndarray, " s"]:
        return np.flatnonzero(table.any(axis=0))

    def _centres(self) -> tuple[Any, Any]:
        return self.X_fit_ if is_callable(self.kernel_) else self.support_vectors_, self.support_

    def _coefficients(self) -> tuple[Float[np.ndarray, "s k"], Float[np.ndarray, " k"]]:
        return self._sign() * self._unpack(dense(self.dual_coef_)), self._sign() * self.intercept_

    def _summaries(self) -> list[Summary]:
        """Each machine's solution on the support vectors."""
        rows = self._unpack(self.slacks_).T, self._unpack(self.at_bound_).T > 0
        totals = (self.squared_norm_, self.penalty_, self.gap_, self.violation_)
        return [Summary(*each) for each in zip(*rows, *map(np.ndarray.tolist, totals), strict=True)]

    def _training_points(self, X: Any) -> tuple[Kernel, Float[np.ndarray, "n d"], bool]:
        """The kernel and points of `X`, or else of the rows it kept, and whether those are all."""
        if X is None and is_precomputed(self.kernel_):
            raise ValueError(
                "A model with a precomputed kernel keeps no rows. Pass its matrix as X."
            )
        rows = self._centres()[0] if X is None else self._rows(X, self.kernel_, reset=False)
        whole = count_rows(rows) == self.shape_fit_[0]
        if X is not None and not whole:
            raise ValueError(
                f"X must be the {self.shape_fit_[0]} training rows, but has {count_rows(rows)}."
            )
        return *self._points(self.kernel_, rows), whole


def _polished(machine: Machine, training: Training, options: Options, fits: list[Fit]) -> list[Fit]:
    """A few more rounds give the textbook's digits on an example that is checked by hand."""
    rounds = min(_POLISH_ROUNDS, options.max_rounds - max(fit.rounds for fit in fits))
    finer = dataclasses.replace(options, tol=1e-7 * options.tol, max_rounds=rounds, progress=None)

    def better(fit: Fit, new: Fit) -> Fit:
        if fit.status or new.status >= Status.NOT_FINITE or not new.violation < fit.violation:
            return fit
        return new._replace(status=fit.status, rounds=fit.rounds + new.rounds)

    return list(map(better, fits, machine.train(training.matrix, training.problems, finer, fits)))


def _print_progress(rounds: int, violation: float) -> None:
    print(f"round {rounds}: violation {violation:.3g}", flush=True)
