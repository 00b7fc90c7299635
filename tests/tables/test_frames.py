"""The same table gives the same result in every library, whole or one row at a time."""

import datetime as dt
import decimal
import ipaddress
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn

import jaxkern as jk
from jaxkern.cli.app import main as command
from jaxkern.io.dataset import read_training
from jaxkern.io.preprocess import Preprocessor
from jaxkern.tables import numerals
from jaxkern.tables.columns import with_dates

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings(
        "error::FutureWarning", "error::RuntimeWarning", "error::UserWarning"
    ),
]
GRADES = ["low", "mid", "high"]
ENCODERS = pytest.mark.parametrize("encoder", [jk.TableEncoder, Preprocessor])


def table(seed, rows=60):
    """A column of every kind, most with gaps."""
    random = np.random.default_rng(seed)

    def with_gaps(values):
        return pd.Series(values).where(random.random(rows) > 0.15)

    def times(step, count):
        return pd.Timestamp("2021") + pd.to_timedelta(random.integers(0, count, rows), step)

    return pd.DataFrame(
        {
            "size": with_gaps(random.normal(size=rows).round(3)),
            "count": with_gaps(random.integers(0, 9, rows)).astype("Int64"),
            "tick": with_gaps(np.ones(rows)),
            "colour": with_gaps(random.choice(["red", "blue", "grün"], rows)),
            "shop": with_gaps(random.choice(list("pqr"), rows)).astype("category"),
            "code": random.choice(["007", "012", "340"], rows),
            "member": random.random(rows) < 0.5,
            "agreed": with_gaps(random.random(rows) < 0.5).astype("boolean"),
            "price": [f"{value:,.2f}" for value in random.uniform(1, 3000, rows)],
            "day": with_gaps(times("D", 800)),
            "written": with_gaps(times("D", 800).strftime("%d/%m/%Y")),
            "moment": with_gaps(
                times("h", 20000).tz_localize("UTC").tz_convert("America/New_York")
            ),
            "wait": with_gaps(pd.to_timedelta(random.integers(0, 999, rows), "min")),
            "grade": with_gaps(pd.Categorical(random.choice(GRADES, rows), GRADES, ordered=True)),
        }
    )


def as_polars(frame):
    found = pl.from_pandas(frame)
    return found.cast({"grade": pl.Enum(GRADES)}) if "grade" in frame else found


def as_arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


