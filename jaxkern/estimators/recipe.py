"""The steps of the automatic estimators: learn a kernel, and fit machines with it.

Targets are a matrix with a column for each machine: ±1 for a class against the rest, or one
column of standardised numbers.
"""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Float
from sklearn.base import clone
from sklearn.multiclass import OneVsRestClassifier

from jaxkern.estimators.base import LONG_SECONDS, svm_seconds
from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.logistic import KernelLogistic
from jaxkern.estimators.ridge import KernelRidge
from jaxkern.estimators.search import GradientSearchCV
from jaxkern.estimators.svc import SVC
from jaxkern.estimators.svr import SVR
from jaxkern.io.names import count
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.catalogue.tabular import Tabular
from jaxkern.kernels.initialize import complete
from jaxkern.machines.gaussian_process import Posterior
from jaxkern.machines.logistic import against_rest
from jaxkern.machines.problems import Problem
from jaxkern.machines.targets import subsample
from jaxkern.solver.tiled import Tiled
from jaxkern.tuning.folds import Fold, folds, folds_among
from jaxkern.tuning.held_out import HeldOut

# The kernel is learned on half of the rows, within these bounds. Many classes lower them.
_SAMPLE = 2048, 5120
# The bytes of the matrices that the Gaussian process may hold. It is left out if it needs more.
_MEMORY = 2**31
# With fewer rows than this, folds cannot judge an SVM.
_FEWEST = 30
# With fewer rows than this, in all or for each column, learned lengths flatter held-out values.
_FEW_ROWS, _ROWS_PER_COLUMN = 300, 20
_LANDMARKS = 128, 2048
# For `max_time`, on two cores: the rows on which tuning an SVM takes a second, and the
# multiplications per second of a factorisation. A fit on landmarks takes some Newton steps.
_ROWS_IN_A_SECOND, _FLOPS, _NEWTON_STEPS = 1500, 3e10, 20
# The searches: for the kernel by the evidence, for the kernel on folds, and for the SVM alone.
_BY_EVIDENCE: dict[str, Any] = {"loss": "evidence", "max_iter": 60, "tol": 1e-4}
_ON_FOLDS: dict[str, Any] = {"max_iter": 40}
_SVM_SEARCH = {"max_iter": 4}
# The share of the time that is left which a search may take.
_TIME_SHARE = 0.6


class Member(NamedTuple):
    """A fitted machine for each column of the targets.

    Attributes:
        coef: With a row for every training row.
        held_out: The values of the stored rows under fits that did not see them, or NaN.
    """

    name: str
    coef: Float[np.ndarray, "n k"]
    intercept: Float[np.ndarray, " k"]
    held_out: Float[np.ndarray, "m k"]


