"""The criterion of cross-validation: the loss of the held-out values of all tasks, pooled."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.parameters import describe, substitute
from jaxkern.machines.dual_machine import DualMachine
from jaxkern.machines.gaussian_process import enough_memory
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.problems import Problem, TrainingSet
from jaxkern.machines.ridge import Ridge, values_back
from jaxkern.machines.targets import spread, subsample, winsorize
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import in_threads, serial_blas
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status, counts
from jaxkern.tuning.criteria import (
    Batched,
    Criterion,
    Gradient,
    HeldOutValues,
    Measure,
    with_round_limit,
)
from jaxkern.tuning.folds import Fold, FoldData, Problems, Task, make_tasks
from jaxkern.tuning.losses import Loss, as_loss
from jaxkern.tuning.space import Setting

# `UnitFree` rounds what the solver is given to one part in this many.
_GRID = 2.0**30

# `loses` needs this many rows in a fold to trust their standard error.
_LEAST_RACED = 30
# A problem of more than three times this many rows is first tuned on this many. For a smaller one,
# compiling for a second shape costs more than it saves.
_SUBSAMPLE = 2048
# Batches must leave a held-out row this much of its usual share of training rows, on average.
_SUITED = 0.75


@dataclasses.dataclass
class HeldOut(Batched):
    """Fits every task, and differentiates the pooled loss.

    Attributes:
        labels: Each row's class number, or None for numeric targets or several labels.
        sample_weights: Each row's weight in the metric. The loss has the class weights too.
        counts: The observations that each row stands for. None means one.
    """

    tasks: Sequence[Task]
    loss: Loss
    options: Options
    labels: Int[np.ndarray, " n"] | None
    sample_weights: Float[np.ndarray, " n"]
    mesh: Mesh | None = None
    counts: Float[np.ndarray, " n"] | None = None

    def __post_init__(self) -> None:
        self._tested = np.flatnonzero(np.concatenate([task.held_out for task in self.tasks]))
        self.weights = self._pool([task.held_out for task in self.tasks])
        self.rows = self._pool([task.problem.rows for task in self.tasks])
        self.y = self._pool([task.problem.y for task in self.tasks])
        if self.labels is not None and self.loss.balanced:
            labels = self.labels[self.rows]
            self.weights = self.weights / np.bincount(labels, self.weights)[labels]
        # A row counts once in each of its problems, even if repeated folds hold it out again.
        problems = self._pool([np.full(len(task.held_out), task.index) for task in self.tasks])
        n_rows = len(self.sample_weights)
        per_row = np.ones(n_rows) if self.counts is None else self.counts
        # The observations in each row that is held out.
        self.validated = per_row[np.unique(self.rows)]
        self.count = int(self.validated.sum())
        self.terms = int(per_row[np.unique(problems * n_rows + self.rows) % n_rows].sum())
        self._default = as_loss(None, self.loss.classifies)
        self.is_default = self.loss is self._default
        self._unit = 1.0 if self.loss.classifies else float(spread(self.y, self.weights))
        self._by_table = _grouped([id(task.table) for task in self.tasks])
        self.by_fold = _grouped([task.fold for task in self.tasks])
        self._folds = self._pool([np.full(len(task.held_out), task.fold) for task in self.tasks])
        self._last: tuple[Setting | None, dict[int, Tiled]] = None, {}
        self.names, self._scale = (self.loss.name, self.loss.metric_name), 0.0
        self.n_fits = len(self.tasks)

    def on_samples(self, problems: Problems, classifies: bool) -> list[Criterion]:
        largest = max(len(problem.rows) for problem in problems.each)
        if largest <= 3 * _SUBSAMPLE:
            return []
        rows = subsample(problems.y, _SUBSAMPLE * len(problems.y) // largest, classifies)
        tasks = [task.on_rows(rows) for task in self.tasks]
        tasks = [task for task in tasks if task.is_usable(classifies)]
        if not tasks:
            return []
        sample = dataclasses.replace(self, tasks=tasks)
        sample.preliminary = True
        return [sample]

    def on_batches(self, batches: list[np.ndarray]) -> Self:
        # Only their rows are kept, since a kernel prepares all rows of a table.
        rows, tasks = np.sort(np.concatenate(batches)), []
        for some in self._by_table:
            table = self.tasks[some[0]].table
            table = table._replace(X=table.X[rows])
            for task in _split([self.tasks[k] for k in some], batches):
                problem = task.problem._replace(rows=np.searchsorted(rows, task.problem.rows))
                tasks.append(dataclasses.replace(task, table=table, problem=problem))
        found = dataclasses.replace(
            self,
            tasks=tasks,
            labels=None if self.labels is None else self.labels[rows],
            sample_weights=self.sample_weights[rows],
            counts=None if self.counts is None else self.counts[rows],
        )
        found.batches = batches
        return found

    def suits(self, batches: list[np.ndarray]) -> bool:
        """Folds in time, or by groups, may leave neighbours with few rows to train on."""

        def trained(tasks: list[Task]) -> float:
            """The shares of the rows that train, summed over the rows that are held out."""
            return np.sum([np.sum(t.held_out > 0) * np.mean(t.problem.weights > 0) for t in tasks])

        together = _split(self.tasks, [np.concatenate(batches)])
        return trained(_split(self.tasks, batches)) > _SUITED * trained(together)

    def held_out(self, fits: list[Fit]) -> list[HeldOutValues]:
        found = []
        for task, fit in zip(self.tasks, fits, strict=True):
            (rows, y, _), own = task.problem, np.flatnonzero(task.held_out)
            mean = float(fit.values[: len(rows)].mean())
            found.append(HeldOutValues(task.index, rows[own], y[own], fit.values[own], mean))
        return found

    def warm_starts(self, fits: list[Fit], problems: Sequence[Problem]) -> list[Fit] | None:
        """Each problem's fit on its last fold, which of folds in time has the most rows."""
        last = {task.index: k for k, task in enumerate(self.tasks)}
        if (
            not self.batches
            and len(last) == len(problems)
            and all(
                np.array_equal(self.tasks[k].problem.rows, problems[index].rows)
                for index, k in last.items()
            )
        ):
            return [fits[last[index]] for index in range(len(problems))]
        return None

    def inputs(self) -> Any:
        tables = [self.tasks[some[0]].table.X for some in self._by_table]
        return tables, [(task.problem, task.held_out) for task in self.tasks]

    def fit(self, setting: Setting, near: list[Fit] | None) -> list[Fit]:
        machine, matrices = self._bound(setting)
        options = with_round_limit(self._shared_options(), near)

        def train(some: list[int]) -> list[Fit]:
            matrix = matrices[id(self.tasks[some[0]].table)]
            inits = near and [near[k] for k in some]
            return self._train(machine, matrix, [self._problem(k) for k in some], options, inits)

        with serial_blas(bool(self.batches)):
            found = in_threads(train, self._by_table, options.n_jobs)
        fits = dict(zip(itertools.chain(*self._by_table), itertools.chain(*found), strict=True))
        return [fits[k] for k in range(len(self.tasks))]

    def measure(self, setting: Setting, fits: list[Fit]) -> Measure:
        status, values = max(fit.status for fit in fits), self.values(fits)
        exact = all(counts(fit.status, fit.violation, self._unit) for fit in fits)
        if not (exact and np.isfinite(loss := self._reported(values))):
            return Measure(math.inf, math.inf, math.nan, status)
        return Measure(loss, self._descended(self.loss, values)[0], self._metric(values), status)

    def gradients(self, setting: Setting, fits: list[Fit]) -> list[Gradient]:
        cotangent = self._descended(self.loss, self.values(fits))[1]
        return self._gradients(setting, fits, cotangent, self._by_table)

    def scores(self, setting: Setting, fits: list[Fit], seed: int | None) -> list[Gradient]:
        """Each fold's gradient of the default loss. A seed gives each row's term a random sign.

        The squares of such gradients sum to an unbiased estimate of the Fisher information.
        """
        cotangent = self._descended(self._default, self.values(fits))[1]
        if seed is not None:
            cotangent = cotangent * np.random.default_rng(seed).choice([-1, 1], len(cotangent))
        return self._gradients(setting, fits, cotangent, self.by_fold)

    def guessing(self) -> float:
        mean = np.average(winsorize(self.y, self.weights), weights=self.weights)
        constant = np.copysign(1, mean) if self.loss.classifies else mean
        return self._descended(self.loss, np.full(len(self.y), constant))[0]

    def nats_by_row(self, fits: list[Fit]) -> Float[np.ndarray, " m"]:
        """Each row's part in a likelihood, up to a constant, for comparing two settings."""
        assert self.loss.likelihood
        each, _ = self.loss.likelihood(self.values(fits), self.y, self.weights)
        rows = np.unique(self.rows)
        return np.bincount(self.rows, each * self.weights)[rows] * self.terms / self.weights.sum()

    def by_row(self, setting: Setting, fits: list[Fit]) -> tuple[np.ndarray, np.ndarray]:
        return self.nats_by_row(fits), self.validated

    def loses(self, setting: Setting, fits: list[Fit]) -> bool:
        """Racing (Maron and Moore, 1994): whether it trails by two standard errors on one fold."""
        if not self.loss.likelihood or len(self.by_fold) == 1:
            return False
        fold = dataclasses.replace(self, tasks=[self.tasks[k] for k in self.by_fold[0]])
        theirs = [fits[k] for k in self.by_fold[0]]
        ours = fold.fit(setting, theirs)
        if math.isinf(fold.measure(setting, ours).nats):
            return True
        behind = fold.nats_by_row(ours) - fold.nats_by_row(theirs)
        noise = standard_error(behind, fold.validated)
        return fold.count >= _LEAST_RACED and behind.sum() / fold.count > 2 * noise

    def values(self, fits: list[Fit]) -> Float[np.ndarray, " h"]:
        """The held-out values, in the order of `y`, `weights` and `rows`."""
        return self._pool([fit.values for fit in fits])

    def matrix(self, setting: Setting, position: int) -> Tiled:
        """The matrix on which a task is fitted."""
        return self._bound(setting)[1][id(self.tasks[position].table)]

    def _shared_options(self) -> Options:
        budget = self.options.cache_bytes / len(self._by_table)
        return dataclasses.replace(self.options, cache_bytes=budget)

    def _bound(self, setting: Setting) -> tuple[Machine, dict[int, Tiled]]:
        """The machine, and each table's matrix. The last are kept for the gradient that follows."""
        machine, kernel = self._standard(setting)
        if self._last[0] is not setting:
            tables = (self.tasks[some[0]].table for some in self._by_table)
            self._last = setting, {id(t): Tiled(t.bind(kernel), t.X, self.mesh) for t in tables}
        return machine, self._last[1]

    def _standard(self, setting: Setting) -> tuple[Machine, Kernel]:
        """The machine and the kernel as the solver gets them."""
        return setting.machine, setting.kernel

    def _problem(self, position: int) -> Problem:
        return self.tasks[position].problem

    def _train(
        self,
        machine: Machine,
        matrix: Tiled,
        problems: list[Problem],
        options: Options,
        inits: list[Fit] | None,
    ) -> list[Fit]:
        fits = machine.train(matrix, problems, options, inits)
        return machine.polish(matrix, problems, fits, options.n_jobs)

    def _pullback(
        self,
        machine: Machine,
        matrix: Tiled,
        problems: Sequence[Problem],
        fits: Sequence[Fit],
        cotangents: Sequence[np.ndarray],
        options: Options,
    ) -> Gradient:
        return machine.pullback(matrix, problems, fits, cotangents, options)

    @functools.cached_property
    def _pair_sums(self) -> np.ndarray:
        """For each held-out value, the sum of the two class numbers of its problem."""
        assert self.labels is not None
        pairs = (self.labels[task.problem.rows] for task in self.tasks)
        return self._pool([np.full(len(each), each.min() + each.max()) for each in pairs])

    def _metric(self, values: np.ndarray) -> float:
        y, rows = self.y, self.rows
        if self.labels is not None and not self.loss.ranks:
            # A row is right if it wins each of its pairs, and else is given to its worst rival.
            order = np.argsort(values * y, kind="stable")
            cases = (self._folds * len(self.labels) + rows)[order]
            worst = order[np.unique(cases, return_index=True)[1]]
            wrong, rows = ((values > 0) != (y > 0))[worst], rows[worst]
            values = np.where(wrong, self._pair_sums[worst] - self.labels[rows], self.labels[rows])
        if self.labels is not None:
            y = self.labels[rows]
        elif self.loss.classifies:
            y, values = (y > 0).astype(int), values if self.loss.ranks else (values > 0).astype(int)
        with np.errstate(all="ignore"):
            return float(self.loss.metric(values, y, self.sample_weights[rows]))

    def _descended(self, loss: Loss, values: np.ndarray) -> tuple[float, np.ndarray]:
        """What is descended for a loss, in nats, and its derivative in each value."""
        rate = float(self.terms)
        if loss.likelihood:
            each, slope = loss.likelihood(values, self.y, self.weights)
            return rate * float(np.average(each, weights=self.weights)), rate * slope
        value, slope = jax.device_get(_loss_and_slope(loss.function, values, self.y, self.weights))
        if loss.relative:
            if not self._scale and value and np.isfinite(value) and not slope.any():
                raise ValueError(
                    f"The loss {loss.name} has no slope in the values, so descent cannot lower "
                    "it. Smooth any count or sign in it, for instance with jax.nn.sigmoid."
                )
            self._scale = self._scale or (2 * abs(float(value)) if np.isfinite(value) else 0.0)
            rate /= self._scale or 1.0
        return rate * float(value), rate * slope

    def _reported(self, values: np.ndarray) -> float:
        """The loss in its own units, as a user sees it."""
        if self.loss.likelihood:
            return float(self.loss.function(values, self.y, self.weights))
        return float(_loss_and_slope(self.loss.function, values, self.y, self.weights)[0])

    def _gradients(
        self, setting: Setting, fits: list[Fit], cotangent: np.ndarray, parts: list[list[int]]
    ) -> list[Gradient]:
        """One gradient for each list of tasks, which share a table."""
        (machine, matrices), options = self._bound(setting), self._shared_options()
        ends = np.cumsum([len(task.held_out) for task in self.tasks])
        by_row = np.zeros(ends[-1])
        by_row[self._tested] = cotangent
        cotangents = np.split(by_row, ends[:-1])

        def one(some: list[int]) -> Gradient:
            problems, own = [self._problem(k) for k in some], [fits[k] for k in some]
            matrix = matrices[id(self.tasks[some[0]].table)]
            return self._pullback(
                machine, matrix, problems, own, [cotangents[k] for k in some], options
            )

        with serial_blas(bool(self.batches)):
            return in_threads(one, parts, options.n_jobs)

    def _pool(self, per_task: Sequence[np.ndarray]) -> np.ndarray:
        """The entries for all tasks' held-out rows, from an array over each task's rows."""
        own = [a[: len(task.held_out)] for a, task in zip(per_task, self.tasks, strict=True)]
        return np.concatenate(own)[self._tested]


