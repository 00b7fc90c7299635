import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk

HALF = 0.606531


@pytest.mark.parametrize("others", [[], [0, 1, 2]], ids=["alone", "far from the centre"])
def test_close_points_far_from_zero_keep_their_distance_in_float32(others):
    K = jk.gram(jk.Gaussian(1), np.array([10000, 10001, *others], np.float32)[:, None])
    assert K.dtype == np.float32
    assert K[0, 1] == pytest.approx(HALF, abs=1e-6)


FAR = np.array([0, 0.3, 2, 1e6, 1e6 + 1], np.float32)[:, None]
GAPS = np.abs(FAR.astype(float) - FAR.T)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (jk.Gaussian(0.7), np.exp(-(GAPS**2) / 0.98)),
        (jk.Laplace(0.7), np.exp(-GAPS / 0.7)),
        (jk.Triangular(1.7), (1 - GAPS / 1.7).clip(0)),
        (jk.InverseMultiquadric(0.7), (GAPS**2 + 0.49) ** -0.5),
        (jk.Multiquadric(0.7), -((GAPS**2 + 0.49) ** 0.5)),
        (jk.Multiquadric(0.0), -GAPS),
        (jk.ANOVA(0.7, degree=1), np.exp(-0.7 * GAPS**2)),
        (jk.Periodic(1.0, 7.0), np.exp(-2 * np.sin(np.pi * GAPS / 7) ** 2)),
        (jk.Periodic(3e-7, 1e7), np.exp(-2 * (np.sin(np.pi * GAPS / 1e7) / 3e-7) ** 2)),
    ],
    ids=lambda value: repr(value) if isinstance(value, jk.Kernel) else "",
)
def test_rows_far_from_the_central_one_lose_no_digits_in_float32(kernel, expected):
    np.testing.assert_allclose(jk.gram(kernel, FAR), expected, rtol=2e-6, atol=2e-6)


def test_rows_far_from_the_central_one_have_their_gradient_in_float32():
    slope = jax.grad(lambda sigma: jk.gram(jk.Gaussian(sigma), FAR)[3, 4])(0.7)
    assert slope == pytest.approx(np.exp(-1 / 0.98) / 0.7**3, rel=1e-5)


@pytest.mark.parametrize("form", [np.array, np.uint64, list, pd.DataFrame])
def test_large_integers_do_not_wrap(form):
    points, kernel = form([[0], [2**32]]), jk.Gaussian(2.0**32)
    with jax.enable_x64(False):
        assert jk.gram(kernel, points)[0, 1] == pytest.approx(HALF, abs=1e-6)
        assert kernel(*np.asarray(points)) == pytest.approx(HALF, abs=1e-6)
        assert jk.initialize(jk.Laplace(), points).sigma == pytest.approx(2**31)


def test_small_integers_do_not_overflow():
    points = np.array([[0], [16]], np.uint8)
    assert jk.gram(jk.Gaussian(16), points)[0, 1] == pytest.approx(HALF, abs=1e-6)
    assert jk.Gaussian(16)(*points) == pytest.approx(HALF, abs=1e-6)


@pytest.mark.parametrize(
    "kernel", [jk.Gaussian([1, 2, 3]), jk.ANOVA([1, 2, 3]), jk.Periodic([1, 2, 3], 1)], ids=repr
)
def test_lengths_do_not_broadcast_silently(kernel):
    with pytest.raises(ValueError, match=r"3 values .* 4 features"):
        jk.gram(kernel, np.ones((2, 4)))


def test_float32_products_ask_for_full_precision():
    X = np.random.default_rng(0).normal(size=(512, 64)).astype(np.float32)
    kernel = jk.RBF(1 / 64)
    np.testing.assert_allclose(jk.gram(kernel, X), rbf_kernel(X.astype(float)), rtol=0, atol=1e-5)
    # A CPU ignores the request, so the program itself is what shows that a GPU would be exact.
    program = jax.jit(jk.gram).lower(kernel + jk.Projected(jk.Linear(), X[:2]), X).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_new_parameter_values_do_not_recompile():
    traces = []

    def formula(width, x, z):
        traces.append(width)
        return width * x @ z

    found = [jk.gram(jk.Function(formula, width), [[2.0]]).item() for width in (1.0, 2.0, 3.0)]
    assert (found, len(traces)) == ([4, 8, 12], 1)


def test_a_missing_value_spoils_only_its_own_row():
    K = jk.gram(jk.Gaussian(1), [[0], [1], [np.nan]])
    assert K[0, 1] == pytest.approx(HALF, abs=1e-6)
    assert np.isnan(K[2]).all()


@pytest.mark.parametrize(
    "text", ["Laplace(1)", "GCS(1)", "Bessel(1)", "Matern(1)", "Multiquadric(1)"]
)
def test_a_missing_value_is_not_taken_for_a_distance(text):
    assert np.isnan(jk.gram(jk.parse(text), [[0], [1], [np.nan]])[2]).all()


def test_no_rows_give_an_empty_matrix():
    some, none = np.ones((2, 1)), np.ones((0, 1))
    assert jk.gram(jk.Gaussian(1), some, none).shape == (2, 0)
    assert jk.gram(jk.Gaussian(1), none, some).shape == (0, 2)


def test_a_table_may_mix_booleans_and_numbers():
    table = pd.DataFrame({"size": [1.0, 2.0], "sold": [True, False]})
    np.testing.assert_array_equal(jk.gram(jk.Linear(), table), [[2, 2], [2, 4]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.gram(jk.Linear(), [1.0, 2.0]), "reshape"),
        (lambda: jk.gram(jk.Linear(), np.ones((2, 3)), np.ones((2, 4))), "3 features .* 4"),
        (lambda: jk.gram(jk.Linear(), [[1j]]), "Complex"),
        (lambda: jk.gram(jk.Gaussian(), [[1.0]]), "leaves sigma to the data"),
        (lambda: jk.Linear()(np.ones((2, 2)), np.ones((2, 2))), "use jaxkern.gram"),
        (lambda: jk.gram(jk.Function(lambda _, x, z: x * z), np.ones((2, 2))), "one number"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
