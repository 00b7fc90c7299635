"""Exact solutions of duals, by active-set steps from fits that meet a tolerance.

Where a solver stops within its tolerance depends on rounding, and so does the set of variables
that it leaves free. The gradient of a held-out loss jumps with that set, so two searches on one
problem would take different steps and end far apart. The exact solution depends smoothly on the
data. From a converged fit it is usually one Newton step away (Scheinberg, 2006).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxkern.machines.dual_machine import DualMachine, WarmStart
from jaxkern.machines.machine import Fit
from jaxkern.machines.problems import Problem, Stack, stacks
from jaxkern.operators.stored import Operator, Separate
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.threads import in_threads, serial_blas
from jaxkern.solver.dual import Dual, per_row
from jaxkern.solver.free_system import FreeSystem
from jaxkern.solver.projection import repair
from jaxkern.solver.state import Status

# Each step factors the free variables' matrix and passes over all rows. Beyond this many rows that
# would add half to a search's time, and the loss is so smooth that the path hardly matters.
_MOST_ROWS = 2048
_MOST_STEPS = 30
# The violation that counts as exact, relative to the outputs and the targets.
_EXACT = 1e-9


@serial_blas()
def polished(
    machine: DualMachine,
    matrix: Tiled,
    problems: Sequence[Problem],
    fits: Sequence[Fit],
    n_jobs: int | None,
) -> list[Fit]:
    """The fits, made exact. Those that are too large, failed or need too many steps stay."""

    def one(stack: Stack) -> dict[int, Fit]:
        before = [fits[k] for k in stack.positions]
        operator = Separate([matrix.take(rows) for rows in stack.problems.rows])
        return dict(zip(stack.positions, _polished(machine, operator, before), strict=True))

    batches = stacks(problems, [len(fit.values) for fit in fits], machine.multiplicity)
    batches = [stack for stack in batches if stack.problems.rows.shape[1] <= _MOST_ROWS]
    found = {k: fit for part in in_threads(one, batches, n_jobs) for k, fit in part.items()}
    return [found.get(k, fit) for k, fit in enumerate(fits)]


@np.errstate(all="ignore")
def _polished(machine: DualMachine, matrix: Operator, fits: list[Fit]) -> list[Fit]:
    # The solver's annotations speak of JAX arrays.
    batch: Any = WarmStart.stacked(fits)
    solution, dual = batch
    variables, outputs = solution.variables, solution.outputs
    converged = solution.status == Status.CONVERGED
    if matrix.eps > Operator.eps:
        # The solver may have left float32's errors on the rows that are far from the margin.
        coef = per_row(variables, len(matrix))
        outputs = matrix.times(coef, (coef != 0) & converged[:, None])
    variables, outputs, exact = _active_set(matrix, dual, variables, outputs, converged)
    offsets: Any = dual.offsets(variables, dual.neg_grad(outputs))
    # The derivative takes its ridge from the violation, of which only rounding errors are left.
    solution = solution._replace(
        variables=variables, outputs=outputs, offsets=offsets, violation=np.zeros(len(fits))
    )
    factor, intercept = machine.scale_and_intercept(offsets)
    coef = factor[:, None] * per_row(variables, len(matrix))
    values, states = (
        factor[:, None] * outputs + intercept[:, None],
        WarmStart(solution, dual).each(),
    )
    return [
        fit._replace(coef=coef[k], intercept=float(intercept[k]), values=values[k], state=states[k])
        if exact[k]
        else fit
        for k, fit in enumerate(fits)
    ]


def _active_set(
    matrix: Operator,
    dual: Any,
    variables: Float[Any, "t v"],
    outputs: Float[np.ndarray, "t n"],
    going: Bool[np.ndarray, " t"],
) -> tuple[Any, Float[np.ndarray, "t n"], Bool[np.ndarray, " t"]]:
    """New variables and outputs for the duals that are `going`, and which of them are optimal."""
    goal = _EXACT * np.maximum(np.abs(outputs).max(axis=1), np.abs(dual.linear).max(axis=1))
    free, exact = dual.free(variables), np.zeros(len(going), bool)
    for _ in range(_MOST_STEPS):
        moved, blocked = _newton_step(matrix, dual, variables, outputs, free & going[:, None])
        change = per_row(moved - variables, len(matrix))
        variables, outputs = moved, outputs + matrix.times(change, change != 0)
        neg_grad, settled = dual.neg_grad(outputs), ~blocked.any(axis=1)
        exact |= going & settled & (dual.violation(variables, neg_grad) <= goal)
        if not (going := going & ~exact & np.isfinite(outputs).all(axis=1)).any():
            break
        # Once the free variables are optimal, those that should leave their bounds join them.
        reduced = neg_grad - dual.spread(dual.offsets(variables, neg_grad))
        movable = np.where(reduced > 0, variables < dual.upper, variables > dual.lower)
        violators = movable & (np.abs(reduced) > goal[:, None] / 2)
        free = (free & ~blocked) | (violators & settled[:, None])
    return repair(dual, variables)[0], outputs, exact


def _newton_step(
    matrix: Operator, dual: Dual, variables: Any, outputs: Any, free: Any
) -> tuple[Float[Any, "t v"], Bool[Any, "t v"]]:
    """The point on the way to the `free` variables' optimum, and those whose bounds stop it."""
    system = FreeSystem.of(matrix, dual, free)
    target, no_ridge = system.reduce(dual.neg_grad(outputs)), np.zeros(len(free))
    step = system.expand(system.solve(target, no_ridge, no_ridge + _EXACT))
    bound = np.where(step > 0, dual.upper, dual.lower)
    room = np.where(step != 0, (bound - variables) / step, np.inf)
    length = room.min(axis=1, keepdims=True).clip(max=1)
    return np.where(room <= length, bound, variables + length * step), room <= length
