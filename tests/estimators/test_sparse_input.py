import tracemalloc

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.base import clone

import jaxkern as jk
from jaxkern.kernels.sparse_input import initialize_wide
from jaxkern.kernels.sparse_rows import SparseRows

pytestmark = pytest.mark.usefixtures("quick_compilation")


def documents(n_rows, width, seed=0):
    """Counts of words, of which a few are common. The first row is empty and the second long."""
    random = np.random.default_rng(seed)
    lengths = np.append([0, 5000], random.integers(1, 40, n_rows - 2))
    rows = np.repeat(np.arange(n_rows), lengths).astype(np.int32)
    words = (width ** random.uniform(size=len(rows))).astype(np.int32)
    counts = scipy.sparse.coo_array((np.ones(len(rows)), (rows, words)), (n_rows, width)).tocsr()
    return counts.log1p()


@pytest.mark.parametrize(
    ("kernel", "store"),
    [
        (jk.Normalized(jk.Polynomial(2, 0.1)) * jk.Laplace(5.0) + 2 * jk.Linear() + 1.0, False),
        (jk.Gaussian(5.0) ** 2 + jk.Linear(), True),
        (jk.Gaussian(2.0).on([1, 2, 900]) + jk.RBF(np.linspace(0.01, 0.02, 1000)), True),
    ],
)
def test_blocks_equal_those_of_dense_rows(kernel, store):
    X, left, right = documents(50, 1000), np.arange(50), np.array([7, 1, 0, 7, *range(10, 45)])
    found = jk.gram(SparseRows.of(kernel, X, store), left[:, None], right[:, None])
    assert_allclose(found, jk.gram(kernel, X[left].toarray(), X[right].toarray()), atol=1e-7)


def test_lengths_are_those_of_dense_rows():
    X, weights = documents(50, 1000), np.arange(50.0)
    kernel = jk.Gaussian() + jk.Polynomial()
    expected = jax.tree.leaves(jk.initialize(kernel, X.toarray(), weights))
    assert_allclose(jax.tree.leaves(initialize_wide(kernel, X, weights)), expected)


def test_fifty_thousand_columns_fit_predict_and_tune_without_a_dense_copy():
    X, new = documents(250, 50_000), documents(40, 50_000, seed=1)
    y = X[:, [2, 3]].sum(axis=1) > X[:, [4, 5, 6]].sum(axis=1)
    search = jk.GradientSearchCV(jk.SVC(tol=1e-6), max_iter=4).fit(X, y)
    assert search.best_loss_ < search.history_[0]["loss"]
    model, peer = search.best_estimator_, svm.SVC(tol=1e-6, **search.best_params_).fit(X, y)
    assert_allclose(model.decision_function(new), peer.decision_function(new), atol=1e-3)
    tracemalloc.start()
    model.fit(X, y).predict(new)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 250 * 50_000 * 8 / 10
    assert type(model.kernel_) is jk.RBF


@pytest.mark.parametrize("form", [scipy.sparse.csc_matrix, scipy.sparse.coo_array])
def test_narrow_sparse_rows_give_the_dense_model(form, table):
    X = table.X * (table.X > 0)
    sparse, dense = (
        jk.SVR(tol=1e-8).fit(form(X), table.target),
        jk.SVR(tol=1e-8).fit(X, table.target),
    )
    assert_allclose(sparse.predict(table.new), dense.predict(form(table.new)), atol=1e-6)


def with_offset(offset, seed=0):
    """A wide matrix whose first column holds the signal and the offset, and the labels."""
    random = np.random.default_rng(seed)
    signal = 3 * random.normal(size=200)
    words = scipy.sparse.random_array((200, 6000), density=0.002, random_state=random)
    return scipy.sparse.hstack([(signal + offset)[:, None], words], format="csr"), signal > 0


def exact_rbf(X, Z, gamma):
    """SciPy sums the squared differences, so nothing cancels."""
    return np.exp(-gamma * cdist(X.toarray(), Z.toarray(), "sqeuclidean"))


@pytest.mark.parametrize(
    "offset",
    [500, 1e5, 1.7e9, 1.7e12 * (np.arange(200) % 3)],
    ids=["500", "1e5", "seconds", "clusters and zeros"],
)
def test_an_offset_in_a_wide_matrix_gives_the_model_of_libsvm(offset):
    (X, y), (new, _) = with_offset(offset), with_offset(offset, seed=1)
    model = jk.SVC(gamma=0.1, tol=1e-6).fit(X, y)
    peer = svm.SVC(kernel="precomputed", tol=1e-6).fit(exact_rbf(X, X, 0.1), y)
    expected = peer.decision_function(exact_rbf(new, X, 0.1))
    assert_allclose(model.decision_function(new), expected, atol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        jk.KernelRidge(kernel=jk.Normalized(jk.Laplace() + 1.0)),
        jk.KernelRidge(kernel=jk.Gaussian(), n_landmarks=50),
        jk.KernelPCA(2, kernel="rbf", gamma=0.1),
        jk.OneClassSVM(gamma=0.1, tol=1e-6),
        jk.SVC(kernel=jk.Gaussian(np.full(6001, 3.0)), tol=1e-6),
        jk.GradientSearchCV(jk.SVC(tol=1e-6), max_iter=3),
    ],
    ids=["ridge", "low rank", "PCA", "one class", "dense blocks", "search"],
)
def test_an_offset_in_a_wide_matrix_changes_no_radial_model(model):
    def values(offset):
        fitted = clone(model).fit(*with_offset(offset))
        names = ("decision_function", "predict", "transform")
        method = next(getattr(fitted, name) for name in names if hasattr(fitted, name))
        return method(with_offset(offset, seed=1)[0])

    assert_allclose(values(1.7e9), values(0), atol=1e-3)


def test_the_default_gamma_of_a_full_sparse_matrix_ignores_an_offset(table):
    model = jk.SVC().fit(scipy.sparse.csr_array(table.X + 1e9), table.two)
    assert model.kernel_.gamma == pytest.approx(1 / (4 * table.X.var()))


def test_a_search_finds_its_start_without_making_the_rows_dense():
    rows = scipy.sparse.random_array((200, 10**5), density=4e-3, rng=0, format="csr")
    search = jk.GradientSearchCV(jk.SVC(kernel=jk.Gaussian()), max_iter=1)
    tracemalloc.start()
    search.fit(rows, np.arange(200) % 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The 55,000 columns that are used would take 88 MB.
    assert peak < 64e6
    expected = jk.initialize(jk.Gaussian(), rows[:, np.unique(rows.indices)].toarray()).sigma
    assert search.best_params_["kernel__sigma"] == pytest.approx(expected, rel=0.05)
