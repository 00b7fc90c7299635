"""The search takes the pipelines, metadata, scorers and optimisers that its peers take."""

import dataclasses
import pickle

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, get_config, svm
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from jaxkern.tuning.losses import LOSSES

random = np.random.default_rng(0)
X, WEIGHTS = random.normal(size=(120, 4)), random.uniform(0.1, 3, 120)
Y = np.where(X[:, 0] * X[:, 1] + 0.3 * random.normal(size=120) > 0, "yes", "no")
GROUPS = np.arange(120) // 8


def search(model, cv=3, **arguments):
    return jk.GradientSearchCV(model, cv=cv, max_iter=3, **arguments)


def scaled(scaler=None, machine=None):
    return Pipeline([("scaler", scaler or StandardScaler()), ("svc", machine or jk.SVC())])


@pytest.fixture
def routing():
    with config_context(enable_metadata_routing=True):
        yield


@pytest.mark.parametrize(
    "steps",
    [
        [("a", "passthrough"), ("b", StandardScaler()), ("c", jk.SVC())],
        [("a", StandardScaler()), ("b", None), ("c", jk.SVC())],
        [("a", make_pipeline(StandardScaler())), ("b", make_pipeline(jk.SVC()))],
        [("a", "passthrough"), ("b", make_pipeline(None, make_pipeline(scaled())))],
    ],
    ids=["passthrough", "none", "nested", "deep"],
)
@pytest.mark.parametrize("cached", [False, True])
def test_any_arrangement_of_steps_is_tuned_alike(steps, cached, tmp_path):
    model = Pipeline(steps, memory=str(tmp_path) if cached else None)
    found, expected = search(model).fit(X, Y), search(scaled()).fit(X, Y)
    assert_allclose(found.decision_function(X), expected.decision_function(X))
    refitted = clone(model).set_params(**found.best_params_).fit(X, Y)
    assert_allclose(refitted.decision_function(X), found.decision_function(X))
    assert found.relevance_ == pytest.approx(expected.relevance_)


def test_a_pipeline_with_no_real_step_is_the_machine_alone():
    found = search(Pipeline([("a", "passthrough"), ("b", jk.SVC())])).fit(X, Y)
    assert found.best_loss_ == search(jk.SVC()).fit(X, Y).best_loss_


def test_weights_may_be_addressed_to_the_machine():
    found = search(scaled()).fit(X, Y, svc__sample_weight=WEIGHTS)
    assert found.best_loss_ == search(scaled()).fit(X, Y, WEIGHTS).best_loss_
    theirs = scaled(machine=svm.SVC()).set_params(**found.best_params_)
    theirs.fit(X, Y, svc__sample_weight=WEIGHTS)
    assert_allclose(found.decision_function(X), theirs.decision_function(X), atol=0.01)


class Witness(TransformerMixin, BaseEstimator):
    """Fails unless each row comes with its own weight."""

    def fit(self, X_, y, sample_weight=None):
        assert_array_equal(sample_weight, WEIGHTS[np.isin(X[:, 0], X_[:, 0])])
        self.seen_ = len(X_)
        return self

    def transform(self, X):
        return X


def test_a_step_gets_the_weights_of_its_rows():
    model, params = scaled(Witness()), {"scaler__sample_weight": WEIGHTS}
    assert search(model).fit(X, Y, **params).best_estimator_[0].seen_ == 120
    chosen = jk.select_kernel(X, Y, model, candidates=[jk.Gaussian()], max_time=0, **params)
    assert chosen.estimator[0].seen_ == 120
    assert len(jk.nested_score(search(model), X, Y, cv=2, **params).scores) == 2


@pytest.mark.parametrize("name", ["sample_weight", "alias"])
def test_requests_are_followed(routing, name):
    expected = search(jk.SVC(), GroupKFold(3)).fit(X, Y, WEIGHTS, GROUPS)
    request = {"sample_weight": name if name == "alias" else True}
    model = scaled(Witness().set_fit_request(**request), jk.SVC().set_fit_request(**request))
    found = search(model, GroupKFold(3)).fit(X, Y, groups=GROUPS, **{name: WEIGHTS})
    assert found.best_loss_ == pytest.approx(expected.best_loss_)
    assert found.score(X, Y) == expected.score(X, Y)
    chosen = jk.select_kernel(
        X, Y, model, candidates=[jk.RBF()], cv=GroupKFold(3), groups=GROUPS, **{name: WEIGHTS}
    )
    theirs = svm.SVC(C=chosen.estimator[-1].C, gamma=float(chosen.kernel.gamma)).fit(X, Y, WEIGHTS)
    assert_allclose(chosen.estimator.decision_function(X), theirs.decision_function(X), atol=0.02)


