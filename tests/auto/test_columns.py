"""Each column gives the automatic estimators what a person would see in it."""

import datetime
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxkern as jk
from tests.auto.test_rows import NEW, table


@pytest.mark.parametrize("shops", [200, pytest.param(10_000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("other_column", [False, True])
def test_every_category_gets_its_mean(shops, other_column):
    random = np.random.default_rng(0)
    means, shop = random.normal(size=shops), np.repeat(np.arange(shops), 4)

    def rows(shop):
        frame = pd.DataFrame({"shop": [f"shop {k}" for k in shop]})
        return frame.assign(a=random.normal(size=len(shop))) if other_column else frame

    model = jk.AutoRegressor().fit(rows(shop), means[shop] + random.normal(0, 0.14, len(shop)))
    errors = model.predict(rows(np.arange(shops))) - means
    # The mean of a shop's four rows is off by 0.07.
    assert np.sqrt(np.mean(errors**2)) < 0.09


def test_an_unseen_grade_lies_between_its_neighbours():
    grades = pd.CategoricalDtype(list("ABCDEFG"), ordered=True)
    random = np.random.default_rng(0)
    ranks = random.choice([0, 1, 2, 3, 4, 6], 300)
    rows = pd.DataFrame({"grade": pd.Categorical.from_codes(ranks, dtype=grades)})
    model = jk.AutoRegressor().fit(rows, 10 * ranks + random.normal(size=300))
    found = model.predict(pd.DataFrame({"grade": list("EFG")}))
    np.testing.assert_allclose(found, [40, 50, 60], atol=3)


def test_one_wild_value_does_not_flatten_its_column():
    X, random = table(800, 0)
    y = 3 * X.a + random.normal(0, 0.1, 800)
    X.loc[5, "a"] = 99999
    found = jk.AutoRegressor().fit(X, y).predict(NEW[:3].assign(a=[1.5, 2, 2.5]))
    np.testing.assert_allclose(found, [4.5, 6, 7.5], atol=0.4)


def test_the_heavy_tail_of_a_column_is_followed():
    X, random = table(800, 1)
    X = X.assign(a=np.exp(2 * X.a.clip(upper=3)))
    model = jk.AutoRegressor().fit(X, X.a + random.normal(0, 0.1, 800))
    top = np.sort(X.a)[[-20, -5, -2]]
    np.testing.assert_allclose(model.predict(NEW[:3].assign(a=top)), top, rtol=0.1)


def test_a_constant_column_does_not_matter():
    X, random = table(200, 2)
    model = jk.AutoRegressor().fit(X.assign(batch="first", k=1), X.a + random.normal(0, 0.1, 200))
    expected = model.predict(NEW.assign(batch="first", k=1))
    np.testing.assert_array_equal(model.predict(NEW.assign(batch="second", k=2)), expected)


def test_a_row_number_is_left_out_unless_it_is_kept():
    X = table(400, 3)[0].assign(y=lambda frame: frame.a > 0).sort_values("y")
    X, y = X.drop(columns="y").assign(customer_id=np.arange(1, 401)), X.y
    with pytest.warns(UserWarning, match="Left out 'customer_id'"):
        model = jk.AutoClassifier().fit(X, y)
    assert model.score(NEW.assign(customer_id=np.arange(401, 2401)), NEW.a > 0) > 0.98
    kept = jk.AutoClassifier(keep=["customer_id"]).fit(X.drop(columns="a"), y)
    assert kept.relevance_["customer_id"] > 0.9


def test_an_unknown_category_is_named():
    X, _ = table(100, 4)
    model = jk.AutoRegressor().fit(X, X.a + (X.g == "risky"))
    with pytest.warns(UserWarning, match="'g' has 'Risky' in 1 row"):
        model.predict(X[:1].assign(g="Risky"))


def test_a_row_without_weight_is_not_read():
    X, _ = table(100, 5)
    y, odd = X.a + (X.g == "risky"), X[:1].assign(a="n/a?", g="other")
    weights = np.append(np.ones(100), 0)
    model = jk.AutoRegressor().fit(pd.concat([X, odd]), np.append(y, 1e9), sample_weight=weights)
    np.testing.assert_allclose(model.predict(NEW), jk.AutoRegressor().fit(X, y).predict(NEW))


def test_labels_that_are_intervals():
    X, _ = table(200, 6)
    bins = [-9, 0, 9]
    assert jk.AutoClassifier().fit(X, pd.cut(X.a, bins)).score(NEW, pd.cut(NEW.a, bins)) > 0.95


@pytest.mark.parametrize("kind", [jk.AutoClassifier, jk.AutoRegressor])
def test_wide_sparse_rows_stay_sparse(kind, tmp_path):
    random = np.random.default_rng(0)
    rows = scipy.sparse.random_array((900, 50_000), density=2e-4, rng=random, format="lil")
    rows[:, :3] = random.random((900, 3)) < 0.5
    rows, y = rows.tocsr(), rows[:, :3].sum(axis=1) > 1
    tracemalloc.start()
    model = kind().fit(rows[:600], y[:600])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The dense rows take 240 MB.
    assert peak < 100e6
    jk.save(model, tmp_path / "model.jk")
    assert (tmp_path / "model.jk").stat().st_size < 3e6
    assert np.mean((jk.load(tmp_path / "model.jk").predict(rows[600:]) > 0.5) == y[600:]) > 0.9
    assert set(list(model.relevance_)[:3]) == {"x0", "x1", "x2"}


def test_a_wide_table_has_a_short_summary():
    rows = np.random.default_rng(0).normal(size=(200, 1000))
    summary = jk.AutoRegressor(max_time=0).fit(rows, rows[:, 7]).summary()
    assert len(summary.splitlines()) < 45
    assert "970 more columns" in summary
    assert "x7 " in summary


@pytest.fixture(scope="module")
def stores():
    X, random = table(120, 7)
    X = X.assign(store=pd.Categorical(np.arange(120) % 3), b=X.b.mask(random.random(120) < 0.1))
    return X, jk.AutoRegressor().fit(X, X.a + np.arange(120) % 3)


def test_batches_record_arrays_and_numpy_scalars_are_read_by_name(stores):
    pa, (X, model) = pytest.importorskip("pyarrow"), stores
    turned = X.iloc[:5, ::-1]
    records = [row | {"store": np.int64(row["store"])} for row in turned.to_dict("records")]
    for rows in (pa.RecordBatch.from_pandas(turned), turned.to_records(), records):
        np.testing.assert_array_equal(model.predict(rows), model.predict(X[:5]))


def test_a_dict_is_read_as_it_would_be_alone(stores):
    model, whole = stores[1], {"a": 1.0, "b": np.nan, "g": "risky", "store": 1}
    spelled = {key.upper(): value for key, value in whole.items()}
    without_b = {key: value for key, value in whole.items() if key != "b"}
    assert np.ptp(model.predict([whole, spelled, without_b])) < 1e-9
    assert model.predict([without_b]) == pytest.approx(model.predict([whole]))
    with pytest.raises(ValueError, match="no column 'a'"):
        model.predict([whole, {"b": 0.0, "g": "risky", "store": 1}])


def test_declared_categories_stay_apart_beside_numerals():
    levels = np.array(["None", "1", "2", None], object)
    rows = pd.DataFrame({"rooms": pd.Categorical(np.tile(levels, 10))})
    found = jk.AutoRegressor().fit(rows, np.tile([0, 10, 20, 30], 10)).predict(rows[:4])
    np.testing.assert_allclose(found, [0, 10, 20, 30], atol=0.3)


def test_codes_too_long_for_floats_stay_apart():
    rows = pd.DataFrame({"sim": [f"894410001234567890{k % 4}" for k in range(8)], "a": range(8)})
    assert jk.TableEncoder().fit_transform(rows)[:4, 0].tolist() == [0, 1, 2, 3]


def test_a_time_of_day_is_a_number():
    rows = pd.DataFrame({"at": [datetime.time(6), datetime.time(18), None]})
    assert jk.TableEncoder().fit_transform(rows)[:, 0].tolist() == [0.25, 0.75, 0.5]


@pytest.mark.parametrize("name", ["invoice_no", "InvoiceNo", "invoice number"])
def test_a_counter_with_gaps_is_a_row_number(name):
    X, random = table(100, 8)
    X[name] = 50_000 + np.cumsum(random.integers(1, 30, 100))
    assert name in jk.TableEncoder().fit(X, np.arange(100) > 50).fit_notes_[0]
