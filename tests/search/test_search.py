"""The search on small tables. Nearly all have four features, so that little is compiled."""

import functools
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import kernel_ridge, metrics, svm
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    LeaveOneOut,
    PredefinedSplit,
    TimeSeriesSplit,
    cross_val_predict,
)

import jaxkern as jk
from jaxkern.tuning.held_out import HeldOut
from jaxkern.tuning.losses import log_likelihood

random = np.random.default_rng(0)
ROWS = random.normal(size=(2200, 4))
SIGNAL = np.sin(2 * ROWS[:, 0]) + ROWS[:, 1] + 0.3 * random.normal(size=2200)
X, NEW, TARGET, Y, NEW_Y = ROWS[:200], ROWS[200:], SIGNAL[:200], SIGNAL[:200] > 0, SIGNAL[200:] > 0
WEIGHTS = random.uniform(0.5, 2, 200)


def tune(model=None, X=X, y=Y, sample_weight=None, groups=None, cv=3, **arguments):
    search = jk.GradientSearchCV(jk.SVC() if model is None else model, cv=cv, **arguments)
    return search.fit(X, y, sample_weight, groups)


@functools.cache
def default_search():
    return tune()


def held_out(model, folds, y=Y, weights=WEIGHTS, method="decision_function"):
    """A scikit-learn model's pooled held-out values, with their targets and weights."""
    rows = np.concatenate([tested for _, tested in folds])
    fits = ((model.fit(X[train], y[train], weights[train]), tested) for train, tested in folds)
    values = np.concatenate([getattr(fit, method)(X[tested]) for fit, tested in fits])
    return values, y[rows], weights[rows]


def losses(search):
    return [step["loss"] for step in search.history_]


def test_it_is_as_accurate_as_a_grid_in_few_evaluations():
    search = tune(cv=None)
    grid = {"C": 2.0 ** np.arange(-1, 8, 2), "gamma": 2.0 ** np.arange(-7, 2, 2)}
    theirs = GridSearchCV(svm.SVC(), grid).fit(X, Y)
    assert search.score(NEW, NEW_Y) > theirs.score(NEW, NEW_Y) - 0.01
    assert search.n_iter_ <= 11
    assert search.stop_reason_ == "converged"
    assert search.best_loss_ == min(losses(search)) < losses(search)[0]
    assert search.history_[search.best_index_]["params"] == search.best_params_
    refitted = svm.SVC(**search.best_params_).fit(X, Y)
    assert_allclose(search.decision_function(NEW), refitted.decision_function(NEW), atol=0.02)
    assert_array_equal(pickle.loads(pickle.dumps(search)).predict(NEW), search.predict(NEW))


