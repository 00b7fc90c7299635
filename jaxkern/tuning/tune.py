"""The tuner's one entry. Every search, selection and automatic fit calls `tune`."""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax

from jaxkern.kernels.base import Kernel, weigh_terms
from jaxkern.kernels.domains import Mark
from jaxkern.kernels.parameters import plain
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.problems import Problem
from jaxkern.tuning.checkpoint import Checkpoint
from jaxkern.tuning.criteria import Criterion, HeldOutValues, Measure
from jaxkern.tuning.folds import Problems
from jaxkern.tuning.objective import Evaluation, Objective
from jaxkern.tuning.optimizers import LBFGS, Optimizer
from jaxkern.tuning.periods import seasonal_start
from jaxkern.tuning.rounds import constant, plan_rounds
from jaxkern.tuning.space import KERNEL, Setting
from jaxkern.tuning.stages import found_nothing, free_periods, run_stages, stages_for, untied_stages
from jaxkern.tuning.start import distinct_starts, natural_start, variance_ratio, with_equal_lengths

# An entry of a search's `history_`.
Step: TypeAlias = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Budget:
    """When a search stops. It makes one evaluation in any case.

    Attributes:
        seconds: No further evaluation starts this long after `began`.
        tol: L-BFGS stops when its steps gain less than this, in nats per row.
        callback: Is given each step as it is made. Returning True ends the search.
        began: A time by `time.perf_counter`.
    """

    evaluations: int = 100
    seconds: float = math.inf
    tol: float = 1e-3
    callback: Callable[[Step], object] | None = None
    began: float = dataclasses.field(default_factory=time.perf_counter)

    def stop_reason(self, history: list[Step]) -> str | None:
        """Any reason to stop after the last of these steps."""
        if self.callback and self.callback(history[-1]) in (True,):
            return "callback"
        if len(history) >= self.evaluations:
            return "max_iter"
        return "max_time" if time.perf_counter() - self.began > self.seconds else None


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The best setting that a search saw.

    Attributes:
        fits: Those that the `criterion` made with it, from which later fits can start.
        criterion: What judged it. That may be on a sample, or on batches of the rows.
        stop_reason: "converged", "max_iter", "max_time", "callback" or "interrupted".
        widths: The prior's width for each parameter that has one value per feature.
        size: The number of tuned values.
        n_parameters: The number of parameters that hold those.
        degrees_of_freedom: The effective number of parameters in the values per feature.
        found_nothing: Whether it is hardly better than guessing.
    """

    setting: Setting
    fits: list[Any]
    measure: Measure
    criterion: Criterion
    history: list[Step]
    stop_reason: str
    widths: dict[str, float]
    size: int
    n_parameters: int
    degrees_of_freedom: float
    found_nothing: bool

    @property
    def failed(self) -> bool:
        """Whether no setting gave a loss. `setting` is then the first that was tried."""
        return not math.isfinite(self.measure.nats)

    @property
    def held_out(self) -> list[HeldOutValues]:
        """Those of each problem on each fold, if the criterion has folds."""
        return self.criterion.held_out(self.fits)

    def warm_starts(self, problems: Sequence[Problem]) -> list[Fit] | None:
        """Fits from which those to all rows of these problems can start, if it has such."""
        return self.criterion.warm_starts(self.fits, problems)


@jax.enable_x64(True)
def tune(
    kernel: Kernel,
    machine: Machine,
    problems: Problems,
    criterion: Criterion,
    budget: Budget,
    *,
    marks: Mapping[str, Mark] | None = None,
    try_given: bool = False,
    exact: bool = False,
    unset: Collection[str] = (),
    kernel_criterion: Criterion | None = None,
    optimizer: Optimizer | None = None,
    checkpoint: Checkpoint | None = None,
    annotate: Callable[[Step, Evaluation, Criterion], None] | None = None,
) -> Tuned:
    """Descend a criterion in a kernel's and a machine's parameters. Ctrl-C ends it with a result.

    Args:
        problems: What the criterion judges by. The search starts from values that suit their units.
        marks: Which of the machine's hyperparameters are fixed, bounded or shared.
        try_given: Whether the values in `kernel` and `machine` are tried as a start too.
        exact: Whether the last round is on all rows at once, however slow that is.
        unset: The kernel's parameters to which the user gave no value. The periods and
            frequencies among them start from the periodogram.
        kernel_criterion: If there is one, it decides the kernel, and `criterion` only the machine.
        optimizer: In place of L-BFGS.
        annotate: May add to a step before the budget's callback sees it.
    """
    rows = problems.training_set()
    kernel, cycles = seasonal_start(kernel, machine, rows, unset)
    given = Setting(weigh_terms(kernel), machine, marks or {})
    centre, history = criterion.extended(natural_start(given, rows)), list[Step]()

    def observe(objective: Objective, found: Evaluation) -> str | None:
        history.append(_step(objective, found, time.perf_counter() - budget.began))
        if annotate:
            annotate(history[-1], found, objective.criterion)
        return budget.stop_reason(history)

    objective = Objective(centre, observe, checkpoint)
    space, ratio = objective.space, variance_ratio(rows)
    # A smooth criterion moves each length by itself, and so needs no start with equal ones.
    others = [] if criterion.smooth else [with_equal_lengths(centre)]
    if try_given:
        # A good length must not be lost with a C that does not suit it.
        own = natural_start(given, rows, keep_lengths=True), given
        others += [centre.values() | each.values() for each in own]
    # The periods that were found are held still until the other parameters suit them.
    held = {KERNEL + name: count for name, count in cycles.items()}
    starts, free = distinct_starts(space, others), ~space.mask(held)
    periods = [partial(free_periods, held)] if held else []
    rounds = plan_rounds(criterion, problems, machine, exact)
    if kernel_criterion is not None:
        of_kernel = space.mask([name for name in space.axes if name.startswith(KERNEL)])
        stages = stages_for([constant(kernel_criterion)], starts, of_kernel & free, ratio) + periods
        stages += stages_for(rounds, [], ~of_kernel, ratio)
    elif criterion.smooth:
        stages = untied_stages(rounds, starts, free) + periods
    else:
        stages = stages_for(rounds, starts, free, ratio) + periods

    try:
        run_stages(stages, objective, optimizer or LBFGS(budget.tol))
        stop_reason = objective.stop_reason or "converged"
    except KeyboardInterrupt:
        if not history or objective.best.failed:
            raise
        stop_reason = "interrupted"
    return Tuned(
        setting=objective.best.setting,
        fits=objective.best.fits,
        measure=objective.best.measure,
        criterion=objective.criterion,
        history=history,
        stop_reason=stop_reason,
        widths=objective.widths,
        size=len(space.centre),
        n_parameters=len(space.axes),
        degrees_of_freedom=objective.degrees_of_freedom,
        found_nothing=found_nothing(objective),
    )


def _step(objective: Objective, found: Evaluation, seconds: float) -> Step:
    values = found.setting.values()
    return {
        "params": {name: plain(values[name]) for name in objective.space.axes},
        "loss": found.measure.loss,
        "loss_name": objective.criterion.names[0],
        "metric": found.measure.metric,
        "metric_name": objective.criterion.names[1],
        "accepted": found is objective.best and not found.failed,
        "status": found.measure.status,
        "stage": objective.stage,
        "rows": objective.criterion.count,
        "seconds": seconds,
        "scores": {},
    }


def best_index(history: list[Step]) -> int:
    """The position of the step that gave a search's best setting."""
    return max(position for position, step in enumerate(history) if step["accepted"])
