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

# The most rows and problems of a fit that is polished, and the rounds that this may take.
_SMALL, _FEW, _POLISH_ROUNDS = 128, 10, 16


class SupportVectorMachine(MachineEstimator):
    """An estimator on the dual solver."""

    tol: Any
    max_iter: Any
    verbose: Any
    shrinking: Any
    cache_size: Any
    solver: Any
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


def solve(machine: Machine, training: Training, options: Options) -> list[Fit]:
    """The fit of each problem. A few small ones are solved again, far beyond `tol`.

    That costs milliseconds, and gives an example that is checked by hand the textbook's digits.
    It also makes a whole weight equal repeated rows as closely as scikit-learn's checks demand.
    """
    machine.check(training.problems)
    fits = machine.train(training.matrix, training.problems, options)
    sizes = [len(problem.rows) for problem in training.problems]
    if not isinstance(machine, DualMachine) or max(sizes) > _SMALL or len(sizes) > _FEW:
        return fits
    rounds = min(_POLISH_ROUNDS, options.max_rounds - max(fit.rounds for fit in fits))
    finer = dataclasses.replace(options, tol=1e-7 * options.tol, max_rounds=rounds, progress=None)

    def better(fit: Fit, new: Fit) -> Fit:
        if fit.status or new.status >= Status.NOT_FINITE or not new.violation < fit.violation:
            return fit
        return new._replace(status=fit.status, rounds=fit.rounds + new.rounds)

    return list(map(better, fits, machine.train(training.matrix, training.problems, finer, fits)))


def store_solution(estimator: Any, machine: Machine, training: Training, fits: list[Fit]) -> None:
    """Set the attributes that describe the solution, in scikit-learn's layout."""
    if not isinstance(machine, DualMachine):
        store_landmarks(estimator, machine, training, fits)
        return
    labels = training.y if machine.classifies else np.zeros(len(training.y), int)
    n_classes = len(estimator.classes_) if machine.classifies else 1
    pack = partial(one_vs_one.pack, len(labels), training.problems, n_classes=max(n_classes, 2))
    table, summaries = pack([fit.coef for fit in fits]), Summary.of_fits(fits)
    support = np.flatnonzero(table.any(axis=0))
    support = support[np.argsort(labels[support], kind="stable")]

    estimator.support_, estimator.dual_coef_ = support.astype(np.int32), table[:, support]
    estimator.n_support_ = np.bincount(labels[support], minlength=n_classes).astype(np.int32)
    estimator.intercept_ = np.array([fit.intercept for fit in fits])
    looked_up = is_precomputed(estimator.kernel) or is_callable(estimator.kernel)
    estimator.support_vectors_ = np.empty((0, 0)) if looked_up else training.data[support]
    if is_callable(estimator.kernel):
        estimator.X_fit_ = training.data
    if scipy.sparse.issparse(estimator.support_vectors_):
        estimator.dual_coef_ = type(estimator.support_vectors_)(estimator.dual_coef_)

    estimator.slacks_ = pack([each.slacks for each in summaries])[:, support]
    estimator.at_bound_ = pack([each.bound for each in summaries])[:, support] > 0
    totals = np.transpose([(each.norm, each.penalty, each.gap) for each in summaries]).copy()
    estimator.squared_norm_, estimator.penalty_, estimator.gap_ = totals
    estimator.violation_ = np.array([fit.violation for fit in fits])
    estimator.n_rows_ = np.array([len(problem.rows) for problem in training.problems])
    estimator.n_iter_ = fits[0].rounds


def _print_progress(rounds: int, violation: float) -> None:
    print(f"round {rounds}: violation {violation:.3g}", flush=True)
