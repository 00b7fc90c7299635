"""Every formula against values from elsewhere, and against the contract of a kernel."""

import csv
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import special
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise

import jaxkern as jk
from jaxkern.kernels.parse import kernel_classes

with (Path(__file__).parent / "kernlab.csv").open() as file:
    KERNLAB = {name: np.array(values, float) for name, *values in csv.reader(file)}
POSITIVE = KERNLAB.pop("X").reshape(6, 3)
X = POSITIVE - 1
R = cdist(X, X)
U = np.minimum(R / 2.5, 1)
DIFFERENCES = X[:, None] - X[None]
LENGTHS = np.array([0.7, 1.9, 1.2])

FORMULAS = {
    "Linear(0.3)": pairwise.linear_kernel(X) + 0.3,
    "Polynomial(2, 0.4, -1)": pairwise.polynomial_kernel(X, degree=2, gamma=0.4, coef0=-1),
    "Tanh(0.3, 0.2)": pairwise.sigmoid_kernel(X, gamma=0.3, coef0=0.2),
    "Constant(2.5)": np.full((6, 6), 2.5),
    "Gaussian([0.7, 1.9, 1.2])": gp.RBF(LENGTHS)(X),
    "RBF(0.4)": pairwise.rbf_kernel(X, gamma=0.4),
    "Laplace(1.3)": np.exp(-R / 1.3),
    "Exponential(1.3)": np.exp(-R / (2 * 1.3**2)),
    "Matern([0.7, 1.9, 1.2], 0.5)": gp.Matern(LENGTHS, nu=0.5)(X),
    "Matern(1.3, 1.5)": gp.Matern(1.3, nu=1.5)(X),
    "Matern(1.3)": gp.Matern(1.3, nu=2.5)(X),
    "RationalQuadratic(1.7)": gp.RationalQuadratic(np.sqrt(1.7 / 2), alpha=1)(X),
    "Multiquadric(1.7)": -np.hypot(R, 1.7),
    "Multiquadric(0)": -R,
    "InverseMultiquadric(1.7)": 1 / np.hypot(R, 1.7),
    "Bessel(1.3)": np.sinc(1.3 * R / np.pi),
    "Triangular(2.5)": 1 - U,
    "Circular(2.5)": 2 / np.pi * (np.arccos(U) - U * np.sqrt(1 - U**2)),
    "Spherical(2.5)": 1 - 1.5 * U + 0.5 * U**3,
    "GCS(2.5)": 1 - 1.5 * U + 0.5 * U**3,
    "GCS(2.5, 10)": special.betainc(5.5, 0.5, 1 - U**2),
    "GCS(2.5, 41)": special.betainc(21, 0.5, 1 - U**2),
    "ANOVA([0.7, 1.9, 1.2])": np.exp(-LENGTHS * DIFFERENCES**2).sum(axis=2) ** 2,
    "SpectralMixture(weights=[2, .5], frequencies=[[0.1, 0, -0.3], [0, 0, 0]], sigma=[1.3, 0.4])": (
        2 * gp.RBF(1.3)(X) * np.cos(2 * np.pi * DIFFERENCES @ [0.1, 0, -0.3]) + 0.5 * gp.RBF(0.4)(X)
    ),
    "Periodic([0.7, 1.9, 1.2], 0.9)": np.prod(
        [gp.ExpSineSquared(sigma, 0.9)(X[:, [k]]) for k, sigma in enumerate(LENGTHS)], axis=0
    ),
}

CATALOGUE = [
    *(jk.Linear(0.5), jk.Polynomial(), jk.Tanh(), jk.Constant(), jk.Spline(), jk.ANOVA()),
    *(jk.Gaussian(per_feature=True), jk.RBF(), jk.Laplace(), jk.LaplaceRBF(), jk.Exponential()),
    *(jk.Matern(), jk.Matern(nu=1.5), jk.RationalQuadratic(), jk.Periodic(period=2.0)),
    *(jk.Multiquadric(), jk.InverseMultiquadric(), jk.Bessel(9.0)),
    *(jk.Triangular(2.0), jk.Circular(2.0), jk.Spherical(2.0), jk.GCS(2.0, 6)),
    *(jk.Tanimoto(), jk.ArcCosine(2), jk.SpectralMixture()),
    *(jk.PoweredExponential(), jk.PoweredExponential(rounding=0.01), jk.Tabular(jk.Gaussian())),
]
ON_COUNTS = [
    *(jk.MinMax(), jk.Intersection(), jk.ChiSquared()),
    *(jk.Hamming(), jk.Spectrum(2), jk.WeightedDegree()),
]


@pytest.mark.parametrize("text", KERNLAB)
def test_matches_kernlab(text):
    found = jk.gram(jk.parse(text), POSITIVE)
    np.testing.assert_allclose(found, KERNLAB[text].reshape(6, 6), rtol=0, atol=1e-10)


@pytest.mark.parametrize("text", FORMULAS)
def test_matches_an_outside_formula(text):
    np.testing.assert_allclose(jk.gram(jk.parse(text), X), FORMULAS[text], rtol=0, atol=1e-13)


@pytest.mark.parametrize("kernel", CATALOGUE, ids=repr)
def test_keeps_the_contract(kernel):
    jk.check_contract(kernel, n_features=2)


@pytest.mark.parametrize("kernel", ON_COUNTS, ids=repr)
def test_keeps_the_contract_on_counts(kernel):
    jk.check_contract(kernel, np.random.default_rng(0).poisson(1.0, (24, 5)))


