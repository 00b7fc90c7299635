"""Active-set steps on a few free variables, in NumPy (Scheinberg, 2006).

Where more variables are free than the matrix has rank, as with a linear kernel on unscaled
features, the objective is linear along some directions. First-order methods crawl along those, or
circle. A Newton step runs to the next bound, and so leaves one variable less free.
"""

import numpy as np
from jaxtyping import Float

from jaxkern.solver.dual import Dual

# Each step factors their matrix, and there may be as many steps as variables.
MOST_FREE = 160
# Relative to the largest entry. It is above the rounding errors of a singular matrix.
_RIDGE = 1e-13


def active_set_steps(
    matrix: Float[np.ndarray, "q q"],
    dual: Dual,
    start: Float[np.ndarray, " q"],
    neg_grad: Float[np.ndarray, " q"],
) -> tuple[Float[np.ndarray, " q"], Float[np.ndarray, " q"]]:
    """A point with the sums of `start` whose free variables are optimal, and its `neg_grad`."""
    point, neg_grad = start.copy(), neg_grad.copy()
    lower, upper, member = map(np.asarray, (dual.lower, dual.upper, dual.member))
    while len(free := np.flatnonzero((lower < point) & (point < upper))):
        block, groups = matrix[np.ix_(free, free)], member[:, free]
        # The projection on the changes that keep each group's sum.
        plane = np.eye(len(free)) - groups.T @ (groups / groups.sum(axis=1, keepdims=True).clip(1))
        ridge = _RIDGE * (np.abs(block).max() or 1) * np.eye(len(free))
        step = plane @ np.linalg.solve(plane @ block @ plane + ridge, plane @ neg_grad[free])
        slope, bend = step @ neg_grad[free], step @ block @ step
        bound = np.where(step > 0, upper[free], lower[free])
        room = np.where(step != 0, (bound - point[free]) / step, np.inf)
        length = min(slope / bend if bend > 0 else np.inf, room.min())
        if not (slope > 0 and np.isfinite(length)):
            break
        moved = np.where(room <= length, bound, point[free] + length * step)
        neg_grad -= (moved - point[free]) @ matrix[free]
        point[free] = moved
        if length < room.min():
            break
    return point, neg_grad
