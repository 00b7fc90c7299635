"""The two drivers against LIBSVM and against the optimality conditions, recomputed in NumPy."""

import jax
import numpy as np
import pytest
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.threads import in_threads
from jaxkern.solver import admm, free_system, host
from jaxkern.solver.dual import Dual
from jaxkern.solver.free_system import FreeSystem
from jaxkern.solver.projection import Bracket, project, repair
from jaxkern.solver.smo import smo
from jaxkern.solver.working_set import Growth, Progress


def noisy_xor(n, seed=0, noise=0.3):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, 3))
    return X, np.sign(X[:, 0] * X[:, 1] + noise * random.normal(size=n))


def soft_margin(y, C):
    return Dual(y, np.minimum(0, C * y), np.maximum(0, C * y), np.zeros(1))


def true_violation(K, dual, variables):
    neg_grad = dual.linear - K @ variables
    return neg_grad[variables < dual.upper].max() - neg_grad[variables > dual.lower].min()


def batched(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)


def solve(X, dual, kernel, start=None, tol=1e-3, **options):
    matrix = Tiled(kernel if isinstance(kernel, jk.Kernel) else jk.RBF(kernel), X)
    given = batched((dual, np.zeros(len(dual)) if start is None else start, tol))
    return jax.tree.map(lambda leaf: leaf[0], host.solve(matrix, *given, host.Options(**options)))


@pytest.mark.parametrize(
    ("C", "gamma", "tol"),
    [(1e-3, 0.3, 1e-3), (1, 0.3, 1e-9), (1e4, 0.3, 1e-3), (1e5, 1e-3, 1e-3), (100, 5.0, 1e-3)],
)
@pytest.mark.parametrize("n_rows", [768, 1600], ids=["whole", "working sets"])
def test_the_conditions_hold_in_float64(n_rows, C, gamma, tol):
    X, y = noisy_xor(n_rows)
    X[:40], y[20:40] = X[40:80], -y[60:80]
    dual, K = soft_margin(y, C), rbf_kernel(X, gamma=gamma)
    found = solve(X, dual, gamma, tol=tol)
    variables = found.variables
    assert found.status == jk.Status.CONVERGED
    assert true_violation(K, dual, variables) <= tol
    assert (dual.lower <= variables).all()
    assert (variables <= dual.upper).all()
    assert abs(variables.sum()) <= 1e-12 * np.abs(variables).sum()
    slacks = np.maximum(0, 1 - y * (K @ variables + found.offsets[0]))
    gap = variables @ K @ variables + C * slacks.sum() - y @ variables
    assert found.gap == pytest.approx(gap, abs=1e-8 * (y @ variables))


def test_a_warm_start_at_the_solution_takes_no_round():
    X, y = noisy_xor(768)
    first = solve(X, soft_margin(y, 10.0), 0.3)
    assert first.rounds > 0
    assert solve(X, soft_margin(y, 10.0), 0.3, first.variables).rounds == 0


def test_running_out_of_rounds_is_reported():
    X, y = noisy_xor(1600)
    found = solve(X, soft_margin(y, 10.0), 0.3, max_rounds=2)
    assert (found.status, found.rounds) == (jk.Status.MAX_ITER, 2)


@pytest.mark.parametrize("n_rows", [768, 1600], ids=["whole", "working sets"])
def test_a_problem_without_a_solution_ends_quickly(n_rows):
    X, y = noisy_xor(n_rows)
    X[0], y[0] = X[1], -y[1]
    dual = Dual(y, np.where(y > 0, 0, -np.inf), np.where(y > 0, np.inf, 0), np.zeros(1))
    found = solve(X, dual, 0.3)
    assert found.status == jk.Status.ROUNDING
    assert found.rounds < 300


@pytest.mark.parametrize("seed", range(10))
def test_projection_and_repair_are_feasible_and_the_projection_is_nearest(seed):
    random = np.random.default_rng(seed)
    lower, upper = -random.exponential(size=30), random.exponential(size=30)
    lower[:3], upper[2:5], lower[5:8], upper[5:8] = -np.inf, np.inf, 0, 0
    second = random.random(30) < 0.5
    dual = Dual(np.zeros(30), lower, upper, random.normal(size=2), second)
    anchor, feasible = repair(dual, 3 * random.normal(size=30))
    point, rate = 3 * random.normal(size=30), random.exponential(size=30)
    nearest = np.asarray(jax.jit(project)(dual, point, rate, anchor, Bracket.near(np.zeros(2)))[0])
    assert feasible
    for each in (anchor, nearest):
        np.testing.assert_allclose([each[~second].sum(), each[second].sum()], dual.totals)
        assert ((lower <= each) & (each <= upper)).all()
    for group in (second, ~second):
        neg_grad = (point - nearest) / rate
        assert (
            neg_grad[group & (nearest < upper)].max()
            <= neg_grad[group & (nearest > lower)].min() + 1e-12
        )


