"""What a GPU is given, as far as that can be seen without one."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import svm

import jaxkern as jk


@pytest.fixture(scope="module")
def found():
    script = [sys.executable, Path(__file__).with_name("as_on_a_gpu.py")]
    return json.loads(subprocess.run(script, stdout=subprocess.PIPE, check=True).stdout)


def test_its_methods_give_libsvms_values(found):
    random = np.random.default_rng(0)
    X = random.normal(size=(2100, 3))
    signal = X[:, 0] * X[:, 1] + 0.3 * random.normal(size=len(X))
    large = svm.SVC(gamma=0.5, tol=1e-8).fit(X, signal > 0)
    np.testing.assert_allclose(found["large"], large.decision_function(X[:20]), atol=1e-3)
    batch = svm.NuSVC(gamma=0.5, tol=1e-8, decision_function_shape="ovo")
    batch.fit(X[:300], np.digitize(signal[:300], [-0.3, 0.3]))
    np.testing.assert_allclose(found["batch"], batch.decision_function(X[:20]), atol=1e-3)


def test_projected_gradient_tests_no_condition_between_the_steps_of_a_stride(found):
    assert found["loops"] == [[]]
    assert found["products"] == [["while", "scan"]]


def test_a_gradient_tile_is_sized_by_its_bytes(found):
    assert 2**26 < found["largest_array"] <= 2**28


class Bilinear(jk.Kernel):
    matrix: jax.Array

    def evaluate(self, x, z):
        return jnp.tanh(x @ self.matrix) @ jnp.tanh(z @ self.matrix)


@pytest.mark.parametrize(
    "make",
    [
        Bilinear,
        lambda A: jk.Function(lambda A, x, z: (x @ A) @ (z @ A), A),
        lambda A: jk.Transformed(jk.Gaussian(1.0), lambda A, x: x @ A, A),
    ],
    ids=["subclass", "Function", "Transformed"],
)
def test_products_in_a_users_kernel_have_full_precision(make):
    X = np.random.default_rng(0).normal(size=(8, 3))

    def total(A):
        kernel = make(A)
        return jk.gram(kernel, X).sum() + kernel(X[0], X[1])

    text = jax.jit(jax.grad(total)).lower(np.eye(3)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 3
    assert all("[HIGHEST, HIGHEST]" in line for line in products)
