"""The SVM estimators against LIBSVM, through scikit-learn, on data that it bundles."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.datasets import load_iris
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_predict

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, SPECIES = load_iris(return_X_y=True)
# Without repeated rows, the coefficients are unique.
X, FIRST = np.unique((X - X.mean(axis=0)) / X.std(axis=0), axis=0, return_index=True)
SPECIES = SPECIES[FIRST]
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, len(X))
CASES = [
    ("SVC", SPECIES == 1, {}),
    ("SVC", SPECIES, {"decision_function_shape": "ovo", "class_weight": {0: 1, 1: 3, 2: 0.5}}),
    ("SVC", SPECIES, {"C": 1e3}),
    ("NuSVC", SPECIES == 1, {"nu": 0.3}),
    ("NuSVC", SPECIES, {"decision_function_shape": "ovo"}),
    ("SVR", SPECIES * X[:, 0], {"C": 3, "epsilon": 0.2}),
    ("NuSVR", SPECIES * X[:, 0], {"nu": 0.3}),
    ("OneClassSVM", None, {"nu": 0.2}),
]


def values(model, X):
    return getattr(model, "decision_function", model.predict)(X)


@pytest.mark.parametrize(("name", "y", "arguments"), CASES)
def test_values_and_attributes(name, y, arguments):
    ours, theirs = (
        getattr(library, name)(gamma=0.5, tol=1e-8, **arguments).fit(X, y, WEIGHTS)
        for library in (jk, svm)
    )
    # LIBSVM keeps kernel values in float32.
    assert_allclose(values(ours, X + 0.1), values(theirs, X + 0.1), atol=1e-4)
    assert_allclose(ours.predict(X + 0.1) * 1.0, theirs.predict(X + 0.1) * 1.0, atol=1e-4)
    for attribute in ["support_", "support_vectors_", "n_support_", "shape_fit_", "fit_status_"]:
        assert_array_equal(getattr(ours, attribute), getattr(theirs, attribute), strict=True)
    assert_allclose(ours.dual_coef_, theirs.dual_coef_, atol=1e-3, rtol=1e-3, strict=True)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-4, strict=True)
    assert np.shape(ours.n_iter_) == np.shape(theirs.n_iter_)
    assert theirs.get_params().keys() <= ours.get_params().keys()


@pytest.mark.parametrize("y", [SPECIES == 2, SPECIES])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_linear_weights(y, form):
    ours, theirs = (library.SVC(kernel="linear", tol=1e-8).fit(form(X), y) for library in (jk, svm))
    assert abs(ours.coef_ - theirs.coef_).max() < 1e-4
    for attribute in ["coef_", "dual_coef_", "support_vectors_"]:
        assert scipy.sparse.issparse(getattr(ours, attribute)) == (form is not np.asarray)
    assert not hasattr(jk.SVC().fit(X, y), "coef_")


@pytest.mark.parametrize(
    "arguments",
    [
        {"gamma": "scale"},
        {"gamma": "auto"},
        {"kernel": "poly", "degree": 2, "coef0": 1.5},
        {"kernel": "sigmoid", "gamma": 0.02, "coef0": -0.5},
        {"kernel": lambda A, B: rbf_kernel(A, B, gamma=0.1)},
    ],
)
def test_kernel_arguments(arguments):
    ours, theirs = (lib.SVC(tol=1e-8, **arguments).fit(2 * X, SPECIES == 2) for lib in (jk, svm))
    assert_allclose(values(ours, X), values(theirs, X), atol=1e-4)


def test_a_precomputed_matrix_is_cut_both_ways_by_cross_validation():
    ours, theirs = (
        cross_val_predict(
            library.SVC(kernel="precomputed", tol=1e-8),
            rbf_kernel(X),
            SPECIES,
            method="decision_function",
        )
        for library in (jk, svm)
    )
    assert_allclose(ours, theirs, atol=1e-4)


def test_a_callable_takes_any_points():
    def shared_letters(words, others):
        return np.array([[len(set(a) & set(b)) for b in others] for a in words])

    model = jk.SVC(kernel=shared_letters).fit(["abc", "abd", "xyz", "wxy"], [0, 0, 1, 1])
    assert model.predict(["cab", "zyx"]).tolist() == [0, 1]


def test_ties_go_to_the_first_class_unless_they_are_broken():
    points = np.random.default_rng(0).normal(scale=30, size=(200, 4))
    labels = np.random.default_rng(0).integers(4, size=len(X))
    found = {}
    for broken in (False, True):
        ours, theirs = (
            library.SVC(kernel="poly", degree=2, coef0=1, tol=1e-8, break_ties=broken).fit(
                X, labels
            )
            for library in (jk, svm)
        )
        found[broken] = ours.predict(points)
        assert_array_equal(found[broken], theirs.predict(points))
    assert (found[False] != found[True]).any()
