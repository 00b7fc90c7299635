"""The choice of a working set, and the solution of its subproblem.

Projected gradient ends every subproblem. SMO goes before it where that can run, and ADMM goes
before both once SMO crawls. These three methods are compiled. The rest is bookkeeping, for JAX
arrays or for a batch of NumPy's.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxkern.runtime.compiling import on_cpu
from jaxkern.solver import shards
from jaxkern.solver.admm import admm
from jaxkern.solver.arrays import AnyArray
from jaxkern.solver.dual import Dual
from jaxkern.solver.projected_gradient import product, projected_gradient
from jaxkern.solver.smo import smo
from jaxkern.solver.state import ADMM, NONE, SMO, State, Subsolver

# A working set is solved to this share of its violation, since later rounds will move it anyway.
# One that holds the whole problem is solved as far as SMO's float32 can resolve.
_SHARE, _SHARE_IF_WHOLE = 0.1, 1e-4
# ADMM's factorisation pays only below this `Subsolver.curvature`.
_FLAT = 0.01
# ADMM's damping as a multiple of that curvature.
_DAMPING = 40.0
# ADMM stops at this multiple of the tolerance. The methods after it remove the rest quickly.
_SLACK = 50.0
# The most steps of projected gradient in a round, alone and after an accelerator.
_STEPS, _STEPS_AFTER_ACCELERATOR = 300, 10
# Without SMO, a round of this many gradient steps shows that the problem needs ADMM.
_CRAWL = 100
# The most SMO steps per variable under `NONE`, `SMO` and `ADMM`. Forty cost one factorisation.
_SMO_STEPS = 0, 40, 16
# A matrix's scales are estimated from the _SAMPLE rows of least norm among _CANDIDATES.
_SAMPLE, _CANDIDATES = 16, 32
# In the choice of a working set, violations are capped at this share of the largest, or at
# (free variables / support vectors)² if that is more. Those at the cap are sampled evenly.
_CAP = 0.003
# `Growth` measures work in visits: rounds times the working set's size. It judges the progress once
# in this many.
_WINDOW = 4096
# A new size must be compiled. So a working set grows only after this many visits, and only if at
# least this many seem to be left.
_FIRST_GROWTH, _NEARLY_DONE = 4096, 8192
# Above this `Subsolver.curvature`, a problem is well conditioned.
_WELL_CONDITIONED = 0.1
# A grown working set holds this share of the free variables, since fewer will be free at the end,
# and this many others.
_HELD, _SPARE = 0.9, 256
# It goes back to a smaller size once that is this many times what it needs.
_ROOMY = 1.2


def sizes() -> tuple[int, ...]:
    """Variables per round. The first size fits a CPU's cache, or is enough work for a GPU."""
    return (512, 1024, 2048, 4096) if on_cpu() else (2048, 4096)


def first_size(n_variables: int) -> int:
    """The size with which a solve starts. A larger problem has more free variables."""
    return n_variables if fits_whole(n_variables) else sizes()[n_variables > 16 * sizes()[0]]


