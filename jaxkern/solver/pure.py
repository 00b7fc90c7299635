"""The driver for pure functions: one `while_loop`, under `jit`, `vmap` and every derivative."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.kernels.matrix import KernelMatrix
from jaxkern.solver.dual import Dual
from jaxkern.solver.implicit import differentiable
from jaxkern.solver.mesh_matrix import advance
from jaxkern.solver.rounds import block_sizes
from jaxkern.solver.state import MAX_STALLS, Solution, State, blank, conclude, refresh, unsolved


def solve(
    matrix: KernelMatrix, dual: Dual, start: Float[Array, " v"], tol: Array, max_rounds: Array
) -> Solution:
    """Solve from `start`, which need not be feasible."""
    return differentiable(
        matrix, dual, _iterate(*lax.stop_gradient((matrix, dual, start, tol)), max_rounds)
    )


def _iterate(
    matrix: KernelMatrix, dual: Dual, start: Array, tol: Array, max_rounds: Array
) -> Solution:
    def cycle(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, best, stalls = carry
        # Aiming below `tol` leaves room for what the refresh finds.
        state = refresh(matrix, dual, advance(matrix, dual, state, 0.9 * tol, max_rounds))
        stalls = jnp.where(state.violation >= best / 2, stalls + 1, stalls)
        return state, jnp.minimum(best, state.violation), stalls

    def unfinished(carry: tuple[State, Array, Array]) -> Array:
        state, best, stalls = carry
        first = jnp.isinf(best) & (state.violation == 0)
        return first | unsolved(dual, state, tol, max_rounds) & (stalls <= MAX_STALLS)

    # The first cycle only refreshes, since it starts without a violation.
    state = blank(start, len(matrix), block_sizes(len(dual))[0])
    state = state._replace(
        entry_size=jnp.sqrt(jnp.mean(matrix.take(state.block % len(matrix)).dense() ** 2))
    )
    state = lax.while_loop(
        unfinished, cycle, (state, jnp.asarray(jnp.inf, start.dtype), jnp.int32(0))
    )[0]
    # A traced `tol` that was refused is NaN, and ends the loop at its start.
    violation = jnp.where(jnp.isnan(tol), jnp.nan, state.violation)
    return conclude(dual, state._replace(violation=violation), tol, max_rounds)
