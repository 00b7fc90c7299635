"""Input that Python cannot inspect, or that JAX would change on its way in."""

import functools

import jax
import numpy as np
import pytest

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("quick_compilation")

random = np.random.default_rng(0)
X = random.normal(size=(20, 2))
SIGNS, ONES, FIRST = np.sign(X[:, 0]), np.ones(20), np.arange(20) == 0
GOOD = {"y": SIGNS, "weights": ONES, "weight": 1.0, "sigma": 1.0, "size": 0.5, "tol": 1e-3}
BAD = {
    "weights": [np.where(FIRST, -0.01, 1), 0 * ONES, np.where(FIRST, np.nan, 1)],
    "weight": [-20.0, -1e-3],
    "sigma": [-1.0, 0.0],
    "size": [-0.01, np.nan],
    "tol": [-1.0, np.nan],
}
LABELS = {"y": [(SIGNS + 1) / 2, 2 * SIGNS]}

# The fit, the name of its own hyperparameter, and what else is bad for it.
FITS = {
    "svc": (jk.fit_svc, "C", LABELS | {"size": [0.0, -1.0]}),
    "svc without intercept": (functools.partial(jk.fit_svc, intercept=False), "C", LABELS),
    "svr": (jk.fit_svr, "epsilon", {}),
    "one class": (
        lambda k, X, y, **rest: jk.fit_one_class(k, X, **rest),
        "nu",
        {"size": [0.0, 1.5]},
    ),
    "ridge": (lambda *data, tol, **rest: jk.fit_ridge(*data, **rest), "alpha", {"tol": []}),
    "low-rank svc": (functools.partial(jk.fit_svc, n_landmarks=5), "C", LABELS),
    "low-rank ridge": (
        lambda *data, tol, **rest: jk.fit_ridge(*data, **rest, n_landmarks=5),
        "alpha",
        {"tol": []},
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_a_traced_argument_that_would_be_refused_gives_a_failed_status_and_nan(name):
    fit, own, more = FITS[name]

    def run(y, weights, weight, sigma, size, tol):
        kernel = weight * jk.Gaussian(sigma) + jk.Linear()
        model = fit(kernel, X, y, weights=weights, tol=tol, **{own: size})
        return model.status, model(X)

    traced = jax.jit(run)
    status, values = traced(**GOOD)
    assert status == jk.Status.CONVERGED.value
    assert np.isfinite(values).all()
    for argument, examples in (BAD | more).items():
        for bad in examples:
            with pytest.raises(ValueError, match=r"must|contains NaN"):
                run(**GOOD | {argument: bad})
            status, values = traced(**GOOD | {argument: bad})
            assert int(status) in (jk.Status.NOT_FINITE, jk.Status.INFEASIBLE), (argument, bad)
            assert np.isnan(values).all(), (argument, bad)


def test_only_the_bad_member_of_a_batch_fails_and_its_gradient_is_nan():
    def value(sigma, y):
        return jk.fit_svc(jk.Gaussian(sigma), X, y, weights=1.0 * ~FIRST)(X[:1])[0]

    # The label of a row without weight is padding.
    labels = np.stack([SIGNS, SIGNS * ~FIRST, (SIGNS + 1) / 2])
    for found in jax.jit(jax.vmap(jax.value_and_grad(value), (None, 0)))(1.0, labels):
        assert found[0] == pytest.approx(float(found[1]))
        assert np.isnan(found[2])


def test_a_traced_negative_constant_fails_only_where_a_known_one_is_refused():
    @jax.jit
    def converged(c):
        fits = [jk.fit_svc(jk.Linear(c), X, SIGNS), jk.fit_ridge(jk.Linear(c), X, SIGNS)]
        return [fit.converged for fit in fits]

    assert converged(1.0) == [True, True]
    assert converged(-1.0) == [True, False]


def test_one_kernel_value_of_nan_fails_a_fit():
    tanimoto = jk.Function(lambda _, x, z: x @ z / (x @ x + z @ z - x @ z))
    model = jk.fit_svc(tanimoto, np.abs(X) * ~FIRST[:, None], SIGNS)
    assert model.status == jk.Status.NOT_FINITE.value
    assert np.isnan(model.intercept)


def test_the_radius_margin_bound_of_traced_bad_labels_is_nan():
    bound = jax.jit(lambda y: jk.radius_margin(jk.Gaussian(1.0), X, y))
    assert bound(SIGNS) > 0
    assert np.isnan(bound((SIGNS + 1) / 2))


@pytest.mark.parametrize(
    "make",
    [
        jk.Gaussian,
        jk.Multiquadric,
        jk.Triangular,
        lambda value: jk.Periodic(1.0, value),
        lambda value: value * jk.Linear(),
        lambda value: jk.Function(lambda p, x, z: p * x @ z, jk.Positive(value)),
        lambda value: jk.Gaussian(jk.Bounded(2 - value, 0.5, 2.0)),
    ],
)
def test_a_traced_parameter_outside_its_domain_gives_nan(make):
    values = jax.jit(lambda value: (jk.gram(make(value), X), make(value)(X[0], X[1])))
    assert all(np.isfinite(each).all() for each in values(1.0))
    assert all(np.isnan(each).all() for each in values(-1.0))


STAMPS = 1_700_000_000_000 + 2**32 * np.arange(20)[:, None]
LATE = np.where(np.arange(20) < 10, -1, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda X, y: jk.fit_svc(jk.Gaussian(), X, LATE)(X),
        lambda X, y: jk.fit_svr(jk.Gaussian(), X, y, C=1e10)(X),
        lambda X, y: jk.fit_one_class(jk.Gaussian(), X)(X),
        lambda X, y: jk.fit_ridge(jk.Gaussian(), X, y, weights=y)(X),
        lambda X, y: jk.fit_ridge(jk.Gaussian(), X, y, n_landmarks=5)(X),
        lambda X, y: jk.alignment(jk.Gaussian(), X, LATE),
        lambda X, y: jk.feature_map(jk.Linear(), X),
        lambda X, y: jk.center_gram(np.diag(y)),
    ],
    ids=["svc", "svr", "one class", "ridge", "low rank", "alignment", "feature map", "centring"],
)
def test_millisecond_time_stamps_count_as_the_same_floats(function):
    with jax.enable_x64(False):
        expected = function(STAMPS.astype(float), STAMPS[:, 0].astype(float))
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(function(STAMPS, STAMPS[:, 0]), expected)
