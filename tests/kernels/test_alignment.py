import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer

import jaxkern as jk

X = np.random.default_rng(0).normal(size=(12, 3))
K = rbf_kernel(X, gamma=0.5)
CLASSES = np.arange(12) % 3


def test_centring_matches_scikit_learn():
    train, test = K[:8, :8], K[8:, :8]
    centerer = KernelCenterer().fit(train)
    np.testing.assert_allclose(jk.center_gram(train), centerer.transform(train), atol=1e-15)
    np.testing.assert_allclose(jk.center_gram(test, train), centerer.transform(test), atol=1e-15)
    with pytest.raises(ValueError, match="pass train="):
        jk.center_gram(test)


def test_linear_alignment_is_the_squared_correlation():
    found = jk.alignment(jk.Linear(), X[:, :1], X[:, 0] + X[:, 1] + 1e6)
    assert found == pytest.approx(np.corrcoef(X[:, 0], X[:, 0] + X[:, 1])[0, 1] ** 2)


@pytest.mark.parametrize("y", [CLASSES, np.array(list("cab"))[CLASSES], np.eye(3)[CLASSES]])
def test_classes_have_no_order(y):
    A, B = (KernelCenterer().fit_transform(M) for M in (K, CLASSES[:, None] == CLASSES))
    expected = np.sum(A * B) / np.linalg.norm(A) / np.linalg.norm(B)
    assert jk.alignment(jk.RBF(0.5), X, y) == pytest.approx(expected)


def test_gradient_matches_finite_differences():
    score = jax.jit(jax.value_and_grad(lambda gamma, y: jk.alignment(jk.RBF(gamma), X, y)))
    difference = (score(0.5 + 1e-6, CLASSES)[0] - score(0.5 - 1e-6, CLASSES)[0]) / 2e-6
    assert score(0.5, CLASSES)[1] == pytest.approx(difference)
    assert score(0.5, 0 * CLASSES) == (0, 0)


def test_targets_must_match_the_rows():
    with pytest.raises(ValueError, match="each of the 12 rows"):
        jk.alignment(jk.RBF(0.5), X, CLASSES[1:])
