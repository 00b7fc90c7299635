"""The loss of the held-out values of all tasks, pooled."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxkern.compiling import host_jit
from jaxkern.kernels.base import Kernel
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.problems import Problem
from jaxkern.machines.targets import fence, spread, winsorize
from jaxkern.solver.host import Options
from jaxkern.solver.state import counts
from jaxkern.solver.threads import in_threads
from jaxkern.solver.tiled import Tiled
from jaxkern.tuning.criterion import Criterion, Gradient, Measure
from jaxkern.tuning.likelihood import error_losses, log_losses
from jaxkern.tuning.losses import Loss, huber_terms, log_loss
from jaxkern.tuning.scoring import Scoring, scoring
from jaxkern.tuning.setting import Setting
from jaxkern.tuning.tasks import Task

# A trial that needs this many times the rounds of the fit it started from counts as failed.
_PATIENCE = 30
# The fewest rows from which a standard error is trusted.
_LEAST_RACED = 30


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
    mesh: Mesh | None = None

    def __post_init__(self) -> None:
        self._tested = np.flatnonzero(np.concatenate([task.held_out for task in self.tasks]))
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
        self._outlying, self._unit = math.inf, 1.0
        if not self.scoring.classifies:
            self._outlying = float(fence(self.y, self.weights)[1])
            self._unit = float(spread(self.y, self.weights))
        self._by_table = _grouped([id(task.table) for task in self.tasks])
        self.by_fold = _grouped([task.fold for task in self.tasks])
        self._folds = self._pool([np.full(len(task.held_out), task.fold) for task in self.tasks])
        self._last: tuple[Setting | None, dict[int, Tiled]] = None, {}
        self.names, self._scale = (self.scoring.name, self.scoring.metric_name), 0.0

    def fit(self, setting: Setting, near: list[Fit] | None) -> list[Fit]:
        (machine, matrices), options = self._bound(setting), patient(self._shared_options(), near)

        def train(some: list[int]) -> list[Fit]:
            matrix = matrices[id(self.tasks[some[0]].table)]
            inits = near and [near[k] for k in some]
            return self._train(machine, matrix, [self._problem(k) for k in some], options, inits)

        found = in_threads(train, self._by_table, options.n_jobs)
        fits = dict(zip(itertools.chain(*self._by_table), itertools.chain(*found), strict=True))
        return [fits[k] for k in range(len(self.tasks))]

    def measure(self, setting: Setting, fits: list[Fit]) -> Measure:
        status = max(fit.status for fit in fits)
        values, loss = self.values(fits), math.inf
        if all(counts(fit.status, fit.violation, self._unit) for fit in fits):
            loss, nats, _ = self._judge(self.scoring, values)
        if not np.isfinite(loss):
            return Measure(math.inf, math.inf, math.nan, status)
        return Measure(loss, nats, self._metric(values), status)

    def gradients(self, setting: Setting, fits: list[Fit]) -> list[Gradient]:
        cotangent = self._judge(self.scoring, self.values(fits))[2]
        return self._gradients(setting, fits, cotangent, self._by_table)

    def scores(self, setting: Setting, fits: list[Fit], seed: int | None) -> list[Gradient]:
        """Each fold's gradient of the default loss. A seed gives each row's term a random sign.

        The squares of such gradients sum to an unbiased estimate of the Fisher information.
        """
        likelihood = scoring(None, self.scoring.classifies)
        cotangent = self._judge(likelihood, self.values(fits))[2]
        if seed is not None:
            cotangent = cotangent * np.random.default_rng(seed).choice([-1, 1], len(cotangent))
        return self._gradients(setting, fits, cotangent, self.by_fold)

    def guessing(self) -> float:
        mean = np.average(winsorize(self.y, self.weights), weights=self.weights)
        constant = np.copysign(1, mean) if self.scoring.classifies else mean
        return self._judge(self.scoring, np.full(len(self.y), constant))[1]

    def nats_by_row(self, fits: list[Fit]) -> Float[np.ndarray, " count"]:
        """Each row's part in the default loss, up to a constant, for comparing two settings."""
        each, _ = self._likelihood(self.scoring, self.values(fits))
        rows = np.unique(self.rows)
        return np.bincount(self.rows, each * self.weights)[rows] * self.terms / self.weights.sum()

    def loses(self, setting: Setting, fits: list[Fit]) -> bool:
        """A race (Maron and Moore, 1994), which is lost by two standard errors on one fold."""
        if not self.is_likelihood or len(self.by_fold) == 1:
            return False
        fold = dataclasses.replace(self, tasks=[self.tasks[k] for k in self.by_fold[0]])
        theirs = [fits[k] for k in self.by_fold[0]]
        ours = fold.fit(setting, theirs)
        if math.isinf(fold.measure(setting, ours).nats):
            return True
        behind = fold.nats_by_row(ours) - fold.nats_by_row(theirs)
        return len(behind) >= _LEAST_RACED and behind.sum() > 2 * behind.std() * len(behind) ** 0.5

    def values(self, fits: list[Fit]) -> Float[np.ndarray, " h"]:
        """The held-out values, in the order of `y`, `weights` and `rows`."""
        return self._sign * self._pool([fit.values for fit in fits])

    def _shared_options(self) -> Options:
        budget = self.options.cache_bytes / len(self._by_table)
        return dataclasses.replace(self.options, cache_bytes=budget)

    def _bound(self, setting: Setting) -> tuple[Machine, dict[int, Tiled]]:
        """The machine, and each table's matrix. A gradient finds those of the last fits again."""
        machine, kernel = self._standard(setting)
        if self._last[0] is not setting:
            tables = (self.tasks[some[0]].table for some in self._by_table)
            self._last = setting, {id(t): Tiled(t.bind(kernel), t.X, self.mesh) for t in tables}
        return machine, self._last[1]

    def _standard(self, setting: Setting) -> tuple[Machine, Kernel]:
        return setting.machine, setting.kernel

    def _problem(self, position: int) -> Problem:
        return self.tasks[position].problem

    def _train(self, machine: Machine, *arguments: Any) -> list[Fit]:
        return machine.train(*arguments)

    def _pullback(self, machine: Machine, *arguments: Any) -> Gradient:
        return machine.pullback(*arguments)

    def _metric(self, values: np.ndarray) -> float:
        y, rows = self.y, self.rows
        if self.labels is not None and not self.scoring.ranks:
            # A row is right if it wins each of its pairs of classes.
            _, first, case = np.unique(self._folds * len(self.labels) + rows, True, True)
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
        limit = self._outlying if scoring.robust else math.inf
        return error_losses(values - self.y, self.weights, scoring.power, limit)

    def _error(self, scoring: Scoring, values: np.ndarray) -> float:
        """A regression's loss, as `losses` defines it."""
        errors, limit = values - self.y, self._outlying if scoring.robust else math.inf
        each = np.abs(errors) if scoring.power == 1 else huber_terms(errors, limit)
        return float(np.average(each, weights=self.weights))

    def _gradients(
        self, setting: Setting, fits: list[Fit], cotangent: np.ndarray, parts: list[list[int]]
    ) -> list[Gradient]:
        """One gradient for each list of tasks, which share a table."""
        (machine, matrices), options = self._bound(setting), self._shared_options()
        ends = np.cumsum([len(task.held_out) for task in self.tasks])
        by_row = np.zeros(ends[-1])
        by_row[self._tested] = self._sign * cotangent
        cotangents = np.split(by_row, ends[:-1])

        def one(some: list[int]) -> Gradient:
            each = [(self._problem(k), fits[k], cotangents[k]) for k in some]
            matrix = matrices[id(self.tasks[some[0]].table)]
            return self._pullback(machine, matrix, *zip(*each, strict=True), options)

        return in_threads(one, parts, options.n_jobs)

    def _pool(self, per_task: Sequence[np.ndarray]) -> np.ndarray:
        own = [a[: len(task.held_out)] for a, task in zip(per_task, self.tasks, strict=True)]
        return np.concatenate(own)[self._tested]


def _grouped(keys: Sequence[int]) -> list[list[int]]:
    """The positions of each key."""
    groups = collections.defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    return list(groups.values())


def patient(options: Options, near: Sequence[Fit] | None) -> Options:
    """`options`, with a limit that keeps one bad step from taking all the time."""
    if near is None:
        return options
    limit = _PATIENCE * max(100, *(fit.rounds for fit in near))
    return dataclasses.replace(options, max_rounds=min(limit, options.max_rounds))


@host_jit(0)
def _loss_and_slope(loss: Loss, values: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(loss)(values, y, weights)
