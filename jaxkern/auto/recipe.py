"""The steps of an automatic fit: learn a kernel by the evidence, and fit machines with it.

They work on `Points`, whose targets have a column for each machine: the mean of ±1 for a class
against the rest, or one column of standardised numbers.
"""

import dataclasses
import math
import time
from collections.abc import Callable

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxkern.auto import plan, svm
from jaxkern.auto.ensemble import Member
from jaxkern.auto.kernels import sparse_kernel, starting_kernel
from jaxkern.auto.plan import Limits
from jaxkern.auto.process import (
    Proposal,
    best_of,
    effective_counts,
    fit_process,
    fold_values,
    with_best_alpha,
)
from jaxkern.auto.table import TrainingTable
from jaxkern.estimators.expansion import Expansion
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.catalogue.tabular import Tabular
from jaxkern.kernels.domains import Mark
from jaxkern.kernels.sparse_input import initialize_wide, row_numbers
from jaxkern.kernels.sparse_rows import SparseRows
from jaxkern.machines import cost
from jaxkern.machines.logistic import Logistic, against_rest
from jaxkern.machines.repeats import Points
from jaxkern.machines.ridge import Ridge
from jaxkern.machines.targets import subsample
from jaxkern.operators.tiled import Tiled
from jaxkern.solver.state import counts
from jaxkern.tables.names import count
from jaxkern.tuning.evidence import Evidence
from jaxkern.tuning.folds import Fold, Problems
from jaxkern.tuning.mixed_model import MixedModel
from jaxkern.tuning.objective import TuningFailed
from jaxkern.tuning.tune import Budget, Step, tune

# With fewer points than this, folds cannot judge an SVM.
_FEWEST = 30
# With fewer points than this, in all or for each column, lengths that were tuned on them make their
# held-out values optimistic.
_FEW_ROWS, _ROWS_PER_COLUMN = 300, 20
# The most evaluations of the evidence, and its tolerance.
_EVALUATIONS, _TOLERANCE = 60, 1e-4
# If discounting copies moves more than this share of the weight, a second kernel is learned.
_MOVED_WEIGHT = 0.1
# A correction's `alpha`. Residuals are mostly noise, however unequal its size.
_BRIEF_ALPHA = 4.0


