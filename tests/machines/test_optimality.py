"""The optimality conditions on awkward random problems, recomputed from the fitted attributes."""

import functools

import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk
from jaxkern.solver import host, working_set

TOL = 1e-3
# The first eight problems fit in one working set, and the others need several.
SEEDS = range(16)


@pytest.fixture
def methods(monkeypatch):
    """The methods that estimators have run."""
    reached, run = set(), host.run_method
    monkeypatch.setattr(host, "run_method", lambda *given: reached.add(given[0]) or run(*given))
    return reached


def awkward(seed):
    """Rows with duplicates, a rare class, weights of which some are zero, and a wide range of C."""
    random = np.random.default_rng(seed)
    n_rows = random.integers(180, 256) if seed < 8 else random.integers(1300, 1500)
    X = random.normal(size=(n_rows, 4))
    X[: n_rows // 5] = X[random.integers(n_rows, size=n_rows // 5)]
    target = X[:, 0] * X[:, 1] + 0.3 * random.normal(size=n_rows)
    signs = np.where(target > np.quantile(target, [0.5, 0.9][seed % 2]), 1, -1)
    weights = random.choice([0, 0.1, 1, 5], n_rows, p=[0.2, 0.1, 0.6, 0.1])
    C = np.logspace(-4, 4, 8)[seed % 8]
    return X, target, signs, weights, C, 10 ** random.uniform(-1.5, 0.5)


def recomputed(model, X):
    """Every row's coefficient and value."""
    coef = np.zeros(len(X))
    coef[model.support_] = model.dual_coef_[0]
    return coef, rbf_kernel(X, gamma=model.gamma) @ coef + model.intercept_[0]


def assert_optimal(size, limit, shortfall, tol=TOL):
    """A row falls short only if its coefficient is at the limit, and overshoots only at zero."""
    assert (size >= 0).all()
    assert (size <= limit * (1 + 1e-9)).all()
    assert shortfall[size < limit * (1 - 1e-9)].max(initial=0) <= tol
    assert shortfall[size > 0].min(initial=0) >= -tol


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("seed", SEEDS)
def test_svc(seed, intercept):
    X, _, y, weights, C, gamma = awkward(seed)
    model = jk.SVC(C=C, gamma=gamma, fit_intercept=intercept).fit(X, y, weights)
    coef, values = recomputed(model, X)
    assert_optimal(y * coef, C * weights, 1 - y * values)
    assert (coef.sum() if intercept else model.intercept_[0]) == pytest.approx(0, abs=1e-10 * C)


@pytest.mark.parametrize("seed", SEEDS)
def test_nu_svc(seed):
    X, _, y, weights, _, gamma = awkward(seed)
    nu = 0.8 * 2 * min(weights[y > 0].sum(), weights[y < 0].sum()) / weights.sum()
    coef, values = recomputed(jk.NuSVC(nu=nu, gamma=gamma).fit(X, y, weights), X)
    C = np.abs(coef).sum() / (nu * weights.sum())
    assert_optimal(y * coef, C * weights, 1 - y * values)
    assert coef.sum() == pytest.approx(0, abs=1e-10 * C)


@pytest.mark.parametrize("seed", SEEDS)
def test_svr(seed):
    X, y, _, weights, C, gamma = awkward(seed)
    epsilon = [0.0, 0.1, 0.5][seed % 3]
    coef, values = recomputed(jk.SVR(C=C, gamma=gamma, epsilon=epsilon).fit(X, y, weights), X)
    for side in (1, -1):
        assert_optimal((side * coef).clip(0), C * weights, side * (y - values) - epsilon)
    assert coef.sum() == pytest.approx(0, abs=1e-10 * C)


@pytest.mark.parametrize("seed", SEEDS)
def test_nu_svr(seed):
    X, y, _, weights, C, gamma = awkward(seed)
    coef, values = recomputed(jk.NuSVR(C=C, gamma=gamma, nu=0.2).fit(X, y, weights), X)
    # The tube is as wide as the largest error of a row that is not at its limit.
    epsilon = np.abs(y - values)[np.abs(coef) < C * weights * (1 - 1e-9)].max()
    for side in (1, -1):
        shortfall = side * (y - values) - epsilon
        assert_optimal((side * coef).clip(0), C * weights, shortfall, 2 * TOL)
    # The budget is spent in full unless the tube has closed.
    spare = 1 - np.abs(coef).sum() / (0.2 * C * weights.sum())
    assert spare > -1e-9
    assert spare < 1e-9 or epsilon <= TOL


@pytest.mark.parametrize("seed", SEEDS)
def test_one_class(seed):
    X, _, _, weights, _, gamma = awkward(seed)
    nu = np.logspace(-6, 0, 8)[seed % 8]
    model = jk.OneClassSVM(nu=nu, gamma=gamma).fit(X, sample_weight=weights)
    coef, values = recomputed(model, X)
    assert_optimal(coef, weights, -values, TOL * min(1, nu * weights.sum()))
    assert coef.sum() == pytest.approx(nu * weights.sum())
    assert weights[model.predict(X) < 0].sum() <= nu * weights.sum()


@pytest.mark.parametrize("intercept", [True, False])
def test_the_pure_classifier(intercept):
    fit = jax.jit(functools.partial(jk.fit_svc, intercept=intercept))
    for seed in SEEDS[8:]:
        X, _, y, weights, C, gamma = awkward(seed)
        X, y, weights = X[:1300], y[:1300], weights[:1300]
        model = jax.device_get(fit(jk.RBF(gamma), X, y, C, weights))
        values = rbf_kernel(X, gamma=gamma) @ model.coef + model.intercept
        assert model.converged
        assert_optimal(y * model.coef, C * weights, 1 - y * values)
        assert (model.coef.sum() if intercept else model.intercept) == pytest.approx(
            0, abs=1e-10 * C
        )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="A GPU takes no SMO steps.")
