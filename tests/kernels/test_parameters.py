import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.kernels.base import weigh_terms
from jaxkern.kernels.domains import Domain
from jaxkern.kernels.initialize import is_complete
from jaxkern.kernels.parameters import describe

X = np.random.default_rng(0).normal(size=(8, 3)) * [1, 10, 100]
slopes = jax.jit(jax.grad(lambda kernel: jk.gram(kernel, X / 100).sum()))


def test_names_say_which_kernel_they_belong_to():
    kernel = 2.0 * jk.Gaussian(1.5).on([0]) + jk.Gaussian() * jk.Periodic(period=7.0)
    assert jk.parameters(kernel) == {
        "gaussian_1__weight": 2.0,
        "gaussian_1__sigma": 1.5,
        "gaussian_2__sigma": None,
        "periodic__sigma": 1.0,
        "periodic__period": 7.0,
    }


def test_weighing_the_terms_of_a_sum_renames_nothing():
    kernel = jk.Exp(0.5 * jk.Linear()) + jk.Gaussian(2.0) + (3.0 * jk.RBF(1.0)) ** 2
    before, after = jk.parameters(kernel), jk.parameters(weigh_terms(kernel))
    assert after == before | {"linear__weight_2": 1.0, "gaussian__weight": 1.0}


def test_new_values_keep_their_markers_and_are_checked():
    kernel = jk.Gaussian(jk.Bounded(1.0, 0.1, 10.0)) + jk.Linear()
    changed = jk.with_parameters(kernel, {"gaussian__sigma": 2.0, "linear__weight": jk.Fixed(3.0)})
    assert repr(changed) == "1.0 * Gaussian(sigma=Bounded(2.0, 0.1, 10.0)) + Fixed(3.0) * Linear()"
    with pytest.raises(ValueError, match=r"between 0\.1 and 10"):
        jk.with_parameters(kernel, {"gaussian__sigma": 20.0})
    with pytest.raises(ValueError, match=r"no parameter 'sigma'.*gaussian__sigma"):
        jk.with_parameters(kernel, {"sigma": 2.0})


def test_values_are_not_rounded_without_x64():
    with jax.enable_x64(False):
        kernel = pickle.loads(pickle.dumps(jk.Gaussian(0.1)))
    assert jk.parameters(kernel) == {"sigma": 0.1}


def test_a_fixed_value_has_no_gradient():
    found = jk.parameters(slopes(2.0 * jk.Gaussian(jk.Fixed(1.0))))
    assert found["sigma"] == 0
    assert found["weight"] == pytest.approx(jk.gram(jk.Gaussian(1.0), X / 100).sum())


def test_descent_keeps_the_uses_of_a_shared_value_equal():
    width = jk.Shared("width", 1.0)
    shared = slopes(jk.Gaussian(width) + jk.Matern(width))
    apart = slopes(jk.Gaussian(1.0) + jk.Matern(1.0))
    np.testing.assert_allclose(jax.tree.leaves(shared), sum(jax.tree.leaves(apart)) / 2)


def test_a_shared_value_is_given_or_started_once():
    unset = jk.Laplace(jk.Shared("width")).on([0]) + jk.Laplace(jk.Shared("width")).on([2])
    assert jk.parameters(jk.initialize(unset, X)) == {"width": pytest.approx(X[:, 0].std())}
    given = jk.Laplace(jk.Shared("width")) + jk.Matern(jk.Shared("width", 3.0))
    assert jax.tree.leaves(jk.initialize(given, X)) == [3, 3]
    with pytest.raises(ValueError, match="different values"):
        jk.parameters(jk.Laplace(jk.Shared("w", 1.0)) + jk.Matern(jk.Shared("w", 2.0)))


def test_a_function_tunes_its_floats_only():
    params = {"scale": jk.Positive(2.0), "shift": -1.0, "degree": 2, "wave": jnp.cos}
    kernel = jk.Function(lambda p, x, z: p["wave"](p["scale"] * x @ z + p["shift"]) ** 2, params)
    lower = {name: found.domain.lower for name, found in describe(kernel).items()}
    assert lower == {"scale": 0, "shift": -np.inf}
    assert jk.gram(kernel, [[1.0]]).item() == pytest.approx(np.cos(1) ** 2)


def test_the_start_is_scikit_learns_on_standardised_data():
    assert jk.initialize(jk.RBF(), (X - X.mean(0)) / X.std(0)).gamma == pytest.approx(1 / 3)


def test_each_feature_gets_its_own_length_and_a_constant_one_does_no_harm():
    rows = np.column_stack([X[:, :2], np.full(8, 0.1)])
    sigma = jk.initialize(jk.Laplace(per_feature=True), rows).sigma
    np.testing.assert_allclose(sigma[:2], np.sqrt(3) * X[:, :2].std(0))
    assert sigma[2] > 1
    assert jk.initialize(jk.Laplace(2.0, per_feature=True), X).sigma.tolist() == [2, 2, 2]


def test_weights_count_as_repeats():
    counts = np.array([0, 2, 1, 1, 3, 0, 1, 0])
    weighted = jk.initialize(jk.RBF(), X, counts)
    assert weighted.gamma == pytest.approx(jk.initialize(jk.RBF(), X.repeat(counts, 0)).gamma)


def test_a_start_respects_its_bounds():
    started = jk.initialize(jk.Laplace(jk.Bounded(None, 0.1, 2.0)), X)
    assert eqx.tree_equal(started, jk.Laplace(jk.Bounded(2.0, 0.1, 2.0)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jk.Positive(-1.0), "must be positive"),
        (lambda: jk.Bounded(5.0, 0, 1), "between 0.0 and 1.0"),
        (lambda: jk.Bounded(1.0, 2, 1), "lower < upper"),
        (lambda: jk.Gaussian(jk.Bounded(1.0, -1, 2)), "raise its lower bound"),
        (lambda: jk.Shared(1.0), "takes a name first"),
        (lambda: jk.Constant(None), "cannot be set from the data"),
    ],
)
def test_bad_markers_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_subclass_has_plain_settings_and_a_range_of_its_own():
    class Powered(jk.Kernel):
        share: float = jk.parameter(0.5, domain=Domain("from 0 to 1", 0.0, 1.0))
        order: int = 2
        negated: bool = False

        def evaluate(self, x, z):
            return (-1 if self.negated else 1) * self.share * (x @ z) ** self.order

    assert jk.gram(Powered(order=3), [[2.0]]) == 32
    assert list(jk.parameters(Powered())) == ["share"]
    with pytest.raises(ValueError, match="from 0 to 1"):
        Powered(1.5)
    X = np.random.default_rng(0).normal(size=(60, 2))
    search = jk.GradientSearchCV(jk.SVC(C=jk.Fixed(0.01), kernel=Powered()))
    assert 0.5 < search.fit(X, X[:, 0] * X[:, 1] > 0).best_params_["kernel__share"] <= 1


def test_a_kernel_is_complete_once_nothing_is_left_to_the_data():
    assert is_complete(jk.Gaussian([1.0, 2.0]) + jk.Constant())
    for kernel in jk.Gaussian() + jk.Linear(), jk.Gaussian(1.0, per_feature=True):
        assert not is_complete(kernel)
        assert is_complete(jk.initialize(kernel, [[0.0, 1.0], [2.0, 5.0]]))
