"""Kernel logistic regression, and the search by the evidence."""

import jax
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit
from scipy.stats import multivariate_normal, norm
from sklearn.datasets import make_classification
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, LeaveOneOut, cross_val_predict, cross_val_score
from sklearn.multiclass import OneVsRestClassifier

import jaxkern as jk
from jaxkern.search.pipelines import SplitModel
from jaxkern.search.setup import set_up
from jaxkern.tuning.objective import Objective
from jaxkern.tuning.tune import Budget

pytestmark = pytest.mark.usefixtures("quick_compilation")
X, THREE = make_classification(90, 3, n_informative=3, n_redundant=0, n_classes=3, random_state=0)
TWO, NUMBERS = THREE == 1, np.sin(X[:, 0]) + np.random.default_rng(0).normal(0, 0.2, 90)
WEIGHTS = np.random.default_rng(1).integers(0, 4, 90)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("C", [0.01, 1, 1e4])
def test_the_linear_kernel_gives_logistic_regression(C, intercept):
    ours = jk.KernelLogistic(kernel="linear", C=C, fit_intercept=intercept).fit(X, TWO, WEIGHTS)
    theirs = LogisticRegression(C=C, fit_intercept=intercept, tol=1e-10, solver="newton-cholesky")
    expected = theirs.fit(X, TWO, WEIGHTS).predict_proba(X)
    np.testing.assert_allclose(ours.predict_proba(X), expected, atol=1e-5)


def test_each_class_stands_against_the_rest():
    theirs = OneVsRestClassifier(LogisticRegression(tol=1e-10)).fit(X, THREE)
    ours = jk.KernelLogistic(kernel="linear").fit(X, THREE)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)


def test_an_indefinite_kernel_is_an_error():
    with pytest.raises(ValueError, match="indefinite"):
        jk.KernelLogistic(kernel="precomputed", C=100).fit(-X @ X.T, TWO)


def objective_of(estimator, y, loss, X=X, **metadata):
    model = SplitModel.of(estimator, X, y, metadata, None)
    setup = set_up(model, None, loss, None, None)
    objective = Objective(setup.tune(Budget(evaluations=1)).setting, lambda *_: None)
    objective.restart(setup.criterion, objective.space.centre)
    return objective


@jax.enable_x64(True)
def test_the_evidence_of_classes_is_scikit_learns():
    best = objective_of(
        jk.KernelLogistic(kernel=jk.Gaussian(), fit_intercept=False), TWO, "evidence"
    ).best
    kernel = ConstantKernel(best.setting.machine.C) * RBF(best.setting.kernel.sigma)
    theirs = GaussianProcessClassifier(kernel, optimizer=None).fit(X, TWO)
    assert best.measure.nats == pytest.approx(-theirs.log_marginal_likelihood(), abs=1e-4)


@jax.enable_x64(True)
def test_the_evidence_of_numbers_is_scikit_learns_at_the_best_scale():
    best = objective_of(jk.KernelRidge(kernel=jk.Gaussian()), NUMBERS, "evidence").best
    alpha, sigma = float(best.setting.machine.alpha), best.setting.kernel.sigma

    def theirs(scale):
        model = GaussianProcessRegressor(scale * RBF(sigma), alpha=scale * alpha, optimizer=None)
        return -model.fit(X, NUMBERS).log_marginal_likelihood()

    least = minimize_scalar(theirs, bounds=(1e-3, 10)).fun
    assert best.measure.nats + 45 * (1 + np.log(2 * np.pi)) == pytest.approx(least, abs=1e-4)


TALL = np.random.default_rng(2).normal(size=(600, 3))


@pytest.mark.parametrize(
    ("kind", "rows", "y", "loss"),
    [
        (jk.KernelLogistic, X, TWO, "evidence"),
        (jk.KernelLogistic, X, THREE, "evidence"),
        (jk.KernelLogistic, X, THREE, "log_loss"),
        (jk.KernelLogistic, X, THREE, "leave_one_out"),
        (jk.KernelRidge, X, NUMBERS, "leave_one_out"),
        (jk.KernelRidge, X, NUMBERS, "evidence"),
        (jk.KernelRidge, TALL, np.abs(TALL[:, :2]), "evidence"),
    ],
)
@jax.enable_x64(True)
def test_gradients_match_finite_differences(kind, rows, y, loss):
    kernel = jk.Tabular(jk.PoweredExponential(jk.Fixed(1.0), rounding=0.01), bins=4)
    objective = objective_of(kind(kernel=kernel), y, loss, rows)
    at, way = objective.best, np.random.default_rng(0).normal(size=len(objective.space.centre))
    slope = objective.gradient(at) @ way
    up, down = (objective.evaluate(at.point + h * way, at).measure.nats for h in (1e-3, -1e-3))
    assert slope == pytest.approx((up - down) / 2e-3, rel=1e-3)


# Thirty rows, each three times with different targets, in groups that cut across them.
REPEATED, GROUPS = np.tile(X[:30], (3, 1)), np.arange(90) // 7


@pytest.mark.parametrize(
    ("kind", "y"), [(jk.KernelLogistic, TWO), (jk.KernelLogistic, THREE), (jk.KernelRidge, NUMBERS)]
)
@pytest.mark.parametrize("groups", [None, GROUPS], ids=["repeats", "groups"])
@jax.enable_x64(True)
def test_each_slope_with_random_effects_matches_finite_differences(kind, y, groups):
    model = kind(kernel=jk.Gaussian())
    objective = objective_of(model, y, "evidence", REPEATED, sample_weight=WEIGHTS, groups=groups)
    at, size = objective.best, 3 if groups is None else 4
    up, down = (
        np.array(
            [objective.evaluate(at.point + step, at).measure.nats for step in h * np.eye(size)]
        )
        for h in (0.01, -0.01)
    )
    assert objective.gradient(at) == pytest.approx((up - down) / 0.02, rel=1e-3, abs=1e-4)


