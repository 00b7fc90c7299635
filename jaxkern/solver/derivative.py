"""The derivative of a solution, from its optimality conditions. No loop is unrolled.

A variable on a bound moves with that bound. The free ones move so that each group keeps its sum
and the gradient stays equal on its free variables, which is one linear system. A reverse pass costs
that solve and one pass over kernel entries, whatever the number of parameters.

`differentiable` gives JAX the forward rule, from which it derives every other mode. `pull_back` is
that rule's transpose written out for NumPy, because JAX's takes seconds to trace and compile.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkern.operators.matrix import KernelMatrix
from jaxkern.operators.mesh import MeshMatrix
from jaxkern.operators.stored import Operator
from jaxkern.solver.arrays import AnyArray
from jaxkern.solver.dual import Dual, per_row, per_variable
from jaxkern.solver.free_system import FreeSystem
from jaxkern.solver.state import Solution

# Along a direction whose curvature is below about violation / |variables|, the tolerance leaves the
# solution undetermined. The ridge is this share of that ratio, so such directions add no noise.
_RIDGE = 0.03
# The linear system is solved at least to this relative residual, however rough the fit.
_ROUGHEST = 1e-3


def differentiable(matrix: KernelMatrix | MeshMatrix, dual: Dual, solution: Solution) -> Solution:
    """`solution`, whose variables, outputs and offsets now depend on `matrix` and `dual`."""
    solution = lax.stop_gradient(solution)
    known = (
        solution.variables,
        solution.outputs,
        _on_upper(dual, solution),
        _accuracy(dual, solution),
    )
    variables, outputs = _solved(matrix, dual, known)
    offsets = dual.offsets(variables, dual.neg_grad(outputs))
    return solution._replace(variables=variables, outputs=outputs, offsets=offsets)


def moving(dual: Dual, variables: AnyArray) -> Bool[AnyArray, " v"]:
    """The variables that are not zero, or may have a derivative that is not."""
    return (variables != 0) | dual.free(variables) | (dual.lower == dual.upper)


def _on_upper(dual: Dual, solution: Solution) -> Bool[AnyArray, " v"]:
    """Which variables follow their upper bound. If both are equal, the gradient decides."""
    rises = dual.neg_grad(solution.outputs) > dual.spread(solution.offsets)
    return (solution.variables >= dual.upper) & (rises | (solution.variables > dual.lower))


def _accuracy(
    dual: Dual, solution: Solution
) -> tuple[Float[AnyArray, "*t"], Float[AnyArray, "*t"]]:
    """The linear system's ridge and relative tolerance, which follow the accuracy of the fit."""
    xp, eps = dual.xp, float(np.finfo(solution.outputs.dtype).eps)

    def relative_to(values: AnyArray) -> AnyArray:
        size = xp.abs(values).max(axis=-1)
        return solution.violation / xp.where(size > 0, size, xp.inf)

    tol = relative_to(solution.outputs).clip(eps**0.5, _ROUGHEST)
    return _RIDGE * relative_to(solution.variables), tol


def _solved(matrix: KernelMatrix | MeshMatrix, dual: Dual, known: tuple) -> tuple[Array, Array]:
    # Reverse mode through a `scan` inlines a `custom_jvp` function and drops its rule, which would
    # leave any further derivative zero. It does not open a checkpoint.
    return jax.checkpoint(_known, prevent_cse=False)(matrix, dual, known)


@jax.custom_jvp
def _known(matrix: KernelMatrix | MeshMatrix, dual: Dual, known: tuple) -> tuple[Array, Array]:
    return known[:2]


@_known.defjvp
def _solved_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    matrix, dual, (_, _, on_upper, (ridge, tol)) = primals
    matrix_dot, dual_dot, _ = tangents
    # Calling the function itself, not reading its argument, gives derivatives of every order.
    variables, outputs = _solved(*primals)
    n_rows, free = len(matrix), dual.free(variables)
    system = FreeSystem.of(matrix, dual, free)

    forced = jnp.where(free, 0, jnp.where(on_upper, dual_dot.upper, dual_dot.lower))
    forced = forced + system.on_pivots(dual_dot.totals - dual.sums(forced))
    support = per_row(moving(dual, variables), n_rows)
    _, forced_outputs = jax.jvp(
        lambda matrix, coef: matrix.times(coef, support),
        (matrix, per_row(variables, n_rows)),
        (matrix_dot, per_row(forced, n_rows)),
    )
    change = lax.custom_linear_solve(
        lambda change: system.times(change, ridge),
        system.reduce(dual_dot.linear - per_variable(forced_outputs, len(dual))),
        lambda _, target: system.solve(target, ridge, tol),
        symmetric=True,
    )
    change = system.expand(change)
    free_outputs = matrix.times(per_row(change, n_rows), per_row(free, n_rows))
    return (variables, outputs), (forced + change, forced_outputs + free_outputs)


def pull_back(
    matrix: Operator,
    dual: Dual,
    solution: Solution,
    by_outputs: Float[np.ndarray, "t n"],
    by_offsets: Float[np.ndarray, "t g"],
) -> tuple[Float[np.ndarray, "t n"], Dual]:
    """Cotangents of a batch's outputs and offsets as cotangents of its matrices and problems.

    A matrix's cotangent has rank one: the outer product of the first result and the coefficients.
    """
    variables, n_rows = solution.variables, len(matrix)
    free = dual.free(variables)
    system = FreeSystem.of(matrix, dual, free)
    shares = dual.offset_shares(variables, dual.neg_grad(solution.outputs))
    by_neg_grad = (by_offsets[..., None] * shares).sum(axis=-2)
    by_outputs = by_outputs - per_row(by_neg_grad, n_rows)
    support = per_row(free | (variables != 0), n_rows)
    by_coef = matrix.times(by_outputs, by_outputs != 0, wanted=support)
    target = system.reduce(per_variable(by_coef, len(dual)))
    adjoint = system.expand(system.solve(target, *_accuracy(dual, solution)))
    response = per_row(adjoint, n_rows)
    by_coef = by_coef - matrix.times(response, response != 0, wanted=support)
    by_forced = per_variable(by_coef, len(dual))
    by_totals = system.at_pivots(by_forced)
    by_bound = np.where(free | (variables == 0), 0, by_forced - dual.spread(by_totals))
    on_upper = _on_upper(dual, solution)
    by_dual = Dual(by_neg_grad + adjoint, ~on_upper * by_bound, on_upper * by_bound, by_totals)
    return by_outputs - response, by_dual