@pytest.mark.parametrize("kernel", CATALOGUE + ON_COUNTS, ids=repr)
def test_comes_back_from_a_model_file(kernel, tmp_path):
    jk.save(kernel, tmp_path / "kernel.jk")
    loaded = jk.load(tmp_path / "kernel.jk")
    assert (type(loaded), repr(loaded)) == (type(kernel), repr(kernel))


def test_the_contract_is_run_on_every_formula():
    formulas = {
        kind
        for kind in kernel_classes().values()
        if kind.is_builtin() and not {"kernel", "terms"} & kind.__dataclass_fields__.keys()
    }
    assert formulas - set(map(type, CATALOGUE + ON_COUNTS)) == {
        jk.Function,
        jk.Precomputed,
        jk.Given,
        jk.TableKernel,  # It needs a table's basis, and has test_table.py.
    }


def test_lengths_from_the_data_do_not_depend_on_units():
    kernels = [
        *(jk.Polynomial(), jk.Tanh(), jk.ANOVA(), jk.RBF(), jk.Exponential(), jk.LaplaceRBF()),
        *(jk.Matern(), jk.RationalQuadratic(), jk.Periodic(), jk.Bessel(), jk.GCS()),
        *(jk.Multiquadric(), jk.InverseMultiquadric()),
    ]

    @jax.jit
    def shapes(rows):
        matrices = [jk.gram(jk.initialize(kernel, rows), rows) for kernel in kernels]
        return [K / K[0, 0] for K in matrices]

    wide = np.random.default_rng(0).normal(size=(12, 40))
    for kernel, K, scaled in zip(kernels, shapes(wide), shapes(1e6 * wide), strict=True):
        np.testing.assert_allclose(scaled, K, atol=1e-12, err_msg=repr(kernel))
        # A start at which the matrix is nearly diagonal, or nearly constant, cannot be tuned.
        typical = abs(np.median(K))
        assert isinstance(kernel, jk.Tanh) or (typical > 0.05 and abs(typical - 1) > 0.2), kernel


def test_matern_gradient_on_duplicate_rows():
    rows = np.array([[0.0, 0.0], [0.0, 0.0], [1.0, 1.0]])
    assert jk.gram(jk.Matern(1.0), rows)[0, 2] == pytest.approx(0.317283, abs=1e-6)
    slope = jax.grad(lambda sigma: jk.gram(jk.Matern(sigma), rows).sum())(1.0)
    assert slope == pytest.approx(2.349146, abs=1e-6)


@pytest.mark.parametrize(
    ("kernel", "curvature"),
    [(jk.Matern(1.0, 1.5), -3), (jk.Matern(1.0), -5 / 3), (jk.Bessel(1.0, 1), -1 / 4)],
    ids=repr,
)
def test_a_smooth_kernel_keeps_its_curvature_at_distance_zero(kernel, curvature):
    assert jax.jit(jax.hessian(lambda x: kernel(x, 0.0)))(0.0) == pytest.approx(curvature)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_derivatives_are_finite_at_the_edge_of_the_support(dim):
    rows = np.array([[0.0], [0.0], [np.nextafter(1, 0)], [1.0], [np.nextafter(1, 2)], [1e150]])

    def total(shift):
        K = jk.gram(jk.GCS(1 + shift[0], dim), rows * (1 + shift[1]))
        return K.sum(), K

    along = jax.jit(lambda at: jax.jvp(jax.grad(total, has_aux=True), (at,), (np.arange(2.0),)))
    (gradient, K), (curvature, _) = along(np.zeros(2))
    assert np.isfinite([gradient, curvature]).all()
    np.testing.assert_array_equal(K[0, 3:], 0)


def test_periodic_sums_over_features():
    np.testing.assert_allclose(jk.gram(jk.Periodic(1, period=1), [[0, 0], [1, 0], [0, 1]]), 1)


def test_periodic_keeps_its_phase_after_many_periods():
    days = np.array([[0], [7_000_000], [7_000_001]], np.float32)
    expected = [1, 1, np.exp(-2 * np.sin(np.pi / 7) ** 2)]
    np.testing.assert_allclose(jk.gram(jk.Periodic(1, 7), days)[0], expected, atol=1e-6)


def test_spline_is_mirrored_at_zero():
    a, b = X[:, None], X[None]
    m = np.minimum(abs(a), abs(b))
    cubic = a * b * m - (abs(a) + abs(b)) * m**2 / 2 + m**3 / 3
    expected = np.prod(1 + a * b + (a * b > 0) * cubic, axis=2)
    np.testing.assert_allclose(jk.gram(jk.Spline(), X), expected, atol=1e-13)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jk.Gaussian(0.0), "sigma must be positive"),
        (lambda: jk.RBF(np.nan), "gamma must be positive and finite"),
        (lambda: jk.Gaussian(np.ones((2, 2))), "one number or one per feature"),
        (lambda: jk.Periodic(period=[1.0, 2.0]), "period must be one number"),
        (lambda: jk.Matern(nu=2), "0.5, 1.5 or 2.5"),
        (lambda: jk.Polynomial(2.5), "degree must be an integer"),
        (lambda: jk.Bessel(order=-1), "order must be a number from -0.5"),
        (lambda: jk.GCS(dim=0), "dim must be an integer from 1"),
        (lambda: jk.Multiquadric(per_feature=True), "no length to set per feature"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
