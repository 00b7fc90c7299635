"""What the descent asks of the thing that it minimises."""

import abc
from typing import Any, NamedTuple, TypeAlias

from jaxkern.kernels.base import Kernel
from jaxkern.machines.machine import Machine
from jaxkern.solver.state import Status
from jaxkern.tuning.setting import Setting

Gradient: TypeAlias = tuple[Kernel, Machine]


class Measure(NamedTuple):
    """How good one setting is.

    Attributes:
        loss: As it is reported. It is infinite if a fit failed.
        nats: The loss on the scale of a negative log likelihood of all rows. This is minimised.
        metric: The real metric that the loss stands for, or NaN.
        status: That of the worst fit.
    """

    loss: float
    nats: float
    metric: float
    status: Status


class Criterion(abc.ABC):
    """A loss of a setting, evaluated from Python.

    Attributes:
        count: The number of rows that it judges by.
        names: What its loss and its metric are called.
    """

    count: int
    names: tuple[str, str]

    @abc.abstractmethod
    def fit(self, setting: Setting, near: list[Any] | None) -> list[Any]:
        """The costly part, as pytrees of one structure. `near` is that of a similar setting."""

    @abc.abstractmethod
    def measure(self, setting: Setting, fits: list[Any]) -> Measure:
        """The loss of these fits."""

    @abc.abstractmethod
    def gradients(self, setting: Setting, fits: list[Any]) -> list[Gradient]:
        """Parts that sum to the gradient of `nats`."""

    def loses(self, setting: Setting, fits: list[Any]) -> bool:
        """Whether a quick trial shows that `setting` is worse than the one that gave these fits."""
        return False

    def guessing(self) -> float:
        """The `nats` of a model that ignores the features, or infinity if that is unknown."""
        return float("inf")
