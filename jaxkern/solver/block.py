"""Accelerated projected gradient on a block of variables whose kernel matrix is stored.

The step adapts to the curvature that it meets, and the momentum restarts when it points uphill
(O'Donoghue and Candès, 2015). Where the last block was nearly flat, implicit steps go first.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.solver.arrays import dot
from jaxkern.solver.dual import Dual
from jaxkern.solver.projection import project
from jaxkern.solver.splitting import implicit_steps

# Below this curvature, relative to the diagonal, explicit steps cost more than an inverse.
_FLAT = 0.01
# The damping of implicit steps as a multiple of that curvature.
_DAMPING = 40.0
# Explicit steps quickly mend what implicit ones leave, up to this multiple of the tolerance.
_SLACK = 50.0
_STEPS = 300
_QUICK = 200
_STEPS_AFTER_IMPLICIT = 30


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
    matrix: Float[Array, "q q"],
    dual: Dual,
    start: Float[Array, " q"],
    pull: Float[Array, " q"],
    tol: Array,
    curvature: Array,
) -> tuple[Float[Array, " q"], Array]:
    """Better variables with the sums of `start`, and the curvature along the way to them.

    It stops at a violation of `tol`, or after a bounded number of steps. `curvature` is that of the
    last block.
    """
    scale = _scales(matrix, centred=len(dual.totals) > 0)
    # Taking out the offsets keeps a large common pull from cancelling in every projection.
    pull = pull - dual.spread(dual.midpoints(start, pull))
    floored = curvature.clip(100 * float(jnp.finfo(start.dtype).eps))

    def leap() -> tuple[Array, Array, Array]:
        damping = _DAMPING * floored
        point = implicit_steps(matrix, scale, dual, start, pull, damping, _SLACK * tol)
        point = jnp.where(jnp.isfinite(point).all(), point, start)
        steps = jnp.where((point == start).all(), 0, _STEPS - _STEPS_AFTER_IMPLICIT)
        return point, pull - dot(matrix, point - start), steps.astype(jnp.int32)

    def step(old: _Iterate) -> _Iterate:
        momentum = old.age / (old.age + 3)
        ahead = old.point + momentum * (old.point - old.last_point)
        ahead_pull = old.pull + momentum * (old.pull - old.last_pull)
        rate = 1 / (old.stiffness * scale)
        point, offsets = project(dual, ahead + rate * ahead_pull, rate, start, old.offsets)
        pull = old.pull - dot(matrix, point - old.point)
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

    def unfinished(now: _Iterate) -> Array:
        return (dual.violation(now.point, now.pull) > tol) & (now.steps < _STEPS)

    point, first_pull, steps = lax.cond(
        curvature < _FLAT, leap, lambda: (start, pull, jnp.int32(0))
    )
    zero, offsets = jnp.zeros((), start.dtype), jnp.zeros_like(dual.totals)
    begun = _Iterate(point, first_pull, point, first_pull, zero, zero + 1, offsets, steps)
    last = lax.while_loop(unfinished, step, begun)
    move = last.point - start
    terms = [move * pull, move * (pull - last.pull), move * move * scale]
    slope, bend, length = jnp.stack(terms).sum(axis=1)
    # Implicit steps that have not settled can end uphill. They are dropped, and damped more.
    uphill = (slope < bend / 2) & (steps > 0)
    met = jnp.where(length > 0, jnp.abs(bend) / length, curvature)
    # In a small box explicit steps soon reach a bound, however flat the way.
    met = jnp.where(last.steps < _QUICK, met.clip(_FLAT), met)
    return jnp.where(uphill, start, last.point), jnp.where(uphill, 10 * floored, met)


def _scales(matrix: Float[Array, "q q"], centred: bool) -> Float[Array, " q"]:
    """Each variable's own curvature, so that one far row does not shorten every step."""
    diagonal = jnp.diagonal(matrix)
    if centred:
        means = matrix.mean(axis=1)
        diagonal = diagonal - 2 * means + means.mean()
    diagonal = jnp.abs(diagonal)
    diagonal = diagonal + 0.1 * diagonal.mean()
    return jnp.where(diagonal > 0, diagonal, 1)