def test_a_sum_that_the_box_cannot_reach_is_infeasible():
    assert not repair(Dual(np.zeros(2), np.zeros(2), np.ones(2), np.array([3.0])), np.zeros(2))[1]


@pytest.mark.parametrize("capacity", [768, 0], ids=["factored", "iterated"])
def test_the_free_system_equals_the_bordered_one(capacity, monkeypatch):
    monkeypatch.setattr(free_system, "_HOST_CAPACITY", capacity)
    X, y = noisy_xor(768)
    chosen = np.random.default_rng(0).random(768) < 0.4
    system = FreeSystem.of(Tiled(jk.RBF(0.3), X), *batched((soft_margin(y, 1.0), chosen)))
    found = system.expand(system.solve(system.reduce(y[None]), *batched((0.1, 1e-12))))[0]
    size = chosen.sum()
    bordered = np.ones((size + 1, size + 1))
    bordered[:-1, :-1], bordered[-1, -1] = rbf_kernel(X[chosen], gamma=0.3) + 0.1 * np.eye(size), 0
    expected = np.linalg.solve(bordered, np.append(y[chosen], 0))[:-1]
    np.testing.assert_allclose(found[chosen], expected, atol=1e-7)
    assert not found[~chosen].any()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The sizes are a CPU's.")
def test_working_sets_grow_only_when_progress_is_slow_with_many_free_variables():
    def size_after(*steps, curvature=1e-3):
        growth = Growth(tol=1e-3, first=512)
        for count, step in enumerate([(2.0, 0, 1000), *steps]):
            growth.observe(Progress(16 * count, *step, curvature))
        return growth.size

    assert size_after((1.0, 700, 1000)) == 1024
    assert size_after((1.0, 1500, 1500)) == 2048
    assert size_after((0.01, 700, 1000)) == size_after((1.0, 50, 1000)) == 512
    assert size_after((1.0, 700, 4000)) == size_after((1.0, 700, 1000), curvature=0.5) == 512
    assert size_after((1.0, 1500, 1500), (0.5, 500, 1500)) == 1024


@pytest.mark.parametrize("groups", [1, 2])
def test_smo_solves_a_working_set(groups):
    steps = jax.jit(smo)
    for seed in range(5):
        X, y = noisy_xor(100, seed)
        K, random = rbf_kernel(X, gamma=0.3), np.random.default_rng(seed)
        second = random.random(100) < 0.5 if groups == 2 else np.zeros(100, bool)
        box = soft_margin(y, 10.0 ** random.uniform(0, 3, 100) * (random.random(100) < 0.9))
        dual = Dual(y, box.lower, box.upper, np.zeros(groups), second if groups == 2 else None)
        arguments = (np.float32(K), 7.0, dual, np.zeros(100), y, 0.01)
        found, count = jax.device_get(steps(*arguments, 10**6))
        assert 0 < count < 10**6
        assert ((dual.lower <= found) & (found <= dual.upper)).all()
        neg_grad = y - K @ found
        for group in [~second, second][:groups]:
            assert abs(found[group].sum()) < 1e-9
            rising, falling = group & (found < dual.upper), group & (found > dual.lower)
            assert neg_grad[rising].max() - neg_grad[falling].min() < 0.01
        assert not steps(*arguments, 0)[0].any()


@pytest.mark.parametrize("size", [7, 37])
def test_the_inverse_by_halves_solves_a_badly_conditioned_system(size, monkeypatch):
    monkeypatch.setattr(admm, "_TILE", 10)
    X, y = noisy_xor(size)
    K = rbf_kernel(X, gamma=0.01) + 1e-8 * np.eye(size)
    solve = jax.jit(lambda K: admm.inverse_of(K)(y))
    expected = np.linalg.solve(K, y)
    np.testing.assert_allclose(solve(K), expected, atol=1e-5 * np.abs(expected).max())
    assert np.isnan(solve(K - 0.5 * np.eye(size))).any()


