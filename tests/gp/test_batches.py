"""Batches of neighbours, and learning a kernel on them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.neighbors import NearestNeighbors

import jaxkern as jk

X = np.random.default_rng(0).normal(size=(2000, 3))


@pytest.mark.parametrize(
    ("kernel", "lengths"),
    [
        (jk.Gaussian(np.array([0.1, 1.0, 30.0])), [0.1, 1.0, 30.0]),
        (jk.Linear(), 1.0),
        (jk.Gaussian(np.array([1e-3, 1e-2, 1.0])) + 1.0, [1, 10, 1000]),
    ],
    ids=["lengths", "linear", "underflow"],
)
def test_a_batch_is_the_neighbours_of_its_first_row_in_the_kernels_metric(kernel, lengths):
    rows = np.asarray(jk.local_batches(kernel, X, jax.random.key(0), count=5, size=20))
    scaled = X / lengths
    expected = NearestNeighbors(n_neighbors=20).fit(scaled).kneighbors(scaled[rows[:, 0]])[1]
    np.testing.assert_array_equal(np.sort(rows), np.sort(expected))
    assert len(set(rows[:, 0])) > 1


def test_a_small_table_is_its_own_batch():
    rows = jk.local_batches(jk.Gaussian(), X[:10], jax.random.key(0))
    np.testing.assert_array_equal(np.sort(rows), np.tile(np.arange(10), (16, 1)))


def test_ties_favour_no_rows():
    rows = np.asarray(
        jk.local_batches(jk.Gaussian(1.0), 0 * X, jax.random.key(0), count=64, size=8)
    )
    assert len(np.unique(rows)) > 400


def test_descent_on_batches_finds_the_noise_and_the_column_that_matters():
    y = jnp.asarray(np.sin(4 * X[:, 0]) + 0.1 * np.random.default_rng(1).normal(size=2000))
    free, rebuild = jk.unconstrain(1.0 * jk.Gaussian(np.ones(3)))
    optimizer, table = optax.adam(0.2), jnp.asarray(X)

    def loss(params, rows):
        kernel, noise = rebuild(params[0]), jnp.exp(params[1])
        return -jax.vmap(lambda r: jk.fit_gp(kernel, table[r], y[r], noise).log_evidence)(
            rows
        ).sum()

    @jax.jit
    def step(params, state, key):
        rows = jk.local_batches(rebuild(params[0]), table, key, count=4, size=64)
        with jax.numpy_dtype_promotion("standard"):
            updates, state = optimizer.update(jax.grad(loss)(params, rows), state)
        return optax.apply_updates(params, updates), state

    params = free, jnp.array(-2.0)
    state = optimizer.init(params)
    for key in jax.random.split(jax.random.key(0), 100):
        params, state = step(params, state, key)
    lengths = rebuild(params[0]).kernel.sigma
    assert lengths[1:].min() > 5 * lengths[0]
    assert np.exp(params[1] / 2) == pytest.approx(0.1, rel=0.3)
