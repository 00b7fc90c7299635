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
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.problems import Problem
from jaxkern.tuning.criteria import Gradient
from jaxkern.tuning.held_out import HeldOut
from jaxkern.tuning.space import Setting

_GRID = 2.0**30


class UnitFree(HeldOut):
    """For the machines with a tube. Only a fit's values and violation are in the target's units."""

    def _standard(self, setting: Setting) -> tuple[Machine, Kernel]:
        """In standard units, and without the last digits, which the division disturbs."""
        values = {name: _rounded(found.value) for name, found in describe(setting.kernel).items()}
        machine = jax.tree.map(_rounded, self._divided(setting.machine))
        return machine, substitute(setting.kernel, values)

    def _problem(self, position: int) -> Problem:
        problem = self.tasks[position].problem
        return problem._replace(y=np.round(problem.y / self._unit * _GRID) / _GRID)

    def _train(self, machine: Machine, *arguments: Any) -> list[Fit]:
        return [
            fit._replace(values=fit.values * self._unit, violation=fit.violation * self._unit)
            for fit in super()._train(machine, *arguments)
        ]

    def _pullback(self, machine: Machine, *arguments: Any) -> Gradient:
        found = jax.tree.map(lambda leaf: leaf * self._unit, machine.pullback(*arguments))
        return found[0], self._divided(found[1])

    def _divided(self, machine: Machine) -> Machine:
        names = [name for name, own in machine.hyperparameters.items() if own.has_target_units]
        changes: dict[str, Any] = {n: np.float64(getattr(machine, n)) / self._unit for n in names}
        return dataclasses.replace(machine, **changes)


def _rounded(value: Any) -> Any:
    mantissa, exponent = np.frexp(value)
    return np.ldexp(np.round(mantissa * _GRID) / _GRID, exponent)
