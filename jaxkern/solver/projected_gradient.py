"""Accelerated projected gradient (FISTA) on a working set whose kernel matrix is stored.

The step size comes from backtracking, and the momentum restarts when it points uphill
(O'Donoghue and Candès, 2015).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxkern.runtime.compiling import on_cpu
from jaxkern.solver.arrays import dot
from jaxkern.solver.dual import Dual
from jaxkern.solver.projection import Bracket, project

# A GPU waits for the host whenever a loop tests its condition. So it takes _STRIDE steps between
# tests, each with _PROJECTION_STEPS for its projection. An unfinished one resumes in the next step.
_STRIDE, _PROJECTION_STEPS = 10, 4


class _Iterate(NamedTuple):
    point: Array
    neg_grad: Array
    last_point: Array
    last_neg_grad: Array
    age: Array
    lipschitz: Array
    bracket: Bracket
    steps: Array


def projected_gradient(
    matrix: Float[Array, "q q"],
    scale: Float[Array, " q"],
    dual: Dual,
    start: Float[Array, " q"],
    neg_grad: Float[Array, " q"],
    tol: Array,
    budget: Array,
) -> tuple[Float[Array, " q"], Float[Array, " q"], Int[Array, ""]]:
    """A point with the sums of `start`, its `neg_grad`, and the count of steps.

    It stops at a violation of `tol`, or when that count reaches `budget`.

    Args:
        scale: Each variable's own curvature, so that one far row does not shorten every step.
        neg_grad: Less the offsets, so that a large common part does not cancel in every projection.
    """

    def step(old: _Iterate) -> _Iterate:
        momentum = old.age / (old.age + 3)
        ahead = old.point + momentum * (old.point - old.last_point)
        ahead_neg_grad = old.neg_grad + momentum * (old.neg_grad - old.last_neg_grad)
        rate, limit = 1 / (old.lipschitz * scale), None if on_cpu() else _PROJECTION_STEPS
        point, bracket = project(
            dual, ahead + rate * ahead_neg_grad, rate, start, old.bracket, limit
        )
        neg_grad = old.neg_grad - product(matrix, point - old.point)
        move = point - ahead
        curvature, length, uphill = jnp.stack(
            [
                move * (ahead_neg_grad - neg_grad),
                move * move * scale,
                move * (old.point - point) * scale,
            ]
        ).sum(axis=1)
        met = jnp.where(length > 0, curvature / length, 0)
        accept = met <= old.lipschitz
        lipschitz = jnp.where(accept, 0.9 * old.lipschitz, jnp.maximum(2 * old.lipschitz, met))
        new = _Iterate(
            jnp.where(accept, point, old.point),
            jnp.where(accept, neg_grad, old.neg_grad),
            jnp.where(accept, old.point, old.last_point),
            jnp.where(accept, old.neg_grad, old.last_neg_grad),
            jnp.where(accept, jnp.where(uphill > 0, 0, old.age + 1), old.age),
            lipschitz.clip(1e-9),
            Bracket.near(bracket.multipliers),
            old.steps + 1,
        )
        if limit is None:
            return new
        unmoved = old._replace(bracket=bracket)
        return jax.tree.map(lambda a, b: jnp.where(bracket.done, a, b), new, unmoved)

    zero, bracket = jnp.zeros((), start.dtype), Bracket.near(jnp.zeros_like(dual.totals))
    last = lax.while_loop(
        lambda now: (dual.violation(now.point, now.neg_grad) > tol) & (now.steps < budget),
        step if on_cpu() else lambda now: lax.fori_loop(0, _STRIDE, lambda _, x: step(x), now),
        _Iterate(start, neg_grad, start, neg_grad, zero, zero + 1, bracket, jnp.int32(0)),
    )
    return last.point, last.neg_grad, last.steps


def product(matrix: Float[Array, "q q"], change: Float[Array, " q"]) -> Float[Array, " q"]:
    """The matrix times a vector, in the precision of the matrix."""
    return dot(change.astype(matrix.dtype), matrix).astype(change.dtype)
