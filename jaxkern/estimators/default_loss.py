"""The choice of a regression's default loss.

Far-out targets may be slips, which must not decide a search, or the very thing to predict, such as
the top of a peak. The targets alone cannot tell which. A short search on the squared error can,
since it predicts held-out targets only of the second kind.
"""

import contextlib
import itertools
import time
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from jaxkern.estimators.search_model import SearchModel
from jaxkern.estimators.search_plan import Plan
from jaxkern.machines.targets import is_outlier, squared_deviations
from jaxkern.tuning.checkpoint import Journal
from jaxkern.tuning.descent import LBFGS
from jaxkern.tuning.run import Evaluation, Run, Stop

# The features explain the outlying targets once the held-out squared error of all rows falls below
# this share of the outlying ones' squared deviation.
_UNEXPLAINED = 0.75
_MOST_EVALUATIONS = 30
# More outlying targets than this share are a heavy tail, on which even clipped squares are noisy.
_HEAVY_TAIL = 0.01


def default_loss(model: SearchModel, search: Any) -> str:
    """The name of the loss that `loss=None` stands for. It may take half of `search.max_time`."""
    if is_classifier(model.estimator):
        return "log_loss"
    if _outlying_error(model.training.problems) == 0:
        return "huber"
    plan, began = Plan(model, search, "squared_error"), time.perf_counter()
    counter = itertools.count(1)
    goal = _UNEXPLAINED * _outlying_error(plan.problems)

    def explained(run: Run) -> bool:
        return run.criterion is plan.phases[-1].criteria[-1] and run.best.measure.loss < goal

    def observe(run: Run, found: Evaluation) -> None:
        late = search.max_time is not None and time.perf_counter() - began > search.max_time / 2
        if explained(run) or late or not goal or next(counter) >= _MOST_EVALUATIONS:
            raise Stop

    run = Run(plan.centre, Journal(), observe)
    with contextlib.suppress(Stop):
        plan.carry_out(run, LBFGS(search.tol))
    if explained(run):
        return "squared_error"
    outlying = np.concatenate([is_outlier(each.y, each.weights) for each in plan.problems])
    return "absolute_error" if outlying.sum() > max(1, _HEAVY_TAIL * len(outlying)) else "huber"


def _outlying_error(problems: list[Any]) -> float:
    """The outlying targets' part of the median's mean squared error, or zero if it is the smaller."""
    ordinary, outlying = map(
        sum, zip(*(squared_deviations(p.y, p.weights) for p in problems), strict=True)
    )
    return float(outlying / sum(p.weights.sum() for p in problems)) if outlying > ordinary else 0.0