@dataclasses.dataclass
class Recipe:
    """One fit of an automatic estimator.

    Attributes:
        y: Class numbers, or standardised targets.
        n_classes: Zero for numbers.
        splits: Folds that the user asked for. The SVM then learns the kernel, on those.
        notes: Sentences on what was done.
        history: That of the search for the kernel.
        stored: The rows whose kernel matrix is stored, to tune and validate the machines on.
    """

    X: Float[np.ndarray, "n d"]
    y: np.ndarray
    n_classes: int
    splits: list[Fold] | None
    deadline: float
    max_samples: int | None
    callback: Callable[[dict[str, Any]], Any] | None
    n_jobs: int | None
    notes: list[str] = dataclasses.field(default_factory=list)
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    stop_reason: str = "converged"

    def __post_init__(self) -> None:
        classifies = bool(self.n_classes)
        self.targets = against_rest(self.y, self.n_classes) if classifies else self.y[:, None]
        # Each class costs a factorisation, so this keeps the time of five.
        share = min(1, 5 / self.targets.shape[1]) ** (1 / 3)
        size = int(share * np.clip(len(self.y) // 2, *_SAMPLE))
        self.sample_size = self.max_samples or max(size, 2 * self.n_classes)
        self._most_stored = max(self.sample_size, int(share * _SAMPLE[1]))

    def run(self, start: Kernel) -> tuple[Kernel, list[Member]]:
        """The learned kernel, and the machines that were fitted with it on all rows."""
        began, machine = time.perf_counter(), self._learn_kernel(start)
        learning, left = time.perf_counter() - began, max(self._seconds_left(), 1)
        size = min(self._most_stored, _ROWS_IN_A_SECOND * math.sqrt(left))
        self.stored = subsample(self.y, int(size), bool(self.n_classes))
        with jax.enable_x64(True):
            kernel = complete(machine.kernel, self.X, None)
            gram = Tiled(kernel, self.X[self.stored]).block(np.arange(len(self.stored)))

        members, (rows, columns) = [], self.targets.shape
        # Ridge regression holds a factor beside its matrix.
        fits = 8 * rows**2 * (1 if self.n_classes else 2) <= _MEMORY
        if self.splits is None and fits and columns * rows**3 / 3 / _FLOPS < max(left, 3):
            members.append(self._gaussian_process(machine, kernel, gram))
        seconds = (len(self.stored) / _ROWS_IN_A_SECOND) ** 2 + self._exact_seconds(kernel)
        try:
            if not members or (rows >= _FEWEST and self.y.std() and seconds < self._seconds_left()):
                members.append(self._svm(kernel, gram))
            enough = max(_FEW_ROWS, _ROWS_PER_COLUMN * self.X.shape[1])
            overfits = rows < enough and rows <= self.sample_size
            if overfits and self.splits is None and 5 * learning < self._seconds_left():
                optimism = self._optimism(start, members[0].held_out)
                members = [each._replace(held_out=each.held_out - optimism) for each in members]
        except KeyboardInterrupt:
            if not members:
                raise
            self.stop_reason = "interrupted"
        return kernel, members

    def _learn_kernel(self, kernel: Kernel) -> Any:
        """A machine with the learned kernel, which is not fitted."""
        sample = subsample(self.y, self.sample_size, bool(self.n_classes))
        if self.splits is None:
            machine = (KernelLogistic if self.n_classes else KernelRidge)(kernel=kernel)
            method, options = "the evidence", _BY_EVIDENCE
        else:
            machine = (SVC if self.n_classes else SVR)(kernel=kernel)
            method, options = "cross-validation", {"cv": self._folds_of(sample), **_ON_FOLDS}
        search = self._search(machine, callback=self.callback, **options)
        search._fit(self.X[sample], self.y[sample], {})
        self.history, self.stop_reason = search.history_, search.stop_reason_
        rows = self.history[-1]["rows"]
        self.notes.append(
            f"Learned the kernel on {'all' if rows == len(self.y) else f'{rows:,} of the'} "
            f"{len(self.y):,} rows in {count(search.n_iter_, 'evaluation')}, by {method}."
        )
        if self.stop_reason in ("interrupted", "callback", "max_time"):
            self.notes.append(f"That search was cut short ({self.stop_reason}).")
        if self.stop_reason in ("interrupted", "callback"):
            self.deadline = -math.inf
        return machine.set_params(**search.best_params_)

    def _optimism(self, start: Kernel, left_out: np.ndarray) -> Float[np.ndarray, "n k"]:
        """What the Gaussian process's values owe to a kernel that has seen their rows' targets.

        It is found by learning the kernel again without each fifth of the rows.
        """
        rows, honest = np.arange(len(self.y)), left_out.copy()
        # A class's only row cannot be spared.
        spare = rows[np.bincount(self.y)[self.y] > 1] if self.n_classes else rows
        for _, chosen in folds(self.y[spare], 5) if len(spare) >= 10 else []:
            tested, train = spare[chosen], np.setdiff1d(rows, spare[chosen])
            changes: dict[str, Any] = {"X": self.X[train], "y": self.y[train], "callback": None}
            part = dataclasses.replace(self, **changes, notes=[])
            machine = part._learn_kernel(start)
            if part.stop_reason == "interrupted":
                raise KeyboardInterrupt
            values = getattr(machine.fit(part.X, part.y), "decision_function", machine.predict)
            honest[tested] = values(self.X[tested]).reshape(len(tested), -1)
        self.notes.append("Since the rows are few, learned it again on five folds to validate it.")
        return left_out - honest

    def _gaussian_process(self, estimator: Any, kernel: Kernel, gram: np.ndarray) -> Member:
        """It is validated on the stored rows, and fitted on all."""
        machine, rows = estimator._machine(), np.arange(len(self.y))

        def fits(A: np.ndarray, rows: np.ndarray, *wanted: Callable[[Posterior], Any]) -> Any:
            problems = (Problem(rows, y, np.ones(len(y))) for y in self.targets[rows].T)
            found = (machine.posterior(A, problem) for problem in problems)
            parts = [(f.coef, f.intercept, *(get(f) for get in wanted)) for f in found]
            return map(np.array, zip(*parts, strict=True))

        amplitude = float(machine.amplitude)
        coef, intercept, left_out = fits(gram * amplitude, self.stored, Posterior.left_out)
        if len(self.stored) < len(rows):
            with jax.enable_x64(True):
                coef, intercept = fits(machine.covariance(Tiled(kernel, self.X), rows), rows)
        name = type(estimator).__name__
        self.notes.append(f"Fitted {name} on all rows.")
        return Member(name, amplitude * coef.T, intercept, left_out.T)

    def _svm(self, kernel: Kernel, gram: np.ndarray) -> Member:
        """It is tuned and validated on the stored rows, and then fitted on all."""
        y, targets, splits = (
            self.y[self.stored],
            self.targets[self.stored],
            self._folds_of(self.stored),
        )
        svm = (SVC if self.n_classes else SVR)(kernel="precomputed", n_jobs=self.n_jobs)
        model, prefix = (
            (OneVsRestClassifier(svm), "estimator__") if self.n_classes > 2 else (svm, "")
        )
        search = self._search(model, cv=splits, **_SVM_SEARCH)
        objective = search._fit(gram, y, {})
        svm.set_params(**{n.removeprefix(prefix): v for n, v in search.best_params_.items()})

        if search.stop_reason_ == "interrupted":
            self.stop_reason = "interrupted"

        held_out = np.full(targets.shape, np.nan)
        tasks = cast(HeldOut, objective.criterion).tasks
        for task, fit in zip(tasks, objective.best.fits, strict=True):
            own = np.flatnonzero(task.held_out)
            held_out[task.problem.rows[own], task.index] = fit.values[own]
        # A fold that lacks a class has no machine for it, and counts every row among the rest.
        held_out[np.isnan(held_out) & np.isfinite(held_out).any(axis=1, keepdims=True)] = -1

        X, name = gram, type(svm).__name__
        if len(self.stored) < len(self.y):
            X, svm = self.X, svm.set_params(kernel=kernel, n_landmarks=self._landmarks(kernel))
        where = f", with {svm.n_landmarks:,} landmarks" if svm.n_landmarks else ""
        tuned = f"Tuned {name} on {len(y):,} rows, and fitted it on all{where}."
        self.notes.append(
            tuned if len(y) < len(self.y) else f"Tuned and fitted {name} on all rows."
        )
        coef, intercept = np.zeros(self.targets.shape), np.zeros(self.targets.shape[1])
        for k, column in enumerate(self.targets.T):
            fitted = Expansion.of(clone(svm).fit(X, column))
            coef[fitted.positions, k], intercept[k] = fitted.coef[:, 0], fitted.intercept[0]
        return Member(name, coef, intercept, held_out)

    def _folds_of(self, rows: np.ndarray) -> list[Fold]:
        if self.splits is None:
            return folds(self.y[rows], X=self.X[rows])
        return folds_among(self.splits, rows)

    def _exact_seconds(self, kernel: Kernel) -> float:
        width = sum(n.input_width(self.X.shape[1]) for n in kernel.walk() if isinstance(n, Tabular))
        return svm_seconds([len(self.y)] * self.targets.shape[1], width)

    def _landmarks(self, kernel: Kernel) -> int | None:
        """As many as there is time for, if an exact fit would take too long."""
        seconds = np.clip(self._seconds_left(), 3, LONG_SECONDS)
        if self._exact_seconds(kernel) < seconds:
            return None
        return int(
            np.clip(math.sqrt(seconds * _FLOPS / _NEWTON_STEPS / self.targets.size), *_LANDMARKS)
        )

    def _search(self, model: Any, **options: Any) -> GradientSearchCV:
        seconds = _TIME_SHARE * max(self._seconds_left(), 0)
        return GradientSearchCV(model, max_time=seconds, refit=False, n_jobs=self.n_jobs, **options)

    def _seconds_left(self) -> float:
        return self.deadline - time.perf_counter()
