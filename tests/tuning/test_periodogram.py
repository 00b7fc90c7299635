import numpy as np
import pytest

from jaxkern.machines.problems import TrainingSet
from jaxkern.tuning.periodogram import find_seasons

EVEN, DAYS = np.arange(240.0), np.arange(1461.0)
UNEVEN = np.random.default_rng(0).uniform(0, 240, 240)


def wave(t, period):
    return np.sin(2 * np.pi * t / period)


def noise(t, seed=1):
    return 0.2 * np.random.default_rng(seed).normal(size=len(t))


def seasons(X, y, weights=None, classifies=False):
    X = X.reshape(len(X), -1)
    data = TrainingSet(X, y, np.ones(len(X)) if weights is None else weights)
    return find_seasons(X, data, classifies)


def periods(*arguments, **options):
    return [1 / season.frequency for season in seasons(*arguments, **options)]


@pytest.mark.parametrize(
    "t",
    [EVEN, UNEVEN, np.r_[0:100, 400:500.0], np.tile(EVEN, 3)],
    ids=["even", "uneven", "gap", "repeated"],
)
@pytest.mark.parametrize(
    "shape",
    [
        lambda t: 2 * t + wave(t, 12),
        lambda t: np.exp(6 * t / t.max()) + wave(t, 12),
        lambda t: (t + 0.5) % 12 / 3,
        lambda t: wave(t, 12) + 2 * wave(t, 6),
        lambda t: wave(t, 12) + 1e6 * (t == t[30]),
    ],
    ids=["steep", "curved", "sawtooth", "overtone", "outlier"],
)
def test_the_fundamental_period_is_found(t, shape):
    assert periods(t, shape(t) + noise(t))[0] == pytest.approx(12, rel=0.01)


@pytest.mark.parametrize(("origin", "unit"), [(1.7e18, 8.64e13), (0, 1e-9)])
def test_units_do_not_matter(origin, unit):
    y = wave(EVEN, 12) + noise(EVEN)
    (expected,) = periods(EVEN, y)
    assert periods(origin + unit * EVEN, y / unit) == pytest.approx([unit * expected], rel=1e-4)


def test_two_seasons_come_in_order_with_their_shares_of_the_variance():
    y = DAYS / 300 + wave(DAYS, 7) + 2 * wave(DAYS, 365.25) + noise(DAYS)
    year, week = seasons(DAYS, y)
    assert [1 / year.frequency, 1 / week.frequency] == pytest.approx([365.25, 7], rel=0.005)
    assert [*year.variances, *week.variances] == pytest.approx([2, 0.5] / y.var(), rel=0.05)


def test_a_week_is_found_on_a_random_walk():
    y = np.cumsum(noise(DAYS)) + wave(DAYS, 7) / 2
    assert periods(DAYS, y) == pytest.approx([7], rel=0.001)


def test_classes_have_seasons():
    assert periods(UNEVEN, UNEVEN % 12 // 4, classifies=True)[0] == pytest.approx(12, rel=0.01)


def test_weights_decide_which_rows_count():
    second = np.arange(240) % 2 == 1
    y = np.where(second, wave(UNEVEN, 17), wave(UNEVEN, 12)) + noise(UNEVEN)
    assert periods(UNEVEN, y, np.where(second, 1e-3, 1)) == pytest.approx([12], rel=0.01)
    assert periods(UNEVEN, y, np.where(second, 5.0, 0)) == pytest.approx([17], rel=0.01)


def test_another_column_does_not_hide_a_season():
    X = np.column_stack([noise(EVEN, seed=2), EVEN, np.ones(240)])
    (found,) = seasons(X, 200 * X[:, 0] + wave(EVEN, 12) + noise(EVEN))
    assert (found.column, 1 / found.frequency) == pytest.approx((1, 12), rel=0.01)


def test_a_long_series_keeps_its_short_season():
    t = np.arange(200_000.0)
    y = t / 1e4 + 2 * wave(t, 24) + wave(t, 8766) + noise(t)
    assert periods(t, y) == pytest.approx([24, 8766], rel=0.001)


@pytest.mark.parametrize(
    "y", [0 * EVEN, 3 * EVEN, np.exp(EVEN / 30), abs(EVEN - 70), (EVEN > 70) + noise(EVEN) / 4]
)
def test_a_trend_is_no_season(y):
    assert periods(EVEN, y) == []


@pytest.mark.parametrize(
    ("target", "most"),
    [(lambda e: e, 2), (lambda e: np.tan(10 * e), 2), (lambda e: e > 0.35, 2), (np.cumsum, 8)],
    ids=["white", "heavy tails", "rare", "random walk"],
)
def test_noise_seldom_has_a_season(target, most):
    assert sum(bool(seasons(EVEN, target(noise(EVEN, seed)))) for seed in range(40)) <= most
