"""Rounds of block descent: choose the worst violators, solve for them, update every output."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxkern.kernels.matrix import KernelMatrix, pack
from jaxkern.solver import shards
from jaxkern.solver.block import Entries, solve_block
from jaxkern.solver.dual import Dual
from jaxkern.solver.state import IMPLICIT, State, checked_violation, judged, unsolved

# A block is solved to this share of its violation: the rest of the problem moves on anyway.
_SHARE = 0.2
# float32 serves a round whose rounding error stays below this share of the violation.
_NOISE = 0.01
# Kernel values beyond this size, or its inverse, come too near the limits of float32.
_RANGE = 1e25
# Changed variables per pass over the rows.
_STRIP = 128


def block_sizes(n_variables: int) -> list[int]:
    """Variables per round. The first size fits a CPU's cache, or is enough work for a GPU."""
    sizes = (256, 512, 1024, 2048, 4096) if jax.default_backend() == "cpu" else (2048, 4096)
    return sorted({min(n_variables, size) for size in sizes})


def advance(
    matrix: KernelMatrix, dual: Dual, state: State, tol: Array, until: Array, coarse: bool = False
) -> State:
    """Run rounds until `tol` is met, the outputs need a `refresh`, or the count reaches `until`.

    With `coarse`, outputs are updated from float32 kernel values where that is accurate enough.
    """
    n_rows, dtype, axis = len(matrix), state.outputs.dtype, dual.axis
    rough = matrix.coarse() if coarse else matrix
    eps, rough_eps = (
        float(np.finfo(dtype).eps),
        float(np.finfo(np.float32 if coarse else dtype).eps),
    )

    def one_round(state: State) -> State:
        pull = dual.pull(state.outputs)
        block = _choose(dual, state, pull)
        rows = block // len(dual) * n_rows + block % n_rows
        columns = KernelMatrix(matrix.kernel, shards.take(matrix.points, rows, axis))
        part, (old, pull) = dual.take(block), shards.take((state.variables, pull), block, axis)
        goal = jnp.maximum(tol / 2, _SHARE * part.violation(old, pull))
        entries = _entries(columns, part, state.terrain.delicate, coarse)
        new, fall, terrain = solve_block(
            entries, columns.dense, part, old, pull, goal, state.terrain
        )
        # Every device solves the block. Unlike processors round differently, so they settle on one.
        new, entry_size = shards.largest((new, entries.size), axis)
        faults = shards.largest(
            ~jnp.isfinite(entries.matrix.sum().astype(dtype) + entries.size), axis
        )
        entry_size = jnp.where(faults, jnp.nan, entry_size)
        size = entry_size * jnp.linalg.norm(new - old)
        in_range = (entry_size > 1 / _RANGE) & (entry_size < _RANGE)
        # Beside an inverse, an exact update costs little.
        cheap = (rough_eps * size < _NOISE * state.violation) & (state.terrain.aid != IMPLICIT)
        cheap &= in_range & ~state.terrain.delicate

        def exactly() -> Array:
            return _updated(matrix, columns, new - old, state.outputs)

        def roughly() -> Array:
            return _updated(rough, columns.coarse(), new - old, state.outputs)

        outputs = lax.cond(cheap, roughly, exactly) if coarse else exactly()
        # However small a change is, the new value is rounded, and that moves its own output.
        stored = eps * jnp.where(new != old, entries.scale * jnp.abs(new), 0).max()
        error = jnp.maximum(size * jnp.where(cheap, rough_eps, eps), stored)
        drift = shards.largest(jnp.hypot(state.drift, error), axis)
        pull_after = shards.take(dual.pull(outputs), block, axis)
        if coarse:
            # Once float32 values mislead a round, the rest use float64. Gross errors are undone.
            surprise = jnp.ptp(pull - pull_after - fall)
            harmless = in_range & (surprise < state.violation)
            undo = shards.largest(~harmless & ~state.terrain.delicate, axis)
            new, outputs, drift, entry_size, terrain = jax.tree.map(
                partial(jnp.where, undo),
                (old, state.outputs, state.drift, state.entry_size, state.terrain),
                (new, outputs, drift, entry_size, terrain),
            )
            terrain = terrain._replace(delicate=terrain.delicate | undo | (surprise > goal))
        variables = state.variables.at[shards.local(block, len(dual), axis)].set(new, mode="drop")
        # The trapezoid rule is exact for a quadratic. The offsets would only add rounding errors.
        mean_pull = (pull + pull_after) / 2 - part.spread(part.midpoints(old, pull))
        gain = jnp.sum(jnp.where(new != old, (new - old) * mean_pull, 0))
        state = state._replace(
            variables=variables,
            outputs=outputs,
            violation=checked_violation(dual, variables, outputs),
            block=block,
            rounds=state.rounds + 1,
            drift=drift,
            entry_size=entry_size,
            terrain=shards.largest(terrain, axis),
        )
        return judged(dual, state, shards.largest(gain, axis), tol)

    def unfinished(state: State) -> Array:
        return unsolved(dual, state, tol, until) & (state.violation > state.drift)

    return lax.while_loop(unfinished, one_round, state)


def _entries(columns: KernelMatrix, part: Dual, delicate: Array, coarse: bool) -> Entries:
    """A block's matrix. In float64 it costs several times as much, so that waits for a need."""

    def exactly() -> Entries:
        return Entries.of(columns.dense(), part)

    def roughly() -> Entries:
        return Entries.of(columns.coarse().dense(), part)

    return lax.cond(delicate, exactly, roughly) if coarse else exactly()


def _updated(matrix: KernelMatrix, columns: KernelMatrix, change: Array, outputs: Array) -> Array:
    """`outputs` after a block's change. Many variables stay on a bound, and cost nothing."""
    tiles, used = pack(change != 0, max(_STRIP, len(change) // 8))

    def add(i: Array, outputs: Array) -> Array:
        part = jnp.where(used[i], change[tiles[i]], 0)
        return outputs + matrix.apply(columns.take(tiles[i]), part)

    return lax.fori_loop(0, used[:, 0].sum(), add, outputs)


def _choose(dual: Dual, state: State, pull: Array) -> Int[Array, " q"]:
    """The last block's free variables, and the worst violators in each direction.

    Each half of a block lists its older variables first, and they leave when too many are free.
    """
    size, variables, axis = len(state.block), state.variables, dual.axis
    if size == shards.count(dual, axis):
        return state.block
    free = shards.take(dual.free(variables), state.block, axis).reshape(2, -1)
    room = size // 4 if size <= 256 else 3 * size // 8
    kept = free & (lax.cumsum(free.astype(jnp.int32), axis=1, reverse=True) <= room)
    kept = jnp.where(kept, shards.local(state.block, len(dual), axis).reshape(2, -1), len(dual))
    # Descending scores above any violation keep their order.
    huge = float(np.finfo(np.float32).max)
    priority = np.linspace(huge, huge / 2, size // 2, dtype=np.float32)
    excess = (pull - dual.spread(dual.midpoints(variables, pull))).astype(jnp.float32)

    def best(movable: Array, scores: Array, keep: Array, skip: Array) -> Array:
        scores = jnp.where(movable, scores, -huge).at[keep].set(priority, mode="drop")
        return shards.top(scores.at[skip].set(-jnp.inf, mode="drop"), size // 2, axis)

    rising = best(variables < dual.upper, excess, kept[0], kept[1])
    falling = best(variables > dual.lower, -excess, kept[1], shards.local(rising, len(dual), axis))
    return jnp.concatenate([rising, falling])
