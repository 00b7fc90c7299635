"""The fit whose time is linear in the rows, against closed forms and against the exact fit."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge

import jaxkern as jk
from jaxkern.estimators import process

random = np.random.default_rng(0)
X, NEW = random.uniform(-3, 3, (2600, 2)), random.uniform(-3, 3, (200, 2))
WEIGHTS = random.integers(0, 4, 2600)


def wave(X):
    return np.sin(3 * X[:, 0]) * np.cos(4 * X[:, 1]) + X[:, 0] / 2


NUMBERS = wave(X) + 0.1 * random.normal(size=2600)
LABELS = 3 * wave(X) + random.logistic(size=2600) > 0.5
ROUGH = jk.Matern(0.5, nu=1.5)


def ridge(solver="local", **arguments):
    return jk.KernelRidge(**{"alpha": 0.03, "kernel": ROUGH} | arguments, solver=solver)


def logistic(solver="local", **arguments):
    return jk.KernelLogistic(**{"C": 5, "kernel": ROUGH} | arguments, solver=solver)


def with_deviations(model, rows):
    method = model.predict if isinstance(model, jk.KernelRidge) else model.decision_function
    return method(rows, return_std=True)


both = pytest.mark.parametrize(
    ("kind", "y"), [(ridge, NUMBERS), (logistic, LABELS)], ids=["ridge", "logistic"]
)


@pytest.mark.parametrize("alpha", [30.0, [30.0, 3000.0]])
def test_with_a_linear_kernel_it_is_bayesian_linear_regression(alpha):
    y = np.column_stack([NUMBERS, 100 * X[:, 1] - NUMBERS])
    model = ridge(kernel="linear", alpha=alpha).fit(X, y, WEIGHTS)
    theirs = Ridge(np.array(alpha * np.ones(2)), fit_intercept=False).fit(X, y, WEIGHTS)
    (mean, deviations), left_out = model.predict(X, return_std=True), model.left_out()
    assert_allclose(mean, theirs.predict(X), atol=1e-5)
    for k, own in enumerate(theirs.alpha):
        shares = np.diag(X @ np.linalg.solve(X.T * WEIGHTS @ X + own * np.eye(2), X.T))
        errors = y[:, k] - mean[:, k]
        noise, rest = WEIGHTS @ (y[:, k] * errors) / WEIGHTS.sum(), 1 - WEIGHTS * shares
        assert model.noise_variance_[k] == pytest.approx(noise, rel=1e-5)
        assert_allclose(deviations[:, k] ** 2, noise * shares, rtol=1e-4)
        assert_allclose(left_out[0][:, k], y[:, k] - errors / rest, atol=1e-5)
        assert_allclose(left_out[1][:, k] ** 2, noise * shares / rest, rtol=1e-4)


@pytest.mark.parametrize("intercept", [True, False])
def test_with_a_linear_kernel_it_is_logistic_regression_for_each_class(intercept):
    y = np.digitize(NUMBERS, [0, 1.5])
    model = logistic(kernel="linear", fit_intercept=intercept).fit(X, y, WEIGHTS)
    for k, values in enumerate(model.decision_function(NEW).T):
        theirs = LogisticRegression(C=5, fit_intercept=intercept, tol=1e-10).fit(X, y == k, WEIGHTS)
        assert_allclose(expit(values), theirs.predict_proba(NEW)[:, 1], atol=1e-4)


@both
def test_means_deviations_and_left_out_values_are_near_the_exact_ones(kind, y):
    local, exact = (kind(solver).fit(X, y) for solver in ("local", "exact"))
    for results in (lambda model: with_deviations(model, NEW), lambda model: model.left_out()):
        (mean, deviations), expected = results(local), results(exact)
        assert np.mean(((mean - expected[0]) / expected[1]) ** 2) < 1e-3
        assert np.mean((deviations / expected[1] - 1) ** 2) < 1e-4


@pytest.mark.parametrize("solver", ["local", "exact"])
def test_a_left_out_value_ignores_its_own_target_and_predicts_like_a_refit(solver):
    model, chosen = ridge(solver, kernel=jk.Gaussian(0.3)), np.arange(2600) == 5
    (means, deviations), noise = model.fit(X, NUMBERS).left_out(), model.noise_variance_
    assert model.fit(X, NUMBERS + 100 * chosen).left_out()[0][5] == pytest.approx(
        means[5], abs=1e-6
    )
    mean, deviation = model.fit(X, NUMBERS, ~chosen).predict(X[chosen], return_std=True)
    assert means[5] == pytest.approx(mean[0], abs=deviation[0] / 20)
    assert deviations[5] ** 2 / noise == pytest.approx(
        deviation[0] ** 2 / model.noise_variance_, rel=0.02
    )


@both
def test_it_saves_whole_and_predicts_each_row_alike_in_any_batch(kind, y, tmp_path):
    model = kind(kernel=ROUGH + jk.Linear().on([0])).fit(X, y)
    expected = with_deviations(model, NEW)
    jk.save(model, tmp_path / "model.jk")
    for twin in (jk.load(tmp_path / "model.jk"), pickle.loads(pickle.dumps(model))):
        assert_allclose(with_deviations(twin, NEW), expected)
    assert_allclose(
        np.hstack([with_deviations(model, [row]) for row in NEW[:3]]),
        np.array(expected)[:, :3],
        atol=1e-6,
    )
    parts = jk.contributions(model, NEW)
    assert_allclose(parts.values.sum(axis=1) + parts.intercept, expected[0], atol=1e-6)
    assert sum(jk.relevance(model).values()) == pytest.approx(1)
    with pytest.raises(AttributeError, match="solver='exact'"):
        _ = model.model_


@both
def test_another_number_of_rows_or_threads_compiles_nothing(kind, y, caplog):
    expected = kind().fit(X, y).predict(NEW)
    with jax.log_compiles(True):
        kind(n_jobs=1).fit(X[:700], y[:700])
        assert_allclose(kind(n_jobs=1).fit(X, y).predict(NEW), expected)
    assert "Compiling" not in caplog.text


def test_many_rows_are_fitted_locally_by_default():
    rows = random.uniform(-3, 3, (26_000, 2))
    # The third class is so rare that most cells lack it.
    rare = np.argsort(np.linalg.norm(rows - 1, axis=1))[:8]
    y = np.where(np.isin(np.arange(26_000), rare), 2, wave(rows) > 0)
    model = jk.KernelLogistic(kernel=ROUGH, C=30).fit(rows, y)
    assert not hasattr(model, "dual_coef_")
    assert model.score(NEW, wave(NEW) > 0) > 0.97
    assert model.predict_proba([[1, 1]])[0, 2] > 0.1
    assert hasattr(model.fit(X, LABELS), "dual_coef_")


def test_the_default_stays_exact_or_warns_where_far_rows_matter(monkeypatch):
    """Each of two columns of ids has an effect, so a row has two unrelated sets of neighbours."""
    monkeypatch.setattr(process, "_EXACT_ROWS", 1000)
    ids = random.integers(600, size=(2600, 2))
    model = ridge("auto", kernel=jk.Hamming(20.0).on([0]) + jk.Hamming(20.0).on([1]))
    assert hasattr(model.fit(ids, NUMBERS), "dual_coef_")
    assert not hasattr(ridge("auto").fit(X, NUMBERS), "dual_coef_")
    monkeypatch.setattr(process, "_EXACT_IF_NEEDED", 2000)
    with pytest.warns(UserWarning, match="solver='exact'"):
        model.fit(ids, NUMBERS)


@pytest.mark.parametrize("wild", [99999999, -1e13])
def test_wild_values_spoil_no_other_row(wild):
    rows = np.where(np.arange(2600)[:, None] % 500 == [0, -1], wild, X)
    errors = [ridge().fit(each, NUMBERS).predict(NEW) - wave(NEW) for each in (X, rows)]
    assert errors[1].std() < 1.05 * errors[0].std()


def test_a_huge_row_among_the_landmarks_does_not_drown_the_others():
    rows = np.column_stack([X, 1e7 * (np.arange(2600) % 100 == 0)])
    found = ridge(kernel="linear", alpha=1e4).fit(rows, NUMBERS).predict(rows[1:100])
    expected = Ridge(1e4, fit_intercept=False, solver="svd").fit(rows, NUMBERS).predict(rows[1:100])
    assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("alpha", [1e-4, 1e-8])
def test_copies_and_tiny_noise(alpha):
    rows = np.tile(X[:1300], (2, 1))
    model = ridge(kernel=jk.Gaussian(0.6), alpha=alpha).fit(rows, wave(rows))
    assert np.median(np.abs(model.predict(NEW) - wave(NEW))) < 10 * alpha**0.75 + 1e-5


def test_strings_that_are_longer_than_in_training():
    words = ["".join(random.choice(list("ACGT"), 8)) for _ in range(500)]
    model = ridge(kernel=jk.Spectrum(1), alpha=1e-3).fit(words, [word.count("A") for word in words])
    mean, deviation = model.predict(["A" * 10 + "CG"], return_std=True)
    assert mean == pytest.approx(10, abs=1e-3)
    assert deviation < 0.01


def test_what_it_cannot_fit_is_named():
    indefinite = jk.Function(lambda _, x, z: -x @ z)
    with pytest.raises(ValueError, match="indefinite"):
        ridge(kernel=indefinite).fit(X, NUMBERS)
    for arguments in [{"alpha": 0}, {"kernel": "sigmoid"}, {"n_landmarks": 9}]:
        with pytest.raises(ValueError, match="solver='local' needs"):
            ridge(**arguments).fit(X, NUMBERS)
    with pytest.raises(ValueError, match="solver must be"):
        logistic("lbfgs").fit(X, LABELS)
