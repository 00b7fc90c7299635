"""The hyperparameters by name, and their map to the unconstrained vector that is tuned."""

import collections
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from jaxkern.kernels.base import Kernel, Mapped, Power, Product, Sum, Weighted
from jaxkern.kernels.coordinates import Coordinates, is_tuned
from jaxkern.kernels.domains import Mark
from jaxkern.kernels.parameters import Declaration, Parameter, describe, substitute
from jaxkern.machines.machine import Machine

KERNEL = "kernel__"
# The coordinate of a weight that is exactly zero: its exponential underflows.
OFF = -1e4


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
            name: Parameter(getattr(self.machine, name), Declaration(own.domain), self._mark(name))
            for name, own in self.machine.hyperparameters.items()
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
        return next(
            other for other in self.machine.hyperparameters if self._mark(other).shared == shared
        )

    def with_values(self, values: Mapping[str, Any]) -> Self:
        of_kernel = {name.removeprefix(KERNEL): v for name, v in values.items() if KERNEL in name}
        of_machine: dict[str, Any] = {
            name: np.float64(values[self.source(name)])
            for name in self.machine.hyperparameters
            if self.source(name) in values
        }
        machine = dataclasses.replace(self.machine, **of_machine)
        return type(self)(substitute(self.kernel, of_kernel), machine, self.marks)

    def by_name(self, kernel: Kernel, machine: Machine) -> dict[str, Any]:
        """A gradient in the kernel and the machine, summed over the uses of each parameter."""
        # Each use of a shared parameter holds an equal share of its gradient.
        uses = collections.Counter(mark.shared for node in kernel.walk() for _, mark in node.marks)
        named = {KERNEL + n: max(uses[n], 1) * found.value for n, found in describe(kernel).items()}
        for name in self.machine.hyperparameters:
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


class _Axis(NamedTuple):
    """One parameter's coordinates, and their place in a point of the space."""

    coordinates: Coordinates
    where: slice

    @property
    def parameter(self) -> Parameter:
        return self.coordinates.parameter

    @property
    def start(self) -> np.ndarray:
        return self.coordinates.start


class Space:
    """Coordinates for the parameters that can move. Their given values are the `centre`."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self.axes: dict[str, _Axis] = {}
        size = 0
        for name, parameter in parameters.items():
            if is_tuned(parameter):
                self.axes[name] = _Axis(
                    Coordinates(parameter), slice(size, size + np.size(parameter.value))
                )
                size += np.size(parameter.value)
        self.centre = self.encode({name: axis.start for name, axis in self.axes.items()})

    def per_feature(self) -> dict[str, slice]:
        """Where the parameters lie that have one value for each of several features."""
        return {
            name: axis.where
            for name, axis in self.axes.items()
            if axis.parameter.declaration.per_feature and axis.start.size > 1
        }

    def narrowing(self) -> Float[np.ndarray, " p"]:
        """The move that divides every squared length by e, however its kernel writes it."""
        declared = [(axis.start.shape, axis.parameter.declaration) for axis in self.axes.values()]
        powers = [np.full(shape, each.power * each.per_feature) for shape, each in declared]
        return -np.sign(self._join(powers))

    def mask(self, names: Collection[str]) -> Bool[np.ndarray, " p"]:
        """The coordinates of some parameters."""
        parts = [np.full(axis.start.shape, name in names) for name, axis in self.axes.items()]
        return self._join(parts) > 0

    def encode(self, values: Mapping[str, Any]) -> Float[np.ndarray, " p"]:
        return self._join(
            [axis.coordinates.encode(values[name]) for name, axis in self.axes.items()]
        )

    def decode(self, point: Float[np.ndarray, " p"]) -> dict[str, Any]:
        return {
            name: axis.coordinates.decode(point[axis.where])[0][()]
            for name, axis in self.axes.items()
        }

    def chain(
        self, point: Float[np.ndarray, " p"], gradient: Mapping[str, Any]
    ) -> Float[np.ndarray, " p"]:
        """A gradient in natural units as a gradient in the coordinates."""
        return self._join(
            [
                gradient[name] * axis.coordinates.decode(point[axis.where])[1]
                for name, axis in self.axes.items()
            ]
        )

    @staticmethod
    def _join(parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *map(np.ravel, parts)])
