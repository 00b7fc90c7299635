"""The automatic estimators, on generated tables whose truth is known."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import TimeSeriesSplit

import jaxkern as jk


def table(count, seed):
    """A frame as it comes, and a number that depends on three of its columns."""
    random = np.random.default_rng(seed)
    income, town = random.lognormal(10, 1.5, count), random.choice(["Ås", "Bo", None], count)
    hidden = random.random(count) < 0.2
    frame = pd.DataFrame(
        {
            "income": income,
            "town": town,
            "age": np.where(hidden, np.nan, random.uniform(18, 80, count)),
            "noise": random.normal(size=count),
            "day": pd.Timestamp("2020") + pd.to_timedelta(random.integers(0, 99, count), "D"),
            "same": 1.0,
        }
    )
    return frame, np.log(income) - 10 + 2.0 * (town == "Bo") - 2.0 * hidden


(X, TRUTH), (NEW, NEW_TRUTH) = table(300, 0), table(2000, 1)
NUMBERS = TRUTH + np.random.default_rng(2).normal(0, 0.3, 300)
LABELS = np.where(np.random.default_rng(3).random(300) < expit(1.5 * TRUTH), "yes", "no")


@pytest.fixture(scope="module")
def regressor():
    return jk.AutoRegressor().fit(X, NUMBERS)


@pytest.fixture(scope="module")
def classifier():
    return jk.AutoClassifier().fit(X, LABELS)


def test_a_table_as_it_comes(regressor):
    assert regressor.score(NEW, NEW_TRUTH) > 0.98
    assert set(list(regressor.relevance_)[:3]) == {"income", "town", "age"}
    assert sum(regressor.relevance_[name] for name in ("noise", "day", "same")) < 0.01
    assert regressor.machines_ == {"KernelRidge": pytest.approx(1)}
    assert "age (missing)" in regressor.summary()


def test_relevance_follows_the_variance_of_each_term():
    rows = pd.DataFrame(np.random.default_rng(0).uniform(size=(300, 3)), columns=list("abc"))
    model = jk.AutoRegressor().fit(rows, 2 * rows.b + rows.c)
    for found in (model.relevance_, jk.relevance(model)):
        assert list(found) == ["b", "c", "a"]
        assert list(found.values()) == pytest.approx([0.8, 0.2, 0], abs=0.04)


@pytest.mark.parametrize(("shape", "slopes"), [((150, 400), [2, -1, 1]), ((400, 100), [1] * 24)])
def test_relevance_in_a_wide_table_is_that_of_permuting_each_column(shape, slopes):
    random, count = np.random.default_rng(0), len(slopes)
    rows = random.normal(size=shape)
    model = jk.AutoRegressor().fit(rows, random.normal(rows[:, :count] @ slopes, 0.3))
    changes, others, plain = [], random.permutation(rows), model.predict(rows)
    for j in range(count):
        mixed = np.where(np.arange(shape[1]) == j, others, rows)
        changes.append(np.mean((model.predict(mixed) - plain) ** 2))
    shares = model.relevance_
    found = [shares[f"x{j}"] for j in range(count)]
    assert found == pytest.approx(np.divide(changes, sum(changes)), rel=0.4)


def test_probabilities_are_near_the_true_ones(classifier):
    chances = classifier.predict_proba(NEW)
    assert np.abs(chances[:, 1] - expit(1.5 * NEW_TRUTH)).mean() < 0.07
    assert (classifier.predict(NEW) == classifier.classes_[chances.argmax(axis=1)]).all()


def test_units_do_not_matter(regressor):
    def changed(frame):
        return frame.assign(income=frame.income * 1e-9, noise=frame.noise * 1e3 + 1e9)

    found = jk.AutoRegressor().fit(changed(X), NUMBERS * 1e6).predict(changed(NEW)) / 1e6
    np.testing.assert_allclose(found, regressor.predict(NEW), atol=0.02)


def test_new_rows_may_be_reordered_unknown_or_extreme(regressor):
    expected = regressor.predict(NEW[:5])
    np.testing.assert_array_equal(regressor.predict(NEW[:5].iloc[:, ::-1].assign(x=0)), expected)
    odd = NEW[:3].assign(town="Ny", income=[np.inf, 1e300, X.income.max()], noise=np.nan, age=30)
    assert np.ptp(regressor.predict(odd.assign(day=NEW.day[0]))) < 1e-9
    with pytest.raises(ValueError, match="income"):
        regressor.predict(NEW.drop(columns="income"))


@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_saving(name, request, tmp_path):
    model = request.getfixturevalue(name)
    jk.save(model, tmp_path / "model.jk")
    for again in (jk.load(tmp_path / "model.jk"), pickle.loads(pickle.dumps(model))):
        assert vars(again).keys() == vars(model).keys()
        np.testing.assert_array_equal(again.predict(NEW), model.predict(NEW))
        assert again.summary() == model.summary()


def test_the_kernel_can_be_read_and_used_again(classifier):
    rows, values = classifier.encoder_.transform(NEW[:50]), classifier.intercept_
    assert classifier.kernel_ is classifier.members_[0]["kernel"]
    for member in classifier.members_:
        with jax.enable_x64(True):
            gram = np.asarray(jk.gram(jk.parse(repr(member["kernel"])), rows, classifier.X_fit_))
        values = values + gram @ member["coef"]
    np.testing.assert_allclose(values[:, 0], classifier.decision_function(NEW[:50]), atol=1e-8)


def test_it_beats_boosted_trees_on_a_smooth_function():
    rows, y = make_friedman1(1400, 10, noise=0.5, random_state=0)
    models = jk.AutoRegressor(), HistGradientBoostingRegressor()
    ours, theirs = (1 - m.fit(rows[:400], y[:400]).score(rows[400:], y[400:]) for m in models)
    assert ours < theirs / 4


@pytest.mark.parametrize("seed", range(3))
def test_noise_is_not_learned(seed):
    random = np.random.default_rng(seed)
    rows, new = random.normal(size=(80, 10)), random.normal(size=(500, 10))
    assert jk.AutoRegressor().fit(rows, random.normal(size=80)).predict(new).std() < 0.45
    assert jk.AutoClassifier().fit(rows, np.arange(80) % 2).predict_proba(new).std() < 0.2


def test_a_rare_class_behind_sharp_thresholds():
    rows = np.random.default_rng(0).lognormal(size=(6000, 5))
    y = (rows[:, 0] > 4) & (rows[:, 1] < 1.2)
    model = jk.AutoClassifier().fit(rows[:1000], y[:1000])
    assert np.count_nonzero(model.predict(rows[1000:]) != y[1000:]) < 0.08 * y[1000:].sum()


def test_a_skewed_target_is_predicted_by_its_mean():
    random = np.random.default_rng(0)
    rows = random.random((600, 2))
    y = (1 + 3 * rows[:, 0] ** 3 + random.normal(0, 0.4, 600)) ** 2
    model = jk.AutoRegressor().fit(rows, y)
    assert model.root_
    assert model.predict(rows).mean() == pytest.approx(y.mean(), rel=0.015)


def test_a_code_for_missing_among_the_targets_is_left_out():
    with pytest.warns(UserWarning, match=r"position 7"):
        model = jk.AutoRegressor().fit(X, np.where(np.arange(300) == 7, -99999, NUMBERS))
    assert model.score(NEW, NEW_TRUTH) > 0.98


def test_far_targets_that_a_column_explains_are_kept():
    corporate = np.arange(300) < 12
    rows = X.assign(town=np.where(corporate, "corporate", "home"))
    model = jk.AutoRegressor().fit(rows, 1e4 * corporate + X.noise)
    assert model.predict(rows[:12]) == pytest.approx(1e4, rel=0.01)


def test_noise_that_grows_with_the_mean_sets_no_floor():
    plan = np.arange(300) % 3
    y = np.array([0, 10, 1000])[plan] * np.random.default_rng(0).exponential(size=300)
    found = jk.AutoRegressor().fit(plan[:, None], y).predict([[0], [1], [2]])
    np.testing.assert_allclose(found, pd.Series(y).groupby(plan).mean(), rtol=0.05, atol=2)


def test_copies_of_the_rows_change_nothing(classifier):
    model = jk.AutoClassifier().fit(pd.concat([X, X]), np.tile(LABELS, 2))
    np.testing.assert_allclose(model.predict_proba(NEW), classifier.predict_proba(NEW), atol=1e-9)
    assert "of the 300 distinct rows" in model.notes_[0]


def test_wide_noise_is_not_learned():
    random = np.random.default_rng(0)
    rows, y = random.normal(size=(600, 200)), random.normal(size=600)
    assert jk.AutoRegressor().fit(rows[:80], y[:80]).score(rows[80:], y[80:]) > -0.1


def test_durations_are_numbers_and_text_that_never_repeats_is_named():
    waits = pd.to_timedelta(X.noise, "h")
    rows = pd.DataFrame({"wait": waits, "price": [f"${k}" for k in range(300)]})
    labels = (X.noise > 0).astype("boolean")
    with pytest.warns(UserWarning, match="'price'"):
        model = jk.AutoClassifier().fit(rows[:200], labels[:200], groups=np.arange(200) % 3)
    assert model.classes_.dtype == bool
    assert np.mean(model.predict(rows[200:]) == labels[200:]) > 0.95


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_targets_of_extreme_size(unit, regressor):
    found = jk.AutoRegressor().fit(X, NUMBERS * unit).predict(NEW) / unit
    np.testing.assert_allclose(found, regressor.predict(NEW), atol=0.02)


def test_classes_of_one_row():
    labels = np.where(np.arange(300) < 6, np.arange(300).astype(str), LABELS)
    model = jk.AutoClassifier().fit(X, labels)
    assert model.score(NEW, np.where(NEW_TRUTH > 0, "yes", "no")) > 0.9


def test_class_weights_shift_the_odds(classifier):
    model = jk.AutoClassifier(class_weight={"yes": 4.0}).fit(X, LABELS)
    shift = model.decision_function(NEW) - classifier.decision_function(NEW)
    np.testing.assert_allclose(shift, np.log(4))


def test_with_groups_it_does_not_learn_them_by_heart():
    random = np.random.default_rng(0)
    groups = np.arange(300) // 10
    rows = random.normal(size=(30, 4))[groups] + random.normal(0, 0.01, (300, 4))
    y, new = (groups % 2), random.normal(size=(500, 4))
    assert jk.AutoClassifier().fit(rows, y, groups).predict_proba(new).std() < 0.2


def test_folds_in_time():
    model = jk.AutoRegressor(cv=TimeSeriesSplit(3)).fit(X, NUMBERS)
    assert model.score(NEW, NEW_TRUTH) > 0.95


def test_without_time_it_makes_one_evaluation_and_says_so():
    model = jk.AutoRegressor(max_time=0).fit(X, NUMBERS)
    assert (len(model.history_), model.stop_reason_) == (1, "max_time")
    assert "cut short" in model.summary()
    assert model.score(NEW, NEW_TRUTH) > 0.8


def test_ctrl_c_leaves_the_best_model_so_far():
    def interrupt(step):
        if step["stage"] == "descend":
            raise KeyboardInterrupt

    model = jk.AutoRegressor(callback=interrupt).fit(X, NUMBERS)
    assert model.stop_reason_ == "interrupted"
    assert model.score(NEW, NEW_TRUTH) > 0.8


def test_verbose_shows_progress_and_a_callback_may_stop_it(capsys):
    model = jk.AutoRegressor(verbose=True, callback=lambda step: True).fit(X, NUMBERS)
    shown = capsys.readouterr()
    assert ("step 1, squared_error" in shown.err, shown.out) == (True, "")
    assert (len(model.history_), model.stop_reason_) == (1, "callback")


def test_the_history_shows_the_loss_falling():
    random = np.random.default_rng(0)
    rows = random.uniform(-3, 3, (500, 10))
    y = random.normal(np.sin(rows[:, 0] * rows[:, 1]), 0.3)
    losses = [step["loss"] for step in jk.AutoRegressor().fit(rows, y).history_]
    # It is the left-out error of the standardised target, which approaches the noise.
    noise = 0.3**2 / y.var()
    assert losses[0] > 2 * noise > losses[-1] > noise / 2
    history = jk.AutoClassifier().fit(rows, y > 0).history_
    assert history[0]["loss"] > history[-1]["loss"]


def test_threads_do_not_change_the_model(classifier):
    found = jk.AutoClassifier(n_jobs=1).fit(X, LABELS).predict_proba(NEW)
    np.testing.assert_allclose(found, classifier.predict_proba(NEW), atol=1e-9)


def test_many_classes():
    random = np.random.default_rng(0)
    centres, y = random.normal(0, 2, (30, 6)), np.arange(3000) % 30
    rows = random.normal(centres[y])
    best = np.linalg.norm(rows[600:, None] - centres, axis=2).argmin(axis=1) == y[600:]
    model = jk.AutoClassifier().fit(rows[:600], y[:600])
    assert model.score(rows[600:], y[600:]) > best.mean() - 0.05


@pytest.mark.parametrize(
    ("model", "rows", "y", "message"),
    [
        (jk.AutoClassifier(), X, ["a"] * 300, "one class"),
        (jk.AutoClassifier(), X, NUMBERS, "continuous"),
        (jk.AutoClassifier(), NEW, np.arange(2000) // 2, "use AutoRegressor"),
        (jk.AutoRegressor(), X, np.where(TRUTH > 0, np.nan, 1), "NaN"),
        (jk.AutoRegressor(), X, LABELS, "use AutoClassifier"),
        (jk.AutoClassifier(), X, X.town, "missing .* at position"),
        (jk.AutoRegressor(max_time=-1), X, NUMBERS, "max_time"),
        (jk.AutoRegressor(), np.zeros((3, 10_001)), [1, 2, 3], "10,000 columns"),
        (jk.AutoRegressor(), X.assign(noise=X.noise * 1e200), NUMBERS, "'noise' is too large"),
    ],
)
def test_bad_input(model, rows, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(rows, y)
