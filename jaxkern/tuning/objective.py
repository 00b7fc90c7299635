"""The function that a search minimises. Every evaluation passes through here."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxkern.solver.state import Status
from jaxkern.tuning.checkpoint import Checkpoint
from jaxkern.tuning.criteria import Criterion, Gradient, Measure
from jaxkern.tuning.prior import Prior
from jaxkern.tuning.space import OFF, Setting, Space

_NOT_RUN = Measure(math.inf, math.inf, math.nan, Status.MAX_ITER)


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


class Objective:
    """A criterion plus a prior, as a function of a point of the space. It keeps its best point.

    Once there is a `stop_reason`, every evaluation and every gradient fails at no cost. An
    optimiser therefore ends by itself, as it would at the edge of the feasible points.

    Args:
        centre: The setting at the space's centre.
        observe: Is told of each evaluation, once `best` is up to date. It may give a stop reason.

    Attributes:
        stage: A word for what the search is doing.
        widths: The chosen shrinkage of each parameter that has one value per feature.
        degrees_of_freedom: The effective number of parameters in those values.
    """

    criterion: Criterion
    prior: Prior
    best: Evaluation

    def __init__(
        self,
        centre: Setting,
        observe: Callable[["Objective", Evaluation], str | None],
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.centre, self.space = centre, Space(centre.parameters())
        self.stage, self.degrees_of_freedom = "start", 0.0
        self.widths: dict[str, float] = {}
        self.stop_reason: str | None = None
        self._observe, self._checkpoint, self._has_gradient = observe, checkpoint, False

    def restart(self, criterion: Criterion, point: Float[np.ndarray, " p"]) -> Evaluation:
        """Go on with another criterion. Earlier losses cannot be compared with its own."""
        self.best, self.criterion = self._evaluate(criterion, point, None), criterion
        self.stop_reason = self._observe(self, self.best)
        return self.best

    def evaluate(self, point: Float[np.ndarray, " p"], near: Evaluation) -> Evaluation:
        """The loss at `point`. The fits start from those of `near`."""
        if self.stop_reason:
            return Evaluation(point, near.setting, _NOT_RUN, [])
        found = self._evaluate(self.criterion, point, None if near.failed else near.fits)
        if self._cost(found) < self._cost(self.best):
            self.best = found
        self.stop_reason = self._observe(self, found)
        return found

    def is_hopeless(self, point: Float[np.ndarray, " p"], rival: Evaluation) -> bool:
        """Whether a part of the work of an evaluation shows that `point` would lose."""
        if self.stop_reason:
            return True
        setting = self._setting(point)
        return bool(self.recalled(lambda: np.array(self.criterion.loses(setting, rival.fits))))

    def gradient(self, at: Evaluation) -> Float[np.ndarray, " p"]:
        """The gradient of the loss in nats."""
        if self.stop_reason:
            return np.full(len(at.point), np.nan)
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
        """The gradients that `compute` gives, or that it gave before the search was killed."""
        return self.recalled(
            lambda: np.array(
                [self.space.chain(at.point, at.setting.by_name(*g)) for g in compute()]
            )
        )

    def _cost(self, found: Evaluation) -> float:
        """The loss with the BIC penalty: each term of a sum costs a weight and a length."""
        dropped = np.count_nonzero(found.point == OFF)
        return found.measure.nats - math.log(self.criterion.count) * dropped

    def _setting(self, point: np.ndarray) -> Setting:
        return self.centre.with_values(self.space.decode(point))

    def recalled(self, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """What `compute` gives, or what it gave before the search was killed."""
        return self._checkpoint.array(compute) if self._checkpoint else compute()

    def _evaluate(
        self, criterion: Criterion, point: np.ndarray, near: list[Any] | None
    ) -> Evaluation:
        setting = self._setting(point)

        def compute() -> tuple[Measure, list[Any]]:
            fits = criterion.fit(setting, near)
            return criterion.measure(setting, fits), fits

        saved = self._checkpoint and self._checkpoint.evaluation(point, compute, near is None)
        return Evaluation(point, setting, *(saved or compute()))