def size_for(n_variables: int, wanted: int) -> int:
    """The `wanted` size, or a smaller one that holds the whole problem, which may have shrunk."""
    step = sizes()[0] if n_variables <= sizes()[1] else sizes()[1]
    return min(wanted, -(-n_variables // step) * step)


def fits_whole(n_variables: int) -> bool:
    """Whether a problem is its own working set."""
    return n_variables <= (1280 if on_cpu() else 2048)


def choose(
    dual: Dual, state: State, neg_grad: Float[AnyArray, " v"], tol: AnyArray
) -> Int[AnyArray, " q"]:
    """The last working set's free variables, and violators in each direction.

    Where classes overlap, the worst violators lie close together, and a solution for them alone
    overshoots. So the worst one is joined by an even spread of the others, which saves most of
    the rounds. Where most support vectors are free, the worst ones serve best.

    Each half of a working set lists its older variables first, and they leave if too many are free.
    """
    xp, axis, variables, last = dual.xp, dual.axis, state.variables, state.working_set
    size, free = len(last), dual.free(variables)
    kept = shards.take(free, last, axis).reshape(2, -1)
    room = size // 4 if size <= 512 else 3 * size // 8
    kept &= xp.cumsum(kept[:, ::-1], axis=1, dtype=np.int32)[:, ::-1] <= room
    kept = xp.where(kept, shards.local(last, len(dual), axis).reshape(2, -1), len(dual))
    # Kept variables get descending scores above any violation, so they stay in order.
    huge = float(np.finfo(np.float32).max)
    priority = huge * (1 - np.arange(size // 2, dtype=np.float32) / size)
    reduced = dual.reduced(variables, neg_grad).astype(np.float32)
    # Multiples of the golden ratio, in 32-bit fixed point, spread evenly and have no period.
    turn = state.rounds.astype(np.uint32) * np.uint32(size)
    spread = (xp.arange(len(dual), dtype=np.uint32) + turn) * np.uint32(2654435769)
    spread = 1 - spread.astype(np.float32) * 2.0**-33
    counts = shards.total((free.sum(), (variables != 0).sum()), axis)
    share = (counts[0].astype(np.float32) / xp.maximum(counts[1], 1).astype(np.float32)) ** 2
    cap = xp.maximum(_CAP, share) * state.violation.astype(np.float32)
    cap = xp.maximum(cap, xp.asarray(tol, np.float32)) * spread

    def best(movable: AnyArray, scores: AnyArray, keep: AnyArray, skip: AnyArray) -> AnyArray:
        scores = xp.where(movable, scores, -huge * spread)
        scores = shards.put(xp.minimum(scores, cap), scores.argmax(), huge / 4)
        scores = shards.put(shards.put(scores, keep, priority), skip, -np.inf)
        return shards.top(scores, size // 2, axis)

    rising = best(variables < dual.upper, reduced, kept[0], kept[1])
    falling = best(variables > dual.lower, -reduced, kept[1], shards.local(rising, len(dual), axis))
    return xp.concatenate([rising, falling])


class Subproblem(NamedTuple):
    """What a method is given beside a working set's matrix.

    Attributes:
        neg_grad: The negative gradient at `point`, less the offsets.
        limit: The most steps, or for ADMM the damping.
    """

    dual: Dual
    point: Float[AnyArray, "*t q"]
    neg_grad: Float[AnyArray, "*t q"]
    tol: Float[AnyArray, "*t"]
    limit: AnyArray


class Descent(NamedTuple):
    """Where a method ended.

    Attributes:
        scale: Each variable's own curvature.
        kernel_rms: As in `State`.
    """

    point: Float[AnyArray, "*t q"]
    neg_grad: Float[AnyArray, "*t q"]
    scale: Float[AnyArray, "*t q"]
    kernel_rms: Float[AnyArray, "*t"]
    steps: Int[AnyArray, "*t"]


Method: TypeAlias = Callable[[Float[Array, "q q"], Subproblem], Descent]


def has_smo(dual: Dual) -> bool:
    """Whether SMO can solve it alone. That needs a sum to keep, and a CPU."""
    return dual.n_groups > 0 and on_cpu()


def solve(
    run: Callable[[Method, AnyArray, Subproblem, Descent], Descent],
    dual: Dual,
    start: Float[AnyArray, "*t q"],
    neg_grad: Float[AnyArray, "*t q"],
    tol: Float[AnyArray, "*t"],
    subsolver: Subsolver | None,
    whole: bool,
) -> tuple[Descent, Subsolver | None]:
    """Better variables with the sums of `start`, and how to solve the next working set.

    Args:
        run: `run(method, needed, problem, before)` calls a method with the working set's matrix.
            Where it is not `needed`, it may give `before` instead.
        tol: The tolerance of the whole problem.
        subsolver: None asks for projected gradient alone.
    """
    xp, violation = dual.xp, dual.violation(start, neg_grad)
    goal = xp.maximum(tol / 2, (_SHARE_IF_WHOLE if whole else _SHARE) * violation)
    neg_grad, no_steps = dual.reduced(start, neg_grad), xp.zeros(violation.shape, np.int32)
    found, crawled = Descent(start, neg_grad, start, violation * np.nan, no_steps), no_steps > 0

    def advanced(method: Method, needed: AnyArray, limit: AnyArray, dual: Dual = dual) -> Descent:
        problem = Subproblem(dual, found.point, found.neg_grad, goal, limit)
        return run(method, needed, problem, found)

    if subsolver is not None:
        curvature, accelerator = subsolver
        floored = xp.maximum(curvature, 100 * float(np.finfo(start.dtype).eps))
        found = advanced(by_admm, accelerator == ADMM, _DAMPING * floored)
        steps = xp.asarray(_SMO_STEPS, np.int32)[accelerator] * np.int32(len(dual))
        if has_smo(dual):
            found = advanced(by_smo, accelerator != NONE, steps)
            crawled = (found.steps >= steps) & (accelerator == SMO)
        elif on_cpu():
            # Without an intercept, the sum of the variables is the direction of most curvature.
            # After ADMM, gradient steps correct that sum, and SMO then solves with it fixed.
            after = (accelerator == ADMM).astype(np.int32)
            held = dataclasses.replace(dual, totals=xp.zeros_like(start[..., :1]))
            found = advanced(by_projected_gradient, after > 0, after * _STEPS_AFTER_ACCELERATOR)
            found = advanced(by_smo, after > 0, after * steps, held)
    accelerated = (found.point != start).any(axis=-1)
    steps = xp.where(accelerated, _STEPS_AFTER_ACCELERATOR, _STEPS).astype(np.int32)
    # Projected gradient's stopping test. As long as it passes here, that method is never compiled.
    met = (dual.violation(found.point, found.neg_grad) <= goal) & ~xp.isnan(found.kernel_rms)
    found = advanced(by_projected_gradient, ~met | (not dual.n_groups), steps)
    if subsolver is None:
        return found, None

    # The objective's first and second derivative along the change decide on the next method.
    move = found.point - start
    terms = [move * neg_grad, move * (neg_grad - found.neg_grad), move * move * found.scale]
    slope, second, length = xp.stack(terms).sum(axis=-1)
    # An accelerator that has not settled can end uphill. Its steps are dropped, and damped more.
    uphill = (slope < second / 2) & accelerated
    curvature = xp.where(length > 0, xp.abs(second) / length, curvature)
    # A damping that follows one change alone would swing by orders of magnitude.
    steady = xp.clip(curvature, floored / 10, 10 * floored)
    curvature = xp.where(accelerator == ADMM, steady, curvature)
    curvature = xp.where(uphill, 10 * floored, curvature)
    crawled = crawled if has_smo(dual) else found.steps >= _CRAWL
    hard = ((accelerator == ADMM) | crawled | uphill) & (curvature < _FLAT)
    accelerator = xp.where(hard, ADMM, xp.where(uphill, NONE, SMO)).astype(np.int32)
    found = found._replace(
        point=xp.where(uphill[..., None], start, found.point),
        neg_grad=xp.where(uphill[..., None], neg_grad, found.neg_grad),
    )
    return found, Subsolver(curvature, accelerator)


def by_admm(matrix: Float[Array, "q q"], problem: Subproblem) -> Descent:
    dual, start, neg_grad, tol, damping = problem
    scales = _Scales.of(matrix, dual)
    point = admm(matrix, scales.each, dual, start, neg_grad, damping, _SLACK * tol)
    point = jnp.where(jnp.isfinite(point).all(), point, start)
    return scales.ended(point, neg_grad - product(matrix, point - start), jnp.int32(0))


def by_smo(matrix: Float[Array, "q q"], problem: Subproblem) -> Descent:
    scales, start = _Scales.of(matrix, problem.dual), problem.point
    point, steps = smo(matrix, scales.unit, *problem)
    return scales.ended(point, problem.neg_grad - product(matrix, point - start), steps)


def by_projected_gradient(matrix: Float[Array, "q q"], problem: Subproblem) -> Descent:
    scales = _Scales.of(matrix, problem.dual)
    return scales.ended(*projected_gradient(matrix, scales.each, *problem))


class _Scales(NamedTuple):
    """The scales of a matrix's entries, estimated from a few rows that are no outliers.

    Attributes:
        each: Each variable's own curvature. Where the sums are fixed, that is its squared distance
            from the rows' mean in feature space.
        unit: A typical value of `each`.
    """

    each: Float[Array, " q"]
    unit: Float[Array, ""]
    rows: Int[Array, " k"]
    sample: Float[Array, "k q"]
    diagonal: Float[Array, " q"]

    @classmethod
    def of(cls, matrix: Float[Array, "q q"], dual: Dual) -> Self:
        diagonal, dtype = jnp.diagonal(matrix).astype(dual.linear.dtype), dual.linear.dtype
        some = np.int32(np.arange(1, 1 + _CANDIDATES) * (5**0.5 - 1) / 2 % 1 * len(matrix))
        sizes = jnp.where(dual.lower < dual.upper, jnp.abs(diagonal), jnp.inf)[some]
        rows = jnp.asarray(some)[lax.top_k(-sizes.astype(jnp.float32), _SAMPLE)[1]]
        sample, each = matrix[rows].astype(dtype), diagonal
        if dual.n_groups:
            means = sample.mean(axis=0)
            each = each - 2 * means + means[rows].mean()
        unit = jnp.abs(each[rows]).mean()
        unit = jnp.where(unit > 0, unit, jnp.where(each.any(), jnp.abs(each).mean(), 1))
        return cls(jnp.abs(each) + 0.1 * unit, unit, rows, sample, diagonal)

    def ended(self, point: Array, neg_grad: Array, steps: Array) -> Descent:
        """A method's result. Only the support vectors count in its `kernel_rms`."""
        own = self.rows[:, None] == jnp.arange(len(point), dtype=np.int32)[None, :]
        squares = jnp.mean(jnp.where(own, 0, self.sample / self.unit) ** 2, axis=0)
        # The diagonal is weighted by the coefficient, which is tiny for an outlying row.
        share = jnp.abs(point) / jnp.abs(point).max()
        squares += (share * self.diagonal / self.unit) ** 2 / len(point)
        size = jnp.where(point != 0, squares, 1 / len(point)).max()
        size = self.unit * jnp.sqrt(size)
        # Any entry of the matrix that is not finite has spread to the gradient.
        size = jnp.where(jnp.isfinite(size + neg_grad.sum()), size, jnp.nan)
        return Descent(point, neg_grad, self.each, size, steps)


class Progress(NamedTuple):
    """The state of a solve between two rounds."""

    rounds: int
    violation: float
    n_free: int
    n_support: int
    curvature: float


@dataclasses.dataclass
class Growth:
    """Working sets grow when progress is slow and more variables are free than one holds.

    Such a problem is badly conditioned across working sets, and no work inside a small one helps.
    Every choice follows from counts, never from a clock, so a fit gives the same result each time.
    """

    tol: float
    first: int
    _since: Progress | None = None

    def __post_init__(self) -> None:
        self.size = self.first

    def observe(self, now: Progress) -> None:
        """Choose the size of the next working sets."""
        before = self._since
        # The violation cannot fall before every free variable has had its turn.
        if before and (now.rounds - before.rounds) * self.size < max(2 * now.n_free, _WINDOW):
            return
        self._since, needed = now, _HELD * now.n_free + _SPARE

        def holding(count: float) -> int:
            return next((size for size in sizes() if size >= max(count, self.first)), sizes()[-1])

        if before and now.rounds * self.first >= _FIRST_GROWTH and self._is_slow(before, now):
            self.size = max(self.size, holding(needed))
        self.size = min(self.size, holding(_ROOMY * needed))

    def _is_slow(self, before: Progress, now: Progress) -> bool:
        visits = (now.rounds - before.rounds) * self.size
        # While support vectors are still being found, the violation says nothing.
        if now.n_support - before.n_support > visits / 4 or now.curvature > _WELL_CONDITIONED:
            return False
        rate = math.log(before.violation / now.violation) / visits
        return math.log(now.violation / self.tol) > rate * _NEARLY_DONE
