import jax
import numpy as np
import pytest
from sklearn.svm import SVC

from examples import deep_kernel, influence, trend_and_season


@pytest.mark.parametrize("seed", range(4))
def test_a_network_trained_through_the_svm_beats_the_plain_kernel(seed):
    # optax's Adam raises a float to an integer's power, which the strict mode refuses.
    with jax.numpy_dtype_promotion("standard"):
        accuracy, plain = deep_kernel.main(seed=seed)
    assert accuracy > max(0.9, plain + 0.1)


def test_trend_and_season_finds_the_year_and_forecasts_near_the_noise():
    period, rmse = trend_and_season.main()
    assert period == pytest.approx(365, abs=4)
    assert rmse < 375


def test_influence_matches_finite_differences_of_libsvm():
    gradient, (X, y) = influence.main(), influence.data()

    def fit(X):
        return SVC(C=10.0, gamma=1.0, tol=1e-9).fit(X, y)

    assert set(np.flatnonzero(gradient.any(axis=1))) == set(fit(X).support_)
    step = 1e-4 * np.random.default_rng(0).normal(size=X.shape)
    up, down = (fit(X + sign * step).decision_function(influence.POINT)[0] for sign in (1, -1))
    assert np.sum(gradient * step) == pytest.approx((up - down) / 2, rel=0.01)
