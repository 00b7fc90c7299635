import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk
from jaxkern.kernels.validity import require_valid

X = np.random.default_rng(0).normal(size=(8, 3))
MATRIX = np.random.default_rng(1).normal(size=(2, 3))


def test_a_projection_sets_its_length_from_the_projected_rows():
    kernel, projected = jk.initialize(jk.Projected(jk.RBF(), MATRIX), X), X @ MATRIX.T
    expected = rbf_kernel(projected, gamma=1 / projected.var(axis=0).sum())
    np.testing.assert_allclose(jk.gram(kernel, X), expected)
    jk.check_contract(kernel)


def test_a_network_is_tuned_with_its_kernel():
    network = eqx.nn.MLP(3, 2, 4, 1, activation=jnp.tanh, key=jax.random.key(0))
    kernel = jk.Transformed(jk.RBF(0.7), network)
    np.testing.assert_allclose(jk.gram(kernel, X), rbf_kernel(jax.vmap(network)(X), gamma=0.7))
    assert {"gamma", "layers_0_weight", "layers_1_bias"} < jk.parameters(kernel).keys()
    jk.check_contract(kernel)


def test_validity_follows_the_transformed_width():
    narrow = jk.Transformed(jk.Circular(), lambda p, x: p * x[:2], 1.0)
    assert jk.validity(narrow, 10) is jk.Validity.PSD
    with pytest.raises(ValueError, match="indefinite on 2 features"):
        require_valid(jk.Projected(jk.Triangular(), MATRIX), 3)


def test_bad_transforms_are_named():
    with pytest.raises(ValueError, match=r"3 columns, but the data has 2"):
        jk.gram(jk.Projected(jk.Linear(), MATRIX), X[:, :2])
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        jk.Projected(jk.Linear(), MATRIX[0])
    with pytest.raises(TypeError, match=r"function\(params, x\) second"):
        jk.Transformed(jk.Linear(), MATRIX)
