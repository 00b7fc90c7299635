"""Each way of computing a block, inside the solver's loop and under the derivative that tunes it.

They share one expression because each compilation of the solver takes seconds. The machines see a
kernel only through `prepare` and `block`, which the contract test checks for every formula.
"""

import jax
import numpy as np
import pytest
from sklearn.svm import SVC

import jaxkern as jk


def test_every_family_fits_as_in_libsvm_and_has_the_right_gradient():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2))
    X[1] = X[0]
    y = np.sign(X[:, 0] ** 2 + X[:, 1] - 1)
    text = "Bessel() + GCS() + ANOVA() + Spline() + Periodic() + Multiquadric()"
    kernel = jk.initialize(jk.parse(text), X[:30])

    @jax.jit
    @jax.value_and_grad
    def score(kernel):
        return jk.fit_svc(kernel, X[:30], y[:30], tol=1e-12)(X[30:]).sum()

    value, gradient = score(kernel)
    K = np.asarray(jk.gram(kernel, X, X[:30]))
    libsvm = SVC(kernel="precomputed", tol=1e-9).fit(K[:30], y[:30])
    assert value == pytest.approx(libsvm.decision_function(K[30:]).sum(), rel=1e-5)
    for name, start in jk.parameters(kernel).items():
        steps = (jk.with_parameters(kernel, {name: start + step}) for step in (1e-5, -1e-5))
        up, down = (float(score(moved)[0]) for moved in steps)
        assert jk.parameters(gradient)[name] == pytest.approx((up - down) / 2e-5, rel=1e-4), name
