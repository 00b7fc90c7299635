"""The steps of the automatic estimators: learn a kernel, and fit machines with it.

Targets are a matrix with a column for each machine: ±1 for a class against the rest, or one
column of standardised numbers. docs/auto.md has the ablation behind each step.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Float
from scipy.stats import rankdata
from sklearn.base import clone
from sklearn.multiclass import OneVsRestClassifier
from sklearn.tree import DecisionTreeClassifier

from jaxkern.estimators.base import LONG_SECONDS, svm_seconds
from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.logistic import KernelLogistic
from jaxkern.estimators.ridge import KernelRidge
from jaxkern.estimators.search import GradientSearchCV
from jaxkern.estimators.svc import SVC
from jaxkern.estimators.svr import SVR
from jaxkern.io.names import count
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.catalogue.radial import PoweredExponential
from jaxkern.kernels.catalogue.tabular import BINS, Tabular, quantile_knots
from jaxkern.kernels.domains import Fixed
from jaxkern.kernels.initialize import complete
from jaxkern.machines.gaussian_process import Posterior
from jaxkern.machines.logistic import against_rest
from jaxkern.machines.problems import Problem
from jaxkern.machines.targets import subsample
from jaxkern.solver.tiled import Tiled
from jaxkern.tuning.folds import Fold, folds
from jaxkern.tuning.held_out import HeldOut

# The kernel is learned on half of the rows, within these bounds. Many classes lower them.
_SAMPLE = 2048, 5120
# The bytes of the matrices that the Gaussian process may hold. It is left out if it needs more.
_MEMORY = 2**31
# With fewer rows than this, folds cannot judge an SVM.
_FEWEST = 30
# Wide tables get fewer ramps for each column, so that they have about this many in all.
_MOST_RAMPS = 512
_LANDMARKS = 2048
# The leaves of the tree that finds thresholds, and the most entropy that a sharp split leaves.
_LEAVES, _SHARP = 32, 0.5
# The searches: for the kernel by the evidence, for the kernel on folds, and for the SVM alone.
_KERNEL_SEARCH = {"max_iter": 60, "tol": 1e-4}
_FOLDS_SEARCH = {"max_iter": 40}
_SVM_SEARCH = {"max_iter": 4}
# The share of the time that is left which a search may take.
_TIME_SHARE = 0.6


def starting_kernel(
    X: Float[np.ndarray, "n d"], labels: np.ndarray | None, categorical: tuple[int, ...]
) -> Kernel:
    """The kernel that the recipe tunes, with its knots from these rows.

    Each class has an equal say in the knots, so a rare one gets ramps where its rows lie. A second
    term has lengths of its own, for what varies over short distances. Classes say less than numbers
    do, and gain from it only if the rows are many.
    """
    bins = int(np.clip(_MOST_RAMPS // max(X.shape[1] - len(categorical), 1), 1, BINS))
    knots = quantile_knots(X, bins, categorical, None if labels is None else _balanced(labels))
    if labels is not None:
        for j, pair in thresholds(X, labels, categorical):
            knots[j] = np.union1d(knots[j], pair)

    def term(exponent: Any, knots: list[np.ndarray], height: float | None = None) -> Kernel:
        profile = PoweredExponential(Fixed(1.0), exponent, rounding=0.01)
        return Tabular(profile, height=height, knots=knots, categorical=categorical)

    if labels is not None and len(X) <= _SAMPLE[0]:
        return term(1.5, knots)
    ends = [own if j in categorical else own[[0, -1]] for j, own in enumerate(knots)]
    return Fixed(1.0) * term(1.5, knots) + term(Fixed(1.0), ends, height=0.0)


def _balanced(labels: np.ndarray) -> Float[np.ndarray, " n"]:
    return 1 / np.bincount(labels)[labels]


def thresholds(
    X: Float[np.ndarray, "n d"], labels: np.ndarray, categorical: tuple[int, ...]
) -> Iterator[tuple[int, np.ndarray]]:
    """Where the class changes sharply: a column, and its two values on either side of the change.

    They are the splits of a small tree that remove most of their node's entropy, and more bits than
    it takes to name a split. Weaker ones would fit noise that the evidence then takes for signal.
    """
    if not (numeric := [j for j in range(X.shape[1]) if j not in categorical]):
        return
    rows = subsample(labels, _SAMPLE[1], classifies=True)
    # The tree works in float32, in which ranks stay apart.
    ranks = rankdata(X[np.ix_(rows, numeric)], "dense", axis=0)
    price = math.log2(ranks.size) / len(rows)
    grower = DecisionTreeClassifier(
        criterion="entropy", max_leaf_nodes=_LEAVES, min_impurity_decrease=price, random_state=0
    )
    tree = grower.fit(ranks, labels[rows]).tree_
    bits = tree.impurity * tree.n_node_samples
    left = bits[tree.children_left] + bits[tree.children_right]
    for node in np.flatnonzero((tree.feature >= 0) & (left < _SHARP * bits)):
        j, below = numeric[tree.feature[node]], int(tree.threshold[node])
        yield j, np.unique(X[rows, j])[below - 1 : below + 1]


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
        self.stored = subsample(self.y, max(self.sample_size, int(share * _SAMPLE[1])), classifies)

    def run(self, kernel: Kernel) -> tuple[Kernel, list[Member]]:
        """The learned kernel, and the machines that were fitted with it on all rows."""
        machine = self._learn_kernel(kernel)
        with jax.enable_x64(True):
            kernel = complete(machine.kernel, self.X, None)
            gram = Tiled(kernel, self.X[self.stored]).block(np.arange(len(self.stored)))
        members = []
        # Ridge regression holds a factor beside its matrix.
        fits = 8 * len(self.y) ** 2 * (1 if self.n_classes else 2) <= _MEMORY
        in_time = len(self.stored) == len(self.y) or self._landmarks(kernel) is None
        if self.splits is None and fits and in_time:
            members.append(self._gaussian_process(machine, kernel, gram))
        worthwhile = len(self.y) >= _FEWEST and np.ptp(self.y) > 0 and self._seconds_left() > 0
        try:
            if worthwhile or not members:
                members.append(self._svm(kernel, gram))
        except KeyboardInterrupt:
            if not members:
                raise
            self.stop_reason = "interrupted"
        return kernel, members

    def _learn_kernel(self, kernel: Kernel) -> Any:
        """A machine with the learned kernel, which is not fitted."""
        if self.splits is None:
            machine = (KernelLogistic if self.n_classes else KernelRidge)(kernel=kernel)
            options: dict[str, Any] = {"loss": "evidence", **_KERNEL_SEARCH}
        else:
            machine, options = (
                (SVC if self.n_classes else SVR)(kernel=kernel),
                {"cv": self.splits, **_FOLDS_SEARCH},
            )
        search = self._search(
            machine, max_samples=self.sample_size, callback=self.callback, **options
        )
        search._fit(self.X, self.y, {})
        self.history, self.stop_reason = search.history_, search.stop_reason_
        if self.stop_reason in ("interrupted", "callback"):
            self.deadline = -math.inf
        whole = self.sample_size >= len(self.y) and search.history_[-1]["rows"] > len(self.y) / 2
        rows = "all" if whole else f"{search.history_[-1]['rows']:,} of the"
        self.notes.append(
            f"Learned the kernel on {rows} {len(self.y):,} rows in "
            f"{count(search.n_iter_, 'evaluation')}, "
            f"by {'the evidence' if self.splits is None else 'cross-validation'}."
        )
        if self.stop_reason in ("interrupted", "callback", "max_time"):
            self.notes.append(f"That search was cut short ({self.stop_reason}).")
        return machine.set_params(**search.best_params_)

    def _gaussian_process(self, estimator: Any, kernel: Kernel, gram: np.ndarray) -> Member:
        """It is validated on the stored rows, and fitted on all."""
        machine, rows = estimator._machine(), np.arange(len(self.y))

        def fits(A: np.ndarray, rows: np.ndarray) -> Iterator[Posterior]:
            for y in self.targets[rows].T:
                yield machine.posterior(A, Problem(rows, y, np.ones(len(y))))

        A = gram * float(machine.amplitude)
        found = [(each.coef, each.intercept, each.left_out()) for each in fits(A, self.stored)]
        coef, intercept, left_out = map(np.array, zip(*found, strict=True))
        if len(self.stored) < len(rows):
            del A
            with jax.enable_x64(True):
                whole = fits(machine.covariance(Tiled(kernel, self.X), rows), rows)
            coef, intercept = map(
                np.array, zip(*((f.coef, f.intercept) for f in whole), strict=True)
            )
        name = type(estimator).__name__
        self.notes.append(f"Fitted {name} on all rows.")
        return Member(name, float(machine.amplitude) * coef.T, intercept, left_out.T)

    def _svm(self, kernel: Kernel, gram: np.ndarray) -> Member:
        """It is tuned and validated on the stored rows, and then fitted on all."""
        y, targets, splits = self.y[self.stored], self.targets[self.stored], self._stored_folds()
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

    def _stored_folds(self) -> list[Fold]:
        if self.splits is None:
            return folds(self.y[self.stored], X=self.X[self.stored])
        moved = [[np.flatnonzero(np.isin(self.stored, side)) for side in s] for s in self.splits]
        return [(train, tested) for train, tested in moved if len(train) and len(tested)]

    def _landmarks(self, kernel: Kernel) -> int | None:
        """Their number, if an exact fit would take too long."""
        width = sum(n.input_width(self.X.shape[1]) for n in kernel.walk() if isinstance(n, Tabular))
        seconds = svm_seconds([len(self.y)] * self.targets.shape[1], width)
        return _LANDMARKS if seconds > min(LONG_SECONDS, self._seconds_left()) else None

    def _search(self, model: Any, **options: Any) -> GradientSearchCV:
        seconds = _TIME_SHARE * max(self._seconds_left(), 0)
        return GradientSearchCV(model, max_time=seconds, refit=False, n_jobs=self.n_jobs, **options)

    def _seconds_left(self) -> float:
        return self.deadline - time.perf_counter()
