import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk


def test_a_classifier_against_libsvm_and_a_direct_search_for_the_ball(table):
    X, y = table.X, 2 * table.two - 1
    found = jk.diagnose(jk.SVC(kernel="linear", C=2, tol=1e-8).fit(X, y), X)
    peer = svm.SVC(kernel="linear", C=2, tol=1e-8).fit(X, y)
    norm, slacks = np.sum(peer.coef_**2), (1 - y * peer.decision_function(X)).clip(0)
    at_limit = np.abs(peer.dual_coef_[0]) == 2
    assert_array_equal(found.bound, np.sort(peer.support_[at_limit]))
    assert_array_equal(found.free, np.sort(peer.support_[~at_limit]))
    assert_allclose(found.slacks, slacks[found.bound], atol=1e-4)
    assert found.margin == pytest.approx(2 / math.sqrt(norm), rel=1e-5)
    assert found.primal == pytest.approx(norm / 2 + 2 * slacks.sum(), rel=1e-5)
    assert found.dual == pytest.approx(np.abs(peer.dual_coef_).sum() - norm / 2, rel=1e-5)
    assert found.violation <= 1e-8
    inside = {"type": "ineq", "fun": lambda ball: ball[4] - np.sum((X - ball[:4]) ** 2, axis=1)}
    squared = minimize(lambda ball: ball[4], [0, 0, 0, 0, 50], constraints=inside).fun
    assert found.radius == pytest.approx(math.sqrt(squared), rel=1e-3)
    assert found.vc_dimension == pytest.approx(squared * norm + 1, rel=2e-3)
    assert found.risk.vacuous
    assert "(vacuous)" in repr(found)


def test_the_bounds_hold_and_are_not_vacuous_on_an_easy_problem():
    y = np.arange(250) % 2
    X = np.random.default_rng(0).uniform(size=(250, 4)) + 4 * y[:, None]
    y[0] = 1
    found = jk.diagnose(jk.SVC(gamma=0.02).fit(X, y), X, confidence=0.9)
    error = 1 - cross_val_score(svm.SVC(gamma=0.02), X, y, cv=LeaveOneOut()).mean()
    assert 0 < error <= found.loo_slack.value <= found.loo_support.value
    assert found.loo_slack.value <= found.loo_radius_margin.value
    h = found.vc_dimension
    spread = math.sqrt((h * (math.log(500 / h) + 1) + math.log(40)) / 250)
    assert found.risk.value == pytest.approx(len(found.bound) / 250 + spread)
    assert "vacuous" not in repr(found)


def test_each_pair_of_classes_has_its_own(table):
    found = jk.diagnose(jk.SVC(gamma=0.3, tol=1e-8).fit(table.X, table.three))
    assert list(found) == [("high", "low"), ("high", "mid"), ("low", "mid")]
    rows = np.flatnonzero(table.three != "low")
    alone = jk.diagnose(jk.SVC(gamma=0.3, tol=1e-8).fit(table.X[rows], table.three[rows]))
    pair = found["high", "mid"]
    assert_array_equal(pair.bound, rows[alone.bound])
    assert_allclose(pair.slacks, alone.slacks, atol=1e-6)
    assert (pair.n_rows, pair.all_rows) == (len(rows), False)
    assert "pass X" in repr(pair)


def test_a_nu_machine_has_the_objective_of_its_twin(table):
    nu = jk.NuSVC(nu=0.4, tol=1e-8).fit(table.X, table.two)
    twin = jk.SVC(C=nu.dual_coef_.max(), tol=1e-8).fit(table.X, table.two)
    assert jk.diagnose(nu).primal == pytest.approx(jk.diagnose(twin).primal, rel=1e-6)


def test_a_regression(table):
    model = jk.SVR(gamma=0.3, C=2.0).fit(table.X, table.target)
    found, coef = jk.diagnose(model), model.dual_coef_[0]
    norm = coef @ rbf_kernel(model.support_vectors_, gamma=0.3) @ coef
    slacks = (np.abs(table.target - model.predict(table.X)) - 0.1).clip(0)
    gain = table.target[model.support_] @ coef - 0.1 * np.abs(coef).sum()
    assert found.primal == pytest.approx(norm / 2 + 2 * slacks.sum())
    assert found.dual == pytest.approx(gain - norm / 2)
    assert found.risk is None


def test_what_cannot_be_diagnosed(table):
    with pytest.raises(TypeError, match="takes a fitted SVM"):
        jk.diagnose(jk.KernelRidge())
    with pytest.raises(ValueError, match="the 150 training rows"):
        jk.diagnose(jk.SVC().fit(table.X, table.two), table.new)
    given = jk.SVC(kernel="precomputed").fit(rbf_kernel(table.X), table.two)
    with pytest.raises(ValueError, match="Pass its matrix"):
        jk.diagnose(given)
    assert 0.9 < jk.diagnose(given, rbf_kernel(table.X)).radius < 1


@pytest.mark.parametrize("labels", ["two", "three"])
def test_contributions_add_up_to_the_decision_value(labels, table):
    kernel = 2 * (jk.RBF(0.3) + jk.Linear())
    model = jk.SVC(kernel=kernel, decision_function_shape="ovo").fit(
        table.X, getattr(table, labels)
    )
    terms, values, intercept = jk.contributions(model, table.new)
    assert repr(terms) == repr((2 * jk.RBF(0.3), 2 * jk.Linear()))
    assert_allclose(values.sum(axis=1) + intercept, model.decision_function(table.new))
    if labels == "two":
        linear = 2 * table.new @ model.support_vectors_.T @ model.dual_coef_[0]
        assert_allclose(values[:, 1], linear)


def test_a_pipeline_gives_what_its_last_step_does_on_transformed_rows(table):
    X, machine = 100 * table.X + 7, jk.SVC(kernel=jk.Gaussian() + jk.Linear())
    pipeline = make_pipeline(StandardScaler(), machine).fit(X, table.two)
    assert repr(jk.diagnose(pipeline, X)) == repr(jk.diagnose(machine, pipeline[0].transform(X)))
    _, values, intercept = jk.contributions(pipeline, X)
    assert values.sum(axis=1) + intercept == pytest.approx(pipeline.decision_function(X))
