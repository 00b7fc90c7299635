import numpy as np
import pytest
from sklearn.model_selection import TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from jaxkern.search import selection

T = np.arange(240.0)[:, None]
NOISE = 0.1 * np.random.default_rng(1).normal(size=240)
YEAR, WEEK = np.sin(2 * np.pi * T[:, 0] / 12), np.sin(2 * np.pi * T[:, 0] / 7)
Y = T[:, 0] / 20 + YEAR + NOISE
PERIOD = "kernel__periodic__period"


def search(model, y=Y, X=T, **arguments):
    return jk.GradientSearchCV(model, **arguments).fit(X[:200], y[:200])


def first(kernel, y=Y, X=T):
    """The kernel's periods at the start of a search."""
    params = search(jk.KernelRidge(kernel=kernel), y, X, max_iter=1).best_params_
    return [value for name, value in params.items() if name.endswith("period")]


@pytest.mark.parametrize("slope", [0, 5])
@pytest.mark.parametrize(
    ("machine", "loss"), [(jk.SVR, None), (jk.KernelRidge, None), (jk.KernelRidge, "evidence")]
)
def test_trend_and_season_are_forecast_near_the_noise(machine, loss, slope):
    y = Y + slope * T[:, 0]
    found = search(machine(kernel=jk.Periodic() + jk.Linear()), y, loss=loss)
    assert found.best_params_[PERIOD] == pytest.approx(12, abs=0.05)
    assert np.mean((found.predict(T[200:]) - y[200:]) ** 2) < 0.2**2


def test_a_classifier_finds_its_period():
    labels = np.where(YEAR + NOISE > 0.25, "high", "low")
    found = search(jk.SVC(kernel=jk.Periodic() + jk.Linear()), labels)
    assert found.score(T[200:], labels[200:]) > 0.9


def test_folds_behind_a_scaler_share_the_unit_of_time():
    model = make_pipeline(StandardScaler(), jk.SVR(kernel=jk.Periodic() + jk.Linear()))
    found = search(model, cv=TimeSeriesSplit(3))
    assert found.best_params_["svr__" + PERIOD] * T[:200].std() == pytest.approx(12, abs=0.05)
    assert found.score(T[200:], Y[200:]) > 0.95


def test_given_periods_and_bounds_are_kept():
    y = Y + WEEK / 2
    assert first(jk.Periodic(period=30.0) + jk.Linear(), y) == pytest.approx([30])
    assert first(jk.Periodic(period=jk.Fixed(30.0)) + jk.Linear(), y) == []
    bounded = jk.Periodic(period=jk.Bounded(None, 5, 10))
    assert first(bounded + jk.Linear(), y) == pytest.approx([7], abs=0.05)


@pytest.mark.parametrize(("given", "expected"), [(None, [12, 7]), (11.5, [7, 11.5])])
def test_each_term_takes_its_own_season(given, expected):
    kernel = jk.Periodic() + jk.Periodic(period=given)
    assert first(kernel, YEAR + WEEK / 2 + NOISE) == pytest.approx(expected, abs=0.05)


def test_time_may_be_one_column_of_several():
    X = np.column_stack([np.random.default_rng(2).normal(size=240), 3600 * T])
    kernel = jk.Periodic().on([1]) + jk.Linear()
    assert first(kernel, Y + 30 * X[:, 0], X) == pytest.approx([12 * 3600], rel=0.005)


def test_without_a_season_the_period_starts_beyond_the_data():
    default = jk.initialize(jk.Periodic(), T[:200]).period
    assert first(jk.Periodic() + jk.Linear(), Y - YEAR) == pytest.approx([default])


def test_a_spectral_mixture_takes_the_trend_and_both_seasons():
    found = search(jk.KernelRidge(kernel=jk.SpectralMixture()), Y + WEEK / 2, loss="evidence")
    slow, *fast = np.sort(np.abs(found.best_params_["kernel__frequencies"]).ravel())
    assert slow < 1 / 200
    assert fast == pytest.approx([1 / 12, 1 / 7], rel=0.01)
    assert found.score(T[200:], (Y + WEEK / 2)[200:]) > 0.9


@pytest.mark.parametrize("seasonal", [True, False])
def test_selection_tries_seasons_only_where_there_are_some(seasonal, monkeypatch):
    # Every further expression would be compiled.
    monkeypatch.setattr(selection, "_families", lambda: [jk.Gaussian()])
    y = Y if seasonal else Y - YEAR
    found = jk.select_kernel(T[:200], y[:200], max_time=np.inf)
    assert ("Periodic" in str(found)) == seasonal
    if seasonal:
        assert repr(found.ranking[0].kernel) == "Linear() + Periodic()"
        assert found.estimator.score(T[200:], y[200:]) > 0.95
