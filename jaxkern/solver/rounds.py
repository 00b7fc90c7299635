"""Rounds of block descent: choose the worst violators, solve for them, update every output."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxkern.kernels.matrix import KernelMatrix
from jaxkern.solver.block import solve_block
from jaxkern.solver.dual import Dual
from jaxkern.solver.state import State, checked_violation

# A block is solved to this share of its violation: the rest of the problem moves on anyway.
_SHARE = 0.1
_MAX_BLOCK_STEPS = 500


def block_size(n_variables: int) -> int:
    """Variables per round: a matrix that fits a CPU's cache, or enough work for a GPU."""
    return min(n_variables, 256 if jax.default_backend() == "cpu" else 2048)


def advance(
    matrix: KernelMatrix, dual: Dual, state: State, tol: Array, until: Array, coarse: bool = False
) -> State:
    """Run rounds until `tol` is met, the outputs need a `refresh`, or the count reaches `until`.

    With `coarse`, rows outside the block are updated from float32 kernel values.
    """
    n_rows = len(matrix)
    everything = matrix.coarse() if coarse else matrix
    eps = jnp.finfo(jnp.float32 if coarse else state.outputs.dtype).eps

    def one_round(state: State) -> State:
        pull = dual.pull(state.outputs)
        block = _choose(dual, state, pull)
        rows, part, old = block % n_rows, dual.take(block), state.variables[block]
        entries = matrix.take(rows).dense()
        goal = jnp.maximum(tol / 2, _SHARE * part.violation(old, pull[block]))
        new = solve_block(entries, part, old, pull[block], goal, _MAX_BLOCK_STEPS)
        outputs = state.outputs + everything.apply(everything.take(rows), new - old)
        variables = state.variables.at[block].set(new, unique_indices=True)
        entry_size = jnp.sqrt(jnp.mean(entries**2, axis=1).max())
        return state._replace(
            variables=variables,
            outputs=outputs,
            violation=checked_violation(dual, variables, outputs),
            block=block,
            rounds=state.rounds + 1,
            drift=jnp.hypot(state.drift, entry_size * jnp.linalg.norm(new - old)),
            entry_size=entry_size,
        )

    def unfinished(state: State) -> Array:
        return (state.violation > jnp.maximum(tol, eps * state.drift)) & (state.rounds < until)

    return lax.while_loop(unfinished, one_round, state)


def _choose(dual: Dual, state: State, pull: Array) -> Int[Array, " q"]:
    """The newer half of the last block, and the worst violators in each direction."""
    size = len(state.block)
    if size == len(dual):
        return state.block
    excess = (pull - dual.spread(dual.midpoints(state.variables, pull))).astype(jnp.float32)
    chosen = state.block[size // 2 :]
    last = jnp.finfo(jnp.float32).min
    for score, movable in [
        (excess, state.variables < dual.upper),
        (-excess, state.variables > dual.lower),
    ]:
        score = jnp.where(movable, score, last).at[chosen].set(-jnp.inf)
        chosen = jnp.concatenate([chosen, lax.top_k(score, size // 4)[1]])
    return chosen