def test_a_machine_that_declines_the_weights_gets_none(routing):
    witness = Witness().set_fit_request(sample_weight=True)
    model = scaled(witness, jk.SVC().set_fit_request(sample_weight=False))
    expected = search(jk.SVC()).fit(X, Y).best_loss_
    assert search(model).fit(X, Y, WEIGHTS).best_loss_ == pytest.approx(expected)


def test_an_outer_loop_routes_to_the_search(routing):
    inner, params = search(scaled(), GroupKFold(2)), {"groups": GROUPS, "sample_weight": WEIGHTS}
    theirs = cross_validate(inner, X, Y, cv=GroupKFold(2), params=params, error_score="raise")
    assert jk.nested_score(inner, X, Y, **params).scores == pytest.approx(theirs["test_score"])


def weighing(estimator, score=True):
    return estimator.set_fit_request(sample_weight=True).set_score_request(sample_weight=score)


def assert_as_grid_search(model, y, scoring=None, **params):
    """The scores of the candidates and of the best model are those that `GridSearchCV` gives."""
    ours = search(model, KFold(3), scoring=scoring).fit(X, y, **params)
    grid = [{name: [value] for name, value in step["params"].items()} for step in ours.history_]
    theirs = GridSearchCV(model, grid, scoring=scoring, cv=KFold(3), error_score="raise")
    theirs.set_params(refit=lambda _: ours.best_index_).fit(X, y, **params)
    assert_allclose(*(each.cv_results_["mean_test_score"] for each in (ours, theirs)), atol=1e-3)
    params = {n: params[n] for n in theirs.get_metadata_routing().consumes("score", params)}
    assert ours.score(X, y, **params) == pytest.approx(theirs.score(X, y, **params))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("wrapper", "kind", "y"),
    [
        (OneVsRestClassifier, jk.SVC, np.digitize(X[:, 0], [-0.5, 0.5])),
        (MultiOutputClassifier, jk.SVC, np.digitize(X[:, :2], [-0.5, 0.5])),
        (MultiOutputRegressor, jk.SVR, X[:, :2] ** 2),
        (TransformedTargetRegressor, jk.SVR, X[:, 0] ** 2),
    ],
)
def test_a_wrapper_is_scored_under_routing(routing, wrapper, kind, y, weighted):
    model = wrapper(weighing(kind()) if weighted else kind())
    if weighted and hasattr(model, "set_score_request"):
        model.set_score_request(sample_weight=True)
    assert_as_grid_search(model, y, **{"sample_weight": WEIGHTS} if weighted else {})
    assert (cross_val_score(search(model), X, y, cv=2, error_score="raise") > 0).all()


@pytest.mark.parametrize("kind", [jk.SVC, svm.SVC])
@pytest.mark.parametrize("request_", [True, False, "alias"])
@pytest.mark.parametrize("by_scorer", [False, True])
def test_a_score_gets_the_weights_that_it_requests(routing, by_scorer, request_, kind):
    machine = weighing(kind(), True if by_scorer else request_)
    model = scaled(StandardScaler().set_fit_request(sample_weight=False), machine)
    scorer = make_scorer(accuracy_score).set_score_request(sample_weight=request_)
    params = {"sample_weight": WEIGHTS} | ({"alias": WEIGHTS**-2} if request_ == "alias" else {})
    scoring = scorer if by_scorer else None
    if kind is jk.SVC:
        # scikit-learn's `Pipeline.score` fails unless its last step requests "sample_weight".
        assert_as_grid_search(model if by_scorer else machine, Y, scoring, **params)
    inner = search(model, scoring=scoring)
    found = cross_validate(inner, X, Y, cv=KFold(2), params=params, return_estimator=True)
    weights = {True: WEIGHTS[:60], False: None, "alias": WEIGHTS[:60] ** -2}[request_]
    expected = accuracy_score(Y[:60], found["estimator"][0].predict(X[:60]), sample_weight=weights)
    assert found["test_score"][0] == pytest.approx(expected)
    assert jk.nested_score(inner, X, Y, cv=KFold(2), **params).scores[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    "wrap", [lambda model: model, OneVsRestClassifier], ids=["bare", "wrapped"]
)
@pytest.mark.parametrize(
    "options", [{"scoring": "accuracy"}, {"return_train_score": True}], ids=str
)
def test_without_requests_the_machine_and_the_score_take_the_weights(routing, options, wrap):
    # From scikit-learn 1.10, a scaler requests the weights by itself.
    automatic = get_config().keys() & {"enable_metadata_auto_requests"}
    with config_context(**dict.fromkeys(automatic, False)):
        found = search(wrap(scaled()), **options).fit(X, Y, WEIGHTS)
    with config_context(enable_metadata_routing=False):
        expected = search(scaled(), **options).fit(X, Y, WEIGHTS)
    assert found.best_score_ == pytest.approx(expected.best_score_)
    assert found.score(X, Y, WEIGHTS) == pytest.approx(expected.score(X, Y, WEIGHTS))


