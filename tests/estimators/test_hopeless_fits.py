"""A fit that rounding defeats ends in few rounds with true advice. A merely hard one converges."""

import re

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning

import jaxkern as jk

# Several times what these fits take, and far less than the default limit.
ROUNDS = 400


def saddle(n_rows, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 5))
    return X, X[:, 0] * X[:, 1] + X[:, 2] + random.normal(size=n_rows)


def far_rows(seed):
    return np.random.default_rng(seed).normal([0, 190_000], [1, 10], (8, 2)), np.arange(8) % 2


def given_up(model, X, y):
    with pytest.warns(ConvergenceWarning, match="Scale the features") as caught:
        model = clone(model).set_params(max_iter=ROUNDS).fit(X, y)
    assert model.status_ == jk.Status.ROUNDING
    assert np.max(model.n_iter_) < ROUNDS
    for violation, tol in re.findall(r"violation (\S+), tol (\S+)\)", str(caught[0].message)):
        assert float(violation) > float(tol)
    assert model.violation_.max() > model.tol
    return model


@pytest.mark.parametrize("seed", range(3))
def test_a_cubic_kernel_far_from_the_origin(seed):
    given_up(jk.SVC(kernel="poly", gamma="auto"), *far_rows(seed))


def test_the_same_call_gives_up_at_the_same_point():
    first, second = (given_up(jk.SVC(kernel="poly", gamma="auto"), *far_rows(3)) for _ in range(2))
    np.testing.assert_array_equal(first.dual_coef_, second.dual_coef_)


@pytest.mark.parametrize("n_landmarks", [None, 50])
def test_a_pure_fit_gives_up_too(n_landmarks):
    X, y = saddle(200, 0)
    X[:, 0] += 190_000
    kernel = jk.Polynomial(3, 0.2, 0.0)
    model = jk.fit_svc(kernel, X, np.sign(y), max_iter=ROUNDS, n_landmarks=n_landmarks)
    assert model.status == jk.Status.ROUNDING


@pytest.mark.parametrize(
    "model",
    [
        jk.NuSVC(),
        jk.SVR(kernel="poly", gamma="auto"),
        jk.SVR(kernel="poly", gamma="auto", n_landmarks=50),
        jk.NuSVR(kernel="poly", gamma="auto"),
        jk.OneClassSVM(kernel="poly", gamma="auto"),
    ],
    ids=repr,
)
def test_columns_of_unlike_scales(model):
    X, y = saddle(250, 0)
    given_up(model, X * [1e6, 1e-6, 1, 1, 1], y > 0 if isinstance(model, jk.NuSVC) else y)


def test_a_violation_below_its_own_rounding_error_is_not_reported():
    X, y = np.array([[3, 4e6], [5, 4e6], [8, 4e6]]), np.array([-1, -1, 1])
    assert given_up(jk.SVC(kernel=jk.Linear()), X, y).predict(X).tolist() == y.tolist()
    model = jk.fit_svc(jk.Linear(), X, y)
    assert model.converged == (model.violation <= 1e-3)


def test_a_warning_on_tiny_targets_shows_no_violation_below_tol():
    X, y = saddle(250, 0)
    with pytest.warns(ConvergenceWarning, match=r"did not converge\. .* raise max_iter"):
        jk.SVR(epsilon=0, max_iter=0).fit(X, 1e-6 * y)


def large_ringnorm():
    """Breiman's ringnorm in small units, on which first-order methods circle."""
    random, y = np.random.default_rng(5), np.arange(500) % 2
    wide, shifted = random.normal(0, 2, (500, 20)), random.normal(20**-0.5, 1, (500, 20))
    return 1000 * np.where(y[:, None], wide, shifted), y


@pytest.mark.parametrize(
    ("data", "C"), [(lambda: load_breast_cancer(return_X_y=True), 1e3), (large_ringnorm, 300)]
)
@pytest.mark.parametrize("swapped", [0, 1])
def test_a_linear_fit_on_raw_features_meets_the_optimality_conditions(data, C, swapped):
    X, y = data()
    y = y ^ swapped
    model = jk.SVC(kernel="linear", C=C, max_iter=40).fit(X, y)
    margins, alpha = (2 * y - 1) * (X @ model.coef_[0] + model.intercept_), np.zeros(len(y))
    alpha[model.support_] = np.abs(model.dual_coef_[0])
    assert margins[alpha < C].min() >= 1 - 1e-3
    assert margins[alpha > 0].max() <= 1 + 1e-3
