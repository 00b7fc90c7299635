"""The driver from Python, arranged so that few of Newton's steps touch all rows.

The Huber zone narrows in stages. Wide zones are solved on a subsample. As the zone narrows the
problem shrinks: rows far from it have a linear loss, and so a constant dual variable. The gradient
and the Hessian are corrected only for rows that change. A last pass checks the rows left out.
"""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float, Int

from jaxkern.kernels.base import Kernel
from jaxkern.machines.nystrom.loss import Pieces, RowLoss
from jaxkern.machines.nystrom.newton import (
    NARROWING,
    RUNNING,
    Goal,
    Iterate,
    Outcome,
    conclude,
    curvature,
    hessian_factor,
    step,
    violation,
    whitening,
)
from jaxkern.operators.streamed import Streamed
from jaxkern.operators.tiles import RowSource
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import stop_if_cancelled
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status

# These four are in rows per landmark. The first is the size of the smallest subsample.
_SUBSAMPLE = 24
# The fewest rows that stay active.
_ACTIVE = 16
# A subsample is left for a larger one once its zone holds no more rows than this.
_THIN_ZONE = 8
# The size of the sample from which the Hessian of a wide zone is estimated.
_HESSIAN = 16
# Each subsample is this many times as large as the last.
_THINNING = 6
# Rows within this many widths of the zone stay active.
_REACH = 1.5
# The most steps, unless the caller says. Fits take tens of steps, or hundreds at a huge C.
_MAX_STEPS = 10_000


class LandmarkMatrix:
    """The Nyström features of the rows of `X`, as the module `newton` defines them.

    Attributes:
        whiten, jitter: The `whitening` of the landmarks' Gram matrix.
    """

    def __init__(self, kernel: Kernel, X: RowSource, landmarks: Float[np.ndarray, "m d"]) -> None:
        self.n_rows, self.n_landmarks = len(X), len(landmarks)
        self._matrix = Streamed(kernel, X, landmarks)
        self._whiten, jitter = _whitening(self._matrix.square().dense())
        self.whiten, self.jitter = np.asarray(self._whiten), float(jitter)

    def coefficients(self, point: Float[np.ndarray, " m+1"]) -> Float[np.ndarray, " m"]:
        return self.whiten @ point[:-1]

    def values(
        self, rows: Int[np.ndarray, " k"], keep: bool = False
    ) -> Callable[[np.ndarray], np.ndarray]:
        """The function from a point to its values on `rows`. See `Streamed.product`."""
        product = self._matrix.product(rows, keep)
        return lambda point: product(self.coefficients(point)) + point[-1]

    def total(self, rows: Int[np.ndarray, " k"], weights: Float[np.ndarray, " k"]) -> np.ndarray:
        """The weighted sum of some rows' features."""
        return np.append(self._matrix.total(rows, weights) @ self.whiten, weights.sum())

    def curvature(
        self, rows: Int[np.ndarray, " k"], weights: Float[np.ndarray, " k"]
    ) -> np.ndarray:
        """The weighted sum of their outer products."""
        total = np.zeros((self.n_landmarks + 1,) * 2)
        for tile, part in zip(self._matrix.tiles(rows), self._matrix.split(weights), strict=True):
            total = _add_curvature(total, tile, part, self._whiten)
        return np.asarray(total)

    def pullback(
        self,
        by_rows: Float[np.ndarray, "n r"],
        by_landmarks: Float[np.ndarray, "m r"],
        right: Float[np.ndarray, "m r"],
        by_trace: float,
    ) -> Kernel:
        """The gradient of `Σ by_rows·(K @ right) + Σ by_landmarks·(G @ right) + by_trace·trace(G)`.

        `K` is the kernel between rows and landmarks, and `G` that among the landmarks.
        """
        of_gram = self._matrix.square().pullback(by_landmarks, right, by_trace)
        return jax.tree.map(np.add, self._matrix.pullback(by_rows, right), of_gram)


