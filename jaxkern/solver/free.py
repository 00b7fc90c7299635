"""The linear system on the free variables, which Newton steps and the derivative share.

A change that keeps each group's sum is fixed by all but one of the group's free variables: the
`pivot` takes up the rest. With `Z` the map from those others to the whole change, the system is
`Zᵀ(K + ridge·I)Z`. It is positive definite for conditionally PSD kernels too, and for an
indefinite one at a local minimum.
"""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkern.kernels.matrix import KernelMatrix, pack
from jaxkern.solver import cholesky
from jaxkern.solver.dual import Dual, per_row, per_variable

_MAX_ITERATIONS = 2000


class FreeSystem(eqx.Module):
    """The system for one set of free variables. Vectors have one entry per variable.

    Attributes:
        pivots: For each group, a mask of its pivot. It is empty if no variable is free.
        others: The free variables that are no pivot.
    """

    matrix: KernelMatrix
    dual: Dual
    pivots: Bool[Array, "g v"]
    others: Bool[Array, " v"]

    @classmethod
    def of(cls, matrix: KernelMatrix, dual: Dual, free: Bool[Array, " v"]) -> Self:
        candidates = dual.member & free[None, :]
        first = jnp.argmax(candidates, axis=1, keepdims=True)
        pivots = candidates & (jnp.arange(len(dual))[None, :] == first)
        return cls(matrix, dual, pivots, free & ~pivots.any(axis=0))

    def on_pivots(self, amounts: Float[Array, " g"]) -> Float[Array, " v"]:
        """The change that adds one amount to each group's pivot."""
        return jnp.where(self.pivots, amounts[:, None], 0).sum(axis=0)

    def expand(self, change: Float[Array, " v"]) -> Float[Array, " v"]:
        """`Z` times a vector."""
        change = jnp.where(self.others, change, 0)
        return change - self.on_pivots(self.dual.sums(change))

    def reduce(self, pull: Float[Array, " v"]) -> Float[Array, " v"]:
        """`Zᵀ` times a vector."""
        at_pivots = jnp.where(self.pivots, pull[None, :], 0).sum(axis=1)
        return jnp.where(self.others, pull - self.dual.spread(at_pivots), 0)

    def times(self, change: Float[Array, " v"], ridge: Array | float = 0.0) -> Float[Array, " v"]:
        """The system's matrix times a vector."""
        change = self.expand(change)
        rows = per_row(self.others | self.pivots.any(axis=0), len(self.matrix))
        outputs = self.matrix.times(per_row(change, len(rows)), rows, wanted=rows)
        return self.reduce(per_variable(outputs, len(change)) + ridge * change)

    def solve(self, target: Float[Array, " v"], ridge: Array, capacity: int) -> Float[Array, " v"]:
        """The solution, by factoring up to `capacity` variables and iterating beyond that."""
        fits = self.others.sum() <= capacity
        # Under `vmap` both ways run, so the one that is not needed is given nothing to do.
        direct = eqx.tree_at(lambda system: system.others, self, self.others & fits)
        solution = direct.factor_and_solve(target, ridge, capacity)
        if capacity >= len(target):
            return solution
        iterated, _ = jax.scipy.sparse.linalg.cg(
            lambda change: self.times(change, ridge),
            jnp.where(fits, 0, target),
            tol=float(jnp.finfo(target.dtype).eps) ** 0.5,
            maxiter=_MAX_ITERATIONS,
        )
        return jnp.where(fits, solution, iterated)

    def factor_and_solve(self, target: Array, ridge: Array, capacity: int) -> Float[Array, " v"]:
        """The solution when at most `capacity` variables are free.

        Duplicate rows make the matrix singular, so `ridge` is raised to just above rounding, and
        further if the factorisation fails.
        """
        slots, used = pack(self.others, cholesky.tile_size())
        n_tiles, width = min(len(slots), -(-capacity // slots.shape[1])), slots.shape[1]
        slots, used = slots[:n_tiles], used[:n_tiles]
        n_rows, dtype = len(self.matrix), target.dtype
        rows = self.matrix.take(slots % n_rows)
        group = self.dual.member.T[slots].astype(dtype)
        pivots = jnp.argmax(self.pivots, axis=1)
        # With `c` the pivots' columns of K and `G` the groups' indicators, ZᵀKZ is
        # K − cGᵀ − Gcᵀ + G·K[pivots, pivots]·Gᵀ. Half of the last term joins each of the others.
        columns = self.matrix.take(jnp.append(pivots, slots.ravel()) % n_rows).dense(
            self.matrix.take(jnp.append(pivots, slots[0, 0]) % n_rows)
        )
        size = jnp.abs(columns).max()
        corner, columns = jnp.split(columns[:, :-1], [len(pivots)])

        def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            _, ridge, tries = carry
            ridged = corner + ridge * jnp.eye(len(pivots), dtype=dtype)
            halves = (
                columns.reshape(group.shape) - (group[..., None] * ridged[None, None]).sum(2) / 2
            )

            def tile(i: Array, j: Array) -> Array:
                left, right = (jax.tree.map(lambda leaf, k=k: leaf[k], rows.points) for k in (i, j))
                entries = rows.kernel.block(left, right)
                for g in range(len(pivots)):
                    entries -= jnp.outer(halves[i, :, g], group[j, :, g])
                    entries -= jnp.outer(group[i, :, g], halves[j, :, g])
                diagonal = jnp.eye(width, dtype=bool) & (i == j)
                real = used[i][:, None] & used[j][None, :]
                return jnp.where(
                    real, entries + jnp.where(diagonal, ridge, 0), diagonal.astype(dtype)
                )

            packed = jnp.where(used, target[slots], 0)
            return cholesky.solve(tile, packed, used[:, 0].sum()), 100 * ridge, tries + 1

        least = jnp.finfo(dtype).eps ** 0.7 * jnp.where(size > 0, size, 1)
        solution = lax.while_loop(
            lambda carry: ~jnp.isfinite(carry[0]).all() & (carry[2] < 8),
            attempt,
            (jnp.full(slots.shape, jnp.nan, dtype), jnp.maximum(ridge, least).astype(dtype), 0),
        )[0]
        return jnp.zeros_like(target).at[slots].add(jnp.where(used, solution, 0))
