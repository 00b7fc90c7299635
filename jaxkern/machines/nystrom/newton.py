"""Newton's method in the primal (Chapelle, 2007): the step and the stopping rule of both drivers.

With `K` the kernel between rows and landmarks, and `L·Lᵀ` the landmarks' own Gram matrix, a row's
features are `K·L⁻ᵀ` and then a one for the intercept. A *point* holds the weights on them, so its
penalty is a plain sum of squares and the Hessian is far better conditioned than in coefficients.
"""

from typing import NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from jaxkern.machines.nystrom.loss import Pieces, RowLoss
from jaxkern.machines.targets import winsorize
from jaxkern.solver.arrays import AnyArray, cond, namespace
from jaxkern.solver.state import Status

# The factor by which each stage narrows the zone.
NARROWING = 4.0
# A stage ends when a step moves fewer rows to another piece than this share of those in the zone.
_SETTLED = 0.15
# After this many steps in a row that gain nothing, a solve ends with `Status.ROUNDING`.
_MAX_STALLS = 8
# Values are updated step by step, and computed afresh once in this many steps. If the two differ by
# more than the zone's width, rounding decides which rows are in it, and the solve ends likewise.
_AUDIT = 64
# Relative to the trace, the most negative eigenvalue that is put down to rounding.
_NEGATIVE = 1e-6
# The status of an iterate that has not ended.
RUNNING = -1


class Goal(NamedTuple):
    """The schedule of a solve.

    Attributes:
        first, last: The widths of the Huber zone in the first stage and in the last.
        small: A step that changes no value by more than this counts as converged.
    """

    first: AnyArray
    last: AnyArray
    small: AnyArray

    @classmethod
    def kinked(cls, y: AnyArray, weights: AnyArray, tol: AnyArray) -> "Goal":
        """For a hinge or a tube. The first zone holds most of the rows."""
        scale = (weights * abs(winsorize(y, weights))).sum() / weights.sum()
        return cls(namespace(y).maximum(2 * scale, tol), tol, tol / 100)

    @classmethod
    def quadratic(cls, y: AnyArray) -> "Goal":
        return cls(1.0, 1.0, namespace(y).finfo(y.dtype).eps ** 0.4 * abs(y).max())


