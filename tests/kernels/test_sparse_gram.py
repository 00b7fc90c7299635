import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxkern as jk

X, Z = np.split(np.random.default_rng(0).uniform(0, 10, size=(300, 2)), [180])


@pytest.mark.parametrize(
    "text",
    [
        "Circular([0.5, 2])",
        "2 * GCS(1.5) ** 2 * (Linear() + Gaussian(1))",
        "Triangular(1).on([0]) * (Triangular(0.3).on([1]) + Spherical(2))",
        "Projected(Normalized(Triangular(0.2)), [[1, -1]])",
    ],
)
def test_holds_exactly_the_non_zeros_of_the_dense_matrix(text):
    sparse, dense = jk.sparse_gram(jk.parse(text), X, Z), np.asarray(jk.gram(jk.parse(text), X, Z))
    np.testing.assert_allclose(sparse.toarray(), dense, atol=1e-12)
    assert 0 < sparse.nnz == np.count_nonzero(dense) < dense.size / 4


def test_a_matrix_too_large_to_be_dense_is_evaluated_in_batches():
    line = np.arange(300_000.0)[:, None]
    K = jk.sparse_gram(jk.Triangular(4.0), line)
    assert K.nnz == 7 * len(line) - 12
    np.testing.assert_array_equal(K.diagonal(-3), 0.25)


def test_float32_points_far_from_zero_lose_no_neighbour():
    rows = (X + np.array([1e4, 0])).astype(np.float32)
    K = jk.sparse_gram(jk.Circular(1.0), rows)
    assert K.dtype == np.float32
    np.testing.assert_array_equal(K.toarray() > 0, cdist(rows, rows) < 1)


def test_no_neighbours_give_an_empty_matrix():
    assert jk.sparse_gram(jk.Circular(1.0), X, Z + 100).nnz == 0
    assert jk.sparse_gram(jk.Circular(1.0), X, Z[:0]).shape == (180, 0)


@pytest.mark.parametrize("text", ["Gaussian(1)", "Circular(1) + Linear()", "Exp(Circular(1))"])
def test_a_dense_kernel_is_refused(text):
    with pytest.raises(ValueError, match="no compact support"):
        jk.sparse_gram(jk.parse(text), X)