class RunningSum:
    """A weighted sum over rows, which is updated by visiting only those whose weights change."""

    def __init__(
        self, compute: Callable[[np.ndarray, np.ndarray], np.ndarray], n_rows: int
    ) -> None:
        self._compute, self.weights, self._count = compute, np.zeros(n_rows), 0
        self._total = compute(np.zeros(0, int), np.zeros(0))

    def at(self, rows: Int[np.ndarray, " k"], weights: Float[np.ndarray, " k"]) -> np.ndarray:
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
    """Solves problems on one matrix. Those with equal weights in the zone share their Hessian.

    It implements `Features` on its active `rows`, to which `loss` and `now` are restricted too.
    """

    _times: Callable[[np.ndarray], np.ndarray] | None

    def __init__(self, matrix: LandmarkMatrix, intercept: bool, options: Options) -> None:
        self.matrix, self.intercept, self.options = matrix, intercept, options
        n_rows, self.rank = matrix.n_rows, max(matrix.n_landmarks, 128)
        given = options.max_rounds != Options().max_rounds
        self._limit = options.max_rounds if given else _MAX_STEPS
        self._duals = RunningSum(matrix.total, n_rows)
        self._curvature = RunningSum(matrix.curvature, n_rows)
        self._uniform = np.random.default_rng(0).random((2, n_rows), np.float32)

    @np.errstate(all="ignore")
    def minimize(self, loss: RowLoss, goal: Goal, guess: np.ndarray | None = None) -> Outcome:
        """Minimise the objective. `guess` is the solution of a similar problem."""
        point, width = np.zeros(self.matrix.n_landmarks + 1), goal.first
        if not np.isfinite(self.matrix.whiten).all():
            return Outcome(point, 0 * loss.target, Status.NOT_FINITE, math.inf, math.inf, 0)
        if guess is not None and loss.kinked and np.isfinite(guess).all():
            point, width = guess, max(goal.first / NARROWING, goal.last)
        self.goal, self.now = goal, Iterate.at(point, None, width)
        for share in self._subsamples(loss):
            drawn = (self._uniform[0] < share) & (loss.size > 0)
            rows = np.flatnonzero(drawn)
            self._activate(loss._replace(size=drawn * loss.size / share), rows, self._values(rows))
            self._descend(_REACH, ends=False)
        everything, reach = np.arange(len(loss.size)), _REACH
        values, crossed = self._values(everything), np.zeros(len(loss.size), bool)
        output_error = 0.0
        while self.now.status == RUNNING:
            self._activate(loss, everything, values, crossed)
            self._descend(reach, ends=True)
            values, reach, width = self._values(everything), 2 * reach, float(self.now.width)
            output_error = np.abs(values[self.rows] - self.now.values).max()
            stale = loss.size * loss.share(values, width) != self._duals.weights
            stale[self.rows] = False
            if stale.any() and self.now.status in (RUNNING, Status.CONVERGED):
                # The more rows were wrongly left out, the wider the zone from which to go on.
                distances = _distances(loss, values, width)
                count = min(np.sum(distances == 0) + 4 * stale.sum(), len(stale) - 1)
                wider = np.clip(np.partition(distances, count)[count], width, goal.first)
                self.now = self.now._replace(status=RUNNING, width=wider)
                crossed |= stale
        return conclude(loss, goal, self.intercept, self.now, values, output_error)

    def times(self, point: np.ndarray) -> np.ndarray:
        self._times = self._times or self.matrix.values(self.rows, keep=True)
        return self._times(point)

    def total(self, weights: np.ndarray) -> np.ndarray:
        return self._duals.at(self.rows, weights)

    def solve(
        self, pieces: Pieces, width: float, gradient: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        summed, held = self._summed_curvature(
            pieces, self._ends and self.now.width == self.goal.last
        )
        free, spare = np.bool_(self.intercept and held), self._typical / width
        found = _solve(summed, float(width), float(self.loss.penalty), free, spare, gradient)
        return np.asarray(found[0]), np.asarray(found[1])

    def _values(self, rows: np.ndarray) -> np.ndarray:
        point = self.now.point
        return self.matrix.values(rows)(point) if point.any() else np.zeros(len(rows))

    def _subsamples(self, loss: RowLoss) -> list[float]:
        """The shares of the rows on which to solve first."""
        if not loss.kinked:
            return []
        spare = np.count_nonzero(loss.size) / (_SUBSAMPLE * self.rank)
        return [_THINNING**-level for level in range(int(math.log(spare, _THINNING)), 0, -1)]

    def _activate(
        self, loss: RowLoss, rows: np.ndarray, values: np.ndarray, kept: np.ndarray | None = None
    ) -> None:
        """Make `rows` the active ones. They must include every row in the running sums."""
        self.rows, self.loss = rows, loss.take(rows)
        self.now = self.now._replace(values=values, settled=np.False_, stalls=0)
        self._kept = np.zeros(len(rows), bool) if kept is None else kept
        self._times = None
        self._values_at_shrink, self._radius = values, math.inf
        self._typical = float(self.loss.size[self.loss.size > 0].mean())

    def _shrink(self, reach: float) -> None:
        """Leave out the rows that are far from the zone, if that saves enough."""
        least, values, width = _ACTIVE * self.rank, self.now.values, self.now.width
        if len(self.rows) < 2 * least or not self.loss.kinked:
            return
        distances = _distances(self.loss, values, width)
        radius = max(reach * width, np.partition(distances, least)[least])
        near = ((distances <= radius) & (self.loss.size > 0)) | self._kept
        if near.mean() < 0.7:
            # Rows that leave keep their terms in the running gradient and Hessian, frozen at the
            # current point. So both sums are brought up to date first.
            pieces = self.loss.pieces(values, width)
            self.total(self.loss.duals(values, width, pieces))
            self._summed_curvature(pieces)
            self.rows, self._kept = self.rows[near], self._kept[near]
            self.now, self.loss = self.now._replace(values=values[near]), self.loss.take(near)
            self._times, self._values_at_shrink, self._radius = None, self.now.values, radius

    def _descend(self, reach: float, ends: bool) -> None:
        """Narrow the zone stage by stage, until the solve ends or needs rows that are inactive."""
        self._sample, self._ends, taken = _HESSIAN * self.rank, ends, 0
        if self.now.point.any() and self.now.steps:
            self._shrink(reach)
        while self.now.status == RUNNING:
            before, taken = self.now, taken + 1
            self._step()
            if np.median(np.abs(self.now.values - self._values_at_shrink)) > self._radius:
                return
            if not self.now.settled:
                # Slow progress suggests that the Hessian's sample is too small.
                self._sample *= 2 if taken > 3 and self._sample < len(self.rows) else 1
                continue
            last = self.now.width == self.goal.last
            in_zone = self.loss.pieces(before.values, before.width).zone.sum()
            if not ends and (last or in_zone <= _THIN_ZONE * self.rank):
                return
            if not last and self.now.status == RUNNING:
                self._shrink(reach)
                self._step()
                taken = 0

    def _step(self) -> None:
        stop_if_cancelled()
        if self.now.steps >= self._limit:
            self.now = self.now._replace(status=Status.MAX_ITER)
            return
        self.now = step(self, self.loss, self.goal, self.intercept, self.now, self._ends)
        if self.options.progress:
            self.options.progress(int(self.now.steps), float(violation(self.loss, self.now)))

    def _summed_curvature(self, pieces: Pieces, exact: bool = False) -> tuple[np.ndarray, bool]:
        """The loss's Hessian at a width of one, and whether any row is in the zone."""
        weights, excess = pieces.zone * self.loss.size, pieces.zone.sum() / self._sample
        if excess > 2 and not exact:
            share = 2.0 ** -int(math.log2(excess))
            weights = weights * (self._uniform[1, self.rows] < share) / share
        return self._curvature.at(self.rows, weights), bool(weights.any())


def _distances(loss: RowLoss, values: np.ndarray, width: float) -> np.ndarray:
    """How far each row's value is from the zone."""
    pieces = loss.pieces(values, width)
    return np.where(pieces.zone, 0, np.minimum(*loss.room(values, width, pieces.side)))


_whitening = host_jit()(whitening)


@host_jit()
def _add_curvature(total: Array, tile: Array, weights: Array, whiten: Array) -> Array:
    return total + curvature(tile, whiten, weights)


@host_jit()
def _solve(
    summed: Array, width: Array, penalty: Array, free: Array, spare: Array, gradient: Array
) -> tuple[Array, Array]:
    factor, damped = hessian_factor(summed / width, penalty, free, spare)
    return cho_solve((factor, True), gradient), damped