@pytest.mark.parametrize(
    "check",
    [test_svr, test_nu_svr, functools.partial(test_svc, intercept=True)],
    ids=["svr", "nu_svr", "svc"],
)
def test_the_large_problems_reach_every_method(check, methods, monkeypatch):
    monkeypatch.setattr(working_set, "_SMO_STEPS", (0, 10, 10))
    monkeypatch.setattr(host, "_SMO_ROUNDS", 0)
    for seed in SEEDS[8:]:
        check(seed)
    assert methods == {working_set.by_admm, working_set.by_smo, working_set.by_projected_gradient}


@pytest.mark.parametrize("seed", [*range(6), *range(8, 14)])
def test_projected_gradient_alone(seed, methods):
    X, _, y, weights, C, gamma = awkward(seed)
    model = jk.SVC(C=C, gamma=gamma, solver="projected_gradient").fit(X, y, weights)
    coef, values = recomputed(model, X)
    assert_optimal(y * coef, C * weights, 1 - y * values)
    assert methods == {working_set.by_projected_gradient}


def test_a_pure_fit_by_projected_gradient_alone_has_no_factorisation():
    X, _, y, weights, C, gamma = awkward(4)

    def fit(solver):
        return jax.jit(lambda: jk.fit_svc(jk.RBF(gamma), X, y, C, weights, solver=solver))

    model = jax.device_get(fit("projected_gradient")())
    values = rbf_kernel(X, gamma=gamma) @ model.coef + model.intercept
    assert_optimal(y * model.coef, C * weights, 1 - y * values)
    assert "cholesky" not in str(fit("projected_gradient").trace().jaxpr)
    assert "cholesky" in str(fit("auto").trace().jaxpr)


def test_large_C_and_a_wide_kernel():
    X, _, y, *_ = awkward(0)
    coef, values = recomputed(jk.SVC(C=1e5, gamma=1e-3).fit(X, y), X)
    assert_optimal(y * coef, np.full(len(X), 1e5), 1 - y * values)


def test_a_regression_starts_from_its_coefficients():
    X = np.random.default_rng(0).normal(size=(30, 2))
    with jax.enable_x64(True):
        model = jk.fit_svr(jk.Gaussian(1.0), X, X[:, 0], init=np.zeros(30))
        again = jk.fit_svr(jk.Gaussian(1.0), X, X[:, 0], init=np.asarray(model.coef))
    assert model.rounds > 0
    assert again.rounds == 0
    assert again.converged


def test_a_fit_without_an_intercept_far_from_the_origin_takes_few_rounds():
    random = np.random.default_rng(0)
    rows = random.normal(size=(1000, 5))
    y, X = np.sign(rows[:, 0] + random.normal(size=1000)), rows + 300
    model = jk.SVC(kernel="linear", C=3, fit_intercept=False, max_iter=25).fit(X, y)
    # Only at the optimum does the dual objective meet the primal one.
    weights = model.coef_[0]
    primal = weights @ weights / 2 + 3 * np.maximum(0, 1 - y * (X @ weights)).sum()
    assert np.abs(model.dual_coef_).sum() - weights @ weights / 2 == pytest.approx(primal, rel=1e-4)
