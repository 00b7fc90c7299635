"""Machines that store a kernel matrix, with threads in BLAS and with too little memory."""

import os
import subprocess
import sys

import pytest

# OpenBLAS's threaded Cholesky crashes from about 23,000 rows, which take minutes and 10 GB. So the
# limit is lowered, and no matrix above it may reach LAPACK's factorisation.
IN_BLOCKS = """
import jax
import numpy as np
from sklearn import kernel_ridge
from sklearn.linear_model import LogisticRegression

import jaxkern as jk
from jaxkern.gp import cholesky

X = np.random.default_rng(0).normal(size=(700, 3))
y = X[:, 0] + X[:, 1] * X[:, 2]
search = jk.GradientSearchCV(jk.KernelRidge(kernel="rbf"), loss="evidence", max_iter=3)
expected = [step["loss"] for step in search.fit(X, y).history_]

cholesky.LAPACK_ROWS = 256
jax.clear_caches()
factor, sizes = jax.lax.linalg.cholesky, []


def watched(matrix, **options):
    sizes.append(len(matrix))
    return factor(matrix, **options)


jax.lax.linalg.cholesky = watched
ours = jk.KernelRidge(kernel="rbf").fit(X, y).predict(X)
theirs = kernel_ridge.KernelRidge(kernel="rbf").fit(X, y).predict(X)
np.testing.assert_allclose(ours, theirs, atol=1e-9)
ours = jk.KernelLogistic(kernel="linear").fit(X, y > 0).predict_proba(X)
theirs = LogisticRegression(tol=1e-10).fit(X, y > 0).predict_proba(X)
np.testing.assert_allclose(ours, theirs, atol=1e-5)
np.testing.assert_allclose([step["loss"] for step in search.fit(X, y).history_], expected)
assert max(sizes) <= 256
try:
    jk.KernelLogistic(kernel="precomputed", C=100).fit(-X @ X.T, y > 0)
except ValueError as error:
    print(error)
"""

WITHOUT_MEMORY = """
import resource

import numpy as np
import jaxkern as jk

X = np.random.default_rng(0).normal(size=(60_000, 3))
y = 1 * (X[:, 0] > 0)
models = [jk.KernelLogistic(solver="exact"), jk.KernelRidge(kernel="rbf", solver="exact")]
models += [jk.GradientSearchCV(models[1], loss=loss, tol=1) for loss in (None, "evidence")]
for model in models:
    model.fit(X[:50], y[:50])
with open("/proc/self/statm") as sizes:
    limit = int(sizes.read().split()[0]) * resource.getpagesize() + 2 * 10**9
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for model in models:
    try:
        model.fit(X, y)
    except MemoryError as error:
        print(error)
"""


def output_of(script):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, text=True, timeout=300, env=environment)


def test_a_large_matrix_is_factored_in_blocks_under_two_threads():
    assert "indefinite" in output_of(IN_BLOCKS)


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere the limit is not enforced.")
def test_running_out_of_memory_names_the_size_and_a_remedy():
    messages = output_of(WITHOUT_MEMORY).splitlines()
    assert len(messages) == 4
    assert all("60,000 rows, of 28.8 GB" in each and "n_landmarks" in each for each in messages)
