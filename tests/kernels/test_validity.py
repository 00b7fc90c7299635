"""What kernels declare, and what the numerical test finds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxkern as jk
from jaxkern.kernels.validity import require_valid

GRID = np.stack(np.meshgrid(np.arange(8.0), np.arange(8.0)), axis=-1).reshape(-1, 2)
LINE = jk.Function(lambda _, x, z: x @ z)


@pytest.mark.parametrize(
    ("text", "declared"),
    [
        ("Circular(1.42)", "PSD"),
        ("Triangular(1.42)", "indefinite"),
        ("Triangular(1.42).on([0]) * Triangular(3).on([1])", "PSD"),
        ("Bessel(2, 0)", "PSD"),
        ("Bessel(2, -0.5)", "indefinite"),
        ("Periodic(1, 2.3) * Linear() ** 2", "PSD"),
        ("2 * Multiquadric() + Gaussian()", "conditionally PSD"),
        ("Constant(2) * Multiquadric() ** 1", "conditionally PSD"),
        ("Multiquadric() * Gaussian()", "indefinite"),
        ("Multiquadric() ** 2", "indefinite"),
        ("Exp(Multiquadric())", "PSD"),
        ("Linear(-1)", "conditionally PSD"),
        ("Polynomial(2, c=-1)", "indefinite"),
        ("Tanh() + Gaussian(9)", "indefinite"),
    ],
)
def test_the_declaration_is_what_the_spectrum_shows(text, declared):
    kernel = jk.parse(text)
    report = jk.check_kernel(kernel, GRID)
    assert str(jk.validity(kernel, 2)) == declared
    assert (report.psd, report.conditionally_psd) == (declared == "PSD", declared != "indefinite")


@pytest.mark.parametrize(
    ("text", "n_features", "intercept", "message"),
    [
        ("Spherical()", 10, True, r"indefinite on 10 features\. Use GCS\(\)"),
        ("Linear() + Exp(Triangular().on([0, 1]))", 5, True, r"Use Circular\(\)"),
        ("GCS(dim=3)", 4, True, r"Use GCS\(\)"),
        ("Bessel(order=1)", 10, True, r"Use Bessel\(order=4.0\)"),
        ("Multiquadric() * Gaussian()", 2, True, r"in a product\. Use InverseMultiquadric"),
        ("(Multiquadric() + Linear()) ** 2", 2, True, "under a power"),
        ("Normalized(Multiquadric())", 2, True, "inside Normalized"),
        ("Tanh() + 2 * Multiquadric()", 2, False, "without an intercept"),
        ("Constant(-1) * Gaussian()", 2, True, "c ≥ 0"),
        ("Linear(Shared('c')) * Polynomial(c=Shared('c', -1))", 2, True, "in a product"),
    ],
)
def test_a_wrong_combination_is_refused_with_a_remedy(text, n_features, intercept, message):
    with pytest.raises(ValueError, match=message):
        require_valid(jk.parse(text), n_features, intercept=intercept)


def test_what_is_indefinite_on_purpose_or_unknown_passes():
    for kernel in jk.Tanh(), jk.Polynomial(c=-1), jk.Polynomial(1, c=-1), LINE:
        require_valid(kernel * jk.Gaussian(), 4, intercept=False)
    require_valid(jk.Multiquadric() + jk.Spherical().on([0, 1, 2]), 10)
    require_valid(jk.Exp(jk.Multiquadric()) * jk.GCS(), 10, intercept=False)
    assert jk.validity(LINE + jk.Gaussian(), 4) is jk.Validity.UNKNOWN


def test_a_traced_sign_is_unknown_unless_a_marker_gives_it():
    @jax.jit
    def judge(c):
        require_valid(jk.Linear(c) * jk.Gaussian(c), 2)
        assert jk.validity(jk.Linear(c), 2) is jk.Validity.UNKNOWN
        assert jk.validity(jk.Linear(jk.Positive(c)) * jk.Gaussian(c), 2) is jk.Validity.PSD

    judge(1.0)


def test_the_witness_proves_the_failure_on_a_sample_of_rows():
    report = jk.check_kernel(jk.Triangular(1.42), np.vstack([GRID, GRID]), max_rows=120)
    K, v = np.tile(np.maximum(1 - cdist(GRID, GRID) / 1.42, 0), (2, 2)), report.witness
    assert v @ K @ v < -1e-3
    assert (v.sum(), v @ v) == pytest.approx((0, 1))
    tested = K[np.ix_(report.rows, report.rows)]
    assert report.min_eigenvalue == pytest.approx(np.linalg.eigvalsh(tested)[0])


def test_a_positive_diagonal_is_not_enough():
    K = np.array([[1.0, 2.0], [2.0, 1.0]])
    report = jk.check_kernel(jk.Precomputed(K), [[0], [1]])
    assert not report.conditionally_psd
    assert report.witness @ K @ report.witness == pytest.approx(-1)


def test_asymmetry_is_shown_on_a_pair():
    kernel = jk.Function(lambda _, x, z: x @ z + x[0])
    report = jk.check_kernel(kernel, GRID)
    i, j = report.witness
    assert (report.symmetric, report.psd, report.conditionally_psd) == (False, False, False)
    assert kernel(GRID[i], GRID[j]) - kernel(GRID[j], GRID[i]) == 7


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_check_is_relative_and_in_float64(scale):
    with jax.enable_x64(False):
        rows = GRID.astype(np.float32)
        assert jk.check_kernel(scale * jk.Gaussian(30.0), rows).psd
        assert not jk.check_kernel(scale * jk.Triangular(1.42), rows).psd


def test_a_value_that_is_not_finite_is_located():
    with pytest.raises(ValueError, match="-inf on rows 0 and 0"):
        jk.check_kernel(jk.Function(lambda _, x, z: jnp.log(x @ z)), GRID)
