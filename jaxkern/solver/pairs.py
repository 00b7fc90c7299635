"""Steps along two coordinates at a time, for a block on which explicit steps crawl.

A step on all variables is as short as the matrix's largest eigenvalue demands. One on a pair only
meets that pair's own curvature, and reads two rows of the matrix. The pair is the one that gains
most with the worst violator (Fan, Chen and Lin, 2005). The steps run in strict sequence, so they
suit a CPU only.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxkern.solver.dual import Dual

# Steps between two looks at the violation.
_STRIDE = 32
# Going past each pair's minimum saves a fifth of the steps, and more of the rounds.
_RELAXATION = 1.5
# Curvature below this share of the diagonal is lost in float32's rounding.
_FLOOR = 2e-7


def pair_steps(
    matrix: Float[Array, "q q"],
    unit: Float[Array, ""],
    dual: Dual,
    start: Float[Array, " q"],
    pull: Float[Array, " q"],
    tol: Array,
    budget: Array,
) -> tuple[Float[Array, " q"], Int[Array, ""]]:
    """A feasible point with a violation of about `tol`, unless the count of steps reaches `budget`.

    Args:
        matrix: In float32 and in units of `unit`. Its rounding leaves the sums exact.
        pull: Less the offsets.
        budget: With zero, `start` comes back.
    """
    # Adding up the change alone rounds each variable once, however many steps it takes.
    shifted = dataclasses.replace(dual, lower=dual.lower - start, upper=dual.upper - start)
    lower, upper, positions = shifted.lower, shifted.upper, jnp.arange(len(start), dtype=jnp.int32)
    # In these units the steps stay within float32's range, whatever the size of the box.
    pull, step_unit = (pull / tol).astype(matrix.dtype), tol / unit
    diagonal = jnp.diagonal(matrix)
    diagonal = diagonal + _FLOOR * jnp.abs(diagonal) + 1e-30

    def step(count: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        change, pull = carry
        rises, falls = change < upper, change > lower
        if dual.second is not None:
            turn = dual.second == (count % 2 == 1)
            rises, falls = rises & turn, falls & turn
        i = _position_of_largest(pull, rises)
        row = _at(matrix, i)
        slopes, bends = _at(pull, i) - pull, jnp.abs(_at(diagonal, i) + diagonal - 2 * row)
        j = _position_of_largest(slopes * jnp.abs(slopes) / bends, falls)
        bend = jnp.abs(_at(diagonal, i) + _at(diagonal, j) - 2 * _at(row, j))
        length = step_unit * (_RELAXATION * (_at(pull, i) - _at(pull, j)) / bend).astype(tol.dtype)
        room = jnp.minimum(_at(upper, i) - _at(change, i), _at(change, j) - _at(lower, j))
        if dual.second is not None:
            room = jnp.where(_at(dual.second, i) == _at(dual.second, j), room, 0)
        length = jnp.minimum(length, room).clip(0)
        change += jnp.where(positions == i, length, 0) - jnp.where(positions == j, length, 0)
        fall = (length / step_unit).astype(pull.dtype) * (row - _at(matrix, j))
        # Turned over for the reason that `KernelMatrix.dense` gives.
        return change, (pull[::-1] - fall[::-1])[::-1]

    (change, _), steps = lax.while_loop(
        lambda carry: (shifted.violation(*carry[0]) > 0.9) & (carry[1] < budget),
        lambda carry: (lax.fori_loop(0, _STRIDE, step, carry[0]), carry[1] + _STRIDE),
        ((jnp.zeros_like(start), pull), jnp.int32(0)),
    )
    point = jnp.clip(start + change, dual.lower, dual.upper)
    point = jnp.where(change >= upper, dual.upper, jnp.where(change <= lower, dual.lower, point))
    return jnp.where(jnp.isfinite(change).all(), point, start), steps


def _at(array: Array, position: Array) -> Array:
    return lax.dynamic_index_in_dim(array, position, keepdims=False, allow_negative_indices=False)


def _position_of_largest(values: Float[Array, " q"], among: Array) -> Int[Array, ""]:
    """`argmax`, to about four digits of the values.

    Each value's last bits give way to its position. The largest of those integers is found with
    vector instructions, which XLA does not use for `argmax`.
    """
    spare = (1 << (len(values) - 1).bit_length()) - 1
    bits = lax.bitcast_convert_type(jnp.where(among, values, -jnp.inf), jnp.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ((ordered & ~spare) | jnp.arange(len(values), dtype=jnp.int32)).max() & spare