def test_a_kernel_whose_float32_values_mislead_a_round_is_still_solved():
    # So far from zero, float32 rounds each feature to a quarter.
    X, y = noisy_xor(1600)
    kernel = jk.Function(lambda _, x, z: jax.numpy.exp(-0.3 * ((x - z) ** 2).sum()), 1.0)
    dual = soft_margin(y, 1e3)
    found = solve(X + 3e6, dual, kernel, max_rounds=200)
    assert found.status == jk.Status.CONVERGED
    assert true_violation(rbf_kernel(X, gamma=0.3), dual, found.variables) <= 1e-3


@pytest.mark.parametrize(
    ("scale", "shift", "C"),
    [(1, 300, np.inf), (1, 300, 1e12), (1e10, 0, 1e-20), (1e-20, 0, 1e40)],
    ids=["hard and far", "almost hard", "huge values", "tiny values"],
)
@pytest.mark.parametrize("n_rows", [768, 1600], ids=["whole", "working sets"])
def test_a_linear_fit_does_not_depend_on_the_range_of_float32(n_rows, scale, shift, C):
    X = noisy_xor(n_rows)[0]
    y = np.sign(X[:, 0])
    X[:, 0] += 0.05 * y
    expected = svm.SVC(kernel="linear", C=min(C * scale**2, 1e6), tol=1e-6).fit(X, y)
    model = jk.SVC(kernel="linear", C=C, max_iter=100).fit(scale * X + shift, y)
    found = model.decision_function(scale * X + shift)
    np.testing.assert_allclose(found, expected.decision_function(X), rtol=0.005, atol=0.005)


@pytest.mark.parametrize("n_rows", [768, 1600], ids=["whole", "working sets"])
def test_one_row_with_enormous_kernel_values_does_not_blur_the_others(n_rows):
    X, y = noisy_xor(n_rows)
    cubic = {"kernel": "poly", "gamma": 1.0, "coef0": 1.0}
    expected = svm.SVC(**cubic, tol=1e-6).fit(X[1:], y[1:])
    X[0] *= 1e4
    # On its own side of the boundary, the far row is no support vector.
    y[0] = expected.predict(X[:1])[0]
    found = jk.SVC(**cubic).fit(X, y).decision_function(X[1:])
    np.testing.assert_allclose(found, expected.decision_function(X[1:]), rtol=0.01, atol=0.01)


def test_threads_keep_order_and_float64_and_pass_on_errors():
    assert in_threads(lambda i: (i, jax.config.jax_enable_x64), range(3), 2) == [
        (i, True) for i in range(3)
    ]
    with pytest.raises(ZeroDivisionError):
        in_threads(lambda i: 1 / i, range(3), 2)


def test_the_pure_driver_matches_libsvm_for_a_batch_of_settings():
    X, y = noisy_xor(300)
    settings = np.array([[0.3, 0.1], [0.3, 1e3], [2.0, 1.0]])

    def fit(setting):
        model = jk.fit_svc(jk.RBF(setting[0]), X, y, C=setting[1], tol=1e-8)
        return model(X), model.converged

    values, converged = jax.jit(jax.vmap(fit))(settings)
    assert converged.all()
    for found, (gamma, C) in zip(values, settings, strict=True):
        expected = svm.SVC(C=C, gamma=gamma, tol=1e-8).fit(X, y).decision_function(X)
        # LIBSVM's float32 kernel values put an error on its side that grows with C.
        np.testing.assert_allclose(found, expected, atol=1e-5 + 1e-5 * C)


def test_float32_is_followed_and_its_limits_are_reported():
    X, y = noisy_xor(300)
    fit = jax.jit(lambda C, rounds: jk.fit_svc(jk.RBF(0.3), np.float32(X), y, C, max_iter=rounds))
    with jax.enable_x64(False):
        easy, hard, short, wrong = fit(1.0, 999), fit(1e5, 999), fit(1.0, 0), fit(-1.0, 999)
    assert easy.coef.dtype == np.float32
    assert easy.converged
    coef = np.asarray(easy.coef, float)
    assert true_violation(rbf_kernel(X, gamma=0.3), soft_margin(y, 1.0), coef) <= 1e-3
    assert hard.status == jk.Status.ROUNDING
    assert short.status == jk.Status.MAX_ITER
    assert wrong.status == jk.Status.INFEASIBLE
    assert np.isnan(wrong.intercept)


def test_threads_and_their_caller_share_compiled_programs():
    traces = []
    program = jax.jit(lambda x: traces.append(x) or x + 1)
    in_threads(program, [1.0], 1)
    in_threads(program, [1.0, 2.0], 2)
    assert len(traces) == 1
