"""The inverse of a positive definite matrix, for many products with vectors.

LAPACK inverts a large matrix at a fraction of the speed of a matrix product. So it only gets the
diagonal tiles of the Cholesky factor, and the rest is products.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.compiling import on_cpu
from jaxkern.solver.arrays import dot

_TILE = 512


class _Halves(NamedTuple):
    """The factor `[[first, 0], [link, second]]`. A tile is held as its inverse's transpose."""

    first: "_Halves | Array"
    link: Array
    second: "_Halves | Array"


def inverse_of(matrix: Float[Array, "q q"]) -> Callable[[Float[Array, " q"]], Float[Array, " q"]]:
    """A function that solves with `matrix`. It gives NaN if that is not positive definite."""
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
    right = _forward(factor.second, right - jnp.inner(left, factor.link))
    return jnp.concatenate([left, right], axis=-1)


def _backward(factor: _Halves | Array, vector: Float[Array, " q"]) -> Float[Array, " q"]:
    """The transpose of the factor's inverse times a vector."""
    if not isinstance(factor, _Halves):
        return dot(factor, vector)
    left, right = jnp.split(vector, [factor.link.shape[1]])
    right = _backward(factor.second, right)
    return jnp.concatenate([_backward(factor.first, left - dot(right, factor.link)), right])
