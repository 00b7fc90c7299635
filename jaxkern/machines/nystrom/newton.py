"""Newton's method from Python, arranged so that few steps touch all rows.

The band narrows in stages. Wide bands are solved on a subsample, and as the band narrows, rows far
from it are set aside: their loss is linear, so their pull is a constant. The gradient and the
Hessian are corrected only for rows that change. A last pass over all rows checks those set aside.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float, Int

from jaxkern.compiling import host_jit
from jaxkern.machines.nystrom.loss import Pieces, RowLoss
from jaxkern.machines.nystrom.matrix import LandmarkMatrix
from jaxkern.machines.nystrom.steps import (
    AUDIT,
    MAX_STALLS,
    NARROWING,
    SETTLED,
    Goal,
    hessian_factor,
    is_stationary,
)
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status
from jaxkern.solver.threads import stop_if_cancelled

# In rows per landmark: the smallest subsample, the fewest rows that stay in play, the band at which
# a subsample has told what it can, and the sample of a wide band that stands for it in the Hessian.
_SUBSAMPLE, _IN_PLAY, _THIN_BAND, _HESSIAN = 24, 16, 8, 16
# Each subsample has one in so many rows of the next.
_THINNING = 6
# Rows within this many widths of the band stay in play.
_REACH = 1.5
# The limit where the caller sets none. Fits take tens of steps, or hundreds at a huge C.
_MAX_STEPS = 10_000


class Outcome(NamedTuple):
    """Where a solve ended. `violation` bounds how far a row is from the optimality conditions."""

    point: Float[np.ndarray, " m+1"]
    values: Float[np.ndarray, " n"]
    status: Status
    violation: float
    gap: float
    steps: int


class RunningSum:
    """A weighted sum over rows, which follows its weights at the cost of those that change."""

    def __init__(self, compute: Callable[[np.ndarray, np.ndarray], Any], n_rows: int) -> None:
        self._compute, self.weights, self._count = compute, np.zeros(n_rows), 0
        self._total = compute(np.zeros(0, int), np.zeros(0))

    def at(self, rows: Int[np.ndarray, " k"], weights: Float[np.ndarray, " k"]) -> Any:
        """The sum, with these rows' weights replaced."""
        old = self.weights[rows]
        changed = np.flatnonzero(old != weights)
        self.weights[rows] = weights
        self._count += int(np.count_nonzero(weights) - np.count_nonzero(old))
        if len(changed) >= self._count:
            # Starting afresh is no dearer, and sheds the rounding errors so far.
            used = np.flatnonzero(self.weights)
            self._total = self._compute(used, self.weights[used])
        elif len(changed):
            self._total = self._total + self._compute(rows[changed], (weights - old)[changed])
        return self._total


