"""Any kernel on the rows of a sparse matrix that is too wide to be made dense.

The rows live in the kernel, in segments of equal length, and a point is a row number. Radial and
dot-product kernels, and all that the algebra makes of them, need only inner products, which cost
in proportion to the non-zeros. Any other kernel gets one block's rows at a time, made dense.

Distances come from inner products unless the rows lie so many lengths from the origin that those
would cancel. They then come from differences, also in proportion to the non-zeros.
"""

import functools
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxkern.kernels.base import (
    Combination,
    Constant,
    Elementwise,
    Kernel,
    Points,
    Wrapper,
    evaluate_by_block,
)
from jaxkern.kernels.catalogue.counts import Tanimoto, ratio
from jaxkern.kernels.catalogue.derived import Normalized
from jaxkern.kernels.catalogue.dot import DotProduct
from jaxkern.kernels.catalogue.radial import Radial
from jaxkern.kernels.distance import REACH, inverse_root
from jaxkern.kernels.parameters import data, resolve
from jaxkern.kernels.sparse_input import Sparse

# Non-zeros per segment, segments per step, and rows that are spread into the look-up table at once.
_SEGMENT, _STEP, _LANES = 16, 256, 32
# Columns of the sketch from which a tuner takes its starting values.
_SKETCH = 512
# The most entries that are made dense at once: 1 GB.
_MAX_DENSE = 2**27
# The most rows whose inner products are stored: 540 MB.
MAX_STORED = 8192


