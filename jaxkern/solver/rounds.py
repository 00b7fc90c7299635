"""Rounds of decomposition: choose a working set, solve for it, and update every output."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.kernels.distance import lenient
from jaxkern.operators.matrix import KernelMatrix, pack
from jaxkern.solver import shards, working_set
from jaxkern.solver.arrays import AnyArray
from jaxkern.solver.dual import Dual, per_row
from jaxkern.solver.state import State, checked_violation, judged, unsolved
from jaxkern.solver.working_set import Descent, Method, Subproblem

# Changed variables per pass over the rows.
_STRIP = 128


def advance(
    matrix: KernelMatrix, dual: Dual, state: State, tol: Array, until: Array, accelerate: bool
) -> State:
    """Traced rounds, until `tol` is met, the outputs need a `refresh`, or the count is `until`."""
    n_rows, axis = len(matrix), dual.axis
    matrix = KernelMatrix(matrix.kernel, lenient(matrix.points), matrix.values)
    whole = len(state.working_set) == shards.count(dual, axis)
    eps, multiplicity = float(np.finfo(state.outputs.dtype).eps), len(dual) // n_rows

    def one_round(state: State) -> State:
        neg_grad, chosen = dual.neg_grad(state.outputs), state.working_set
        if not whole:
            chosen = working_set.choose(dual, state, neg_grad, tol)
        rows = chosen // len(dual) * n_rows + chosen % n_rows
        columns = KernelMatrix(matrix.kernel, shards.take(matrix.points, rows, axis))
        values = (
            columns.dense()
            if matrix.values is None
            else jnp.tile(matrix.values, [multiplicity] * 2)
        )

        def run(method: Method, needed: Array, problem: Subproblem, before: Descent) -> Descent:
            if method is not working_set.by_admm:
                return method(values, problem)
            return lax.cond(needed, method, lambda *_: before, values, problem)

        part, (old, neg_grad) = (
            dual.take(chosen),
            shards.take((state.variables, neg_grad), chosen, axis),
        )
        subsolver = state.subsolver if accelerate else None
        found, subsolver = working_set.solve(run, part, old, neg_grad, tol, subsolver, whole)
        subsolver = subsolver or state.subsolver
        # Each device solves the same subproblem. Different processors may round differently, so
        # they agree on one result by taking the maximum.
        failed = shards.largest(jnp.isnan(found.kernel_rms), axis)
        new, size, subsolver = shards.largest((found.point, found.kernel_rms, subsolver), axis)
        found = found._replace(point=new, kernel_rms=jnp.where(failed, jnp.nan, size))
        if matrix.values is None:
            outputs = _updated(matrix, columns, new - old, state.outputs)
        else:
            change = per_row(new - old, n_rows)
            outputs = state.outputs + matrix.times(change, change != 0)
        variables = shards.put(state.variables, shards.local(chosen, len(dual), axis), new)
        moved = state._replace(
            variables=variables, outputs=outputs, working_set=chosen, subsolver=subsolver
        )
        after = shards.take(dual.neg_grad(outputs), chosen, axis)
        return recorded(dual, moved, part, old, (neg_grad + after) / 2, found, eps, tol)

    def unfinished(state: State) -> Array:
        return unsolved(dual, state, tol, until) & (state.violation > state.output_error)

    return lax.while_loop(unfinished, one_round, state)


def recorded(
    dual: Dual,
    moved: State,
    part: Dual,
    old: Float[AnyArray, "*t q"],
    mean_neg_grad: Float[AnyArray, "*t q"],
    found: Descent,
    eps: float,
    tol: AnyArray,
) -> State:
    """A state whose variables and outputs have `moved`, with the rest brought up to date.

    Args:
        part, old: The working set's problem, and its variables before the round.
        mean_neg_grad: The mean of its `neg_grad` before and after the round.
        eps: The relative error of the kernel values by which the outputs were updated.
    """
    xp, new = dual.xp, found.point
    change, own_eps = new - old, float(np.finfo(old.dtype).eps)
    # However small a change is, the new value is rounded, and that moves its own output.
    stored = own_eps * xp.where(change != 0, found.scale * xp.abs(new), 0).max(axis=-1)
    error = xp.maximum(eps * found.kernel_rms * xp.linalg.norm(change, axis=-1), stored)
    # The fall in the objective, by the trapezoid rule, which is exact for a quadratic. The offsets
    # cancel in that sum, and are removed first for accuracy.
    gain = xp.where(change != 0, change * part.reduced(old, mean_neg_grad), 0).sum(axis=-1)
    moved = moved._replace(
        violation=checked_violation(dual, moved.variables, moved.outputs),
        rounds=moved.rounds + 1,
        output_error=shards.largest(xp.hypot(moved.output_error, error), dual.axis),
        kernel_rms=found.kernel_rms,
    )
    return judged(dual, moved, shards.largest(gain, dual.axis), tol)


def _updated(matrix: KernelMatrix, columns: KernelMatrix, change: Array, outputs: Array) -> Array:
    """`outputs` after a working set's change. Many variables stay on a bound, and cost nothing."""
    tiles, used = pack(change != 0, max(_STRIP, len(change) // 8))

    def add(i: Array, outputs: Array) -> Array:
        part = jnp.where(used[i], change[tiles[i]], 0)
        return outputs + matrix.apply(columns.take(tiles[i]), part)

    return lax.fori_loop(0, used[:, 0].sum(), add, outputs)
