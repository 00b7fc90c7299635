"""One run of the tuner: every evaluation passes through here, and the best one is kept."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxkern.tuning.checkpoint import Journal
from jaxkern.tuning.criterion import Criterion, Gradient, Measure
from jaxkern.tuning.setting import Setting
from jaxkern.tuning.space import OFF, Space


class Stop(Exception):
    """What an observer raises to end a run early. Its argument is the reason."""


class TuningFailed(ValueError):
    """No evaluation gave a loss, or none gave a gradient."""


@dataclasses.dataclass(eq=False)
class Evaluation:
    """The fits and their loss at one point of the space."""

    point: Float[np.ndarray, " p"]
    setting: Setting
    measure: Measure
    fits: list[Any]
    gradient: Float[np.ndarray, " p"] | None = None

    @property
    def failed(self) -> bool:
        return not math.isfinite(self.measure.nats)


class Run:
    """Evaluates a criterion at points of a space.

    Attributes:
        observe: Is told of each evaluation, once `best` is up to date. It may raise to end the run.
        stage: A word for what the tuner is doing.
        widths: The chosen shrinkage of each parameter that has one value per feature.
        freedom: The effective number of parameters in those values.
    """

    def __init__(
        self, centre: Setting, journal: Journal, observe: Callable[["Run", Evaluation], None]
    ) -> None:
        self.centre, self.space = centre, Space(centre.parameters())
        self.journal, self.observe, self.stage = journal, observe, "start"
        self.widths: dict[str, float] = {}
        self.freedom = 0.0
        self._has_gradient = False
        self.best: Evaluation

    def turn_to(self, criterion: Criterion, point: Float[np.ndarray, " p"]) -> Evaluation:
        """Go on with another criterion. Earlier losses cannot be compared with its own."""
        found = self._evaluate(criterion, point, None)
        self.criterion, self.best = criterion, found
        self.observe(self, found)
        return found

    def evaluate(self, point: Float[np.ndarray, " p"], near: Evaluation) -> Evaluation:
        """The loss at `point`. The fits start from those of `near`."""
        found = self._evaluate(self.criterion, point, None if near.failed else near.fits)
        if self._cost(found) < self._cost(self.best):
            self.best = found
        self.observe(self, found)
        return found

    def is_hopeless(self, point: Float[np.ndarray, " p"], rival: Evaluation) -> bool:
        """Whether a part of the work of an evaluation shows that `point` would lose."""
        setting = self.centre.with_values(self.space.decode(point))
        return bool(self.journal.array(lambda: np.array(self.criterion.loses(setting, rival.fits))))

    def gradient(self, at: Evaluation) -> Float[np.ndarray, " p"]:
        """The gradient of the loss in nats."""
        if at.gradient is None:
            parts = self.in_coordinates(at, lambda: self.criterion.gradients(at.setting, at.fits))
            at.gradient = parts.sum(axis=0)
            self._has_gradient |= bool(np.isfinite(at.gradient).all())
        if not self._has_gradient:
            axes = self.space.axes.items()
            names = [n for n, axis in axes if not np.isfinite(at.gradient[axis.where]).all()]
            raise TuningFailed(
                f"The gradient of the loss in {', '.join(names)} is not finite. A root or a "
                "logarithm in a kernel or a loss has no slope at zero: add a small number to its "
                "argument, as in jnp.sqrt(squares + 1e-12), or wrap the value in jaxkern.Fixed."
            )
        return at.gradient

    def in_coordinates(
        self, at: Evaluation, compute: Callable[[], list[Gradient]]
    ) -> Float[np.ndarray, "k p"]:
        """The gradients that `compute` gives, or that it gave before the run was killed."""
        return self.journal.array(
            lambda: np.array(
                [self.space.chain(at.point, at.setting.by_name(*g)) for g in compute()]
            )
        )

    def _cost(self, found: Evaluation) -> float:
        """The loss, with Schwarz's price for the weight and the length of each term of a sum."""
        dropped = np.count_nonzero(found.point == OFF)
        return found.measure.nats - math.log(self.criterion.count) * dropped

    def _evaluate(self, criterion: Criterion, point: np.ndarray, near: Any) -> Evaluation:
        setting = self.centre.with_values(self.space.decode(point))

        def compute() -> tuple[Measure, list[Any]]:
            fits = criterion.fit(setting, near)
            return criterion.measure(setting, fits), fits

        return Evaluation(point, setting, *self.journal.evaluation(point, compute, near is None))