FORMS = {
    "pandas": lambda frame: frame,
    "pandas on Arrow": lambda frame: as_arrow(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": as_polars,
    "lazy Polars": lambda frame: as_polars(frame).lazy(),
    "Arrow": as_arrow,
    "records of pandas": lambda frame: frame.to_dict("records"),
    "records of Python": lambda frame: as_arrow(frame).to_pylist(),
}


@ENCODERS
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(2))
def test_any_form_gives_the_same_features_whole_or_by_row(encoder, form, seed):
    fitted, new = encoder().fit(table(seed)), table(seed + 10, 12)
    expected, new = fitted.transform(new), new.iloc[:, ::-1]
    np.testing.assert_allclose(fitted.transform(FORMS[form](new)), expected, rtol=1e-12)
    rows = [fitted.transform(FORMS[form](new[i : i + 1])) for i in range(len(new))]
    np.testing.assert_allclose(np.vstack(rows), expected, rtol=1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_any_form_trains_the_same_encoder(form):
    # A dict has no place for the order of categories.
    train = table(0).drop(columns=["grade"] * form.startswith("records"))
    expected, found = (jk.TableEncoder().fit(X) for X in (train, FORMS[form](train)))
    assert list(found.feature_names_in_) == list(train.columns)
    assert list(found.get_feature_names_out()) == list(expected.get_feature_names_out())
    np.testing.assert_allclose(found.transform(table(1)), expected.transform(table(1)), rtol=1e-12)


@pytest.fixture(scope="module")
def model():
    train = table(0)
    y = train["size"].fillna(0) + (train.colour == "red") + (train.moment.dt.hour > 12)
    # The setting must not reach the estimator's own steps.
    with sklearn.config_context(transform_output="pandas"):
        return jk.AutoRegressor(max_time=0).fit(train, y.astype(float))


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_same_predictions_whole_or_by_row(model, form):
    new = table(1, 6)
    expected, new = model.predict(new), new.iloc[:, ::-1]
    assert np.ptp(expected) > 0.1
    with sklearn.config_context(transform_output="pandas"):
        np.testing.assert_allclose(model.predict(FORMS[form](new)), expected, atol=1e-9)
    rows = [model.predict(FORMS[form](new[i : i + 1]))[0] for i in range(len(new))]
    np.testing.assert_allclose(rows, expected, atol=1e-9)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_gives_the_same_predictions_whole_or_by_row(model, suffix, tmp_path):
    new, saved, output = table(1, 6), tmp_path / "model.jk", tmp_path / "predictions.txt"
    jk.save(model, saved)
    written = new.assign(wait=new.wait / pd.Timedelta(days=1)) if suffix == "csv" else new
    for rows in (slice(None), slice(0, 1), slice(4, 5)):
        file = tmp_path / f"new.{suffix}"
        getattr(written[rows], f"to_{suffix}")(file, index=False)
        assert command(["predict", str(saved), str(file), "-o", str(output)]) == 0
        np.testing.assert_allclose(np.loadtxt(output), model.predict(new[rows]), atol=1e-9)


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_the_dates_of_a_file_give_the_features_of_a_frame(zone, tmp_path):
    times = pd.date_range("2021", periods=90, freq="6001min", tz=zone)
    frame = pd.DataFrame({"t": times, "x": np.sin(np.arange(90)).round(3)})
    frame.assign(y=["a", "b"] * 45).to_csv(tmp_path / "t.csv", index=False)
    data = read_training(tmp_path / "t.csv")
    fitted = jk.TableEncoder().fit(with_dates(data.X, data.schema))
    expected = jk.TableEncoder().fit_transform(frame)
    assert expected.shape == (90, 7)
    np.testing.assert_allclose(fitted.transform(data.X), expected, rtol=1e-12)


def read(trained, later):
    """The first feature of some values, after training on others."""
    train, new = (pd.DataFrame({"c": values}) for values in (trained, later))
    return jk.TableEncoder().fit(train).transform(new)[:, 0].tolist()


def days(*texts):
    return [
        (np.datetime64(text, "s") - np.datetime64(0, "s")).astype(int) / 86400 for text in texts
    ]


@pytest.mark.parametrize(
    "later",
    [
        [True, False, None],
        pd.array([True, False, None], "bool[pyarrow]"),
        [1, 0, np.nan],
        ["TRUE", "false", ""],
    ],
)
def test_a_boolean_is_the_same_in_any_type(later):
    assert read([True, False, False], later) == [1, 0, 0]
    assert read([True, False, None], later) == read([True, False, None], [True, False, None])
    assert len(set(read([True, False, None], later))) == 3


def test_a_null_in_an_arrow_dictionary_is_a_gap():
    colours = ["red", "blue", None]
    fitted = jk.TableEncoder().fit(pd.DataFrame({"c": colours}))
    found = fitted.transform(pa.table({"c": pa.array(colours).dictionary_encode()}))
    assert [fitted.categories_["c"][int(code)] for code in found[:, 0]] == ["red", "blue", ""]


def test_a_new_category_is_named_whatever_its_type():
    fitted = jk.TableEncoder().fit(pd.DataFrame({"c": pd.Categorical([1, 2])}))
    assert "'c' has '3' in 1 row" in fitted.notes(pd.DataFrame({"c": [3, 1]}))[0]


def test_long_codes_stay_apart_beside_a_gap():
    codes = [2**60, 2**60 + 1, None]
    fitted = jk.TableEncoder().fit(pd.DataFrame({"c": pd.Categorical(pd.array(codes, "Int64"))}))
    assert fitted.transform(pl.DataFrame({"c": codes}))[:, 0].tolist() == [1, 2, 0]


DAY_FIRST = ["25/10/2021", "01/02/2021"]
NAIVE = ["2021-03-01 09:00", "2021-03-01 10:00"]
TOKYO = [f"{time}+09:00" for time in NAIVE]


@pytest.mark.parametrize(
    ("trained", "usual", "value", "odd", "message"),
    [
        (DAY_FIRST, "03/10/2021", *days("2021-10-03"), "10/25/2021", "not a date like the others"),
        (NAIVE, "13/10/2021", *days("2021-10-13"), "03/10/2021", "day or the month"),
        (NAIVE, NAIVE[0], *days("2021-03-01T09"), TOKYO[0], "had no zone"),
        (["1.5", "2.5"], "1.250", 1.25, "2,5", "decimal mark is '.'"),
        ([1.5, 2.5], "1.250", 1.25, "2,5", "decimal mark is '.'"),
        ([1.5, 2.5], "2000", 2000, "2,000", "decimals or thousands"),
        (["1,5", "2,5"], "1.250", 1250, "2.5", "decimal mark is ','"),
        (["1,234.5", "2,000", "3,000", "10"], "2,000", 2000, "1,5", "decimal mark is '.'"),
    ],
)
def test_what_training_decided_holds_and_the_odd_row_gets_an_error(
    trained, usual, value, odd, message
):
    assert read(trained, [usual]) == [value]
    with pytest.raises(ValueError, match=f"Row 2 has .*{message}"):
        read(trained, [usual, odd])


def test_other_spellings_of_a_date_keep_the_order_of_training():
    later = ["03/10/2021 12:00", "3.10.2021", "2021-10-03", "3 Oct 2021", dt.date(2021, 10, 3), 7]
    assert read(DAY_FIRST, later) == [*days("2021-10-03T12", *["2021-10-03"] * 4), 7]


@pytest.mark.parametrize("trained", [TOKYO, pd.to_datetime(NAIVE).tz_localize("Asia/Tokyo")])
def test_a_time_without_a_zone_is_in_that_of_training(trained):
    midnight = days("2021-03-01")
    assert read(trained, ["2021-03-01 02:00+02:00", NAIVE[0], "2021-03-01T00:00Z"]) == midnight * 3
    assert read(trained, pd.to_datetime(NAIVE[:1])) == midnight


def test_a_zone_is_refused_if_training_had_none():
    times = pd.to_datetime(NAIVE)
    assert read(times, times.tz_localize("UTC")) == days("2021-03-01T09", "2021-03-01T10")
    with pytest.raises(ValueError, match=r"'c' is in the zone Asia/Tokyo.*had no zone"):
        read(times, times.tz_localize("Asia/Tokyo"))


def test_typed_numbers_among_text_ignore_the_decimal_mark():
    later = [decimal.Decimal("1.250"), 1.25, "1,25", np.inf]
    assert read(["1,5", "2,5"], later) == [1.25, 1.25, 1.25, 2.5]


def test_durations_are_days():
    waits = pd.Series([dt.timedelta(hours=36), dt.timedelta(hours=6), None], dtype=object)
    assert read(waits, waits) == read(waits, pd.to_timedelta(waits)) == [1.5, 0.25, 0.875]


@pytest.mark.parametrize(
    "ends",
    [
        [dt.date(2021, 1, 13), dt.date(9999, 12, 31)],
        ["2021-01-13", "9999-12-31"],
        ["13.01.2021", "31.12.9999"],
        ["2021-01-13 00:00:00.000000001", "9999-12-31 00:00:00"],
        np.array(["2021-01-13", "9999-12-31"], "M8[s]"),
    ],
)
def test_an_open_ended_date_is_a_date(ends):
    assert read(ends, ends) == days("2021-01-13", "9999-12-31")


@ENCODERS
@pytest.mark.parametrize("gap", [np.nan, None])
def test_a_column_that_was_empty_is_ignored(encoder, gap):
    train = pd.DataFrame({"x": [1.0, 2, 4], "remark": gap})
    fitted = encoder().fit(train)
    for later in (train.assign(remark="late"), train.assign(remark=7), train[["x"]]):
        np.testing.assert_array_equal(fitted.transform(later), fitted.transform(train))


def test_names_are_recorded_as_scikit_learn_records_them():
    encoder = jk.TableEncoder()
    assert list(encoder.fit(pl.DataFrame({"a": [1, 2]})).feature_names_in_) == ["a"]
    for unnamed in (pd.DataFrame(np.eye(2)), np.eye(2)):
        assert not hasattr(encoder.fit(unnamed), "feature_names_in_")


def test_bad_tables():
    fitted = jk.TableEncoder().fit([{"a": 1}, {"a": 2}])
    assert fitted.transform(pd.DataFrame([[0, 0, 2]], columns=list("bba"))).tolist() == [[2]]
    for X, message in [
        (pd.DataFrame([[1, 2]], columns=list("aa")), "2 columns are named 'a'"),
        ({"a": 1}, "Give a list with a dict for each row"),
        (pl.DataFrame({"a": []}), "needs a row"),
        (pl.DataFrame({"a": [dt.date(2020, 1, 1)]}), "'a' held numbers"),
        (pd.DataFrame({"a": [1j]}), "complex"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted.transform(X)


NUMBERS = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["b", "a"])


@pytest.mark.parametrize("form", ["Polars", "Arrow", "records of pandas"])
def test_a_plain_estimator_finds_columns_by_name(form):
    ridge, X = jk.KernelRidge(kernel=jk.Gaussian(1.0).on(["a"]), alpha=1.0), FORMS[form](NUMBERS)
    a = NUMBERS.a.to_numpy()
    gram = np.exp(-((a[:, None] - a) ** 2) / 2)
    expected = gram @ np.linalg.solve(gram + np.eye(20), a)
    np.testing.assert_allclose(ridge.fit(X, a).predict(X), expected, atol=1e-9)
    swapped = FORMS[form](NUMBERS[["a", "b"]])
    if form.startswith("records"):
        np.testing.assert_allclose(ridge.predict(swapped), expected, atol=1e-9)
        return
    np.testing.assert_allclose(jk.gram(ridge.kernel, X), gram, atol=1e-5)
    with pytest.raises(ValueError, match="same order"):
        ridge.predict(swapped)
    with pytest.raises(ValueError, match="different columns"):
        jk.gram(ridge.kernel, X, swapped)


@pytest.mark.parametrize("classifier", [jk.SVC, jk.KernelLogistic])
def test_intervals_are_classes_and_can_be_saved(classifier, tmp_path):
    X, y = (
        np.repeat([[0.0], [5.0], [10.0]], 4, axis=0),
        pd.cut(np.repeat([1, 5, 11], 4), [0, 2, 10, 20]),
    )
    jk.save(classifier(kernel=jk.Gaussian(1.0)).fit(X, pd.Series(y)), tmp_path / "model.jk")
    assert list(jk.load(tmp_path / "model.jk").predict(X)) == list(y)


def test_a_new_notation_of_numbers_needs_only_read_number(tmp_path, monkeypatch):
    def with_addresses(text, mark, known=numerals.read_number):
        if re.fullmatch(r"\d+(\.\d+){3}", text):
            return float(int(ipaddress.ip_address(text)))
        return known(text, mark)

    monkeypatch.setattr(numerals, "read_number", with_addresses)
    hosts = [7, 200, 7, 31, 200, 90]
    table = pd.DataFrame({"host": [f"0.0.1.{k}" for k in hosts], "y": list("ababab")})
    table.to_csv(tmp_path / "t.csv", index=False)
    expected = [256 + k for k in hosts]
    assert read_training(tmp_path / "t.csv").X["host"].tolist() == expected
    for reader in (jk.TableEncoder(), Preprocessor(scale=False)):
        assert reader.fit(table[["host"]]).transform(table[["host"]])[:, 0].tolist() == expected
