"""The loss of the held-out values of all tasks, pooled."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.machines.batch import Batch
from jaxkern.machines.machine import Trained
from jaxkern.machines.targets import fence, spread, winsorize
from jaxkern.solver.compiling import host_jit
from jaxkern.solver.host import Options
from jaxkern.solver.status import counts
from jaxkern.solver.threads import in_threads
from jaxkern.tuning.criterion import Criterion, Gradient, Measure
from jaxkern.tuning.likelihood import error_losses, log_losses
from jaxkern.tuning.losses import Loss, log_loss
from jaxkern.tuning.scoring import Scoring, scoring
from jaxkern.tuning.setting import Setting
from jaxkern.tuning.tasks import Task

# A trial that needs this many times the rounds of the fit it started from counts as failed.
_PATIENCE = 30


@dataclasses.dataclass
class HeldOut(Criterion):
    """Fits every task, and differentiates the pooled loss.

    Attributes:
        labels: Each row's class number, or None for numeric targets.
        sample_weights: Each row's weight in the metric. The loss has the class weights too.
    """

    tasks: Sequence[Task]
    scoring: Scoring
    options: Options
    labels: Int[np.ndarray, " n"] | None
    sample_weights: Float[np.ndarray, " n"]
    n_jobs: int | None = None

    def __post_init__(self) -> None:
        self._tested = [np.flatnonzero(task.held_out) for task in self.tasks]
        self.weights = self._pool([task.held_out for task in self.tasks])
        self.rows = self._pool([task.problem.rows for task in self.tasks])
        self.y, self._sign = self._pool([task.problem.y for task in self.tasks]), 1.0
        if self.labels is not None:
            labels = self.labels[self.rows]
            if self.labels.max() == 1:
                # A loss sees what `decision_function` gives: positive for the second class.
                self._sign = float(self.y[0] * (2 * labels[0] - 1))
                self.y = self._sign * self.y
            if self.scoring.balanced:
                self.weights = self.weights / np.bincount(labels, self.weights)[labels]
        # A row is evidence once in each of its problems, however many repeated folds it is in.
        problems = self._pool([np.full(len(task.held_out), task.index) for task in self.tasks])
        self.count = len(np.unique(self.rows))
        self.terms = len(np.unique(problems * len(self.sample_weights) + self.rows))
        self.is_likelihood = self.scoring is scoring(None, self.scoring.classifies)
        self._wild = float(fence(self.y, self.weights)[1])
        self._unit = 1.0 if self.scoring.classifies else float(spread(self.y, self.weights))
        self.names, self._scale = (self.scoring.name, self.scoring.metric_name), 0.0

    def fit(self, setting: Setting, near: list[Trained] | None) -> list[Trained]:
        options = patient(self.options, near)

        def train(i: int) -> Trained:
            init = None if near is None else near[i]
            batch = self.tasks[i].batch(setting.machine)
            return self._train(self._own(setting, i), batch, options, init)

        return in_threads(train, range(len(self.tasks)), self.n_jobs)

    def measure(self, setting: Setting, fits: list[Trained]) -> Measure:
        status = max(fit.status for fit in fits)
        values, loss = self.values(fits), math.inf
        if all(counts(fit.status, fit.violation, self._unit) for fit in fits):
            loss, nats, _ = self._judge(self.scoring, values)
        if not np.isfinite(loss):
            return Measure(math.inf, math.inf, math.nan, status)
        return Measure(loss, nats, self._metric(values), status)

    def gradients(self, setting: Setting, fits: list[Trained]) -> list[Gradient]:
        return self._gradients(setting, fits, self._judge(self.scoring, self.values(fits))[2])

    def scores(self, setting: Setting, fits: list[Trained], seed: int | None) -> list[Gradient]:
        """Each task's gradient of the default loss. A seed gives each row's term a random sign.

        The squares of such gradients sum to an unbiased estimate of the Fisher information.
        """
        likelihood = scoring(None, self.scoring.classifies)
        cotangent = self._judge(likelihood, self.values(fits))[2]
        if seed is not None:
            cotangent = cotangent * np.random.default_rng(seed).choice([-1, 1], len(cotangent))
        return self._gradients(setting, fits, cotangent)

    def guessing(self) -> float:
        mean = np.average(winsorize(self.y, self.weights), weights=self.weights)
        constant = np.copysign(1, mean) if self.scoring.classifies else mean
        return self._judge(self.scoring, np.full(len(self.y), constant))[1]

    def nats_by_row(self, fits: list[Trained]) -> Float[np.ndarray, " count"]:
        """Each row's part in the default loss, up to a constant, for comparing two settings."""
        each, _ = self._likelihood(self.scoring, self.values(fits))
        rows = np.unique(self.rows)
        return np.bincount(self.rows, each * self.weights)[rows] * self.terms / self.weights.sum()

    def values(self, fits: list[Trained]) -> Float[np.ndarray, " h"]:
        """The held-out values, in the order of `y`, `weights` and `rows`."""
        return self._sign * self._pool([fit.values for fit in fits])

    def _own(self, setting: Setting, i: int) -> Setting:
        return dataclasses.replace(setting, kernel=self.tasks[i].table.bind(setting.kernel))

    def _train(
        self, setting: Setting, batch: Batch, options: Options, init: Trained | None
    ) -> Trained:
        return setting.machine.train(setting.kernel, batch, options, init)

    def _pullback(
        self, setting: Setting, batch: Batch, fit: Trained, cotangent: np.ndarray
    ) -> Gradient:
        return setting.machine.pullback(setting.kernel, batch, fit, cotangent)

    def _metric(self, values: np.ndarray) -> float:
        y, rows = self.y, self.rows
        if self.labels is not None and not self.scoring.ranks:
            # A row is right if it wins each of its pairs of classes.
            folds = self._pool([np.full(len(task.held_out), task.fold) for task in self.tasks])
            _, first, case = np.unique(folds * len(self.labels) + rows, True, True)
            wrong, rows = np.bincount(case, (values > 0) != (y > 0)) > 0, rows[first]
            values = self.labels[rows] ^ wrong
        y = y if self.labels is None else self.labels[rows]
        with np.errstate(all="ignore"):
            return float(self.scoring.metric(values, y, self.sample_weights[rows]))

    def _judge(self, scoring: Scoring, values: np.ndarray) -> tuple[float, float, np.ndarray]:
        """The loss, the same in nats, and the derivative of that in each value."""
        rate = float(self.terms)
        if scoring.power or scoring.loss is log_loss:
            each, slope = self._likelihood(scoring, values)
            mean = float(np.average(each, weights=self.weights))
            return (
                self._error(scoring, values) if scoring.power else mean,
                rate * mean,
                rate * slope,
            )
        loss, slope = jax.device_get(_loss_and_slope(scoring.loss, values, self.y, self.weights))
        if scoring.relative:
            if not self._scale and loss and np.isfinite(loss) and not slope.any():
                raise ValueError(
                    f"The loss {scoring.name} has no slope in the values, so descent cannot lower "
                    "it. Smooth any count or sign in it, for instance with jax.nn.sigmoid."
                )
            self._scale = self._scale or (2 * abs(float(loss)) if np.isfinite(loss) else 0.0)
            rate /= self._scale or 1.0
        return float(loss), rate * float(loss), rate * slope

    def _likelihood(self, scoring: Scoring, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if scoring.classifies:
            return log_losses(values, self.y, self.weights)
        limit = self._wild if scoring.robust else math.inf
        return error_losses(values - self.y, self.weights, scoring.power, limit)

    def _error(self, scoring: Scoring, values: np.ndarray) -> float:
        """A regression's loss, as `losses` defines it."""
        errors = np.abs(values - self.y)
        inner = np.minimum(errors, self._wild) if scoring.robust else errors
        each = errors if scoring.power == 1 else inner * (2 * errors - inner)
        return float(np.average(each, weights=self.weights))

    def _gradients(
        self, setting: Setting, fits: list[Trained], cotangent: Float[np.ndarray, " h"]
    ) -> list[Gradient]:
        parts = np.split(self._sign * cotangent, np.cumsum([len(each) for each in self._tested]))

        def one(i: int) -> Any:
            batch = self.tasks[i].batch(setting.machine)
            by_row = np.zeros(len(batch.y))
            by_row[self._tested[i]] = parts[i]
            return jax.device_get(self._pullback(self._own(setting, i), batch, fits[i], by_row))

        return in_threads(one, range(len(self.tasks)), self.n_jobs)

    def _pool(self, per_task: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([a[i] for a, i in zip(per_task, self._tested, strict=True)])


def patient(options: Options, near: Sequence[Trained] | None) -> Options:
    """`options`, with a limit that keeps one wild step from taking all the time."""
    if near is None:
        return options
    limit = _PATIENCE * max(100, *(fit.rounds for fit in near))
    return dataclasses.replace(options, max_rounds=min(limit, options.max_rounds))


@host_jit(0)
def _loss_and_slope(loss: Loss, values: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(loss)(values, y, weights)
