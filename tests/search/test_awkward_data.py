"""Copies, units, order and outlying targets must not change how good a tuned model is."""

import functools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import svm
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss, r2_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, LeaveOneOut, train_test_split
from sklearn.pipeline import make_pipeline

import jaxkern as jk


def saddle(size, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(size, 5))
    return X, X[:, 0] * X[:, 1] + X[:, 2] + random.normal(size=size)


NEW, NEW_Y = saddle(3000, seed=100)
MACHINES = {
    "SVC": jk.SVC(),
    "NuSVC": jk.NuSVC(),
    "SVR": jk.SVR(),
    "NuSVR": jk.NuSVR(),
    "KernelRidge": jk.KernelRidge(kernel="rbf"),
    "SVC on landmarks": jk.SVC(n_landmarks=100),
    "SVR on landmarks": jk.SVR(n_landmarks=100),
    "KernelRidge on landmarks": jk.KernelRidge(kernel="rbf", n_landmarks=100),
}


def score(name, X, y, x_unit=1.0, y_unit=1.0, **arguments):
    search = jk.GradientSearchCV(MACHINES[name], **arguments)
    if "SVC" in name:
        return search.fit(x_unit * X, y > 0).score(x_unit * NEW, NEW_Y > 0)
    return search.fit(x_unit * X, y_unit * y).score(x_unit * NEW, y_unit * NEW_Y)


@functools.cache
def clean_score(name, seed):
    return score(name, *saddle(250, seed))


@pytest.mark.filterwarnings("ignore:The targets at positions")
@pytest.mark.parametrize("change", ["copy", "units", "shuffle", "spoil"])
@pytest.mark.parametrize(("seed", "name"), list(enumerate(MACHINES)))
def test_a_change_that_means_nothing_leaves_the_test_score(seed, name, change):
    (X, y), random, units = saddle(250, seed), np.random.default_rng(seed), ()
    if change == "copy":
        rows = random.permutation(np.repeat(np.arange(250), 2))
        X, y = X[rows], y[rows]
    elif change == "units":
        units = 10.0 ** random.uniform(-6, 6, 2)
    elif change == "shuffle":
        rows = random.permutation(250)
        X, y = X[rows], y[rows]
    else:
        y[random.integers(250)] *= -(10.0 ** random.uniform(4, 12))
    # Other folds of the same rows move the score by up to about this much.
    assert score(name, X, y, *units) == pytest.approx(clean_score(name, seed), abs=0.03)
    assert clean_score(name, seed) > (0.68 if "SVC" in name else 0.5)


@pytest.mark.parametrize("name", ["SVC", "SVR", "KernelRidge"])
def test_a_bootstrap_sample_is_tuned_as_its_distinct_rows_with_their_counts(name):
    X, y = saddle(250)
    rows = np.sort(np.random.default_rng(0).integers(0, 250, 250))
    distinct, counts = np.unique(rows, return_counts=True)
    y, search = y > 0 if name == "SVC" else y, jk.GradientSearchCV(MACHINES[name])
    expected = search.fit(X[distinct], y[distinct], counts).best_loss_
    assert search.fit(X[rows], y[rows]).best_loss_ == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("cv", [None, LeaveOneOut()], ids=str)
def test_ridge_leaves_copies_out_together_though_their_targets_differ(cv):
    X, y = saddle(60)
    twice = np.tile(X, (2, 1)), np.concatenate([y, y + 0.01])
    assert score("KernelRidge", *twice, cv=cv) > score("KernelRidge", X, y) - 0.05


def test_an_oversampled_class_tunes_as_well_as_a_weighted_one():
    X, target = saddle(250)
    y, weights = target > 1.5, np.where(target > 1.5, 6, 1)
    copied = jk.GradientSearchCV(jk.SVC()).fit(X.repeat(weights, axis=0), y.repeat(weights))
    weighted = jk.GradientSearchCV(jk.SVC()).fit(X, y, weights)
    assert copied.best_params_ == pytest.approx(weighted.best_params_, rel=1e-5)


@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.parametrize("name", list(MACHINES))
def test_the_last_bits_of_the_data_do_not_move_a_search(name, seed):
    X, y = saddle(250, seed)
    y, search = y > 0 if "SVC" in name else y, jk.GradientSearchCV(MACHINES[name], refit=False)
    expected = search.fit(X, y).best_params_
    disturbed = X * (1 + 2e-16 * np.random.default_rng(0).integers(-2, 3, X.shape))
    assert search.fit(disturbed, y).best_params_ == pytest.approx(expected, rel=1e-4)


