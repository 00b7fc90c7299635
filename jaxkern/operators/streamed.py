"""The kernel between many rows and a few columns, such as landmarks. Use it with float64 enabled.

Rows are read as their tile is reached, so a mapped file is never copied whole.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from jaxkern.kernels.base import Kernel
from jaxkern.operators.tiles import (
    Prepared,
    RowSource,
    Unprepared,
    in_turn,
    tile_product,
    tile_values,
)
from jaxkern.runtime.arrays import pad, padded_rows, slices
from jaxkern.runtime.compiling import host_jit, on_cpu

# The most bytes of kernel values that a `product` keeps between its calls.
_KEPT_BYTES = 2**28


def streamed_height() -> int:
    """The rows of a tile that spans all the columns."""
    return 256 if on_cpu() else 16384


class Streamed:
    """The matrix `K` of a kernel between the rows of `X` and those of `Z`."""

    def __init__(self, kernel: Kernel, X: RowSource, Z: Float[np.ndarray, "m d"]) -> None:
        self.X, self.Z, self._height = X, Z, streamed_height()
        self._source = source = Prepared(kernel, Z, None)
        # Distances need their guard only where both points are far out, so the columns decide.
        fixed = source.kernel(True), source.points(np.arange(len(Z)), len(Z)), source.origin
        self._kernel, self._columns, self._origin = jax.device_put(fixed)

    def square(self) -> Self:
        """The matrix between the rows of `Z`."""
        own = copy.copy(self)
        own.X = self.Z
        return own

    def dense(self) -> Float[np.ndarray, "n m"]:
        """All its values."""
        values = np.empty((len(self.X), len(self.Z)))
        tiles = self.tiles(np.arange(len(values)))
        for span, tile in zip(slices(len(values), self._height), tiles, strict=True):
            values[span] = np.asarray(tile)[: span.stop - span.start]
        return values

    def tiles(self, rows: Int[np.ndarray, " k"]) -> Iterator[Float[Array, "h m"]]:
        """`K[rows]` in tiles, which stay on the device. The last is padded with repeats."""
        calls = (tile_values(self._kernel, each, self._columns) for each in self._read(rows))
        return in_turn(calls, lambda tile: tile.block_until_ready())

    def split(self, weights: Float[np.ndarray, " k *r"]) -> Iterator[Float[np.ndarray, " h *r"]]:
        """The weights of some rows, for each of their tiles. Those of the padding are zero."""
        return (pad(weights[span], self._height) for span in slices(len(weights), self._height))

    def product(
        self, rows: Int[np.ndarray, " k"], keep: bool = False
    ) -> Callable[[np.ndarray], np.ndarray]:
        """The function `coef ↦ K[rows] @ coef`. It may `keep` the tiles, if they are few enough."""
        fits = 8 * max(len(rows), self._height) * len(self.Z) <= _KEPT_BYTES
        kept = list(self.tiles(rows)) if keep and fits else None

        def times(coef: np.ndarray) -> np.ndarray:
            kernel, columns, coef = self._kernel, self._columns, jax.device_put(coef)
            if kept:
                parts = (_matmul(tile, coef) for tile in kept)
            else:
                parts = (tile_product(kernel, each, columns, coef) for each in self._read(rows))
            return np.concatenate(list(in_turn(parts, np.asarray)))[: len(rows)]

        return times

    def total(
        self, rows: Int[np.ndarray, " k"], weights: Float[np.ndarray, " k"]
    ) -> Float[np.ndarray, " m"]:
        """`weights @ K[rows]`."""
        tiles = zip(self._read(rows), self.split(weights), strict=True)
        parts = (tile_product(self._kernel, self._columns, *each) for each in tiles)
        return sum(in_turn(parts, np.asarray), np.zeros(len(self.Z)))

    def pullback(
        self, left: Float[np.ndarray, "n r"], right: Float[np.ndarray, "m r"], by_trace: float = 0.0
    ) -> Kernel:
        """The gradient in the kernel of `Σ left·(K @ right) + by_trace·trace(K)`."""
        rows = np.flatnonzero(left.any(axis=1) | bool(by_trace))
        diagonals = self.split(np.full(len(rows), by_trace))
        Z, right = jax.device_put((self.Z, right))
        tiles = (
            (self.X[some], Partial(_cotangent, part, right, some, diagonal), Z)
            for some, part, diagonal in zip(
                self._numbers(rows), self.split(left[rows]), diagonals, strict=True
            )
        )
        return self._source.pullback([tiles])

    def _numbers(self, rows: Int[np.ndarray, " k"]) -> Iterator[Int[np.ndarray, " h"]]:
        return (padded_rows(rows[span], self._height) for span in slices(len(rows), self._height))

    def _read(self, rows: Int[np.ndarray, " k"]) -> Iterator[Unprepared]:
        return (Unprepared(self.X[some], self._origin) for some in self._numbers(rows))


@host_jit()
def _matmul(tile: Array, coef: Array) -> Array:
    return jnp.matmul(tile, coef, precision="highest")


def _cotangent(left: Array, right: Array, rows: Array, diagonal: Array) -> Float[Array, "h m"]:
    """`left @ right.T`, plus `diagonal` where these `rows` cross the matrix's diagonal."""
    crosses = rows[:, None] == jnp.arange(len(right))[None, :]
    return jnp.matmul(left, right.T, precision="highest") + jnp.where(crosses, diagonal[:, None], 0)
