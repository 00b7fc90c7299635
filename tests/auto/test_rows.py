"""Repeated rows, weights, groups and folds in the automatic estimators, on known truths."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.metrics import log_loss, r2_score, roc_auc_score
from sklearn.model_selection import KFold, TimeSeriesSplit

import jaxkern as jk


def table(count, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(count, 2)), columns=["a", "b"])
    return frame.assign(g=random.choice(["steady", "risky"], count)), random


NEW = table(2000, 100)[0]
DOSES = np.repeat(np.linspace(0, 10, 25), 20)[:, None]


def smooth(frame):
    return np.sin(frame.a) + frame.b / 2 + (frame.g == "risky")


@pytest.mark.parametrize("seed", range(2))
def test_replicates_of_a_class_give_its_chance(seed):
    chances = 0.1 + 0.08 * DOSES[:, 0]
    y = np.random.default_rng(seed).random(500) < chances
    model = jk.AutoClassifier().fit(DOSES, y)
    for rows in (DOSES, DOSES.clip(0, 9.5) + 0.2):
        errors = model.predict_proba(rows)[:, 1] - (0.1 + 0.08 * rows[:, 0])
        # The mean of a dose's own rows would be off by 0.1.
        assert np.sqrt(np.mean(errors**2)) < 0.07


@pytest.mark.parametrize("options", [{"cv": 5}, {"cv": TimeSeriesSplit(4)}, {"groups": 7}])
def test_replicates_stay_under_folds_and_groups(options):
    random = np.random.default_rng(2)
    rows = random.permutation(DOSES)
    y, groups = random.random(500) < 0.1 + 0.08 * rows[:, 0], options.get("groups")
    model = jk.AutoClassifier(cv=options.get("cv")).fit(rows, y, groups and np.arange(500) % groups)
    errors = model.predict_proba(DOSES)[:, 1] - (0.1 + 0.08 * DOSES[:, 0])
    assert np.sqrt(np.mean(errors**2)) < 0.07


@pytest.mark.parametrize("seed", range(2))
def test_replicated_counts_give_their_mean(seed):
    means = 0.1 + 0.1 * DOSES[:, 0]
    y = np.random.default_rng(seed).poisson(means)
    found = jk.AutoRegressor().fit(DOSES, y).predict(DOSES)
    assert found.mean() == pytest.approx(y.mean(), rel=0.03)
    assert np.sqrt(np.mean((found - means) ** 2)) < 0.12


def test_zero_claims_on_discrete_columns_are_kept():
    random = np.random.default_rng(0)
    rows = random.integers(0, 3, (800, 5))
    y = (random.random(800) < 0.4) * random.gamma(4, 15 + 10 * rows[:, 0])
    found = jk.AutoRegressor().fit(rows, y).predict(rows)
    assert_means(found, y, rows[:, 0])


def test_a_rare_event_on_common_profiles():
    random = np.random.default_rng(0)
    rows = np.column_stack(
        [random.geometric(0.8, (1500, 7)), (random.random(1500) < 0.1) * random.random(1500)]
    )
    y = random.random(1500) < 0.05
    found = jk.AutoClassifier().fit(rows, y).predict_proba(rows)[:, 1]
    common = (rows[:, :7].sum(axis=1) <= 8) & (rows[:, 7] == 0)
    assert found[common].mean() == pytest.approx(0.05, abs=0.02)
    assert found.std() < 0.025


@pytest.mark.parametrize(
    ("sizes", "events"), [((100_000, 100), (10, 50)), ((5000, 200, 200), (50, 100, 30))]
)
def test_one_common_category_does_not_shift_the_chances(sizes, events):
    rows, chances = pd.DataFrame({"kind": list("abc"[: len(sizes)]) * 2}), np.divide(events, sizes)
    y, weights = np.repeat([1, 0], len(sizes)), np.append(events, np.subtract(sizes, events))
    found = jk.AutoClassifier().fit(rows, y, sample_weight=weights).predict_proba(rows)
    errors = np.sqrt(chances * (1 - chances) / sizes)
    np.testing.assert_array_less(np.abs(found[: len(sizes), 1] - chances), errors)


def test_one_common_value_among_single_rows_keeps_its_chance():
    x = np.append(np.zeros(810), np.random.default_rng(0).lognormal(0, 1, 90))[:, None]
    y = np.append(np.arange(810) < 16, np.arange(90) < 36)
    found = jk.AutoClassifier().fit(x, y).predict_proba(x)[:, 1]
    assert [found[0], found[810:].mean()] == pytest.approx([16 / 810, 36 / 90], rel=0.25)
    balanced = jk.AutoClassifier(class_weight="balanced").fit(x, y).decision_function(x)
    np.testing.assert_allclose(balanced, logit(found) - logit(y.mean()), atol=1e-6)


def test_one_huge_fractional_weight_does_not_shift_the_chances_of_other_rows():
    random, shop = np.random.default_rng(0), np.append(np.arange(600) % 30, 30)
    chances, rows = np.resize([0.2, 0.8], 31)[shop], pd.DataFrame({"shop": pd.Categorical(shop)})
    y, weights = random.random(601) < chances, np.append(random.uniform(0.9, 1.1, 600), 1e6 + 0.5)
    found = jk.AutoClassifier().fit(rows, y, sample_weight=weights).predict_proba(rows)[:, 1]
    assert found[:600].mean() == pytest.approx(y[:600].mean(), abs=0.06)


def test_noiseless_categories_are_remembered():
    rows = pd.DataFrame({"kind": np.repeat(list("cafbed"), 4)})
    y = np.repeat(np.arange(6) * 10.0, 4)
    np.testing.assert_allclose(jk.AutoRegressor().fit(rows, y).predict(rows), y, atol=0.3)
    model = jk.AutoClassifier().fit(rows, y > 25)
    assert (model.predict_proba(rows)[np.arange(24), (y > 25) * 1] > 0.9).all()


@pytest.fixture(scope="module")
def once():
    X, random = table(200, 0)
    y = smooth(X) + random.normal(0, 0.5, 200)
    return X, y, jk.AutoRegressor().fit(X, y)


def test_a_table_given_twice_is_the_same_table(once):
    X, y, model = once
    twice = jk.AutoRegressor().fit(pd.concat([X, X]), np.tile(y, 2))
    np.testing.assert_allclose(twice.predict(NEW), model.predict(NEW), atol=1e-9)


@pytest.mark.parametrize("conflicts", [0, 3])
def test_a_bootstrap_sample_is_as_good_as_its_distinct_rows(once, conflicts):
    X, y, _ = once
    drawn = np.random.default_rng(1).integers(200, size=200)
    distinct = np.unique(drawn)
    # A few repeats that differ make it a mixture of copies and replicates.
    rows = np.append(drawn, distinct[:conflicts])
    targets = np.append(y[drawn], y[distinct[:conflicts]] + 0.7)
    for kind, truth, error in [
        (jk.AutoRegressor, lambda y: y, lambda model: 1 - model.score(NEW, smooth(NEW))),
        (jk.AutoClassifier, lambda y: y > 0.5, brier),
    ]:
        ours = error(kind().fit(X.iloc[rows], truth(targets)))
        assert ours < 2 * error(kind().fit(X.iloc[distinct], truth(y[distinct])))


def test_copies_that_agree_in_the_sample_do_not_stall_the_search():
    X, random = table(600, 6)
    y = np.asarray(smooth(X) + random.normal(0, 0.05, 600))
    # Of 300 repeats, one differs, and hardly.
    rows, targets = pd.concat([X, X[:300]]), np.append(y, y[:300] + 0.01 * np.eye(300)[0])
    model, plain = (jk.AutoRegressor(max_samples=150).fit(*d) for d in [(rows, targets), (X, y)])
    assert np.isfinite([step["loss"] for step in model.history_]).all()
    assert 1 - model.score(NEW, smooth(NEW)) < 2 * (1 - plain.score(NEW, smooth(NEW)))


@pytest.mark.parametrize("copies", ["twice", "bootstrap", "oversampled", "survey", "fractions"])
def test_copies_of_discrete_rows_do_not_pass_their_noise_to_new_ones(copies):
    random = np.random.default_rng(7)
    rows, new = (random.integers(0, [30, 2, 4], (count, 3)) for count in (300, 1000))
    y = random.random(300) < expit(rows[:, 0] / 8 - 2)
    weights = {
        "twice": 2,
        "bootstrap": random.poisson(1, 300),
        "oversampled": np.where(y, 5, 1),
        "survey": np.ceil(random.lognormal(6, 0.5, 300)),
        "fractions": random.lognormal(0, 0.5, 300),
    }[copies]
    truth = expit(new[:, 0] / 8 - 2 + np.log(5) * (copies == "oversampled"))
    found = jk.AutoClassifier().fit(rows, y, sample_weight=weights).predict_proba(new)[:, 1]
    assert np.sqrt(np.mean((found - truth) ** 2)) < 0.11


@pytest.mark.parametrize("replicates", [6, 100])
def test_the_chance_of_each_category_is_learned_from_its_replicates(replicates):
    random, count = np.random.default_rng(8), 600 // replicates
    chances, shop = np.resize([0.1, 0.9], count), np.repeat(np.arange(count), replicates)
    rows = pd.DataFrame({"shop": pd.Categorical(shop)})
    found = jk.AutoClassifier().fit(rows, random.random(600) < chances[shop]).predict_proba(rows)
    assert np.sqrt(np.mean((found[:, 1] - chances[shop]) ** 2)) < 0.4 / np.sqrt(replicates)


@pytest.mark.parametrize("noise", ["one slip", "ratings"])
def test_the_cells_of_an_experiment_are_learned_from_few_replicates(noise):
    random, cell = np.random.default_rng(10), np.repeat(np.arange(40), 8)
    rows, means = np.column_stack(np.divmod(cell, 5)), random.normal(0, 2, 40)[cell]
    y = means + np.eye(320)[0] if noise == "one slip" else random.normal(means, 0.3).round()
    found = jk.AutoRegressor().fit(rows, y).predict(rows)
    assert np.sqrt(np.mean((found - means) ** 2)) < 0.3


@pytest.mark.parametrize(("seed", "replicates"), [(27, 6), (21, 4), (2, 3)])
def test_replicates_that_agree_by_rounding_are_no_copies(seed, replicates):
    random, cell = np.random.default_rng(seed), np.repeat(np.arange(30), replicates)
    rows, means = np.column_stack(np.divmod(cell, 6)).astype(str), random.integers(1, 8, 30)[cell]
    rows = pd.DataFrame(np.char.add("level ", rows), columns=["a", "b"])
    found = jk.AutoRegressor().fit(rows, random.normal(means, 0.25).round()).predict(rows)
    assert np.sqrt(np.mean((found - means) ** 2)) < 0.2


@pytest.mark.parametrize("total", [0.1, 1, 2.5])
def test_a_contingency_table_may_hold_proportions(total):
    rows, chances = pd.DataFrame({"plan": list("abcdef") * 2}), np.array([1, 3, 5, 7, 9, 2]) / 10
    weights = total * np.append(chances, 1 - chances)
    model = jk.AutoClassifier().fit(rows, np.arange(12) < 6, sample_weight=weights)
    # They are the shares of ten trials, which leave a standard error of 0.15.
    np.testing.assert_allclose(model.predict_proba(rows[:6])[:, 1], chances, atol=0.15)


def test_a_contingency_table_may_have_fractions():
    rows, y = pd.DataFrame({"plan": list("aabbcc")}), [0, 1] * 3
    model = jk.AutoClassifier().fit(rows, y, sample_weight=[90.5, 10.2, 50.1, 49.7, 20.3, 80.8])
    np.testing.assert_allclose(model.predict_proba(rows[::2])[:, 1], [0.1, 0.5, 0.8], atol=0.04)


def test_a_constant_weight_changes_nothing_among_replicates():
    random = np.random.default_rng(11)
    rows, new = random.integers(0, 5, (150, 3)), random.uniform(0, 4, (200, 3))
    y = rows[:, 0] + random.normal(size=150)
    plain, tripled = (jk.AutoRegressor().fit(rows, y, sample_weight=w) for w in (1, 3))
    np.testing.assert_allclose(tripled.predict(new), plain.predict(new), atol=1e-9)


def test_folds_that_lack_the_classes_they_test_are_skipped():
    y = np.arange(150) // 50
    rows = np.random.default_rng(12).normal(4 * np.eye(3)[y])
    assert jk.AutoClassifier(cv=KFold(2)).fit(rows, y).score(rows, y) > 0.95


@pytest.mark.parametrize(
    ("sizes", "cv"),
    [((60, 60), TimeSeriesSplit(3)), ((60, 45, 15), KFold(3))],
    ids=["time", "parts"],
)
def test_folds_of_rows_that_are_sorted_by_class_do_not_blur_the_chances(sizes, cv):
    random, y = np.random.default_rng(6), np.repeat(range(len(sizes)), sizes)
    rows, new = (random.normal(3 * np.eye(len(sizes))[each]) for each in (y, y.repeat(10)))
    plain, folded = (jk.AutoClassifier(cv=each).fit(rows, y) for each in (None, cv))
    losses = [log_loss(y.repeat(10), model.predict_proba(new)) for model in (plain, folded)]
    assert losses[1] < 1.3 * losses[0]


@pytest.mark.parametrize("count", [3, 5, 10])
def test_a_class_that_no_fold_tests_is_still_predicted(count):
    random, y = np.random.default_rng(8), np.repeat([0, 1, 2], [90, 55, 35])
    centres = np.array([[0, 0, 0], [2.5, 0, 1], [0, 2.5, -1]])
    model = jk.AutoClassifier(cv=KFold(count)).fit(random.normal(centres[y]), y)
    assert np.mean(model.predict(random.normal(centres[2], 1, (500, 3))) == 2) > 0.65


def test_one_much_copied_row_does_not_spoil_the_others(once):
    X, y, model = once
    heavy = jk.AutoRegressor().fit(X, y, sample_weight=np.append(1000, np.ones(199)))
    assert heavy.score(NEW, smooth(NEW)) > model.score(NEW, smooth(NEW)) - 0.03


def test_folds_that_follow_the_classes_cost_nothing():
    X, random = table(400, 9)
    X = X.assign(y=random.random(400) < expit(2 * X.a)).sort_values("y")
    found = jk.AutoClassifier(cv=KFold(3)).fit(X.drop(columns="y"), X.y).predict_proba(NEW)
    assert np.sqrt(np.mean((found[:, 1] - expit(2 * NEW.a)) ** 2)) < 0.09


def test_a_row_of_each_class_is_enough():
    rows = [[0.0], [10.5], [20.0], [30.0]]
    assert jk.AutoClassifier().fit(rows, list("abcd")).predict(rows).tolist() == list("abcd")


def test_groups_that_are_missing_or_look_like_weights():
    X, random = table(40, 0)
    with pytest.raises(ValueError, match="groups is missing at position 3"):
        jk.AutoRegressor().fit(X, X.a, np.where(np.arange(40) == 3, np.nan, np.arange(40) % 5))
    with pytest.warns(UserWarning, match="sample_weight="):
        jk.AutoRegressor(max_time=0).fit(X, X.a, random.random(40))


def brier(model):
    chances = expit(1.7 * (smooth(NEW) - 0.5) / 0.5)
    return np.mean((model.predict_proba(NEW)[:, 1] - chances) ** 2)


@pytest.mark.parametrize("kind", [jk.AutoClassifier, jk.AutoRegressor])
def test_a_weight_is_that_many_copies_in_any_order(kind):
    X, random = table(120, 3)
    X, weights = X.round(0), random.integers(0, 4, 120)
    y = np.digitize(smooth(X) + random.normal(0, 0.5, 120), [0, 1])
    rows = random.permutation(np.repeat(np.arange(120), weights))
    weighted, copied = kind().fit(X, y, sample_weight=weights), kind().fit(X.iloc[rows], y[rows])
    method = "predict" if kind is jk.AutoRegressor else "predict_proba"
    for new in (NEW, X):
        expected = getattr(copied, method)(new)
        np.testing.assert_allclose(getattr(weighted, method)(new), expected, atol=1e-9)


@pytest.mark.parametrize("unit", [1e-4, 1, 100])
def test_weights_that_depend_on_the_target_move_the_mean(unit):
    X, random = table(400, 4)
    high = random.random(400) < 0.5
    weights = unit * np.where(high & (X.g == "risky"), 9, 1)
    risky = (NEW.g == "risky").to_numpy()
    numbers = jk.AutoRegressor().fit(X, high + random.normal(0, 0.1, 400), sample_weight=weights)
    classes = jk.AutoClassifier().fit(X, high, sample_weight=weights)
    for found in (numbers.predict(NEW), classes.predict_proba(NEW)[:, 1]):
        assert [found[risky].mean(), found[~risky].mean()] == pytest.approx([0.9, 0.5], abs=0.12)


def test_rows_of_little_weight_do_little_harm(once):
    X, y, model = once
    junk, random = table(200, 5)
    rows, targets = pd.concat([X, junk]), np.append(y, random.normal(0, 3, 200))
    weighted = jk.AutoRegressor().fit(rows, targets, sample_weight=np.repeat([1000, 1], 200))
    assert weighted.score(NEW, smooth(NEW)) > model.score(NEW, smooth(NEW)) - 0.03


@pytest.mark.parametrize("seed", range(2))
def test_folds_and_groups_that_do_not_matter_cost_nothing(seed):
    X, random = table(800, seed)
    y, truth = random.random(800) < expit(0.8 * X.a - 2.5), expit(0.8 * NEW.a - 2.5)
    labels = random.random(2000) < truth

    def auc(model):
        return roc_auc_score(labels, model.predict_proba(NEW)[:, 1])

    plain = auc(jk.AutoClassifier().fit(X, y))
    assert plain > roc_auc_score(labels, truth) - 0.05
    assert auc(jk.AutoClassifier(cv=TimeSeriesSplit(5)).fit(X, y)) > plain - 0.02
    assert auc(jk.AutoClassifier().fit(X, y, groups=np.arange(800) % 40)) > plain - 0.02


def test_folds_in_time_keep_the_means_of_claims():
    X, random = table(800, 2)
    y = (random.random(800) < np.where(X.g == "risky", 0.3, 0.03)) * random.gamma(4, 50, 800)
    assert_means(jk.AutoRegressor(cv=TimeSeriesSplit(5)).fit(X, y).predict(X), y, X.g)


def test_the_effect_of_a_group_is_not_learned_from_its_columns():
    random, groups = np.random.default_rng(0), np.arange(400) // 10
    rows = np.column_stack([random.normal(size=400), random.normal(size=(40, 3))[groups]])
    y = rows[:, 0] + 2 * random.normal(size=40)[groups] + random.normal(0, 0.2, 400)
    new = random.normal(size=(1000, 4))
    found = jk.AutoRegressor().fit(rows, y, groups).predict(new)
    assert r2_score(new[:, 0], found - found.mean()) > 0.75


def test_a_class_of_one_row_is_not_inflated():
    X, random = table(800, 0)
    y = np.where(random.random(800) < expit(X.a), "yes", "no").astype(object)
    y[0] = "odd"
    found = jk.AutoClassifier(class_weight="balanced").fit(X, y).predict(NEW)
    assert np.mean(found == "odd") < 0.01


def assert_means(found, y, groups):
    """Each group's mean prediction is within two standard errors of its mean target."""
    targets = pd.Series(np.asarray(y)).groupby(np.asarray(groups))
    errors = pd.Series(found).groupby(np.asarray(groups)).mean() - targets.mean()
    assert (errors.abs() < 2 * targets.sem()).all(), (errors, targets.sem())