def test_copies_are_seen_in_every_form_of_input():
    X, y = saddle(120)
    twice, y = np.tile(X, (2, 1)), np.tile(y > 0, 2)
    fixed, numbered = jk.SVC(gamma=jk.Fixed(0.5)), pd.DataFrame(twice).assign(id=range(240))
    numbered.columns = numbered.columns.astype(str)
    without_id = make_column_transformer(("drop", ["id"]), remainder="passthrough")
    expected = jk.GradientSearchCV(fixed).fit(X, y[:120]).best_loss_
    for model, rows in [
        (fixed, scipy.sparse.csr_array(twice)),
        (fixed, twice.tolist()),
        (jk.SVC(kernel="precomputed"), rbf_kernel(twice, gamma=0.5)),
        (jk.SVC(kernel=functools.partial(rbf_kernel, gamma=0.5)), twice),
        (make_pipeline(without_id, fixed), numbered),
        (make_pipeline(without_id, fixed), numbered.assign(id=[lambda: 0 for _ in range(240)])),
        (jk.SVC(kernel=jk.RBF(jk.Fixed(0.5)).on(list("01234"))), numbered),
    ]:
        assert jk.GradientSearchCV(model).fit(rows, y).best_loss_ == pytest.approx(expected, 0.01)


@pytest.mark.parametrize(
    "form",
    [np.asarray, scipy.sparse.csr_array, pd.DataFrame, lambda X: [str(row) for row in X]],
    ids=["array", "sparse", "frame", "text"],
)
@pytest.mark.parametrize("times", [1, 3])
def test_folds_keep_copies_on_one_side(form, times):
    X, y = saddle(100)
    rows = np.tile(np.random.default_rng(0).integers(0, 100, 200), times)
    folds = jk.folds(y[rows], X=form(X[rows]))
    assert sorted(np.concatenate([tested for _, tested in folds])) == list(range(len(rows)))
    assert not any(set(rows[train]) & set(rows[tested]) for train, tested in folds)


def test_rows_that_recur_by_chance_are_remembered():
    # New rows of such a table are copies too, and no cell says anything of its neighbours.
    random = np.random.default_rng(0)
    cells, X = random.random((4, 4)) < 0.5, random.integers(0, 4, (1200, 2))
    y = cells[X[:, 0], X[:, 1]] ^ (random.random(1200) < 0.1)
    assert jk.GradientSearchCV(jk.SVC()).fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.87


@pytest.mark.parametrize("seed", range(3))
def test_sites_that_are_visited_again_are_remembered(seed):
    random = np.random.default_rng(seed)
    sites, effects = random.normal(size=(60, 5)), 2 * random.normal(size=60)
    visited = random.integers(0, 60, 1250)
    X, y = sites[visited], effects[visited] + 0.5 * random.normal(size=1250)
    for model, target in [
        (jk.GradientSearchCV(jk.SVR()), y),
        (jk.GradientSearchCV(MACHINES["KernelRidge"]), y),
        (jk.GradientSearchCV(jk.SVC()), effects[visited] > 0),
        (jk.SVC(C=10, gamma=1, probability=True), effects[visited] > 0),
    ]:
        assert model.fit(X[:250], target[:250]).score(X[250:], target[250:]) > 0.85


def test_a_discrete_table_given_four_times_tunes_as_well_as_once():
    X = np.random.default_rng(0).integers(0, 4, (2125, 5)) - 1.5
    y = X[:, 0] * X[:, 1] + X[:, 2] + np.random.default_rng(1).normal(size=2125) > 0
    once, often = (
        jk.GradientSearchCV(jk.SVC()).fit(np.tile(X[:125], (k, 1)), np.tile(y[:125], k))
        for k in (1, 4)
    )
    assert often.score(X[125:], y[125:]) > once.score(X[125:], y[125:]) - 0.03


def test_copies_do_not_flatter_a_nested_score_or_a_kernels_rank():
    X, y = saddle(60)
    X, y = np.tile(X, (3, 1)), np.tile(np.random.default_rng(0).permutation(y > 0), 3)
    assert jk.nested_score(jk.GradientSearchCV(jk.SVC(), loss="log_loss"), X, y).mean < 0.68
    assert jk.select_kernel(X, y, candidates=[jk.Gaussian()]).ranking[0].loss > 0.6


def test_copies_do_not_make_probabilities_certain():
    X, y = saddle(120)
    once = jk.SVC(C=20, gamma=0.5, probability=True).fit(X, y > 0)
    twice = jk.SVC(C=10, gamma=0.5, probability=True).fit(np.tile(X, (2, 1)), np.tile(y > 0, 2))
    found, expected = (log_loss(NEW_Y > 0, model.predict_proba(NEW)) for model in (twice, once))
    assert found == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("loss", [None, "absolute_error", "alignment"])
@pytest.mark.parametrize(("count", "value"), [(1, 1e6), (12, -9999999999)])
def test_outlying_targets_leave_a_tuned_svr_no_worse_than_an_untuned_one(count, value, loss):
    X, y = saddle(250)
    y[:count] = value
    assert score("SVR", X, y, loss=loss) > svm.SVR().fit(X, y).score(NEW, NEW_Y) - 0.01


