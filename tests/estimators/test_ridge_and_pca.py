import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import decomposition, kernel_ridge
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.filterwarnings("ignore:Singular matrix")
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"kernel": "rbf", "gamma": 0.3, "alpha": 1e-3},
        {"kernel": "polynomial", "degree": 2.0},
        {"kernel": "sigmoid", "gamma": 1.0, "alpha": 0.01},
        {"kernel": "laplacian"},
        {"kernel": "chi2", "gamma": 0.5},
        {"kernel": "additive_chi2"},
        {"kernel": "cosine"},
        {"kernel": lambda x, z, c: (x @ z + c) ** 2, "kernel_params": {"c": 2}},
    ],
)
def test_ridge_equals_scikit_learns(arguments, table):
    ours, theirs = (
        library.KernelRidge(**arguments).fit(abs(table.X), table.target, table.weights)
        for library in (jk, kernel_ridge)
    )
    assert_allclose(ours.predict(abs(table.new)), theirs.predict(abs(table.new)), atol=1e-7)
    assert_allclose(ours.dual_coef_, theirs.dual_coef_, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("alpha", [0.5, [0.1, 3.0]])
def test_ridge_with_several_targets(alpha, table):
    y, weights = np.column_stack([table.target, table.two]), table.weights * (table.X[:, 0] > -1)
    ours, theirs = (
        library.KernelRidge(alpha, kernel="rbf").fit(table.X, y, weights)
        for library in (jk, kernel_ridge)
    )
    assert_allclose(ours.predict(table.new), theirs.predict(table.new), atol=1e-9, strict=True)
    with pytest.raises(ValueError, match="2 columns, but alpha has 3"):
        jk.KernelRidge([1, 2, 3]).fit(table.X, y)


def test_ridge_without_a_penalty_is_least_squares(table):
    weights = np.linalg.lstsq(table.X, table.target)[0]
    found = jk.KernelRidge(alpha=0).fit(table.X, table.target).predict(table.new)
    assert_allclose(found, table.new @ weights, atol=1e-9)


def test_linear_kernel_pca_is_pca(table):
    ours, theirs = jk.KernelPCA().fit(table.X + 100), decomposition.PCA().fit(table.X + 100)
    assert_allclose(ours.eigenvalues_ / 149, theirs.explained_variance_)
    assert_allclose(abs(ours.transform(table.new)), abs(theirs.transform(table.new)), rtol=1e-7)


def test_linear_kernel_pca_keeps_its_components_beside_a_column_of_time_stamps(table):
    X, new = (rows + np.array([1.7e9, 0, 0, 0]) for rows in (table.X, table.new))
    ours, theirs = jk.KernelPCA().fit(X), decomposition.PCA(svd_solver="full").fit(X)
    assert_allclose(ours.eigenvalues_ / 149, theirs.explained_variance_)
    assert_allclose(abs(ours.transform(new)), abs(theirs.transform(new)), atol=1e-5)


@pytest.mark.parametrize("solver", ["dense", "arpack"])
def test_kernel_pca_equals_scikit_learns(solver, table):
    ours, theirs = (
        library.KernelPCA(4, kernel="rbf", eigen_solver=solver, fit_inverse_transform=True)
        for library in (jk, decomposition)
    )
    assert_allclose(ours.fit_transform(table.X), theirs.fit_transform(table.X), atol=1e-9)
    moved = theirs.transform(table.new)
    assert_allclose(ours.transform(table.new), moved, atol=1e-9)
    assert_allclose(ours.inverse_transform(moved), theirs.inverse_transform(moved), atol=1e-9)
    given = jk.KernelPCA(4, kernel="precomputed").fit(rbf_kernel(table.X))
    assert_allclose(given.transform(rbf_kernel(table.new, table.X)), moved, atol=1e-9)


def test_components_beyond_the_rank_are_zero(table):
    found = jk.KernelPCA(6).fit(table.X).transform(table.new)
    assert found[:, :4].all()
    assert not found[:, 4:].any()
    assert jk.KernelPCA().fit(np.ones((5, 4))).transform(table.new).shape == (30, 0)


@pytest.mark.parametrize("unit", [1e-3, 500.0])
def test_the_deviation_is_in_the_targets_units(table, unit):
    y = unit * table.target
    model = jk.KernelRidge(0.2, kernel=jk.Gaussian(2.0)).fit(table.X, y)

    def theirs(noise):
        kernel = kernels.ConstantKernel(noise / 0.2) * kernels.RBF(2.0)
        return GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(table.X, y)

    best, *others = (theirs(model.noise_variance_[0] * factor) for factor in (1, 0.99, 1.01))
    assert all(best.log_marginal_likelihood() > each.log_marginal_likelihood() for each in others)
    expected = best.predict(table.new, return_std=True)
    np.testing.assert_allclose(model.predict(table.new, return_std=True), expected, rtol=1e-6)


def test_the_deviation_follows_weights_targets_and_saving(table, tmp_path):
    weights, y = np.arange(150) % 3, np.column_stack([table.target, 10 * table.X[:, 2]])
    model = jk.KernelRidge([0.2, 2.0], kernel="rbf").fit(table.X, y, weights)
    jk.save(model, tmp_path / "model.jk")
    found = jk.load(tmp_path / "model.jk").predict(table.new, return_std=True)[1]
    for k, alpha in enumerate([0.2, 2.0]):
        copies = (np.repeat(each, weights, axis=0) for each in (table.X, y[:, k]))
        alone = jk.KernelRidge(alpha, kernel="rbf").fit(*copies)
        np.testing.assert_allclose(found[:, k], alone.predict(table.new, return_std=True)[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"alpha": 0}, "positive alpha"), ({"kernel": "sigmoid", "gamma": 5, "alpha": 0.1}, "PSD")],
)
def test_a_model_without_a_variance_says_why(table, arguments, message):
    with pytest.raises(ValueError, match=message):
        jk.KernelRidge(**arguments).fit(table.X, table.target).predict(table.new, return_std=True)


def test_a_search_gives_the_deviation_of_its_fit_whatever_alpha_becomes(table):
    search = jk.GradientSearchCV(jk.KernelRidge(kernel="rbf")).fit(table.X, table.target)
    expected = search.predict(table.new, return_std=True)
    changed = search.best_estimator_.set_params(alpha=100.0)
    np.testing.assert_array_equal(changed.predict(table.new, return_std=True), expected)


def test_a_given_matrix_is_tuned_on_folds_only_if_it_is_indefinite(table):
    products, model = table.X @ table.X.T, jk.KernelRidge(kernel="precomputed")
    splits = [
        jk.GradientSearchCV(model, max_iter=3).fit(matrix, table.target).n_splits_
        for matrix in (products, np.tanh(products / 3 + 1))
    ]
    assert splits == [1, 5]
