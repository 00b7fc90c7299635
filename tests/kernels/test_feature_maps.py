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