class Newton:
    """Solves problems on one matrix. Those with equal weights in the band share their Hessian."""

    def __init__(self, matrix: LandmarkMatrix, intercept: bool, options: Options) -> None:
        self.matrix, self.intercept, self.options = matrix, intercept, options
        n_rows, self.rank = len(matrix.X), max(len(matrix.landmarks), 128)
        given = options.max_rounds != Options().max_rounds
        self._limit = options.max_rounds if given else _MAX_STEPS
        self._pulls = RunningSum(matrix.total, n_rows)
        self._curvature = RunningSum(matrix.curvature, n_rows)
        self._lots = np.random.default_rng(0).random((2, n_rows), np.float32)

    @np.errstate(all="ignore")
    def solve(self, loss: RowLoss, goal: Goal, guess: np.ndarray | None = None) -> Outcome:
        """Minimise the objective. `guess` is the solution of a similar problem."""
        self.point = np.zeros(len(self.matrix.landmarks) + 1)
        self.goal, self.width, self.steps, self.change = goal, goal.first, 0, math.inf
        self.status: Status | None = None
        self.loss = loss
        if not np.isfinite(self.matrix.whiten).all():
            return Outcome(self.point, 0 * loss.target, Status.NOT_FINITE, math.inf, math.inf, 0)
        if guess is not None and loss.kinked and np.isfinite(guess).all():
            self.point, self.width = guess, max(goal.first / NARROWING, goal.last)
        for share in self._subsamples(loss):
            drawn = (self._lots[0] < share) & (loss.size > 0)
            rows = np.flatnonzero(drawn)
            self._enter(loss._replace(size=drawn * loss.size / share), rows, self._values(rows))
            self._descend(_REACH, rough=True)
        everything, reach = np.arange(len(loss.size)), _REACH
        values, crossed = self._values(everything), np.zeros(len(loss.size), bool)
        while self.status is None:
            self._enter(loss, everything, values, crossed)
            self._descend(reach, rough=False)
            values, reach = self._values(everything), 2 * reach
            stale = loss.size * loss.share(values, self.width) != self._pulls.weights
            stale[self.rows] = False
            if stale.any() and self.status in (None, Status.CONVERGED):
                # The more rows were wrongly set aside, the wider the band from which to go on.
                distances = _distances(loss, values, self.width)
                count = min(np.sum(distances == 0) + 4 * stale.sum(), len(stale) - 1)
                wider = float(np.partition(distances, count)[count])
                self.status, self.width = None, min(max(self.width, wider), goal.first)
                crossed |= stale
        return self._conclude(loss, values)

    def _values(self, rows: np.ndarray) -> np.ndarray:
        return self.matrix.values(rows)(self.point) if self.point.any() else np.zeros(len(rows))

    def _subsamples(self, loss: RowLoss) -> list[float]:
        """The shares of the rows on which to solve first."""
        if not loss.kinked:
            return []
        spare = np.count_nonzero(loss.size) / (_SUBSAMPLE * self.rank)
        return [_THINNING**-level for level in range(int(math.log(spare, _THINNING)), 0, -1)]

    def _enter(self, loss: RowLoss, rows: np.ndarray, values: np.ndarray, kept: Any = None) -> None:
        """Put `rows` in play. They include all that have had a weight so far."""
        self.rows, self.loss, self.values = rows, loss.take(rows), values
        self._kept = np.zeros(len(rows), bool) if kept is None else kept
        self._times: Any = None
        self._anchor, self._radius = values, math.inf
        self._typical = float(self.loss.size[self.loss.size > 0].mean())

    def _set_aside(self, reach: float) -> None:
        """Take rows that are far from the band out of play, if that saves enough."""
        least = _IN_PLAY * self.rank
        if len(self.rows) < 2 * least or not self.loss.kinked:
            return
        distances = _distances(self.loss, self.values, self.width)
        radius = max(reach * self.width, np.partition(distances, least)[least])
        near = ((distances <= radius) & (self.loss.size > 0)) | self._kept
        if near.mean() < 0.7:
            # The sums must hold the last word of the rows that leave.
            pieces = self.loss.pieces(self.values, self.width)
            self._pulls.at(self.rows, self.loss.pull(self.values, self.width, pieces))
            self._summed_curvature(pieces)
            self.rows, self.values, self._kept = (
                self.rows[near],
                self.values[near],
                self._kept[near],
            )
            self.loss, self._times = self.loss.take(near), None
            self._anchor, self._radius = self.values, radius

    def _descend(self, reach: float, rough: bool) -> None:
        """Go through the stages, until there is a status or the rows in play no longer suffice."""
        self._sample, self._stalls, taken = _HESSIAN * self.rank, 0, 0
        if self.point.any() and self.steps:
            self._set_aside(reach)
        while self.status is None:
            moved, band = self._step(self.width, final=self.width == self.goal.last and not rough)
            taken += 1
            if np.median(np.abs(self.values - self._anchor)) > self._radius:
                return
            if moved > SETTLED * band and not self._stalls:
                # A sample that misses the rows that matter makes for slow progress.
                self._sample *= 2 if taken > 3 and self._sample < len(self.rows) else 1
                continue
            if rough and (band <= _THIN_BAND * self.rank or self.width == self.goal.last):
                return
            if self.width > self.goal.last and self.status is None:
                self._set_aside(reach)
                # With the old band held, this step follows the solution's path to the new width.
                self._step(max(self.width / NARROWING, self.goal.last), final=False)
                self._stalls, taken = 0, 0

    def _summed_curvature(self, pieces: Pieces, final: bool = False) -> tuple[Any, bool]:
        """The band's curvature at a width of one, and whether any row is in it."""
        weights, excess = pieces.band * self.loss.size, pieces.band.sum() / self._sample
        if excess > 2 and not final:
            share = 2.0 ** -int(math.log2(excess))
            weights = weights * (self._lots[1, self.rows] < share) / share
        return self._curvature.at(self.rows, weights), bool(weights.any())

    def _step(self, width: float, final: bool) -> tuple[int, int]:
        """One step at `width`. How many rows a whole step would move, and the band's size."""
        loss, values, point = self.loss, self.values, self.point
        stop_if_cancelled()
        if self.steps >= self._limit:
            self.status = Status.MAX_ITER
            return 0, 0
        pieces = loss.pieces(values, self.width)
        pulls = loss.pull(values, width, pieces)
        gradient = loss.penalty * np.append(point[:-1], 0) - self._pulls.at(self.rows, pulls)
        gradient[-1] *= self.intercept
        summed, held = self._summed_curvature(pieces, final)
        free, spare = np.bool_(self.intercept and held), self._typical / width
        direction, damped = _direction(summed, width, float(loss.penalty), free, spare, gradient)
        direction = np.asarray(direction)
        self._times = self._times or self.matrix.values(self.rows, keep=True)
        change = self._times(direction)
        self.steps, self.change = self.steps + 1, np.abs(change).max()
        if not np.isfinite(self.change):
            self.status = Status.NOT_FINITE
            return 0, 0
        moved = int(loss.moved(pieces, loss.pieces(values + change, width)).sum())
        exact = not damped or not loss.kinked
        slope, length = gradient @ direction, 1.0
        if (
            is_stationary(gradient, point, loss.penalty, np.abs(pulls).sum())
            and width == self.width
        ):
            length, moved, self.change = 0.0, 0, 0.0
            self.status = Status.CONVERGED if final else None
        elif final and not moved and exact and self.change <= self.goal.small:
            self.status = Status.CONVERGED
        elif not loss.kinked:
            # One step solves a quadratic, so any further ones only chase rounding errors.
            self.status = Status.ROUNDING if self.steps > MAX_STALLS else None
        elif width == self.width:
            bend = loss.penalty * direction[:-1] @ direction[:-1]
            length = float(loss.step_length(values, change, width, slope, bend))
            objective = loss.penalty * point[:-1] @ point[:-1]
            objective += loss.magnitude(values, pulls, self.goal.first)
            self._stalls = self._stalls + 1 if -length * slope <= 1e-15 * objective else 0
            if final and self._stalls > MAX_STALLS:
                self.status = Status.ROUNDING
        self.point, self.values = point + length * direction, values + length * change
        self.width = width
        audited = self.status is None and self.steps % AUDIT == 0
        if audited and np.abs(self._times(self.point) - self.values).max() > width:
            self.status = Status.ROUNDING
        if self.options.progress:
            self.options.progress(self.steps, self._violation())
        return moved, int(pieces.band.sum())

    def _violation(self) -> float:
        return float(self.change + self.width * self.loss.kinked)

    def _conclude(self, loss: RowLoss, values: np.ndarray) -> Outcome:
        status, point = self.status, self.point
        assert status is not None
        if not np.isfinite(values).all():
            return Outcome(point, values, Status.NOT_FINITE, math.inf, math.inf, self.steps)
        if status is not Status.CONVERGED:
            return Outcome(point, values, status, self._violation(), math.inf, self.steps)
        # The steps added up to these values, and the coefficients may fail to give them back.
        error = np.abs(values[self.rows] - self.values).max()
        if error > 100 * self.goal.small:
            return Outcome(point, values, Status.ROUNDING, error, math.inf, self.steps)
        if not loss.kinked:
            return Outcome(point, values, status, self.change, 0.0, self.steps)
        shift = loss.centring(values, self.width) if self.intercept else 0.0
        point, values = np.append(point[:-1], point[-1] + shift), values + shift
        inside = np.abs(loss.excess(values))[loss.pieces(values, self.width).band].max(initial=0)
        return Outcome(point, values, status, inside, loss.gap(values, self.width), self.steps)


def _distances(loss: RowLoss, values: np.ndarray, width: float) -> np.ndarray:
    """How far each row's value is from the band."""
    pieces = loss.pieces(values, width)
    return np.where(pieces.band, 0, np.minimum(*loss.room(values, width, pieces.side)))


@host_jit()
def _direction(
    summed: Array, width: Array, penalty: Array, free: Array, spare: Array, gradient: Array
) -> tuple[Array, Array]:
    factor, damped = hessian_factor(summed / width, penalty, free, spare)
    return -cho_solve((factor, True), gradient), damped
