"""The descent on losses whose minima are known, with no machine behind them."""

import math

import numpy as np
import optax
import pytest
from scipy.optimize import minimize, rosen, rosen_der

import jaxkern as jk
from jaxkern.machines.duals import SoftMargin
from jaxkern.solver.state import Status
from jaxkern.tuning.criteria import Criterion, Measure
from jaxkern.tuning.objective import Objective
from jaxkern.tuning.optimizers import LBFGS, Optax
from jaxkern.tuning.prior import WIDTH
from jaxkern.tuning.shrinkage import NOISE, best_width
from jaxkern.tuning.space import Setting
from jaxkern.tuning.stages import run_stages, stages_for

TARGET = np.array([3.0, -1.0])


class Formula(Criterion):
    """A loss per row, of the logarithms of C and gamma."""

    count = 1000

    def __init__(self, loss, slope):
        self.loss, self.slope = loss, slope

    def fit(self, setting, near):
        return [np.log([setting.machine.C, setting.kernel.gamma])]

    def measure(self, setting, fits):
        loss = self.loss(fits[0])
        return Measure(loss, self.count * loss, math.nan, Status.CONVERGED)

    def gradients(self, setting, fits):
        by_C, by_gamma = self.count * self.slope(fits[0]) / np.exp(fits[0])
        return [(setting.kernel.replace(gamma=by_gamma), SoftMargin(by_C))]

    def guessing(self):
        return self.count * 1.0


def bowl(point):
    return 0.02 * np.sum((point - TARGET) ** 2)


def bowl_slope(point):
    return 0.04 * (point - TARGET)


def descend(loss, slope, method):
    seen = []
    objective = Objective(Setting(jk.RBF(1.0), SoftMargin(1.0)), lambda _, step: seen.append(step))
    run_stages(
        stages_for([lambda _: Formula(loss, slope)], [np.zeros(2)], np.ones(2, bool)),
        objective,
        method,
    )
    assert objective.best is min(seen, key=lambda step: step.measure.nats)
    return objective.best.point, seen


def test_lbfgs_follows_a_curved_valley_to_scipys_minimum():
    expected = minimize(lambda p: 50 * rosen(p) + p @ p / (2 * WIDTH**2), [0, 0]).x
    point, seen = descend(lambda p: rosen(p) / 20, lambda p: rosen_der(p) / 20, LBFGS(1e-8))
    assert point == pytest.approx(expected, abs=0.01)
    assert len(seen) < 50


@pytest.mark.parametrize(
    "optimizer", [None, optax.adam(0.3), optax.lbfgs()], ids=["ours", "adam", "line search"]
)
def test_a_failed_step_is_shortened(optimizer):
    def loss(point):
        return math.inf if point[0] > 2.5 else bowl(point)

    method = LBFGS(1e-3) if optimizer is None else Optax(optimizer, 1e-3)
    point, seen = descend(loss, bowl_slope, method)
    assert any(step.failed for step in seen)
    assert 2 < point[0] <= 2.5


@pytest.mark.parametrize("outside", [1.0, math.inf], ids=["plateau", "failure"])
def test_descent_jumps_away_from_a_start_without_a_gradient(outside):
    def loss(point):
        return bowl(point) if point[0] > 2.2 else outside

    point, _ = descend(loss, lambda p: bowl_slope(p) * (p[0] > 2.2), LBFGS(1e-5))
    assert point == pytest.approx(TARGET, abs=0.05)


def test_a_step_to_where_the_gradient_is_not_finite_is_shortened():
    _, seen = descend(bowl, lambda p: bowl_slope(p) * (np.nan if p[0] > 1 else 1), LBFGS(1e-3))
    reached = [step.point[0] for step in seen]
    assert reached[1] > 1
    assert any(0.9 < each <= 1 for each in reached[2:])


@pytest.mark.parametrize("width", [0.0, 0.5, 2.0])
def test_the_shrinkage_recovers_the_spread_of_simulated_offsets(width):
    random = np.random.default_rng(0)
    information = random.uniform(1, 10, 2000)
    offsets = random.normal(0, width * math.sqrt(NOISE), 2000)
    slopes = information * offsets + random.normal(0, np.sqrt(NOISE * information))
    assert best_width(slopes, information) == pytest.approx(max(width, 0.1), rel=0.1)
