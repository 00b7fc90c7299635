"""The validation loss as a function of the tuned coordinates, evaluated from Python."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxkern.machines.batch import pad, padded_size
from jaxkern.machines.machine import Trained
from jaxkern.solver.host import Options
from jaxkern.solver.status import Status
from jaxkern.solver.threads import in_threads
from jaxkern.tuning.losses import Loss, squared_error
from jaxkern.tuning.setting import Setting
from jaxkern.tuning.space import Space
from jaxkern.tuning.tasks import Task

# The prior's standard deviation in each coordinate: a factor of 20 on a logarithmic scale. It only
# matters where the loss is flat, and there it keeps C from drifting to where fits are slow.
_PRIOR_WIDTH = 3.0
# A trial that needs this many times the rounds of the fit it started from counts as failed.
_PATIENCE = 50


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The fits and the loss at one point.

    Attributes:
        loss: The mean validation loss. It is infinite if a fit failed.
        value: What is minimised: the loss in nats over the whole data set, plus the prior.
        status: That of the worst fit.
        cotangent: The derivative of `value` in each held-out value.
    """

    point: Float[np.ndarray, " p"]
    values: dict[str, Any]
    loss: float
    value: float
    status: Status
    fits: list[Trained]
    cotangent: Float[np.ndarray, " h"]


class Objective:
    """Fits every task at a point, and differentiates the pooled loss."""

    def __init__(
        self,
        centre: Setting,
        tasks: Sequence[Task],
        loss: Loss,
        options: Options,
        n_jobs: int | None = None,
    ) -> None:
        self.centre, self.space = centre, Space(centre.parameters())
        self.tasks, self.loss, self.options, self.n_jobs = tasks, loss, options, n_jobs
        self._tested = [np.flatnonzero(task.held_out) for task in tasks]
        self._y = self._pool([task.problem.y for task in tasks])
        self._weights = self._pool([task.held_out for task in tasks])
        # A row is evidence once, however many pairs of classes or repeated folds it is in.
        rows = [task.problem.rows[tested] for task, tested in zip(tasks, self._tested, strict=True)]
        self.count = len(np.unique(np.concatenate(rows)))

    def evaluate(
        self, point: Float[np.ndarray, " p"], near: Evaluation | None = None
    ) -> Evaluation:
        """The loss at `point`. The fits start from those of `near`."""
        values = self.space.decode(point)
        setting, options = self.centre.with_values(values), self.options
        if near is not None:
            limit = _PATIENCE * max(100, *(fit.rounds for fit in near.fits))
            options = dataclasses.replace(options, max_rounds=min(limit, options.max_rounds))

        def train(i: int) -> Trained:
            init = None if near is None else near.fits[i]
            return setting.machine.train(setting.kernel, self.tasks[i].batch(), options, init)

        fits = in_threads(train, range(len(self.tasks)), self.n_jobs)
        status = max(fit.status for fit in fits)
        pooled = self._pool([fit.values for fit in fits])
        loss, slope = jax.device_get(_loss_and_slope(self.loss, pooled, self._y, self._weights))
        if status is not Status.CONVERGED or not np.isfinite(loss):
            return Evaluation(point, values, math.inf, math.inf, status, fits, slope)
        nats, rate = self._nats(float(loss))
        value = nats + np.sum((point - self.space.centre) ** 2) / (2 * _PRIOR_WIDTH**2)
        return Evaluation(point, values, float(loss), float(value), status, fits, rate * slope)

    def gradient(self, at: Evaluation) -> Float[np.ndarray, " p"]:
        """The gradient of `value`."""
        setting = self.centre.with_values(at.values)
        parts = np.split(at.cotangent, np.cumsum([len(tested) for tested in self._tested]))

        def pull_back(i: int) -> Any:
            batch = self.tasks[i].batch()
            cotangent = np.zeros(len(batch.y))
            cotangent[self._tested[i]] = parts[i]
            found = setting.machine.pullback(setting.kernel, batch, at.fits[i], cotangent)
            return jax.device_get(found)

        gradients = in_threads(pull_back, range(len(self.tasks)), self.n_jobs)
        named = setting.by_name(*jax.tree.map(lambda *each: sum(each), *gradients))
        return self.space.chain(at.point, named) + (at.point - self.space.centre) / _PRIOR_WIDTH**2

    def _nats(self, loss: float) -> tuple[float, float]:
        """The loss as a negative log likelihood of all held-out rows, and its derivative."""
        if self.loss is not squared_error:
            return self.count * loss, self.count
        # Normal errors of unknown variance, which makes the target's units cancel.
        loss = max(loss, 1e-300)
        return self.count / 2 * math.log(loss), self.count / 2 / loss

    def _pool(self, per_task: Sequence[np.ndarray]) -> Float[np.ndarray, " h"]:
        pooled = np.concatenate([a[i] for a, i in zip(per_task, self._tested, strict=True)])
        return pad(pooled, padded_size(len(pooled)))


@jax.jit(static_argnums=0)
def _loss_and_slope(loss: Loss, values: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(loss)(values, y, weights)
