"""A kernel and a machine as one flat set of named hyperparameters."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxkern.kernels.base import Kernel, Mapped, Power, Product, Sum, Weighted
from jaxkern.kernels.domains import Mark
from jaxkern.kernels.parameters import Declaration, Parameter, describe, substitute
from jaxkern.machines.machine import Machine

KERNEL = "kernel__"


@dataclasses.dataclass(frozen=True)
class Setting:
    """Everything that is tuned. A kernel's parameter is called `kernel__<its name>`.

    Attributes:
        marks: What markers said about the machine's hyperparameters.
    """

    kernel: Kernel
    machine: Machine
    marks: Mapping[str, Mark] = dataclasses.field(default_factory=dict)

    def parameters(self) -> dict[str, Parameter]:
        """Each parameter once, however often it is used."""
        of_kernel = {KERNEL + name: found for name, found in describe(self.kernel).items()}
        of_machine = {
            name: Parameter(getattr(self.machine, name), Declaration(domain), self._mark(name))
            for name, domain in self.machine.domains.items()
            if self.source(name) == name
        }
        return of_machine | of_kernel

    def values(self) -> dict[str, Any]:
        return {name: found.value for name, found in self.parameters().items()}

    def source(self, name: str) -> str:
        """The name under which one of the machine's hyperparameters is tuned."""
        shared = self._mark(name).shared
        if shared is None:
            return name
        if shared in describe(self.kernel):
            return KERNEL + shared
        return next(other for other in self.machine.domains if self._mark(other).shared == shared)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        of_kernel = {name.removeprefix(KERNEL): v for name, v in values.items() if KERNEL in name}
        of_machine = {
            name: np.float64(values[self.source(name)])
            for name in self.machine.domains
            if self.source(name) in values
        }
        machine = dataclasses.replace(self.machine, **of_machine)
        return type(self)(substitute(self.kernel, of_kernel), machine, self.marks)

    def by_name(self, kernel: Kernel, machine: Machine) -> dict[str, Any]:
        """A gradient in the kernel and the machine, summed over the uses of each parameter."""
        # Each use of a shared parameter holds an equal share of its gradient.
        uses = collections.Counter(mark.shared for node in kernel.walk() for _, mark in node.marks)
        named = {KERNEL + n: max(uses[n], 1) * found.value for n, found in describe(kernel).items()}
        for name in self.machine.domains:
            named[self.source(name)] = named.get(self.source(name), 0) + getattr(machine, name)
        return named

    def sums(self) -> list[list[str]]:
        """For each sum in the kernel, the names of the weights that can switch a term off."""
        # With each value replaced by its position, a node can be asked for its weight's name.
        names = list(describe(self.kernel))
        numbered = substitute(self.kernel, {name: float(i) for i, name in enumerate(names)})
        return [
            [KERNEL + names[int(weight)] for term in node.terms for weight in _weights(term)[:1]]
            for node in numbered.walk()
            if isinstance(node, Sum)
        ]

    def _mark(self, name: str) -> Mark:
        return self.marks.get(name, Mark())


def _weights(term: Kernel) -> list[Any]:
    """The weights that scale the whole of `term`."""
    if isinstance(term, Weighted):
        return [term.weight]
    parts = term.parts if isinstance(term, Product | Mapped | Power) else ()
    return [weight for part in parts for weight in _weights(part)]
