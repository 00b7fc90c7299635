import jax
import numpy as np
import pytest
from scipy.special import gammainc
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

import jaxkern as jk

X = np.random.default_rng(0).uniform(-1, 1, size=(7, 3))
G = X @ X.T


def features(kernel, **options):
    return np.asarray(jax.jit(lambda rows: jk.feature_map(kernel, rows, **options))(X))


@pytest.mark.parametrize(
    ("text", "expected", "columns"),
    [
        ("Linear()", G, 3),
        ("Polynomial(3, 0.4, 1.5)", polynomial_kernel(X, degree=3, gamma=0.4, coef0=1.5), 20),
        ("Polynomial(2, [1, 2, 3], 0)", (X * [1, 2, 3] @ X.T) ** 2, 6),
        ("2 * Linear(1) * Linear().on([0]) + 3", 2 * (G + 1) * np.outer(X[:, 0], X[:, 0]) + 3, 5),
        ("Normalized(Linear() ** 2)", G**2 / np.outer(G.diagonal(), G.diagonal()), 6),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_polynomial_maps_are_exact_and_have_no_spare_column(text, expected, columns):
    found = features(jk.parse(text))
    assert found.shape == (7, columns)
    np.testing.assert_allclose(found @ found.T, expected, atol=1e-13)


@pytest.mark.parametrize("kernel", [jk.Gaussian(1.0), jk.RBF(0.5)], ids=repr)
def test_the_gaussian_series_misses_exactly_a_poisson_tail(kernel):
    found = features(kernel, degree=4)
    missing = gammainc(5, G.diagonal())
    np.testing.assert_allclose((found**2).sum(axis=1), 1 - missing)
    error = np.abs(found @ found.T - rbf_kernel(X, gamma=0.5))
    assert (error <= np.sqrt(np.outer(missing, missing)) + 1e-15).all()


def test_the_series_of_exp_converges():
    found = features(jk.Exp(0.1 * jk.Linear()))
    np.testing.assert_allclose(found @ found.T, np.exp(0.1 * G), rtol=1e-10)


class Altered(jk.Gaussian):
    def profile(self, u2):
        return 1 / (1 + u2)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (jk.Laplace(1.0) + jk.Linear(), r"Laplace\(sigma=1.0\) has no explicit .* Nystroem"),
        (Altered(1.0), "no explicit feature map"),
        (jk.Linear(-1.0), "not PSD"),
        (jk.Polynomial(1000, 1.0), "167,668,501 columns"),
    ],
)
def test_a_map_that_does_not_exist_or_fit_is_refused(kernel, message):
    with pytest.raises(ValueError, match=message):
        features(kernel)


@pytest.mark.parametrize("kernel", [jk.Gaussian(1.0), jk.Exp(jk.Linear())], ids=repr)
def test_the_default_degree_refuses_rows_on_which_it_misses_most_of_the_series(kernel):
    with pytest.raises(ValueError, match="too far from zero"):
        jk.feature_map(kernel, X + 3)
    assert np.isnan(jax.jit(lambda rows: jk.feature_map(kernel, rows))(X + 3)).all()
    assert np.isfinite(jk.feature_map(kernel, X + 3, degree=8)).all()
    assert np.isfinite(jk.feature_map(kernel, np.vstack([X[1:], X[:1] + 3]))).all()


@pytest.mark.parametrize(
    "text",
    [
        "0.3 * Gaussian([1, 2, 3]) + 2 * Matern(1.5).on([0, 2])",
        "Normalized(3 * Laplace(2) + 1) * Projected(RBF(0.2), [[1, 0.5, -1]])",
        "SpectralMixture(weights=[1, 0.4], frequencies=[0.1, 0.3], sigma=[2, 1])",
        "Periodic(1.5, 7)",
    ],
)
def test_pure_fourier_features_estimate_the_kernel_and_its_gradient(text):
    rows, (free, rebuild) = (
        np.random.default_rng(0).normal(size=(5, 3)),
        jk.unconstrain(jk.parse(text)),
    )

    def both(shift):
        kernel = rebuild(jax.tree.map(lambda leaf: leaf + shift, free))
        features = jk.fourier_features(kernel, rows, 100_000)
        return features @ features.T, jk.gram(kernel, rows)

    values, slopes = jax.jit(lambda: jax.jvp(both, (0.0,), (1.0,)))()
    np.testing.assert_allclose(*values, atol=0.03)
    # Laplace's frequencies have no mean, so its slope converges slowly.
    assert "Laplace" in text or np.abs(slopes[0] - slopes[1]).max() < 0.08
    if "Periodic" not in text:
        difference = (both(1e-9)[0] - both(-1e-9)[0]) / 2e-9
        np.testing.assert_allclose(slopes[0], difference, atol=1e-4)
