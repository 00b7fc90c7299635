"""Steps are proposed where the target jumps, and not where it is smooth or only noisy."""

import numpy as np
import pytest
from scipy.special import expit

import jaxkern as jk
from jaxkern.auto.jumps import find_jumps
from jaxkern.kernels.catalogue.tabular import BINS, quantile_knots


def jumps(X, y):
    return find_jumps(X, y, y.dtype.kind == "i", dict(enumerate(quantile_knots(X, BINS))))


def with_code(count, seed):
    """A twentieth of the second column holds zero, which stands for "not known"."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(count, 4))
    X[random.random(count) < 0.05, 1] = 0
    return X, random


@pytest.mark.parametrize("unit", [1, 1e-100, 1e100])
def test_a_threshold_within_a_part_of_the_table_is_located(unit):
    X, random = with_code(4000, 0)
    y = random.normal((X[:, 0] > 0.5) * (X[:, 2] > 0) * 2 + X[:, 3] / 4, 0.2)
    found = [jump for jump in jumps(unit * X, y) if jump.column == 0]
    assert found[0][1:] == pytest.approx((0.5 * unit, 0.5 * unit), rel=0.02, abs=0)


@pytest.mark.parametrize("classifies", [False, True])
def test_a_code_among_amounts_gets_an_indicator(classifies):
    X, random = with_code(4000, 1)
    truth = X[:, 1] + 3 * (X[:, 1] == 0)
    y = (random.random(4000) < expit(truth)).astype(int) if classifies else random.normal(truth)
    assert pytest.approx((1, 0, 0), abs=1e-6) in jumps(X, y)


@pytest.mark.parametrize("noise", ["normal", "unequal", "heavy", "classes"])
def test_a_smooth_target_has_none(noise):
    found = []
    for seed in range(10):
        X, random = with_code(2000, seed)
        truth = X[:, 1] + np.sin(X[:, 0])
        y = {
            "normal": random.normal(truth),
            "unequal": random.normal(truth, np.exp(X[:, 2]) + 5 * (X[:, 1] == 0)),
            "heavy": truth + random.standard_t(1.5, 2000),
            "classes": (random.random(2000) < expit(truth - 2)).astype(int),
        }
        found += jumps(X, y[noise])
    assert len(found) <= 1


@pytest.mark.parametrize(("fitted", "asked"), [("f8", "f4"), ("f4", "f8")])
def test_a_code_is_known_in_either_precision_and_its_neighbours_are_not(fitted, asked):
    X, random = with_code(1000, 3)
    X[X[:, 1] == 0, 1] = 0.1
    model = jk.AutoRegressor().fit(X.astype(fitted), random.normal(4 * (X[:, 1] == 0.1), 0.3))
    new = np.outer([0.0999, 0.1, 0.1001], [0, 1, 0, 0]).astype(asked)
    np.testing.assert_allclose(model.predict(new), [0, 4, 0], atol=0.5)


def test_values_beyond_a_code_at_the_end_of_the_range_count_as_that_code():
    X, random = with_code(1000, 4)
    model = jk.AutoRegressor().fit(np.abs(X), random.normal(4 * (X[:, 1] == 0), 0.3))
    np.testing.assert_allclose(model.predict([[1, 0, 1, 1], [1, -1, 1, 1]]), 4, atol=0.5)


def test_a_regressor_follows_a_code_and_a_threshold():
    X, random = with_code(3000, 2)
    truth = X[:, 1] + 3 * (X[:, 1] == 0) + 4 * (X[:, 0] > 0.3)
    model = jk.AutoRegressor().fit(X[:1000], random.normal(truth, 0.3)[:1000])
    errors = model.predict(X[1000:]) - truth[1000:]
    # Ramps alone miss by over 0.5 on 3 % of the rows.
    assert np.mean(np.abs(errors) > 0.5) < 0.01
