"""Rows as a kernel has prepared them, held in NumPy and cut into tiles for compiled calls."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxkern.kernels.base import Kernel, Points
from jaxkern.kernels.distance import centred_parts, unguarded, within_reach
from jaxkern.kernels.parameters import spread_shared
from jaxkern.kernels.sparse_rows import SparseRows
from jaxkern.operators.matrix import KernelMatrix, fitting_tile, numbers_per_entry
from jaxkern.runtime.arrays import aligned_empty, joined, padded_rows, slices
from jaxkern.runtime.compiling import host_jit, on_cpu
from jaxkern.runtime.threads import stop_if_cancelled

# Squared sizes of a row, as the kernel sees it. Beyond the first its float32 values are always
# checked. Beyond the second its squared distances are wrong by a hundredth, and are not used.
_DOUBTFUL, _HOPELESS = 2.0**10, 2.0**16
# Tiles that may be under way at once.
_AHEAD = 8
# A product over many rows takes tiles of this many times the usual height.
_TALL = 4
# A kernel value that takes more multiplications than this is quicker to read than to compute.
_COSTLY = 200


class Prepared:
    """The rows of `X` as a kernel has prepared them, in NumPy, and the tiles that suit them.

    Attributes:
        side: That of a square tile.
        height, width: Those of a tile in a product with a vector.
    """

    def __init__(self, kernel: Kernel, X: Any, origin: np.ndarray | None) -> None:
        self._given, self.X, self._origin = kernel, X, origin
        self._kernels: dict[bool, Kernel] = {}

    @functools.cached_property
    def origin(self) -> np.ndarray:
        if self._origin is not None:
            return self._origin
        sample = self.X[:: 1 + len(self.X) // 256]
        centred = sample - sample.mean(axis=0)
        return sample[np.argmin(np.einsum("ij,ij->i", centred, centred))]

    def kernel(self, exact: bool) -> Kernel:
        if exact not in self._kernels:
            kernel = spread_shared(self._given)
            self._kernels[exact] = jax.tree.map(_placed, kernel if exact else _single(kernel))
        return self._kernels[exact]

    def points(self, rows: Int[np.ndarray, " k"], size: int, exact: bool = True) -> Points:
        """Some rows, filled up with repeats."""
        rows, (leaves, structure) = padded_rows(rows, size), self._exact if exact else self._rough
        taken = (aligned_empty((size, *leaf.shape[1:]), leaf.dtype) for leaf in leaves)
        return structure.unflatten(
            a.take(rows, 0, b, "clip") for a, b in zip(leaves, taken, strict=True)
        )

    @functools.cached_property
    def _shape(self) -> tuple[int, int]:
        """The side of a square tile, and the height of a strip, if an entry keeps one number."""
        n_rows, n_features = self.X.shape
        if n_rows <= 64 and n_features > 1024:
            return 64, 64
        if on_cpu() and isinstance(self._given, SparseRows) and n_rows > 512:
            # Each call first clears a look-up table with a line for every column.
            return 1024, 2048
        if on_cpu():
            return (256, 256) if n_rows <= 1536 else (512, 2048)
        return (512, 512) if n_rows <= 2048 else (2048, 16384)

    @functools.cached_property
    def _entry_bytes(self) -> int:
        return 8 * numbers_per_entry(self._given, self._exact[0])

    def fits(self, side: int, exact: bool = True) -> bool:
        """Whether a square tile can have this side."""
        return fitting_tile(side, side, self._entry_bytes // (1 if exact else 2)) == (side, side)

    @functools.cached_property
    def side(self) -> int:
        return fitting_tile(self._shape[0], self._shape[0], self._entry_bytes)[0]

    @functools.cached_property
    def width(self) -> int:
        return min(self.side, max(128, self.side // 4) if on_cpu() else 1024)

    @functools.cached_property
    def height(self) -> int:
        return self._shape[1] * self.side // self._shape[0]

    def strip_height(self, n_rows: float) -> int:
        """The height of the next tile of a product. Each call has a cost, and so has padding."""
        if n_rows <= 2 * self.side:
            return self.side
        tall = _TALL * self.height
        fits = fitting_tile(tall, self.width, self._entry_bytes)[0] == tall
        filled = self.height > self.side and n_rows > tall - self.height / 2
        return tall if fits and filled else self.height

    @functools.cached_property
    def _exact(self) -> tuple[list[np.ndarray], Any]:
        """Distances are guarded only if the rows need it."""
        kernel, size = self.kernel(True), self._shape[1]

        def tiles(guard: bool) -> Iterator[Any]:
            for span in slices(len(self.X), size):
                rows = aligned_empty((size, self.X.shape[1]), float)
                rows[: span.stop - span.start] = self.X[span]
                rows[span.stop - span.start :] = self.X[span.start]
                yield _prepare(kernel, rows, self.origin, guard)

        points, near = zip(*in_turn(tiles(False)), strict=True)
        if not all(near):
            points, _ = zip(*in_turn(tiles(True)), strict=True)
        whole = jax.tree.map(lambda *parts: joined(parts), *points)
        return jax.tree.flatten(jax.tree.map(lambda leaf: leaf[: len(self.X)], whole))

    @functools.cached_property
    def _rough(self) -> tuple[list[np.ndarray], Any]:
        """Rounding after `prepare` keeps points apart that float32 inputs would merge."""
        return jax.tree.flatten(unguarded(_single(self._tree), lift=True))

    @property
    def _tree(self) -> Points:
        return self._exact[1].unflatten(self._exact[0])

    @functools.cached_property
    def far(self) -> bool:
        """Whether distances need their guard."""
        return any(part.guarded for part in centred_parts(self._tree))

    @functools.cached_property
    def resolved(self) -> bool:
        """Whether float32 can tell the rows apart."""
        return all(np.max(part.norms) <= _HOPELESS for part in centred_parts(self._tree))

    @functools.cached_property
    def outlying(self) -> Bool[np.ndarray, " n"]:
        """Rows so far out, as the kernel sees them, that their rounding errors are not typical."""
        outlying = np.zeros(len(self.X), bool)
        for leaf in jax.tree.leaves(unguarded(self._tree)):
            rows = np.asarray(leaf, float).reshape(len(self.X), -1)
            sizes = np.einsum("ij,ij->i", rows, rows) if leaf.ndim > 1 else np.abs(rows[:, 0])
            outlying |= sizes > min(10 * np.median(sizes), _DOUBTFUL)
        return outlying

    @property
    def costly(self) -> bool:
        """Whether a value is quicker to read from a stored matrix than to compute."""
        return self.X.shape[1] > _COSTLY or self.costly_by_rows

    @property
    def costly_by_rows(self) -> bool:
        """Whether a cache of rows pays. It does not where values come from a matrix product.

        A feature costs a formula on pairs about ten times what it costs such a product.
        """
        return 10 * self._entry_bytes // 8 > _COSTLY or isinstance(self._given, SparseRows)


def _placed(leaf: Any) -> Any:
    """A large array goes to the device once. For a small one that costs more than it saves."""
    return jax.device_put(leaf) if np.size(leaf) > 4096 else np.asarray(leaf)


def _single(tree: Any) -> Any:
    """A pytree with its floats in float32."""
    return jax.tree.map(
        lambda leaf: np.asarray(leaf, np.float32) if np.asarray(leaf).dtype.kind == "f" else leaf,
        tree,
    )


def in_turn(calls: Iterable[Any]) -> Iterator[Any]:
    """The results of compiled calls in NumPy. The next calls run while one is being used."""
    waiting: collections.deque[Any] = collections.deque()
    for call in calls:
        stop_if_cancelled()
        waiting.append(call)
        if len(waiting) > _AHEAD:
            yield jax.tree.map(np.asarray, waiting.popleft())
    while waiting:
        yield jax.tree.map(np.asarray, waiting.popleft())


@host_jit(3)
def _prepare(kernel: Kernel, X: Array, origin: Array, guard: bool) -> tuple[Points, Array]:
    points = KernelMatrix.of(kernel, X, origin).points
    return points if guard else unguarded(points), within_reach(points)
