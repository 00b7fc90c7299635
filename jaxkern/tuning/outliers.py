"""The default loss of a regression whose outlying targets hold most of its variance.

They may be typing errors, which must not decide a search, or the very thing to predict, such as the
top of a peak. The targets alone cannot tell which. A short search on the squared error can, since
it predicts held-out targets only of the second kind.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence

import numpy as np

from jaxkern.machines.problems import Problem
from jaxkern.machines.targets import is_outlier, squared_deviations
from jaxkern.tuning.criteria import Criterion
from jaxkern.tuning.tune import Budget, Step, Tuned

# The features explain the outliers once the held-out mean squared error of all rows falls below
# this share of `outliers_error`.
_UNEXPLAINED = 0.75
_MOST_EVALUATIONS = 30
# More outliers than this share are a heavy tail, on which even Huber's loss is noisy.
_HEAVY_TAIL = 0.01


def outliers_error(problems: Sequence[Problem]) -> float:
    """The outliers' part of the median's mean squared error, or zero if the others' is larger."""
    rest, outliers = np.sum([squared_deviations(p.y, p.weights) for p in problems], axis=0)
    return float(outliers / sum(p.weights.sum() for p in problems)) if outliers > rest else 0.0


def loss_for_outliers(
    trial: Callable[[Budget], Tuned],
    problems: Sequence[Problem],
    squared_error: Criterion,
    budget: Budget,
) -> str:
    """The name of the loss. Finding it may take half of the `budget`'s seconds.

    Args:
        trial: Tunes by the criterion `squared_error`.
    """
    goal = _UNEXPLAINED * outliers_error(problems)

    def explained(step: Step) -> bool:
        return step["rows"] == squared_error.count and step["accepted"] and step["loss"] < goal

    short = dataclasses.replace(
        budget,
        evaluations=_MOST_EVALUATIONS if goal else 1,
        seconds=budget.seconds / 2,
        callback=explained,
        began=time.perf_counter(),
    )
    reason = trial(short).stop_reason
    if reason == "interrupted":
        raise KeyboardInterrupt
    if reason == "callback":
        return "squared_error"
    outliers = np.concatenate([is_outlier(each.y, each.weights) for each in problems])
    return "absolute_error" if outliers.sum() > max(1, _HEAVY_TAIL * len(outliers)) else "huber"
