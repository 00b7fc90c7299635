"""What the support vector estimators share: the solver's options and LIBSVM's attributes."""

import dataclasses
import numbers
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from jaxkern.estimators import one_vs_one
from jaxkern.estimators.base import MachineEstimator, store_landmarks
from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.inputs import Training, is_callable, is_precomputed
from jaxkern.kernels.catalogue.dot import Linear
from jaxkern.kernels.domains import NON_NEGATIVE, POSITIVE
from jaxkern.kernels.sparse_input import dense
from jaxkern.machines.arguments import accelerates, hyperparameter
from jaxkern.machines.dual_machine import DualMachine, Summary
from jaxkern.machines.machine import Fit, Machine
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status

# The most rows and problems of a fit that is solved again, and the rounds that this may take.
_SMALL, _FEW, _MORE_ROUNDS = 128, 10, 16


class SupportVectorMachine(MachineEstimator):
    """An estimator on the dual solver."""

    tol: float
    max_iter: int
    verbose: bool
    shrinking: bool
    cache_size: float
    solver: str
    # The value for a subclass that lacks the argument.
    fit_intercept: bool = True
    support_: np.ndarray
    n_support_: np.ndarray

    @property
    def coef_(self) -> Any:
        """With the linear kernel, each machine's weights on the features."""
        expansion = self.expansion()
        if type(self.kernel_) is not Linear:
            raise AttributeError("coef_ is only available when using a linear kernel")
        signed, vectors = dense(expansion.coef).T, expansion.centres
        sparse = scipy.sparse.issparse(vectors)
        coef: Any = (type(vectors)(signed) if sparse else signed) @ vectors
        # It is computed anew each time, so a change to it would be lost.
        (coef.data if sparse else coef).flags.writeable = False
        return coef

    def _exact_expansion(self, kernel: Any) -> Expansion:
        centres = self.X_fit_ if is_callable(kernel) else self.support_vectors_
        coef = one_vs_one.unpack(dense(self.dual_coef_), self.n_support_)
        return Expansion(kernel, centres, coef, self.intercept_, self.support_)

    def _options(self) -> Options:
        if self.shrinking not in (True, False):
            raise ValueError(f"shrinking must be True or False, but it is {self.shrinking!r}.")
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

    def _solve(self, machine: Machine, training: Training, inits: list[Fit] | None) -> list[Fit]:
        """A few small problems are solved again, far beyond `tol`.

        That costs milliseconds, and gives a textbook's example its exact digits.
        It also makes a whole weight equal repeated rows as closely as scikit-learn checks.
        """
        machine.check(training.problems)
        fits, options = super()._solve(machine, training, inits), training.options
        sizes = [len(problem.rows) for problem in training.problems]
        if not isinstance(machine, DualMachine) or max(sizes) > _SMALL or len(sizes) > _FEW:
            return fits
        rounds = min(_MORE_ROUNDS, options.max_rounds - max(fit.rounds for fit in fits))
        finer = dataclasses.replace(
            options, tol=1e-7 * options.tol, max_rounds=rounds, progress=None
        )

        def better(fit: Fit, new: Fit) -> Fit:
            if fit.status or new.status >= Status.NOT_FINITE or not new.violation < fit.violation:
                return fit
            return new._replace(status=fit.status, rounds=fit.rounds + new.rounds)

        again = machine.train(training.matrix, training.problems, finer, fits)
        return list(map(better, fits, again))

    def _store(self, machine: Machine, training: Training, fits: list[Fit]) -> None:
        """Set the attributes that describe the solution, in scikit-learn's layout."""
        if not isinstance(machine, DualMachine):
            store_landmarks(self, machine, training, fits)
            return
        labels = training.y if machine.classifies else np.zeros(len(training.y), int)
        n_classes = int(labels[training.weights > 0].max()) + 1
        pack = partial(one_vs_one.pack, len(labels), training.problems, n_classes=max(n_classes, 2))
        table, summaries = pack([fit.coef for fit in fits]), Summary.of_fits(fits)
        support = np.flatnonzero(table.any(axis=0))
        support = support[np.argsort(labels[support], kind="stable")]

        self.support_, self.dual_coef_ = support.astype(np.int32), table[:, support]
        self.n_support_ = np.bincount(labels[support], minlength=n_classes).astype(np.int32)
        self.intercept_ = np.array([fit.intercept for fit in fits])
        looked_up = is_precomputed(self.kernel) or is_callable(self.kernel)
        self.support_vectors_ = np.empty((0, 0)) if looked_up else training.data[support]
        if is_callable(self.kernel):
            self.X_fit_ = training.data
        if scipy.sparse.issparse(self.support_vectors_):
            self.dual_coef_ = type(self.support_vectors_)(self.dual_coef_)

        self.slacks_ = pack([each.slacks for each in summaries])[:, support]
        self.at_bound_ = pack([each.bound for each in summaries])[:, support] > 0
        totals = np.transpose([(each.norm, each.penalty, each.gap) for each in summaries]).copy()
        self.squared_norm_, self.penalty_, self.gap_ = totals
        self.violation_ = np.array([fit.violation for fit in fits])
        self.n_rows_ = np.array([len(problem.rows) for problem in training.problems])
        self.n_iter_ = fits[0].rounds


def _print_progress(rounds: int, violation: float) -> None:
    print(f"round {rounds}: violation {violation:.3g}", flush=True)
