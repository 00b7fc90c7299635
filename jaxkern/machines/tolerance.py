"""Machines whose values are not of order one, so that a fixed tolerance would not fit them."""

import abc
import dataclasses
from typing import Any

from jaxkern.kernels.base import Kernel
from jaxkern.machines.batch import Batch
from jaxkern.machines.machine import DualMachine, Trained
from jaxkern.solver.host import Options


class ScaledMachine(DualMachine):
    """A machine that is solved to `tol` times its `unit`."""

    @abc.abstractmethod
    def unit(self, y: Any, weights: Any) -> Any:
        """The factor on the tolerance. It gets NumPy or JAX arrays."""

    def train(
        self, kernel: Kernel, batch: Batch, options: Options, init: Trained | None = None
    ) -> Trained:
        tol = options.tol * float(self.unit(batch.y, batch.weights))
        return super().train(kernel, batch, dataclasses.replace(options, tol=tol), init)
