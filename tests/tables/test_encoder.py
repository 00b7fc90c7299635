"""A column gives `TableEncoder` what a person would see in it."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import jaxkern as jk

pytestmark = pytest.mark.filterwarnings(
    "error::FutureWarning", "error::RuntimeWarning", "error::UserWarning"
)
NOISE = np.random.default_rng(0).normal(size=(3, 800))


def features(X, new=None, **fitting):
    """The features by name."""
    fitted = jk.TableEncoder().fit(X, **fitting)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*training did not have")
        found = fitted.transform(X if new is None else new)
    return pd.DataFrame(found, columns=fitted.get_feature_names_out())


@pytest.mark.parametrize("outcome", ["noisy", "exact", "class"])
def test_every_category_that_recurs_has_a_code(outcome):
    shops, random = np.arange(40_000) // 4, np.random.default_rng(0)
    y = {
        "noisy": random.normal(size=len(shops)),
        "exact": shops * 1.0,
        "class": (random.random(len(shops)) < 0.3) * 1,
    }[outcome]
    fitted = jk.TableEncoder().fit(X := pd.DataFrame({"shop": [f"s{k}" for k in shops]}), y)
    assert len(np.unique(fitted.transform(X))) == 10_000
    assert (fitted.categorical_, fitted.fit_notes_) == ((0,), [])


def test_a_small_table_keeps_categories_that_occur_once():
    assert features(pd.DataFrame({"c": list("abcd"), "x": NOISE[0, :4]})).c.tolist() == [0, 1, 2, 3]


def test_free_text_is_named_and_only_what_recurs_is_kept():
    X = pd.DataFrame({"x": NOISE[0], "remark": ["fine"] * 80 + [f"no. {k}" for k in range(720)]})
    fitted = jk.TableEncoder().fit(X)
    assert fitted.categories_ == {"remark": ["fine"]}
    assert "'remark' are text that occurs once" in fitted.fit_notes_[0]
    assert fitted.transform(X[:2].assign(remark=["fine", "new"]))[:, 1].tolist() == [0, -1]


def test_the_identifiers_of_an_oversampled_class_do_not_give_it_away():
    X, y = pd.DataFrame({"x": NOISE[0], "key": [f"k{k}" for k in range(800)]}), NOISE[1] > 1
    assert not features(X, y=y, sample_weight=np.where(y, 5, 1)).key.any()


GRADES, SEEN = list("GFEDCBA"), ["A", "G", None, "E", "B"]


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"g": pd.Categorical(SEEN, GRADES, ordered=True)}),
        pl.DataFrame({"g": pl.Series(SEEN, dtype=pl.Enum(GRADES))}),
        pa.table({"g": pa.DictionaryArray.from_arrays([6, 0, None, 2, 5], GRADES, ordered=True)}),
    ],
    ids=["pandas", "Polars", "Arrow"],
)
def test_an_ordered_category_is_its_rank(X):
    fitted = jk.TableEncoder().fit(X)
    assert fitted.categorical_ == ()
    later = [{"g": "F"}, {"g": "A"}, {"g": None}]
    assert fitted.transform(later).tolist() == [[1, 0], [6, 0], [3.5, 1]]
    with pytest.warns(UserWarning, match="'g' has 'Z' in 1 row.* counted as missing"):
        assert fitted.transform([{"g": "Z"}]).tolist() == [[3.5, 1]]


def test_a_date_gives_its_weekday_hour_and_time_of_year_in_the_zone_of_training():
    times = pd.date_range("2021", periods=800, freq="17h", tz="America/New_York")
    found = features(pd.DataFrame({"t": times}), pd.DataFrame({"t": times.tz_convert("UTC")}))
    assert found["t (weekday)"].tolist() == times.day_of_week.tolist()
    turns = {"hour": times.hour / 24, "time of year": (times.day_of_year - 1) / 365}
    for name, turn in turns.items():
        circle = found[f"t ({name}, cosine)"] + 1j * found[f"t ({name}, sine)"]
        np.testing.assert_allclose(circle, np.exp(2j * np.pi * turn.to_numpy()), atol=1e-9)


def test_days_written_with_offsets_keep_their_weekday():
    times = pd.date_range("2021", periods=300, tz="Europe/Berlin")
    found = features(pd.DataFrame({"t": times.astype(str)}))
    assert found["t (weekday)"].tolist() == times.day_of_week.tolist()


@pytest.mark.parametrize(
    ("step", "count", "parts"),
    [
        ("D", 500, {"weekday", "time of year"}),
        ("D", 100, {"weekday"}),
        ("h", 24, set()),
        ("h", 100, {"hour"}),
        ("W", 200, {"time of year"}),
        ("ME", 40, {"time of year"}),
        ("YS-JUL", 40, set()),
    ],
)
def test_a_date_gives_only_the_parts_that_have_a_meaning(step, count, parts):
    names = features(pd.DataFrame({"t": pd.date_range("2001", periods=count, freq=step)})).columns
    assert {name[3:-1].split(",")[0] for name in names[1:]} == parts


@pytest.mark.parametrize(
    ("step", "effect"),
    [
        ("D", lambda times: times.day_of_week >= 5),
        ("h", lambda times: (times.hour >= 22) | (times.hour < 5)),
        ("3D", lambda times: np.cos(2 * np.pi * (times.day_of_year - 40) / 365.25)),
    ],
    ids=["weekday", "hour", "season"],
)
def test_a_cycle_is_predicted_beyond_the_dates_of_training(step, effect):
    times = pd.date_range("2020", periods=560, freq=step)
    X, y = pd.DataFrame({"t": times}), np.asarray(effect(times), float)
    model = jk.AutoRegressor().fit(X[:500], y[:500] + NOISE[0, :500] / 10)
    assert model.score(X[500:], y[500:]) > 0.9


@pytest.mark.parametrize("first", ["first", 3.0, True, pd.Timestamp("2020")])
@pytest.mark.parametrize("later", ["second", 1e9, None])
def test_a_constant_column_has_no_effect(first, later):
    X = pd.DataFrame({"batch": first, "x": NOISE[0, :9]})
    pd.testing.assert_frame_equal(features(X, X.assign(batch=later)), features(X))


ROWS, SORTED = np.arange(800), np.arange(800) // 400
SHUFFLED = np.random.default_rng(0).permutation(800)


@pytest.mark.parametrize(
    ("name", "values", "y"),
    [
        ("customer_id", ROWS + 1, SORTED),
        ("customer_id", ROWS + 1, None),
        ("n", ROWS + 1.0, SORTED),
        ("n", SHUFFLED, SORTED[SHUFFLED]),
        ("n", ROWS, np.sort(NOISE[1])),
    ],
)
def test_a_row_number_is_left_out(name, values, y):
    X = pd.DataFrame({name: values, "x": NOISE[0]})
    fitted = jk.TableEncoder().fit(X, y)
    assert not fitted.transform(X)[:, 0].any()
    assert f"Left out '{name}'" in fitted.fit_notes_[0]
    for keep in ([name], True):
        assert jk.TableEncoder(keep=keep).fit_transform(X, y)[:, 0].tolist() == values.tolist()


@pytest.mark.parametrize(
    ("X", "y"),
    [
        ({"dose": ROWS // 32, "x": NOISE[0]}, SORTED),
        ({"dose": ROWS // 2, "x": NOISE[0]}, SORTED),
        ({"dose": ROWS, "x": NOISE[0]}, ROWS / 100 + NOISE[1]),
        ({"dose": ROWS, "x": NOISE[0]}, np.sqrt(ROWS)),
        ({"dose": ROWS, "x": NOISE[0]}, (ROWS / 200 + NOISE[1] > 2) * 1),
        ({"year": ROWS + 1200, "x": NOISE[0]}, SORTED),
        ({"id": ROWS, "same": 1}, SORTED),
    ],
)
def test_a_whole_number_that_is_a_feature_stays(X, y):
    fitted = jk.TableEncoder().fit(X := pd.DataFrame(X), y)
    assert fitted.transform(X)[:, 0].tolist() == X.iloc[:, 0].tolist()
    assert fitted.fit_notes_ == []


def test_new_categories_give_one_warning():
    fitted = jk.TableEncoder().fit(pd.DataFrame({"a": ["yes", "no"] * 2, "b": list("pqqp")}))
    new = [{"a": "Yes", "b": "r"}, {"a": "Yes", "b": "p"}]
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert fitted.transform(new).tolist() == [[-1, -1], [-1, 0]]
    assert [str(each.message) for each in caught] == [" ".join(fitted.notes(new))]
    assert "'a' has 'Yes' in 2 rows" in fitted.notes(new)[0]


def mixed(seed, rows=120):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "x": np.where(random.random(rows) < 0.05, np.nan, random.normal(size=rows)),
            "town": [f"t{k}" for k in random.zipf(1.5, rows)],
            "name": [f"n{k}" for k in random.integers(0, 400, rows)],
            "children": random.choice(["1", "2", "3+"], rows),
            "day": pd.Timestamp("2020") + pd.to_timedelta(random.integers(0, 340, rows), "D"),
        }
    )


@pytest.mark.parametrize("seed", range(5))
def test_weights_are_copies_and_neither_order_nor_doubling_matters(seed):
    X, random = mixed(seed), np.random.default_rng(seed)
    y, weights = random.integers(0, 2, len(X)), random.integers(0, 4, len(X))
    new = pd.concat([X, mixed(seed + 10)])
    copies = random.permutation(np.repeat(np.arange(len(X)), weights))
    expected = features(X, new, y=y, sample_weight=weights)
    for rows in (copies, np.tile(copies, 2)):
        pd.testing.assert_frame_equal(
            features(X.iloc[rows], new, y=y[rows]), expected, check_exact=True
        )
    assert set(expected.x[new.x.isna().to_numpy()]) == {X.x.iloc[copies].median()}


@pytest.mark.parametrize("weights", [None, [1, 0, 2, 1]])
def test_fit_transform_is_fit_and_then_transform(weights):
    X = pd.DataFrame({"x": [1, 2, None, 8], "c": ["a", "b", "b", "a"]})
    encoder = jk.TableEncoder().set_output(transform="pandas")
    found = encoder.fit_transform(X, sample_weight=weights)
    pd.testing.assert_frame_equal(found, encoder.transform(X))


def test_a_row_without_weight_is_not_read():
    X = pd.DataFrame({"x": ["1", "junk", "3", "8"]})
    fitted = jk.TableEncoder().fit(X, sample_weight=[1, 0, 1, 1])
    assert fitted.transform([{"x": None}]).tolist() == [[3]]
    with pytest.raises(ValueError, match="holds a negative weight"):
        jk.TableEncoder().fit(X, sample_weight=[1, -1, 1, 1])


def test_a_wide_sparse_matrix_stays_sparse():
    width = 1_000_000
    X = sparse.coo_array(([1.0, 2, 5, -4], ([0, 0, 1, 99_999], [7, 7, 3, 7])), (100_000, width))
    fitted = jk.TableEncoder().fit(X)
    found = fitted.transform(X)
    assert isinstance(found, sparse.csr_array)
    assert found.has_canonical_format
    assert (found.indices.tolist(), found.data.tolist()) == ([7, 3, 7], [3, 5, -4])
    # The column 9 was empty in training.
    odd = sparse.coo_array(([np.nan, np.inf, 1], ([0, 0, 0], [3, 7, 9])), (1, width))
    for rows in (odd, odd.toarray()):
        found = fitted.transform(rows)
        assert (found.indices.tolist(), found.data.tolist()) == ([7], [3])


def test_a_narrow_sparse_matrix_is_read_as_the_dense_one():
    X = NOISE.T.clip(0)
    np.testing.assert_array_equal(jk.TableEncoder().fit_transform(sparse.csr_matrix(X)), X)
