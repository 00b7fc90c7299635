"""The steps of an automatic fit: learn several kernels, fit each, and value unseen rows with them.

The members come in pairs, one for each of two losses. Each pair learns its kernels without the rows
of one fold, and is then fitted to all rows. The steps work on `Points`, whose targets are the
shares of the classes, or one column of standardised numbers.
"""

import functools
import math
import time
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float

from jaxkern.auto.basis import Basis
from jaxkern.auto.ensemble import Ensemble
from jaxkern.auto.kernels import KernelFamily, SparseFamily, TableFamily
from jaxkern.auto.learning import Hypothesis, KernelSearch, Noise, SearchData
from jaxkern.auto.losses import ClassLoss, MemberLoss, NumberLoss, Sites, design_effect
from jaxkern.auto.members import Member, Process
from jaxkern.auto.plan import ROUND, Limits, make_plan
from jaxkern.auto.table import TrainingTable
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.sparse_input import row_numbers
from jaxkern.kernels.sparse_rows import SparseRows
from jaxkern.machines.targets import subsample
from jaxkern.runtime.threads import count_threads, in_threads, serial_blas
from jaxkern.solver.state import Status
from jaxkern.tables.names import count
from jaxkern.tuning.folds import Fold
from jaxkern.tuning.tune import Step

# If the plan holds points out, it is this share of them, up to so many.
_SHARE, _MOST_LEFT_OUT = 1 / 20, 4096


class _Candidate(NamedTuple):
    """A member before its fit.

    Attributes:
        kind: The number of its loss.
        fold: The points that may judge, and those that its search has not seen.
    """

    kind: int
    search: KernelSearch
    basis: Basis | None
    fold: Fold

    def prior(self) -> tuple[Kernel, Noise]:
        """Its kernel on the table's features, and its noise."""
        kernel, noise = self.search.prior()
        if isinstance(kernel, SparseRows):
            return kernel.kernel, noise
        assert self.basis is not None
        return kernel.replace(knots=self.basis.knots, steps=self.basis.steps), noise


class _Fitted(NamedTuple):
    """A member whose values plus the `offsets` are the model's outputs.

    Attributes:
        held_out: Those outputs on the points that neither its kernel nor its fit saw, or NaN.
        left_out: Those on the points that only its fit did not see, or NaN.
    """

    candidate: _Candidate
    member: Member
    offsets: Float[np.ndarray, " k"]
    held_out: Float[np.ndarray, "m k"]
    left_out: Float[np.ndarray, "m k"]


