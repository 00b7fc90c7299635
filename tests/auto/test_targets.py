"""`AutoRegressor` predicts the mean, whatever the shape of the target."""

import numpy as np
import pandas as pd
import pytest

import jaxkern as jk
from tests.auto.test_rows import NEW, table

pytestmark = pytest.mark.filterwarnings("error:Left out")
RISKY = (NEW.g == "risky").to_numpy()

# By name: the targets of steady and of risky rows.
SHAPES = {
    "zero-inflated": lambda r, n: (
        r.normal(100, 5, n),
        (r.random(n) < 0.15) * r.normal(1e3, 50, n),
    ),
    "unequal spread": lambda r, n: (r.lognormal(3, 0.2, n), r.lognormal(3, 1.2, n)),
    "equal roots": lambda r, n: (r.normal(5, 0.2, n) ** 2, r.gamma(1, 5, n) ** 2),
    "rare losses": lambda r, n: (r.normal(1, 0.1, n), 1 - 60.0 * (r.random(n) < 0.06)),
    "heavy tail": lambda r, n: (1 + r.pareto(3, n), 3 + 3 * r.pareto(2.5, n)),
    "counts": lambda r, n: (r.poisson(0.2, n), r.poisson(2, n)),
}


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_each_group_gets_its_mean(seed, shape):
    X, random = table(800, seed)
    risky = (X.g == "risky").to_numpy()
    y = np.where(risky, *SHAPES[shape](random, 800)[::-1])
    found = jk.AutoRegressor().fit(X, y).predict(NEW)
    # The standard error of a group's mean, at the noise of the two together.
    error = np.sqrt((y[risky].var() + y[~risky].var()) / 800)
    means = [found[RISKY].mean(), found[~RISKY].mean()]
    assert means == pytest.approx([y[risky].mean(), y[~risky].mean()], abs=1.5 * error)


def test_large_targets_that_recur_are_data():
    X, random = table(800, 0)
    y = random.normal(5, 1, 800) + 500 * ((X.a > 1.5) & (random.random(800) < 0.25))
    found = jk.AutoRegressor().fit(X, y).predict(NEW)
    assert found[NEW.a > 1.5].mean() == pytest.approx(y[X.a > 1.5].mean(), rel=0.3)
    assert found[NEW.a < 0.5].mean() == pytest.approx(5, abs=2)


def test_rare_losses_count_in_the_mean():
    X, random = table(800, 1)
    y = 1 - 60.0 * (random.random(800) < 0.03)
    assert jk.AutoRegressor().fit(X, y).predict(NEW).mean() == pytest.approx(y.mean(), abs=0.15)


def test_large_targets_do_not_drown_the_rest():
    X, random = table(800, 2)
    y = np.where(np.arange(800) % 12, X.a + random.normal(0, 0.1, 800), -200)
    found = jk.AutoRegressor().fit(X, y).predict(NEW)
    assert found.mean() == pytest.approx(y.mean(), abs=1)
    assert np.polyfit(NEW.a, found, 1)[0] > 0.5


@pytest.mark.parametrize("times", [1, 2])
def test_one_mistyped_target_is_left_out(times):
    X, random = table(200, 3)
    y = np.where(np.arange(200) == 7, 5000, 50 + 3 * X.a + random.normal(0, 0.5, 200))
    with pytest.warns(UserWarning, match="Left out the target 5000"):
        model = jk.AutoRegressor().fit(pd.concat([X] * times), np.tile(y, times))
    assert model.score(NEW, 50 + 3 * NEW.a) > 0.98


def test_among_three_targets_only_a_wild_one_is_left_out():
    rows = [[1.0], [0.0], [2.0]]
    assert jk.AutoRegressor().fit(rows, [10.3, 2.3, 10.1]).left_out_ is None
    with pytest.warns(UserWarning, match="Left out the target 23000"):
        assert jk.AutoRegressor().fit(rows, [10.3, 23_000, 10.1]).left_out_ == 1


def test_two_far_targets_stay_and_are_named():
    X, _ = table(200, 3)
    y = np.append([5000, 6000], X.a[2:])
    with pytest.warns(UserWarning, match=r"far out \(5000, 6000\)"):
        assert jk.AutoRegressor().fit(X, y).predict(X).mean() == pytest.approx(y.mean(), rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_a_heavy_tail_does_not_leak_into_a_steady_group(seed):
    X, random = table(500, seed + 10)
    risky = (X.g == "risky").to_numpy()
    claims = (random.random(500) < 0.1) * random.lognormal(6.5, 1.5, 500)
    y = np.where(risky, claims, random.normal(100, 5, 500))
    found = jk.AutoRegressor().fit(X, y).predict(X)
    assert found[~risky].mean() == pytest.approx(100, rel=0.08)
    assert found[risky].mean() == pytest.approx(y[risky].mean(), rel=0.08)


def test_the_top_of_a_heavy_tail_is_kept():
    X, _ = table(200, 4)
    y = np.exp(3 * X.a.clip(upper=2.2)).to_numpy().copy()
    y[X.a.argmax()] *= 2.5
    assert jk.AutoRegressor().fit(X, y).predict(X).mean() == pytest.approx(y.mean(), rel=0.15)
