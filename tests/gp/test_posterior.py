"""The pure Gaussian processes against scikit-learn's, against refits and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from scipy.stats import poisson
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor, kernels

import jaxkern as jk
from jaxkern.gp.likelihoods import Likelihood
from jaxkern.machines.arguments import training_data
from jaxkern.machines.posterior import fit_posterior

pytestmark = pytest.mark.usefixtures("quick_compilation")

random = np.random.default_rng(0)
X, NEW = random.normal(size=(40, 2)), random.normal(size=(7, 2))
NUMBERS = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * random.normal(size=40)
LABELS = np.sign(NUMBERS)
LENGTHS = np.array([0.8, 1.5])
KERNEL, THEIRS = 3.0 * jk.Gaussian(LENGTHS), 3.0 * kernels.RBF(LENGTHS)


def regression(kernel, X, y, weights=None):
    return jk.fit_gp(kernel, X, y, 0.1, weights)


both = pytest.mark.parametrize(
    ("fit", "y"), [(regression, NUMBERS), (jk.fit_logistic, LABELS)], ids=["normal", "logistic"]
)


def results(posterior):
    return posterior(NEW), posterior.variance(NEW), posterior.log_evidence


def assert_all_close(found, expected, tol=1e-7):
    for one, other in zip(found, expected, strict=True):
        assert_allclose(one, other, rtol=tol, atol=tol)


@pytest.mark.parametrize("size", [40, 600])
def test_regression_is_scikit_learns(size):
    rows = np.random.default_rng(1).normal(size=(size, 2))
    y = np.sin(rows[:, 0])
    theirs = GaussianProcessRegressor(THEIRS + kernels.WhiteKernel(0.1), alpha=0, optimizer=None)
    mean, deviation = theirs.fit(rows, y).predict(NEW, return_std=True)
    evidence, gradient = theirs.log_marginal_likelihood(theirs.kernel_.theta, eval_gradient=True)
    assert_all_close(results(regression(KERNEL, rows, y)), [mean, deviation**2 - 0.1, evidence])

    def log_evidence(logs):
        values = jnp.exp(logs)
        return jk.fit_gp(values[0] * jk.Gaussian(values[1:3]), rows, y, values[3]).log_evidence

    assert_allclose(jax.grad(log_evidence)(theirs.kernel_.theta), gradient, rtol=1e-7)


@pytest.mark.parametrize("amplitude", [3.0, 1e5])
def test_classification_is_scikit_learns(amplitude):
    theirs = GaussianProcessClassifier(amplitude * kernels.RBF(LENGTHS), optimizer=None)
    inner = theirs.fit(X, LABELS).base_estimator_
    cross = inner.kernel_(X, NEW)
    half = solve_triangular(inner.L_, inner.W_sr_[:, None] * cross, lower=True)
    evidence, gradient = theirs.log_marginal_likelihood(inner.kernel_.theta, eval_gradient=True)
    expected = cross.T @ (inner.y_train_ - inner.pi_), amplitude - (half**2).sum(axis=0), evidence
    posterior = jk.fit_logistic(amplitude * jk.Gaussian(LENGTHS), X, LABELS)
    assert posterior.converged
    assert_all_close(results(posterior), expected, 1e-4)

    def log_evidence(logs):
        values = jnp.exp(logs)
        return jk.fit_logistic(values[0] * jk.Gaussian(values[1:]), X, LABELS).log_evidence

    assert_allclose(jax.grad(log_evidence)(inner.kernel_.theta), gradient, rtol=1e-4)


@pytest.mark.parametrize("amplitude", [3e4, 1e7])
@pytest.mark.parametrize("weight", [1.0, 1e-6])
def test_separable_labels_reach_the_mode(amplitude, weight):
    y, K = np.sign(X[:, 0]), amplitude * kernels.RBF(1.0)(X)
    values = np.zeros(40)
    for _ in range(500):
        roots = np.sqrt(expit(values) * expit(-values))
        B, b = np.eye(40) + np.outer(roots, roots) * K, roots**2 * values + y * expit(-y * values)
        coef = b - roots * np.linalg.solve(B, roots * (K @ b))
        values += (K @ coef - values) / 10
    expected = log_expit(y * values).sum() - coef @ values / 2 - np.linalg.slogdet(B)[1] / 2
    for x64, tol in [(True, 1e-5), (False, 0.05)]:
        with jax.enable_x64(x64):
            found = jk.fit_logistic(
                amplitude / weight * jk.Gaussian(1.0), X, y, np.full(40, weight)
            )
            assert found.converged
            assert_allclose(found(X), values, atol=100 * tol)
            assert weight < 1 or found.log_evidence == pytest.approx(expected, abs=tol)


@both
def test_left_out_values_are_those_of_refits(fit, y):
    def without(row):
        posterior = fit(KERNEL, X, y, 1.0 * (jnp.arange(40) != row).astype(float))
        return posterior(X)[row], posterior.variance(X)[row]

    found, expected = fit(KERNEL, X, y).left_out(), jax.vmap(without)(jnp.arange(40))
    # For labels it is one Newton step, which covers most of the way from the fit to all rows.
    moved = np.abs(fit(KERNEL, X, y)(X) - expected[0]).max()
    assert_all_close(found, expected, 1e-8 if fit is regression else moved / 10)


@both
def test_a_weight_is_that_many_copies(fit, y):
    weights = np.arange(40) % 3
    weighted, rows = fit(KERNEL, X, y, weights), np.repeat(np.arange(40), weights)
    copied = fit(KERNEL, X[rows], y[rows])
    assert_all_close(results(weighted), results(copied))
    # A row without weight is already left out.
    found = [each[::3] for each in weighted.left_out()]
    assert_all_close(found, [copied(X[::3]), copied.variance(X[::3])])


@both
def test_several_targets_are_so_many_fits(fit, y):
    columns = np.column_stack([y, -y[::-1]])
    several, each = fit(KERNEL, X, columns), [fit(KERNEL, X, own) for own in columns.T]
    assert_allclose(several.log_evidence, sum(own.log_evidence for own in each))
    for part in (lambda p: p(NEW), lambda p: p.variance(NEW), lambda p: p.left_out()[0]):
        assert_allclose(part(several), np.column_stack(list(map(part, each))), atol=1e-7)


def mixture(fit, y):
    """A number that depends on every result, as a function of every kind of argument."""

    def function(t):
        # JAX remembers the precision in which it has seen a NumPy array, so these are new ones.
        kernel, rows = jnp.exp(t[0]) * jk.Gaussian(1 * LENGTHS * jnp.exp(t[1])), 1 * X + t[2] * X**2
        posterior = fit(
            kernel, rows, y, jnp.exp(t[3] * X[:, 0]) * (np.arange(40) > 0).astype(float)
        )
        parts = *posterior.left_out(), posterior(NEW), posterior.variance(1 * NEW + t[4])
        return posterior.log_evidence + sum(jnp.sin(part).sum() for part in parts)

    return function


def differences(function, at, step=1e-4):
    return (
        np.array([function(at + s) - function(at - s) for s in step * np.eye(len(at))]) / 2 / step
    )


@both
def test_first_and_second_derivatives_are_the_finite_differences(fit, y):
    function, at = mixture(fit, y), np.array([1.0, 0.1, 0.05, 0.2, 0.0])
    gradient = jax.jit(jax.grad(function))
    expected = differences(jax.jit(function), at)
    assert_allclose(gradient(at), expected, rtol=1e-4, atol=1e-4)
    assert_allclose(
        jax.jit(jax.jacfwd(gradient))(at), differences(gradient, at), rtol=1e-3, atol=1e-3
    )
    with jax.enable_x64(False):
        found = jax.jit(jax.vmap(jax.grad(function)))(np.stack([at, at]))
    assert_allclose(found[1], expected, atol=1e-3 * np.abs(expected).max())


def test_derivatives_in_the_targets_and_the_noise():
    def function(t):
        posterior = jk.fit_gp(KERNEL, X, NUMBERS + t[0] * X[:, 0], t[1])
        return posterior.log_evidence + sum(jnp.sin(each).sum() for each in posterior.left_out())

    at = np.array([0.3, 0.2])
    assert_allclose(jax.grad(function)(at), differences(function, at), rtol=1e-5)


class Poisson(Likelihood):
    def log_density(self, y, values):
        return y * values - jnp.exp(values) - jax.scipy.special.gammaln(y + 1)


def test_another_likelihood_needs_only_its_density():
    counts = np.random.default_rng(2).poisson(np.exp(2 + X[:, 0]))
    posterior = fit_posterior(Poisson(), *training_data(jk.Linear() + 1.0, X, counts, None))
    # With a linear kernel, this is Bayesian Poisson regression on three weights.
    design = np.column_stack([X, np.ones(40)])

    def cost(w):
        return w @ w / 2 - poisson.logpmf(counts, np.exp(design @ w)).sum()

    best = minimize(cost, np.array([1.0, 0, 2]), tol=1e-12)
    hessian = np.eye(3) + design.T * np.exp(design @ best.x) @ design
    variances = np.diag(design @ np.linalg.solve(hessian, design.T))
    assert_all_close(
        [posterior(X), posterior.variance(X), posterior.log_evidence],
        [design @ best.x, variances, -best.fun - np.linalg.slogdet(hessian)[1] / 2],
        1e-5,
    )


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("kernel", [jk.Gaussian(1.0), jk.Laplace(1.0), jk.Linear()], ids=repr)
def test_float32_is_right_or_says_that_it_is_not(kernel, copies):
    rows, y = (each[np.arange(40) // (1 + copies)] for each in (X, NUMBERS))
    statuses = []
    for noise in 10.0 ** -np.arange(1, 10):
        exact = jk.fit_gp(kernel, rows, y, noise)
        expected = exact(NEW), exact.left_out()[0], exact.log_evidence
        with jax.enable_x64(False):
            rough = jk.fit_gp(kernel, rows, y, noise)
            found = rough(NEW), rough.left_out()[0], rough.log_evidence
        statuses.append(int(rough.status))
        if statuses[-1] == jk.Status.CONVERGED:
            for one, other in zip(found, expected, strict=True):
                assert_allclose(one, other, atol=0.02 * np.abs(other).max())
    assert statuses[:2] == [jk.Status.CONVERGED] * 2


@both
def test_an_indefinite_kernel_fails_with_a_status(fit, y):
    posterior = fit(jk.Function(lambda _, x, z: -10 * x @ z), X, y)
    assert posterior.status == jk.Status.NOT_FINITE
    assert all(np.isnan(each).all() for each in (*results(posterior), *posterior.left_out()))


def test_a_slightly_indefinite_kernel_gives_no_variance():
    posterior = jk.fit_gp(jk.Function(lambda _, x, z: -1e-3 * x @ z), X, NUMBERS)
    assert np.isnan(posterior.variance(NEW)).all()


def test_bad_arguments():
    with pytest.raises(ValueError, match="noise"):
        jk.fit_gp(KERNEL, X, NUMBERS, noise=0.0)
    with pytest.raises(ValueError, match=r"-1 or \+1"):
        jk.fit_logistic(KERNEL, X, NUMBERS > 0)
    traced = jax.jit(lambda noise: jk.fit_gp(KERNEL, X, NUMBERS, noise).status)(-1.0)
    assert traced == jk.Status.NOT_FINITE
