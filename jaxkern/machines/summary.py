"""What a solved dual problem says about its rows, in the units of the model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from jaxkern.machines.dual_machine import Warm
from jaxkern.machines.machine import Trained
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
    def of(cls, state: Warm, coef: Float[np.ndarray, "*t n"]) -> Self:
        """From NumPy arrays, or a batch of them. `coef` are the model's coefficients."""
        # The solver's annotations speak of JAX arrays.
        solution: Any = state.solution
        dual: Any = state.dual
        variables, n_rows = solution.variables, coef.shape[-1]
        raw = per_row(variables, n_rows)
        sizes = np.abs(coef).sum(axis=-1), np.abs(raw).sum(axis=-1)
        factor = np.divide(*sizes, out=np.ones_like(sizes[0]), where=sizes[1] > 0)
        excess = dual.pull(solution.outputs) - dual.spread(solution.offsets)
        limit = np.where(excess > 0, dual.upper, dual.lower)
        # A free variable's excess is within the tolerance of zero. Its share goes to the gap.
        bound = (variables != 0) & ~dual.free(variables)
        slacks = np.where(bound & (variables == limit), np.abs(excess), 0)
        largest = np.abs(variables).max(axis=-1, keepdims=True)
        priced = np.where(np.isfinite(limit), np.abs(limit), largest)
        return cls(
            factor[..., None] * per_row(slacks, n_rows),
            per_row(bound, n_rows),
            factor**2 * np.vecdot(raw, solution.outputs),
            factor**2 * np.vecdot(priced, np.abs(excess)),
            factor**2 * solution.gap,
            factor * solution.violation,
        )

    @classmethod
    def of_fits(cls, fits: Sequence[Trained]) -> list[Self]:
        """The summary of each fit."""
        found: dict[int, Self] = {}
        sizes = np.array([len(fit.coef) for fit in fits])
        for size in np.unique(sizes):
            positions = np.flatnonzero(sizes == size).tolist()
            some = [fits[k] for k in positions]
            batch = cls.of(Warm.stacked(some), np.array([fit.coef for fit in some]))
            found.update(zip(positions, map(cls._make, zip(*batch, strict=True)), strict=True))
        return [found[k] for k in range(len(fits))]
