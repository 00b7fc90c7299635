"""The steps of the automatic estimators: learn a kernel, and fit machines with it.

They work on `Points`, whose targets have a column for each machine: the mean of ±1 for a class
against the rest, or one column of standardised numbers.
"""

import dataclasses
import math
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Float, Int
from sklearn.base import clone
from sklearn.multiclass import OneVsRestClassifier

from jaxkern.auto.kernels import sparse_kernel, starting_kernel
from jaxkern.auto.table import TrainingTable
from jaxkern.estimators.base import LONG_SECONDS, svm_seconds
from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.inputs import on_wide
from jaxkern.estimators.svc import SVC
from jaxkern.estimators.svr import SVR
from jaxkern.kernels.base import Kernel, weigh_terms
from jaxkern.kernels.catalogue.tabular import Tabular
from jaxkern.kernels.domains import Mark
from jaxkern.kernels.parameters import plain
from jaxkern.kernels.sparse_input import initialize_wide, row_numbers
from jaxkern.kernels.sparse_rows import SparseRows
from jaxkern.machines.gaussian_process import Posterior
from jaxkern.machines.logistic import Logistic, against_rest
from jaxkern.machines.problems import Problem
from jaxkern.machines.repeats import Points
from jaxkern.machines.ridge import Ridge
from jaxkern.machines.targets import subsample
from jaxkern.operators.tiled import Tiled
from jaxkern.search.gradient_search import GradientSearchCV
from jaxkern.tables.names import count
from jaxkern.tuning.evidence import Evidence, MixedModel
from jaxkern.tuning.folds import Fold
from jaxkern.tuning.held_out import HeldOut
from jaxkern.tuning.objective import Evaluation, Objective, TuningFailed, history_entry
from jaxkern.tuning.optimizers import LBFGS
from jaxkern.tuning.space import Setting, Space
from jaxkern.tuning.stages import run_stages, untied_stages
from jaxkern.tuning.start import natural_start

# The kernel is learned on half of the points, within these bounds. Many classes lower them.
_SAMPLE = 2048, 5120
# The bytes of the matrices that the Gaussian process may hold.
_MEMORY = 2**31
# If it needs more, it is the mean of its fits to at most this many disjoint samples.
_PARTS = 4
# With fewer points than this, folds cannot judge an SVM.
_FEWEST = 30
# With fewer points than this, in all or for each column, lengths that were tuned on them make their
# held-out values optimistic.
_FEW_ROWS, _ROWS_PER_COLUMN = 300, 20
_LANDMARKS = 128, 2048
# For `max_time`, on two cores: the rows on which tuning an SVM takes a second, and the
# multiplications per second of a factorisation. A fit on landmarks takes some Newton steps.
_ROWS_IN_A_SECOND, _FLOPS, _NEWTON_STEPS = 1500, 3e10, 20
# The most evaluations of the evidence and its tolerance, and the evaluations for the SVM.
_EVALUATIONS, _TOLERANCE, _SVM_EVALUATIONS = 60, 1e-4, 4
# The share of the time that is left which a search may take.
_TIME_SHARE = 0.6
# If discounting copies moves more than this share of the weight, a second kernel is learned.
_MOVED_WEIGHT = 0.1
# Ridge's `alpha` is raised by this factor at a time, until the loss is that much above its least.
_ALPHA_STEP, _PAST_THE_LEAST = 8, 1.05
# A correction's `alpha`. Residuals are mostly noise, however unequal its size.
_BRIEF_ALPHA = 4.0
_LEAST_ALPHA = 1e-9
_LOSS = operator.attrgetter("loss")


@dataclasses.dataclass
class Budget:
    """What one call of `fit` may spend. Stopping a search moves the `deadline` into the past."""

    deadline: float
    max_samples: int | None
    n_jobs: int | None

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.perf_counter()


class Member(NamedTuple):
    """A fitted machine for each column of the targets.

    Attributes:
        coef: With a row for every point.
        held_out: The values of the stored points under fits that did not see them, or NaN.
    """

    name: str
    coef: Float[np.ndarray, "m k"]
    intercept: Float[np.ndarray, " k"]
    held_out: Float[np.ndarray, "s k"]


