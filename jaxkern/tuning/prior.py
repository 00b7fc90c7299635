"""What the tuner believes before it sees a loss, and which coordinates it may move."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

# The standard deviation of a coordinate about its start: a factor of 20. It matters only where the
# loss is flat, and there it keeps C from drifting to where fits are slow.
WIDTH = 3.0


class Group(NamedTuple):
    """The coordinates of a parameter with one value per feature.

    Their mean is like any other coordinate. They spread about it by `width`, so a width of zero
    makes them move as one.
    """

    where: slice
    width: float = 0.0


@dataclasses.dataclass(frozen=True)
class Prior:
    """A normal distribution about `centre`, over the coordinates that are `free`.

    Attributes:
        damping: A precision added in every direction, by which descent shortens a step.
    """

    centre: Float[np.ndarray, " p"]
    free: Bool[np.ndarray, " p"]
    groups: Sequence[Group] = ()
    damping: float = 0.0

    def penalty(self, point: Float[np.ndarray, " p"]) -> float:
        """The negative log density, less a constant."""
        return float(self.gradient(point) @ (point - self.centre)) / 2

    def gradient(self, point: Float[np.ndarray, " p"]) -> Float[np.ndarray, " p"]:
        offset = np.where(self.free, point - self.centre, 0)
        found = offset * self._precision(WIDTH)
        for where, width in self.groups:
            found[where] = found[where].mean() / len(found[where])
            if width:
                found[where] += (offset[where] - offset[where].mean()) * self._precision(width)
        return found

    def step(
        self, gradient: Float[np.ndarray, " p"], curvature: Float[np.ndarray, " p"]
    ) -> Float[np.ndarray, " p"]:
        """A gradient over the curvature of the loss and the prior, in the directions allowed."""
        gradient = np.where(self.free, gradient, 0)
        found = gradient / (curvature + self._precision(WIDTH))
        for where, width in self.groups:
            part = gradient[where]
            found[where] = part.sum() / (curvature[where].sum() + self._precision(WIDTH))
            if width:
                own = (part - part.mean()) / (curvature[where] + self._precision(width))
                found[where] += own - own.mean()
        return np.where(self.free, found, 0)

    def _precision(self, width: float) -> float:
        return width**-2 + self.damping