class Features(Protocol):
    """What a step asks of the features of the rows that it works on."""

    def times(self, point: AnyArray) -> AnyArray:
        """Each row's value."""

    def total(self, weights: AnyArray) -> AnyArray:
        """The weighted sum of the rows' features."""

    def solve(
        self, pieces: Pieces, width: AnyArray, gradient: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        """The Hessian's inverse times a gradient, and whether it had to be damped."""


class Iterate(NamedTuple):
    """A point on the way to a solution, in NumPy or JAX arrays.

    Attributes:
        width: The width of the Huber zone in the last step.
        change: The most by which a whole step would have moved a value.
        settled: Whether it is time to narrow the zone.
    """

    point: AnyArray
    values: AnyArray
    width: AnyArray
    change: AnyArray
    settled: AnyArray
    steps: AnyArray
    stalls: AnyArray
    status: AnyArray

    @classmethod
    def at(cls, point: AnyArray, values: AnyArray, width: AnyArray) -> Self:
        xp = namespace(point)
        width, zero = xp.asarray(width, point.dtype), xp.int32(0)
        return cls(point, values, width, xp.inf * width, zero > 0, zero, zero, zero + RUNNING)


class Outcome(NamedTuple):
    """Where a solve ended. `violation` bounds how far a row is from the optimality conditions."""

    point: AnyArray
    values: AnyArray
    status: AnyArray
    violation: AnyArray
    gap: AnyArray
    steps: AnyArray


def step(
    features: Features, loss: RowLoss, goal: Goal, intercept: bool, now: Iterate, ends: bool = True
) -> Iterate:
    """One step, with an exact line search. A settled iterate goes on to a narrower zone instead.

    With the rows held to their old pieces, that step follows the solution's path to the new width.

    Args:
        ends: False on a subsample, whose solution does not end the solve.
    """
    xp, point, values = loss.xp, now.point, now.values
    width = xp.where(now.settled, xp.maximum(now.width / NARROWING, goal.last), now.width)
    same, final = width == now.width, (now.width == goal.last) & ends
    pieces = loss.pieces(values, now.width)
    duals = loss.duals(values, width, pieces)
    total = features.total(duals)
    gradient = xp.append(loss.penalty * point[:-1] - total[:-1], -total[-1] * int(intercept))
    direction, damped = features.solve(pieces, width, -gradient)
    change = features.times(direction)

    largest, slope = abs(change).max(), (gradient * direction).sum()
    moved = loss.moved(pieces, loss.pieces(values + change, width)).sum(dtype=width.dtype)
    stationary = same & _is_stationary(gradient, point, loss.penalty, abs(duals).sum())
    solved = (moved == 0) & (largest <= goal.small) & ~(damped & loss.kinked)
    searches = same & loss.kinked & ~stationary & ~solved
    ridge = loss.penalty * (direction[:-1] ** 2).sum()
    length = loss.step_length(values, change, width, xp.where(searches, slope, 0), ridge)
    length = xp.where(stationary, 0, length)

    objective = loss.penalty * (point[:-1] ** 2).sum() + loss.magnitude(values, duals, goal.first)
    # One step solves a quadratic, so any further ones only chase rounding errors.
    idle = (-length * slope <= 4 * xp.finfo(width.dtype).eps * objective) | ~loss.kinked
    stalls = xp.where(same & idle, now.stalls + 1, 0)
    few = moved <= _SETTLED * pieces.zone.sum(dtype=width.dtype)
    point, values, steps = point + length * direction, values + length * change, now.steps + 1
    output_error = cond(
        xp, steps % _AUDIT == 0, lambda: abs(features.times(point) - values).max(), 0 * width
    )
    endings = {
        Status.NOT_FINITE: ~xp.isfinite(largest),
        Status.CONVERGED: final & (stationary | solved),
        Status.ROUNDING: (final & (stalls > _MAX_STALLS)) | (output_error > width),
    }
    status = xp.select(list(endings.values()), list(map(xp.int32, endings)), xp.int32(RUNNING))
    settled, largest = same & (stationary | few | (stalls > 0)), xp.where(stationary, 0, largest)
    return Iterate(point, values, width, largest, settled, steps, stalls, status)


def violation(loss: RowLoss, now: Iterate) -> AnyArray:
    """A bound on the violation of an iterate that is no solution yet."""
    return now.change + loss.xp.where(loss.kinked, now.width, 0)


def conclude(
    loss: RowLoss,
    goal: Goal,
    intercept: bool,
    end: Iterate,
    values: AnyArray,
    output_error: AnyArray,
) -> Outcome:
    """The outcome of the last iterate.

    Args:
        values: Those of its point on all rows, computed afresh.
        output_error: How far those are from the values that the steps added up to.
    """
    xp = loss.xp
    lost = (end.status == Status.CONVERGED.value) & (output_error > 100 * goal.small)
    status = xp.where(end.status == RUNNING, Status.MAX_ITER.value, end.status)
    status = xp.where(lost, Status.ROUNDING.value, status)
    status = xp.where(xp.isfinite(values).all(), status, Status.NOT_FINITE.value)
    solved = status == Status.CONVERGED.value
    shift = xp.where(solved, loss.centring(values, end.width), 0) if intercept else 0.0
    point, values = xp.append(end.point[:-1], end.point[-1] + shift), values + shift
    inside = xp.where(loss.pieces(values, end.width).zone, abs(loss.excess(values)), 0).max()
    worst = xp.where(
        solved & loss.kinked, inside, xp.where(lost, output_error, violation(loss, end))
    )
    gap = xp.where(solved, xp.where(loss.kinked, loss.gap(values, end.width), 0), xp.inf)
    return Outcome(point, values, status, worst, gap, end.steps)


def whitening(gram: Float[Array, "m m"]) -> tuple[Float[Array, "m m"], Float[Array, ""]]:
    """`L⁻ᵀ`, or NaN if `gram` is not PSD, and the share of the trace that was put on the diagonal.

    Unlike dropping small eigenvalues, that leaves the model a smooth function of the kernel.
    """
    eps = jnp.finfo(gram.dtype).eps
    # Twice the least shift that works keeps the smallest eigenvalue clear of zero.
    jitter = 2 * _least_shift(gram, eps if gram.dtype == jnp.float32 else 16 * eps, _NEGATIVE)[1]
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    return solve_triangular(_factor(gram, jitter), identity, lower=True).T, jitter


def curvature(
    block: Float[Array, "t m"], whiten: Float[Array, "m m"], weights: Float[Array, " t"]
) -> Float[Array, "m+1 m+1"]:
    """The weighted sum of the outer products of some rows' features."""
    features = jnp.matmul(block, whiten, precision="highest")
    features = jnp.pad(features, ((0, 0), (0, 1)), constant_values=1)
    return jnp.matmul(features.T, weights[:, None] * features, precision="highest")


def hessian_factor(
    summed: Float[Array, "m+1 m+1"], penalty: AnyArray, free: AnyArray, spare: AnyArray
) -> tuple[Float[Array, "m+1 m+1"], Bool[Array, ""]]:
    """The Hessian's Cholesky factor, and whether it had to be damped.

    Args:
        summed: The loss's part of the Hessian.
        free: Whether there is an intercept, and a row in the zone to give it curvature.
        spare: Otherwise, the intercept's entry on the diagonal, which keeps the matrix definite.
    """
    last = jnp.arange(len(summed)) == len(summed) - 1
    summed = jnp.where((last[:, None] | last[None, :]) & ~free, 0, summed)
    hessian = summed + jnp.diag(jnp.where(last, jnp.where(free, 0, spare), penalty))
    eps = jnp.finfo(summed.dtype).eps
    # Without a penalty, directions that only rounding gives a curvature must not be followed.
    factor, shift = _least_shift(hessian, jnp.where(penalty > 0, 0, eps**0.75), 1.0)
    return factor, shift > 0


def _is_stationary(
    gradient: AnyArray, point: AnyArray, penalty: AnyArray, total_dual: AnyArray
) -> AnyArray:
    """Whether the gradient alone proves the point right, by the penalty's strong convexity."""
    xp = namespace(gradient)
    eps = xp.finfo(gradient.dtype).eps
    near = xp.sum(gradient[:-1] ** 2) <= eps**0.8 * penalty**2 * xp.sum(point[:-1] ** 2)
    return near & (abs(gradient[-1]) <= eps**0.75 * total_dual)


def _factor(matrix: Array, shift: Array) -> Array:
    trace = jnp.trace(matrix)
    added = shift * jnp.where(trace == 0, 1, trace) * jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.cholesky(matrix + added, symmetrize_input=False)


def _least_shift(matrix: Array, start: AnyArray, most: float) -> tuple[Array, Array]:
    """A Cholesky factor with jitter, which grows tenfold until it succeeds, and that jitter."""

    def failed(carry: tuple) -> Array:
        return jnp.isnan(carry[0][-1, -1]) & (carry[1] < most)

    def again(carry: tuple) -> tuple:
        shift = carry[2]
        return _factor(matrix, shift), shift, jnp.maximum(10 * shift, jnp.finfo(shift.dtype).eps)

    start = jnp.asarray(start, matrix.dtype)
    return lax.while_loop(failed, again, (jnp.full_like(matrix, jnp.nan), 0 * start, start))[:2]
