"""The linear system on the free variables, on which the derivative rests.

A change that keeps each group's sum is fixed by all but one of the group's free variables: the
`pivot` takes up the rest. With `Z` the map from those others to the whole change, the system is
`Zᵀ(K + ridge·I)Z`. It is positive definite for conditionally PSD kernels too, and for an
indefinite one at a local minimum.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkern.kernels.matrix import KernelMatrix, pack
from jaxkern.solver import cholesky
from jaxkern.solver.arrays import while_loop
from jaxkern.solver.compiling import host_jit
from jaxkern.solver.dual import Dual, per_row, per_variable

# How many variables are factored. Under `jit` the room is taken whether or not it is used: 69 MB.
# From Python it is the least that fits, up to 270 MB.
_PURE_CAPACITY = 4096
HOST_CAPACITIES = (1024, 2560, 4096, 6144, 8192)
_MAX_ITERATIONS = 2000


class FreeSystem(NamedTuple):
    """The system for one set of free variables. Vectors have one entry per variable.

    Attributes:
        matrix: A `KernelMatrix` for JAX arrays, or a `HostMatrix` for NumPy's.
        pivots: For each group, a mask of its pivot. It is empty if no variable is free.
        others: The free variables that are no pivot.
    """

    matrix: Any
    dual: Dual
    pivots: Bool[Array, "g v"]
    others: Bool[Array, " v"]

    @classmethod
    def of(cls, matrix: Any, dual: Dual, free: Bool[Array, " v"]) -> Self:
        candidates = dual.member & free[None, :]
        first = candidates.argmax(axis=1, keepdims=True)
        pivots = candidates & (dual.xp.arange(len(dual))[None, :] == first)
        return cls(matrix, dual, pivots, free & ~pivots.any(axis=0))

    def on_pivots(self, amounts: Float[Array, " g"]) -> Float[Array, " v"]:
        """The change that adds one amount to each group's pivot."""
        return self.dual.xp.where(self.pivots, amounts[:, None], 0).sum(axis=0)

    def at_pivots(self, values: Float[Array, " v"]) -> Float[Array, " g"]:
        return self.dual.xp.where(self.pivots, values[None, :], 0).sum(axis=1)

    def expand(self, change: Float[Array, " v"]) -> Float[Array, " v"]:
        """`Z` times a vector."""
        change = self.dual.xp.where(self.others, change, 0)
        return change - self.on_pivots(self.dual.sums(change))

    def reduce(self, pull: Float[Array, " v"]) -> Float[Array, " v"]:
        """`Zᵀ` times a vector."""
        return self.dual.xp.where(self.others, pull - self.dual.spread(self.at_pivots(pull)), 0)

    def times(self, change: Float[Array, " v"], ridge: Any = 0.0) -> Float[Array, " v"]:
        """The system's matrix times a vector."""
        change = self.expand(change)
        rows = per_row(self.others | self.pivots.any(axis=0), len(self.matrix))
        outputs = self.matrix.times(per_row(change, len(rows)), rows, wanted=rows)
        return self.reduce(per_variable(outputs, len(change)) + ridge * change)

    def solve(self, target: Float[Array, " v"], ridge: Any, tol: Any) -> Float[Array, " v"]:
        """The solution, by factoring, or if it is too large by iterating to a relative `tol`."""
        count = self.others.sum()
        if self.dual.xp is np:
            room = next((size for size in HOST_CAPACITIES if size >= count), None)
            return (
                self._factor_on_host(target, ridge, room)
                if room
                else self._iterate(target, ridge, tol)
            )
        if len(target) <= _PURE_CAPACITY:
            return self._factor(target, ridge, count)
        # Under `vmap` both branches of a `cond` run, so the way that is not needed gets no work.
        fits = count <= _PURE_CAPACITY
        factored = self._factor(target, ridge, jnp.where(fits, count, 0))
        return jnp.where(fits, factored, self._iterate(jnp.where(fits, 0, target), ridge, tol))

    def _factor(self, target: Array, ridge: Array, count: Array) -> Array:
        slots = pack(self.others, cholesky.tile_size())[0].ravel()[:_PURE_CAPACITY]
        pivots = self.pivots.argmax(axis=1).astype(slots.dtype)
        rows = self.matrix.take(jnp.append(pivots, slots) % len(self.matrix))
        solution = _solve_packed(rows, self.dual.member.T[slots], target[slots], count, ridge)
        return jnp.zeros_like(target).at[slots].add(solution)

    def _factor_on_host(self, target: Any, ridge: float, room: int) -> Any:
        solution, others = np.zeros_like(target), np.flatnonzero(self.others)
        if len(others):
            width = cholesky.tile_size()
            slots = others[np.minimum(np.arange(-(-room // width) * width), len(others) - 1)]
            rows = self.matrix.take(np.append(self.pivots.argmax(axis=1), slots) % len(self.matrix))
            found = _solve_on_host(
                rows, self.dual.member.T[slots], target[slots], len(others), float(ridge)
            )
            solution[others] = np.asarray(found)[: len(others)]
        return solution

    def _iterate(self, target: Array, ridge: Any, tol: Any) -> Array:
        """Conjugate gradients. Each step costs the free variables' kernel entries, no more."""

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


def _solve_packed(
    rows: KernelMatrix,
    member: Bool[Array, "k g"],
    target: Float[Array, " k"],
    count: Array,
    ridge: Array,
) -> Float[Array, " k"]:
    """Solve for the first `count` of k slots. `rows` holds the pivots and then the slots.

    Duplicate rows make the matrix singular, so `ridge` is raised to just above rounding, and
    further if the factorisation fails.
    """
    (n_slots, n_groups), dtype = member.shape, target.dtype
    width = min(cholesky.tile_size(), n_slots)
    used = (jnp.arange(n_slots) < count).reshape(-1, width)
    group = member.reshape(*used.shape, n_groups).astype(dtype)
    # With `c` the pivots' columns of K and `G` the groups' indicators, ZᵀKZ is
    # K − cGᵀ − Gcᵀ + G·K[pivots, pivots]·Gᵀ. Half of the last term joins each of the others.
    columns = rows.dense(rows.window(0, max(n_groups, 1)))
    size = jnp.abs(columns).max()
    corner, columns = jnp.split(columns[:, :n_groups], [n_groups])

    def attempt(carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        _, ridge, tries = carry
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
        return cholesky.solve(tile, packed, -(-count // width)), 100 * ridge, tries + 1

    least = float(jnp.finfo(dtype).eps) ** 0.75 * jnp.where(size > 0, size, 1)
    return lax.while_loop(
        lambda carry: ~jnp.isfinite(carry[0]).all() & (carry[2] < 8),
        attempt,
        (jnp.full(used.shape, jnp.nan, dtype), jnp.maximum(ridge, least).astype(dtype), 0),
    )[0].ravel()


_solve_on_host = host_jit()(_solve_packed)