def test_heavy_tailed_noise_leaves_a_tuned_svr_better_than_an_untuned_one():
    gains = []
    # One table's gain has a standard deviation of about 0.08.
    for seed in range(24):
        X, y = saddle(250, seed)
        y += np.random.default_rng(seed).standard_cauchy(250)
        gains.append(score("SVR", X, y) - svm.SVR().fit(X, y).score(NEW, NEW_Y))
    assert np.mean(gains) > 0.03


def test_a_outlying_target_does_not_choose_the_kernel():
    X, y = saddle(250)
    y[0] = 1e6
    found = jk.select_kernel(X, y, candidates=[jk.Linear(), jk.Gaussian()], max_time=np.inf)
    assert found.estimator.score(NEW, NEW_Y) > 0.5


def test_ridge_names_the_target_that_it_leaves_out_and_can_keep_it():
    X, y = saddle(250)
    y[7] = 1e6
    with pytest.warns(UserWarning, match=r"positions \[7\].*squared_error"):
        assert score("KernelRidge", X, y) > 0.5
    search = jk.GradientSearchCV(MACHINES["KernelRidge"], loss="squared_error").fit(X, y)
    assert search.best_estimator_.dual_coef_[7] > 0


@pytest.mark.parametrize("outlying", [[999, 9999], [1e6, 2e6], 1e9 * np.arange(1, 8)], ids=len)
def test_outlying_values_among_ratings_decide_neither_a_fit_nor_a_search(outlying):
    (X, y), rating = saddle(250), lambda y: np.clip(np.round(y / 1.2) + 3, 1, 5)
    y = np.concatenate([outlying, rating(y)[len(outlying) :]])
    theirs = svm.SVR().fit(X, y).score(NEW, rating(NEW_Y))
    assert jk.SVR().fit(X, y).score(NEW, rating(NEW_Y)) == pytest.approx(theirs, abs=0.002)
    assert jk.GradientSearchCV(jk.SVR()).fit(X, y).score(NEW, rating(NEW_Y)) > theirs - 0.02


@pytest.mark.filterwarnings("ignore:The targets at positions")
def test_ridge_keeps_the_far_targets_that_a_rare_feature_explains():
    def with_rare_feature(X, y):
        rare = np.arange(len(y)) % 125 == 0
        return np.column_stack([X[:, :4], rare]), y + 100 * rare

    X, y = saddle(250)
    search = jk.GradientSearchCV(jk.KernelRidge()).fit(*with_rare_feature(X, y))
    assert search.score(*with_rare_feature(NEW, NEW_Y)) > 0.95


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["SVR", "KernelRidge"])
def test_large_targets_that_the_features_explain_are_learned(name, seed):
    X = np.random.default_rng(seed).uniform(-1, 1, (1250, 1))
    y = 100 * np.exp(-((X[:, 0] / 0.05) ** 2)) + np.random.default_rng(1).normal(size=1250)
    search = jk.GradientSearchCV(MACHINES[name]).fit(X[:250], y[:250])
    assert r2_score(y[250:], search.predict(X[250:])) > 0.95


def test_features_in_raw_units_tune_as_well_as_on_a_grid():
    X, new, y, new_y = train_test_split(*load_wine(return_X_y=True), test_size=0.4, random_state=0)
    grid = {"C": 2.0 ** np.arange(-5, 16, 2), "gamma": 2.0 ** np.arange(-15, 4, 2)}
    theirs = GridSearchCV(svm.SVC(), grid).fit(X, y).score(new, new_y)
    assert jk.GradientSearchCV(jk.SVC()).fit(X, y).score(new, new_y) > theirs - 0.03


def test_a_regression_on_raw_features_stays_tame_on_far_rows():
    (X, y), units = saddle(150), np.array([1, 1, 1, 1, 300])
    search = jk.GradientSearchCV(jk.SVR(), loss="huber").fit(X * units, y + 2 * X[:, 2])
    assert np.abs(search.predict(4 * NEW * units)).max() < 2 * np.abs(y + 2 * X[:, 2]).max()


def test_a_kernel_without_a_slope_names_its_parameter():
    def laplace(p, x, z):
        return jnp.exp(-jnp.sqrt(jnp.sum((p["g"] * (x - z)) ** 2)))

    X, y = saddle(100)
    model = jk.SVC(kernel=jk.Function(laplace, {"g": jk.Positive(1.0)}))
    with pytest.raises(
        ValueError, match=r"gradient of the loss in kernel__\w*g is not finite.*sqrt"
    ):
        jk.GradientSearchCV(model).fit(X, y > 0)


def test_a_loss_without_a_slope_is_refused():
    X, y = saddle(100)
    search = jk.GradientSearchCV(jk.SVC(), loss=lambda f, y, w: jnp.mean(f * y < 0, dtype=float))
    with pytest.raises(ValueError, match="has no slope"):
        search.fit(X, y > 0)
