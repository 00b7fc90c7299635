"""Accelerated projected gradient on a block of variables whose kernel matrix is stored.

The step adapts to the curvature that it meets, and the momentum restarts when it points uphill
(O'Donoghue and Candès, 2015). Where these explicit steps have crawled, an aid goes
before them: steps on pairs, and where those crawl too, implicit steps before both.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.solver.arrays import dot
from jaxkern.solver.dual import Dual
from jaxkern.solver.pairs import pair_steps
from jaxkern.solver.projection import project
from jaxkern.solver.splitting import implicit_steps
from jaxkern.solver.state import IMPLICIT, NONE, PAIRS, Terrain

# Above this curvature, relative to the diagonal, an inverse costs more than it saves.
_FLAT = 0.01
# The damping of implicit steps as a multiple of that curvature.
_DAMPING = 40.0
# Explicit steps quickly mend what implicit ones leave, up to this multiple of the tolerance.
_SLACK = 50.0
# Explicit steps: the most in a block, the most after an aid, and a count that calls for one.
_STEPS, _STEPS_AFTER_AID, _CRAWL = 300, 10, 100
# The most pair steps per variable with each aid. `PAIRS` gets the time of an inverse.
_PAIR_STEPS = {NONE: 0, IMPLICIT: 16, PAIRS: 40}


class Entries(NamedTuple):
    """A block's kernel matrix, in the form that explicit steps and pair steps read.

    Those steps are short enough for float32, which halves the memory that each one reads. Where the
    sums are fixed it is centred on one row first, which only moves the offsets.

    Attributes:
        matrix: In units of `unit`, so that it cannot overflow.
        scale: Each variable's own curvature, so that one far row does not shorten every step.
        size: The root mean square of a row of kernel values, at its largest.
    """

    matrix: Float[Array, "q q"]
    unit: Float[Array, ""]
    scale: Float[Array, " q"]
    size: Float[Array, ""]

    @classmethod
    def of(cls, values: Float[Array, "q q"], dual: Dual) -> Self:
        scale, shift = jnp.diagonal(values), jnp.zeros(len(values), values.dtype)
        if len(dual.totals):
            means = values.mean(axis=1)
            scale = scale - 2 * means + means.mean()
            # One far row can drag the mean so far that all the others would round to one point.
            centre = jnp.argmin(jnp.abs(scale))
            shift = values[centre] - values[centre, centre] / 2
        scale = jnp.abs(scale)
        scale = scale + 0.1 * scale.mean()
        scale = jnp.where(scale > 0, scale, 1)
        unit = scale.mean()
        size = unit * jnp.sqrt(jnp.mean((values * (1 / unit)) ** 2, axis=1).max())
        matrix = ((values - shift[:, None] - shift[None, :]) * (1 / unit)).astype(jnp.float32)
        return cls(matrix, *(part.astype(dual.linear.dtype) for part in (unit, scale, size)))

    def times(self, change: Float[Array, " q"]) -> Float[Array, " q"]:
        return dot((self.unit * change).astype(jnp.float32), self.matrix).astype(change.dtype)


class _Iterate(NamedTuple):
    point: Array
    pull: Array
    last_point: Array
    last_pull: Array
    age: Array
    stiffness: Array
    offsets: Array
    steps: Array


def solve_block(
    entries: Entries,
    exact: Callable[[], Float[Array, "q q"]],
    dual: Dual,
    start: Float[Array, " q"],
    pull: Float[Array, " q"],
    tol: Array,
    terrain: Terrain,
) -> tuple[Float[Array, " q"], Array, Terrain]:
    """Better variables with the sums of `start`, the fall in the pull, and the terrain.

    It stops at a violation of `tol`, or after a bounded number of steps. The fall is the one that
    `entries` lead it to expect, up to a constant.

    Args:
        exact: Gives the matrix in the dtype of the variables, for implicit steps.
        terrain: That of the last block.
    """
    # Taking out the offsets keeps a large common pull from cancelling in every projection.
    pull = pull - dual.spread(dual.midpoints(start, pull))
    floored = terrain.curvature.clip(100 * float(jnp.finfo(start.dtype).eps))
    has_pairs = len(dual.totals) > 0 and jax.default_backend() == "cpu"

    def leap() -> tuple[Array, Array]:
        matrix, damping = exact(), _DAMPING * floored
        point = implicit_steps(matrix, entries.scale, dual, start, pull, damping, _SLACK * tol)
        point = jnp.where(jnp.isfinite(point).all(), point, start)
        return point, pull - dot(matrix, point - start)

    hard = terrain.aid == IMPLICIT
    point, first_pull = lax.cond(hard, leap, lambda: (start, pull))
    if has_pairs:
        budget = len(start) * jnp.int32([_PAIR_STEPS[aid] for aid in range(3)])[terrain.aid]
        moved, count = pair_steps(
            entries.matrix, entries.unit, dual, point, first_pull, tol, budget
        )
        point, first_pull = moved, first_pull - entries.times(moved - point)
        hard |= (count >= budget) & (terrain.aid == PAIRS)
    aided = (point != start).any()
    zero, offsets = jnp.zeros((), start.dtype), jnp.zeros_like(dual.totals)
    steps = jnp.where(aided, _STEPS - _STEPS_AFTER_AID, 0).astype(jnp.int32)
    last = lax.while_loop(
        lambda now: (dual.violation(now.point, now.pull) > tol) & (now.steps < _STEPS),
        lambda old: _step(entries, dual, start, old),
        _Iterate(point, first_pull, point, first_pull, zero, zero + 1, offsets, steps),
    )
    move = last.point - start
    terms = [move * pull, move * (pull - last.pull), move * move * entries.scale]
    slope, bend, length = jnp.stack(terms).sum(axis=1)
    # An aid that has not settled can end uphill. Its steps are dropped, and damped more.
    uphill = (slope < bend / 2) & aided
    met = jnp.where(length > 0, jnp.abs(bend) / length, terrain.curvature)
    met = jnp.where(uphill, 10 * floored, met)
    # An aid that did some work stays, since explicit steps have crawled here before.
    crawled = aided | (last.steps >= _CRAWL)
    inverts = (met < _FLAT) & (hard | uphill | crawled & (not has_pairs))
    aid = jnp.where(inverts, IMPLICIT, jnp.where(crawled & ~uphill & has_pairs, PAIRS, NONE))
    terrain = terrain._replace(curvature=met, aid=aid.astype(jnp.int32))
    return jnp.where(uphill, start, last.point), jnp.where(uphill, 0, pull - last.pull), terrain


def _step(entries: Entries, dual: Dual, start: Float[Array, " q"], old: _Iterate) -> _Iterate:
    scale, momentum = entries.scale, old.age / (old.age + 3)
    ahead = old.point + momentum * (old.point - old.last_point)
    ahead_pull = old.pull + momentum * (old.pull - old.last_pull)
    rate = 1 / (old.stiffness * scale)
    point, offsets = project(dual, ahead + rate * ahead_pull, rate, start, old.offsets)
    pull = old.pull - entries.times(point - old.point)
    move = point - ahead
    bend, length, uphill = jnp.stack(
        [move * (ahead_pull - pull), move * move * scale, move * (old.point - point) * scale]
    ).sum(axis=1)
    met = jnp.where(length > 0, bend / length, 0)
    accept = met <= old.stiffness
    stiffness = jnp.where(accept, 0.9 * old.stiffness, jnp.maximum(2 * old.stiffness, met))
    return _Iterate(
        jnp.where(accept, point, old.point),
        jnp.where(accept, pull, old.pull),
        jnp.where(accept, old.point, old.last_point),
        jnp.where(accept, old.pull, old.last_pull),
        jnp.where(accept, jnp.where(uphill > 0, 0, old.age + 1), old.age),
        stiffness.clip(1e-9),
        offsets,
        old.steps + 1,
    )
