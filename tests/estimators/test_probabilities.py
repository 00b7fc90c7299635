import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

import jaxkern as jk
from jaxkern.estimators.one_vs_one import pairs
from jaxkern.estimators.probabilities import probabilities, sigmoid


@pytest.mark.parametrize("kind", [jk.SVC, jk.NuSVC])
@pytest.mark.parametrize("sizes", [(60, 60), (100, 5), (30, 40, 50), (20, 20, 1), (1, 1), (2, 3)])
def test_the_most_probable_class_is_predicted(kind, sizes, table):
    y = np.repeat(np.arange(len(sizes)), sizes)
    model = kind(probability=True, **{"nu": 0.09} if kind is jk.NuSVC else {})
    model.fit(table.X[: len(y)] + 0.3 * y[:, None], y)
    found = model.predict_proba(table.new)
    assert_array_equal(found.argmax(axis=1), model.predict(table.new))
    assert_allclose(found.sum(axis=1), 1)
    assert_allclose(np.exp(model.predict_log_proba(table.new)), found)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_they_are_near_the_true_posterior(n_classes):
    random = np.random.default_rng(0)
    means, y = 1.5 * np.eye(4)[:n_classes], np.arange(120 * n_classes) % n_classes
    X, new = (means[y] + random.normal(size=(len(y), 4)) for _ in range(2))
    found = jk.SVC(kernel="linear", probability=True).fit(X, y).predict_proba(new)
    assert np.abs(found - softmax(new @ means.T, axis=1)).mean() < 0.05


def test_a_model_that_memorises_noise_is_not_confident(table):
    y = np.random.default_rng(0).integers(2, size=150)
    model = jk.SVC(C=1e3, gamma=3, probability=True).fit(table.X, y)
    assert ((model.decision_function(table.X) > 0) == y).all()
    # A sigmoid on the training values would give these rows Platt's target, about 0.99.
    assert model.predict_proba(table.X).max() < 0.8


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_the_sigmoid_is_a_logistic_regression_on_smoothed_targets(table):
    values, y = 1e-4 * table.X[:, 1] + 7, 2.0 * table.two - 1
    targets = np.where(y > 0, 1 - 1 / (np.sum(y > 0) + 2), 1 / (np.sum(y < 0) + 2))
    peer = LogisticRegression(C=np.inf, tol=1e-12).fit(
        np.tile(table.X[:, 1:2], (2, 1)),
        np.repeat([1, 0], 150),
        np.tile(table.weights, 2) * np.append(targets, 1 - targets),
    )
    A, B = sigmoid(values, y, table.weights)
    assert_allclose(-(A * values + B), peer.decision_function(table.X[:, 1:2]), atol=1e-5)


def test_coupling_recovers_probabilities_from_their_ratios():
    truth = np.random.default_rng(0).dirichlet(np.ones(5), 20)
    first, second = pairs(5)
    logits = np.log(truth[:, first] / truth[:, second])
    assert_allclose(probabilities(logits, -np.ones(10), np.zeros(10), 5), truth)


def test_they_repeat_and_need_the_option(table):
    first, second = (jk.SVC(probability=True).fit(table.X, table.three) for _ in range(2))
    assert_array_equal(first.predict_proba(table.new), second.predict_proba(table.new))
    assert not hasattr(jk.SVC(), "predict_proba")
