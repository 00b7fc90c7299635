import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.operators.tiled import Tiled

X = np.random.default_rng(0).normal(size=(6, 3))
K = X @ X.T
ROWS = np.arange(6.0)[:, None]


def test_looks_rows_up_and_composes_with_features():
    kernel = 2.0 * jk.Precomputed(K).on([0]) + jk.Linear().on([1, 2, 3])
    table = np.hstack([ROWS, X])
    np.testing.assert_allclose(jk.gram(kernel, table[[4, 1]], table), 3 * K[[4, 1]])
    jk.check_contract(kernel, table)


def test_the_matrix_is_never_tuned():
    kernel = 2.0 * jk.Precomputed(K)
    assert jk.parameters(kernel) == {"weight": 2.0}
    assert not jax.grad(lambda k: jk.gram(k, ROWS).sum())(kernel).kernel.matrix.any()


def test_a_matrix_of_traced_values_passes_its_gradient():
    y, other = np.array([1, 1, -1, 1, -1, -1]), np.exp(K / 3)

    def value(w):
        kernel = jk.Precomputed(w * K + other)
        return jk.fit_svc(kernel, ROWS[:5], y[:5], tol=1e-11)(ROWS[5:])[0]

    expected = float(value(0.5 + 1e-5) - value(0.5 - 1e-5)) / 2e-5
    assert abs(expected) > 0.01
    assert jax.jit(jax.grad(value))(0.5) == pytest.approx(expected, rel=1e-5)


def test_the_gradient_of_a_traced_matrix_is_symmetric():
    gradient = jax.grad(lambda K: jk.gram(jk.Precomputed(K), ROWS)[0, 5])(K)
    np.testing.assert_array_equal(gradient, (np.eye(6, k=5) + np.eye(6, k=-5)) / 2)


def test_a_traced_matrix_that_is_not_symmetric_gives_nan():
    assert np.isnan(jax.jit(lambda K: jk.gram(jk.Precomputed(K), ROWS))(K + np.eye(6, k=5))).all()


def test_a_rough_block_has_float32_values():
    found = Tiled(jk.Precomputed(K), np.asarray(ROWS, float)).block(np.arange(6), exact=False)
    np.testing.assert_array_equal(found, K.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (K[:4], r"square, but has shape \(4, 6\)"),
        (K + np.eye(6, k=5), r"symmetric, but entry \[0, 5\]"),
        (np.where(np.eye(6), np.nan, K), r"finite, but entry \[0, 0\] is nan"),
    ],
)
def test_a_bad_matrix_says_what_is_wrong(matrix, message):
    with pytest.raises(ValueError, match=message):
        jk.Precomputed(matrix)


@pytest.mark.parametrize("row", [6, -1, 0.5, np.nan])
def test_a_bad_row_is_named(row):
    with pytest.raises(ValueError, match=f"from 0 to 5, but one is {row}"):
        jk.gram(jk.Precomputed(K), ROWS, [[0], [row]])


def test_the_matrix_is_not_taken_for_the_points():
    with pytest.raises(ValueError, match="in one column, but the data has 6"):
        jk.gram(jk.Precomputed(K), K)


def test_a_traced_row_is_not_clamped():
    with pytest.raises(RuntimeError, match="from 0 to 5"):
        jax.jit(jk.gram)(jk.Precomputed(K), ROWS + 1).block_until_ready()
