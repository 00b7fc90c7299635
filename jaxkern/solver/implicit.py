"""The derivative of a solution, from its optimality conditions. No loop is unrolled.

A variable on a bound moves with that bound. The free ones move so that each group keeps its sum
and the pulls on its free variables stay equal, which is one linear system. A reverse pass costs
that solve and one pass over kernel entries, whatever the number of parameters.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxkern.kernels.matrix import KernelMatrix
from jaxkern.solver.dual import Dual, per_row, per_variable
from jaxkern.solver.free import FreeSystem
from jaxkern.solver.state import Solution

# Free variables that are factored. Their triangle takes 69 MB in float64.
CAPACITY = 4096


def differentiable(
    matrix: KernelMatrix,
    dual: Dual,
    solution: Solution,
    wanted: Bool[Array, " n"] | None = None,
    ridge: Array | float = 0.0,
    capacity: int = CAPACITY,
    fixed_weights: bool = False,
) -> Solution:
    """`solution`, whose variables, outputs and offsets now depend on `matrix` and `dual`.

    Args:
        wanted: The rows whose outputs need a derivative. Fewer are cheaper.
        ridge: Damps directions of less curvature, which a rough solution does not resolve.
        fixed_weights: Promises that a box without width has no derivative, which saves work.
    """
    solution = lax.stop_gradient(solution)
    variables, n_rows = solution.variables, len(matrix)
    free = dual.free(variables)
    # A box without width opens to the side that its variable is pulled to.
    rises = dual.pull(solution.outputs) > dual.spread(solution.offsets)
    on_upper = (variables >= dual.upper) & (rises | (variables > dual.lower))
    # Without a free variable, the offset comes from rows on their bounds.
    unpinned = (dual.sums(free.astype(variables.dtype)) == 0).any()
    wanted = jnp.ones(n_rows, bool) if wanted is None else wanted | per_row(free, n_rows) | unpinned
    ridge = lax.stop_gradient(jnp.asarray(ridge, variables.dtype))
    support = per_row((variables != 0) | free if fixed_weights else moving(dual, variables), n_rows)
    known = (variables, solution.outputs, free, on_upper, support, wanted, ridge)
    variables, outputs = _solved(capacity, matrix, dual, known)
    offsets = dual.offsets(variables, dual.pull(outputs))
    return solution._replace(variables=variables, outputs=outputs, offsets=offsets)


def moving(dual: Dual, variables: Array) -> Bool[Array, " v"]:
    """The variables that are not zero, or may have a derivative that is not."""
    return (variables != 0) | dual.free(variables) | (dual.lower == dual.upper)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solved(capacity: int, matrix: KernelMatrix, dual: Dual, known: tuple) -> tuple[Array, Array]:
    return known[:2]


@_solved.defjvp
def _solved_jvp(capacity: int, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    matrix, dual, known = primals
    matrix_dot, dual_dot, _ = tangents
    _, _, free, on_upper, support, wanted, ridge = known
    # Calling the function itself, not reading `known`, gives derivatives of every order.
    variables, outputs = _solved(capacity, *primals)
    n_rows = len(matrix)
    system = FreeSystem.of(matrix, dual, free)

    forced = jnp.where(free, 0, jnp.where(on_upper, dual_dot.upper, dual_dot.lower))
    forced = forced + system.on_pivots(dual_dot.totals - dual.sums(forced))
    _, forced_outputs = jax.jvp(
        lambda matrix, coef: matrix.times(coef, support, wanted=wanted),
        (matrix, per_row(variables, n_rows)),
        (matrix_dot, per_row(forced, n_rows)),
    )
    change = lax.custom_linear_solve(
        system.times,
        system.reduce(dual_dot.linear - per_variable(forced_outputs, len(dual))),
        lambda _, target: system.solve(target, ridge, capacity),
        symmetric=True,
    )
    change = system.expand(change)
    free_outputs = matrix.times(per_row(change, n_rows), per_row(free, n_rows), wanted=wanted)
    return (variables, outputs), (forced + change, forced_outputs + free_outputs)
