"""Implicit gradient steps and projections in turn, for a block that is badly conditioned.

An explicit step is as short as the stiffest direction demands, so at large C it crawls along the
flat ones. An implicit step of length `1 / damping` solves with `K + damping·I` instead, and is
stable at any length. Alternating it with the projection on the box is Douglas–Rachford splitting.
The inverse is formed once, after which a step costs one product, like an explicit one.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.solver.arrays import dot
from jaxkern.solver.dual import Dual
from jaxkern.solver.projection import project

_RELAXATION = 1.7


def implicit_steps(
    matrix: Float[Array, "q q"],
    scale: Float[Array, " q"],
    dual: Dual,
    start: Float[Array, " q"],
    pull: Float[Array, " q"],
    damping: Array,
    steps: int,
    dtype: Any,
) -> Float[Array, " q"]:
    """A feasible point near the block's solution. It is NaN if the matrix is too indefinite.

    Args:
        scale: Each variable's own curvature, by which the damping is multiplied.
        pull: Less the offsets.
        dtype: That of the repeated product, whose rounding only follows the size of each change.
    """
    unit = lax.rsqrt(scale)
    normals = jnp.where(dual.member, unit[None, :], 0)
    normals = normals * lax.rsqrt(jnp.sum(normals**2, axis=1, keepdims=True).clip(1e-30))
    identity = jnp.eye(len(start), dtype=matrix.dtype)
    scaled = along_planes(unit[:, None] * matrix * unit[None, :], normals)
    factor = lax.linalg.cholesky(scaled / damping + identity, symmetrize_input=False)
    half = lax.linalg.triangular_solve(factor, identity, lower=True, left_side=True)
    # The first step's push is far larger than its result, so it needs full precision.
    lower, upper = (dual.lower - start) / unit, (dual.upper - start) / unit
    push = unit * pull / damping
    held = jnp.where(jnp.where(push > 0, upper, lower) == 0, push, 0)
    first = dot(dot(half, push - held), half) - dot(dot(normals, push - held), normals)
    half, low_normals = half.astype(dtype), normals.astype(dtype)
    inverse = dot(half.T, half) - dot(low_normals.T, low_normals)

    def step(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shadow, boxed, smooth = carry
        moved = shadow + _RELAXATION * (smooth - boxed)
        clipped = jnp.clip(moved, lower, upper)
        change = 2 * (clipped - boxed) - (moved - shadow)
        return moved, clipped, smooth + dot(inverse, change.astype(dtype))

    shadow = lax.fori_loop(0, steps, step, (held, jnp.zeros_like(held), first))[0]
    return project(dual, start + unit * shadow, unit**2, start, jnp.zeros_like(dual.totals))[0]


def along_planes(matrix: Float[Array, "q q"], normals: Float[Array, "g q"]) -> Float[Array, "q q"]:
    """A symmetric matrix restricted to the vectors orthogonal to some orthonormal ones."""
    for normal in normals:
        column = dot(matrix, normal)
        column = column - normal * jnp.sum(normal * column) / 2
        matrix = matrix - jnp.outer(column, normal) - jnp.outer(normal, column)
    return matrix