def cross_validation(
    machine: Machine,
    problems: Problems,
    folds: Sequence[Fold] | None,
    loss: Loss,
    options: Options,
    tables: Sequence[FoldData] | None = None,
    labels: Int[np.ndarray, " n"] | None = None,
    mesh: Mesh | None = None,
) -> HeldOut:
    """The criterion of a loss on folds, of the kind that suits the machine.

    Args:
        folds: None asks for kernel ridge's leave-one-out error in closed form.
        tables: What the kernel sees in each fold, if that is not `problems.X`.
        labels: As for `HeldOut`.
    """
    kind = UnitFree if isinstance(machine, DualMachine) and not machine.classifies else HeldOut
    if folds is None:
        everything = np.arange(len(problems.y))
        kind, folds = LeftOut, [(everything, everything)]
    tables = [FoldData(problems.X)] * len(folds) if tables is None else tables
    if not (tasks := make_tasks(tables, problems.each, folds, machine.classifies)):
        raise ValueError(
            "No fold can be both trained and validated. A classifier needs two classes among "
            "a fold's training rows: use more rows, or shuffled folds."
        )
    return kind(tasks, loss, options, labels, problems.weights, mesh, problems.counts)


def standard_error(sums: Float[np.ndarray, " m"], counts: Float[np.ndarray, " m"]) -> float:
    """That of a mean. Each of the `sums` is that of `counts` equal observations."""
    deviations = sums / counts - sums.sum() / counts.sum()
    return float(np.sqrt(counts @ deviations**2) / counts.sum())


