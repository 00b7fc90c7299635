"""Every machine's derivative against central differences of tightly solved fits."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.machines.duals import EpsilonTube, NuMargin, NuTube, OneClass, SoftMargin
from jaxkern.machines.problems import Problem
from jaxkern.machines.radius import enclosing_balls
from jaxkern.machines.ridge import Ridge
from jaxkern.operators.tiled import Tiled
from jaxkern.solver.host import Options

pytestmark = pytest.mark.usefixtures("quick_compilation")

random = np.random.default_rng(0)
X = random.normal(size=(40, 4))
TARGET = np.sin(X[:, 0]) + X[:, 1] + 0.5 * random.normal(size=40)
SIGNS = np.sign(TARGET)
WEIGHTS = random.uniform(0.5, 2, 40) * (np.arange(40) >= 5)
TIGHT, STEP = Options(1e-11), 1e-6


def problem_of(machine):
    return Problem(np.arange(40), SIGNS if machine.classifies else TARGET, WEIGHTS)


def differences(function, gamma, machine):
    """The derivatives of `function(kernel, machine)` in gamma and each of the machine's leaves."""

    def moved(name, step):
        changes = {} if name == "gamma" else {name: getattr(machine, name) + step}
        kernel = jk.RBF(gamma + step * (name == "gamma"))
        return function(kernel, dataclasses.replace(machine, **changes))

    return [
        (moved(n, STEP) - moved(n, -STEP)) / (2 * STEP) for n in ["gamma", *machine.hyperparameters]
    ]


@pytest.mark.parametrize(
    "machine",
    [
        SoftMargin(2.0),
        SoftMargin(2.0, intercept=False),
        NuMargin(0.5),
        EpsilonTube(2.0, 0.2),
        NuTube(2.0, 0.4),
        OneClass(0.3),
        Ridge(0.3),
    ],
    ids=lambda machine: type(machine).__name__,
)
def test_the_tuners_gradient(machine):
    machine = jax.tree.map(np.float64, machine)
    whole = problem_of(machine)
    # Two folds of one problem, and a problem on other rows, share the matrix and one gradient.
    other = whole._replace(weights=WEIGHTS[::-1]), Problem(*(part[:1:-1] for part in whole))
    problems, cotangents = [whole, *other], np.random.default_rng(1).normal(size=(3, 9))

    def total(kernel, machine):
        fits = machine.train(Tiled(kernel, X), problems, TIGHT)
        return np.sum(cotangents * [fit.values[:9] for fit in fits])

    matrix = Tiled(jk.RBF(0.3), X)
    fits = machine.train(matrix, problems, TIGHT)
    by_kernel, by_machine = machine.pullback(matrix, problems, fits, cotangents, TIGHT)
    expected = differences(total, 0.3, machine)
    found = [by_kernel.gamma, *(getattr(by_machine, name) for name in machine.hyperparameters)]
    np.testing.assert_allclose(found, expected, rtol=2e-4)


PURE = {
    "svr": lambda k, X, y, w, a: jk.fit_svr(k, X, y, C=5 * a, epsilon=a / 2, weights=w, tol=1e-11),
    "one_class": lambda k, X, y, w, a: jk.fit_one_class(k, X, nu=a, weights=w, tol=1e-11),
    "ridge": lambda k, X, y, w, a: jk.fit_ridge(k, X, y, alpha=a, weights=w),
}


