"""Every pure function under every pair of JAX's transformations, against finite differences.

Each case compiles a solver, so only the `USUAL` pairs run by default. `pytest --exhaustive` runs
them all.
"""

import functools
import itertools

import jax
import numpy as np
import pytest

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("quick_compilation")

random = np.random.default_rng(0)
X, SHIFT = random.normal(size=(2, 12, 2))
TARGET = np.sin(X[:, 0]) + X[:, 1] + 0.5 * random.normal(size=12)
SIGNS = np.sign(TARGET - np.median(TARGET))
TILT = random.uniform(-1, 1, 12)
NEW, TOL = np.array([[0.3, -0.2]]), 1e-12
FOLDS = jk.folds(SIGNS, cv=2)


def svc(kernel, X, y, size, weights, **options):
    return jk.fit_svc(kernel, X, SIGNS, size, weights, **{"tol": TOL} | options)(NEW)[0]


def svr(kernel, X, y, size, weights, **options):
    return jk.fit_svr(kernel, X, y, size, size / 20, weights, **{"tol": TOL} | options)(NEW)[0]


def ridge(kernel, X, y, size, weights, **options):
    return jk.fit_ridge(kernel, X, y, size, weights, **options)(NEW)[0]


FUNCTIONS = {
    "pair": lambda k, X, *_: k(X[0], X[1]),
    "gram": lambda k, X, *_: jk.gram(k, X, NEW).sum(),
    "center_gram": lambda k, X, *_: jk.center_gram(jk.gram(k, X))[0, 1],
    "initialize": lambda k, X, y, size, w: jk.initialize(jk.RBF(), X, w).gamma,
    "feature_map": lambda k, X, *_: jk.feature_map(k, X, degree=2).sum(),
    "alignment": lambda k, X, y, *_: jk.alignment(k, X, y),
    "svc": svc,
    "svr": svr,
    "one_class": lambda k, X, y, size, w: jk.fit_one_class(k, X, size / 5, w, TOL)(NEW)[0],
    "ridge": ridge,
    "low_rank_svc": functools.partial(svc, n_landmarks=5, tol=1e-6),
    "low_rank_svr": functools.partial(svr, n_landmarks=5, tol=1e-6),
    "low_rank_ridge": functools.partial(ridge, n_landmarks=5),
    "radius_margin": lambda k, X, y, size, w: jk.radius_margin(k, X, SIGNS, size, w, TOL),
    "cv_loss": lambda k, X, y, size, w: jk.cv_loss(
        functools.partial(jk.fit_svc, k, C=size, tol=TOL), X, SIGNS, FOLDS, w
    ),
}


TRANSFORMATIONS = {"grad": jax.grad, "vmap": jax.vmap, "jacfwd": jax.jacfwd, "jit": jax.jit}
PAIRS = list(itertools.product(TRANSFORMATIONS, repeat=2))
POINTS = np.array([[0.1, 0.2], [0.0, 0.3]])


def along_a_line(name, t):
    """A function of one number, which moves the kernel, the rows, the targets and all else."""
    arguments = X + t * SHIFT, TARGET + t * TILT, 2 + t, 1 + t * TILT
    return FUNCTIONS[name](jk.RBF(0.5 + t), *arguments)


@functools.cache
def compiled(name):
    return jax.jit(functools.partial(along_a_line, name))


def derivative(function, order, t):
    if not order:
        return float(function(t))
    step = [1e-5, 2e-4][order - 1]
    weights = [[-0.5, 0, 0.5], [1, -2, 1]][order - 1]
    return np.dot(weights, [function(t + i * step) for i in (-1, 0, 1)]) / step**order


def transformed(function, name):
    """A derivative is that of the sum, which keeps each entry of a batch apart."""
    if name in ("grad", "jacfwd"):
        return TRANSFORMATIONS[name](lambda t: function(t).sum())
    return TRANSFORMATIONS[name](function)


def case(*values, always):
    return pytest.param(*values, marks=[] if always else [pytest.mark.exhaustive])


