"""Targets far from the others must not loosen the tolerance of a regression."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm

import jaxkern as jk

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.normal(size=(500, 5)), RANDOM.normal(size=(200, 5))
SADDLE = X[:, 0] * X[:, 1] + X[:, 2] + RANDOM.normal(size=500)


def spoiled(y, count, value):
    return np.concatenate([np.broadcast_to(value, count), y[count:]])


TARGETS = {
    "one of 1e6": spoiled(SADDLE, 1, 1e6),
    "one of 9999999999": spoiled(SADDLE, 1, 9999999999),
    "one of -1e30": spoiled(SADDLE, 1, -1e30),
    "one of 1e300": spoiled(SADDLE, 1, 1e300),
    "5 % sentinels": spoiled(SADDLE, 25, 9999999999),
    "30 % sentinels": spoiled(SADDLE, 150, -9999999999),
    "20 % in another unit": spoiled(SADDLE, 100, 1e9 * SADDLE[:100]),
    "Cauchy": SADDLE + RANDOM.standard_cauchy(500),
    "lognormal": np.exp(4 * SADDLE),
    "zero-inflated": spoiled((SADDLE - 2).clip(0), 1, 1e12),
    "two values and a sentinel": spoiled(1.0 * (SADDLE > 0), 25, 1e12),
    "constant and a sentinel": spoiled(0 * SADDLE, 1, 1e12),
    "mostly next to nothing": np.where(SADDLE > 1, SADDLE, 1e-17 * SADDLE),
}


def libsvm(name, y, n_landmarks=None, **arguments):
    # Beyond any model's reach, only a target's side matters. LIBSVM rounds such targets badly.
    peer = getattr(svm, name)(gamma=0.2, tol=1e-6, **arguments)
    return peer.fit(X, y.clip(-1e6, 1e6)).predict(NEW)


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize(
    ("name", "arguments"),
    # This nu leaves a free support vector on each side, so the intercept is unique.
    [("SVR", {}), ("NuSVR", {"nu": 0.75}), ("SVR", {"n_landmarks": 500})],
    ids=str,
)
def test_estimators_match_libsvm(name, arguments, kind):
    model = getattr(jk, name)(gamma=0.2, **arguments).fit(X, TARGETS[kind])
    assert_allclose(model.predict(NEW), libsvm(name, TARGETS[kind], **arguments), atol=0.01)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_landmarks", [None, 100])
def test_a_pure_fit_sees_only_the_side_of_a_outlying_target(n_landmarks, dtype):
    @jax.jit
    def fit(y):
        model = jk.fit_svr(jk.RBF(0.2), dtype(X), y, tol=0.01, n_landmarks=n_landmarks)
        return model(dtype(NEW)), model.converged

    with jax.enable_x64(dtype is np.float64):
        for kind in ["one of 9999999999", "one of -1e30", "5 % sentinels"]:
            found, converged = fit(dtype(TARGETS[kind]))
            assert converged
            assert_allclose(found, fit(dtype(TARGETS[kind].clip(-20, 20)))[0], atol=0.03)


@pytest.mark.parametrize("unit", [1e-9, 1e12])
@pytest.mark.parametrize("kind", ["one of 9999999999", "5 % sentinels", "zero-inflated"])
def test_outlying_targets_in_extreme_units(kind, unit):
    model = jk.SVR(gamma=0.2, C=unit, epsilon=0.1 * unit).fit(X, unit * TARGETS[kind])
    assert_allclose(model.predict(NEW) / unit, libsvm("SVR", TARGETS[kind]), atol=0.01)


def test_rows_without_weight_do_not_count():
    y, weights = spoiled(SADDLE, 300, 1e12 * SADDLE[:300]), np.arange(500) >= 300
    model = jk.fit_svr(jk.RBF(0.2), X, y, weights=weights)
    expected = svm.SVR(gamma=0.2, tol=1e-6).fit(X[300:], y[300:]).predict(NEW)
    assert_allclose(model(NEW), expected, atol=0.01)