@pytest.mark.parametrize(
    ("name", "estimator"),
    [
        ("svr", lambda a: jk.SVR(C=5 * a, epsilon=a / 2, tol=1e-11)),
        ("one_class", lambda a: jk.OneClassSVM(nu=a, tol=1e-11)),
        ("ridge", lambda a: jk.KernelRidge(alpha=a)),
    ],
)
def test_a_pure_fit_has_the_estimators_value_and_the_right_gradient(name, estimator):
    new = X[:1] + 0.1

    def by_estimator(gamma, X, y, weights, a):
        model = estimator(a).set_params(kernel=jk.RBF(gamma)).fit(X, y, weights)
        return getattr(model, "decision_function", model.predict)(new)[0]

    # Ridge is smooth at a weight of zero, where a step can only go up.
    weights = WEIGHTS if name == "ridge" else WEIGHTS + 0.5
    point = (0.3, X, TARGET, weights, 0.4)

    def pure(at):
        model = PURE[name](jk.RBF(at[0]), *at[1:])
        return model(new)[0], model

    (value, model), gradient = jax.jit(jax.value_and_grad(pure, has_aux=True))(point)
    if name == "ridge":
        parts = jk.contributions(model, new)
        assert parts.values.sum() + parts.intercept == pytest.approx(value)
    else:
        twin = estimator(0.4).set_params(gamma=0.3).fit(X, TARGET, weights)
        assert jk.diagnose(model).primal == pytest.approx(jk.diagnose(twin).primal)
    assert value == pytest.approx(by_estimator(*point), abs=1e-8)
    for i, part in enumerate(point):
        direction = np.random.default_rng(i).uniform(size=np.shape(part))
        at = [
            by_estimator(*point[:i], part + steps * STEP * direction, *point[i + 1 :])
            for steps in range(3)
        ]
        expected = (4 * at[1] - 3 * at[0] - at[2]) / (2 * STEP)
        assert np.sum(gradient[i] * direction) == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_leave_one_out_equals_refits_and_has_their_gradient():
    machine = Ridge(np.float64(0.3))
    batch, rows = problem_of(machine).data(X), [5, 6, 20]

    def by_refits(kernel, machine):
        without = [batch._replace(weights=batch.weights * (np.arange(256) != i)) for i in rows]
        fits = [machine.train_one(kernel, each, TIGHT) for each in without]
        return sum(fit.values[i] for fit, i in zip(fits, rows, strict=True))

    closed = jax.value_and_grad(
        lambda k, m: m.leave_one_out(k, batch)[np.array(rows)].sum(), (0, 1)
    )
    value, (by_kernel, by_machine) = jax.jit(closed)(jk.RBF(0.3), machine)
    assert value == pytest.approx(by_refits(jk.RBF(0.3), machine), rel=1e-10)
    expected = differences(by_refits, 0.3, machine)
    np.testing.assert_allclose([by_kernel.gamma, by_machine.alpha], expected, rtol=1e-6)


def test_the_radius_margin_bound_and_its_gradient():
    machine = SoftMargin(np.float64(2.0))

    def from_diagnosis(kernel, machine):
        model = jk.SVC(kernel=kernel, C=machine.C, tol=1e-11).fit(X, SIGNS, WEIGHTS)
        (ball,) = enclosing_balls(Tiled(kernel, X), [problem_of(machine)], TIGHT)
        radius = 1 - ball.coef @ ball.state.solution.outputs
        return 4 * (radius + 1 / machine.C) * 2 * jk.diagnose(model).primal / WEIGHTS.sum()

    pure = jax.value_and_grad(lambda k, C: jk.radius_margin(k, X, SIGNS, C, WEIGHTS, 1e-11), (0, 1))
    value, (by_kernel, by_C) = jax.jit(pure)(jk.RBF(0.3), 2.0)
    assert value == pytest.approx(from_diagnosis(jk.RBF(0.3), machine), rel=1e-8)
    expected = differences(from_diagnosis, 0.3, machine)
    np.testing.assert_allclose([by_kernel.gamma, by_C], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: jk.fit_svr(jk.RBF(1.0), X, TARGET, epsilon=-1), "epsilon must be"),
        (lambda: jk.fit_svr(jk.RBF(1.0), X, TARGET[1:]), "one entry for each of the 40 rows"),
        (lambda: jk.fit_one_class(jk.RBF(1.0), X, nu=1.5), "nu must be above 0 and at most 1"),
        (lambda: jk.fit_ridge(jk.RBF(1.0), X, TARGET * np.nan), "y contains NaN"),
        (lambda: jk.fit_ridge(jk.Multiquadric(), X, TARGET), "without an intercept"),
        (lambda: jk.fit_ridge(jk.RBF(1.0), np.zeros((70_000, 1)), np.zeros(70_000)), "at most"),
    ],
)
def test_bad_arguments(fit, message):
    with pytest.raises(ValueError, match=message):
        fit()
