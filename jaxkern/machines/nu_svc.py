"""Classification in which a share of the rows, and not a price, sets the softness of the margin."""

import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import Domain
from jaxkern.machines.arguments import SHARE
from jaxkern.machines.batch import Batch
from jaxkern.machines.machine import DualMachine, Trained
from jaxkern.solver.dual import Dual
from jaxkern.solver.host import Options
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

    def dual(self, y: Float[Array, " n"], weights: Float[Array, " n"]) -> Dual:
        lower, upper = jnp.where(y > 0, 0, -weights), jnp.where(y > 0, weights, 0)
        total = self.nu * weights.sum() / 2
        return Dual(jnp.zeros_like(y), lower, upper, jnp.stack([total, -total]), y < 0)

    def read(self, offsets: Float[Array, " g"]) -> tuple[Any, Any]:
        margin = _margin(offsets)
        factor = 1 / offsets.__array_namespace__().where(margin > 0, margin, 1)
        return factor, factor * offsets.mean()

    def train(
        self, kernel: Kernel, batch: Batch, options: Options, init: Trained | None = None
    ) -> Trained:
        """Dividing by a narrow margin magnifies the violation, so the tolerance follows it down.

        If `nu` is too small for the overlap of the classes, there is no margin, and that ends
        with `Status.ROUNDING`. The violation that comes back is divided by the margin.
        """
        tol, rounds, patient = options.tol, 0, options.patient
        for _ in range(_REFINEMENTS + 1):
            left = options.max_rounds - rounds
            stage = dataclasses.replace(options, tol=tol, max_rounds=left, patient=patient)
            init = super().train(kernel, batch, stage, init)
            rounds += init.rounds
            margin = float(_margin(init.state.solution.offsets))
            violation = init.violation / margin if margin > 0 else math.inf
            init = init._replace(rounds=rounds, violation=violation)
            if violation <= options.tol:
                return init._replace(status=Status.CONVERGED)
            if init.status is not Status.CONVERGED:
                return init
            tol = max(options.tol * margin / 2, tol / 100)
            # A margin below the violation may be no margin at all.
            patient = options.patient and violation < 1
        assert init is not None
        return init._replace(status=Status.ROUNDING)

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"nu": largest_nu(y, weights) / 2}


def largest_nu(labels: np.ndarray, weights: Float[np.ndarray, " n"]) -> float:
    """The limit for every pair of classes: each class must hold a share `nu / 2` of the weight."""
    totals = np.bincount(np.unique(labels, return_inverse=True)[1], weights)
    return float(2 * totals.min() / (totals.min() + totals.max()))


def _margin(offsets: Float[Array, " g"]) -> Any:
    return (offsets[1] - offsets[0]) / 2