@pytest.mark.parametrize(
    "params",
    [{"weights": WEIGHTS}, {"svm__sample_weight": WEIGHTS}, {"svc__groups": GROUPS}],
    ids=lambda params: next(iter(params)),
)
def test_metadata_that_nothing_takes_is_refused(params):
    with pytest.raises(TypeError, match=f"{next(iter(params))}, which nothing"):
        search(scaled()).fit(X, Y, **params)


def test_a_splitter_sees_the_labels():
    class Splitter(KFold):
        def split(self, X, y, groups=None):
            assert_array_equal(y, Y)
            return super().split(X)

    expected = search(jk.SVC(), KFold(3)).fit(X, Y).best_loss_
    assert search(jk.SVC(), Splitter(3)).fit(X, Y).best_loss_ == expected


def test_a_plain_function_scores_the_outer_folds():
    def misses(model, X, y):
        return np.sum(model.predict(X) != y)

    inner = search(jk.SVC())
    expected = cross_val_score(inner, X, Y, cv=KFold(2), scoring=misses)
    assert_array_equal(jk.nested_score(inner, X, Y, cv=KFold(2), scoring=misses).scores, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scoring": ["accuracy", "f1"]}, "one name or one function"),
        ({"scoring": "neg_log_loss"}, "probability=True"),
        ({"scoring": "neg_max_error", "sample_weight": WEIGHTS}, "takes no sample_weight"),
        ({"scoring": lambda y, predicted: 0}, r"must take \(model, X, y\)"),
        ({"scoring": lambda model, X, y: 0, "sample_weight": WEIGHTS}, "X, y, sample_weight"),
    ],
)
def test_a_scorer_that_would_fail_is_refused_before_any_work(arguments, message):
    with pytest.raises(TypeError, match=message):
        jk.nested_score(search(jk.SVC(), callback=pytest.fail), X, Y, **arguments)


def test_an_optimiser_that_accumulates_gradients_takes_the_same_steps():
    plain, slow = (
        search(jk.SVC(), optimizer=optimizer).fit(X, Y)
        for optimizer in (optax.adam(0.3), optax.MultiSteps(optax.adam(0.3), 20))
    )
    assert slow.best_params_ == pytest.approx(plain.best_params_)
    assert slow.best_loss_ < slow.history_[0]["loss"]


def test_an_optimiser_that_needs_more_than_a_vector_is_refused_before_any_work():
    optimizer = optax.lookahead(optax.adam(0.3), 3, 0.5)
    with pytest.raises(TypeError, match=r"lookahead.*cv_loss"):
        search(jk.SVC(), optimizer=optimizer, callback=pytest.fail).fit(X, Y)


def test_a_search_with_an_optimiser_can_be_pickled():
    fitted = search(jk.SVC(), optimizer=optax.adam(0.3)).fit(X, Y)
    again = pickle.loads(pickle.dumps(fitted))
    assert_array_equal(again.predict(X), fitted.predict(X))
    assert clone(again).fit(X, Y).best_params_ == fitted.best_params_


def test_a_metric_is_given_the_class_with_which_a_row_is_confused():
    labels = np.arange(90) % 3
    rows = np.array([0, 9, 0.5])[labels, None] + np.random.default_rng(0).normal(size=(90, 2))
    pairs = set()

    def metric(predicted, y, weights):
        pairs.update(zip(y.tolist(), predicted.tolist(), strict=True))
        return 0.0

    loss = dataclasses.replace(LOSSES["log_loss"], metric=metric)
    jk.GradientSearchCV(jk.SVC(), loss=loss, max_iter=1).fit(rows, labels)
    assert pairs == {(0, 0), (0, 2), (1, 1), (2, 0), (2, 2)}
