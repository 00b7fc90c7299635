"""Low-rank machines and pure fits, against finite differences and outside solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import svm
from sklearn.kernel_approximation import Nystroem

import jaxkern as jk
from jaxkern.machines.nystrom.machine import LowRankMargin, LowRankRidge, LowRankTube
from jaxkern.machines.problems import TrainingSet
from jaxkern.solver.host import Options

random = np.random.default_rng(0)
X = random.normal(size=(600, 4))
TARGET = np.sin(X[:, 0]) + X[:, 1] ** 2 + 0.3 * random.normal(size=600)
SIGNS = np.where(np.median(TARGET) < TARGET, 1.0, -1.0)
WEIGHTS = random.uniform(0.5, 2, 600) * (np.arange(600) % 5 > 0)
PROBE = random.normal(size=600)
LANDMARKS = np.arange(40)


def central_differences(function, point, step=1e-6):
    steps = step * np.diag(point)
    return [(function(point + s) - function(point - s)) / (2 * s.sum()) for s in steps]


@pytest.mark.parametrize(
    ("make", "start", "y", "weights"),
    [
        (LowRankMargin, [2.0], SIGNS, WEIGHTS),
        (LowRankMargin, [1e-4], SIGNS, np.ones(600)),
        (LowRankTube, [2.0, 0.2], TARGET, WEIGHTS),
        (LowRankRidge, [0.3], TARGET, WEIGHTS),
    ],
    ids=["hinge", "no row on the margin", "tube", "ridge"],
)
def test_the_hosts_gradient_matches_finite_differences(make, start, y, weights):
    batch, point = TrainingSet(X, y, weights), np.array([0.3, *start])

    def train(point):
        kernel, machine = jk.RBF(point[0]), make(*point[1:], landmarks=LANDMARKS)
        return kernel, machine, machine.train_one(kernel, batch, Options(1e-5))

    kernel, machine, fit = train(point)
    by_kernel, by_machine = machine.pullback_one(kernel, batch, fit, PROBE)
    found = [by_kernel.gamma, *(getattr(by_machine, name) for name in machine.hyperparameters)]
    expected = central_differences(lambda point: PROBE @ train(point)[2].values, point)
    assert found == pytest.approx(expected, rel=1e-4)


def test_the_pure_classifier_matches_libsvm_and_reports_its_status():
    model = jk.fit_svc(jk.RBF(0.3), X, SIGNS, 2.0, WEIGHTS, tol=1e-7, n_landmarks=40)
    features, kept = Nystroem(gamma=0.3, n_components=40).fit(model.X).transform(X), WEIGHTS > 0
    theirs = svm.SVC(kernel="linear", C=2.0, tol=1e-8)
    theirs.fit(features[kept], SIGNS[kept], WEIGHTS[kept])
    assert model.converged
    assert np.asarray(model(X)) == pytest.approx(theirs.decision_function(features), abs=1e-4)
    early = jk.fit_svc(jk.RBF(0.3), X, SIGNS, 2.0, WEIGHTS, max_iter=2, n_landmarks=40)
    assert early.status == jk.Status.MAX_ITER


@pytest.mark.parametrize("name", ["svr", "ridge"])
def test_pure_gradients_match_finite_differences(name):
    # A polynomial kernel's derivative compiles faster than a radial one's.
    def total(point):
        scale, price, epsilon, by_X, by_y, by_weights = point
        data = X + by_X * X**2, TARGET + by_y * PROBE
        more = {"C": price, "epsilon": epsilon} if name == "svr" else {"alpha": price + epsilon}
        weights = WEIGHTS * jnp.exp(by_weights * PROBE)
        model = getattr(jk, f"fit_{name}")(
            jk.Polynomial(3, scale, 1.0), *data, weights=weights, n_landmarks=20, **more
        )
        return PROBE @ model(X), model.converged

    both, point = (
        jax.jit(jax.value_and_grad(total, has_aux=True)),
        np.array([0.3, 2.0, 0.2, 0.1, 0.1, 0.1]),
    )
    (_, converged), found = both(point)
    assert converged
    expected = central_differences(lambda point: float(both(point)[0][0]), point)
    assert np.asarray(found) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel": jk.Tanh(1.0, 0.0)}, "Tanh.*indefinite"),
        ({"C": np.inf}, "finite C"),
        ({"init": np.zeros(600)}, "no init"),
        ({"n_landmarks": -1}, "n_landmarks must be"),
    ],
)
def test_pure_fits_refuse_what_they_cannot_do(arguments, message):
    with pytest.raises(ValueError, match=message):
        jk.fit_svc(**{"kernel": jk.RBF(0.3), "X": X, "y": SIGNS, "n_landmarks": 40} | arguments)


@pytest.mark.parametrize("classifies", [True, False])
def test_a_pure_fit_takes_the_landmarks_that_an_estimator_takes_among_rows_with_weight(classifies):
    fit, kind, y = (
        (jk.fit_svc, jk.SVC, SIGNS) if classifies else (jk.fit_svr, jk.SVR, TARGET.round())
    )
    pure = fit(jk.RBF(0.3), X, y, weights=WEIGHTS, n_landmarks=40)
    kept = WEIGHTS > 0
    estimator = kind(gamma=0.3, n_landmarks=40).fit(X[kept], y[kept], WEIGHTS[kept])
    np.testing.assert_array_equal(pure.X, estimator.landmarks_)