@dataclasses.dataclass(frozen=True)
class _Learned:
    """The model with the most evidence under one weighting of the `points`, and its search."""

    model: MixedModel
    points: Points
    history: list[Step]
    stop_reason: str
    seconds: float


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
        weighted: The points, with the counts under which the machines are fitted.
        stored: The points whose kernel matrix is stored, to tune and validate the machines on.
        left_out: Their values under the Gaussian process's fit to all the others, without effects.
        notes: Sentences on what was done.
        history: That of the search for the kernel.
    """

    model: MixedModel
    weighted: Points
    stored: Int[np.ndarray, " s"]
    left_out: Float[np.ndarray, "s k"]
    history: list[Step]
    stop_reason: str

    def __init__(
        self, table: TrainingTable, n_classes: int, limits: Limits, brief: bool = False
    ) -> None:
        self.table, self.n_classes, self.limits, self.brief = table, n_classes, limits, brief
        targets = against_rest(table.y, n_classes) if n_classes else table.y[:, None]
        self.points, self.places = table.points(targets)
        self.strata = self.points.means[:, 0]
        if n_classes:
            order = np.argsort(np.bincount(table.y)[table.y], kind="stable")
            self.strata = table.y[order][np.unique(self.places[order], return_index=True)[1]]
        sizes = plan.sample_sizes(len(self.points), n_classes, limits.max_samples, brief)
        self.sample_size, self._most_stored = sizes
        self.notes: list[str] = []

    @jax.enable_x64(True)
    def run(self, callback: Callable[[Step], object] | None = None) -> list[Member]:
        """Learn the kernel, and fit the machines with it on all points."""
        start, everything = self._starting_kernel(), np.arange(len(self.points))
        learned = self._learn(start, self.points, everything, callback)
        left = self.limits.seconds_left
        self.stored = self._sample(everything, plan.stored_size(self._most_stored, left))
        learned, chosen = self._choose_weights(learned, start, callback)
        self.history, self.stop_reason = learned.history, learned.stop_reason
        self._note_search()
        if not self.n_classes:
            chosen = with_best_alpha(chosen, self.brief, self.limits)
        self.model, self.weighted, self.left_out = chosen.model, chosen.points, chosen.fit.left_out

        (size, outputs), splits = self.points.means.shape, self._folds(self.stored)
        classifies = bool(self.n_classes)
        exact = size == len(self.stored) or plan.fits_exactly(size, outputs, classifies, left)
        members = [self._gaussian_process(chosen, splits, exact)]
        seconds = cost.tuning_seconds(len(self.stored))
        seconds += cost.svm_seconds([size] * outputs, self._width()) if exact else 0
        try:
            useful = not self.brief and size >= _FEWEST and splits and self.strata.std()
            if useful and seconds < self.limits.seconds_left:
                members += self._svm(chosen.gram, splits)
            if not (exact or classifies) and len(members) > 1:
                members = [self._with_residuals(members[1])]
            if self._overfits() and 5 * learned.seconds < self.limits.seconds_left:
                optimism = self._optimism(start, learned, chosen, members[0].held_out)
                members = [each._replace(held_out=each.held_out - optimism) for each in members]
        except KeyboardInterrupt:
            self._interrupt()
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
        return fitted(self.table.features[self.points.rows], self.limits.n_jobs)

    def evidential_weights(self, chosen: np.ndarray) -> np.ndarray:
        """The weights of some points, divided by Kish's design effect of the repeats."""
        weights = self.points.weights[chosen]
        shared = self.model.correlation("repeats") if "repeats" in self.model.variances else 1
        return weights / (1 + shared * (weights @ weights / (weights.sum() or 1) - 1))

    def class_shares(self) -> Float[np.ndarray, "m c"]:
        """Those of each point's weight."""
        shares = (1 + self.points.means) / 2
        return np.hstack([1 - shares, shares]) if self.n_classes == 2 else shares

    @jax.enable_x64(True)
    def refitted(self, y: Float[np.ndarray, " n"]) -> Member:
        """The Gaussian process on other targets of the table's entries, without held-out values."""
        means = np.bincount(self.places, self.table.weights * y) / self.points.weights
        coef, intercept = self._mean_fit(means[:, None], self._parts())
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
        callback: Callable[[Step], object] | None = None,
    ) -> _Learned:
        """Tune by the evidence of a sample of the `chosen` points."""
        tol = _TOLERANCE * (10 if self.brief else 1)
        budget = Budget(_EVALUATIONS, self.limits.search_seconds, tol, callback)
        sample = self._sample(chosen, self.sample_size)
        matrix = self.table.matrix(kernel, points.rows[sample])
        some = dataclasses.replace(points.take(sample), rows=np.arange(len(sample)))
        # A prior on log odds is as wide for many rows as for few, unlike one in units of the noise.
        weights = np.ones(len(some)) if self.n_classes else some.counts
        tuned = tune(
            matrix.kernel,
            Logistic(1.0) if self.n_classes else Ridge(_BRIEF_ALPHA),
            Problems(matrix.X, self.strata[sample], weights, some.problems()),
            Evidence(matrix.X, some, self.limits.n_jobs),
            budget,
            exact=True,
            marks={"alpha": Mark(fixed=True)} if self.brief else {},
        )
        if tuned.failed:
            raise TuningFailed("The evidence is not finite. Correct the table's extreme values.")
        if tuned.stop_reason in ("interrupted", "callback"):
            self.limits.deadline = -math.inf
        model = tuned.setting
        assert isinstance(model, MixedModel)
        if isinstance(model.kernel, SparseRows):
            model = dataclasses.replace(model, kernel=model.kernel.kernel)
        seconds = time.perf_counter() - budget.began
        return _Learned(model, points, tuned.history, tuned.stop_reason, seconds)

    def _interrupt(self) -> None:
        self.stop_reason, self.limits.deadline = "interrupted", -math.inf

    def _note_search(self) -> None:
        size, used = len(self.points), self.history[-1]["rows"]
        rows = "rows" if size == self.points.weights.sum() else "distinct rows"
        self.notes.append(
            f"Learned the kernel on {'all' if used == size else f'{used:,} of the'} {size:,} "
            f"{rows} in {count(len(self.history), 'evaluation')}, by the evidence."
        )
        if self.stop_reason in ("interrupted", "callback", "max_time"):
            self.notes.append(f"That search was cut short ({self.stop_reason}).")

    def _choose_weights(
        self, learned: _Learned, start: Kernel, callback: Callable[[Step], object] | None
    ) -> tuple[_Learned, Proposal]:
        """Whichever weights of the points give the least leave-one-out loss on all rows.

        The random effect discounts copies, which is efficient if they arose by chance. But if their
        number depends on the target, only the full weights lead to the mean of all rows.
        """
        points, weights, stored = self.points, self.points.weights, self.stored

        def proposed(found: _Learned) -> Proposal:
            gram = self.table.gram(found.model.kernel, points.rows[stored])
            return Proposal.of(found.model, found.points, stored, gram)

        best, effective = proposed(learned), effective_counts(learned.model, points)
        if np.ptp(discounts := np.log(weights / effective)) <= 1e-9:
            return learned, best
        effects = {name: codes for name, codes in points.effects.items() if name != "repeats"}
        full = dataclasses.replace(
            points, counts=weights / np.exp(discounts.mean()), effects=effects
        )
        best = best_of(best, Proposal.of(learned.model, full, stored, best.gram))
        moved = np.abs(weights / weights.sum() - effective / effective.sum()).sum() / 2
        if moved < _MOVED_WEIGHT or self.limits.seconds_left < 3 * learned.seconds:
            return learned, best
        # These counts add up to Kish's effective sample size.
        sizes = weights * weights.sum() / (weights @ weights)
        full = dataclasses.replace(full, counts=sizes, squares=np.zeros_like(full.squares))
        again = self._learn(start, full, np.arange(len(full)), callback)
        if (rival := proposed(again)).loss < best.loss:
            return again, rival
        if again.stop_reason in ("interrupted", "callback"):
            learned = dataclasses.replace(learned, stop_reason=again.stop_reason)
        return learned, best

    def _gaussian_process(self, chosen: Proposal, splits: list[Fold], exact: bool) -> Member:
        """It is validated on the stored points, and fitted on all if it can be `exact`."""
        (coef, intercept, held_out, _), some = chosen.fit, self.weighted.take(self.stored)
        if self.table.has_folds:
            held_out = np.full(held_out.shape, np.nan)
            for train, tested in splits:
                values = fold_values(self.model, some, chosen.gram, train, chosen.mean)
                held_out[tested] = values[tested]
        if len(some) < len(self.points):
            parts = [np.arange(len(self.points))] if exact else self._parts()
            coef, intercept = self._mean_fit(self.points.means, parts)
        name = "KernelLogistic" if self.n_classes else "KernelRidge"
        where = "all rows" if exact else f"samples of {len(some):,} rows"
        self.notes.append(f"Fitted {name} on {where}.")
        return Member(name, coef, intercept, held_out)

    def _parts(self) -> list[np.ndarray]:
        """Disjoint samples of about as many points as are stored."""
        number = math.ceil(len(self.points) / len(self.stored))
        shuffled = np.random.default_rng(0).permutation(len(self.points))
        order = shuffled[np.argsort(self.strata[shuffled], kind="stable")]
        wanted = plan.count_parts(self.limits.seconds_left)
        return [order[k::number] for k in range(min(number, wanted))]

    def _mean_fit(
        self, means: Float[np.ndarray, "m k"], parts: list[np.ndarray]
    ) -> tuple[Float[np.ndarray, "m k"], Float[np.ndarray, " k"]]:
        """The mean of the Gaussian process's fits to these targets on each part of the points."""
        points = dataclasses.replace(self.weighted, means=means)
        coef, intercept = np.zeros(means.shape), np.zeros(means.shape[1])
        for part in parts:
            gram = self.table.gram(self.model.kernel, points.rows[part])
            coef[part], own, *_ = fit_process(self.model, points.take(part), gram)
            intercept += own
            # The next matrix needs its room.
            del gram
        return coef / len(parts), intercept / len(parts)

    def _svm(self, gram: np.ndarray, splits: list[Fold]) -> list[Member]:
        """It is tuned and validated on the stored points, and then fitted on all."""
        means, n_jobs = self.points.means, self.limits.n_jobs
        targets = self.class_shares() if self.n_classes else means
        rows = svm.SvmRows.of(targets, effective_counts(self.model, self.weighted), self.n_classes)
        stored, budget = (
            rows.among(self.stored),
            Budget(svm.EVALUATIONS, self.limits.search_seconds),
        )
        if (tuned := svm.tune_svm(stored, gram, splits, budget, n_jobs)) is None:
            return []
        if tuned.stop_reason == "interrupted":
            self._interrupt()

        (size, outputs), name, landmarks = means.shape, "SVC" if self.n_classes else "SVR", None
        if len(gram) == size:
            matrix = Tiled(tuned.setting.kernel, row_numbers(0, len(rows.y)))
            note = f"Tuned and fitted {name} on all rows."
        else:
            matrix = self.table.matrix(self.model.kernel, self.points.rows[rows.places])
            landmarks = plan.count_landmarks(size, outputs, self._width(), self.limits.seconds_left)
            where = f", with {landmarks:,} landmarks" if landmarks else ""
            note = f"Tuned {name} on {len(gram):,} rows, and fitted it on all{where}."
        places, fits = svm.fit_svm(tuned, rows, matrix, landmarks, n_jobs)
        if not all(counts(fit.status, fit.violation) for fit in fits):
            self.notes.append(f"Left out {name}, whose fit did not converge.")
            return []
        self.notes.append(note)
        coef = [np.bincount(places, fit.coef[: len(places)], size) for fit in fits]
        intercept = np.array([fit.intercept for fit in fits])
        held_out = svm.held_out_values(tuned, stored, self.left_out.shape)
        return [Member(name, np.column_stack(coef), intercept, held_out)]

    def _with_residuals(self, member: Member) -> Member:
        """The SVM plus ridge regression on its residuals, which moves it from medians to means.

        An SVM on all rows is more accurate than ridge regression on samples. A blend could not see
        that, since it is judged on one sample.
        """
        fitted = self.values(self.blended([member], np.ones(1), np.zeros(1)))
        coef, _ = self._mean_fit(self.points.means - fitted, self._parts())
        self.notes.append("Corrected it by KernelRidge on samples of its residuals.")
        return member._replace(coef=member.coef + coef, held_out=self.left_out)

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

    def _optimism(
        self, start: Kernel, learned: _Learned, chosen: Proposal, held_out: np.ndarray
    ) -> Float[np.ndarray, "s k"]:
        """What the Gaussian process's values owe to a kernel that has seen their points' targets.

        It is found by learning the kernel again for each fold.
        """
        points, honest, everything = self.weighted, held_out.copy(), np.arange(len(self.points))
        # A class's only point cannot be spared.
        needed = everything[np.bincount(self.strata)[self.strata] == 1] if self.n_classes else []
        if len(points) - len(needed) < 10 or len(self.stored) < len(points):
            return np.zeros_like(held_out)
        for train, tested in self._folds(everything):
            train, tested = np.union1d(train, needed).astype(int), np.setdiff1d(tested, needed)
            if self.n_classes and (np.abs(points.means[train].mean(axis=0)) == 1).any():
                continue
            again = self._learn(start, learned.points, train)
            if again.stop_reason == "interrupted":
                raise KeyboardInterrupt
            gram = self.table.gram(again.model.kernel, points.rows)
            honest[tested] = fold_values(again.model, points, gram, train, chosen.mean)[tested]
        self.notes.append("Since the rows are few, learned it again on each fold to validate it.")
        return held_out - honest

    def _sample(self, chosen: np.ndarray, size: int) -> np.ndarray:
        return chosen[subsample(self.strata[chosen], size, bool(self.n_classes))]

    def _folds(self, chosen: np.ndarray) -> list[Fold]:
        return self.table.folds(self.points.take(chosen), self.strata[chosen], bool(self.n_classes))

    def _width(self) -> int:
        """The features that the kernel's profiles see, with their ramps and indicators."""
        n_features, terms = self.table.features.shape[1], self.model.kernel.walk()
        return sum(term.input_width(n_features) for term in terms if isinstance(term, Tabular))
