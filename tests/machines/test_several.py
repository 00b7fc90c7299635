"""Several classes, labels or targets in one pure fit, and the bridge to the estimators."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import kernel_ridge, svm
from sklearn.multiclass import OneVsRestClassifier

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("quick_compilation")
RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.normal(size=(2, 45, 3))
CLASSES = (X + 0.4 * RANDOM.normal(size=X.shape)).argmax(axis=1)
TARGETS = np.sin(X[:, :2] * [1, 2]) + 0.1 * RANDOM.normal(size=(45, 2))
KERNEL, TIGHT = jk.RBF(0.4), {"gamma": 0.4, "tol": 1e-9}


def test_each_class_is_fitted_against_the_rest():
    model = jk.fit_multiclass(KERNEL, X, CLASSES, n_classes=4, C=2.0, tol=1e-9)
    expected = OneVsRestClassifier(svm.SVC(C=2, **TIGHT)).fit(X, CLASSES).decision_function(NEW)
    np.testing.assert_allclose(model(NEW)[:, :3], expected, atol=1e-5)
    np.testing.assert_allclose(model(NEW)[:, 3], -1)
    assert model.converged
    assert jk.fit_multiclass(KERNEL, X, CLASSES, 4, C=2.0, tol=1e-6, init=model).rounds == 0


def test_several_targets():
    expected = [svm.SVR(**TIGHT).fit(X, y).predict(NEW) for y in TARGETS.T]
    np.testing.assert_allclose(jk.fit_svr(KERNEL, X, TARGETS, tol=1e-9)(NEW).T, expected, atol=1e-5)
    expected = kernel_ridge.KernelRidge(kernel="rbf", gamma=0.4).fit(X, TARGETS).predict(NEW)
    np.testing.assert_allclose(jk.fit_ridge(KERNEL, X, TARGETS)(NEW), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("fit", "y", "loss"),
    [
        (partial(jk.fit_multiclass, n_classes=3, tol=1e-10), CLASSES, None),
        (partial(jk.fit_multiclass, n_classes=3, tol=1e-10), CLASSES, "balanced_accuracy"),
        (partial(jk.fit_svc, tol=1e-10), np.sign(TARGETS), None),
        (partial(jk.fit_svr, tol=1e-10), TARGETS, None),
    ],
    ids=["classes", "balanced", "labels", "targets"],
)
def test_the_gradient_of_the_loss(fit, y, loss):
    folds = jk.folds(CLASSES, 3)
    both = jax.jit(
        jax.value_and_grad(
            lambda t: jk.cv_loss(partial(fit, jk.RBF(0.4 * t), C=t), X, y, folds, loss=loss)
        )
    )
    assert both(1.0)[1] == pytest.approx(
        float(both(1 + 1e-5)[0] - both(1 - 1e-5)[0]) / 2e-5, rel=1e-3
    )
    assert both(1.0)[0] < 0.6


def test_the_gradient_over_a_batch_of_episodes():
    def total(scale):
        def episode(rows):
            return jk.fit_multiclass(KERNEL, scale * rows, CLASSES, 3, tol=1e-10)(NEW)[:, 0].sum()

        return jax.vmap(episode)(jnp.stack([X, NEW])).sum()

    both = jax.jit(jax.value_and_grad(total))
    assert both(1.0)[1] == pytest.approx(
        float(both(1 + 1e-6)[0] - both(1 - 1e-6)[0]) / 2e-6, rel=1e-4
    )


def test_a_loss_of_ones_own_gets_a_row_of_values():
    def errors(values, y, weights):
        return jnp.sum(weights * (values.argmax(axis=1) != y.astype(int)).astype(float))

    folds, peer = jk.folds(CLASSES, 3), OneVsRestClassifier(svm.SVC(**TIGHT))
    expected = sum((peer.fit(X[a], CLASSES[a]).predict(X[b]) != CLASSES[b]).sum() for a, b in folds)
    fit = partial(jk.fit_multiclass, KERNEL, n_classes=3)
    assert jk.cv_loss(fit, X, CLASSES, folds, loss=errors) == float(expected)


def test_a_class_out_of_range_is_refused():
    with pytest.raises(ValueError, match="from 0 to 1, but holds 2"):
        jk.fit_multiclass(KERNEL, X, CLASSES, 2)
    assert not jax.jit(partial(jk.fit_multiclass, n_classes=2))(KERNEL, X, CLASSES).converged


@pytest.mark.parametrize(
    ("estimator", "y", "method"),
    [
        (jk.SVC(), CLASSES > 0, "decision_function"),
        (jk.NuSVC(decision_function_shape="ovo"), CLASSES, "decision_function"),
        (jk.SVC(n_landmarks=10), CLASSES > 0, "decision_function"),
        (jk.SVR(), TARGETS[:, 0], "predict"),
        (jk.SVR(epsilon=9.0), TARGETS[:, 0], "predict"),
        (jk.OneClassSVM(), None, "decision_function"),
        (jk.KernelRidge(kernel="rbf"), TARGETS, "predict"),
    ],
)
def test_an_estimators_model_is_pure_and_can_be_saved(estimator, y, method, tmp_path):
    values = getattr(estimator.fit(X, y), method)
    jk.save(estimator.model_, tmp_path / "m.jk")
    model, step = jk.load(tmp_path / "m.jk"), 1e-6 * np.cos(X)
    found, slope = jax.jit(lambda m: jax.jvp(m, (NEW,), (step,)))(model)
    np.testing.assert_allclose(found, values(NEW), atol=1e-10)
    np.testing.assert_allclose(slope, (values(NEW + step) - values(NEW - step)) / 2, atol=1e-11)


@pytest.mark.parametrize(
    ("estimator", "offset"),
    [(jk.SVC(kernel="linear"), 1e3), (jk.SVC(), 1e7), (jk.SVR(), 1e7), (jk.OneClassSVM(), 1e7)],
    ids=repr,
)
def test_in_float32_an_estimators_model_is_right_or_refused(estimator, offset):
    def values(rows):
        fitted = estimator.fit(rows, CLASSES > 0)
        return getattr(fitted, "decision_function", fitted.predict)(rows)

    with jax.enable_x64(False):
        expected = values(X)
        np.testing.assert_allclose(jax.jit(lambda Z: estimator.model_(Z))(X), expected, atol=1e-4)
        values(X + offset)
        with pytest.raises(AttributeError, match="enable_x64"):
            estimator.model_  # noqa: B018