class SparseRows(Wrapper):
    """`kernel(matrix[x], matrix[z])`. Build it with `of`.

    Attributes:
        columns: The column of each non-zero, in segments that are padded with zeros.
        values: The non-zeros, in the same layout.
        starts: Each row's first segment, and lastly the end of the last row.
        norms: Each row's squared norm.
        stored: All inner products, if they are kept. Their bits are stored as int64, so that the
            solver's cast of all floats to float32 neither copies nor rounds them.
        exact: The bits of `values` as int64, if distances come from differences.
        width: An upper bound on `columns`, which may have been renumbered.
        by_products: Whether the kernel `needs_only_products`, so that no row need be made dense.
    """

    columns: Int[Array, "segments entries"] = data()
    values: Float[Array, "segments entries"] = data()
    starts: Int[Array, " n+1"] = data()
    norms: Float[Array, " n"] = data()
    stored: Int[Array, "m p"] | None = data()
    exact: Int[Array, "segments entries"] | None = data()
    width: int = eqx.field(static=True, kw_only=True)
    n_features: int = eqx.field(static=True, kw_only=True)
    by_products: bool = eqx.field(static=True, kw_only=True)

    @classmethod
    def of(cls, kernel: Kernel, matrix: Sparse, store: bool = False) -> Self:
        """The kernel over the rows of a SciPy matrix. Sizes are padded, to limit compiling.

        With `store`, the inner products of up to `MAX_STORED` rows are computed once and kept.
        """
        matrix = scipy.sparse.csr_array(matrix, dtype=float, copy=True)
        matrix.sum_duplicates()
        (n_rows, n_features), columns = matrix.shape, matrix.indices
        width, stored, far = n_features, None, False
        norms = matrix.power(2).sum(axis=1)
        if by_products := needs_only_products(kernel):
            # Hashed features leave most columns empty.
            used, columns = np.unique(columns, return_inverse=True)
            width = _rounded(len(used))
            far = _is_far(kernel, norms, np.bincount(columns, matrix.data) / n_rows)
            if store and n_rows <= MAX_STORED and not far:
                compact = scipy.sparse.csr_array(
                    (matrix.data, columns, matrix.indptr), (n_rows, width)
                )
                stored = _all_products(compact).view(np.int64)
        counts = np.diff(matrix.indptr)
        starts = np.append(0, np.cumsum(-(-counts // _SEGMENT)))
        slots = np.arange(matrix.nnz) + np.repeat(
            starts[:-1] * _SEGMENT - matrix.indptr[:-1], counts
        )
        shape = (_rounded(int(starts[-1])), _SEGMENT)
        packed_columns, packed_values = np.zeros(shape, np.int32), np.zeros(shape)
        packed_columns.flat[slots], packed_values.flat[slots] = columns, matrix.data
        spare = (0, _rounded(n_rows) - n_rows)
        starts = np.pad(starts, spare, "edge").astype(np.int32)
        norms, exact = np.pad(norms, spare), packed_values.view(np.int64) if far else None
        with jax.enable_x64(True):
            arrays = jax.device_put((packed_columns, packed_values, starts, norms, stored, exact))
        return cls(kernel, *arrays, width=width, n_features=n_features, by_products=by_products)

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return evaluate_by_block(self, x, z)

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        if X.shape[1] != 1:
            raise ValueError(
                "These rows are not those of the wide sparse matrix that the kernel was made for. "
                "Tune on that matrix itself, and not behind the pipeline that makes it."
            )
        # The second array has no columns. It only tells `block` which dtype to return.
        return lax.stop_gradient(X)[:, 0].astype(jnp.int32), X[:, :0]

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        (left, like), (right, _) = A, B
        if not self.by_products:
            X, Z = (self._dense(rows, self.width, like.dtype) for rows in (left, right))
            return self.kernel.block(self.kernel.prepare(X, Z[0]), self.kernel.prepare(Z, Z[0]))
        norms = lax.stop_gradient(jnp.asarray(self.norms, like.dtype))
        x2, z2 = norms[left][:, None], norms[right][None, :]
        # A row's distance from itself must be exactly zero: a root would magnify any rounding.
        same = left[:, None] == right[None, :]
        products = jnp.where(same, x2, self._products(left, right, like.dtype))
        if self.exact is None:
            squares = (x2 + z2 - 2 * products).clip(0)
        else:
            squares = self._squared_distances(self.exact, left, right).astype(like.dtype)
        return _from_products(self.kernel, products, squares, x2, z2, self.n_features)

    def inputs(self, X: Float[Array, "n d"]) -> Float[Array, "n e"]:
        """The dense rows, or a count sketch of them if only their inner products matter."""
        width = _SKETCH if self.by_products else self.width
        return self._dense(self.prepare(X, X[0])[0], width, X.dtype)

    def input_width(self, n_features: int) -> int:
        return self.n_features

    def check_points(self, X: Float[np.ndarray, "n d"]) -> None:
        """Nothing is checked, since the row numbers come from this package."""

    def _products(self, left: Int[Array, " a"], right: Int[Array, " b"], dtype: DTypeLike) -> Array:
        if self.stored is not None:
            bits = jnp.asarray(self.stored)[right[None, :], left[:, None]]
            return lax.bitcast_convert_type(bits, jnp.float64).astype(dtype)
        return self._sums(jnp.multiply, left, right, dtype)

    def _squared_distances(
        self, bits: Int[Array, "segments entries"], left: Int[Array, " a"], right: Int[Array, " b"]
    ) -> Array:
        """Sums of squared differences in float64, in which nothing cancels."""

        def square(z: Array, x: Array) -> Array:
            # A column that both rows fill occurs in both sums below, so each counts half.
            return jnp.where(x == 0, 0, jnp.where(z == 0, x**2, (x - z) ** 2 / 2))

        rows = self.replace(values=lax.bitcast_convert_type(bits, jnp.float64))
        return rows._sums(square, left, right, float) + rows._sums(square, right, left, float).T

    def _sums(
        self, term: Callable[[Array, Array], Array], left: Array, right: Array, dtype: DTypeLike
    ) -> Float[Array, "a b"]:
        """For each pair of rows, the sum of `term(z, x)` over the left row's non-zeros `x`."""
        # Scatter `_LANES` right rows into a dense table of columns × lanes. Each left non-zero
        # then gathers its column's values in all of those rows at once.
        groups = jnp.pad(right, (0, -len(right) % _LANES), "edge").reshape(-1, _LANES)

        def one_group(table: Array, rows: Array) -> tuple[Array, Array]:
            def spread(table: Array, owner: Array, columns: Array, values: Array) -> Array:
                return table.at[columns, owner[:, None]].add(values)

            def clear(table: Array, owner: Array, columns: Array, values: Array) -> Array:
                return table.at[columns, owner[:, None]].set(0)

            def look_up(total: Array, owner: Array, columns: Array, values: Array) -> Array:
                lines = (
                    term(table.at[columns[:, i]].get(mode="promise_in_bounds"), values[:, i, None])
                    for i in range(_SEGMENT)
                )
                return total.at[owner].add(sum(lines), indices_are_sorted=True)

            table = self._fold(rows, spread, table)
            total = self._fold(left, look_up, jnp.zeros((len(left), _LANES), dtype))
            return self._fold(rows, clear, table), total

        totals = lax.scan(one_group, jnp.zeros((self.width, _LANES), dtype), groups)[1]
        return totals.transpose(1, 0, 2).reshape(len(left), -1)[:, : len(right)]

    def _dense(
        self, rows: Int[Array, " k"], width: int, dtype: DTypeLike
    ) -> Float[Array, "k width"]:
        if width > _SKETCH and len(rows) * width > _MAX_DENSE:
            raise ValueError(
                f"{self.kernel!r} needs {len(rows)} rows of this sparse matrix at once, with all "
                f"{width} columns. Use radial or dot-product kernels with one length and without "
                "a choice of columns, or select features first."
            )

        def add(dense: Array, owner: Array, columns: Array, values: Array) -> Array:
            if width < self.width:
                # Count sketch: hashed signs make the products of colliding columns average zero.
                mixed = columns.astype(jnp.uint32) * np.uint32(2654435761)
                mixed = (mixed ^ (mixed >> 15)) * np.uint32(2246822519)
                values = jnp.where(mixed >> 31 == 1, values, -values)
            return dense.at[owner[:, None], columns % width].add(values)

        return self._fold(rows, add, jnp.zeros((len(rows), width), dtype))

    def _fold(self, rows: Int[Array, " k"], step: Callable[..., Array], first: Array) -> Array:
        """Run `step(carry, owner, columns, values)` over the segments of `rows`, some at a time.

        `owner` is each segment's position in `rows`. Spare segments hold zeros.
        """
        starts, columns = jnp.asarray(self.starts), jnp.asarray(self.columns)
        values = lax.stop_gradient(jnp.asarray(self.values))
        ends = jnp.cumsum(starts[rows + 1] - starts[rows])
        shifts = starts[rows + 1] - ends

        def some(i: Array, carry: Array) -> Array:
            slots = i * _STEP + jnp.arange(_STEP, dtype=ends.dtype)
            owner = jnp.searchsorted(ends, slots, "right", method="scan_unrolled")
            owner = owner.clip(max=len(rows) - 1)
            segments = (slots + shifts[owner]).clip(max=len(columns) - 1)
            found = jnp.where((slots < ends[-1])[:, None], values[segments], 0)
            return step(carry, owner, columns[segments], found.astype(first.dtype))

        return lax.fori_loop(0, -(-ends[-1] // _STEP), some, first)

    def __repr__(self) -> str:
        return f"SparseRows({self.kernel!r}, <{self.n_features} columns>)"


def needs_only_products(kernel: Kernel) -> bool:
    """Whether the kernel is a function of `x·z`, `x·x` and `z·z`."""
    if isinstance(kernel, Radial | DotProduct):
        # A subclass may have replaced the formula.
        return (
            type(kernel).evaluate in (Radial.evaluate, DotProduct.evaluate)
            and not kernel.per_feature
        )
    known = (
        isinstance(kernel, Combination | Elementwise | Normalized | Constant)
        or type(kernel) is Tanimoto
    )
    return known and all(map(needs_only_products, kernel.parts))


def _is_far(kernel: Kernel, norms: Float[np.ndarray, " n"], mean: Float[np.ndarray, " d"]) -> bool:
    """Whether distances from inner products would cancel: a squared norm exceeds `REACH`.

    Norms are measured in the kernel's lengths, and in the data's spread, where a tuner starts.
    """
    with jax.enable_x64(True):
        radial = [node for node in resolve(kernel, float).walk() if isinstance(node, Radial)]
        scales = [float(_squared_factor(node, float)) for node in radial]
    reach, variance = norms.max() / REACH[8], norms.mean() - mean @ mean
    return any(reach * scale > 1 or reach > variance for scale in scales)


def _squared_factor(kernel: Radial | DotProduct, dtype: DTypeLike) -> Float[Array, ""]:
    """What a kernel of one length multiplies a squared distance or an inner product by."""
    return kernel.factors(jnp.ones((1, 1), dtype))[0] ** 2


def _from_products(
    kernel: Kernel, xz: Array, squares: Array, x2: Array, z2: Array, n_features: int
) -> Array:
    """A block of a kernel that `needs_only_products`, from `x·z`, `‖x − z‖²`, `x·x` and `z·z`."""

    def of(part: Kernel) -> Array:
        return _from_products(part, xz, squares, x2, z2, n_features)

    if isinstance(kernel, Radial | DotProduct):
        scale = _squared_factor(kernel, xz.dtype)
        if isinstance(kernel, DotProduct):
            return kernel.profile(scale * xz)
        return kernel.in_dimension(n_features).profile(scale * squares)
    if isinstance(kernel, Tanimoto):
        return ratio(xz, x2 + z2 - xz)
    if isinstance(kernel, Combination):
        return functools.reduce(kernel.join, map(of, kernel.terms))
    if isinstance(kernel, Elementwise):
        return kernel.profile(of(kernel.kernel))
    if isinstance(kernel, Normalized):
        sizes = [
            jnp.abs(_from_products(kernel.kernel, own, jnp.zeros_like(own), own, own, n_features))
            for own in (x2, z2)
        ]
        left, right = map(inverse_root, sizes)
        return of(kernel.kernel) * left * right
    assert isinstance(kernel, Constant)
    return jnp.broadcast_to(kernel.c, xz.shape)


def _all_products(matrix: scipy.sparse.csr_array) -> Float[np.ndarray, "m p"]:
    """`matrix @ matrix.T`, padded. Its few common columns hold most terms, and are made dense."""
    n_rows = matrix.shape[0]
    counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
    common = np.argsort(counts)[-2048:]
    common = common[counts[common] > n_rows / 20]
    heavy, light = matrix[:, common].toarray(), matrix[:, np.setdiff1d(range(len(counts)), common)]
    transposed, size = light.T.tocsr(), -(-n_rows // 512) * 512
    # A row length that is a multiple of a large power of two would thrash the CPU's cache.
    products = np.zeros((size, size + 8))
    for start in range(0, n_rows, 512):
        rows = slice(start, min(start + 512, n_rows))
        products[rows, :n_rows] = heavy[rows] @ heavy.T + (light[rows] @ transposed).toarray()
    return products


def _rounded(size: int) -> int:
    """The next power of two, and at least 256."""
    return max(256, 1 << (size - 1).bit_length())
