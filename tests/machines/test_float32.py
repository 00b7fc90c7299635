"""Pure functions as most users run them: in float32, and at the default `tol`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import svm

import jaxkern as jk

random = np.random.default_rng(0)
X, NEW = random.normal(size=(300, 5)), random.normal(size=(100, 5))
TARGET = X[:, 0] * X[:, 1] + X[:, 2] + random.normal(size=300)
SIGNS, WANTED = np.sign(TARGET), NEW[:, 0] * NEW[:, 1] + NEW[:, 2]
# The logarithms of gamma and of the machine's own hyperparameter.
POINTS = random.uniform([-3, -1], [0, 2], size=(9, 2))

FITS = {
    "svc": lambda k, X, a, **tol: jk.fit_svc(k, X, SIGNS, C=a, **tol),
    "svr": lambda k, X, a, **tol: jk.fit_svr(k, X, TARGET, C=a, **tol),
    "one class": lambda k, X, a, **tol: jk.fit_one_class(k, X, nu=a / 10, **tol),
    "ridge": lambda k, X, a, **_: jk.fit_ridge(k, X, TARGET, alpha=a),
    # Here `tol` rounds the hinge, so it is part of the function.
    "low-rank svc": lambda k, X, a, **_: jk.fit_svc(k, X, SIGNS, C=a, n_landmarks=40),
}


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("name", FITS)
def test_the_gradient_of_a_held_out_loss(name):
    def loss(point, **tol):
        gamma, own = jnp.exp(point)
        # A copy, since JAX 0.10 would convert one array to the same dtype in both modes.
        return jnp.mean((FITS[name](jk.RBF(gamma), X, own, **tol)(NEW) - WANTED.copy()) ** 2)

    with jax.enable_x64(False):
        gradient = jax.jit(jax.grad(loss))
        found = np.array([gradient(point) for point in POINTS])
    exact = jax.jit(lambda point: loss(point, tol=1e-11))

    def differences(point):
        return [(exact(point + step) - exact(point - step)) / 2e-6 for step in 1e-6 * np.eye(2)]

    def errors(expected):
        return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)

    # The loss has kinks, and a fit to `tol` cannot tell on which side of a near one it is.
    offsets = 0.003 * np.array([[0, 0], [1, 1], [-1, -1], [1, -1], [-1, 1]])
    near = np.array([[differences(point + offset) for point in POINTS] for offset in offsets])
    assert found.dtype == np.float32
    assert np.median(errors(near[0])) < 0.005
    assert errors(found.clip(near.min(axis=0), near.max(axis=0))).max() < 0.02


def test_a_kernel_and_rows_that_a_float32_program_holds_still_serve_in_float64():
    kernel, rows = jk.Gaussian(np.arange(1.0, 6.0)), X[:50].copy()
    with jax.enable_x64(False):
        program = jax.jit(lambda factor: jk.gram(kernel, rows) + jnp.sum(factor * rows))
        program(1.0)
    assert jk.gram(kernel, rows).dtype == np.float64
    expected = svm.SVC(gamma=0.5, tol=1e-6).fit(rows / kernel.sigma, SIGNS[:50]).intercept_
    assert jk.SVC(kernel=kernel).fit(rows, SIGNS[:50]).intercept_ == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize(
    "fit",
    [
        *FITS.values(),
        lambda k, X, a: jk.fit_svr(k, X, TARGET, a, a, init=np.zeros(300)),
        lambda k, X, a: jk.fit_svr(k, X, TARGET, a, a, n_landmarks=5),
        lambda k, X, a: jk.fit_ridge(k, X, TARGET, a, n_landmarks=5),
        lambda k, X, a: jk.fit_svc(k, X, SIGNS, init=jk.fit_svc(k, np.float64(X), SIGNS)),
        lambda k, X, a: lambda new: jk.radius_margin(k, X, SIGNS, a) * new,
    ],
)
def test_a_result_has_the_dtype_of_the_rows_and_not_that_of_the_parameters(fit):
    def values(gamma, own):
        model = fit(jk.RBF(gamma), np.float32(X), own)
        return model(np.float32(NEW))

    assert jax.eval_shape(values, np.float64(0.3), np.float64(2.0)).dtype == np.float32


def test_rows_of_two_dtypes_meet_in_the_wider_one():
    single, kernel = np.float32(X), jk.RBF(0.3)
    found = jax.eval_shape(
        lambda: [
            jk.fit_svc(kernel, single, SIGNS)(NEW),
            jk.fit_svc(kernel, X, SIGNS)(single),
            jk.center_gram(jk.gram(kernel, NEW, single), train=jk.gram(kernel, single)),
        ]
    )
    assert [each.dtype for each in found] == [np.float64] * 3


@pytest.mark.usefixtures("quick_compilation")
def test_a_fit_that_only_just_misses_tol_keeps_its_radius_margin_bound():
    kernel, C = jk.RBF(0.05), 1000.0
    expected = jk.radius_margin(kernel, X, SIGNS, C)
    with jax.enable_x64(False):
        assert jk.fit_svc(kernel, X, SIGNS, C).status == jk.Status.ROUNDING.value
        found = float(jk.radius_margin(kernel, X, SIGNS, C))
    assert found == pytest.approx(float(expected), rel=0.005)


@pytest.mark.parametrize(
    "stamps", [1_700_000_000_000 + 1000 * np.arange(60), 1.7e9 + np.arange(60)]
)
def test_rows_that_float32_would_merge_are_refused(stamps):
    with jax.enable_x64(False), pytest.raises(ValueError, match="Subtract their mean"):
        jk.fit_svc(jk.Gaussian(), stamps[:, None], np.repeat([-1, 1], 30))
