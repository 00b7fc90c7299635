"""Classification in which a share of the rows, and not a price, sets the softness of the margin."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.domains import Domain
from jaxkern.machines.arguments import SHARE
from jaxkern.machines.dual_machine import DualMachine
from jaxkern.solver.arrays import namespace, where_tasks
from jaxkern.solver.dual import Dual
from jaxkern.solver.operators import Operator
from jaxkern.solver.state import Solution
from jaxkern.solver.status import Status

# Each refinement divides the tolerance by at most 100.
_REFINEMENTS = 4


class NuMargin(DualMachine):
    """The widest margin that leaves at most a share `nu` of the weight inside it.

    Each class is a group. Their offsets are the intercept minus and plus the margin, by which the
    solution is divided, so the model is that of `SoftMargin` with `C = 1 / margin`.
    """

    nu: Any
    domains: ClassVar[dict[str, Domain]] = {"nu": SHARE}
    classifies: ClassVar[bool] = True

    def dual(self, y: Float[Array, "*t n"], weights: Float[Array, "*t n"]) -> Dual:
        xp, total = namespace(y), self.nu * weights.sum(axis=-1) / 2
        lower, upper = xp.where(y > 0, 0, -weights), xp.where(y > 0, weights, 0)
        return Dual(xp.zeros_like(y), lower, upper, xp.stack([total, -total], axis=-1), y < 0)

    def read(self, offsets: Float[Array, "*t g"]) -> tuple[Any, Any]:
        margin = _margin(offsets)
        factor = 1 / namespace(offsets).where(margin > 0, margin, 1)
        return factor, factor * offsets.mean(axis=-1)

    def solve(self, matrix: Operator, dual: Dual, start: Any, tol: Any, options: Any) -> Solution:
        """Dividing by a narrow margin magnifies the violation, so the tolerance follows it down.

        If `nu` is too small for the overlap of the classes, there is no margin, and that ends
        with `Status.ROUNDING`. The violation that comes back is divided by the margin.
        """
        aim, going, rounds, stage = tol, np.ones(len(tol), bool), 0, options
        last: Any = None
        for _ in range(_REFINEMENTS + 1):
            found: Any = super().solve(matrix, dual, start, np.where(going, aim, np.inf), stage)
            margin, rounds = _margin(found.offsets), rounds + found.rounds
            violation = np.where(
                margin > 0, found.violation / np.where(margin > 0, margin, 1), np.inf
            )
            refines = (violation > tol) & (found.status == Status.CONVERGED)
            status = np.where(refines, Status.ROUNDING, found.status)
            status = np.where(violation <= tol, Status.CONVERGED, status)
            found = found._replace(status=status, violation=violation, rounds=rounds)
            last = where_tasks(going, found, last)
            if not (going := going & refines).any():
                break
            start, aim = last.variables, np.maximum(tol * margin / 2, aim / 100)
            # A margin below the violation may be no margin at all.
            patient = options.patient and (violation[going] < 1).any()
            left = options.max_rounds - int(rounds[going].max())
            stage = dataclasses.replace(options, max_rounds=left, patient=patient)
        return last

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"nu": largest_nu(y, weights) / 2}


def largest_nu(labels: np.ndarray, weights: Float[np.ndarray, " n"]) -> float:
    """The limit for every pair of classes: each class must hold a share `nu / 2` of the weight."""
    totals = np.bincount(np.unique(labels, return_inverse=True)[1], weights)
    return float(2 * totals.min() / (totals.min() + totals.max()))


def _margin(offsets: Float[Array, "*t g"]) -> Any:
    return (offsets[..., 1] - offsets[..., 0]) / 2
