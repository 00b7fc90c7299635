"""The driver for pure functions: one `while_loop`, under `jit`, `vmap` and every derivative."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.kernels.matrix import KernelMatrix
from jaxkern.solver.dual import Dual
from jaxkern.solver.implicit import differentiable
from jaxkern.solver.rounds import advance, block_size
from jaxkern.solver.state import Solution, State, refresh, rounding
from jaxkern.solver.status import Status

# Refreshes that fail to halve the violation, before rounding is blamed.
MAX_STALLS = 3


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
        return state, jnp.minimum(best, state.violation), stalls + (state.violation >= best / 2)

    def unfinished(carry: tuple[State, Array, Array]) -> Array:
        state, best, stalls = carry
        going = (state.violation > tol) & (state.rounds < max_rounds) & (stalls < MAX_STALLS)
        return state.feasible & (going | jnp.isinf(best) & (state.violation == 0))

    # The first cycle only refreshes, since it starts without a violation.
    state = blank(start, len(matrix))
    state = state._replace(
        entry_size=jnp.sqrt(jnp.mean(matrix.take(state.block % len(matrix)).dense() ** 2))
    )
    state = lax.while_loop(unfinished, cycle, (state, jnp.asarray(jnp.inf, start.dtype), 0))[0]
    return conclude(dual, state, tol, max_rounds)


def blank(start: Float[Array, " v"], n_rows: int) -> State:
    """A state that is ready for its first `refresh`."""
    zero = jnp.zeros((), start.dtype)
    block = jnp.arange(block_size(len(start)), dtype=jnp.int32)
    outputs = jnp.zeros(n_rows, start.dtype)
    return State(start, outputs, zero, block, jnp.int32(0), zero, zero, jnp.bool_(True))


def conclude(dual: Dual, state: State, tol: Array, max_rounds: Array) -> Solution:
    """The solution at a state that has just been refreshed."""
    met = state.violation <= tol
    status = jnp.select(
        [
            ~state.feasible,
            ~jnp.isfinite(state.violation),
            met & (rounding(state) <= tol),
            ~met & (state.rounds >= max_rounds),
        ],
        [
            Status.INFEASIBLE.value,
            Status.NOT_FINITE.value,
            Status.CONVERGED.value,
            Status.MAX_ITER.value,
        ],
        Status.ROUNDING.value,
    )
    pull = dual.pull(state.outputs)
    return Solution(
        state.variables,
        state.outputs,
        jnp.where(status >= Status.NOT_FINITE.value, jnp.nan, dual.offsets(state.variables, pull)),
        status.astype(jnp.int32),
        state.violation,
        dual.gap(state.variables, pull),
        state.rounds,
    )
