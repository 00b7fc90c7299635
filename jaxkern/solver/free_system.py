"""The linear system on the free variables, on which the derivative rests.

A change that keeps each group's sum is fixed by all but one of the group's free variables: the
`pivot` takes up the rest. With `Z` the map from those others to the whole change, the system is
`Zᵀ(K + ridge·I)Z`. It is positive definite for conditionally PSD kernels too, and for an
indefinite one at a local minimum.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxkern.operators.matrix import KernelMatrix, pack
from jaxkern.runtime.compiling import on_cpu, unbatched_on_cpu
from jaxkern.solver.arrays import AnyArray, dot, while_loop
from jaxkern.solver.dual import Dual, per_row, per_variable

# The most variables that are factored; more are solved by conjugate gradients. Under `jit` the
# factor always takes its full 69 MB. From Python it takes what it needs, up to 300 MB.
_PURE_CAPACITY, _HOST_CAPACITY = 4096, 6144
_MAX_ITERATIONS = 2000
# Duplicate rows make the matrix singular, so the ridge is at least eps ** _LEAST_RIDGE times the
# largest entry. While the factorisation fails it grows by _GROWTH, at most _TRIES times.
_LEAST_RIDGE, _GROWTH, _TRIES = 0.75, 100, 8


class FreeSystem(NamedTuple):
    """The system for one set of free variables. Vectors have one entry per variable.

    Attributes:
        matrix: A `KernelMatrix` for JAX arrays, or an `Operator` for a batch of NumPy's.
        pivots: For each group, a mask of its pivot. It is empty if no variable is free.
        others: The free variables that are no pivot.
    """

    matrix: Any
    dual: Dual
    pivots: Bool[AnyArray, "*t g v"]
    others: Bool[AnyArray, "*t v"]

    @classmethod
    def of(cls, matrix: Any, dual: Dual, free: Bool[AnyArray, "*t v"]) -> Self:
        candidates = dual.by_group(free, False)
        first = candidates.argmax(axis=-1, keepdims=True)
        pivots = candidates & (
            dual.xp.broadcast_to(np.arange(len(dual)), candidates.shape) == first
        )
        return cls(matrix, dual, pivots, free & ~pivots.any(axis=-2))

    def on_pivots(self, amounts: Float[AnyArray, "*t g"]) -> Float[AnyArray, "*t v"]:
        """The change that adds one amount to each group's pivot."""
        return self.dual.xp.where(self.pivots, amounts[..., None], 0).sum(axis=-2)

    def at_pivots(self, values: Float[AnyArray, "*t v"]) -> Float[AnyArray, "*t g"]:
        return self.dual.xp.where(self.pivots, values[..., None, :], 0).sum(axis=-1)

    def expand(self, change: Float[AnyArray, "*t v"]) -> Float[AnyArray, "*t v"]:
        """`Z` times a vector."""
        change = self.dual.xp.where(self.others, change, 0)
        return change - self.on_pivots(self.dual.sums(change))

    def reduce(self, neg_grad: Float[AnyArray, "*t v"]) -> Float[AnyArray, "*t v"]:
        """`Zᵀ` times a vector."""
        return self.dual.xp.where(
            self.others, neg_grad - self.dual.spread(self.at_pivots(neg_grad)), 0
        )

    def times(self, change: Float[AnyArray, "*t v"], ridge: AnyArray) -> Float[AnyArray, "*t v"]:
        """The system's matrix times a vector."""
        change, n_rows = self.expand(change), len(self.matrix)
        rows = per_row(self.others | self.pivots.any(axis=-2), n_rows)
        outputs = self.matrix.times(per_row(change, n_rows), rows, wanted=rows)
        return self.reduce(per_variable(outputs, len(self.dual)) + ridge[..., None] * change)

    def solve(
        self, target: Float[AnyArray, "*t v"], ridge: AnyArray, tol: AnyArray
    ) -> Float[AnyArray, "*t v"]:
        """The solution by Cholesky, or for a large system by CG to a relative residual of `tol`."""
        count = self.others.sum(axis=-1)
        if self.dual.xp is np:
            # A problem that is this large is a batch by itself.
            if count.max() > _HOST_CAPACITY:
                return self._iterate(target, ridge, tol[0])
            return self._factor_on_host(target, ridge)
        if isinstance(self.matrix, KernelMatrix) and self.matrix.values is not None:
            return self._factor_stored(target, ridge)
        if len(target) <= _PURE_CAPACITY:
            return self._factor(target, ridge, count)
        # Under `vmap` both branches of a `cond` run, so the way that is not needed gets no work.
        fits = count <= _PURE_CAPACITY
        factored = self._factor(target, ridge, jnp.where(fits, count, 0))
        return jnp.where(fits, factored, self._iterate(jnp.where(fits, 0, target), ridge, tol))

    def _factor(self, target: Array, ridge: Array, count: Array) -> Array:
        slots = pack(self.others, _tile_size())[0].ravel()[:_PURE_CAPACITY]
        pivots = self.pivots.argmax(axis=1).astype(slots.dtype)
        rows = self.matrix.take(jnp.append(pivots, slots) % len(self.matrix))
        solve = unbatched_on_cpu(_solve_packed)
        solution = solve(rows, self.dual.member.T[slots], target[slots], count, ridge)
        return jnp.zeros_like(target).at[slots].add(solution)

    def _factor_stored(self, target: Array, ridge: Array) -> Array:
        """Factor a stored matrix whole. Variables outside the system get rows of the identity."""
        values = jnp.tile(self.matrix.values, [len(target) // len(self.matrix)] * 2)
        free = self.others | self.pivots.any(axis=0)
        values = jnp.where(free[:, None] & free[None, :], values, 0)
        least = _least_ridge(jnp.abs(values).max(), target.dtype)
        identity = jnp.eye(len(target), dtype=target.dtype)
        for_each = jax.vmap(self.reduce, out_axes=1)
        system, ridged = for_each(for_each(values)), for_each(for_each(identity))
        system += jnp.diag((~self.others).astype(target.dtype))
        solve = unbatched_on_cpu(_solve_ridged)
        return solve(system, ridged, jnp.where(self.others, target, 0), jnp.maximum(ridge, least))

    def _factor_on_host(self, target: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        solution, pivots = np.zeros_like(target), self.pivots.argmax(axis=-1)
        member, n_rows = self.dual.member.transpose(0, 2, 1), len(self.matrix)
        for task in np.flatnonzero(self.others.any(axis=1)):
            slots = np.flatnonzero(self.others[task])
            rows = np.concatenate([pivots[task], slots]) % n_rows
            entries = partial(self.matrix.task(task).block, rows)
            found = _solve_dense(entries, member[task, slots], target[task, slots], ridge[task])
            solution[task, slots] = found
        return solution

    def _iterate(self, target: AnyArray, ridge: AnyArray, tol: AnyArray) -> AnyArray:
        """Conjugate gradients. Each step costs the free variables' kernel entries, no more.

        JAX's `cg` would compile the tiled product a second time, for its first residual.
        """

        def step(carry: tuple) -> tuple:
            solution, residual, direction, size, steps = carry
            image = self.times(direction, ridge)
            length = size / (direction * image).sum()
            residual = residual - length * image
            new_size = (residual**2).sum()
            solution = solution + length * direction
            return solution, residual, residual + new_size / size * direction, new_size, steps + 1

        size = (target**2).sum()
        return while_loop(
            self.dual.xp,
            lambda carry: (carry[3] > tol**2 * size) & (carry[4] < _MAX_ITERATIONS),
            step,
            (0 * target, target, target, size, 0),
        )[0]


def _least_ridge(size: Array, dtype: DTypeLike) -> Array:
    return float(jnp.finfo(dtype).eps) ** _LEAST_RIDGE * jnp.where(size > 0, size, 1)


def _solve_ridged(system: Array, ridged: Array, target: Array, ridge: Array) -> Array:
    def attempt(ridge: Array) -> Array:
        lower = lax.linalg.cholesky((system + ridge * ridged).T, symmetrize_input=False)
        return jax.scipy.linalg.cho_solve((lower, True), target)

    return _until_finite(attempt, target, ridge)


def _until_finite(attempt: Callable[[Array], Array], like: Array, ridge: Array) -> Array:
    """The first solution that succeeds, as the ridge grows."""
    return lax.while_loop(
        lambda carry: ~jnp.isfinite(carry[0]).all() & (carry[2] < _TRIES),
        lambda carry: (attempt(carry[1]), _GROWTH * carry[1], carry[2] + 1),
        (jnp.full_like(like, jnp.nan), ridge.astype(like.dtype), 0),
    )[0]


def _solve_packed(
    rows: KernelMatrix,
    member: Bool[Array, "k g"],
    target: Float[Array, " k"],
    count: Array,
    ridge: Array,
) -> Float[Array, " k"]:
    """Solve for the first `count` of k slots. `rows` holds the pivots and then the slots."""
    (n_slots, n_groups), dtype = member.shape, target.dtype
    width = min(_tile_size(), n_slots)
    used = (jnp.arange(n_slots) < count).reshape(-1, width)
    group = member.reshape(*used.shape, n_groups).astype(dtype)
    # With `c` the pivots' columns of K and `G` the groups' indicators, ZᵀKZ is
    # K − cGᵀ − Gcᵀ + G·K[pivots, pivots]·Gᵀ. Half of the last term joins each of the others.
    columns = rows.dense(rows.window(0, max(n_groups, 1)))
    size = jnp.abs(columns).max()
    corner, columns = jnp.split(columns[:, :n_groups], [n_groups])

    def attempt(ridge: Array) -> Array:
        ridged = corner + ridge * jnp.eye(n_groups, dtype=dtype)
        halves = columns.reshape(group.shape) - (group[..., None] * ridged[None, None]).sum(2) / 2

        def tile(i: Array, j: Array) -> Array:
            left, right = (rows.window(n_groups + k * width, width) for k in (i, j))
            entries = left.dense(right)
            for g in range(n_groups):
                entries -= jnp.outer(halves[i, :, g], group[j, :, g])
                entries -= jnp.outer(group[i, :, g], halves[j, :, g])
            diagonal = (jnp.eye(width, dtype=bool) & (i == j)).astype(dtype)
            real = used[i][:, None] & used[j][None, :]
            return jnp.where(real, entries + ridge * diagonal, diagonal)

        packed = jnp.where(used, target.reshape(used.shape), 0)
        return _solve_by_tiles(tile, packed, -(-count // width))

    least = _least_ridge(size, dtype)
    return _until_finite(attempt, target.reshape(used.shape), jnp.maximum(ridge, least)).ravel()


def _solve_dense(
    entries: Callable[[], Float[np.ndarray, "g+k g+k"]],
    member: Bool[np.ndarray, "k g"],
    target: Float[np.ndarray, " k"],
    ridge: float,
) -> Float[np.ndarray, " k"]:
    """`_solve_packed` by LAPACK, which works in the memory of the `entries`."""
    # The pure functions and a plain fit do not wait for this import.
    from scipy.linalg import blas, lapack

    n_groups = member.shape[1]
    group = np.concatenate([np.zeros((n_groups, n_groups)), member])
    for _ in range(_TRIES):
        # LAPACK stores by columns.
        matrix = entries().T
        size = np.abs(matrix[:, : max(n_groups, 1)]).max()
        ridge = max(ridge, np.finfo(float).eps ** _LEAST_RIDGE * (size or 1))
        np.einsum("ii->i", matrix)[:] += ridge
        if n_groups:
            halves = matrix[:, :n_groups] - group @ matrix[:n_groups, :n_groups] / 2
            matrix = blas.dsyr2k(-1, halves, group, 1, matrix, lower=True, overwrite_c=True)
            # The pivots' rows become those of the identity, which spares a copy without them.
            matrix[:, :n_groups] = np.eye(len(matrix), n_groups)
        padded = np.concatenate([np.zeros(n_groups), target])
        _, solution, failed = lapack.dposv(matrix, padded, lower=True, overwrite_a=True)
        if not failed:
            return solution[n_groups:]
        ridge *= _GROWTH
    return np.full(len(target), np.nan)


def _tile_size() -> int:
    """The side of a tile: three fit a CPU core's cache, and one keeps a GPU busy."""
    return 128 if on_cpu() else 1024


def _solve_by_tiles(
    tile: Callable[[Array, Array], Float[Array, "w w"]], target: Float[Array, "t w"], count: Array
) -> Float[Array, "t w"]:
    """Solve with the leading `count` × `count` tiles of a matrix. NaN if it is not definite.

    It is a Cholesky solve whose size is a run-time value, so one compiled program serves every
    number of free variables. `tile(i, j)` is only called for `i ≥ j`.
    """
    n_tiles, width = target.shape

    def at(i: Array, j: Array) -> Array:
        return i * (i + 1) // 2 + j

    def divide(values: Array, triangle: Array, transposed: bool) -> Array:
        return lax.linalg.triangular_solve(triangle, values, lower=True, transpose_a=transposed)

    def factor_row(i: Array, factor: Array) -> Array:
        def factor_tile(j: Array, factor: Array) -> Array:
            rest = lax.fori_loop(
                0, j, lambda k, rest: rest - dot(factor[at(i, k)], factor[at(j, k)].T), tile(i, j)
            )
            done = lax.cond(
                i == j,
                lambda rest, _: lax.linalg.cholesky(rest, symmetrize_input=False),
                lambda rest, triangle: divide(rest, triangle, True),
                rest,
                factor[at(j, j)],
            )
            return factor.at[at(i, j)].set(done)

        return lax.fori_loop(0, i + 1, factor_tile, factor)

    empty = jnp.zeros((n_tiles * (n_tiles + 1) // 2, width, width), target.dtype)
    factor = lax.fori_loop(0, count, factor_row, empty)

    def forward(i: Array, x: Array) -> Array:
        rest = lax.fori_loop(0, i, lambda k, rest: rest - dot(factor[at(i, k)], x[k]), x[i])
        return x.at[i].set(divide(rest[None], factor[at(i, i)], True)[0])

    def backward(step: Array, x: Array) -> Array:
        i = count - 1 - step
        rest = lax.fori_loop(i + 1, count, lambda k, rest: rest - dot(x[k], factor[at(k, i)]), x[i])
        return x.at[i].set(divide(rest[None], factor[at(i, i)], False)[0])

    return lax.fori_loop(0, count, backward, lax.fori_loop(0, count, forward, target))
