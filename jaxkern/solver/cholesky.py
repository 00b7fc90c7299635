"""A Cholesky solve whose size is a run-time value.

The matrix is built and factored tile by tile, so one compiled program serves every number of free
variables and does only the work that this number needs.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.compiling import on_cpu
from jaxkern.solver.arrays import dot


def tile_size() -> int:
    """The side of a tile: three fit a CPU core's cache, and one keeps a GPU busy."""
    return 128 if on_cpu() else 1024


def solve(
    tile: Callable[[Array, Array], Float[Array, "w w"]], target: Float[Array, "t w"], count: Array
) -> Float[Array, "t w"]:
    """Solve with the leading `count` × `count` tiles of a matrix. NaN if it is not definite.

    `tile(i, j)` is only called for `i ≥ j`.
    """
    n_tiles, width = target.shape

    def at(i: Array, j: Array) -> Array:
        return i * (i + 1) // 2 + j

    def divide(values: Array, triangle: Array, transposed: bool) -> Array:
        return lax.linalg.triangular_solve(triangle, values, lower=True, transpose_a=transposed)

    def factor_row(i: Array, factor: Array) -> Array:
        def factor_tile(j: Array, factor: Array) -> Array:
            rest = lax.fori_loop(
                0, j, lambda k, rest: rest - dot(factor[at(i, k)], factor[at(j, k)].T), tile(i, j)
            )
            done = lax.cond(
                i == j,
                lambda rest, _: lax.linalg.cholesky(rest, symmetrize_input=False),
                lambda rest, triangle: divide(rest, triangle, True),
                rest,
                factor[at(j, j)],
            )
            return factor.at[at(i, j)].set(done)

        return lax.fori_loop(0, i + 1, factor_tile, factor)

    empty = jnp.zeros((n_tiles * (n_tiles + 1) // 2, width, width), target.dtype)
    factor = lax.fori_loop(0, count, factor_row, empty)

    def forward(i: Array, x: Array) -> Array:
        rest = lax.fori_loop(0, i, lambda k, rest: rest - dot(factor[at(i, k)], x[k]), x[i])
        return x.at[i].set(divide(rest[None], factor[at(i, i)], True)[0])

    def backward(step: Array, x: Array) -> Array:
        i = count - 1 - step
        rest = lax.fori_loop(i + 1, count, lambda k, rest: rest - dot(x[k], factor[at(k, i)]), x[i])
        return x.at[i].set(divide(rest[None], factor[at(i, i)], False)[0])

    return lax.fori_loop(0, count, backward, lax.fori_loop(0, count, forward, target))
