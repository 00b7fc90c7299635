"""Active-set methods, in NumPy (Scheinberg, 2006).

Each step is a Newton step on the free variables, cut short at the first bound that it meets.
`active_set_steps` rescues a stalled solve, and `polished` makes a converged solution exact.
"""

import numpy as np
from jaxtyping import Bool, Float

from jaxkern.operators.stored import Operator
from jaxkern.solver.dual import Dual, per_row
from jaxkern.solver.free_system import FreeSystem
from jaxkern.solver.projection import repair
from jaxkern.solver.state import Solution, Status

# The most free variables for `active_set_steps`, which may factor their matrix once for each.
MOST_FREE = 160
# The ridge that lets a singular matrix be factored, relative to its largest entry.
_RIDGE = 1e-13
# The most steps that `polished` takes.
_MOST_STEPS = 30
# The violation that counts as exact, relative to the outputs and the targets.
_EXACT = 1e-9


def active_set_steps(
    matrix: Float[np.ndarray, "q q"],
    dual: Dual,
    start: Float[np.ndarray, " q"],
    neg_grad: Float[np.ndarray, " q"],
) -> tuple[Float[np.ndarray, " q"], Float[np.ndarray, " q"]]:
    """A point with the sums of `start` whose free variables are optimal, and its `neg_grad`.

    Where more variables are free than the matrix has rank, as with a linear kernel on unscaled
    features, the objective is linear along some directions, and first-order methods stall. A step
    along such a direction runs to the next bound, which fixes one more variable.
    """
    point, neg_grad = start.copy(), neg_grad.copy()
    lower, upper, member = dual.lower, dual.upper, dual.member
    while len(free := np.flatnonzero((lower < point) & (point < upper))):
        block, groups = matrix[np.ix_(free, free)], member[:, free]
        # The projection on the changes that keep each group's sum.
        plane = np.eye(len(free)) - groups.T @ (groups / groups.sum(axis=1, keepdims=True).clip(1))
        ridge = _RIDGE * (np.abs(block).max() or 1) * np.eye(len(free))
        step = plane @ np.linalg.solve(plane @ block @ plane + ridge, plane @ neg_grad[free])
        slope, curvature = step @ neg_grad[free], step @ block @ step
        best = slope / curvature if curvature > 0 else np.inf
        moved, blocked = _ratio_test(point[free], step, best, lower[free], upper[free])
        if not (slope > 0 and np.isfinite(moved).all()):
            break
        neg_grad -= (moved - point[free]) @ matrix[free]
        point[free] = moved
        if not blocked.any():
            break
    return point, neg_grad


@np.errstate(all="ignore")
def polished(
    matrix: Operator, dual: Dual, solution: Solution
) -> tuple[Solution, Bool[np.ndarray, " t"]]:
    """A batch's exact solutions, and a mask of the duals for which one was found.

    From a converged solution, the exact one is usually one Newton step away.
    """
    variables, outputs = solution.variables, solution.outputs
    going = solution.status == Status.CONVERGED
    if matrix.eps > Operator.eps:
        # The solver may have left float32's errors on the rows that are far from the margin.
        coef = per_row(variables, len(matrix))
        outputs = matrix.times(coef, (coef != 0) & going[:, None])
    goal = _EXACT * np.maximum(np.abs(outputs).max(axis=1), np.abs(dual.linear).max(axis=1))
    free, exact, zeros = dual.free(variables), np.zeros(len(going), bool), np.zeros(len(going))
    for _ in range(_MOST_STEPS):
        system = FreeSystem.of(matrix, dual, free & going[:, None])
        target = system.reduce(dual.neg_grad(outputs))
        step = system.expand(system.solve(target, ridge=zeros, tol=zeros + _EXACT))
        moved, blocked = _ratio_test(variables, step, 1, dual.lower, dual.upper)
        change = per_row(moved - variables, len(matrix))
        variables, outputs = moved, outputs + matrix.times(change, change != 0)
        neg_grad, settled = dual.neg_grad(outputs), np.asarray(~blocked.any(axis=1))
        exact |= going & settled & (dual.violation(variables, neg_grad) <= goal)
        if not (going := going & ~exact & np.isfinite(outputs).all(axis=1)).any():
            break
        # Once the free variables are optimal, those that should leave their bounds join them.
        reduced = neg_grad - dual.spread(dual.offsets(variables, neg_grad))
        movable = np.where(reduced > 0, variables < dual.upper, variables > dual.lower)
        violators = movable & (np.abs(reduced) > goal[:, None] / 2)
        free = (free & ~blocked) | (violators & settled[:, None])
    variables = repair(dual, variables)[0]
    offsets = dual.offsets(variables, dual.neg_grad(outputs))
    # The derivative takes its ridge from the violation, of which only rounding errors are left.
    found = solution._replace(
        variables=variables, outputs=outputs, offsets=offsets, violation=zeros
    )
    return found, exact


def _ratio_test(
    point: np.ndarray, step: np.ndarray, longest: float, lower: np.ndarray, upper: np.ndarray
) -> tuple[Float[np.ndarray, "*t v"], Bool[np.ndarray, "*t v"]]:
    """`point + longest·step`, cut short at the first bound, and the variables that block it."""
    bound = np.where(step > 0, upper, lower)
    room = np.where(step != 0, (bound - point) / step, np.inf)
    length = room.min(axis=-1, keepdims=True).clip(max=longest)
    return np.where(room <= length, bound, point + length * step), room <= length
