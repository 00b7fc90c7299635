"""Sequential minimal optimisation (SMO) of a working set: steps along two coordinates at a time.

A gradient step is limited by the matrix's largest eigenvalue. A step on a pair is limited only by
that pair's own curvature, and reads two rows of the matrix. The pair is the one that gains
most with the worst violator: the second-order selection of Fan, Chen and Lin (2005). The steps run
in strict sequence, so they suit a CPU only.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool, Float, Int

from jaxkern.solver.arrays import at
from jaxkern.solver.dual import Dual

# Over-relaxation saves a fifth of the steps of a long solve. It would slow a well conditioned one,
# so it starts only after one step per variable.
_RELAXATION = 1.5
# The share of the tolerance that is aimed at, which leaves room for float32's rounding.
_AIM = 0.9


def smo(
    matrix: Float[Array, "q q"],
    unit: Float[Array, ""],
    dual: Dual,
    start: Float[Array, " q"],
    neg_grad: Float[Array, " q"],
    tol: Array,
    budget: Array,
) -> tuple[Float[Array, " q"], Int[Array, ""]]:
    """A feasible point with a violation of about `tol`, unless the count of steps reaches `budget`.

    The gradient is kept in float32, which resolves four digits of it. The sums stay exact.

    Args:
        unit: The typical curvature of a variable.
        neg_grad: Less the offsets.
        budget: With zero, `start` comes back.
    """
    # Adding up the change alone rounds each variable once, however many steps it takes.
    lower, upper = dual.lower - start, dual.upper - start
    # In these units the steps stay within float32's range, whatever the size of the box.
    vectors = lower, upper, (neg_grad / tol).astype(jnp.float32), jnp.diagonal(matrix), dual.second
    change, steps = _steps(matrix, *vectors, (1 / unit).astype(matrix.dtype), tol / unit, budget)
    if jax.__version_info__ < (0, 11):
        # XLA then compiles the loop as one function, without a dispatch for each operation. That
        # rules out reductions over floats, which some versions hand to a library: see `_keys`.
        change = set_xla_metadata(change, xla_cpu_small_call="true", inlineable="false")
    point = jnp.clip(start + change, dual.lower, dual.upper)
    point = jnp.where(change >= upper, dual.upper, jnp.where(change <= lower, dual.lower, point))
    return jnp.where(jnp.isfinite(change).all(), point, start), steps


@jax.jit
def _steps(
    matrix: Float[Array, "q q"],
    lower: Float[Array, " q"],
    upper: Float[Array, " q"],
    neg_grad: Float[Array, " q"],
    diagonal: Float[Array, " q"],
    second: Bool[Array, " q"] | None,
    per_unit: Array,
    step_unit: Array,
    budget: Array,
) -> tuple[Float[Array, " q"], Int[Array, ""]]:
    # Curvature below this share of the diagonal is lost in rounding.
    diagonal = diagonal + 2 * float(jnp.finfo(matrix.dtype).eps) * jnp.abs(diagonal)
    positions, n_groups = jnp.arange(len(neg_grad), dtype=jnp.int32), 1 if second is None else 2
    mask = _position_bits(neg_grad)

    def scaled(values: Array) -> Array:
        return (values * per_unit).astype(jnp.float32)

    def step(carry: tuple) -> tuple:
        change, neg_grad, count, solved = carry
        turn = True if second is None else second == (count % 2 == 1)
        rises, falls = (change < upper) & turn, (change > lower) & turn
        keys, half = _keys(neg_grad, rises), -(-len(neg_grad) // 2)
        i = jnp.maximum(*_largest(keys[:half], keys[-half:])) & mask
        slopes = at(neg_grad, i) - neg_grad
        curvatures = jnp.abs(scaled(at(diagonal, i) + diagonal - 2 * at(matrix, i))) + 1e-30
        gains = slopes * jnp.abs(slopes) / curvatures
        j, lowest = (key & mask for key in _largest(_keys(gains, falls), _keys(slopes, falls)))
        curvature = jnp.abs(scaled(at(diagonal, i) + at(diagonal, j) - 2 * _entry(matrix, i, j)))
        factor = jnp.where(count < len(neg_grad), np.float32(1), _RELAXATION)
        length = factor * (at(neg_grad, i) - at(neg_grad, j)) / (curvature + 1e-30)
        room = jnp.minimum(at(upper, i) - at(change, i), at(change, j) - at(lower, j))
        violated = (at(neg_grad, i) - at(neg_grad, lowest) > _AIM) & at(rises, i) & at(falls, j)
        length = jnp.minimum(step_unit * length.astype(room.dtype), room).clip(0)
        length = jnp.where(violated, length, 0)
        change += jnp.where(positions == i, length, 0) - jnp.where(positions == j, length, 0)
        # A part that is common to a group's gradient only moves its offset, and would cost digits.
        fall = scaled(at(matrix, i) - at(matrix, j) - (_entry(matrix, i, i) - _entry(matrix, j, i)))
        neg_grad -= (
            jnp.where(turn, at(neg_grad, i), 0) + (length / step_unit).astype(neg_grad.dtype) * fall
        )
        return change, neg_grad, count + 1, jnp.where(violated, 0, solved + 1)

    change, _, count, _ = lax.while_loop(
        lambda carry: (carry[3] < n_groups) & (carry[2] < budget),
        step,
        (jnp.zeros_like(lower), neg_grad, jnp.int32(0), jnp.int32(0)),
    )
    return change, count


def _entry(matrix: Array, i: Array, j: Array) -> Array:
    return lax.dynamic_slice(matrix, (i, j), (1, 1), allow_negative_indices=False).reshape(())


def _keys(values: Float[Array, " q"], among: Array) -> Int[Array, " q"]:
    """Integer keys that sort like the values, with each one's position in its lowest bits.

    The largest of them is found with vector instructions, which XLA does not use for `argmax`.
    """
    bits = lax.bitcast_convert_type(jnp.where(among, values, -jnp.inf), jnp.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (ordered & ~_position_bits(values)) | jnp.arange(len(values), dtype=jnp.int32)


def _largest(first: Int[Array, " q"], second: Int[Array, " q"]) -> tuple[Array, Array]:
    """The largest of each of two arrays.

    XLA would split a reduction of one array into stages, which are four times slower.
    """
    least = np.int32(np.iinfo(np.int32).min)
    return lax.reduce((first, second), (least, least), lambda a, b: tuple(map(lax.max, a, b)), [0])


def _position_bits(values: Array) -> int:
    """The mask of the bits of a key that hold its position."""
    return (1 << (len(values) - 1).bit_length()) - 1
