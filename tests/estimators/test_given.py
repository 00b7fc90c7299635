"""Multiple kernel learning on precomputed matrices."""

import numpy as np
import pytest
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_score

import jaxkern as jk

X = np.random.default_rng(0).normal(size=(300, 6))
Y = X[:, 0] * X[:, 1] > 0
MATRICES = [rbf_kernel(X[:, k : k + 2], gamma=0.5) for k in (0, 2, 4)]
KNOWN, NEW = [K[:200, :200] for K in MATRICES], [K[200:, :200] for K in MATRICES]


def test_an_expression_is_libsvm_on_its_matrix():
    def matrix(K):
        return 2 * K[0] + K[1] * K[2] ** 2 + 1

    model = jk.SVC(kernel=matrix([jk.Given(k) for k in range(3)]), tol=1e-8)
    peer = svm.SVC(kernel="precomputed", tol=1e-8)
    found = model.fit(KNOWN, Y[:200]).decision_function(NEW)
    expected = peer.fit(matrix(KNOWN), Y[:200]).decision_function(matrix(NEW))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    scores = cross_val_score(model, np.stack(KNOWN, axis=-1), Y[:200])
    np.testing.assert_array_equal(scores, cross_val_score(peer, matrix(KNOWN), Y[:200]))


@pytest.mark.parametrize(
    ("kind", "y"), [(jk.SVC, Y), (jk.SVR, X[:, 0] * X[:, 1]), (jk.KernelRidge, X[:, 0] * X[:, 1])]
)
def test_the_useful_matrix_is_found_and_none_is_saved(kind, y, tmp_path):
    kernel = jk.Given(0) + jk.Given(1) + jk.Given(2)
    search = jk.GradientSearchCV(kind(kernel=kernel)).fit(KNOWN, y[:200])
    weights = [search.best_params_[f"kernel__given_{k}__weight"] for k in (1, 2, 3)]
    assert weights[0] > 20 * max(weights[1:])
    jk.save(search, tmp_path / "m.jk")
    assert (tmp_path / "m.jk").stat().st_size < KNOWN[0].nbytes / 5
    assert jk.load(tmp_path / "m.jk").score(NEW, y[200:]) == search.score(NEW, y[200:]) > 0.9


@pytest.mark.parametrize(
    ("kernel", "given", "message"),
    [
        (jk.Given(0) + jk.Given(3), KNOWN, "list of 4 Gram matrices"),
        (jk.Given(0), KNOWN[0], "list of 1 Gram matrices"),
        (jk.Given(0), [KNOWN[0], NEW[0]], "one shape"),
        (jk.Given(0) + jk.Gaussian(), KNOWN, "not with Gaussian"),
    ],
)
def test_bad_matrices_are_named(kernel, given, message):
    with pytest.raises(ValueError, match=message):
        jk.SVC(kernel=kernel).fit(given, Y[:200])
