"""A kernel matrix that is never stored: its blocks and products are computed on demand."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxkern.kernels.base import Kernel, Points
from jaxkern.kernels.distance import Centred
from jaxkern.kernels.gram import central_row
from jaxkern.kernels.parameters import resolve

# Columns per tile of a product.
TILE = 256


class KernelMatrix(eqx.Module):
    """The Gram matrix of a kernel over some prepared rows."""

    kernel: Kernel
    points: Points

    @classmethod
    def of(
        cls, kernel: Kernel, X: Float[Array, "n d"], origin: Float[Array, " d"] | None = None
    ) -> Self:
        """The matrix over `X`. Matrices that will meet in a product need the same `origin`."""
        kernel = resolve(kernel, X.dtype)
        return cls(kernel, kernel.prepare(X, central_row(X) if origin is None else origin))

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.points)[0])

    def take(self, rows: Int[Array, " k"]) -> Self:
        """The matrix over some of the rows."""
        taken = jax.tree.map(lambda leaf: jnp.take(leaf, rows, axis=0, mode="clip"), self.points)
        return type(self)(self.kernel, taken)

    def dense(self, other: Self | None = None) -> Float[Array, "n m"]:
        """All entries between these rows and those of `other`, by default the same rows."""
        return self.kernel.block(self.points, (self if other is None else other).points)

    def coarse(self) -> Self:
        """A float32 copy without the guard on distances, for a caller that checks its result.

        Rounding after `prepare` keeps points apart that float32 inputs would merge.
        """

        def lower(leaf: Any) -> Any:
            if isinstance(leaf, Centred):
                return Centred(lower(leaf.rows), lower(leaf.norms), guarded=False)
            return leaf.astype(jnp.float32) if eqx.is_inexact_array(leaf) else leaf

        return jax.tree.map(lower, self, is_leaf=lambda leaf: isinstance(leaf, Centred))

    def apply(self, columns: Self, vector: Float[Array, " m *k"]) -> Float[Array, " n *k"]:
        """One block, of these rows against `columns`, times a vector or a matrix."""
        block = self.dense(columns)
        weights = vector.astype(block.dtype)
        if vector.ndim > 1:
            return jnp.matmul(block, weights, precision="highest").astype(vector.dtype)
        # XLA fuses this with the kernel's profile, which it does not do for a matrix product.
        return jnp.sum(block * weights[None, :], axis=1).astype(vector.dtype)

    def times(
        self,
        vector: Float[Array, " m *k"],
        support: Bool[Array, " m"],
        columns: Self | None = None,
    ) -> Float[Array, " n *k"]:
        """The matrix, or its rows against `columns`, times a vector that is zero off `support`.

        The work follows the size of `support`, and the memory that of one tile, in reverse mode
        too.
        """
        columns = self if columns is None else columns
        tiles, used = pack(support, min(TILE, len(support)))

        @jax.checkpoint
        def product(tile: Array, used: Array) -> Array:
            def compute() -> Array:
                part = jnp.where(used.reshape(-1, *[1] * (vector.ndim - 1)), vector[tile], 0)
                return self.apply(columns.take(tile), part)

            return lax.cond(used[0], compute, lambda: zeros)

        zeros = jnp.zeros((len(self), *vector.shape[1:]), vector.dtype)
        return lax.scan(lambda total, x: (total + product(*x), None), zeros, (tiles, used))[0]


def pack(mask: Bool[Array, " m"], width: int) -> tuple[Int[Array, "t w"], Bool[Array, "t w"]]:
    """The positions where `mask` holds, moved to the front of tiles, and which slots they fill."""
    size = -(-len(mask) // width) * width
    order = jnp.argsort(~mask, stable=True).astype(jnp.int32)
    # Spare slots repeat the first position, whose kernel values are sure to be finite.
    used = jnp.arange(size) < mask.sum()
    order = jnp.where(used, jnp.pad(order, (0, size - len(mask))), order[0])
    return order.reshape(-1, width), used.reshape(-1, width)
