"""The kernel between rows and landmarks, a tile at a time, from Python with float64 enabled.

Rows are read as their tile is reached, and Ctrl-C is heard between tiles. No compiled program
depends on the number of rows.
"""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.distance import unguarded, within_reach
from jaxkern.kernels.parameters import spread_shared
from jaxkern.kernels.points import central_row
from jaxkern.machines.nystrom.newton import curvature, whitening
from jaxkern.machines.problems import Rows
from jaxkern.operators.matrix import KernelMatrix
from jaxkern.operators.tiled import split_parameters
from jaxkern.runtime.arrays import pad
from jaxkern.runtime.compiling import host_jit, on_cpu
from jaxkern.runtime.threads import stop_if_cancelled

# The most bytes of kernel values that one fit keeps between its steps.
BUDGET = 2**28
# Tiles that may be under way at once, which bounds their memory.
_AHEAD = 8


def tile_height() -> int:
    return 256 if on_cpu() else 16384


class LandmarkMatrix:
    """The features of the rows of `X`, as `newton` defines them.

    Attributes:
        gram: The landmarks' own Gram matrix.
        whiten, jitter: Its `whitening`.
    """

    def __init__(self, kernel: Kernel, X: Rows, landmarks: Float[np.ndarray, "m d"]) -> None:
        self.X, self.landmarks, self.height = X, landmarks, tile_height()
        self.kernel = jax.device_put(spread_shared(kernel))
        self._origin, columns, near = _prepare(self.kernel, landmarks)
        # Distances need their guard only between two points that are both far out.
        self._guard = not near
        self._fixed = columns if self._guard else unguarded(columns), self._origin
        own = self._blocks(np.arange(len(landmarks)), landmarks)
        self.gram = np.concatenate(list(own))[: len(landmarks)]
        self._whiten, jitter = _whitening(self.gram)
        self.whiten, self.jitter = np.asarray(self._whiten), float(jitter)

    def coefficients(self, point: Float[np.ndarray, " m+1"]) -> Float[np.ndarray, " m"]:
        return self.whiten @ point[:-1]

    def values(self, rows: Int[np.ndarray, " k"], keep: bool = False) -> Callable[..., np.ndarray]:
        """The function from a point to its values on `rows`. It may `keep` tiles within budget."""
        fits = 8 * max(len(rows), self.height) * len(self.landmarks) <= BUDGET
        kept = list(self._blocks(rows, self.X)) if keep and fits else None

        def times(point: np.ndarray) -> np.ndarray:
            coef, parts = jax.device_put(self.coefficients(point)), []
            for tile in kept or self._read(rows, self.X):
                parts.append(_times(tile, coef) if kept else _apply(*self._fixed, tile, coef))
                if len(parts) > _AHEAD:
                    parts[-_AHEAD] = np.asarray(parts[-_AHEAD])
            return np.concatenate(parts)[: len(rows)] + point[-1]

        return times

    def total(self, rows: Int[np.ndarray, " k"], weights: Float[np.ndarray, " k"]) -> np.ndarray:
        """The weighted sum of some rows' features."""
        summed = self._sum(
            _add_total,
            np.zeros(len(self.landmarks)),
            self._read(rows, self.X),
            weights,
            *self._fixed,
        )
        return np.append(np.asarray(summed) @ self.whiten, weights.sum())

    def curvature(self, rows: Int[np.ndarray, " k"], weights: Float[np.ndarray, " k"]) -> Any:
        """The weighted sum of their outer products."""
        zeros = np.zeros((len(self.landmarks) + 1,) * 2)
        return np.asarray(
            self._sum(_add_curvature, zeros, self._blocks(rows, self.X), weights, self._whiten)
        )

    def pullback(
        self,
        by_rows: Float[np.ndarray, "n 2"],
        by_landmarks: Float[np.ndarray, "m 2"],
        right: Float[np.ndarray, "m 2"],
        by_trace: float,
    ) -> Kernel:
        """The gradient of `Σ by_rows·(K @ right) + Σ by_landmarks·(gram @ right) + by_trace·trace`.

        Arrays of the kernel that are no parameters come back as None.
        """
        tuned, rest = split_parameters(self.kernel)
        leaves, structure = jax.tree.flatten(tuned)
        totals = [np.zeros(leaf.shape) for leaf in leaves]
        fixed = jax.device_put((self._origin, self.landmarks, right))
        for X, left, diagonal in (self.X, by_rows, 0.0), (self.landmarks, by_landmarks, by_trace):
            for tile in self._tiles(np.flatnonzero(left.any(axis=1) | bool(diagonal))):
                rows, part = X[pad(tile, self.height, tile[0])], pad(left[tile], self.height)
                place = pad(tile, self.height, -1)
                found = _pullback(tuned, rest, *fixed, rows, part, place, diagonal, self._guard)
                totals = [a + np.asarray(b) for a, b in zip(totals, found, strict=True)]
        return jax.tree.unflatten(structure, totals)

    def _tiles(self, values: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(values), self.height):
            stop_if_cancelled()
            yield values[start : start + self.height]

    def _read(self, rows: np.ndarray, X: Any) -> Iterator[np.ndarray]:
        return (X[pad(tile, self.height, tile[0])] for tile in self._tiles(rows))

    def _blocks(self, rows: np.ndarray, X: Any) -> Iterator[Array]:
        return (_block(*self._fixed, tile) for tile in self._read(rows, X))

    def _sum(self, add: Any, total: Any, tiles: Iterator, weights: np.ndarray, *more: Any) -> Any:
        for count, (tile, part) in enumerate(zip(tiles, self._tiles(weights), strict=True), 1):
            total = add(total, tile, pad(part, self.height), *more)
            if count % _AHEAD == 0:
                total.block_until_ready()
        return total


