"""Replicates, weights and groups in searches and probabilities, where the truth is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import jaxkern as jk

DOSES = np.repeat(np.linspace(0, 10, 25), 20)[:, None]
CHANCES = 0.1 + 0.08 * DOSES[:, 0]
RIDGE = jk.KernelRidge(kernel=jk.Gaussian() + jk.Constant())
CLASSIFIERS = {
    "SVC": jk.SVC(probability=True),
    "tuned SVC": jk.GradientSearchCV(jk.SVC(probability=True)),
    "logistic": jk.GradientSearchCV(jk.KernelLogistic()),
    "evidence": jk.GradientSearchCV(jk.KernelLogistic(), loss="evidence"),
}
REGRESSORS = {
    "ridge": jk.GradientSearchCV(RIDGE),
    "evidence": jk.GradientSearchCV(RIDGE, loss="evidence"),
}


def rms(errors):
    return np.sqrt(np.mean(errors**2))


def saddle(size, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(size, 5))
    return X, X[:, 0] * X[:, 1] + X[:, 2] + random.normal(size=size)


NEW, NEW_Y = saddle(3000, 100)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_replicates_of_a_class_give_its_chance(name):
    tables = (np.random.default_rng(seed).random(500) < CHANCES for seed in range(3))
    errors = [CLASSIFIERS[name].fit(DOSES, y).predict_proba(DOSES)[:, 1] - CHANCES for y in tables]
    # A constant is off by 0.24. An SVM's values are flat beyond its margin.
    assert rms(np.array(errors)) < (0.12 if "SVC" in name else 0.07)


@pytest.mark.parametrize("seed", [64, 85])
def test_sites_whose_replicates_seldom_disagree_are_learned(seed):
    random, site = np.random.default_rng(seed), np.repeat(np.arange(20), 8)
    places, chances = random.normal(size=(20, 2)), random.choice([0.1, 0.9], 20)
    cases, counts = np.unique(2 * site + (random.random(160) < chances[site]), return_counts=True)
    search = jk.GradientSearchCV(jk.SVC()).fit(places[cases // 2], cases % 2, sample_weight=counts)
    assert search.score(places, chances > 0.5) >= 0.9


def test_replicates_are_scored_and_ranked_as_new_rows():
    y = np.random.default_rng(0).random(500) < CHANCES
    best = np.mean(y == (CHANCES > 0.5))
    assert jk.nested_score(jk.SVC(), DOSES, y).mean == pytest.approx(best, abs=0.04)
    chosen = jk.select_kernel(DOSES, y, candidates=[jk.Gaussian(), jk.Linear()], max_time=np.inf)
    assert chosen.estimator.score(DOSES, y) == pytest.approx(best, abs=0.04)


@pytest.mark.parametrize("name", REGRESSORS)
def test_replicated_counts_give_their_mean(name):
    means = 0.1 + 0.1 * DOSES[:, 0]
    y = np.random.default_rng(0).poisson(means)
    found = REGRESSORS[name].fit(DOSES, y).predict(DOSES)
    assert found.mean() == pytest.approx(y.mean(), rel=0.03)
    assert rms(found - means) < 0.12


@pytest.mark.parametrize("name", REGRESSORS)
def test_zero_claims_on_discrete_columns_are_kept(name):
    random = np.random.default_rng(0)
    X = random.integers(0, 3, (800, 5))
    y = (random.random(800) < 0.4) * random.gamma(4, 15 + 10 * X[:, 0])
    found = REGRESSORS[name].fit(X, y).predict(X)
    assert found.mean() == pytest.approx(y.mean(), rel=0.03)
    # A constant is off by 13.
    assert rms(found - 1.6 * (15 + 10 * X[:, 0])) < 9.5


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_rare_event_on_common_profiles(name):
    random = np.random.default_rng(0)
    amounts = (random.random(1500) < 0.1) * random.random(1500)
    X, y = np.column_stack([random.geometric(0.8, (1500, 7)), amounts]), random.random(1500) < 0.05
    common = (X[:, :7].sum(axis=1) <= 8) & (amounts == 0)
    found = CLASSIFIERS[name].fit(X, y).predict_proba(X[common])
    assert found[:, 1].mean() == pytest.approx(y.mean(), abs=0.01)


@pytest.mark.parametrize(
    "levels", [np.eye(6), np.eye(30), np.c_[[2, 0, 5, 1, 4, 3]]], ids=["six", "thirty", "codes"]
)
def test_noiseless_categories_are_remembered(levels):
    X, y = levels.repeat(4, axis=0), 10.0 * np.arange(len(levels)).repeat(4)
    for model in [jk.GradientSearchCV(jk.SVR()), REGRESSORS["evidence"]]:
        assert model.fit(X, y).score(X, y) > 0.99
    assert jk.nested_score(jk.SVR(), X, y).mean > 0.9
    high = 1 * (y > y.mean())
    for model in (CLASSIFIERS | {"SVC": jk.SVC(C=10, gamma=1, probability=True)}).values():
        assert model.fit(X, high).predict_proba(X)[np.arange(len(y)), high].mean() > 0.8


@pytest.mark.filterwarnings("ignore:The tuned model is hardly")
@pytest.mark.parametrize("name", REGRESSORS)
def test_large_targets_that_recur_are_part_of_the_mean(name):
    random = np.random.default_rng(0)
    X = random.normal(size=(250, 5))
    y = 5 + random.normal(size=250) + 500 * ((X[:, 0] > 1) & (random.random(250) < 0.25))
    found = REGRESSORS[name].fit(X, y).predict(X)
    assert found.mean() == pytest.approx(y.mean(), rel=0.15)
    assert found[X[:, 0] > 1].mean() > 2 * found[X[:, 0] < 0].mean()


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("name", REGRESSORS)
def test_one_mistyped_target_is_left_out_with_its_copies(name, times):
    X, y = saddle(250, 0)
    y[7] = 1e6
    with pytest.warns(UserWarning, match=r"positions \[7"):
        model = REGRESSORS[name].fit(np.tile(X, (times, 1)), np.tile(y, times))
    assert model.score(NEW, NEW_Y) > 0.55


@pytest.mark.parametrize("name", ["logistic", "evidence"])
def test_groups_and_folds_that_do_not_matter_cost_nothing(name):
    random, X = np.random.default_rng(5), saddle(800, 0)[0]
    y, labels = (random.random(len(rows)) < expit(0.8 * rows[:, 0] - 2.5) for rows in (X, NEW))

    def auc(search, **given):
        return roc_auc_score(labels, search.fit(X, y, **given).predict_proba(NEW)[:, 1])

    plain = auc(CLASSIFIERS[name])
    assert plain > roc_auc_score(labels, NEW[:, 0]) - 0.07
    assert auc(CLASSIFIERS[name], groups=np.arange(800) % 40) > plain - 0.02
    if name == "logistic":
        assert auc(jk.GradientSearchCV(jk.KernelLogistic(), cv=TimeSeriesSplit(5))) > plain - 0.02


def test_the_evidence_does_not_learn_the_effect_of_a_group_from_its_columns():
    random, groups = np.random.default_rng(0), np.arange(400) // 10
    X = np.column_stack([random.normal(size=400), random.normal(size=(40, 4))[groups]])
    y = X[:, 0] + 2 * random.normal(size=40)[groups] + random.normal(0, 0.2, 400)
    model = jk.KernelRidge(kernel=jk.Gaussian(per_feature=True))
    search = jk.GradientSearchCV(model, loss="evidence")
    assert np.std(search.fit(X, y).predict(NEW) - NEW[:, 0]) > 0.8
    assert np.std(search.fit(X, y, groups=groups.astype(str)).predict(NEW) - NEW[:, 0]) < 0.5
    assert search.best_params_.keys() == {"alpha", "kernel__sigma"}


def weighted_table(kind):
    random = np.random.default_rng(3)
    if kind == "copies":
        X, y = saddle(120, 3)
        return X, y, random.integers(0, 4, 120)
    # A contingency table: each row with each of its targets, and how often that occurred.
    X, y = np.linspace(-2, 2, 15).repeat(3)[:, None], np.tile([-1.0, 1.0, 2.0], 15)
    return X, y, random.poisson(20 * expit(X[:, 0] * y))


@pytest.mark.parametrize("kind", ["copies", "replicates"])
@pytest.mark.parametrize(
    "model",
    [
        *CLASSIFIERS.values(),
        *REGRESSORS.values(),
        jk.GradientSearchCV(jk.SVR()),
        jk.GradientSearchCV(jk.SVC(), scoring="balanced_accuracy"),
        jk.GradientSearchCV(make_pipeline(FunctionTransformer(np.tanh), jk.SVC())),
    ],
    ids=[*CLASSIFIERS, "ridge", "ridge's evidence", "SVR", "scoring", "pipeline"],
)
def test_a_whole_weight_is_that_many_copies(model, kind):
    X, y, weights = weighted_table(kind)
    y = y > 0 if hasattr(model, "decision_function") else y
    names = ("predict_proba", "decision_function", "predict")
    method = next(name for name in names if hasattr(model, name))
    expected = getattr(model.fit(X.repeat(weights, axis=0), y.repeat(weights)), method)(X)
    tuned = getattr(model, "best_params_", {})
    assert_allclose(getattr(model.fit(X, y, weights), method)(X), expected, atol=0.005)
    assert getattr(model, "best_params_", {}) == pytest.approx(tuned, rel=1e-4)


@pytest.mark.parametrize("kind", ["copies", "replicates"])
def test_a_whole_weight_is_that_many_copies_in_scores_and_ranks(kind):
    X, y, weights = weighted_table(kind)
    copied = X.repeat(weights, axis=0), y.repeat(weights) > 0
    found = jk.nested_score(jk.SVC(), X, y > 0, sample_weight=weights)
    assert found.scores == pytest.approx(jk.nested_score(jk.SVC(), *copied).scores)
    options = {"candidates": [jk.Gaussian()], "max_time": np.inf}
    found = jk.select_kernel(X, y > 0, sample_weight=weights, **options).ranking[0]
    assert found.loss == pytest.approx(jk.select_kernel(*copied, **options).ranking[0].loss)


@pytest.mark.parametrize("bounds", [(1, 4), (1, 11), (100, 5000)], ids=str)
def test_whole_weights_do_not_flatter_the_score_of_noise(bounds):
    random = np.random.default_rng(0)
    y, weights = random.random(250) < 0.5, random.integers(*bounds, 250)
    search = jk.GradientSearchCV(jk.SVC(), loss="log_loss")
    assert jk.nested_score(search, saddle(250, 1)[0], y, sample_weight=weights).mean < 0.62


@pytest.mark.parametrize("weight", [1e-4, 2, 1000])
@pytest.mark.parametrize(
    "search", [CLASSIFIERS["evidence"], REGRESSORS["evidence"]], ids=["C", "a"]
)
def test_the_evidence_gives_one_model_however_often_the_table_is_given(search, weight):
    X, y = saddle(250, 0)
    y = y > 0 if hasattr(search, "decision_function") else y
    values = getattr(search, "decision_function", search.predict)
    search.fit(X, y)
    expected = values(NEW)
    search.fit(
        *((np.tile(X, (2, 1)), np.tile(y, 2)) if weight == 2 else (X, y, np.full(250, weight)))
    )
    assert_allclose(values(NEW), expected, atol=1e-4)


def test_the_evidence_is_not_misled_by_a_few_conflicts_among_copies():
    X, y = saddle(250, 0)
    twice, targets = np.tile(X, (2, 1)), np.concatenate([-y[:3], y[3:], y])
    ridge, logistic = REGRESSORS["evidence"], CLASSIFIERS["evidence"]
    assert ridge.fit(twice, targets).score(NEW, NEW_Y) > ridge.fit(X, y).score(NEW, NEW_Y) - 0.02
    once = log_loss(NEW_Y > 0, logistic.fit(X, y > 0).predict_proba(NEW))
    assert log_loss(NEW_Y > 0, logistic.fit(twice, targets > 0).predict_proba(NEW)) < once + 0.02
    assert logistic.best_params_.keys() == {"C", "gamma"}


@pytest.mark.parametrize("name", ["tuned SVC", "evidence"])
def test_a_large_bootstrap_sample_is_not_memorised(name):
    (X, y), rows = saddle(250, 0), np.random.default_rng(0).integers(0, 250, 1500)
    once = CLASSIFIERS[name].fit(X, y > 0).score(NEW, NEW_Y > 0)
    assert CLASSIFIERS[name].fit(X[rows], y[rows] > 0).score(NEW, NEW_Y > 0) > once - 0.03


def test_the_evidence_with_effects_keeps_fixed_values_samples_and_resumes(tmp_path):
    y, groups = np.random.default_rng(0).poisson(1 + DOSES[:, 0]), np.arange(500) % 7
    model = jk.KernelRidge(jk.Fixed(0.5), kernel="rbf")
    search = jk.GradientSearchCV(model, loss="evidence", max_samples=100)
    expected = search.fit(DOSES, y, groups=groups).best_params_
    assert expected.keys() == {"gamma"}
    assert search.history_[-1]["rows"] == 100
    search.set_params(checkpoint=tmp_path / "run.npz", max_iter=3).fit(DOSES, y, groups=groups)
    assert search.set_params(max_iter=100).fit(DOSES, y, groups=groups).best_params_ == expected


@pytest.mark.parametrize("weights", ["constant", "survey"])
def test_whole_weights_on_a_noisy_discrete_table_do_not_flatter(weights):
    random = np.random.default_rng(21)
    X, new = (random.integers(5, size=(count, 3)) for count in (150, 2000))
    y, truth = (random.random(len(rows)) < 0.1 + 0.2 * rows[:, 0] for rows in (X, new))
    w = np.full(150, 3) if weights == "constant" else np.ceil(random.lognormal(5, 0.5, 150))
    search = jk.GradientSearchCV(jk.SVC())
    accuracy = search.fit(X, y, w).score(new, truth)
    # At best it is 0.74.
    assert accuracy > 0.69
    assert jk.nested_score(search, X, y, sample_weight=w, cv=3).mean < accuracy + 0.1