class _Fit(NamedTuple):
    """A Gaussian process without its random effects, as a new row has it."""

    coef: Float[np.ndarray, "m k"]
    intercept: Float[np.ndarray, " k"]
    left_out: Float[np.ndarray, "m k"]


class _Candidate(NamedTuple):
    """A model and a weighting of all points, with the `fit` to the stored ones and its loss."""

    model: MixedModel
    points: Points
    gram: Float[np.ndarray, "s s"]
    fit: _Fit
    loss: float


class Recipe:
    """A kernel and its machines for one table.

    Args:
        table: Its targets are class numbers, or standardised.
        n_classes: Zero for numbers.
        brief: Whether to spend little, as on a correction to another model: a smaller sample,
            one term, a fixed `alpha`, a shorter search and no SVM.

    Attributes:
        places: The point of each of the table's entries.
        strata: What samples and folds of the points spread evenly: the mean, or the rarest class.
        model: The learned kernel with the Gaussian process's other parameters.
        stored: The points whose kernel matrix is stored, to tune and validate the machines on.
        left_out: Their values under the Gaussian process's fit to all the others, without effects.
        notes: Sentences on what was done.
        history: That of the search for the kernel.
    """

    model: MixedModel
    stored: Int[np.ndarray, " s"]
    left_out: Float[np.ndarray, "s k"]

    def __init__(
        self, table: TrainingTable, n_classes: int, budget: Budget, brief: bool = False
    ) -> None:
        self.table, self.n_classes, self.budget, self.brief = table, n_classes, budget, brief
        targets = against_rest(table.y, n_classes) if n_classes else table.y[:, None]
        self.points, self.places = table.points(targets)
        self.strata = self.points.means[:, 0]
        if n_classes:
            order = np.argsort(np.bincount(table.y)[table.y], kind="stable")
            self.strata = table.y[order][np.unique(self.places[order], return_index=True)[1]]
        # Each class costs a factorisation. Shrink the sample so that the cost is that of five.
        share = min(1, 5 / targets.shape[1]) ** (1 / 3)
        size = int(share * np.clip(len(self.points) // 2, *_SAMPLE))
        self.sample_size = budget.max_samples or max(size, 2 * n_classes)
        self._most_stored = max(self.sample_size, int(share * _SAMPLE[1]))
        if brief:
            self.sample_size = min(self.sample_size, _SAMPLE[0])
        self.notes: list[str] = []
        self.history: list[dict[str, Any]] = []
        self.stop_reason = "converged"

    @jax.enable_x64(True)
    def run(self, callback: Callable[[dict[str, Any]], Any] | None = None) -> list[Member]:
        """Learn the kernel, and fit the machines with it on all points."""
        began, everything = time.perf_counter(), np.arange(len(self.points))
        start = self._starting_kernel()
        self._learned_on = self.points
        self.model, self.stop_reason = self._learn(
            start, self.points, everything, self.history, callback
        )
        learning, left = time.perf_counter() - began, max(self.budget.seconds_left, 1)
        size = min(self._most_stored, _ROWS_IN_A_SECOND * math.sqrt(left))
        self.stored = self._sample(everything, int(size))
        chosen = self._candidate(self.model, self.points)
        if np.ptp(np.log(self.points.weights / self._information(self.points))) > 1e-9:
            chosen = self._best_weights(chosen, start, learning, callback)
        self._note_search()
        chosen = chosen if self.n_classes else self._best_alpha(chosen)
        self.model, points, gram = chosen.model, chosen.points, chosen.gram
        self._weighted = points
        self.left_out, splits = chosen.fit.left_out, self._folds(self.stored)

        rows, columns = points.means.shape
        # Ridge regression holds a factor beside its matrix.
        fits = 8 * rows**2 * (1 if self.n_classes else 2) <= _MEMORY
        exact = rows == len(gram) or (fits and columns * rows**3 / 3 / _FLOPS < max(left, 3))
        members = [self._gaussian_process(chosen, splits, exact)]
        seconds = (len(gram) / _ROWS_IN_A_SECOND) ** 2 + exact * self._exact_seconds()
        try:
            useful = not self.brief and rows >= _FEWEST and splits and self.strata.std()
            if useful and seconds < self.budget.seconds_left:
                members += self._svm(points, gram, splits)
            if not (exact or self.n_classes) and len(members) > 1:
                members = [self._with_residuals(members[1], points)]
            if self._overfits() and 5 * learning < self.budget.seconds_left:
                optimism = self._optimism(start, points, members[0].held_out)
                members = [each._replace(held_out=each.held_out - optimism) for each in members]
        except KeyboardInterrupt:
            self._stop("interrupted")
        return members

    def blended(self, members: list[Member], factors: np.ndarray, offsets: np.ndarray) -> Expansion:
        """A weighted sum of the members, as one function."""
        coef = np.tensordot(factors, [member.coef for member in members], 1)
        intercept = factors @ [member.intercept for member in members] + offsets
        used = coef.any(axis=1) | (np.arange(len(coef)) == 0)
        centres = self.table.features[self.points.rows[used]]
        return Expansion(self.model.kernel, centres, coef[used], intercept)

    def values(self, fitted: Expansion) -> Float[np.ndarray, "m k"]:
        """Those of a function on the points."""
        return fitted(self.table.features[self.points.rows], self.budget.n_jobs)

    def evidential_weights(self, chosen: np.ndarray) -> np.ndarray:
        """The weights of some points, divided by Kish's design effect of the repeats."""
        weights = self.points.weights[chosen]
        shared = self.model.correlation("repeats") if "repeats" in self.model.variances else 1
        return weights / (1 + shared * (weights @ weights / (weights.sum() or 1) - 1))

    def class_shares(self) -> Float[np.ndarray, "m c"]:
        shares = (1 + self.points.means) / 2
        return np.hstack([1 - shares, shares]) if self.n_classes == 2 else shares

    def refitted(self, y: Float[np.ndarray, " n"]) -> Member:
        """The Gaussian process on other targets of the table's entries, without held-out values."""
        means = np.bincount(self.places, self.table.weights * y) / self.points.weights
        points = dataclasses.replace(self._weighted, means=means[:, None])
        with jax.enable_x64(True):
            coef, intercept = self._mean_fit(points, list(self._parts()))
        return Member("KernelRidge", coef, intercept, np.full(self.left_out.shape, np.nan))

    def _starting_kernel(self) -> Kernel:
        X, labels = self.table.features[self.points.rows], self.strata if self.n_classes else None
        if scipy.sparse.issparse(X):
            return initialize_wide(sparse_kernel(), X, np.ones(X.shape[0]))
        return starting_kernel(X, labels, self.table.categorical, self.points.counts, self.brief)

    def _learn(
        self,
        kernel: Kernel,
        points: Points,
        chosen: np.ndarray,
        history: list[dict[str, Any]],
        callback: Callable[[dict[str, Any]], Any] | None = None,
    ) -> tuple[MixedModel, str]:
        """The model with the most evidence on a sample of some points, and why the search ended."""
        began, seconds = time.perf_counter(), _TIME_SHARE * self.budget.seconds_left
        sample = self._sample(chosen, self.sample_size)
        matrix, points = self._matrix(kernel, sample), _renumbered(points.take(sample))
        # A prior on log odds is as wide for many rows as for few, unlike one in units of the noise.
        weights = np.ones(len(points)) if self.n_classes else points.counts
        machine = Logistic(1.0) if self.n_classes else Ridge(_BRIEF_ALPHA)
        marks = {"alpha": Mark(fixed=True)} if self.brief else {}
        data = Problem(points.rows, points.means[:, 0], weights).data(matrix.X)
        given = Setting(weigh_terms(matrix.kernel), machine, marks)
        centre = natural_start(given, data, keep_lengths=isinstance(matrix.kernel, SparseRows))
        centre = MixedModel.starting(centre, points)

        def observe(objective: Objective, found: Evaluation) -> str | None:
            values = found.setting.values()
            params = {name: plain(values[name]) for name in objective.space.axes}
            history.append(history_entry(objective, found, params, time.perf_counter() - began))
            if callback and callback(history[-1]) in (True,):
                return "callback"
            if len(history) >= _EVALUATIONS:
                return "max_iter"
            return "max_time" if history[-1]["seconds"] > seconds else None

        def smaller(size: int) -> np.ndarray:
            return subsample(self.strata[sample], size, bool(self.n_classes))

        objective, space = Objective(centre, observe), Space(centre.parameters())
        criteria = Evidence.growing(matrix.X, points, smaller, self.budget.n_jobs)
        stages = untied_stages(criteria, [space.centre], space.mask(space.axes))
        try:
            run_stages(stages, objective, LBFGS(_TOLERANCE * (10 if self.brief else 1)))
            reason = objective.stop_reason or "converged"
        except KeyboardInterrupt:
            if not history:
                raise
            reason = "interrupted"
        if objective.best.failed:
            raise TuningFailed("The evidence is not finite. Correct the table's extreme values.")
        if reason in ("interrupted", "callback"):
            self._stop(reason)
        best = cast(MixedModel, objective.best.setting)
        if isinstance(best.kernel, SparseRows):
            best = dataclasses.replace(best, kernel=best.kernel.kernel)
        return best, reason

    def _stop(self, reason: str) -> None:
        self.stop_reason, self.budget.deadline = reason, -math.inf

    def _note_search(self) -> None:
        size, used = len(self.points), self.history[-1]["rows"]
        rows = "rows" if size == self.points.weights.sum() else "distinct rows"
        self.notes.append(
            f"Learned the kernel on {'all' if used == size else f'{used:,} of the'} {size:,} "
            f"{rows} in {count(len(self.history), 'evaluation')}, by the evidence."
        )
        if self.stop_reason in ("interrupted", "callback", "max_time"):
            self.notes.append(f"That search was cut short ({self.stop_reason}).")

    def _candidate(self, model: MixedModel, points: Points, gram: Any = None) -> _Candidate:
        gram = self._gram(model.kernel, self.stored) if gram is None else gram
        fit = self._fit(some := points.take(self.stored), gram, True, model)
        losses = model.process.losses(some.means, np.nan_to_num(fit.left_out))
        return _Candidate(model, points, gram, fit, float(some.weights @ losses.sum(axis=1)))

    def _best_weights(
        self, discounted: _Candidate, start: Kernel, seconds: float, callback: Any
    ) -> _Candidate:
        """Whichever weights of the points give the least leave-one-out loss on all rows.

        The random effect discounts copies, which is efficient if they arose by chance. But if their
        number depends on the target, only the full weights lead to the mean of all rows.
        """
        points, weights, information = (
            self.points,
            self.points.weights,
            self._information(self.points),
        )
        effects = {name: codes for name, codes in points.effects.items() if name != "repeats"}
        counts = weights / np.exp(np.log(weights / information).mean())
        full = dataclasses.replace(points, counts=counts, effects=effects)
        best = min(discounted, self._candidate(self.model, full, discounted.gram), key=_LOSS)
        moved = np.abs(weights / weights.sum() - information / information.sum()).sum() / 2
        if moved < _MOVED_WEIGHT or self.budget.seconds_left < 3 * seconds:
            return best
        # The counts add up to Kish's effective sample size.
        counts = weights * weights.sum() / (weights @ weights)
        full = dataclasses.replace(full, counts=counts, squares=np.zeros_like(full.squares))
        history: list[dict[str, Any]] = []
        model, reason = self._learn(start, full, np.arange(len(full)), history, callback)
        if (relearned := self._candidate(model, full)).loss >= best.loss:
            return best
        self._learned_on, self.history, self.stop_reason = full, history, reason
        return relearned

    def _best_alpha(self, learned: _Candidate) -> _Candidate:
        """Ridge regression with another `alpha`, if that lowers the leave-one-out loss.

        Where the noise is far from equal, the evidence takes it for signal and interpolates it. So
        larger values are tried, and smaller ones only if `alpha` was not learned.
        """
        best, variance = learned, learned.model.gain * learned.gram.diagonal().mean()
        for step in (_ALPHA_STEP, 1 / _ALPHA_STEP) if self.brief else (_ALPHA_STEP,):
            last, values = learned, learned.model.values()
            while last.loss <= _PAST_THE_LEAST * best.loss and self.budget.seconds_left > 0:
                values["alpha"] = step * values["alpha"]
                if not _LEAST_ALPHA < values["alpha"] / variance < _ALPHA_STEP:
                    break
                last = self._candidate(learned.model.with_values(values), last.points, last.gram)
                best = min(best, last, key=_LOSS)
        return best

    def _information(self, points: Points) -> Float[np.ndarray, " m"]:
        """The counts at which the points would be as noisy without the effect of repeats."""
        if "repeats" not in points.effects:
            return points.counts
        shared = self.model.variances["repeats"] / self.model.process.noise
        return points.counts / (1 + shared * points.counts)

    def _fit(
        self, points: Points, gram: Any, left_out: bool = False, model: MixedModel | None = None
    ) -> _Fit:
        """Without `left_out`, those values are NaN and the matrix `gram` is overwritten."""
        model = model or self.model
        amplitude = model.gain * float(model.process.amplitude)
        A = np.multiply(gram, amplitude, out=None if left_out else gram)
        points.add_effects(A, {name: model.variances[name] for name in points.effects})
        coef, intercept = np.zeros(points.means.shape), np.zeros(points.means.shape[1])
        values = np.full(coef.shape, np.nan)
        for k, problem in enumerate(points.problems()):
            if self.n_classes and (np.abs(problem.y.mean()) == 1):
                # A fold may lack a class. Laplace's rule of succession gives its odds.
                intercept[k] = problem.y[0] * np.log(points.counts.sum() + 1)
                continue
            found = model.process.posterior(A, problem)
            coef[:, k], intercept[k] = amplitude * found.coef, found.intercept
            if left_out and len(points) > 1:
                values[:, k] = _left_out(found, points, amplitude, gram)
        return _Fit(coef, intercept, values)

    def _held_out(
        self, points: Points, gram: np.ndarray, splits: list[Fold]
    ) -> Float[np.ndarray, "s k"]:
        """The Gaussian process's values on some folds."""
        values = np.full(points.means.shape, np.nan)
        for train, tested in splits:
            values[tested] = self._fold_values(points, gram, train, self.model)[tested]
        return values

    def _fold_values(
        self, points: Points, gram: np.ndarray, train: np.ndarray, model: MixedModel
    ) -> Float[np.ndarray, "s k"]:
        """Those of the stored points under a fit to some, moved to the level of the fit to all.

        A fold whose test rows have more of a class has less of it to train on. That shift would
        look like a kernel that misleads.
        """
        coef = self._fit(points.take(train), gram[np.ix_(train, train)], model=model).coef
        values = gram[:, train] @ coef
        return values - values.mean(axis=0) + np.nan_to_num(self.left_out).mean(axis=0)

    def _gaussian_process(self, chosen: _Candidate, splits: list[Fold], exact: bool) -> Member:
        """It is validated on the stored points, and fitted on all if it can be `exact`."""
        points, (coef, intercept, held_out) = chosen.points, chosen.fit
        some, name = points.take(self.stored), "KernelLogistic" if self.n_classes else "KernelRidge"
        if self.table.has_folds:
            held_out = self._held_out(some, chosen.gram, splits)
        if len(some) < len(points):
            parts = [np.arange(len(points))] if exact else list(self._parts())
            coef, intercept = self._mean_fit(points, parts)
        where = "all rows" if exact else f"samples of {len(some):,} rows"
        self.notes.append(f"Fitted {name} on {where}.")
        return Member(name, coef, intercept, held_out)

    def _parts(self) -> Iterator[np.ndarray]:
        """Disjoint samples of about as many points as are stored."""
        number = -(-len(self.points) // len(self.stored))
        shuffled = np.random.default_rng(0).permutation(len(self.points))
        order = shuffled[np.argsort(self.strata[shuffled], kind="stable")]
        wanted = _PARTS if self.budget.seconds_left > LONG_SECONDS else 1
        return (order[k::number] for k in range(min(number, wanted)))

    def _mean_fit(self, points: Points, parts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        coef, intercept = np.zeros(points.means.shape), np.zeros(points.means.shape[1])
        for part in parts:
            coef[part], own, _ = self._fit(points.take(part), self._gram(self.model.kernel, part))
            intercept += own
        return coef / len(parts), intercept / len(parts)

    def _with_residuals(self, svm: Member, points: Points) -> Member:
        """The SVM plus ridge regression on its residuals, which moves it from medians to means.

        On all rows it is closer than ridge regression on samples, which a blend that is judged on
        one sample cannot see.
        """
        residuals = points.means - self.values(self.blended([svm], np.ones(1), np.zeros(1)))
        coef = self._mean_fit(dataclasses.replace(points, means=residuals), list(self._parts()))[0]
        self.notes.append("Corrected it by KernelRidge on samples of its residuals.")
        return svm._replace(coef=svm.coef + coef, held_out=self.left_out)

    def _overfits(self) -> bool:
        """Whether the independent points are so few that the lengths may fit their noise."""
        size: float = len(self.points)
        if size > self.sample_size:
            return False
        if "groups" in self.points.effects:
            sizes = np.bincount(self.points.effects["groups"])
            size = np.sum(sizes / (1 + (sizes - 1).clip(0) * self.model.correlation("groups")))
        lengths = 1 if scipy.sparse.issparse(self.table.features) else self.table.features.shape[1]
        return size < max(_FEW_ROWS, _ROWS_PER_COLUMN * lengths)

    def _optimism(self, start: Kernel, points: Points, held_out: np.ndarray) -> np.ndarray:
        """What the Gaussian process's values owe to a kernel that has seen their points' targets.

        It is found by learning the kernel again for each fold.
        """
        honest, everything = held_out.copy(), np.arange(len(points))
        # A class's only point cannot be spared.
        needed = everything[np.bincount(self.strata)[self.strata] == 1] if self.n_classes else []
        if len(points) - len(needed) < 10 or len(self.stored) < len(points):
            return np.zeros_like(held_out)
        for train, tested in self._folds(everything):
            train, tested = np.union1d(train, needed).astype(int), np.setdiff1d(tested, needed)
            if self.n_classes and (np.abs(points.means[train].mean(axis=0)) == 1).any():
                continue
            model, reason = self._learn(start, self._learned_on, train, [])
            if reason == "interrupted":
                raise KeyboardInterrupt
            gram = self._gram(model.kernel, everything)
            honest[tested] = self._fold_values(points, gram, train, model)[tested]
        self.notes.append("Since the rows are few, learned it again on each fold to validate it.")
        return held_out - honest

    def _svm(self, points: Points, gram: np.ndarray, splits: list[Fold]) -> list[Member]:
        """It is tuned and validated on the stored points, and then fitted on all."""
        places, y, weights = self._examples(points)
        kept = np.isin(places, self.stored)
        stored, n_jobs = np.searchsorted(self.stored, places[kept]), self.budget.n_jobs
        X = gram if len(stored) == len(gram) else gram[np.ix_(stored, stored)]
        cv = [tuple(np.flatnonzero(np.isin(stored, side)) for side in fold) for fold in splits]
        svm = (SVC if self.n_classes else SVR)(kernel="precomputed", n_jobs=n_jobs)
        if self.n_classes and not any(np.ptp(y[kept][train]) for train, _ in cv):
            return []
        model, prefix = (
            (OneVsRestClassifier(svm), "estimator__") if self.n_classes > 2 else (svm, "")
        )
        seconds = _TIME_SHARE * max(self.budget.seconds_left, 0)
        search = GradientSearchCV(
            model, cv=cv, max_iter=_SVM_EVALUATIONS, max_time=seconds, refit=False, n_jobs=n_jobs
        )
        objective = search._fit(X, y[kept], {"sample_weight": weights[kept]})
        svm.set_params(**{n.removeprefix(prefix): v for n, v in search.best_params_.items()})
        if search.stop_reason_ == "interrupted":
            self._stop("interrupted")

        held_out = np.full(self.left_out.shape, np.nan)
        tasks = cast(HeldOut, objective.criterion).tasks
        fits, indices = objective.best.fits, np.array([task.index for task in tasks])
        # The folds are moved to one level, as in `_fold_values`.
        levels = np.array(
            [fit.values[: len(task.held_out)].mean() for task, fit in zip(tasks, fits, strict=True)]
        )
        for task, fit, level in zip(tasks, fits, levels, strict=True):
            own, shift = np.flatnonzero(task.held_out), levels[indices == task.index].mean() - level
            held_out[stored[task.problem.rows[own]], task.index] = fit.values[own] + shift
        # A fold that lacks a class has no machine for it, and counts every row among the rest.
        held_out[np.isnan(held_out) & np.isfinite(held_out).any(axis=1, keepdims=True)] = -1

        name, note = type(svm).__name__, "Tuned and fitted {} on all rows."
        if not kept.all():
            X = self.table.features[points.rows[places]]
            svm.set_params(kernel=self.model.kernel, n_landmarks=self._landmarks())
            where = f", with {svm.n_landmarks:,} landmarks" if svm.n_landmarks else ""
            note = f"Tuned {{}} on {len(gram):,} rows, and fitted it on all{where}."
        self.notes.append(note.format(name))
        coef, intercept = np.zeros(points.means.shape), np.zeros(points.means.shape[1])
        for k, column in enumerate(against_rest(y, self.n_classes).T if self.n_classes else [y]):
            fitted = clone(svm).fit(X, column, weights).expansion()
            np.add.at(coef[:, k], places[fitted.positions], fitted.coef[:, 0])
            intercept[k] = fitted.intercept[0]
        return [Member(name, coef, intercept, held_out)]

    def _examples(self, points: Points) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For an SVM, each point with its mean, or with each of its classes, and their weights."""
        weights = self._information(points)
        if not self.n_classes:
            return np.arange(len(points)), points.means[:, 0], weights
        shares = self.class_shares()
        places, labels = np.nonzero(shares > 1e-12)
        return places, labels, weights[places] * shares[places, labels]

    def _sample(self, chosen: np.ndarray, size: int) -> np.ndarray:
        return chosen[subsample(self.strata[chosen], size, bool(self.n_classes))]

    def _folds(self, chosen: np.ndarray) -> list[Fold]:
        return self.table.folds(self.points.take(chosen), self.strata[chosen], bool(self.n_classes))

    def _matrix(self, kernel: Kernel, chosen: np.ndarray) -> Tiled:
        X = self.table.features[self.points.rows[chosen]]
        if scipy.sparse.issparse(X):
            return Tiled(on_wide(kernel, X, store=True), row_numbers(0, len(chosen)))
        return Tiled(kernel, X)

    def _gram(self, kernel: Kernel, chosen: np.ndarray) -> Float[np.ndarray, "s s"]:
        values = np.empty((len(chosen),) * 2)
        return self._matrix(kernel, chosen).block(np.arange(len(chosen)), out=values)

    def _exact_seconds(self) -> float:
        X, terms = self.table.features, self.model.kernel.walk()
        width = sum(term.input_width(X.shape[1]) for term in terms if isinstance(term, Tabular))
        return svm_seconds([len(self.points)] * self.points.means.shape[1], width)

    def _landmarks(self) -> int | None:
        """As many as there is time for, if an exact fit would take too long."""
        seconds = np.clip(self.budget.seconds_left, 3, LONG_SECONDS)
        if self._exact_seconds() < seconds:
            return None
        most = math.sqrt(seconds * _FLOPS / _NEWTON_STEPS / self.points.means.size)
        return int(np.clip(most, *_LANDMARKS))


def _renumbered(points: Points) -> Points:
    return dataclasses.replace(points, rows=np.arange(len(points)))


def _left_out(found: Posterior, points: Points, amplitude: float, gram: np.ndarray) -> np.ndarray:
    """The kernel's part of each point's value, under the fit to the other points."""
    if "groups" not in points.effects:
        # No other point shares an effect with it.
        return found.left_out()
    # Leaving a point out subtracts a multiple of its column of the inverse from the coefficients.
    inverse = found.factor.inverse
    products = inverse * gram
    own = products.sum(axis=0) + products.sum(axis=1) - products.diagonal()
    change = own * found.coef / inverse.diagonal()
    return amplitude * (gram @ found.coef - change) + found.intercept
