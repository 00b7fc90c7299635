"""Kernel ridge's leave-one-out error, which needs one inverse and no folds."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.compiling import host_jit
from jaxkern.kernels.base import Kernel
from jaxkern.machines.batch import Batch
from jaxkern.machines.machine import Trained
from jaxkern.machines.ridge import Ridge
from jaxkern.solver.host import Options
from jaxkern.solver.status import Status
from jaxkern.tuning.criterion import Gradient
from jaxkern.tuning.held_out import HeldOut


class LeftOut(HeldOut):
    """Each task trains and validates on all its rows, and a row's value leaves that row out."""

    def _train(self, machine: Any, *arguments: Any) -> list[Trained]:
        return _LeavingOut(machine.alpha).train(*arguments)

    def _pullback(self, machine: Any, *arguments: Any) -> Gradient:
        return _LeavingOut(machine.alpha).pullback(*arguments)


class _LeavingOut(Ridge):
    def train_one(
        self, kernel: Kernel, batch: Batch, options: Options, init: Trained | None = None
    ) -> Trained:
        values = np.asarray(_values(kernel, self, batch))
        status = Status.CONVERGED if np.isfinite(values).all() else Status.NOT_FINITE
        return Trained(np.zeros(0), 0.0, values, status, 0.0, 0.0, 1, None)

    def pullback_one(self, kernel: Kernel, batch: Batch, trained: Trained, cotangent: Any) -> Any:
        return _pullback(kernel, self, batch, cotangent)


@host_jit()
def _values(kernel: Kernel, machine: Ridge, batch: Batch) -> Array:
    return machine.leave_one_out(kernel, batch)


@host_jit()
def _pullback(kernel: Kernel, machine: Ridge, batch: Batch, cotangent: Array) -> Any:
    def total(both: tuple[Kernel, Ridge]) -> Array:
        return jnp.sum(cotangent * both[1].leave_one_out(both[0], batch))

    return eqx.filter_grad(total)((kernel, machine))
