"""Blocks of inner products and squared distances."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

# The expansion x² + z² − 2xz is wrong by about eps·x². These are the largest x², by size of the
# dtype in bytes, at which that stays near 1e-5 in float32 and 1e-11 in float64.
_REACH = {4: 2.0**6, 8: 2.0**16}


class Centred(eqx.Module):
    """Rows relative to an origin among them, with their squared norms.

    Attributes:
        guarded: Whether distances switch to differences when the rows lie far from the origin.
            Only a caller that checks its result in another way turns this off.
        lifted: The rows with their norms and ones appended. One product with them gives squared
            distances, which saves a quarter of the time of a Gaussian block.
    """

    rows: Float[Array, "n d"]
    norms: Float[Array, " n"]
    guarded: bool = eqx.field(static=True, default=True)
    lifted: Float[Array, "n d+2"] | None = None


def centred_parts(points: Any) -> list[Centred]:
    """All the `Centred` rows in a pytree."""
    return [leaf for leaf in jax.tree.leaves(points, is_leaf=_is_centred) if _is_centred(leaf)]


def within_reach(points: Any) -> Bool[Array, ""]:
    """Whether all the `Centred` rows in a pytree are near enough to need no guard."""
    found = centred_parts(points)
    return jnp.all(jnp.array([x.norms.max() <= _REACH[x.rows.dtype.itemsize] for x in found]))


def unguarded(points: Any, lift: bool = False) -> Any:
    """A pytree whose `Centred` rows always take the matrix product, which XLA fuses."""

    def change(leaf: Any) -> Any:
        if not _is_centred(leaf):
            return leaf
        rows, norms = leaf.rows, leaf.norms
        lifted = jnp.column_stack([rows, norms, jnp.ones_like(norms)]) if lift else None
        return Centred(rows, norms, False, lifted)

    return jax.tree.map(change, points, is_leaf=_is_centred)


def _is_centred(leaf: Any) -> bool:
    return isinstance(leaf, Centred)


def inner(A: Float[Array, "a d"], B: Float[Array, "b d"]) -> Float[Array, "a b"]:
    """All inner products, at full precision on every device."""
    return jnp.matmul(A, B.T, precision="highest")


def squared_distances(A: Centred, B: Centred) -> Float[Array, "a b"]:
    """All squared distances, from one matrix product wherever that is accurate."""
    if A.lifted is not None:
        partners = jnp.column_stack([-2 * B.rows, jnp.ones_like(B.norms), B.norms])
        return jnp.maximum(inner(A.lifted, partners), 0)
    if not (A.guarded and B.guarded):
        return jnp.maximum(A.norms[:, None] + B.norms[None, :] + inner(A.rows, -2 * B.rows), 0)
    # A pair that is close together and far out needs a far row on both sides.
    reach = jnp.minimum(A.norms.max(initial=0), B.norms.max(initial=0))
    return lax.cond(reach <= _REACH[A.rows.dtype.itemsize], _by_expansion, by_differences, A, B)


def _by_expansion(A: Centred, B: Centred) -> Float[Array, "a b"]:
    squares = A.norms[:, None] + B.norms[None, :] - 2 * inner(A.rows, B.rows)
    # Unlike `maximum`, this keeps the whole second derivative where two rows coincide.
    return squares - lax.stop_gradient(jnp.minimum(squares, 0))


@jax.checkpoint
def by_differences(A: Centred, B: Centred) -> Float[Array, "a b"]:
    """All squared distances, without cancellation.

    Going feature by feature keeps reverse mode from storing an a × b × d array.
    """

    @jax.checkpoint
    def add_feature(total: Array, columns: tuple[Array, Array]) -> tuple[Array, None]:
        return total + (columns[0][:, None] - columns[1][None, :]) ** 2, None

    zeros = jnp.zeros((len(A.rows), len(B.rows)), A.rows.dtype)
    return lax.scan(add_feature, zeros, (A.rows.T, B.rows.T), unroll=8)[0]


def root(squares: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The square root, with its derivative at zero taken as zero."""
    zero = squares <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squares)))
