"""Relevance where the model has no slope."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("quick_compilation")

MATCHES = jk.Function(lambda _, x, z: jnp.sum(x == z))
HAMMING = jk.Function(lambda _, x, z: jnp.exp(-jnp.mean(x != z)))
SIGNS = jk.Function(lambda _, x, z: jnp.sum((x > 1.5) == (z > 1.5)))


def letters(n_rows=200, width=4):
    return np.random.default_rng(0).integers(4, size=(n_rows, width)).astype(float)


def shares(model):
    found = jk.relevance(model)
    return np.array([found[f"x{j}"] for j in range(len(found))])


@pytest.mark.parametrize(
    ("kernel", "first", "second"),
    [
        (MATCHES, [2, -2, 2, -2], [0, 2, 2, 0]),
        (MATCHES + jk.Linear(), [2, -2, -2, 2], [0, 1, 2, 3]),
        (SIGNS.on([0]) + jk.Linear().on([1, 2, 3]), [2, 2, -2, -2], [0, 1, 2, 3]),
    ],
    ids=["flat", "flat and smooth in the same columns", "flat in one column"],
)
def test_the_shares_of_an_additive_model_are_its_terms_variances(kernel, first, second):
    X = letters()
    terms = np.array([np.take(first, X[:, 0].astype(int)), np.take(second, X[:, 1].astype(int))])
    model = jk.KernelRidge(kernel=kernel, alpha=1e-6).fit(X, terms.sum(axis=0))
    expected = np.append(terms.var(axis=1), [0, 0])
    # The estimate is a mean over 512 random pairs of rows.
    assert_allclose(shares(model), expected / expected.sum(), atol=0.05)


@pytest.mark.parametrize("n_landmarks", [None, 100])
def test_a_hamming_classifier_depends_on_the_columns_that_decide(n_landmarks):
    X = letters()
    y = (X[:, 1] == 2).astype(int) + (X[:, 3] % 2 == 0)
    found = shares(jk.SVC(kernel=HAMMING, C=10, n_landmarks=n_landmarks).fit(X, y))
    assert found.sum() == pytest.approx(1)
    assert min(found[1], found[3]) > 10 * max(found[0], found[2])


def test_a_kernel_whose_slope_is_nan_at_its_centre_has_shares(table):
    kernel = jk.Function(lambda _, x, z: jnp.exp(-jnp.sqrt(jnp.sum((x - z) ** 2)) / 5))
    found = shares(jk.KernelRidge(kernel=kernel).fit(table.X, table.X[:, 2]))
    assert found[2] > 0.9


def test_a_flat_model_that_is_too_large_gives_the_reason():
    X = letters(100, 2600)
    with pytest.raises(TypeError, match="changes in steps"):
        jk.relevance(jk.KernelRidge(kernel=MATCHES).fit(X, X[:, 0]))
