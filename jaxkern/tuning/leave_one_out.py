"""Kernel ridge's leave-one-out error, which needs one inverse and no folds."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.compiling import host_jit
from jaxkern.kernels.base import Kernel
from jaxkern.machines.machine import Fit
from jaxkern.machines.problems import TrainingSet
from jaxkern.machines.ridge import Ridge
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status
from jaxkern.tuning.criterion import Gradient
from jaxkern.tuning.held_out import HeldOut


class LeftOut(HeldOut):
    """Each task trains and validates on all its rows, and a row's value leaves that row out."""

    def _train(self, machine: Any, *arguments: Any) -> list[Fit]:
        return _LeavingOut(machine.alpha).train(*arguments)

    def _pullback(self, machine: Any, *arguments: Any) -> Gradient:
        return _LeavingOut(machine.alpha).pullback(*arguments)


class _LeavingOut(Ridge):
    def train_one(
        self, kernel: Kernel, data: TrainingSet, options: Options, init: Fit | None = None
    ) -> Fit:
        values = np.asarray(_values(kernel, self, data))
        status = Status.CONVERGED if np.isfinite(values).all() else Status.NOT_FINITE
        return Fit(np.zeros(0), 0.0, values, status, 0.0, 0.0, 1, None)

    def pullback_one(self, kernel: Kernel, data: TrainingSet, fit: Fit, cotangent: Any) -> Any:
        return _pullback(kernel, self, data, cotangent)


@host_jit()
def _values(kernel: Kernel, machine: Ridge, data: TrainingSet) -> Array:
    return machine.leave_one_out(kernel, data)


@host_jit()
def _pullback(kernel: Kernel, machine: Ridge, data: TrainingSet, cotangent: Array) -> Any:
    def total(both: tuple[Kernel, Ridge]) -> Array:
        return jnp.sum(cotangent * both[1].leave_one_out(both[0], data))

    return eqx.filter_grad(total)((kernel, machine))