USUAL = {
    "pair": PAIRS,
    "gram": [("grad", "vmap"), ("vmap", "vmap"), ("grad", "grad")],
    "center_gram": [("jit", "jacfwd")],
    "initialize": [("vmap", "grad")],
    "feature_map": [("jacfwd", "jacfwd")],
    "alignment": [("grad", "jacfwd")],
    "svc": [("vmap", "vmap")],
    "svr": [("jacfwd", "vmap")],
    "one_class": [("vmap", "jacfwd")],
    "ridge": [("grad", "vmap")],
    "low_rank_svc": [("grad", "vmap")],
    "cv_loss": [("grad", "vmap")],
}


@pytest.mark.parametrize(
    ("name", "outer", "inner"),
    [case(name, *pair, always=pair in USUAL.get(name, [])) for name in FUNCTIONS for pair in PAIRS],
)
def test_two_transformations(name, outer, inner):
    pair = [outer, inner]
    order, points = (
        pair.count("grad") + pair.count("jacfwd"),
        POINTS[(0,) * (2 - pair.count("vmap"))],
    )
    function = transformed(transformed(functools.partial(along_a_line, name), inner), outer)
    expected = np.vectorize(functools.partial(derivative, compiled(name), order))(points)
    assert np.abs(expected).min() > 1e-3
    np.testing.assert_allclose(function(points), expected, rtol=[1e-7, 1e-5, 1e-3][order])


@pytest.mark.parametrize(
    "name",
    [
        case(name, always=name in ("svc", "radius_margin"))
        for name in FUNCTIONS
        if name != "cv_loss"
    ],
)
def test_a_derivative_of_a_gradient_through_a_scan(name):
    def total(t, factor):
        return jax.lax.map(lambda u: factor * along_a_line(name, u), t + POINTS[0]).sum()

    first, second = (sum(derivative(compiled(name), n, t) for t in POINTS[0]) for n in (1, 2))
    # The gradient in the factor does not pass through the function, but the next derivative must.
    assert jax.jit(jax.jacfwd(jax.grad(total, 1)))(0.0, 1.0) == pytest.approx(first, rel=1e-5)
    assert jax.jit(jax.hessian(total))(0.0, 1.0) == pytest.approx(second, rel=1e-3)


BATCHES = {
    "X": np.stack([X, X + SHIFT]),
    "y": np.stack([SIGNS, np.sign(TILT)]),
    "weights": np.stack([1 + TILT, 1.0 * (np.arange(12) > 2)]),
    "C": np.array([0.3, 3.0]),
    "nu": np.array([0.3, 0.6]),
}


@pytest.mark.parametrize(
    ("fit", "batched"),
    [
        case(fit, batched, always=batched == usual)
        for fit, names, usual in [
            (jk.fit_svc, "X y weights C", "y"),
            (jk.fit_svr, "X y weights C", None),
            (jk.fit_one_class, "X weights nu", None),
        ]
        for batched in names.split()
    ],
)
def test_the_gradient_of_a_batch_of_fits_that_share_their_kernel(fit, batched):
    shared = {"X": X, "tol": TOL} | ({} if fit is jk.fit_one_class else {"y": SIGNS})

    def value(gamma, own):
        return fit(jk.RBF(gamma), **shared | {batched: own})(NEW)[0]

    found = jax.grad(lambda g: jax.vmap(value, (None, 0))(g, BATCHES[batched]).sum())
    expected = derivative(lambda g: sum(value(g, own) for own in BATCHES[batched]), 1, 0.5)
    assert jax.jit(found)(0.5) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        case(jk.Multiquadric, always=True),
        case(lambda length: jk.Bessel(1 / length), always=False),
        case(lambda length: jk.Periodic(length, 3.0), always=False),
    ],
    ids=["Multiquadric", "Bessel", "Periodic"],
)
def test_a_batch_of_kernels_that_take_different_branches(make):
    # The first length puts the rows beyond the reach of the quick way to compute a block.
    lengths, rows = np.array([0.002, 1.0]), np.vstack([X[:6], X[:6] + 1e-3 * SHIFT[:6]])

    def value(scale, length):
        return jk.fit_svr(make(scale * length), rows, TARGET, tol=TOL)(rows[:1] + 1e-3)[0]

    batch = jax.jit(lambda scale: jax.vmap(value, (None, 0))(scale, lengths))
    one = jax.jit(value)
    expected = [derivative(lambda s, own=own: one(s, own), 1, 1.0) for own in lengths]
    np.testing.assert_allclose(jax.jacrev(batch)(1.0), expected, rtol=1e-4)