@jax.enable_x64(True)
def test_the_evidence_of_weights_and_effects_is_the_normal_density_of_all_copies():
    model, rows = jk.KernelRidge(kernel=jk.Gaussian()), np.arange(90).repeat(WEIGHTS)
    given = {"sample_weight": WEIGHTS, "groups": GROUPS}
    best = objective_of(model, NUMBERS, "evidence", REPEATED, **given).best
    setting, y = best.setting, NUMBERS[rows]
    covariance = setting.gain / setting.machine.alpha * RBF(setting.kernel.sigma)(REPEATED[rows])
    for name, codes in [("repeats", rows % 30), ("groups", GROUPS[rows])]:
        covariance += setting.variances[name] * (codes[:, None] == codes)
    covariance += np.eye(len(y))
    covariance *= y @ np.linalg.solve(covariance, y) / len(y)
    expected = -multivariate_normal(cov=covariance).logpdf(y) - len(y) * (1 + np.log(2 * np.pi)) / 2
    assert best.measure.nats == pytest.approx(expected, abs=1e-6)


def test_values_without_a_row_are_near_those_of_refits():
    model = jk.KernelLogistic(kernel=jk.Gaussian(2.0), C=3).fit(X, TWO)
    exact = cross_val_predict(model, X, TWO, cv=LeaveOneOut(), method="decision_function")
    assert (abs(model.left_out()[0] - exact) < abs(model.decision_function(X) - exact) / 5).all()


@pytest.mark.parametrize("intercept", [True, False])
def test_deviations_are_those_of_bayesian_logistic_regression(intercept):
    model = jk.KernelLogistic(kernel="linear", C=3, fit_intercept=intercept).fit(X, THREE, WEIGHTS)
    values, deviations = model.set_params(C=9).decision_function(X, return_std=True)
    design = np.column_stack([X, np.ones(90)])[:, : 3 + intercept]
    for column, found in zip(expit(values).T, deviations.T, strict=True):
        hessian = design.T * WEIGHTS * column * (1 - column) @ design
        hessian[:3, :3] += np.eye(3) / 3
        np.testing.assert_allclose(found**2, np.diag(design @ np.linalg.solve(hessian, design.T)))


def test_the_leave_one_out_loss_of_numbers_is_that_of_refits():
    best = objective_of(jk.KernelRidge(kernel=jk.Gaussian()), NUMBERS, "leave_one_out").best
    kernel = RBF(best.setting.kernel.sigma) + WhiteKernel(float(best.setting.machine.alpha))
    model = GaussianProcessRegressor(kernel, alpha=0, optimizer=None)
    means, deviations = np.hstack(
        [
            model.fit(X[a], NUMBERS[a]).predict(X[b], return_std=True)
            for a, b in LeaveOneOut().split(X)
        ]
    )
    deviations *= np.sqrt(np.mean(((NUMBERS - means) / deviations) ** 2))
    expected = -norm(means, deviations).logpdf(NUMBERS).mean() - (1 + np.log(2 * np.pi)) / 2
    assert best.measure.loss == pytest.approx(expected)


def test_the_leave_one_out_loss_of_classes_is_that_of_the_models_left_out_values():
    search = jk.GradientSearchCV(jk.KernelLogistic(), loss="leave_one_out").fit(X, TWO)
    chances = expit(search.best_estimator_.left_out()[0])
    assert search.best_loss_ == pytest.approx(log_loss(TWO, chances), abs=1e-5)
    assert search.best_loss_ < search.history_[0]["loss"]


def test_the_evidence_finds_the_columns_that_matter():
    rows = np.random.default_rng(0).normal(size=(200, 6))
    model = jk.KernelLogistic(kernel=jk.Gaussian(per_feature=True))
    search = jk.GradientSearchCV(model, loss="evidence").fit(rows, rows[:, 0] * rows[:, 1] > 0)
    sigma = search.best_params_["kernel__sigma"]
    assert 3 * sigma[:2].max() < sigma[2:].min()


@pytest.mark.parametrize("model", [jk.KernelLogistic(), OneVsRestClassifier(jk.SVC())])
def test_default_scores_against_the_rest_are_those_of_refits(model):
    folds = KFold(3, shuffle=True, random_state=0)
    search = jk.GradientSearchCV(model, cv=folds, max_iter=3).fit(X, THREE)
    expected = cross_val_score(search.best_estimator_, X, THREE, cv=folds).mean()
    assert search.best_score_ == pytest.approx(expected)


def test_the_evidence_names_what_it_needs():
    with pytest.raises(ValueError, match="Only KernelLogistic"):
        jk.GradientSearchCV(jk.SVC(), loss="evidence").fit(X, TWO)
    with pytest.raises(ValueError, match="no folds"):
        jk.GradientSearchCV(jk.KernelLogistic(), loss="evidence", cv=3).fit(X, TWO)
    with pytest.raises(ValueError, match="judge each other"):
        jk.GradientSearchCV(jk.KernelLogistic(), loss="leave_one_out").fit(X, TWO, groups=GROUPS)
