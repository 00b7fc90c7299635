from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import kernel_ridge, svm
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import KFold, cross_val_predict

import jaxkern as jk
from jaxkern.tuning.losses import log_likelihood

random = np.random.default_rng(0)
X = random.normal(size=(60, 2))
Y = np.sign(X[:, 0] * X[:, 1] + 0.3 * random.normal(size=60))
WEIGHTS, FOLDS = random.uniform(0.5, 2, 60), jk.folds(Y, 3)


@jax.jit
@partial(jax.value_and_grad, argnums=(0, 1))
def ours(kernel, C, y, weights, folds):
    return jk.cv_loss(partial(jk.fit_svc, kernel, C=C, tol=1e-9), X, y, folds, weights)


def libsvm(gamma, C, y=Y, folds=FOLDS):
    values, rows = [], np.concatenate([tested for _, tested in folds])
    for train, tested in folds:
        model = svm.SVC(C=C, gamma=gamma, tol=1e-9).fit(X[train], y[train], WEIGHTS[train])
        values.append(model.decision_function(X[tested]))
    each, _ = log_likelihood(np.concatenate(values), y[rows], WEIGHTS[rows])
    return np.average(each, weights=WEIGHTS[rows])


def test_the_loss_and_its_gradient_match_libsvm():
    loss, (by_kernel, by_C) = ours(jk.RBF(0.7), 2.0, Y, WEIGHTS, FOLDS)
    assert loss == pytest.approx(libsvm(0.7, 2.0), rel=1e-5)
    assert by_kernel.gamma == pytest.approx((libsvm(0.701, 2) - libsvm(0.699, 2)) / 2e-3, rel=0.01)
    assert by_C == pytest.approx((libsvm(0.7, 2.001) - libsvm(0.7, 1.999)) / 2e-3, rel=0.01)


def test_a_wrong_model_does_not_score_well():
    # Each fold's majority is the minority of its training rows, so a constant is mostly wrong.
    y, folds = np.repeat([-1.0, 1.0], 30), list(KFold(3).split(X))
    for C in (1e-3, 1.0):
        assert ours(jk.RBF(0.7), C, y, WEIGHTS, folds)[0] >= np.log(2) - 1e-9


def test_a_fold_that_lacks_a_class_is_left_out():
    y, folds = np.where(np.arange(60) < 8, 1.0, -1.0), list(KFold(3).split(X))
    loss, gradient = ours(jk.RBF(0.7), 2.0, y, WEIGHTS, folds)
    assert loss == pytest.approx(libsvm(0.7, 2.0, y, folds[1:]), rel=1e-4)
    assert np.isfinite(jax.tree.leaves(gradient)).all()


def test_a_regressor_on_uneven_folds_gets_the_squared_error():
    y, folds = X[:, 0] ** 2, list(KFold(7).split(X))
    found = cross_val_predict(
        kernel_ridge.KernelRidge(0.1, kernel="rbf", gamma=0.7), X, y, cv=folds
    )
    loss = jk.cv_loss(partial(jk.fit_ridge, jk.RBF(0.7), alpha=0.1), X, y, folds)
    assert loss == pytest.approx(np.mean((found - y) ** 2))


def test_weights_must_reach_the_folds():
    with pytest.raises(ValueError, match="Pass weights to cv_loss"):
        jk.cv_loss(partial(jk.fit_svc, jk.RBF(0.7), weights=WEIGHTS), X, Y, FOLDS)
    with pytest.raises(TypeError, match="fit must take"):
        jk.cv_loss(lambda X, y: jk.fit_svc(jk.RBF(0.7), X, y), X, Y, FOLDS)


def in_log_c(fit, kernel, X, y, C, x64, **arguments):
    def loss(log_c):
        return jk.cv_loss(partial(fit, kernel, C=jnp.exp(log_c), **arguments), X, y, jk.folds(y, 3))

    with jax.enable_x64(x64):
        return np.array(jax.value_and_grad(loss)(float(np.log(C))))


@pytest.mark.parametrize(("scaled", "C"), [(False, 1e-3), (True, 0.1), (True, 1.0)])
def test_float32_gives_the_loss_and_the_slope_of_float64(scaled, C):
    rows, y = load_breast_cancer(return_X_y=True)
    rows = (rows - rows.mean(axis=0)) / rows.std(axis=0) if scaled else rows
    rough, exact = (in_log_c(jk.fit_svc, jk.Linear(), rows, 2 * y - 1, C, x) for x in (False, True))
    assert rough == pytest.approx(exact, abs=0.002)


def test_fits_that_rounding_defeats_give_nan_and_no_wrong_loss():
    rows, y = load_breast_cancer(return_X_y=True)
    rough, exact = (in_log_c(jk.fit_svc, jk.Linear(), rows, 2 * y - 1, 1, x) for x in (False, True))
    assert np.isnan(rough).all()
    assert np.isfinite(exact).all()


@pytest.mark.parametrize(("fit", "unit"), [(jk.fit_svc, 1.0), (jk.fit_svr, 1e3)])
def test_a_fit_that_only_just_misses_tol_keeps_its_loss_and_slope(fit, unit):
    y = Y if fit is jk.fit_svc else unit * (X[:, 0] * X[:, 1] + WEIGHTS)
    with jax.enable_x64(False):
        assert fit(jk.RBF(0.7), X, y, C=2 * unit, tol=1e-9).status == jk.Status.ROUNDING.value
    rough, exact = (in_log_c(fit, jk.RBF(0.7), X, y, 2 * unit, x, tol=1e-9) for x in (False, True))
    assert rough == pytest.approx(exact, rel=0.002)


def test_the_second_derivative_is_that_of_finite_differences():
    def loss(C):
        return jk.cv_loss(partial(jk.fit_svc, jk.RBF(0.7), C=C, tol=1e-11), X, Y, FOLDS)

    slope = jax.jit(jax.grad(loss))
    expected = float(slope(2 + 1e-5) - slope(2 - 1e-5)) / 2e-5
    assert float(jax.hessian(loss)(2.0)) == pytest.approx(expected, rel=1e-3)


def test_a_outlying_target_does_not_decide_the_slope():
    y = X[:, 0] * X[:, 1]
    spoiled = np.where(np.arange(60) == 0, 1e6, y)
    loss = jax.grad(lambda C: jk.cv_loss(partial(jk.fit_svr, jk.RBF(0.7), C=C), X, spoiled, FOLDS))
    assert -1 < loss(0.3) < 0
