"""The implicit derivative against closed forms and finite differences."""

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.machines.duals import NuTube, SoftMargin
from jaxkern.machines.problems import Problem
from jaxkern.operators.matrix import KernelMatrix
from jaxkern.operators.tiled import Tiled
from jaxkern.solver import free_system
from jaxkern.solver.derivative import differentiable
from jaxkern.solver.host import Options

# Every closed-form case has four rows, so that all share one compiled program.
KERNEL_CASES = {
    "two points": ([0, 1, 0, 1], [-1, 1, -1, 1], [1, 1, 0, 0], (1, 1, 0, 10), 2),
    "duplicates": ([0, 1, 0, 1], [-1, 1, -1, 1], [1, 1, 1, 1], (1, 1, 0, 10), 2),
    "both bound": ([-1, 1, 0, 0], [-1, 1, 1, 1], [1, 1, 0, 0], (1, 0, 1, 0.25), 0.5),
    "none free": ([0, 1, 3, 7], [-1, -1, 1, 1], [1, 1, 1, 1], (1, 0, 1, 0.01), 0),
}


@jax.jit
@jax.value_and_grad
def one_value(setting, x, y, weights, at):
    sigma, gaussian, linear, C = setting
    kernel = gaussian * jk.Gaussian(sigma) + linear * jk.Linear()
    return jk.fit_svc(kernel, x[:, None], y, C, weights, tol=1e-10)(at.reshape(1, 1))[0]


@pytest.mark.parametrize(
    ("case", "value", "by_sigma", "by_C"),
    [
        ("two points", 1.197540, 2.01168, 0),
        ("duplicates", 1.197540, 2.01168, 0),
        ("both bound", 0.25, 0, 1),
        ("none free", -0.315, 0, -31.5),
    ],
)
def test_closed_forms(case, value, by_sigma, by_C):
    x, y, weights, setting, at = (np.array(each, float) for each in KERNEL_CASES[case])
    found, gradient = one_value(setting, x, y, weights, at)
    assert found == pytest.approx(value, abs=1e-6)
    assert gradient[0] == pytest.approx(by_sigma, abs=1e-5)
    assert gradient[3] == pytest.approx(by_C, abs=1e-8)


RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40, 3))
Y = np.sign(X[:, 0] * X[:, 1] + 0.3 * RANDOM.normal(size=40))
SHIFT, TILT = RANDOM.normal(size=X.shape), RANDOM.uniform(-1, 1, size=40)
POINT = np.array([0.4, 3.0, 0.0, 0.0])


def decision(point):
    """A decision value by the kernel's width, C, and one direction each in X and the weights."""
    gamma, C, shift, tilt = point
    model = jk.fit_svc(jk.RBF(gamma), X + shift * SHIFT, Y, C, 1 + tilt * TILT, tol=1e-13)
    return model(np.full((1, 3), 0.3))[0]


def differences(function, point, step):
    steps = step * np.eye(len(point))
    return np.array([function(point + e) - function(point - e) for e in steps]) / (2 * step)


def test_forward_mode_and_second_derivatives_match_finite_differences():
    value = jax.jit(decision)
    # Forward over reverse, as in `jax.hessian`, with the gradient kept.
    hessian, gradient = jax.jit(jax.jacfwd(lambda p: (jax.grad(decision)(p),) * 2, has_aux=True))(
        POINT
    )
    expected = differences(value, POINT, 1e-5)
    assert np.abs(expected).min() > 1e-3
    np.testing.assert_allclose(gradient, expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.jacfwd(decision))(POINT), expected, rtol=1e-5)
    second = differences(lambda p: differences(value, p, 1e-4), POINT, 1e-4)
    np.testing.assert_allclose(hessian, second, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("C", [1e-3, 3.0, 1e3], ids=["none free", "some free", "none bound"])
def test_the_tuners_gradient_matches_finite_differences(C):
    held_out = np.arange(40) % 4 == 0
    # Equal classes leave no variable free at a tiny C.
    y = np.where(held_out, Y, np.resize([1.0, 1.0, -1.0, 1.0, -1.0, -1.0, 1.0, -1.0], 40))
    problems, cotangent = [Problem(np.arange(40), y, 1.0 * ~held_out)], TILT * held_out
    point, options = np.array([0.4, C]), Options(tol=1e-11)

    def train(point):
        return SoftMargin(point[1]).train(Tiled(jk.RBF(point[0]), X), problems, options)

    matrix = Tiled(jk.RBF(0.4), X)
    found = SoftMargin(point[1]).pullback(matrix, problems, train(point), [cotangent], options)
    expected = differences(lambda p: cotangent @ train(p)[0].values[:40], point, 1e-5)
    np.testing.assert_allclose(jax.tree.leaves(found), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize(
    ("machine", "iterated"),
    [(SoftMargin(30.0), False), (SoftMargin(30.0), True), (NuTube(3.0, 0.4), False)],
    ids=["factored", "iterated", "two groups"],
)
def test_the_forward_rule_and_its_transpose_agree_on_a_rough_fit(machine, iterated, monkeypatch):
    if iterated:
        monkeypatch.setattr(free_system, "_HOST_CAPACITY", 2)
        monkeypatch.setattr(free_system, "_PURE_CAPACITY", 2)
    # Rows that nearly coincide make the system nearly singular, so the ridge matters.
    rows = np.vstack([X, X + 1e-3 * SHIFT])
    problem = Problem(np.arange(80), np.tile(Y, 2), 1.0 * (np.arange(80) % 4 > 0))
    kernel, machine = jk.RBF(0.4), jax.tree.map(np.float64, machine)
    (fit,) = machine.train(Tiled(kernel, rows), [problem], Options())
    assert fit.violation > 1e-5
    batch = [part[: len(fit.values)] for part in problem.data(rows)]
    cotangent = np.pad(np.tile(TILT, 2), (0, len(fit.values) - 80))

    def total(kernel, machine):
        (X, y, weights), solution = jax.device_put((batch, fit.state.solution))
        moved = differentiable(KernelMatrix.of(kernel, X), machine.dual(y, weights), solution)
        return cotangent @ (moved.outputs + machine.scale_and_intercept(moved.offsets)[1])

    expected = jax.tree.leaves(jax.jit(jax.grad(total, (0, 1)))(kernel, machine))
    found = machine.pullback(Tiled(kernel, rows), [problem], [fit], [cotangent], Options())
    np.testing.assert_allclose(jax.tree.leaves(found), expected, rtol=1e-6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU calls LAPACK.")
@pytest.mark.parametrize("n", [20, 300])
def test_a_batch_of_derivatives_gives_lapack_one_system_at_a_time(n):
    # XLA shares a large batch of factorisations among its CPU threads, which can deadlock them.
    def loss(rows):
        return jk.fit_svc(jk.Gaussian(2.0), rows, (-1.0) ** np.arange(n))(rows + 1).sum()

    program = jax.jit(jax.vmap(jax.grad(loss))).lower(np.zeros((7, n, 2))).as_text()
    calls = [line for line in program.splitlines() if "@lapack_" in line]
    assert calls
    assert not [call for call in calls if "tensor<7x" in call]
