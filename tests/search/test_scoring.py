"""`GradientSearchCV` in the place of `GridSearchCV`."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import svm
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.metrics import average_precision_score, f1_score, get_scorer, make_scorer
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from jaxkern.tuning.losses import average_precision_loss

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(1200, 4))
NOISY = ROWS + 0.4 * RANDOM.normal(size=ROWS.shape)
X, NEW, FOLDS = ROWS[:200], ROWS[200:], KFold(3, shuffle=True, random_state=0)
TWO, FOUR = NOISY[:, 0] * NOISY[:, 1] > 0.3, NOISY.argmax(axis=1)
NUMBERS = 30 * np.sin(2 * ROWS[:, :2]) + 3 * NOISY[:, 2:]


@pytest.mark.parametrize(
    ("model", "y", "scoring", "loss"),
    [
        (svm.SVC(), TWO, None, "log_loss"),
        (svm.SVC(), FOUR, None, "log_loss"),
        (svm.SVC(cache_size=1e-9), FOUR, None, "log_loss"),
        (make_pipeline(StandardScaler(), svm.SVC()), FOUR, None, "log_loss"),
        (svm.SVR(), NUMBERS[:, 0], None, "huber"),
        (svm.SVC(tol=1e-8), TWO, "average_precision", "average_precision"),
        (svm.SVC(tol=1e-8), FOUR, "f1_macro", "balanced_accuracy"),
        (svm.SVC(), TWO, make_scorer(f1_score, pos_label=False), "log_loss"),
        (svm.SVC(), TWO, lambda model, X, y: np.mean(model.predict(X) == y), "log_loss"),
        (svm.SVR(), NUMBERS[:, 0], "neg_mean_absolute_error", "absolute_error"),
    ],
)
def test_results_are_those_of_a_grid_over_the_same_points(model, y, scoring, loss):
    search = jk.GradientSearchCV(model, scoring=scoring, cv=FOLDS, max_iter=5).fit(X, y[:200])
    points = [
        {name: [value] for name, value in each.items()} for each in search.cv_results_["params"]
    ]
    grid = GridSearchCV(model, points, scoring=scoring, cv=FOLDS).fit(X, y[:200])
    ours, theirs = pd.DataFrame(search.cv_results_), pd.DataFrame(grid.cv_results_)
    compared = [name for name in theirs if name.startswith(("split", "param_")) or "n_test" in name]
    np.testing.assert_allclose(
        ours[compared].astype(float), theirs[compared].astype(float), atol=2e-3
    )
    assert search.best_score_ == ours.mean_test_score[search.best_index_]
    assert search.best_params_ == ours.params[search.best_index_]
    assert (search.history_[0]["loss_name"], search.n_splits_) == (loss, 3)
    if scoring:
        assert ours.rank_test_score[search.best_index_] == 1
        expected = get_scorer(scoring)(search.best_estimator_, NEW, y[200:])
        assert search.score(NEW, y[200:]) == expected


def test_several_scores_and_a_function_that_chooses():
    scoring, model = ["recall", "roc_auc"], jk.SVC()
    search = jk.GradientSearchCV(model, scoring=scoring, refit="roc_auc", return_train_score=True)
    results = search.set_params(max_iter=4).fit(X, TWO[:200]).cv_results_
    assert search.best_score_ == results["mean_test_roc_auc"].max()
    assert (results["mean_train_recall"] > results["mean_test_recall"]).all()
    search.set_params(refit=lambda results: results["mean_test_recall"].argmin()).fit(X, TWO[:200])
    assert search.best_index_ == search.cv_results_["mean_test_recall"].argmin()
    assert search.cv_results_["param_C"][search.best_index_] == search.best_estimator_.C
    with pytest.raises(ValueError, match="refit must name one"):
        search.set_params(refit=True).fit(X, TWO[:200])
    with pytest.raises(TypeError, match="probability=True"):
        jk.GradientSearchCV(model, scoring="neg_log_loss").fit(X, TWO[:200])


@pytest.mark.parametrize(
    ("model", "y", "name"),
    [
        (OneVsRestClassifier(jk.SVC(C=0.01)), FOUR, "estimator__C"),
        (OneVsRestClassifier(jk.SVC(C=0.01)), np.c_[TWO, FOUR == 1, FOUR == 2], "estimator__C"),
        (
            make_pipeline(StandardScaler(), MultiOutputRegressor(jk.SVR())),
            NUMBERS,
            "multioutputregressor__estimator__C",
        ),
        (
            TransformedTargetRegressor(
                make_pipeline(StandardScaler(), jk.SVR(C=0.01)), func=np.log, inverse_func=np.exp
            ),
            np.exp(NUMBERS[:, 0] / 20),
            "regressor__svr__C",
        ),
    ],
    ids=["classes", "labels", "targets", "transformed"],
)
def test_it_tunes_through_a_wrapper(model, y, name):
    search = jk.GradientSearchCV(model, cv=FOLDS).fit(X, y[:200])
    gamma = name.replace("__C", "__gamma")
    grid = GridSearchCV(model, {name: [1, 10, 100], gamma: [0.03, 0.1, 0.3]}, cv=FOLDS, n_jobs=1)
    assert search.score(NEW, y[200:]) > grid.fit(X, y[:200]).score(NEW, y[200:]) - 0.02
    best = clone(model).set_params(**search.best_params_)
    assert search.best_score_ == pytest.approx(cross_val_score(best, X, y[:200], cv=FOLDS).mean())


@pytest.mark.parametrize("seed", range(3))
def test_smooth_average_precision_is_near_the_real_one(seed):
    y = np.where(np.random.default_rng(seed).random(1200) < 0.2, 1.0, -1.0)
    values, weights = y * seed / 2 + ROWS[:, 0], 1 + ROWS[:, 1] ** 2
    expected = average_precision_score(y, values, sample_weight=weights)
    assert 1 - average_precision_loss(*map(jnp.asarray, (values, y, weights))) == pytest.approx(
        expected, abs=0.02
    )


@pytest.mark.parametrize("scoring", ["roc_auc", "accuracy"])
def test_sample_weights_count_in_the_scores(scoring):
    y, weights = TWO[:200], np.exp(2 * NEW[:200, 0])
    search = jk.GradientSearchCV(svm.SVC(tol=1e-8), scoring=scoring, cv=FOLDS)
    search.fit(X, y, sample_weight=weights)
    model = svm.SVC(tol=1e-8, **search.best_params_)
    expected = [
        get_scorer(scoring)(model.fit(X[a], y[a], weights[a]), X[b], y[b], sample_weight=weights[b])
        for a, b in FOLDS.split(X)
    ]
    assert search.best_score_ == pytest.approx(np.mean(expected), abs=1e-4)


def test_a_search_around_scikit_learns_estimator_can_be_saved(tmp_path):
    model = make_pipeline(StandardScaler(), svm.SVC(C=3.0))
    search = jk.GradientSearchCV(model).fit(X, TWO[:200])
    jk.save(search, tmp_path / "m.jk")
    loaded = jk.load(tmp_path / "m.jk")
    np.testing.assert_array_equal(loaded.decision_function(NEW), search.decision_function(NEW))
    assert loaded.estimator[-1].C == 3.0
    assert type(search.estimator[-1]) is svm.SVC


def test_given_matrices_are_scored_like_a_precomputed_one():
    matrix, y = (1 + X @ X.T) ** 2, TWO[:200]
    given, alone = (
        jk.GradientSearchCV(jk.SVC(kernel=kernel), scoring="roc_auc", cv=FOLDS)
        for kernel in (jk.Given(1), "precomputed")
    )
    found = jk.nested_score(given, [np.eye(200), matrix], y)
    np.testing.assert_allclose(found.scores, jk.nested_score(alone, matrix, y).scores, atol=1e-3)


@pytest.mark.parametrize("landmarks", [40, 200])
def test_many_classes_on_landmarks_have_the_scores_of_their_votes(landmarks):
    model = jk.SVC(n_landmarks=landmarks)
    search = jk.GradientSearchCV(model, cv=FOLDS, max_iter=2).fit(X, FOUR[:200])
    refitted = cross_val_score(search.best_estimator_, X, FOUR[:200], cv=FOLDS)
    # A refit has other landmarks, so a few of the 200 rows may differ.
    assert search.best_score_ == pytest.approx(refitted.mean(), abs=0.03)


def test_a_subclass_keeps_its_own_fit():
    class Marked(jk.SVC):
        def fit(self, X, y):
            super().fit(X, y).marked_ = True
            return self

    assert jk.GradientSearchCV(Marked(), max_iter=2).fit(X, TWO[:200]).best_estimator_.marked_