@host_jit()
def _prepare(kernel: Kernel, landmarks: Array) -> tuple[Array, KernelMatrix, Array]:
    origin = central_row(landmarks)
    columns = KernelMatrix.of(kernel, landmarks, origin)
    return origin, columns, within_reach(columns.points)


@host_jit()
def _block(columns: KernelMatrix, origin: Array, X: Array) -> Array:
    return KernelMatrix.of(columns.kernel, X, origin).dense(columns)


_whitening = host_jit()(whitening)


@host_jit()
def _times(block: Array, coef: Array) -> Array:
    return jnp.matmul(block, coef, precision="highest")


@host_jit()
def _apply(columns: KernelMatrix, origin: Array, X: Array, coef: Array) -> Array:
    # Fused with the kernel's profile, this is three times as fast as storing the block.
    return KernelMatrix.of(columns.kernel, X, origin).apply(columns, coef)


@host_jit()
def _add_total(
    total: Array, X: Array, weights: Array, columns: KernelMatrix, origin: Array
) -> Array:
    return total + columns.apply(KernelMatrix.of(columns.kernel, X, origin), weights)


@host_jit()
def _add_curvature(total: Array, block: Array, weights: Array, whiten: Array) -> Array:
    return total + curvature(block, whiten, weights)


@host_jit(9)
def _pullback(
    tuned: Any,
    rest: Any,
    origin: Array,
    landmarks: Array,
    right: Array,
    X: Array,
    left: Array,
    place: Array,
    diagonal: Array,
    guard: bool,
) -> list[Array]:
    cotangent = jnp.matmul(left, right.T, precision="highest")
    cotangent += jnp.where(place[:, None] == jnp.arange(len(right))[None, :], diagonal, 0)

    def total(tuned: Any) -> Array:
        kernel = eqx.combine(tuned, rest)
        rows, columns = (KernelMatrix.of(kernel, side, origin) for side in (X, landmarks))
        return jnp.sum(cotangent * rows.dense(columns if guard else unguarded(columns)))

    return jax.tree.leaves(jax.grad(total)(tuned))
