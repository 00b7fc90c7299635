"""The tile engine: rows as a kernel has prepared them, and the programs that run on a tile.

Tiles have few shapes, so nothing is compiled again for another number of rows, and Ctrl-C is heard
between them. `Tiled` and `Streamed` are built on this.
"""

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial, PyTreeDef
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxkern.kernels.base import Kernel, Points
from jaxkern.kernels.distance import centred_parts, unguarded, within_reach
from jaxkern.kernels.parameters import spread_shared
from jaxkern.kernels.sparse_rows import SparseRows
from jaxkern.operators.matrix import KernelMatrix, fitting_tile, numbers_per_entry
from jaxkern.operators.mesh import by_rows
from jaxkern.runtime.arrays import aligned_empty, joined, padded_rows, slices
from jaxkern.runtime.compiling import full_precision, host_jit, on_cpu
from jaxkern.runtime.threads import in_threads, stop_if_cancelled

# Limits on the squared norm of a prepared row. Above the first, its float32 kernel values are
# always checked in float64. Above the second, float32 distances err by 0.01, and are not used.
_CHECKED_NORM, _FLOAT32_NORM = 2.0**10, 2.0**16
# Calls that are dispatched before the first is awaited. This bounds the memory of their tiles.
_AHEAD = 8
# A product over many rows takes tiles of this many times the usual height.
_TALL = 4
# A kernel value that takes more multiplications than this is quicker to read than to compute.
_COSTLY = 200
# Two programs that each need every device deadlock if they start in different orders.
_ALL_DEVICES = threading.Lock()

Result = TypeVar("Result")
# A tile's rows, its cotangent, and its columns. A `Partial` computes the cotangent on the device.
CotangentTile: TypeAlias = tuple[ArrayLike, np.ndarray | Partial, ArrayLike]


class RowSource(Protocol):
    """A float64 matrix, or anything that gives some of its rows when it is indexed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


class Unprepared(NamedTuple):
    """A tile's raw rows, which the program that takes them prepares itself."""

    X: Float[np.ndarray, "h d"]
    origin: Float[Array, " d"]


class Prepared:
    """The rows of `X` as a kernel has prepared them, in NumPy, and the tiles that suit them.

    Attributes:
        origin: A central row. Distances are more accurate between rows that are centred on it.
        side: The side of a square tile.
        height, width: The shape of a tile in a product with a vector.
    """

    def __init__(self, kernel: Kernel, X: RowSource, origin: np.ndarray | None) -> None:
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
        """The kernel for compiled calls: in float64 if `exact`, and else in float32."""
        if exact not in self._kernels:
            kernel = spread_shared(self._given)
            self._kernels[exact] = jax.tree.map(_placed, kernel if exact else _single(kernel))
        return self._kernels[exact]

    def points(self, rows: Int[np.ndarray, " k"], size: int, exact: bool = True) -> Points:
        """Some prepared rows, padded to `size` with repeats of the first."""
        rows, (leaves, structure) = padded_rows(rows, size), self._exact if exact else self._rough
        taken = (aligned_empty((size, *leaf.shape[1:]), leaf.dtype) for leaf in leaves)
        return structure.unflatten(
            a.take(rows, 0, b, "clip") for a, b in zip(leaves, taken, strict=True)
        )

    def pullback(
        self,
        strips: Sequence[Iterable[CotangentTile]],
        n_jobs: int | None = 1,
        mesh: Mesh | None = None,
    ) -> Kernel:
        """The gradient of `Σ cotangent·K` over some tiles whose columns are among these rows.

        Each strip of tiles is one thread's work. Arrays of the kernel that are no parameters, such
        as a precomputed matrix, come back as None.
        """
        kernel, guard = self.kernel(True), self.far
        own = {id(p.value) for node in kernel.walk() for p in node.own_parameters().values()}
        tuned, rest = eqx.partition(kernel, lambda leaf: id(leaf) in own)
        zero = jax.tree.map(lambda leaf: np.zeros(np.shape(leaf)), tuned)

        def total(parts: Iterable[Kernel]) -> Kernel:
            return functools.reduce(lambda a, b: jax.tree.map(np.add, a, b), parts, zero)

        def one(tile: CotangentTile) -> Kernel:
            rows, columns = split_rows(mesh, tile[:2]), tile[2]
            return run_on(mesh, _tile_pullback, tuned, rest, self.origin, *rows, columns, guard)

        return total(in_threads(lambda strip: total(in_turn(map(one, strip))), strips, n_jobs))

    @functools.cached_property
    def _shape(self) -> tuple[int, int]:
        """`side` and `height`, before they are cut down for a kernel that needs more memory."""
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
        """The height of a product's next tile: tall to save calls, unless it is mostly padding."""
        if n_rows <= 2 * self.side:
            return self.side
        tall = _TALL * self.height
        fits = fitting_tile(tall, self.width, self._entry_bytes)[0] == tall
        filled = self.height > self.side and n_rows > tall - self.height / 2
        return tall if fits and filled else self.height

    @functools.cached_property
    def _exact(self) -> tuple[list[np.ndarray], PyTreeDef]:
        """The prepared rows in float64, flattened. Distances are guarded only if a row is `far`."""
        kernel, size = self.kernel(True), self._shape[1]

        def tiles(guard: bool) -> Iterator[tuple[Points, Array]]:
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
    def _rough(self) -> tuple[list[np.ndarray], PyTreeDef]:
        """The same in float32. Rounding after centring keeps apart rows that are close together."""
        return jax.tree.flatten(unguarded(_single(self._tree), lift=True))

    @property
    def _tree(self) -> Points:
        return self._exact[1].unflatten(self._exact[0])

    @functools.cached_property
    def far(self) -> bool:
        """Whether some row is so far from the origin that `x² + z² − 2xz` would lose digits."""
        return any(part.guarded for part in centred_parts(self._tree))

    @functools.cached_property
    def resolved(self) -> bool:
        """Whether float32 can tell the rows apart."""
        return all(np.max(part.norms) <= _FLOAT32_NORM for part in centred_parts(self._tree))

    @functools.cached_property
    def outlying(self) -> Bool[np.ndarray, " n"]:
        """Prepared rows whose norms, and so whose rounding errors, are unusually large."""
        outlying = np.zeros(len(self.X), bool)
        for leaf in jax.tree.leaves(unguarded(self._tree)):
            rows = np.asarray(leaf, float).reshape(len(self.X), -1)
            sizes = np.einsum("ij,ij->i", rows, rows) if leaf.ndim > 1 else np.abs(rows[:, 0])
            outlying |= sizes > min(10 * np.median(sizes), _CHECKED_NORM)
        return outlying

    @property
    def costly(self) -> bool:
        """Whether a value is quicker to read from a stored matrix than to compute."""
        return self.X.shape[1] > _COSTLY or self.costly_by_rows

    @property
    def costly_by_rows(self) -> bool:
        """Whether a `RowCache` pays. It does not where values come from a matrix product.

        Per feature, a formula on pairs of points costs about ten times as much as that product.
        """
        return 10 * self._entry_bytes // 8 > _COSTLY or isinstance(self._given, SparseRows)