class Recipe:
    """The members of an ensemble for one table.

    Args:
        table: Its targets are class numbers, or standardised.
        n_classes: Zero for numbers.
        brief: Whether to spend little, as on a correction to another model.

    Attributes:
        places: The point of each of the table's entries.
        strata: What samples and folds of the points spread evenly: the mean, or the rarest class.
        losses: The members of each have one factor in the blend.
        notes: Sentences on what was done.
        history: An entry for each round of the searches.
    """

    def __init__(
        self, table: TrainingTable, n_classes: int, limits: Limits, brief: bool = False
    ) -> None:
        self.table, self.n_classes, self.limits = table, n_classes, limits
        targets = np.eye(n_classes)[table.y] if n_classes else table.y[:, None]
        self.points, self.places = table.points(targets)
        points, self.strata = self.points, self.points.means[:, 0]
        self.losses: list[MemberLoss] = [NumberLoss(np.float64(each)) for each in (0, 1)]
        self._counts = points.weights / points.weights.mean()
        if n_classes:
            order = np.argsort(np.bincount(table.y)[table.y], kind="stable")
            self.strata = table.y[order][np.unique(self.places[order], return_index=True)[1]]
            shares = np.average(points.means, axis=0, weights=points.weights)
            self.losses = [ClassLoss(shares, np.bool_(each)) for each in (True, False)]
            self._counts = self._counts * points.counts.mean()
        self._X = table.features[points.rows]
        # The work on a sparse matrix grows with its entries, and not with its columns.
        width = self._X.size // len(points)
        self.plan = make_plan(len(points), width, n_classes, limits.seconds, brief)
        self._callback = None if brief else limits.callback
        searching = self.plan.search_seconds(width, n_classes)
        # The searches leave twice as much time for the fits as the plan expects.
        self._search_share = searching / (searching + 2 * self.plan.fit_seconds(width, n_classes))
        self._used = self._sample(np.arange(len(points)), self.plan.rows)
        self._centres = self._X if len(self._used) == len(points) else self._X[self._used]
        self.notes: list[str] = []
        self.history: list[Step] = []
        self.stop_reason, self._fitted = "converged", list[_Fitted]()

    @serial_blas()
    def run(self) -> None:
        """Learn the kernels, and fit with as many as there is time for."""
        candidates = self._candidates()
        self._learn(candidates)
        # The fits are made in whole pairs, as many at once as there are threads.
        size = len(self.losses)
        size *= max(1, count_threads(len(candidates), self.limits.n_jobs) // size)
        try:
            while len(self._fitted) < len(candidates):
                began, some = time.perf_counter(), candidates[len(self._fitted) :][:size]
                self._fitted += in_threads(self._fit, some, self.limits.n_jobs)
                short = self.limits.seconds_left < time.perf_counter() - began
                if short and len(self._fitted) < len(candidates):
                    self.stop_reason = self.stop_reason.replace("converged", "max_time")
                    break
        except KeyboardInterrupt:
            if not self._fitted:
                raise
            self._stop("interrupted")
        self._write_notes()

    def held_out(self) -> Float[np.ndarray, "t m k"]:
        """For each loss, its members' mean outputs on the points that they have not seen."""
        return np.array([_mean([f.held_out for f in own]) for own in self._by_loss()])

    def left_out(self) -> Float[np.ndarray, "t m k"]:
        """For each loss, its members' mean outputs under fits without the point, or NaN."""
        return np.array([_mean([f.left_out for f in own]) for own in self._by_loss()])

    def blended(self, factors: Float[np.ndarray, " t"], offsets: np.ndarray) -> Ensemble:
        """The model with a factor on each loss's mean member. The largest factor's come first."""
        members, groups = [], self._by_loss()
        for kind in np.argsort(-factors, kind="stable")[: max(1, np.count_nonzero(factors))]:
            members += [
                each.member.scaled(factors[kind] / len(groups[kind])) for each in groups[kind]
            ]
        intercepts = [np.mean([each.offsets for each in own], axis=0) for own in groups]
        return Ensemble(self._centres, members, factors @ intercepts + offsets)

    def refitted(self, y: Float[np.ndarray, " n"], factors: Float[np.ndarray, " t"]) -> Ensemble:
        """A regression's blend, on other targets of the table's entries."""
        means = np.bincount(self.places, self.table.weights * y) / self.points.weights
        sites = self.losses[0].sites(means[self._used, None])

        def one(fitted: _Fitted) -> Member:
            kernel, noise = fitted.candidate.prior()
            precisions = noise.precisions(sites, self._counts[self._used])
            member = self._process(kernel, noise, self._used).fit(sites.targets, precisions, False)[
                0
            ]
            return member.scaled(factors[fitted.candidate.kind] * len(factors) / len(self._fitted))

        members = in_threads(one, self._fitted, self.limits.n_jobs)
        return Ensemble(self._centres, members, np.zeros(1))

    def values(self, fitted: Ensemble) -> Float[np.ndarray, "m k"]:
        """Those of a function on the points."""
        return fitted(self._X, self.limits.n_jobs)

    def evidential_weights(self, chosen: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """The weights of some points with these residuals, divided by their design effect."""
        points = self.points.take(chosen, pool=False)
        squares = points.squares.sum(axis=1) * self.losses[0].counts_rows
        found, independent = design_effect(
            residuals, points.weights, squares, points.effects.get("groups")
        )
        if not found > 0:
            found, independent = points.weights @ points.weights, points.weights.sum()
        # Residuals that happen to be small do not make a row worth more than itself.
        return points.weights * min(
            independent / (found or 1), max(1, 1 / self.points.weights.mean())
        )

    def group_correlation(self) -> float:
        """The share of a row's noise and effects that is its group's."""
        if "groups" not in self.points.effects:
            return 0.0
        candidate = self._fitted[0].candidate
        effect = candidate.prior()[1].groups
        return float(effect / (effect + 1 / candidate.search.sites.precisions.mean()))

    def _by_loss(self) -> list[list[_Fitted]]:
        return [self._fitted[kind :: len(self.losses)] for kind in range(len(self.losses))]

    def _candidates(self) -> list[_Candidate]:
        points, used, table = self.points, self._used, self.table
        folds = table.folds(points.take(used), self.strata[used], bool(self.n_classes))[::-1]
        folds = [(used[train], used[tested]) for train, tested in folds] or [(used, used[:0])]

        def pair(number: int) -> list[_Candidate]:
            train, tested = folds[number % len(folds)]
            if self.plan.holds_out and not table.has_folds:
                tested = self._sample(tested, min(int(_SHARE * len(used)), _MOST_LEFT_OUT))
            rows = np.setdiff1d(used, tested) if len(tested) < len(used) else used
            rows = self._sample(rows, self.limits.max_samples or len(rows))
            family, basis, X = self._family(rows)
            data, found = SearchData(X, points, self._counts), []
            for kind, loss in enumerate(self.losses):
                search = KernelSearch(Hypothesis(family, loss), data, rows, 2 * number + kind)
                found.append(_Candidate(kind, search, basis, (train, tested)))
            return found

        pairs = in_threads(pair, range(self.plan.pairs), self.limits.n_jobs)
        return [candidate for each in pairs for candidate in each]

    def _family(self, rows: np.ndarray) -> tuple[KernelFamily, Basis | None, np.ndarray]:
        """One whose basis is from these points, and all points' rows as its kernels take them."""
        if scipy.sparse.issparse(self._X):
            return SparseFamily.of(self._X), None, row_numbers(0, len(self.points))
        y, counts = self.strata[rows], self.points.counts[rows]
        basis = Basis.of(self._X[rows], y, bool(self.n_classes), self.table.categorical, counts)
        scaled, X = basis.for_float32(self._X)
        return TableFamily.of(scaled), basis, X

    def _learn(self, candidates: list[_Candidate]) -> None:
        """Advance all searches side by side. If time runs short, their rates fall sooner."""
        searches, began = [each.search for each in candidates], time.perf_counter()
        deadline = began + self._search_share * self.limits.seconds_left
        done, stride = 0.0, ROUND / self.plan.steps
        try:
            while done < 1 - 1e-9:
                before = time.perf_counter()
                progress = np.linspace(done, min(done + stride, 1), ROUND, endpoint=False)
                descend = functools.partial(KernelSearch.descend, progress=progress)
                in_threads(descend, searches, self.limits.n_jobs)
                now, done = time.perf_counter(), done + stride
                self.history.append(self._step(searches, now - began))
                if self._callback and self._callback(self.history[-1]) in (True,):
                    return self._stop("callback")
                rounds = (deadline - now) / (now - before)
                # The first round's time includes compiling, and so says little of the others'.
                is_known = rounds < 0 or len(self.history) > 1
                if is_known and done < 1 - 1e-9 and rounds < (1 - done) / stride:
                    self.stop_reason = "max_time"
                    if rounds < 1:
                        return
                    stride = (1 - done) / int(rounds)
        except KeyboardInterrupt:
            if not self.history:
                raise
            self._stop("interrupted")

    def _step(self, searches: list[KernelSearch], seconds: float) -> Step:
        loss = float(np.mean([search.loss for search in searches[:: len(self.losses)]]))
        return {
            "params": {},
            "loss": loss,
            "loss_name": self.losses[0].title,
            "metric": loss,
            "metric_name": self.losses[0].title,
            "accepted": True,
            "status": Status.CONVERGED,
            "stage": "descend",
            "rows": len(searches[0].rows),
            "seconds": seconds,
            "scores": {},
        }

    def _stop(self, reason: str) -> None:
        self.stop_reason, self.limits.deadline = reason, -math.inf

    def _process(self, kernel: Kernel, noise: Noise, rows: np.ndarray) -> Process:
        groups = self.points.effects.get("groups")
        X = self._centres if rows is self._used else self._X[rows]
        groups = None if groups is None else groups[rows]
        return Process(kernel, X, groups, noise.groups, self.plan.is_exact)

    def _fit(self, candidate: _Candidate) -> _Fitted:
        (kernel, noise), (factor, offsets) = candidate.prior(), candidate.search.outputs()
        tested, process = candidate.fold[1], self._process(kernel, noise, self._used)
        targets, precisions = self._settled(candidate.search, process, noise)
        if self.plan.holds_out and not self.table.has_folds:
            precisions[np.isin(self._used, tested)] = 0
        wants_left_out = not self.plan.holds_out and process.groups is None
        member, left_out = process.fit(targets, precisions, wants_left_out)

        values, held_out = np.full((2, len(self.points), targets.shape[1]), np.nan)
        if len(tested) and self.table.has_folds:
            held_out[tested] = self._on_fold(candidate, member, Sites(targets, precisions))
        elif len(tested) and not left_out:
            held_out[tested] = member(self._centres, self._X[tested], 1)
        if left_out:
            values[self._used] = left_out.means
        else:
            values = held_out
        if not self.table.has_folds:
            held_out[tested] = values[tested]
        outputs = factor * held_out + offsets, factor * values + offsets
        return _Fitted(candidate, member.scaled(factor), offsets, *outputs)

    def _settled(self, search: KernelSearch, process: Process, noise: Noise) -> Sites:
        """The points' final sites, with their weights and noise in the precisions."""
        search.settle()
        loss, counts = search.hypothesis.loss, self._counts[self._used]
        sites = search.sites.take(self._used)
        if loss.moves_sites and process.exact:
            left_out = process.fit(sites.targets, noise.precisions(sites, counts), True)[1]
            assert left_out is not None
            y, copies = self.points.means[self._used], noise.copies(counts)
            sites = loss.moved(sites, y, left_out.means, left_out.variances, copies)
        return Sites(sites.targets, np.asarray(noise.precisions(sites, counts)))

    def _on_fold(
        self, candidate: _Candidate, member: Member, sites: Sites
    ) -> Float[np.ndarray, "t k"]:
        """The values on its fold's test points of a fit like this one to the training points."""
        (train, tested), (kernel, noise) = candidate.fold, candidate.prior()
        part, own = self._process(kernel, noise, train), sites.take(self._used.searchsorted(train))
        fitted = part.fit(own.targets, own.precisions, False)[0]
        # A fold whose test rows have more of a class has less of it to train on. Without this
        # shift, that would look like a kernel that misleads.
        some = self._X[self._sample(self._used, _MOST_LEFT_OUT)]
        shift = np.mean(member(self._centres, some, 1) - fitted(part.X, some, 1), axis=0)
        return fitted(part.X, self._X[tested], 1) + shift

    def _write_notes(self) -> None:
        size, learned, fitted = len(self.points), self.history[-1]["rows"], len(self._used)
        rows = "rows" if size == self.points.weights.sum() else "distinct rows"
        steps = ROUND * len(self.history)
        how = "exactly" if self.plan.is_exact else "in cells of near neighbours"
        self.notes += [
            f"Learned {count(len(self._fitted), 'kernel')}, each on {learned:,} of the {size:,} "
            f"{rows}, in {steps} steps on the leave-one-out loss.",
            f"Fitted each {how}, on {'all' if fitted == size else f'{fitted:,}'} {rows}.",
        ]
        if self.stop_reason != "converged":
            self.notes.append(f"The work was cut short ({self.stop_reason}).")

    def _sample(self, chosen: np.ndarray, size: int) -> np.ndarray:
        return chosen[subsample(self.strata[chosen], size, bool(self.n_classes))]


def _mean(arrays: list[np.ndarray]) -> np.ndarray:
    """That of the finite entries, or NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(arrays, axis=0) / np.isfinite(arrays).sum(axis=0)
