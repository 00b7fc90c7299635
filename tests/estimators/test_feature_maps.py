import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import kernel_approximation
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import jaxkern as jk

X = np.random.default_rng(0).normal(size=(20, 3))


@pytest.fixture(autouse=True)
def _as_users_run_it(_float64):
    with jax.enable_x64(False):
        yield


def exact(kernel, rows=X):
    with jax.enable_x64(True):
        return np.asarray(jk.gram(kernel, rows))


@pytest.mark.parametrize("kind", [jk.RandomFourierFeatures, jk.Nystroem])
def test_passes_scikit_learns_checks(kind):
    check_estimator(kind(jk.Gaussian(1.0), n_components=5), on_skip=None)


@pytest.mark.parametrize(
    "text",
    [
        *("Gaussian([1, 2, 3]) + RBF(0.3)", "LaplaceRBF(0.4) + Exponential(1.2)", "ANOVA(0.4)"),
        *("Matern(2, 1.5)", "RationalQuadratic(3) + InverseMultiquadric(2)"),
        *("Bessel(1.5) + Bessel(1.5, 3, 2)", "Periodic([1, 2, 3], 2.5)"),
        "3 * Gaussian(1).on([2, 2]) * Laplace(3) ** 2 + Normalized(2 * RBF(1)) + 0.5",
        "Projected(Gaussian(2), [[1, 0, 1], [0, 2, -1]])",
    ],
)
def test_random_features_converge_to_the_kernel(text):
    kernel = jk.parse(text)
    features = jk.RandomFourierFeatures(kernel, n_components=100_000, random_state=0).fit_transform(
        X
    )
    K = exact(kernel)
    # Five standard errors of a mean of 50,000 cosines.
    np.testing.assert_allclose(features @ features.T, K, atol=5 * K[0, 0] / np.sqrt(50_000))


def test_nystroem_matches_scikit_learn():
    ours = jk.Nystroem(jk.RBF(0.3), n_components=8, random_state=0).fit(X)
    theirs = kernel_approximation.Nystroem(gamma=0.3, n_components=8, random_state=0).fit(X)
    many = np.random.default_rng(1).normal(size=(5000, 3))
    np.testing.assert_allclose(ours.transform(many), theirs.transform(many), atol=1e-10)


def test_nystroem_is_exact_on_a_kernel_of_low_rank():
    kernel = jk.Polynomial(2, 0.5)
    features = jk.Nystroem(kernel, n_components=15, random_state=0).fit_transform(X)
    np.testing.assert_allclose(features @ features.T, exact(kernel), atol=1e-9)


def test_close_points_far_from_zero_stay_distinct_through_a_pickle():
    rows = np.array([[1e9], [1e9 + 1]])
    features = pickle.loads(pickle.dumps(jk.Nystroem(jk.Gaussian(1.0)).fit(rows))).transform(rows)
    assert features[0] @ features[1] == pytest.approx(np.exp(-0.5), abs=1e-12)


def test_a_search_reaches_the_kernels_parameters():
    pipeline = make_pipeline(jk.RandomFourierFeatures(random_state=0), Ridge(1e-3))
    grid = {"randomfourierfeatures__kernel__sigma": [0.01, 5.0]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(X, X[:, 0])
    assert search.best_estimator_[0].get_params()["kernel__sigma"] == 5
    assert search.best_score_ > 0.9


def test_columns_go_by_name_and_lengths_come_from_the_data():
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    fitted = jk.RandomFourierFeatures(jk.Laplace().on("b"), n_components=3).fit(table)
    assert jk.parameters(fitted.kernel_) == {"sigma": pytest.approx(X[:, 1].std(), rel=1e-12)}
    assert fitted.frequencies_.any(axis=0).tolist() == [False, True, False]
    assert fitted.set_output(transform="pandas").transform(table).shape == (20, 3)


@pytest.mark.parametrize(
    ("transformer", "message"),
    [
        (jk.RandomFourierFeatures(jk.Linear() + jk.Gaussian(1.0)), r"Linear\(\) .* Use Nystroem"),
        (jk.RandomFourierFeatures(jk.Bessel(1.0, 0)), "indefinite on 3 features"),
        (jk.Nystroem(jk.Multiquadric()), "not valid for a feature map"),
        (jk.Nystroem(jk.Tanh(1.0)), "has no feature map"),
        (jk.Nystroem(n_components=0), "n_components"),
    ],
)
def test_a_kernel_without_such_a_map_is_refused(transformer, message):
    with pytest.raises(ValueError, match=message):
        transformer.fit(X)
