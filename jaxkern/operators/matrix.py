"""A kernel matrix in traced code. Unless it is small, its entries are computed on demand."""

import math
from collections.abc import Callable
from functools import partial
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxkern.kernels.base import Kernel, Points
from jaxkern.kernels.distance import in_any
from jaxkern.kernels.parameters import resolve
from jaxkern.kernels.points import central_row
from jaxkern.runtime.compiling import full_precision, on_cpu


def numbers_per_entry(kernel: Kernel, points: Points) -> int:
    """About how many intermediate numbers reverse mode stores for one kernel value.

    A formula on pairs of points stores one per feature. A kernel with its own `block` does not.
    """
    pairwise = sum(node.pairwise for node in kernel.walk())
    return max(1, pairwise * max(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(points)))


def fitting_tile(height: int, width: int, entry_bytes: int) -> tuple[int, int]:
    """The shape of a tile, with its longer side halved until it fits a CPU's cache or a GPU.

    The limits leave room for a formula's intermediate arrays, which have the tile's size.
    """
    while height * width * entry_bytes > (2**24 if on_cpu() else 2**28) and height * width > 1:
        height, width = (height // 2, width) if height >= width else (height, width // 2)
    return height, width


class KernelMatrix(eqx.Module):
    """The Gram matrix of a kernel over some prepared rows.

    Attributes:
        values: Its entries, if they are stored.
    """

    kernel: Kernel
    points: Points
    values: Float[Array, "n n"] | None = None

    @classmethod
    @full_precision
    def of(
        cls, kernel: Kernel, X: Float[Array, "n d"], origin: Float[Array, " d"] | None = None
    ) -> Self:
        """The matrix over `X`. Matrices that will meet in a product need the same `origin`."""
        kernel = resolve(kernel, X.dtype)
        return cls(kernel, kernel.prepare(X, central_row(X) if origin is None else origin))

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.points)[0])

    def stored(self) -> Self:
        """This matrix with its entries computed once, for `dense` and `times`."""
        return type(self)(self.kernel, self.points, self.dense())

    def take(self, rows: Int[Array, " k"]) -> Self:
        """The matrix over some of the rows."""
        taken = jax.tree.map(lambda leaf: jnp.take(leaf, rows, axis=0, mode="clip"), self.points)
        return type(self)(self.kernel, taken)

    def window(self, start: Array | int, size: int) -> Self:
        """The matrix over consecutive rows."""
        taken = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), self.points)
        return type(self)(self.kernel, taken)

    @full_precision
    def dense(self, other: Self | None = None) -> Float[Array, "n m"]:
        """All entries between these rows and those of `other`, by default the same rows."""
        if other is None and self.values is not None:
            return self.values
        # JAX 0.10's quicker compiler uses no vector instructions where a result overwrites its
        # input, as the profile would overwrite the distances. Reversing the rows prevents that.
        turned = jax.tree.map(lambda leaf: leaf[::-1], self.points)
        return self.kernel.block(turned, (self if other is None else other).points)[::-1]

    @full_precision
    def apply(self, columns: Self, vector: Float[Array, " m *k"]) -> Float[Array, " n *k"]:
        """One block, of these rows against `columns`, times a vector or a matrix."""
        if vector.ndim > 1:
            block = self.dense(columns)
            return (block @ vector.astype(block.dtype)).astype(vector.dtype)
        block = self.kernel.block(self.points, columns.points)
        weights = vector.astype(block.dtype)
        # XLA fuses this with the kernel's profile, which it does not do for a matrix product.
        return jnp.sum(block * weights[None, :], axis=1).astype(vector.dtype)

    def times(
        self,
        vector: Float[Array, " m *k"],
        support: Bool[Array, " m"],
        columns: Self | None = None,
        wanted: Bool[Array, " n"] | None = None,
    ) -> Float[Array, " n *k"]:
        """The matrix, or its rows against `columns`, times a vector that is zero off `support`.

        Rows that are not `wanted` come out as zero. The work follows the sizes of `wanted` and
        `support`, and the memory that of one tile, in reverse mode too.
        """
        if columns is None and self.values is not None and vector.ndim == 1:
            outputs = jnp.where(support[None, :], self.values * vector[None, :], 0).sum(axis=1)
            return outputs if wanted is None else jnp.where(wanted, outputs, 0)
        columns = self if columns is None else columns
        entry_bytes = vector.dtype.itemsize * numbers_per_entry(self.kernel, self.points)
        height, width = fitting_tile(*((512, 256) if on_cpu() else (16384, 2048)), entry_bytes)
        trailing = vector.shape[1:]

        def keep(mask: Array, values: Array) -> Array:
            return jnp.where(mask.reshape(*mask.shape, *[1] * len(trailing)), values, 0)

        if wanted is None and len(self) <= height and len(columns) <= width // 2:
            # Columns off the support may not be finite, so one on the support replaces them.
            used = jnp.where(support, jnp.arange(len(columns)), support.argmax())
            return self.apply(columns.take(used), keep(support, vector))
        rows, needed = pack(jnp.ones(len(self), bool) if wanted is None else wanted, height)
        strips = self.take(rows).points
        zeros = jnp.zeros((*rows.shape, *trailing), vector.dtype)

        def one_column(tile: Array, used: Array) -> Array:
            right, part = columns.take(tile), keep(used, vector[tile])

            def one_tile(points: Points) -> Array:
                return type(self)(self.kernel, points).apply(right, part)

            return lax.map(lambda x: _when(x[1], one_tile, zeros[0], x[0]), (strips, needed[:, 0]))

        def add_column(total: Array, x: tuple[Array, Array]) -> tuple[Array, None]:
            return total + _when(x[1][0], one_column, zeros, *x), None

        total = lax.scan(add_column, zeros, pack(support, width))[0]
        return jnp.zeros((len(self), *trailing), vector.dtype).at[rows].add(keep(needed, total))


@full_precision
def diagonal(kernel: Kernel, X: Float[Array, "n d"]) -> Float[Array, " n"]:
    """The kernel between each row and itself."""
    return jax.vmap(resolve(kernel, X.dtype).evaluate)(X, X)


def _when(
    condition: Array, compute: Callable[..., Array], otherwise: Array, *args: PyTree
) -> Array:
    """`compute(*args)` if `condition`, and else zeros in the shape of `otherwise`.

    Under `vmap` the whole batch computes if any member must, so the caller masks the result.
    Reverse mode recomputes it, and so stores no tile.
    """

    @partial(jax.checkpoint, prevent_cse=False)
    def run(condition: Array, *args: PyTree) -> Array:
        return lax.cond(condition, compute, lambda *_: jnp.zeros_like(otherwise), *args)

    return run(in_any(condition), *args)


def pack(mask: Bool[Array, " m"], width: int) -> tuple[Int[Array, "t w"], Bool[Array, "t w"]]:
    """The positions where `mask` holds, moved to the front of tiles, and which slots they fill."""
    width = min(width, len(mask))
    size = -(-len(mask) // width) * width
    # `top_k` keeps ties in order, and compiles and runs faster than a sort.
    order = lax.top_k(mask.astype(jnp.float32), len(mask))[1]
    # Spare slots repeat the first position, whose kernel values are sure to be finite.
    used = jnp.arange(size) < mask.sum()
    order = jnp.where(used, jnp.pad(order, (0, size - len(mask))), order[0])
    return order.reshape(-1, width), used.reshape(-1, width)
