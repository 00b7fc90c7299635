"""ADMM, for a working set that is badly conditioned (Boyd and others, 2011).

A gradient step is as short as the largest eigenvalue demands, so at large C it crawls along flat
directions. A proximal step of length `1 / damping` solves with `K + damping·I` instead, and is
stable at any length. It alternates with the projection on the box, in the form of Douglas–Rachford
splitting. The matrix is factored once, after which a step costs about as much as a gradient step.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.runtime.compiling import on_cpu
from jaxkern.solver.arrays import dot
from jaxkern.solver.dual import Dual
from jaxkern.solver.projection import Bracket, project

# The factor of over-relaxation.
_RELAXATION = 1.7
# A variable that rests on its bound is damped this much more, which holds it there in fewer steps.
_RESTING = 1000.0
# Steps between two tests of convergence, and the most tests.
_STEPS, _TESTS = 60, 10
# The side of the largest matrix that LAPACK inverts on a CPU.
_TILE = 512


def admm(
    matrix: Float[Array, "q q"],
    scale: Float[Array, " q"],
    dual: Dual,
    start: Float[Array, " q"],
    neg_grad: Float[Array, " q"],
    damping: Array,
    tol: Array,
) -> Float[Array, " q"]:
    """A feasible point near the solution. It is NaN if the matrix is too indefinite.

    Args:
        scale: Each variable's own curvature, by which the damping is multiplied.
        neg_grad: Less the offsets.
        tol: How far the final projection may move the gradient. Later methods correct that.
    """
    resting = jnp.where(neg_grad > 0, dual.upper, dual.lower) == start
    unit = lax.rsqrt(scale * jnp.where(resting, jnp.minimum(_RESTING, 1 / damping).clip(1), 1))
    normals = jnp.where(dual.member, unit[None, :], 0)
    normals = normals * lax.rsqrt(jnp.sum(normals**2, axis=1, keepdims=True).clip(1e-30))
    identity = jnp.eye(len(start), dtype=matrix.dtype)
    scaled = along_planes(unit[:, None] * matrix * unit[None, :], normals)
    inverse = inverse_of(scaled / damping + identity)
    lower, upper = (dual.lower - start) / unit, (dual.upper - start) / unit
    push = unit * neg_grad / damping

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        boxed = jnp.clip(carry[0], lower, upper)
        target = push + 2 * boxed - carry[0]
        across = jnp.sum(
            normals * jnp.sum(normals * target[None, :], axis=1, keepdims=True), axis=0
        )
        apart = inverse(target) - across - boxed
        return carry[0] + _RELAXATION * apart, apart

    def some_steps(carry: tuple) -> tuple:
        iterate, apart = lax.fori_loop(0, _STEPS, step, (carry[0], carry[0]))
        # What the projection will cut off disturbs the gradient by about this much.
        cut = jnp.where((iterate <= lower) | (iterate >= upper), apart * unit * scale, 0)
        return iterate, jnp.abs(cut).max(), carry[2] + 1

    # The Douglas–Rachford iterate is the change from `start` plus the bounds' scaled multipliers.
    iterate = lax.while_loop(
        lambda carry: (carry[1] > tol) & (carry[2] < _TESTS),
        some_steps,
        (jnp.where(resting, push, 0), jnp.asarray(jnp.inf, start.dtype), 0),
    )[0]
    bracket = Bracket.near(jnp.zeros_like(dual.totals))
    return project(dual, start + unit * iterate, unit**2, start, bracket)[0]


def along_planes(matrix: Float[Array, "q q"], normals: Float[Array, "g q"]) -> Float[Array, "q q"]:
    """A symmetric matrix restricted to the vectors orthogonal to some orthonormal ones."""
    for normal in normals:
        column = dot(matrix, normal)
        column = column - normal * jnp.sum(normal * column) / 2
        matrix = matrix - jnp.outer(column, normal) - jnp.outer(normal, column)
    return matrix


class _Halves(NamedTuple):
    """A Cholesky factor in blocks, `[[first, 0], [link, second]]`. A leaf `L` is held as `L⁻ᵀ`."""

    first: "_Halves | Array"
    link: Array
    second: "_Halves | Array"


def inverse_of(matrix: Float[Array, "q q"]) -> Callable[[Float[Array, " q"]], Float[Array, " q"]]:
    """A function that solves with `matrix`. It gives NaN if that is not positive definite.

    LAPACK inverts a large matrix at a fraction of the speed of a matrix product. So it only gets
    the diagonal tiles of the Cholesky factor, and the rest is products.
    """
    factor = _factor(matrix)
    if isinstance(factor, _Halves):
        return lambda vector: _backward(factor, _forward(factor, vector))
    whole = dot(factor, factor.T)
    return lambda vector: dot(vector, whole)


def _factor(matrix: Float[Array, "q q"]) -> _Halves | Array:
    if len(matrix) <= _TILE or not on_cpu():
        # LAPACK stores by columns, so the transposes save copies.
        lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        return lax.linalg.triangular_solve(lower, identity.T, lower=True, left_side=True).T
    half = len(matrix) // 2
    first = _factor(matrix[:half, :half])
    link = _forward(first, matrix[half:, :half])
    return _Halves(first, link, _factor(matrix[half:, half:] - dot(link, link.T)))


def _forward(factor: _Halves | Array, rows: Float[Array, "*k q"]) -> Float[Array, "*k q"]:
    """The factor's inverse times each row."""
    if not isinstance(factor, _Halves):
        return dot(rows, factor)
    left, right = jnp.split(rows, [factor.link.shape[1]], axis=-1)
    left = _forward(factor.first, left)
    right = _forward(factor.second, right - dot(left, factor.link.T))
    return jnp.concatenate([left, right], axis=-1)


def _backward(factor: _Halves | Array, vector: Float[Array, " q"]) -> Float[Array, " q"]:
    """The transpose of the factor's inverse times a vector."""
    if not isinstance(factor, _Halves):
        return dot(factor, vector)
    left, right = jnp.split(vector, [factor.link.shape[1]])
    right = _backward(factor.second, right)
    return jnp.concatenate([_backward(factor.first, left - dot(right, factor.link)), right])
