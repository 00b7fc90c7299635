"""The driver for pure functions: one `while_loop`, under `jit`, `vmap` and every derivative."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxkern.kernels.base import Points
from jaxkern.kernels.distance import without_raw
from jaxkern.operators.matrix import KernelMatrix
from jaxkern.operators.mesh import MeshMatrix
from jaxkern.runtime.compiling import unbatched_on_cpu
from jaxkern.solver import working_set
from jaxkern.solver.derivative import differentiable
from jaxkern.solver.dual import Dual
from jaxkern.solver.rounds import advance
from jaxkern.solver.state import MAX_STALLS, Solution, State, blank, conclude, refresh, unsolved

# Rows from which the size of the kernel values is judged before the first round.
_SAMPLE = 256
# Up to this many rows, the derivative reads stored values too. They fit in one tile.
_TINY = 128


def solve(
    matrix: KernelMatrix | MeshMatrix,
    dual: Dual,
    start: Float[Array, " v"],
    tol: Array,
    max_rounds: Array,
    accelerate: bool = True,
) -> Solution:
    """Solve from `start`, which need not be feasible.

    A small problem's kernel values are stored. Under `vmap`, duals over one matrix share them.
    """
    if isinstance(matrix, KernelMatrix) and len(matrix) <= _TINY:
        matrix = matrix.stored()
    fixed, problem, start, tol = lax.stop_gradient((matrix, dual, start, tol))
    if isinstance(fixed, KernelMatrix) and working_set.fits_whole(len(dual)):
        fixed = fixed.stored()
    # Under a true `vmap` each dual would wait for the slowest, and run ADMM in every round.
    iterate = unbatched_on_cpu(partial(_iterate, accelerate))
    return differentiable(matrix, dual, _in_front(iterate(fixed, problem, start, tol, max_rounds)))


@custom_vmap
def _in_front(solution: Solution) -> Solution:
    """Under nested `vmap`s, puts the batch axes first and in order.

    JAX assumes that a `custom_jvp` function and its rule leave them in the same place.
    """
    return solution


@_in_front.def_vmap
def _at_each_level(
    size: int, batched: list[Solution], solution: Solution
) -> tuple[Solution, Solution]:
    return _in_front(solution), batched[0]


def _iterate(
    accelerate: bool,
    matrix: KernelMatrix | MeshMatrix,
    dual: Dual,
    start: Array,
    tol: Array,
    max_rounds: Array,
) -> Solution:
    def cycle(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, best, stalls = carry
        # Aiming below `tol` leaves room for what the refresh finds.
        if isinstance(matrix, MeshMatrix):
            state = advance_on_mesh(matrix, dual, state, (0.9 * tol, max_rounds), accelerate)
        else:
            state = advance(matrix, dual, state, 0.9 * tol, max_rounds, accelerate)
        state = refresh(matrix, dual, state)
        stalls = jnp.where(state.violation >= best / 2, stalls + 1, stalls)
        return state, jnp.minimum(best, state.violation), stalls

    def unfinished(carry: tuple[State, Array, Array]) -> Array:
        state, best, stalls = carry
        first = jnp.isinf(best) & (state.violation == 0)
        return first | unsolved(dual, state, tol, max_rounds) & (stalls <= MAX_STALLS)

    state = blank(start, len(matrix), working_set.first_size(len(dual)))
    some = matrix.take(jnp.arange(min(len(matrix), _SAMPLE), dtype=jnp.int32))
    state = state._replace(kernel_rms=jnp.sqrt(jnp.mean(some.dense() ** 2)))
    # The first cycle only refreshes, since it starts without a violation.
    state = lax.while_loop(
        unfinished, cycle, (state, jnp.asarray(jnp.inf, start.dtype), jnp.int32(0))
    )[0]
    # A traced `tol` that was refused is NaN, and ends the loop at its start.
    violation = jnp.where(jnp.isnan(tol), jnp.nan, state.violation)
    return conclude(dual, state._replace(violation=violation), tol, max_rounds)


def advance_on_mesh(
    matrix: MeshMatrix, dual: Dual, state: State, limits: tuple, accelerate: bool
) -> State:
    """`advance`, with each device keeping only its own variables and outputs."""
    multiplicity, chosen = len(dual) // len(matrix), state.working_set
    if len(chosen) == len(dual):
        padded = multiplicity * (len(matrix) + -len(matrix) % matrix.mesh.size)
        state = state._replace(working_set=jnp.arange(padded, dtype=chosen.dtype))

    def split(values: Array) -> Array:
        return matrix.share(values.reshape(-1, len(matrix)).T).T.ravel()

    def join(values: Array, multiplicity: int) -> Array:
        joined = lax.all_gather(values.reshape(multiplicity, -1), matrix.axis, axis=1, tiled=True)
        return joined[:, : len(matrix)].ravel()

    def on_device(whole: tuple, points: Points) -> State:
        kernel, dual, state, (tol, until) = whole
        # The padding gets bounds of zero, which hold it fixed.
        own = jax.tree.map(split, dataclasses.replace(dual, totals=None))
        own = dataclasses.replace(own, totals=dual.totals, axis=matrix.axis)
        state = state._replace(variables=split(state.variables), outputs=split(state.outputs))
        state = advance(KernelMatrix(kernel, points), own, state, tol, until, accelerate)
        variables, outputs = join(state.variables, multiplicity), join(state.outputs, 1)
        return state._replace(variables=variables, outputs=outputs)

    # Raw rows would double what a round exchanges. The refresh that follows has them.
    state = matrix.on_devices(
        on_device, (matrix.kernel, dual, state, limits), without_raw(matrix.points)
    )
    return state._replace(working_set=chosen) if len(chosen) == len(dual) else state
