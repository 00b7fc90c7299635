"""Cases with known answers, and bad input, for the SVM estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.decomposition import KernelPCA
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.kernel_ridge import KernelRidge

import jaxkern as jk

ALL = [jk.SVC(), jk.NuSVC(), jk.SVR(), jk.NuSVR(), jk.OneClassSVM()]


def line(*x):
    """Points on a line, in the four features of the other tests."""
    return np.outer(x, [1.0, 0, 0, 0])


def values(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def test_no_free_support_vector():
    model = jk.SVC(kernel=jk.Linear(), C=0.01).fit(line(0, 1, 3, 7), [-1, -1, 1, 1])
    assert_allclose([model.coef_[0, 0], model.intercept_[0]], [0.09, -0.315])


def test_no_support_vector():
    model = jk.SVR(epsilon=1).fit(line(0, 1, 2), [5, 5, 5])
    assert not len(model.support_)
    assert_allclose(model.predict(line(0.5, 9)), 5)


def test_unscaled_data():
    X = np.array([[1, 1e5, 0, 0], [2, 1e5, 0, 0]])
    model = jk.SVC(kernel=jk.Polynomial(2, scale=0.5, c=0))
    assert model.fit(X, [0, 1]).predict(X).tolist() == [0, 1]
    with pytest.warns(ConvergenceWarning, match="Scale the features"):
        model.fit(X * [1, 1e3, 1, 1], [0, 1])


def test_points_that_float32_would_merge():
    X = line(1e9, 1e9 + 1)
    assert jk.SVC(kernel=jk.RBF(1.0)).fit(X, [0, 1]).predict(X).tolist() == [0, 1]


@pytest.mark.parametrize("scale", [1e2, 1e4, 1e6])
@pytest.mark.parametrize("C", [10.0, np.inf])
def test_rows_that_are_many_lengths_apart(scale, C):
    X, y = scale * np.random.default_rng(0).normal(size=(250, 4)), np.arange(250) % 3 == 0
    model = jk.SVC(C=C, gamma=1.0, max_iter=1000).fit(X, y)
    # The Gram matrix is the identity, so every row lies on the margin.
    assert_allclose(model.decision_function(X), 2 * y - 1, atol=1e-3)


def test_a_tiny_nu_leaves_every_training_row_inside(table):
    model = jk.OneClassSVM(nu=1e-6).fit(table.X)
    assert (model.predict(table.X) == 1).all()
    assert (model.predict(table.new + 10) == -1).all()


def test_one_class_does_not_depend_on_the_size_of_the_kernel(table):
    X = table.X + 3
    expected = svm.OneClassSVM(kernel="linear", nu=0.1, tol=1e-6).fit(X).decision_function(X)
    model = jk.OneClassSVM(kernel="linear", nu=0.1).fit(1e-4 * X)
    pure = jk.fit_one_class(jk.Linear(), 1e-4 * X, nu=0.1)
    for found in model.decision_function(1e-4 * X), pure(1e-4 * X):
        assert_allclose(1e8 * found, expected, atol=model.tol * model.nu * len(X) * np.ptp(X @ X.T))


def test_one_class_finds_the_ends_of_a_column_of_time_stamps(table):
    # The offset makes the default kernel so wide that all its values are within 1e-4 of one.
    X = table.X + line(*(1.7e9 + 3e4 * np.arange(150)))
    outliers = np.flatnonzero(jk.OneClassSVM(nu=0.1).fit_predict(X) < 0)
    assert outliers.tolist() == [*range(7), *range(143, 150)]


def test_zero_weights_keep_the_row_numbers():
    model = jk.SVC(kernel=jk.Linear(), C=100)
    model.fit(line(9, 0, 1, 3, 4), [0, 0, 0, 1, 1], sample_weight=[0, 1, 1, 1, 1])
    assert model.support_.tolist() == [2, 3]


@pytest.mark.parametrize("labels", [[0, 1, 2], ["a", "b", "c"]])
@pytest.mark.parametrize("model", [jk.SVC(), jk.SVC(n_landmarks=4), jk.NuSVC()], ids=repr)
def test_a_class_weight_may_name_a_class_without_weight(model, labels):
    X, y, weights = line(0, 1, 4, 5, 8, 9), np.repeat(labels, 2), [1, 1, 1, 1, 0, 0]
    model = clone(model).set_params(class_weight={labels[2]: 3}).fit(X, y, weights)
    assert_array_equal(model.predict(X[:4]), y[:4])
    with pytest.raises(ValueError, match="not in class_weight"):
        model.set_params(class_weight={"no such class": 3}).fit(X, y, weights)


@pytest.mark.parametrize(
    "peer",
    [svm.SVC(), svm.NuSVC(), svm.SVR(), svm.NuSVR(), svm.OneClassSVM(), KernelRidge(), KernelPCA()],
    ids=repr,
)
def test_the_defaults_of_scikit_learn_give_its_model(peer, table):
    model = getattr(jk, type(peer).__name__)(**peer.get_params()).fit(table.X, table.two)
    peer = clone(peer).fit(table.X, table.two)
    method = next(m for m in ("decision_function", "predict", "transform") if hasattr(peer, m))
    assert_allclose(*(getattr(each, method)(table.new) for each in (model, peer)), atol=5e-3)
    assert not hasattr(model, "predict_proba")
    assert not len(getattr(model, "probA_", ()))


@pytest.mark.parametrize("model", [*ALL, jk.SVC(class_weight="balanced")], ids=repr)
def test_whole_weights_equal_repeated_rows_in_any_order(model, table):
    random = np.random.default_rng(0)
    counts = random.integers(0, 3, 150)
    rows = random.permutation(np.repeat(np.arange(150), counts))
    weighted = clone(model).set_params(tol=1e-8).fit(table.X, table.two, counts)
    repeated = clone(model).set_params(tol=1e-8).fit(table.X[rows], table.two[rows])
    assert_allclose(values(weighted, table.new), values(repeated, table.new), atol=1e-6)


@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_regression_follows_the_units_of_the_target(unit, table):
    plain = jk.SVR(tol=1e-6).fit(table.X, table.target)
    scaled = jk.SVR(C=unit, epsilon=0.1 * unit).fit(table.X, unit * table.target)
    assert_allclose(scaled.predict(table.new) / unit, plain.predict(table.new), atol=3e-3)


def test_a_hard_margin():
    model = jk.SVC(kernel="linear", C=np.inf).fit(line(0, 1, 1.001, 2), [0, 0, 1, 1])
    assert_allclose(model.decision_function(line(1, 1.001)), [-1, 1], atol=1e-3)


def test_a_hard_margin_that_takes_several_stages(table):
    model = jk.SVR(C=np.inf, tol=1e-9).fit(table.X, table.target)
    assert np.abs(model.predict(table.X) - table.target).max() == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("model", "repeats", "message"),
    [
        (jk.SVC(kernel="linear", C=np.inf), 0, "cannot separate the classes"),
        (jk.SVC(C=np.inf), 1, "cannot separate the classes"),
        (jk.SVR(C=np.inf), 1, "within epsilon of every target"),
    ],
)
def test_a_hard_margin_that_does_not_exist(model, repeats, message, table):
    X, y = np.vstack([table.X, table.X[:repeats]]), np.append(table.two, 1 - table.two[:repeats])
    with pytest.raises(ValueError, match=message):
        clone(model).fit(X, y)


def test_a_nu_that_leaves_no_margin_is_not_passed_off_as_converged(table):
    with pytest.warns(ConvergenceWarning, match="Raise nu"):
        model = jk.NuSVC(nu=0.1).fit(np.tile(table.X[:20], (2, 1)), np.repeat([0, 1], 20))
    assert model.fit_status_ == 1


def test_nu_svc_says_that_it_ignores_class_weights(table):
    with pytest.warns(UserWarning, match="Use sample_weight"):
        model = jk.NuSVC(class_weight={0: 1, 1: 10}).fit(table.X, table.two)
    assert_array_equal(model.dual_coef_, jk.NuSVC().fit(table.X, table.two).dual_coef_)


def test_an_unconverged_fit_says_so(table):
    with pytest.warns(ConvergenceWarning, match="raise max_iter"):
        model = jk.SVC(max_iter=0).fit(table.X, table.two)
    assert (model.status_, model.fit_status_) == (jk.Status.MAX_ITER, 1)


def test_names_labels_threads_and_pickling(table):
    frame = pd.DataFrame(table.X, columns=list("abcd"))
    model = jk.SVC(kernel=jk.RBF().on(["d", "b", "c", "a"]), n_jobs=2).fit(frame, table.three)
    plain = jk.SVC(kernel=jk.RBF(), n_jobs=1).fit(table.X, table.three)
    assert_allclose(model.decision_function(frame), plain.decision_function(table.X), atol=2e-3)
    copy = pickle.loads(pickle.dumps(model))
    assert_array_equal(copy.decision_function(frame), model.decision_function(frame))
    assert copy.score(frame, table.three) > 0.85
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[list("dcba")])


def test_set_params_replaces_the_kernel():
    kernel = jk.Gaussian(1.0) + jk.Linear()
    model = jk.SVC(kernel=kernel).set_params(kernel__gaussian__sigma=3.0)
    assert clone(model).get_params()["kernel__gaussian__sigma"] == 3.0
    assert jk.parameters(kernel)["gaussian__sigma"] == 1.0
    with pytest.raises(ValueError, match="takes gamma"):
        jk.SVC().set_params(kernel__gamma=1.0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (jk.SVC(C=0), "C must be positive"),
        (jk.SVC(C=np.nan), "C must be positive"),
        (jk.SVC(kernel="gaussian"), "kernel must be"),
        (jk.SVC(kernel=jk.Gaussian), "kernel must be"),
        (jk.SVC(gamma="fast"), "gamma must be"),
        (jk.SVC(tol=0), "tol must be positive"),
        (jk.SVC(max_iter=1.5), "max_iter must be"),
        (jk.SVC(solver="smo"), "solver must be"),
        (jk.SVC(cache_size=-1), "cache_size must be"),
        (jk.SVC(n_jobs=0), "n_jobs must be"),
        (jk.SVC(probability="yes"), "probability must be True or False"),
        (jk.SVC(decision_function_shape="all"), "'ovr' or 'ovo'"),
        (jk.SVC(class_weight={0: -1, 1: 1}), "class_weight must be positive"),
        (jk.SVC(kernel=jk.Multiquadric(), fit_intercept=False), "without an intercept"),
        (jk.SVC(kernel="precomputed"), r"square matrix .* shape \(150, 4\)"),
        (jk.NuSVC(nu=1.0), "nu is infeasible"),
        (jk.NuSVR(nu=0), "nu must be above 0"),
        (jk.NuSVR(C=np.inf), "C must be positive and finite"),
        (jk.SVR(epsilon=-1), "epsilon must be"),
    ],
)
def test_bad_arguments(model, message, table):
    with pytest.raises(ValueError, match=message):
        clone(model).fit(table.X, table.two)


@pytest.mark.parametrize(
    ("X", "y", "weights", "message"),
    [
        (line(0, np.nan), [0, 1], None, "contains NaN"),
        (line(0, 1), [0, np.nan], None, "contains NaN"),
        (line(0, 1e300), [0, 1], None, "Scale the features"),
        (line(0, 1), [1, 1], None, "only one class"),
        (line(0, 1), [0, 1], [1, 0], "only one class"),
        (line(0, 1), [0, 1, 1], None, "2 and 3"),
        (line(0, 1), [0, 1], [1], "X has 2 rows"),
        (line(0, 1), [0, 1], [1, -1], "negative weight"),
        (line(0, 1), [0.5, 1.7], None, "continuous"),
    ],
)
def test_bad_data_leaves_no_model(X, y, weights, message):
    model = jk.SVC().fit(line(0, 1), [0, 1])
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, weights)
    with pytest.raises(NotFittedError):
        model.predict(line(0))


def test_bad_precomputed_matrices():
    with pytest.raises(ValueError, match="must be symmetric"):
        jk.SVC(kernel="precomputed").fit([[1, 0.5], [0, 1]], [0, 1])
    with pytest.raises(ValueError, match="has 3 features, but SVC is expecting 2"):
        jk.SVC(kernel="precomputed").fit(np.eye(2), [0, 1]).predict(np.eye(3))
