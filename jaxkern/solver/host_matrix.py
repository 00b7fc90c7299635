"""A kernel matrix for callers in Python: NumPy in and out, one compiled call per tile.

Tiles have one shape, so nothing is compiled again for another number of rows, any subset of rows
costs only its own size, and Ctrl-C is heard between tiles. Use it with float64 enabled.
"""

import functools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.kernels.base import Kernel, Points
from jaxkern.kernels.distance import unguarded, within_reach
from jaxkern.kernels.matrix import KernelMatrix
from jaxkern.kernels.parameters import spread_shared
from jaxkern.solver.compiling import host_jit
from jaxkern.solver.threads import stop_if_cancelled


def _call_shape(n_rows: int) -> tuple[int, int]:
    """Rows and columns per call. A taller tile is faster, if there are rows to fill it."""
    side = 512 if jax.default_backend() == "cpu" else 4096
    return side * (1 if n_rows <= 3 * side else 4), side


class HostMatrix:
    """The Gram matrix of a kernel over the rows of `X`, with the methods of `KernelMatrix`."""

    def __init__(
        self, kernel: Kernel, X: Float[np.ndarray, "n d"], origin: np.ndarray | None = None
    ) -> None:
        self.kernel, self.X = jax.tree.map(_placed, spread_shared(kernel)), np.asarray(X)
        if origin is None:
            sample = self.X[:: 1 + len(X) // 256]
            origin = sample[np.argmin(np.sum((sample - sample.mean(axis=0)) ** 2, axis=1))]
        self.origin = origin

    def __len__(self) -> int:
        return len(self.X)

    @functools.cached_property
    def on_device(self) -> Any:
        """All rows, for compiled code."""
        return self.take(slice(None))

    def call(self, function: Any, *arguments: Any) -> Any:
        """Run a compiled function that is given `on_device`."""
        return function(*arguments)

    def take(self, rows: Int[np.ndarray, " k"] | slice) -> KernelMatrix:
        """Some rows on the device. Distances are guarded only if these rows need it."""
        points, far = self._points(rows)
        return KernelMatrix(self.kernel, points if far else unguarded(points))

    def _points(self, rows: Int[np.ndarray, " k"] | slice) -> tuple[Points, bool]:
        points, near = _prepare(self.kernel, self.X[rows], self.origin)
        return points, not near

    def times(
        self,
        vector: Float[np.ndarray, " m *k"],
        support: Bool[np.ndarray, " m"],
        columns: "HostMatrix | None" = None,
        wanted: Bool[np.ndarray, " n"] | None = None,
    ) -> Float[np.ndarray, " n *k"]:
        """As `KernelMatrix.times`. `columns` must have the same origin."""
        wanted = np.ones(len(self), bool) if wanted is None else wanted
        height, width = _call_shape(wanted.sum())
        outputs = np.zeros((len(self), *vector.shape[1:]))
        right = [
            (*(columns or self)._points(tile), _padded(vector, tile, count))
            for tile, count in _tiles(support, width)
        ]
        if not right:
            return outputs
        for tile, count in _tiles(wanted, height):
            stop_if_cancelled()
            left, far = self._points(tile)
            parts = [_apply(self.kernel, left, other, v, far and also) for other, also, v in right]
            outputs[tile[:count]] = sum(map(np.asarray, parts))[:count]  # type: ignore[index]
        return outputs

    def pullback(
        self,
        cotangent: Float[np.ndarray, " n"],
        vector: Float[np.ndarray, " n"],
        support: Bool[np.ndarray, " n"],
    ) -> tuple[Kernel, Float[np.ndarray, " n"]]:
        """The gradient of `cotangent · times(vector, support)` in the kernel and in `vector`.

        Arrays of the kernel that are no parameters come back as None.
        """
        height, width = _call_shape(0)
        tuned, rest = split_parameters(self.kernel)
        leaves, structure = jax.tree.flatten(tuned)
        totals, by_vector = [np.zeros(leaf.shape) for leaf in leaves], np.zeros(len(self))
        right = [
            (tile[:count], self._points(tile)[1], self.X[tile], _padded(vector, tile, count))
            for tile, count in _tiles(support, width)
        ]
        for tile, count in _tiles(cotangent != 0, height):
            stop_if_cancelled()
            far, rows, part = self._points(tile)[1], self.X[tile], _padded(cotangent, tile, count)
            found = [
                _pullback(tuned, rest, self.origin, rows, part, *side, far and also)
                for _, also, *side in right
            ]
            for (columns, *_), (by_kernel, by_part) in zip(right, found, strict=True):
                by_vector[columns] += np.asarray(by_part)[: len(columns)]
                totals = [a + np.asarray(b) for a, b in zip(totals, by_kernel, strict=True)]
        return jax.tree.unflatten(structure, totals), by_vector


def _placed(leaf: Any) -> Any:
    """A large array goes to the device once. For a small one that costs more than it saves."""
    return jax.device_put(leaf) if np.size(leaf) > 4096 else leaf


def split_parameters(kernel: Kernel) -> tuple[Kernel, Kernel]:
    """A kernel's parameters, and its other arrays, such as a precomputed matrix."""
    own = {id(p.value) for node in kernel.walk() for p in node.own_parameters().values()}
    return eqx.partition(kernel, lambda leaf: id(leaf) in own)


def _tiles(mask: Bool[np.ndarray, " n"], size: int) -> Iterator[tuple[Int[np.ndarray, " k"], int]]:
    """The positions where `mask` holds, in tiles filled up with repeats, and each one's count."""
    positions = np.flatnonzero(mask)
    for start in range(0, len(positions), size):
        count = min(size, len(positions) - start)
        yield positions[start + np.minimum(np.arange(size), count - 1)], count


def _padded(vector: np.ndarray, tile: np.ndarray, count: int) -> np.ndarray:
    part = vector[tile]
    part[count:] = 0
    return part


@host_jit()
def _prepare(kernel: Kernel, X: Array, origin: Array) -> tuple[Points, Array]:
    points = KernelMatrix.of(kernel, X, origin).points
    return points, within_reach(points)


@host_jit(4)
def _apply(kernel: Kernel, left: Points, right: Points, vector: Array, guard: bool) -> Array:
    sides = [KernelMatrix(kernel, points) for points in (left, right)]
    rows, columns = sides if guard else unguarded(sides)
    return rows.apply(columns, vector)


@host_jit(7)
def _pullback(
    tuned: Any, rest: Any, origin: Array, X: Array, left: Array, Z: Array, right: Array, guard: bool
) -> tuple[list[Array], Array]:
    def total(tuned: Any, right: Array) -> Array:
        sides = [KernelMatrix.of(eqx.combine(tuned, rest), rows, origin) for rows in (X, Z)]
        rows, columns = sides if guard else unguarded(sides)
        return jnp.sum(left * rows.apply(columns, right))

    by_kernel, by_vector = jax.grad(total, argnums=(0, 1))(tuned, right)
    return jax.tree.leaves(by_kernel), by_vector
