"""ADMM, for a working set that is badly conditioned (Boyd and others, 2011).

A gradient step is as short as the stiffest direction demands, so at large C it crawls along the
flat ones. A proximal step of length `1 / damping` solves with `K + damping·I` instead, and is
stable at any length. It alternates with the projection on the box, in the form of Douglas–Rachford
splitting. The matrix is factored once, after which a step costs about as much as a gradient step.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.solver.arrays import dot
from jaxkern.solver.dual import Dual
from jaxkern.solver.inverse import inverse_of
from jaxkern.solver.projection import Search, project

_RELAXATION = 1.7
# A variable that rests on its bound is damped this much more, which holds it there in fewer steps.
_RESTING = 1000.0
# Steps between two looks at the distance from feasibility, and the most looks.
_STEPS, _LOOKS = 60, 10


def admm(
    matrix: Float[Array, "q q"],
    scale: Float[Array, " q"],
    dual: Dual,
    start: Float[Array, " q"],
    pull: Float[Array, " q"],
    damping: Array,
    tol: Array,
) -> Float[Array, " q"]:
    """A feasible point near the solution. It is NaN if the matrix is too indefinite.

    Args:
        scale: Each variable's own curvature, by which the damping is multiplied.
        pull: Less the offsets.
        tol: The disturbance of the pull that may be left for later steps to mend.
    """
    resting = jnp.where(pull > 0, dual.upper, dual.lower) == start
    unit = lax.rsqrt(scale * jnp.where(resting, jnp.minimum(_RESTING, 1 / damping).clip(1), 1))
    normals = jnp.where(dual.member, unit[None, :], 0)
    normals = normals * lax.rsqrt(jnp.sum(normals**2, axis=1, keepdims=True).clip(1e-30))
    identity = jnp.eye(len(start), dtype=matrix.dtype)
    scaled = along_planes(unit[:, None] * matrix * unit[None, :], normals)
    inverse = inverse_of(scaled / damping + identity)
    lower, upper = (dual.lower - start) / unit, (dual.upper - start) / unit
    push = unit * pull / damping

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        boxed = jnp.clip(carry[0], lower, upper)
        target = push + 2 * boxed - carry[0]
        across = jnp.sum(
            normals * jnp.sum(normals * target[None, :], axis=1, keepdims=True), axis=0
        )
        apart = inverse(target) - across - boxed
        return carry[0] + _RELAXATION * apart, apart

    def some_steps(carry: tuple) -> tuple:
        shadow, apart = lax.fori_loop(0, _STEPS, step, (carry[0], carry[0]))
        # What the projection will cut off disturbs the pull by about this much.
        cut = jnp.where((shadow <= lower) | (shadow >= upper), apart * unit * scale, 0)
        return shadow, jnp.abs(cut).max(), carry[2] + 1

    # The iterate is the change plus, beyond the box, the force that a bound exerts.
    shadow = lax.while_loop(
        lambda carry: (carry[1] > tol) & (carry[2] < _LOOKS),
        some_steps,
        (jnp.where(resting, push, 0), jnp.asarray(jnp.inf, start.dtype), 0),
    )[0]
    search = Search.near(jnp.zeros_like(dual.totals))
    return project(dual, start + unit * shadow, unit**2, start, search)[0]


def along_planes(matrix: Float[Array, "q q"], normals: Float[Array, "g q"]) -> Float[Array, "q q"]:
    """A symmetric matrix restricted to the vectors orthogonal to some orthonormal ones."""
    for normal in normals:
        column = dot(matrix, normal)
        column = column - normal * jnp.sum(normal * column) / 2
        matrix = matrix - jnp.outer(column, normal) - jnp.outer(normal, column)
    return matrix
