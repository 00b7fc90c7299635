"""Rounds of block descent: choose the worst violators, solve for them, update every output."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxkern.kernels.matrix import KernelMatrix
from jaxkern.solver.block import solve_block
from jaxkern.solver.dual import Dual
from jaxkern.solver.state import State, checked_violation, unsolved

# A block is solved to this share of its violation: the rest of the problem moves on anyway.
_SHARE = 0.1
# float32 serves a round whose rounding error stays below this share of the violation.
_NOISE = 0.01


def block_sizes(n_variables: int) -> list[int]:
    """Variables per round. The first size fits a CPU's cache, or is enough work for a GPU."""
    sizes = (256, 512, 1024, 2048) if jax.default_backend() == "cpu" else (2048, 4096)
    return sorted({min(n_variables, size) for size in sizes})


def advance(
    matrix: KernelMatrix, dual: Dual, state: State, tol: Array, until: Array, coarse: bool = False
) -> State:
    """Run rounds until `tol` is met, the outputs need a `refresh`, or the count reaches `until`.

    With `coarse`, outputs are updated from float32 kernel values where that is accurate enough.
    """
    n_rows, dtype = len(matrix), state.outputs.dtype
    rough = matrix.coarse() if coarse else matrix
    rough_dtype = jnp.float32 if coarse else dtype
    eps, rough_eps = float(jnp.finfo(dtype).eps), float(jnp.finfo(rough_dtype).eps)

    def one_round(state: State) -> State:
        pull = dual.pull(state.outputs)
        block = _choose(dual, state, pull)
        rows, part, old = block % n_rows, dual.take(block), state.variables[block]
        entries = matrix.take(rows).dense()
        goal = jnp.maximum(tol / 2, _SHARE * part.violation(old, pull[block]))
        new, curvature = solve_block(
            entries, part, old, pull[block], goal, state.curvature, rough_dtype
        )
        entry_size = jnp.sqrt(jnp.mean(entries**2, axis=1).max())
        size = entry_size * jnp.linalg.norm(new - old)
        cheap = rough_eps * size < _NOISE * state.violation
        updates = [lambda m=m: m.apply(m.take(rows), new - old) for m in (rough, matrix)]
        outputs = state.outputs + (lax.cond(cheap, *updates) if coarse else updates[1]())
        variables = state.variables.at[block].set(new, unique_indices=True)
        return state._replace(
            variables=variables,
            outputs=outputs,
            violation=checked_violation(dual, variables, outputs),
            block=block,
            rounds=state.rounds + 1,
            drift=jnp.hypot(state.drift, size * jnp.where(cheap, rough_eps, eps)),
            entry_size=entry_size,
            curvature=curvature,
        )

    def unfinished(state: State) -> Array:
        return unsolved(dual, state, tol, until) & (state.violation > state.drift)

    return lax.while_loop(unfinished, one_round, state)


def _choose(dual: Dual, state: State, pull: Array) -> Int[Array, " q"]:
    """The last block's free variables, and the worst violators in each direction.

    Each half of a block lists its older variables first, and they leave when too many are free.
    """
    size = len(state.block)
    if size == len(dual):
        return state.block
    halves = state.block.reshape(2, -1)
    free = dual.take(state.block).free(state.variables[state.block]).reshape(2, -1)
    room = size // 4 if size <= 256 else 3 * size // 8
    kept = free & (lax.cumsum(free.astype(jnp.int32), axis=1, reverse=True) <= room)
    # Descending scores above any violation keep their order.
    huge = float(jnp.finfo(jnp.float32).max)
    priority = jnp.where(
        kept, jnp.linspace(huge, huge / 2, size // 2, dtype=jnp.float32)[None], -huge
    )
    excess = (pull - dual.spread(dual.midpoints(state.variables, pull))).astype(jnp.float32)
    rising = jnp.where(state.variables < dual.upper, excess, -huge).at[halves[0]].max(priority[0])
    rising = rising.at[halves[1]].min(jnp.where(kept[1], -jnp.inf, huge).astype(jnp.float32))
    first = lax.top_k(rising, size // 2)[1]
    falling = jnp.where(state.variables > dual.lower, -excess, -huge).at[halves[1]].max(priority[1])
    return jnp.concatenate([first, lax.top_k(falling.at[first].set(-jnp.inf), size // 2)[1]])
