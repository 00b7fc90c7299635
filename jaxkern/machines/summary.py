"""What a solved dual problem says about its rows, in the units of the model."""

from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from jaxkern.machines.machine import Warm
from jaxkern.solver.dual import per_row


class Summary(NamedTuple):
    """The facts of one solution. With the slacks at their prices, they give both objectives.

    Attributes:
        slacks: How far each row is inside the margin, or outside the tube.
        bound: Whether each row's coefficient is as large as it may be.
        norm: `‖f‖²`, without the intercept.
        penalty: The sum of the slacks, each times its row's largest coefficient.
    """

    slacks: Float[np.ndarray, " n"]
    bound: Bool[np.ndarray, " n"]
    norm: float
    penalty: float
    gap: float
    violation: float

    @classmethod
    def of(cls, state: Warm, coef: Float[np.ndarray, " n"]) -> Self:
        """From NumPy arrays. `coef` are the model's coefficients."""
        # The solver's annotations speak of JAX arrays.
        solution: Any = state.solution
        dual: Any = state.dual
        variables, n_rows = solution.variables, len(coef)
        raw = per_row(variables, n_rows)
        factor = float(np.abs(coef).sum() / np.abs(raw).sum()) if raw.any() else 1.0
        excess = dual.pull(solution.outputs) - dual.spread(solution.offsets)
        limit = np.where(excess > 0, dual.upper, dual.lower)
        # A free variable's excess is within the tolerance of zero. Its share goes to the gap.
        bound = (variables != 0) & ~dual.free(variables)
        slacks = np.where(bound & (variables == limit), np.abs(excess), 0)
        priced = np.where(np.isfinite(limit), np.abs(limit), np.abs(variables).max() * (limit != 0))
        return cls(
            factor * slacks.reshape(-1, n_rows).sum(axis=0),
            bound.reshape(-1, n_rows).any(axis=0),
            factor**2 * float(raw @ solution.outputs),
            factor**2 * float(priced @ np.abs(excess)),
            factor**2 * float(solution.gap),
            factor * float(solution.violation),
        )
