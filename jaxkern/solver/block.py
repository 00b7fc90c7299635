"""Accelerated projected gradient on a block of variables whose kernel matrix is stored.

The step adapts to the curvature that it meets, and the momentum restarts when it points uphill
(O'Donoghue and Candès, 2015).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.solver.dual import Dual
from jaxkern.solver.projection import project


class _Iterate(NamedTuple):
    point: Array
    pull: Array
    last_point: Array
    last_pull: Array
    age: Array
    curvature: Array
    offsets: Array
    steps: Array


def solve_block(
    matrix: Float[Array, "q q"],
    dual: Dual,
    start: Float[Array, " q"],
    pull: Float[Array, " q"],
    tol: Array,
    max_steps: int,
) -> Float[Array, " q"]:
    """Variables with the sums of `start` that violate the conditions by at most `tol`."""
    scale = _scales(matrix, centred=len(dual.totals) > 0)

    def step(old: _Iterate) -> _Iterate:
        momentum = old.age / (old.age + 3)
        ahead = old.point + momentum * (old.point - old.last_point)
        ahead_pull = old.pull + momentum * (old.pull - old.last_pull)
        rate = 1 / (old.curvature * scale)
        point, offsets = project(dual, ahead + rate * ahead_pull, rate, start, old.offsets)
        pull = old.pull - jnp.matmul(matrix, point - old.point, precision="highest")
        move = point - ahead
        bend, length, uphill = jnp.stack(
            [move * (ahead_pull - pull), move * move * scale, move * (old.point - point) * scale]
        ).sum(axis=1)
        met = jnp.where(length > 0, bend / length, 0)
        accept = met <= old.curvature
        return _Iterate(
            jnp.where(accept, point, old.point),
            jnp.where(accept, pull, old.pull),
            jnp.where(accept, old.point, old.last_point),
            jnp.where(accept, old.pull, old.last_pull),
            jnp.where(accept, jnp.where(uphill > 0, 0, old.age + 1), old.age),
            jnp.where(
                accept, (0.9 * old.curvature).clip(1e-9), jnp.maximum(2 * old.curvature, met)
            ),
            offsets,
            old.steps + 1,
        )

    def unfinished(now: _Iterate) -> Array:
        return (dual.violation(now.point, now.pull) > tol) & (now.steps < max_steps)

    # Taking out the offsets keeps a large common pull from cancelling in every projection.
    pull = pull - dual.spread(dual.midpoints(start, pull))
    zero = jnp.zeros((), start.dtype)
    first = _Iterate(
        start, pull, start, pull, zero, zero + 1, jnp.zeros_like(dual.totals), jnp.int32(0)
    )
    return lax.while_loop(unfinished, step, first).point


def _scales(matrix: Float[Array, "q q"], centred: bool) -> Float[Array, " q"]:
    """Each variable's own curvature, so that one far row does not shorten every step."""
    diagonal = jnp.diagonal(matrix)
    if centred:
        means = matrix.mean(axis=1)
        diagonal = diagonal - 2 * means + means.mean()
    diagonal = jnp.abs(diagonal)
    diagonal = diagonal + 0.1 * diagonal.mean()
    return jnp.where(diagonal > 0, diagonal, 1)
