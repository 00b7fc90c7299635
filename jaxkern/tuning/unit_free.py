"""Regression folds that are solved in units of the targets' spread.

Rounding makes the same problem in other units stop at another point within the tolerance, and the
descent would magnify that. Here the solver is given the same bits whatever the units.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.parameters import describe, substitute
from jaxkern.machines.batch import Batch
from jaxkern.machines.machine import Machine, Trained
from jaxkern.solver.host import Options
from jaxkern.tuning.criterion import Gradient
from jaxkern.tuning.held_out import HeldOut
from jaxkern.tuning.setting import Setting

# The hyperparameters of a tube that have the units of the target.
_WITH_UNITS = ("C", "epsilon")
_GRID = 2.0**30


class UnitFree(HeldOut):
    """For the machines with a tube. Only a fit's values and violation are in the target's units."""

    def _train(
        self, setting: Setting, batch: Batch, options: Options, init: Trained | None
    ) -> Trained:
        machine, kernel, batch = self._standard(setting, batch)
        fit = machine.train(kernel, batch, options, init)
        return fit._replace(values=fit.values * self._unit, violation=fit.violation * self._unit)

    def _pullback(
        self, setting: Setting, batch: Batch, fit: Trained, cotangent: np.ndarray
    ) -> Gradient:
        machine, kernel, batch = self._standard(setting, batch)
        by_kernel, by_machine = machine.pullback(kernel, batch, fit, cotangent * self._unit)
        return by_kernel, self._divided(by_machine)

    def _standard(self, setting: Setting, batch: Batch) -> tuple[Machine, Kernel, Batch]:
        """The problem in standard units, without the last digits, which the division disturbs."""
        values = {name: _rounded(found.value) for name, found in describe(setting.kernel).items()}
        y = np.round(batch.y / self._unit * _GRID) / _GRID
        machine = jax.tree.map(_rounded, self._divided(setting.machine))
        return machine, substitute(setting.kernel, values), batch._replace(y=y)

    def _divided(self, machine: Machine) -> Machine:
        names = [name for name in _WITH_UNITS if name in machine.domains]
        changes: dict[str, Any] = {n: np.float64(getattr(machine, n)) / self._unit for n in names}
        return dataclasses.replace(machine, **changes)


def _rounded(value: Any) -> Any:
    mantissa, exponent = np.frexp(value)
    return np.ldexp(np.round(mantissa * _GRID) / _GRID, exponent)
