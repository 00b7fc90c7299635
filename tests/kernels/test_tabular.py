"""`Tabular` and `PoweredExponential`, against their formulas."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("quick_compilation")
RANDOM = np.random.default_rng(0)
X = np.column_stack([RANDOM.lognormal(size=40), RANDOM.integers(0, 3, 40), RANDOM.random(40) < 0.2])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("exponent", [0.5, 1.0, 2.0])
@pytest.mark.parametrize("rounding", [0.0, 0.01])
def test_the_powered_exponential(exponent, rounding):
    squares = cdist(X, X, "sqeuclidean") / 4 + rounding**2
    expected = np.exp(rounding**exponent - squares ** (exponent / 2))
    found = jk.gram(jk.PoweredExponential(2.0, exponent, rounding), X)
    np.testing.assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize("exponent", [0.0, 2.1])
def test_an_exponent_that_is_not_psd_is_refused(exponent):
    with pytest.raises(ValueError, match="at most 2"):
        jk.PoweredExponential(1.0, exponent)


def test_values_ramps_and_categories():
    knots, sigma, height = [[0.5, 1, 2, 4], [0, 2], [0, 1]], [2.0, 3.0, 5.0], 7.0
    kernel = jk.Tabular(jk.Linear(), sigma, height, knots, categorical=[1])
    ramps = [np.interp(X[:, 0], knots[0][k : k + 2], [0, 7 / 2 / 3**0.5]) for k in range(3)]
    values = (X[:, 0].clip(0.5, 4) - 0.5) / 2, X[:, 2] / 5
    features = np.column_stack([*ramps, *values, (X[:, 1:2] == [0, 2]) / 3])
    np.testing.assert_allclose(jk.gram(kernel, X), features @ features.T, atol=1e-12)


def test_the_start_ignores_units_and_the_numbering_of_categories():
    kernel, moved = jk.Tabular(jk.Gaussian(1.0), categorical=[1]), X * [1e6, -3, 0.1] + 1e3
    one, other = (jk.gram(jk.initialize(kernel, rows), rows) for rows in (X, moved))
    np.testing.assert_allclose(one, other, atol=1e-9)
    assert 0.3 < np.median(one) < 0.9


def test_a_height_that_was_given_is_kept():
    assert jk.initialize(jk.Tabular(jk.Gaussian(), height=2.0), X).height.tolist() == [2.0] * 3


def test_it_is_read_back_from_its_expression_and_its_file(tmp_path):
    kernel = jk.initialize(jk.Tabular(jk.PoweredExponential(), bins=5, categorical=[1]), X)
    jk.save(kernel, tmp_path / "kernel.jk")
    for again in (jk.parse(repr(kernel)), jk.load(tmp_path / "kernel.jk")):
        np.testing.assert_array_equal(jk.gram(again, X), jk.gram(kernel, X))


def test_a_rare_value_gets_a_knot_and_a_single_row_no_category():
    rows = np.column_stack([np.r_[np.zeros(97), 1, 2, 3], np.r_[np.arange(99) % 2, 5]])
    knots = jk.initialize(jk.Tabular(jk.Gaussian(), categorical=[1]), rows).knots
    assert [np.unique(row).tolist() for row in knots] == [[0, 1, 2, 3], [0, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"knots": [[2, 1]] * 3}, "rising"),
        ({"knots": [[0, 1]]}, "knots for 1 columns"),
        ({"categorical": [3]}, "column 3"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jk.initialize(jk.Tabular(jk.Gaussian(), **options), X)
