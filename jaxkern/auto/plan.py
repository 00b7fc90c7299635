"""How much work an automatic fit does, as a pure function of the table's size and the time."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from jaxkern.auto.learning import BATCH, BATCHES
from jaxkern.tuning.tune import Step

# The steps between two looks at the clock, which make one entry of `history_`.
ROUND = 10
# Up to this many points a fit is exact. Above it, a fit in cells is quicker.
EXACT_ROWS = 3072
# Up to this many points, each gets its left-out value. Above it, holding a few out costs less.
JUDGED_BY_ALL = 12_288
# By default a search takes this many steps for each unit of √rows, within these bounds.
_STEPS_PER_ROOT, _STEPS = 1.5, (40, 120)
# Where steps cost little beside the fit, it takes one for so many rows, up to the most.
_ROWS_PER_STEP, _MOST_STEPS = 500, 480
# Short time leaves this many steps. Ample time buys this multiple of the default.
_FEWEST_STEPS, _MORE_STEPS = 30, 3
# Each default pair of members has a fold of its own. More time buys up to `_MOST_PAIRS`.
_FOLDS, _MOST_PAIRS = 5, 10
# By default, pairs beyond the second are added within the first of these estimates, in seconds, and
# the second pair within the second.
_SHORT, _LONG = 3, 120
# The share of `max_time` that the estimates may fill. The rest is for compiling, for a regression's
# correction, and for slower machines.
_SHARE = 0.5
# However short the time, a fit has this many points, if the table does.
_FEWEST_ROWS = 2048


@dataclasses.dataclass
class Limits:
    """What one call of `fit` may spend.

    Attributes:
        seconds: `max_time`, or infinity.
        deadline: When they end, by `time.perf_counter`. Stopping a search moves it into the past.
        callback: Is given each round of the main searches. Returning True stops them.
    """

    seconds: float
    deadline: float
    max_samples: int | None
    callback: Callable[[Step], object] | None
    n_jobs: int | None

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.perf_counter()


class Plan(NamedTuple):
    """The pairs of members, the steps of each one's search, and the points of its fit."""

    pairs: int
    steps: int
    rows: int

    @property
    def is_exact(self) -> bool:
        return self.rows <= EXACT_ROWS

    @property
    def holds_out(self) -> bool:
        """Whether a member's fit leaves out the points that judge it."""
        return self.rows > JUDGED_BY_ALL

    def search_seconds(self, width: int, n_classes: int) -> float:
        """An estimate for two CPU cores."""
        batches = min(-(-self.rows // BATCH), BATCHES)
        return self.pairs * self.steps * (2e-3 + 1e-3 * batches * _row_cost(width, n_classes))

    def fit_seconds(self, width: int, n_classes: int) -> float:
        """An estimate for two CPU cores."""
        per_row = 3e-4 * min(self.rows / EXACT_ROWS, 1) if self.is_exact else 2e-4
        return self.pairs * self.rows * per_row * _row_cost(width, n_classes)

    def seconds(self, width: int, n_classes: int) -> float:
        return self.search_seconds(width, n_classes) + self.fit_seconds(width, n_classes)


def _row_cost(width: int, n_classes: int) -> float:
    """The work for a row, relative to that in a narrow table of numbers."""
    return 1 + width / 100 + n_classes / 100


def make_plan(n_points: int, width: int, n_classes: int, seconds: float, brief: bool) -> Plan:
    """The default plan if `seconds` is infinite, and otherwise the largest that fits in them.

    Args:
        brief: Whether it is for a correction, which gets one pair, few steps and less time.
    """

    def cost(plan: Plan) -> float:
        return plan.seconds(width, n_classes)

    if brief:
        plan, seconds = Plan(1, _STEPS[0], n_points), seconds / 4
    else:
        steps = min(max(_STEPS_PER_ROOT * n_points**0.5, _STEPS[0]), _STEPS[1])
        steps = ROUND * round(max(steps, min(n_points / _ROWS_PER_STEP, _MOST_STEPS)) / ROUND)
        each = cost(Plan(1, steps, n_points))
        pairs = max(min(int(_SHORT / each), _FOLDS), 2 if 2 * each < _LONG else 1)
        plan = Plan(pairs, steps, n_points)
    if math.isinf(seconds):
        return plan
    budget = _SHARE * seconds
    if cost(plan) <= budget:
        return plan if brief else _enlarged(plan, lambda larger: cost(larger) <= budget)
    while cost(plan) > budget and plan.pairs > 1:
        plan = plan._replace(pairs=plan.pairs - 1)
    # What is left is saved on the search or on the fit, whichever takes longer.
    while cost(plan) > budget:
        shorter = plan._replace(steps=max(plan.steps - ROUND, _FEWEST_STEPS))
        smaller = plan._replace(rows=max(int(0.9 * plan.rows), min(_FEWEST_ROWS, n_points)))
        if shorter == smaller:
            break
        searching = plan.search_seconds(width, n_classes) > plan.fit_seconds(width, n_classes)
        plan = shorter if smaller == plan or (searching and shorter != plan) else smaller
    return plan


def _enlarged(plan: Plan, fits: Callable[[Plan], bool]) -> Plan:
    """With more pairs and more steps in turn, while it fits."""
    most = _MORE_STEPS * plan.steps
    while True:
        before = plan
        if plan.pairs < _MOST_PAIRS and fits(larger := plan._replace(pairs=plan.pairs + 1)):
            plan = larger
        if plan.steps < most and fits(larger := plan._replace(steps=plan.steps + 2 * ROUND)):
            plan = larger
        if plan == before:
            return plan
