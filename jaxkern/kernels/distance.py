"""Blocks of inner products and squared distances, by the quickest way that is accurate.

Distances come from the expansion `‖x‖² + ‖z‖² − 2·x·z`, which is one matrix product but cancels
for rows far from the origin. A guard therefore switches to summing squared differences when the
rows' squared norms exceed `REACH`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float

from jaxkern.kernels.base import Points

# The expansion x² + z² − 2xz is wrong by about eps·x². These are the largest x², by size of the
# dtype in bytes, at which that stays near 1e-5 in float32 and 1e-11 in float64.
REACH = {4: 2.0**6, 8: 2.0**16}


@custom_vmap
def in_any(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """`condition`, or under `vmap` whether it holds anywhere in the batch.

    A `cond` on a batched condition runs both branches, and inside a custom derivative rule JAX
    cannot transpose it. So the branch for True must be right for the whole batch.
    """
    return condition


@in_any.def_vmap
def _over_batch(size: int, batched: list[bool], conditions: Array) -> tuple[Array, bool]:
    return in_any(conditions.any()), False


class Centred(eqx.Module):
    """Rows relative to an origin among them, with their squared norms.

    Attributes:
        raw: The rows as they were given. Centring and scaling can round a far row by more than its
            distance from a neighbour, so differences are those of the raw rows where they are kept.
        guarded: Whether distances switch to differences when the rows lie far from the origin.
            Only a caller that checks its result in another way turns this off.
        leeway: A factor on `REACH`. Only a caller that checks its result raises it.
        lifted: The rows with their norms and ones appended. One product with them gives squared
            distances, which saves a quarter of the time of a Gaussian block.
    """

    rows: Float[Array, "n d"]
    norms: Float[Array, " n"]
    raw: Float[Array, "n e"] | None = None
    guarded: bool = eqx.field(static=True, default=True)
    leeway: int = eqx.field(static=True, default=1)
    lifted: Float[Array, "n d+2"] | None = None

    @classmethod
    def of(cls, rows: Float[Array, "n d"], raw: Float[Array, "n e"]) -> Self:
        return cls(rows, jnp.sum(rows**2, axis=1), raw)


def centred_parts(points: Points) -> list[Centred]:
    """All the `Centred` rows in a pytree."""
    return [leaf for leaf in jax.tree.leaves(points, is_leaf=_is_centred) if _is_centred(leaf)]


def within_reach(points: Points) -> Bool[Array, ""]:
    """Whether all the `Centred` rows in a pytree are near enough to need no guard."""
    found = centred_parts(points)
    return jnp.all(jnp.array([x.norms.max() <= REACH[x.rows.dtype.itemsize] for x in found]))


def unguarded(points: Points, lift: bool = False) -> Points:
    """A pytree whose `Centred` rows always take the matrix product, which XLA fuses."""

    def change(leaf: object) -> object:
        if not _is_centred(leaf):
            return leaf
        rows, norms = leaf.rows, leaf.norms
        xp = rows.__array_namespace__()
        lifted = xp.column_stack([rows, norms, xp.ones_like(norms)]) if lift else None
        return Centred(rows, norms, guarded=False, lifted=lifted)

    return jax.tree.map(change, points, is_leaf=_is_centred)


def without_raw(points: Points) -> Points:
    """A pytree without the `raw` rows, in half the memory. The caller must check its result."""
    return _replaced(points, raw=None)


def lenient(points: Points) -> Points:
    """A pytree whose guard allows 16 times `REACH`. The caller must check its result."""
    return _replaced(points, leeway=16)


def _replaced(points: Points, **changes: Any) -> Points:
    def change(leaf: object) -> object:
        return dataclasses.replace(leaf, **changes) if _is_centred(leaf) else leaf

    return jax.tree.map(change, points, is_leaf=_is_centred)


def _is_centred(leaf: object) -> TypeGuard[Centred]:
    return isinstance(leaf, Centred)


def inner(A: Float[Array, "a d"], B: Float[Array, "b d"]) -> Float[Array, "a b"]:
    """All inner products, at full precision on every device."""
    return jnp.matmul(A, B.T, precision="highest")


def squared_distances(
    A: Centred, B: Centred, exactly: Callable[[Centred, Centred], Float[Array, "a b"]]
) -> Float[Array, "a b"]:
    """All squared distances, from one matrix product where that is accurate, or else `exactly`."""
    if not (A.guarded and B.guarded):
        return expanded_distances(A, B)
    # Cancellation harms only a close pair far from the origin, so both sets must reach far.
    reach = jnp.minimum(A.norms.max(initial=0), B.norms.max(initial=0))
    near = reach <= A.leeway * REACH[A.rows.dtype.itemsize]
    return lax.cond(in_any(~near), exactly, _by_expansion, A, B)


def expanded_distances(A: Centred, B: Centred) -> Float[Array, "a b"]:
    """All squared distances from one matrix product, without the guard."""
    if A.lifted is not None:
        partners = jnp.column_stack([-2 * B.rows, jnp.ones_like(B.norms), B.norms])
        return jnp.maximum(inner(A.lifted, partners), 0)
    return jnp.maximum(A.norms[:, None] + B.norms[None, :] + inner(A.rows, -2 * B.rows), 0)


def _by_expansion(A: Centred, B: Centred) -> Float[Array, "a b"]:
    squares = A.norms[:, None] + B.norms[None, :] - 2 * inner(A.rows, B.rows)
    # Clip at zero. `maximum` would halve the second derivative where two rows coincide.
    return squares - lax.stop_gradient(jnp.minimum(squares, 0))


def sum_over_differences(
    term: Callable[[Array], Array], A: Centred, B: Centred, scale: Float[Array, " d"]
) -> Float[Array, "a b"]:
    """`Σ term(scale·(a − b))` over the features of rows that were multiplied by `scale`."""
    if A.raw is None or B.raw is None:
        return fold(lambda total, a, b: total + term(a - b), 0, A.rows, B.rows)
    return fold(lambda total, a, b, s: total + term(s * (a - b)), 0, A.raw, B.raw, scale)


def fold(
    step: Callable[..., Array],
    start: float,
    A: Float[Array, "a d"],
    B: Float[Array, "b d"],
    *more: Float[Array, " d"],
) -> Float[Array, "a b"]:
    """Fold `total = step(total, a, b, *more)` over the features, for all pairs of rows at once.

    For a sum, reverse mode stores no a × b × d array.
    """

    @jax.checkpoint
    def visit(total: Array, feature: tuple[Array, ...]) -> tuple[Array, None]:
        a, b, *rest = feature
        return step(total, a[:, None], b[None, :], *rest), None

    @jax.checkpoint
    def run(*features: Array) -> Array:
        return lax.scan(visit, jnp.full((len(A), len(B)), start, A.dtype), features, unroll=8)[0]

    return run(A.T, B.T, *more)


def root(squares: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The square root, with its derivative at zero taken as zero."""
    zero = squares <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squares)))


def inverse_root(squares: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`1 / √squares`, with its value and its derivative at zero taken as zero."""
    zero = squares == 0
    return jnp.where(zero, 0, lax.rsqrt(jnp.where(zero, 1, squares)))