def _split(tasks: Sequence[Task], batches: list[np.ndarray]) -> list[Task]:
    """Each task on each batch, as far as that is usable. A batch may hold a single class."""
    within = [task.on_rows(np.concatenate(batches)) for task in tasks]
    parts = (task.on_rows(batch) for task in within for batch in batches)
    return [task for task in parts if task.is_usable(classifies=False)]


def _grouped(keys: Sequence[int]) -> list[list[int]]:
    """The positions of each key."""
    groups = collections.defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    return list(groups.values())


@host_jit(0)
def _loss_and_slope(loss: Any, values: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(loss)(values, y, weights)


class LeftOut(HeldOut):
    """Kernel ridge's leave-one-out error, from one inverse. A task validates on all its rows."""

    def warm_starts(self, fits: list[Fit], problems: Sequence[Problem]) -> None:
        return None

    def _train(
        self,
        machine: Machine,
        matrix: Tiled,
        problems: list[Problem],
        options: Options,
        inits: list[Fit] | None,
    ) -> list[Fit]:
        assert isinstance(machine, Ridge)
        return _LeavingOut(machine.alpha).train(matrix, problems, options, inits)

    def _pullback(
        self,
        machine: Machine,
        matrix: Tiled,
        problems: Sequence[Problem],
        fits: Sequence[Fit],
        cotangents: Sequence[np.ndarray],
        options: Options,
    ) -> Gradient:
        assert isinstance(machine, Ridge)
        return _LeavingOut(machine.alpha).pullback(matrix, problems, fits, cotangents, options)


class _LeavingOut(Ridge):
    """Kernel ridge, whose `values` are each row's under the fit to the others."""

    def train_one(
        self, kernel: Kernel, data: TrainingSet, options: Options, init: Fit | None = None
    ) -> Fit:
        with enough_memory(int(np.count_nonzero(data.weights))):
            values = np.asarray(_left_out_values(self, kernel, data))
        status = Status.CONVERGED if np.isfinite(values).all() else Status.NOT_FINITE
        return Fit(np.zeros(0), 0.0, values, status, 0.0, 0.0, 1, None)

    def pullback_one(
        self, kernel: Kernel, data: TrainingSet, fit: Fit, cotangent: np.ndarray
    ) -> tuple[Kernel, Self]:
        with enough_memory(int(np.count_nonzero(data.weights))):
            return jax.device_get(values_back(Ridge.leave_one_out, kernel, self, data, cotangent))


_left_out_values = host_jit()(Ridge.leave_one_out)


class UnitFree(HeldOut):
    """Regression folds that are solved in units of the targets' spread, for the SVMs.

    Rounding makes the same problem in other units stop at another point within the tolerance, and
    the descent would magnify that. Here the solver is given the same bits whatever the units. Only
    a fit's values and violation are in the target's units.
    """

    def _standard(self, setting: Setting) -> tuple[Machine, Kernel]:
        """In standard units, and without the last digits, which the division disturbs."""
        values = {name: _rounded(found.value) for name, found in describe(setting.kernel).items()}
        machine = jax.tree.map(_rounded, self._divided(setting.machine))
        return machine, substitute(setting.kernel, values)

    def _problem(self, position: int) -> Problem:
        problem = self.tasks[position].problem
        return problem._replace(y=np.round(problem.y / self._unit * _GRID) / _GRID)

    def _train(
        self,
        machine: Machine,
        matrix: Tiled,
        problems: list[Problem],
        options: Options,
        inits: list[Fit] | None,
    ) -> list[Fit]:
        return [
            fit._replace(values=fit.values * self._unit, violation=fit.violation * self._unit)
            for fit in super()._train(machine, matrix, problems, options, inits)
        ]

    def _pullback(
        self,
        machine: Machine,
        matrix: Tiled,
        problems: Sequence[Problem],
        fits: Sequence[Fit],
        cotangents: Sequence[np.ndarray],
        options: Options,
    ) -> Gradient:
        found = jax.tree.map(
            lambda leaf: leaf * self._unit,
            machine.pullback(matrix, problems, fits, cotangents, options),
        )
        return found[0], self._divided(found[1])

    def _divided(self, machine: Machine) -> Machine:
        names = [name for name, own in machine.hyperparameters.items() if own.has_target_units]
        changes: dict[str, Any] = {n: np.float64(getattr(machine, n)) / self._unit for n in names}
        return dataclasses.replace(machine, **changes)


def _rounded(value: Any) -> Any:
    mantissa, exponent = np.frexp(value)
    return np.ldexp(np.round(mantissa * _GRID) / _GRID, exponent)
