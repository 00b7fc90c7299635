"""The operator of a kernel on a table: it computes values a tile at a time, and may keep them.

Any subset of its rows costs only its own size. Use it with float64 enabled.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from jaxkern.kernels.base import Kernel, Points
from jaxkern.operators.stored import Operator, RowCache, Stored, empty_block
from jaxkern.operators.tiles import (
    CotangentTile,
    Prepared,
    RowSource,
    in_turn,
    run_on,
    split_rows,
    tile_product,
    tile_values,
)
from jaxkern.runtime.arrays import aligned_empty, padded_rows, slices
from jaxkern.runtime.compiling import on_cpu

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Tiled(Operator):
    """The Gram matrix of a kernel over the rows of `X`. Nothing is computed before it is needed.

    Args:
        mesh: The devices among which the rows of each tile are split.
        origin: Matrices that meet in `against` need the same one.
    """

    def __init__(
        self,
        kernel: Kernel,
        X: RowSource,
        mesh: Mesh | None = None,
        origin: np.ndarray | None = None,
    ) -> None:
        self.kernel, self.mesh = kernel, mesh
        # Callers know which kind of `RowSource` they gave.
        self.X: Any = X
        self._prepared = Prepared(kernel, X, origin)
        # The distinct rows of `X` that it is on, and where each of its own rows is among those.
        self._rows = self._places = np.arange(len(X))
        self._stored: Stored | None = None
        self._cache: RowCache | None = None
        self._strips: dict[bool, list[Points]] = {}

    def __len__(self) -> int:
        return len(self._places)

    @property
    def eps(self) -> float:  # type: ignore[override]
        return float(np.finfo(np.float32 if self._prepared.resolved else float).eps)

    @property
    def costly(self) -> bool:
        """Whether a value is quicker to read than to compute."""
        return self._prepared.costly

    def store(self, budget: float, order: Int[np.ndarray, " n"]) -> None:
        """Compute all values now and keep them, if they take no more bytes than `budget`.

        Rows that will be read together should be neighbours in the `order`.
        """
        if self._stored is None and self.mesh is None and 8 * len(self) ** 2 <= budget:
            self._stored = Stored(self.block(order), rows=np.argsort(order))

    def take(self, rows: np.ndarray, budget: float = 0) -> Operator:
        if self._stored is not None:
            return self._stored.take(rows)
        part = copy.copy(self)
        part._rows, part._places = np.unique(self._rows[self._places[rows]], return_inverse=True)
        part._strips, part._cache = {}, None
        if budget and self._prepared.costly_by_rows:
            part._cache = RowCache(len(part._rows), budget)
            if self._cache is not None:
                # The two caches share one budget, so this one is emptied.
                self._cache = RowCache(len(self._rows), budget)
        return part

    def stack(self, rows: np.ndarray, which: np.ndarray, capacity: int) -> Stored:
        if self._stored is not None:
            return self._stored.stack(rows, which, capacity)
        source, size = self._prepared, rows.shape[1]
        # Compiling for this size pays only if several blocks will use it.
        if size >= len(self) or not source.fits(size):
            return super().stack(rows, which, capacity)
        tiles = (source.points(self._rows[self._places[each]], size) for each in rows)
        found = in_turn(tile_values(source.kernel(True), tile, tile) for tile in tiles)
        if capacity == 1:
            return Stored(next(found)[None], which)
        values = empty_block((capacity,), size, True)
        for place, block in zip(values, found, strict=False):
            place[:] = block
        return Stored(values, which)

    def block(
        self, rows: np.ndarray, exact: bool = True, out: np.ndarray | None = None
    ) -> np.ndarray:
        if self._stored is not None:
            return self._stored.block(rows, exact, out)
        source, rows = self._prepared, self._rows[self._places[rows]]
        exact, side = exact or not source.resolved, source.side
        kernel, spans = source.kernel(exact), slices(len(rows), side)
        if not exact and out is None and source.fits(len(rows), exact):
            tile = source.points(rows, len(rows), exact)
            return tile_values(kernel, tile, tile)
        tiles = [source.points(rows[span], side, exact) for span in spans]
        values = empty_block((), len(rows), exact) if out is None else out
        pairs = list(itertools.combinations_with_replacement(range(len(spans)), 2))
        found = in_turn(tile_values(kernel, tiles[i], tiles[j]) for i, j in pairs)
        for (i, j), tile in zip(pairs, found, strict=True):
            upper = values[spans[i], spans[j]]
            upper[:] = tile = tile[: len(upper), : upper.shape[1]]
            if i != j:
                # Transposing in narrow strips stays within the CPU's cache.
                for part in slices(len(tile), 16):
                    values[spans[j], spans[i]][:, part] = tile[part].T
        return values

    def times(
        self,
        vectors: np.ndarray,
        support: np.ndarray,
        wanted: np.ndarray | None = None,
        exact: bool = True,
    ) -> np.ndarray:
        size, exact = len(self._rows), exact or not self._prepared.resolved
        coef = np.bincount(self._places, vectors[0], size)
        used = np.flatnonzero(np.bincount(self._places, support[0], size))
        outputs = np.zeros(size)
        if len(used) and wanted is None and not exact and self._cache is not None:
            outputs = self._cache.times(used, coef[used], self._cached_rows)
        elif len(used):
            some = ... if wanted is None else np.flatnonzero(np.bincount(self._places, wanted[0]))
            strips = self._all_strips(exact) if wanted is None else self._some_strips(some, exact)
            right = self._prepared, self._rows[used], coef[used]
            outputs[some] = self._product(strips, *right, exact)[: len(self._rows[some])]
        return outputs[self._places][None]

    @np.errstate(invalid="ignore", over="ignore")
    def against(self, columns: "Tiled", coef: "np.ndarray | csr_array") -> Float[np.ndarray, "n k"]:
        """The kernel between all these rows and all those of `columns`, times `coef`.

        `coef` is an array, or a CSR matrix with the same number of entries in each row.
        """
        source, other = self._prepared, columns._prepared
        if coef.shape[1] == 1 and (self.mesh is not None or source.height > source.side):
            sums = self._product(self._all_strips(True), other, columns._rows, coef[:, 0], True)
            return sums[: len(self), None]
        # Compute square tiles and multiply in NumPy. For few rows that reuses the fit's program,
        # and for many columns of `coef` it computes each value once.
        side, outputs = max(source.side, other.side), np.zeros((coef.shape[1], len(self)))
        spans = slices(len(self), side * self._devices)
        left = [
            split_rows(self.mesh, source.points(self._rows[s], side * self._devices)) for s in spans
        ]
        for span in slices(len(columns), side):
            right, runs = other.points(columns._rows[span], side), _runs(coef, span)
            found = in_turn(
                run_on(self.mesh, tile_values, source.kernel(True), right, a) for a in left
            )
            for rows, tile in zip(spans, found, strict=True):
                for centres, machines, part in runs:
                    outputs[machines, rows] += part.T @ tile[centres, : rows.stop - rows.start]
        return outputs.T

    def between(self, rows: np.ndarray, columns: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """The values between some rows and others, a span of those others at a time."""
        source, side = self._prepared, self._prepared.side
        rows, columns = (self._rows[self._places[each]] for each in (rows, columns))
        for span in slices(len(columns), side):
            if self._stored is not None:
                yield span, self._stored.between(rows, columns[span])
                continue
            left = (source.points(rows[part], side) for part in slices(len(rows), side))
            right = source.points(columns[span], side)
            tiles = in_turn(tile_values(source.kernel(True), each, right) for each in left)
            yield span, np.vstack(list(tiles))[: len(rows), : span.stop - span.start]

    def dense(self) -> Float[np.ndarray, "n n"]:
        """All its values, in a new array."""
        return self.block(np.arange(len(self)))

    def pullback(
        self, left: "csr_array", right: "csr_array", groups: np.ndarray, n_jobs: int | None
    ) -> Kernel:
        """The gradient in the kernel of `Σ left[t]·K·right[t]`, a sum over tasks `t`.

        Rows of one group should be in the same tasks. Sorted by group, a tile concerns few tasks.
        """
        side = self._prepared.side
        on_left, on_right = (np.bincount(m.indices, minlength=len(self)) > 0 for m in (left, right))
        rows = np.lexsort([~on_right, groups])
        rows = rows[(on_left | on_right)[rows]]
        both = [m.tocsc()[:, rows] for m in (left, right)]
        factors = [[m[:, span].tocsr() for m in both] for span in slices(len(rows), side)]

        def cotangent(i: int, j: int) -> np.ndarray | None:
            # By symmetry, a tile above the diagonal also takes its mirror image's cotangent.
            pairs = list(zip(factors[i], factors[j][::-1], strict=True))
            return _sum_of_products(pairs[:1] if i == j else pairs, side)

        return self._pullback(rows, side, cotangent, n_jobs)

    def pullback_dense(
        self, rows: Int[np.ndarray, " k"], whole: Float[np.ndarray, "m m"], n_jobs: int | None
    ) -> Kernel:
        """The gradient in the kernel of `Σ whole·K` on some rows. `whole` may end in padding."""
        # Few large tiles are fastest here. Equal sides, in steps of 64, need the least padding.
        most = max(self._prepared.side, 512) if self._prepared.fits(512) else self._prepared.side
        count = -(-len(rows) // most)
        side = min(most, -(-len(rows) // (64 * count)) * 64)
        spans = slices(len(rows), side)

        def cotangent(i: int, j: int) -> np.ndarray:
            part, tile = whole[spans[i], spans[j]], aligned_empty((side, side), float)
            tile[len(part) :] = tile[:, part.shape[1] :] = 0
            # By symmetry, a tile above the diagonal also takes its mirror image's cotangent.
            mirrored = 0 if i == j else whole[spans[j], spans[i]].T
            np.add(part, mirrored, out=tile[: len(part), : part.shape[1]])
            return tile

        return self._pullback(rows, side, cotangent, n_jobs)

    def _pullback(
        self,
        rows: Int[np.ndarray, " k"],
        side: int,
        cotangent: Callable[[int, int], np.ndarray | None],
        n_jobs: int | None,
    ) -> Kernel:
        """`Prepared.pullback` over the upper triangle of tiles on some rows.

        `cotangent(i, j)` gives that of a tile, or None where it is zero.
        """
        rows = self._rows[self._places[rows]]
        X = [self.X[padded_rows(rows[span], side)] for span in slices(len(rows), side)]

        def strip(i: int) -> Iterator[CotangentTile]:
            for j in range(i, len(X)):
                if (weights := cotangent(i, j)) is not None:
                    yield X[i], weights, X[j]

        return self._prepared.pullback([strip(i) for i in range(len(X))], n_jobs, self.mesh)

    def outlying(self) -> Bool[np.ndarray, " n"]:
        return self._prepared.outlying[self._rows[self._places]]

    @property
    def origin(self) -> np.ndarray:
        return self._prepared.origin

    @property
    def _devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def _some_strips(self, positions: np.ndarray | EllipsisType, exact: bool) -> Iterator[Points]:
        source, rows = self._prepared, self._rows[positions]
        while len(rows):
            height = source.strip_height(len(rows) / self._devices) * self._devices
            yield split_rows(self.mesh, source.points(rows[:height], height, exact))
            rows = rows[height:]

    def _all_strips(self, exact: bool) -> list[Points]:
        """All prepared rows, in strips that stay on the device between rounds."""
        if exact not in self._strips:
            strips = list(self._some_strips(..., exact))
            self._strips[exact] = strips if on_cpu() else jax.device_put(strips)
        return self._strips[exact]

    def _product(
        self,
        strips: Iterable[Points],
        other: Prepared,
        rows: np.ndarray,
        coef: np.ndarray,
        exact: bool,
    ) -> Float[np.ndarray, " n"]:
        """The `strips` against some `rows` of `other`, times `coef`. It ends in padding."""
        kernel, width = self._prepared.kernel(exact), self._prepared.width
        padded = np.concatenate([coef, np.zeros(width)])
        right = [
            (other.points(rows[span], width, exact), padded[span.start :][:width])
            for span in slices(len(rows), width)
        ]
        calls = (
            run_on(self.mesh, tile_product, kernel, left, *each)
            for left in strips
            for each in right
        )
        found = in_turn(calls)
        totals = (sum(itertools.islice(found, len(right) - 1), first) for first in found)
        return np.concatenate([np.zeros(0), *totals])

    def _cached_rows(self, positions: Int[np.ndarray, " k"]) -> Iterator[Float[np.ndarray, "w n"]]:
        """Whole rows in float32, some at a time."""
        source, strips = self._prepared, self._all_strips(False)
        for span in slices(len(positions), source.width):
            right = source.points(self._rows[positions[span]], source.width, False)
            found = in_turn(
                run_on(self.mesh, tile_values, source.kernel(False), right, a) for a in strips
            )
            yield np.hstack(list(found))[: span.stop - span.start, : len(self._rows)]


def _runs(
    coef: "np.ndarray | csr_array", span: slice
) -> list[tuple[slice, np.ndarray | EllipsisType, np.ndarray]]:
    """A `span` of `coef` as dense pieces (rows, columns, values), such as one for each class."""
    if isinstance(coef, np.ndarray):
        return [(slice(span.stop - span.start), ..., coef[span])]
    values, columns = (part.reshape(coef.shape[0], -1)[span] for part in (coef.data, coef.indices))
    breaks = 1 + np.flatnonzero((columns[1:] != columns[:-1]).any(axis=1))
    ends = itertools.pairwise([0, *breaks, len(values)])
    return [(slice(a, b), columns[a], values[a:b]) for a, b in ends]


def _sum_of_products(pairs: list[tuple["csr_array", "csr_array"]], side: int) -> np.ndarray | None:
    """`Σ aᵀb` over pairs of sparse matrices, padded to a square. None stands for zeros."""
    common = [np.flatnonzero(np.diff(a.indptr) * np.diff(b.indptr)) for a, b in pairs]
    ends = np.cumsum([len(tasks) for tasks in common])
    if not ends[-1]:
        return None
    dense = np.zeros((2, ends[-1], side))
    for pair, tasks, end in zip(pairs, common, ends, strict=True):
        for place, factor in zip(dense, pair, strict=True):
            place[end - len(tasks) : end, : factor.shape[1]] = factor[tasks].toarray()
    return np.matmul(dense[0].T, dense[1], out=aligned_empty((side, side), float))