@pytest.mark.parametrize(
    ("cv", "groups"),
    [
        (4, None),
        (TimeSeriesSplit(3), None),
        (GroupKFold(3), np.arange(200) // 7),
        (PredefinedSplit([-1] * 150 + [0] * 50), None),
    ],
)
def test_the_weighted_loss_and_metric_match_libsvm_on_any_folds(cv, groups):
    shared = {"tol": 1e-6, "class_weight": {True: 2.0, False: 1.0}}
    search = tune(jk.SVC(**shared), sample_weight=WEIGHTS, groups=groups, cv=cv, max_iter=2)
    step = search.history_[-1]
    values, y, weights = held_out(svm.SVC(**shared, **step["params"]), jk.folds(Y, cv, groups))
    each, _ = log_likelihood(values, 2.0 * y - 1, weights * (1 + y))
    assert step["loss"] == pytest.approx(np.average(each, weights=weights * (1 + y)), rel=1e-4)
    assert step["metric"] == pytest.approx(np.average((values > 0) == y, weights=weights))


def test_f1_is_that_of_the_second_class():
    y = np.where(TARGET > 1, "yes", "no")
    search = tune(jk.SVC(tol=1e-6), y=y, sample_weight=WEIGHTS, loss="f1")
    found, y, weights = held_out(
        svm.SVC(**search.best_params_), jk.folds(y, 3), y, method="predict"
    )
    expected = metrics.f1_score(y, found, pos_label="yes", sample_weight=weights)
    assert search.history_[search.best_index_]["metric"] == pytest.approx(expected)
    assert search.best_loss_ < losses(search)[0]


def test_a_users_loss_sees_decision_values_and_its_scale_does_not_matter():
    def lopsided(scale):
        return lambda f, y, weights: scale * jnp.average((f - y - 0.3) ** 2, weights=weights)

    tiny, huge = (tune(sample_weight=WEIGHTS, loss=lopsided(scale)) for scale in (1e-6, 1e6))
    values, y, weights = held_out(svm.SVC(**huge.best_params_), jk.folds(Y, 3))
    expected = 1e6 * np.average((values - 2 * y + 0.7) ** 2, weights=weights)
    assert huge.best_loss_ == pytest.approx(expected, rel=0.01)
    assert huge.best_loss_ < losses(huge)[0]
    assert tiny.best_params_ == pytest.approx(huge.best_params_, rel=0.05)


def test_many_classes_report_the_rows_that_win_all_their_pairs():
    y = np.digitize(TARGET, [-1, 0])
    search = tune(jk.SVC(tol=1e-6), y=y, sample_weight=WEIGHTS, loss="balanced_accuracy")
    found, y, weights = held_out(
        svm.SVC(**search.best_params_), jk.folds(y, 3), y, method="predict"
    )
    expected = metrics.balanced_accuracy_score(y, found, sample_weight=weights)
    assert expected - 0.02 < search.history_[search.best_index_]["metric"] < expected + 1e-9
    assert search.best_loss_ < losses(search)[0]


def test_a_class_may_be_missing_from_a_fold():
    y = np.repeat([0, 1, 2], [20, 20, 1])
    search = tune(X=X[:41] + 4 * y[:, None], y=y)
    assert search.classes_.tolist() == [0, 1, 2]
    assert search.predict([[0.0] * 4, [4.0] * 4]).tolist() == [0, 1]


def test_units_do_not_matter():
    plain, scaled = default_search(), tune(X=1e6 * X)
    assert scaled.best_params_["gamma"] == pytest.approx(plain.best_params_["gamma"] / 1e12, 0.05)
    assert np.mean(plain.predict(NEW) == scaled.predict(1e6 * NEW)) > 0.995


@pytest.mark.parametrize("start", [{"C": 1e-8, "gamma": 1e4}, {"C": 1e7, "gamma": 1e-9}])
def test_a_bad_start_does_no_harm(start):
    assert tune(jk.SVC(**start)).best_loss_ == pytest.approx(default_search().best_loss_, abs=0.005)


def test_it_leaves_the_plateau_of_a_kernel_that_is_far_too_wide():
    rows = np.column_stack([np.linspace(0, 1, 250), np.zeros((250, 3))])
    search = tune(X=rows, y=np.sin(24 * np.pi * rows[:, 0]) > 0)
    assert losses(search)[0] > 0.68
    assert search.history_[search.best_index_]["metric"] > 0.85


def test_one_per_cent_of_positives_are_found():
    y = np.linalg.norm(ROWS[:, :2] - 0.5, axis=1) < 0.17
    rows = ROWS * [1, 1, 0, 0]
    assert y.mean() < 0.012
    assert not svm.SVC().fit(rows[:1000], y[:1000]).predict(rows).any()
    found = tune(X=rows[:1000], y=y[:1000]).predict(rows[1000:])
    assert metrics.f1_score(y[1000:], found) > 0.6


def test_markers_fix_and_bound_the_machine():
    assert tune(jk.SVC(C=jk.Fixed(3.0))).best_params_.keys() == {"gamma"}
    search = tune(jk.SVC(C=jk.Bounded(0.02, 0.01, 0.5)))
    assert all(0.01 <= step["params"]["C"] <= 0.5 for step in search.history_)
    assert tune(jk.SVC(C=jk.Fixed(3.0), gamma=jk.Fixed(0.1))).n_iter_ == 1


@pytest.mark.parametrize("optimizer", [optax.adam(0.3), optax.lbfgs()], ids=["adam", "line search"])
def test_an_optax_optimiser_reaches_the_same_loss(optimizer):
    search = tune(optimizer=optimizer)
    assert search.best_loss_ == pytest.approx(default_search().best_loss_, abs=0.005)


@pytest.mark.parametrize("reason", ["callback", "interrupted"])
def test_stopping_early_keeps_the_best_model(reason):
    seen = []

    def callback(step):
        seen.append(step)
        if len(seen) == 3 and reason == "interrupted":
            raise KeyboardInterrupt
        return len(seen) == 3

    search = tune(callback=callback)
    assert (search.stop_reason_, search.history_) == (reason, seen)
    best = min(seen, key=lambda step: step["loss"])
    assert best["params"]["C"] == search.best_estimator_.C


def test_budgets_end_the_search():
    assert (tune(max_iter=2).stop_reason_, tune(max_iter=2).n_iter_) == ("max_iter", 2)
    search = tune(max_time=0, refit=False)
    assert (search.stop_reason_, search.n_iter_) == ("max_time", 1)
    with pytest.raises(NotFittedError, match="refit=False"):
        search.predict(NEW)


def test_progress_goes_to_standard_error(capsys):
    tune(verbose=True, max_iter=2)
    out, err = capsys.readouterr()
    assert not out
    assert "step 2, log_loss" in err


def test_max_samples_tunes_on_some_rows_and_refits_on_all():
    search = tune(max_samples=80, cv=TimeSeriesSplit(3))
    assert all(50 < step["rows"] < 70 for step in search.history_)
    assert search.best_estimator_.shape_fit_ == X.shape


def test_large_data_starts_on_a_subsample_and_ends_on_all_rows(monkeypatch):
    expected = default_search().best_loss_
    monkeypatch.setattr("jaxkern.tuning.held_out._SUBSAMPLE", 60)
    search = tune()
    assert (search.history_[0]["rows"], search.history_[search.best_index_]["rows"]) == (60, 200)
    assert search.best_loss_ < expected + 0.005


def test_sparse_rows_gram_matrices_and_probabilities_are_tuned_alike():
    fixed, gram = jk.SVC(gamma=jk.Fixed(0.2)), metrics.pairwise.rbf_kernel
    expected = tune(fixed).best_loss_
    searches = [
        tune(clone(fixed).set_params(probability=True), scipy.sparse.csr_array(X)),
        tune(jk.SVC(kernel="precomputed"), gram(X, gamma=0.2)),
        tune(jk.SVC(kernel=lambda A, B: gram(A, B, gamma=0.2))),
    ]
    assert [search.best_loss_ for search in searches] == pytest.approx([expected] * 3, abs=1e-3)
    assert_array_equal(searches[0].predict_proba(NEW).argmax(axis=1), searches[0].predict(NEW))


def test_ridge_is_tuned_on_its_leave_one_out_error():
    search = tune(jk.KernelRidge(kernel="rbf"), X[:40], TARGET[:40], cv=None)
    theirs = kernel_ridge.KernelRidge(kernel="rbf", **search.best_params_)
    found = cross_val_predict(theirs, X[:40], TARGET[:40], cv=LeaveOneOut())
    assert search.best_loss_ == pytest.approx(np.mean((found - TARGET[:40]) ** 2))

    def left_out(alpha, gamma):
        K = metrics.pairwise.rbf_kernel(X[:40], gamma=gamma)
        inverse = np.linalg.inv(K + alpha * np.eye(40))
        return np.mean((inverse @ TARGET[:40] / inverse.diagonal()) ** 2)

    grid = 2.0 ** np.arange(-10, 4)
    assert search.best_loss_ < min(left_out(alpha, gamma) for alpha in grid for gamma in grid)


def test_the_absolute_error_does_not_depend_on_the_targets_units():
    plain, scaled = (
        tune(jk.SVR(), y=u * TARGET, loss="absolute_error", max_iter=4) for u in (1, 1e4)
    )
    assert scaled.best_loss_ == pytest.approx(1e4 * plain.best_loss_, rel=0.005)
    assert plain.best_loss_ < losses(plain)[0]


def test_alignment_tunes_the_kernel_and_folds_tune_c():
    search = tune(loss="alignment")
    gamma = search.best_params_["gamma"]
    reached = max(s["metric"] for s in search.history_ if s["metric_name"] == "alignment")
    below, at, above = (jk.alignment(jk.RBF(factor * gamma), X, Y) for factor in (1 / 3, 1, 3))
    assert reached == pytest.approx(float(at))
    assert at > max(below, above)
    assert search.history_[-1]["params"]["C"] != search.history_[0]["params"]["C"]


def test_the_radius_margin_bound_needs_no_folds():
    search = tune(loss="radius_margin", cv=[])
    assert search.best_loss_ < losses(search)[0]
    assert search.score(NEW, NEW_Y) > 0.8


def test_lengths_per_feature_find_the_columns_that_matter_whatever_their_scale():
    frame = pd.DataFrame(ROWS * [1e3, 1e-3, 1, 1e6], columns=list("abcd"))
    y = ROWS[:, 0] * ROWS[:, 1] > 0
    search = tune(jk.SVC(kernel=jk.Gaussian(per_feature=True)), frame[:200], y[:200])
    shared = tune(X=X, y=y[:200]).score(NEW, y[200:])
    assert search.score(frame[200:], y[200:]) > shared + 0.02
    assert search.shrinkage_["kernel__sigma"] > 0.8
    lengths = search.best_params_["kernel__sigma"] / frame.std().to_numpy()
    assert lengths[2:].min() > 5 * lengths[:2].max()
    assert search.relevance_["a"] + search.relevance_["b"] > 0.95


def test_a_search_that_finds_nothing_says_what_to_try():
    with pytest.warns(UserWarning, match="guessing.*StandardScaler"):
        tune(X=NEW[:200])


def test_lengths_per_feature_stay_together_where_features_are_alike():
    search = tune(
        jk.SVC(kernel=jk.Gaussian(per_feature=True)),
        X + 0.7 * WEIGHTS[:, None] ** 2,
        WEIGHTS > 1.25,
    )
    lengths = search.best_params_["kernel__sigma"]
    assert search.shrinkage_["kernel__sigma"] < 0.5
    assert lengths.max() < 1.5 * lengths.min()


def test_relevance_of_a_linear_model_is_its_squared_standardised_weights():
    model = jk.SVC(kernel="linear").fit(X * [1, 2, 3, 4], Y)
    expected = model.coef_[0] ** 2 * model.support_vectors_.var(axis=0)
    found = jk.relevance(model)
    assert_allclose([found[f"x{j}"] for j in range(4)], expected / expected.sum())


def test_a_useless_term_gets_a_weight_of_zero():
    kernel = jk.Gaussian().on([0, 1]) + jk.Gaussian().on([2, 3])
    for model, y in [(jk.SVC(kernel=kernel), Y), (jk.SVR(kernel=kernel), TARGET)]:
        found = jk.parameters(tune(model, y=y).best_estimator_.kernel)
        assert found["gaussian_1__weight"] > found["gaussian_2__weight"] == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": svm.LinearSVC()}, TypeError, "tunes jaxkern's classifiers"),
        ({"model": jk.OneClassSVM()}, TypeError, "tunes jaxkern's classifiers"),
        ({"model": jk.SVC(max_iter=0)}, ValueError, "failed at every point.*limit of iterations"),
        ({"model": jk.SVR(), "loss": "radius_margin"}, ValueError, "for an exact SVC"),
        ({"loss": "hinge"}, ValueError, "'log_loss', 'accuracy'"),
        ({"loss": lambda f, y, w: jnp.nan * f[0]}, ValueError, "loss is not finite"),
        ({"y": np.arange(200) < 100, "cv": [(range(100), range(100, 200))]}, ValueError, "No fold"),
        ({"max_iter": 0}, ValueError, "max_iter"),
        ({"max_samples": 0.5}, ValueError, "max_samples"),
        ({"optimizer": "adam"}, TypeError, "optax.adam"),
        ({"callback": 3}, TypeError, "callback"),
    ],
)
def test_bad_arguments_are_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        tune(**arguments)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("ripples", [0, 9])
def test_one_fold_spares_the_look_at_a_narrow_kernel_only_where_it_would_lose(
    seed, ripples, monkeypatch
):
    random = np.random.default_rng(seed)
    X = random.uniform(-1, 1, (600, 2 if ripples else 8))
    y = X[:, 0] + 0.8 * np.sin(ripples * X).prod(axis=1) + 0.1 * random.normal(size=600) > 0
    raced = tune(X=X, y=y, cv=5)
    monkeypatch.setattr(HeldOut, "loses", lambda *_: False)
    whole = tune(X=X, y=y, cv=5)
    looks = [
        [s["accepted"] for s in each.history_ if s["stage"] == "explore"] for each in (raced, whole)
    ]
    assert looks == ([[True], [True]] if ripples else [[], [False]])
    assert raced.best_params_ == whole.best_params_


def test_a_subclass_with_fewer_arguments_and_no_default_is_tuned():
    class Narrow(jk.SVC):
        def __init__(self, C, gamma="scale"):
            super().__init__(C=C, gamma=gamma)

    assert tune(Narrow(2.0)).best_params_ == tune(jk.SVC(C=2.0)).best_params_


def test_the_look_at_a_narrow_kernel_does_not_depend_on_how_the_length_is_written(monkeypatch):
    monkeypatch.setattr(HeldOut, "loses", lambda *_: False)
    for kernel, name, power in (jk.Gaussian(), "kernel__sigma", 1), (jk.RBF(), "kernel__gamma", -2):
        start, *_, look = tune(jk.SVC(kernel=kernel)).history_
        ratio = (start["params"][name] / look["params"][name]) ** (1 / power)
        assert (look["stage"], ratio) == ("explore", pytest.approx(4.5, abs=0.02))