def _placed(leaf: ArrayLike) -> ArrayLike:
    """A large array goes to the device once. For a small one that costs more than it saves."""
    return jax.device_put(leaf) if np.size(leaf) > 4096 else np.asarray(leaf)


def _single(tree: PyTree) -> PyTree:
    """A pytree with its floats in float32."""
    return jax.tree.map(
        lambda leaf: np.asarray(leaf, np.float32) if np.asarray(leaf).dtype.kind == "f" else leaf,
        tree,
    )


def _in_numpy(result: PyTree) -> PyTree:
    return jax.tree.map(np.asarray, result)


def in_turn(
    calls: Iterable[PyTree], wait: Callable[[PyTree], PyTree] = _in_numpy
) -> Iterator[PyTree]:
    """The results of compiled calls, by default in NumPy. The next few calls run meanwhile."""
    waiting: collections.deque[PyTree] = collections.deque()
    for call in calls:
        stop_if_cancelled()
        waiting.append(call)
        if len(waiting) > _AHEAD:
            yield wait(waiting.popleft())
    while waiting:
        yield wait(waiting.popleft())


def split_rows(mesh: Mesh | None, tile: PyTree) -> PyTree:
    """A tile whose rows are split among the devices, if they divide them."""
    if mesh is None or len(jax.tree.leaves(tile)[0]) % mesh.size:
        return tile
    return jax.device_put(tile, by_rows(mesh))


def run_on(mesh: Mesh | None, program: Callable[..., Result], *arguments: Any) -> Result:
    """Call a compiled program. On a mesh, only one runs at a time."""
    if mesh is None:
        return program(*arguments)
    with _ALL_DEVICES:
        return jax.block_until_ready(program(*arguments))


def _matrix(kernel: Kernel, side: Points | Unprepared) -> KernelMatrix:
    if isinstance(side, Unprepared):
        return KernelMatrix.of(kernel, jnp.asarray(side.X), side.origin)
    return KernelMatrix(kernel, side)


@host_jit()
def tile_values(kernel: Kernel, left: Points | Unprepared, right: Points | Unprepared) -> Array:
    """The kernel between two sets of rows."""
    return _matrix(kernel, left).dense(_matrix(kernel, right))


@host_jit()
def tile_product(
    kernel: Kernel, left: Points | Unprepared, right: Points | Unprepared, vector: Array
) -> Array:
    """`tile_values` times a vector. XLA fuses the two, which is about three times as fast."""
    return _matrix(kernel, left).apply(_matrix(kernel, right), vector)


@host_jit(6)
@full_precision
def _tile_pullback(
    tuned: Kernel,
    rest: Kernel,
    origin: Array,
    X: Array,
    cotangent: Array | Partial,
    Z: Array,
    guard: bool,
) -> Kernel:
    weights = cotangent() if isinstance(cotangent, Partial) else cotangent

    def total(tuned: Kernel) -> Array:
        sides = [KernelMatrix.of(eqx.combine(tuned, rest), rows, origin) for rows in (X, Z)]
        rows, columns = sides if guard else unguarded(sides)
        return jnp.sum(weights * rows.kernel.block(rows.points, columns.points))

    return jax.grad(total)(tuned)


@host_jit(3)
def _prepare(kernel: Kernel, X: Array, origin: Array, guard: bool) -> tuple[Points, Array]:
    points = KernelMatrix.of(kernel, X, origin).points
    return points if guard else unguarded(points), within_reach(points)
