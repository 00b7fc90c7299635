"""No row is lost or invented, an index is no feature, and an order in time is found."""

import io

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from jaxkern.io.dataset import read_like, read_training


def noise(n_rows=120, seed=0):
    """Sorted by class."""
    X = np.random.default_rng(seed).normal(size=(n_rows, 2)).round(4)
    return pd.DataFrame(X, columns=["a", "b"]).assign(label=np.repeat(["u", "v"], n_rows // 2))


def noted(data, text):
    return any(text in note for note in data.notes)


ROWS, GAPS = np.arange(120), np.random.default_rng(0).integers(1, 40, 120).cumsum()
INDEXED = {
    "pandas, with a gap": noise().drop(7).to_csv(),
    "pandas, shuffled": noise(1200).sample(120, random_state=0).to_csv(),
    "pandas, twice over": pd.concat([noise(60), noise(60, 1)]).to_csv(),
    "pandas, read and written again": noise().set_axis(GAPS).to_csv(index_label="Unnamed: 0"),
    "R": noise().set_axis(GAPS.astype(str)).to_csv(quoting=2),
    "write.table": noise().set_axis(GAPS.astype(str)).to_csv(sep=" ", quoting=2, index_label=False),
    "write.table, unquoted": noise().set_axis(GAPS).to_csv(index_label=False),
    "rownames": noise().set_axis(GAPS).to_csv(index_label="rownames"),
    "from 1001": noise().set_axis(ROWS + 1001).to_csv(index_label="No"),
    "from 1901": noise().set_axis(ROWS + 1901).to_csv(index_label="No"),
    "falling": noise().set_axis(GAPS[::-1]).to_csv(index_label="case"),
    "one repeat": noise().set_axis(np.minimum(ROWS, 118)).to_csv(index_label="No"),
    "every row twice": noise(60).assign(No=ROWS[:60]).iloc[ROWS // 2].to_csv(index=False),
    "an id twice": noise(60).assign(id=GAPS[:60]).iloc[ROWS // 2].to_csv(index=False),
    "in blocks": noise()
    .assign(k=ROWS + 940 * (ROWS >= 60))
    .sample(frac=1, random_state=0)
    .to_csv(index=False),
    "in threes": noise().assign(k=3 * ROWS).sample(frac=1, random_state=0).to_csv(index=False),
    "within each class": noise().assign(k=ROWS % 60)[:100].to_csv(index=False),
    "ten digits": noise().set_axis(ROWS + 10**9).to_csv(index_label="serial"),
    "last": noise().assign(ref=GAPS).to_csv(index=False),
    "shuffled": noise().assign(n=ROWS + 500).sample(100, random_state=0).to_csv(index=False),
}


@pytest.mark.parametrize("form", INDEXED)
def test_a_row_index_is_left_out(save, form):
    path = save(INDEXED[form])
    data = read_training(path)
    assert list(data.X) == ["a", "b"]
    assert noted(data, "a row index")
    assert data.time is None
    assert read_like(path, data.schema).X.equals(data.X)


@pytest.mark.parametrize("seed", range(5))
def test_whole_measurements_are_no_index(save, seed):
    random = np.random.default_rng(seed)
    table = noise(40).assign(
        a=random.integers(0, 10**6, 40), b=np.sort(random.integers(18, 60, 40))
    )
    assert list(read_training(save(table.to_csv(index=False))).X) == ["a", "b"]


def test_a_row_index_in_a_matrix_is_zero(tmp_path):
    X = np.column_stack([ROWS + 1, noise().a])
    np.savez(tmp_path / "m.npz", X=X, y=ROWS // 60)
    dump_svmlight_file(X, ROWS // 60, str(tmp_path / "m.txt"), zero_based=False)
    for name in ("m.npz", "m.txt"):
        np.testing.assert_allclose(read_training(tmp_path / name).X, X * [0, 1])
        np.testing.assert_allclose(read_training(tmp_path / name, keep=["1"]).X, X)


@pytest.mark.parametrize("serial", [lambda row: row + 1, lambda row: "?"])
def test_a_precomputed_kernel_is_refused_by_name(save, serial):
    rows = (f"{i % 2} 0:{serial(i)} 1:0.5 2:0.25 3:1 4:2\n" for i in range(4))
    with pytest.raises(ValueError, match="precomputed kernel"):
        read_training(save("".join(rows)))


DAYS = pd.date_range("2000-01-01", periods=120, freq="MS")
TIMES = {
    "dates": DAYS.strftime("%Y-%m-%d"),
    "months": DAYS.strftime("%Y-%m"),
    "named months": DAYS.strftime("%b %Y"),
    "quarters": pd.period_range("1990Q1", periods=120, freq="Q").astype(str),
    "stamps": DAYS.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "ctime": DAYS.strftime("%a %b %d %H:%M:%S %Y"),
    "times of day": pd.date_range("2000", periods=120, freq="min").strftime("%H:%M:%S"),
    "Unix seconds": DAYS.as_unit("s").asi8,
    "Unix milliseconds": DAYS.as_unit("ms").asi8,
    "Excel's months": DAYS.strftime("%b-%y"),
    "Eurostat's months": DAYS.strftime("%YM%m"),
    "Japanese": [f"{day.year}年{day.month}月1日" for day in DAYS],
    "UTC": DAYS.strftime("%Y-%m-%d %H:%M:%S UTC"),
    "digits": DAYS.strftime("%Y%m%d"),
}


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("form", TIMES)
def test_an_order_in_time_is_found(save, form, step):
    table = noise()[["a", "b"]].set_axis(TIMES[form])[::step]
    path = save(table.to_csv(index_label="when"))
    for data in (read_training(path), read_training(path, drop=["when"])):
        assert data.time.name == "when"
        assert (step * np.diff(data.time.values) > 0).all()
        assert noted(data, "--no-time")
    assert read_training(path, time=False).time is None


@pytest.mark.parametrize("name", ["index", "date_id"])
def test_dates_are_times_under_any_name(save, name):
    assert read_training(save(noise().set_axis(DAYS).to_csv(index_label=name))).time.name == name


@pytest.mark.parametrize("n_rows", [30, 120])
def test_a_year_and_a_month_are_one_time(save, n_rows):
    table = noise().assign(month=DAYS.month, year=DAYS.year)[45 : 45 + n_rows]
    assert (np.diff(read_training(save(table.to_csv(index=False))).time.values) > 0).all()


def test_a_short_panel_is_in_time_order(save):
    table = noise().assign(year=2018 + ROWS % 4)
    assert read_training(save(table.to_csv(index=False))).time.name == "year"


@pytest.mark.parametrize("name", ["years_employed", "reaction_time", "area"])
def test_a_sorted_measurement_is_neither_a_time_nor_an_index(save, name):
    values = np.sort(np.random.default_rng(0).choice(4000, 120, replace=False)) + 900
    data = read_training(save(noise().set_axis(values).to_csv(index_label=name)))
    assert (data.time, list(data.X)) == (None, [name, "a", "b"])


def test_a_panel_is_in_time_order_and_birthdays_are_not(save):
    table = noise().assign(day=np.tile(DAYS[:30], 4), month=np.tile(DAYS[:30].month, 4))
    assert read_training(save(table.to_csv(index=False))).time.name == "day"
    shuffled = save(table.sample(frac=1, random_state=0).to_csv(index=False))
    assert read_training(shuffled).time is None
    assert read_training(shuffled, time="day").time.values.min() == 10957


@pytest.mark.parametrize("name", ["All", "Gesamt", "合計", ""])
@pytest.mark.parametrize("dialect", [{}, {"sep": ";", "decimal": ","}])
def test_a_row_of_sums_is_not_trained_on(save, name, dialect):
    table = noise()[["label", "a", "b"]].assign(y=ROWS % 7 * 1.5)
    sums = pd.DataFrame([{"label": name, **table[["a", "b", "y"]].sum().round(3)}])
    path = save(pd.concat([table, sums]).to_csv(index=False, **dialect))
    data = read_training(path, target="y")
    assert (data.y.tolist(), list(data.X.label.cat.categories)) == (table.y.tolist(), ["u", "v"])
    assert noted(data, "line 122, a row of totals")
    assert len(read_like(path, data.schema, labelled=True).y) == 120


@pytest.mark.parametrize("form", ["first", "average", "source", "mixed"])
def test_totals_among_other_summaries(save, form):
    table = noise()[["a", "b"]].assign(c=ROWS % 5, y=ROWS % 7 * 1.5)
    sums, means = (
        part.to_frame(name).T for name, part in [("Summe", table.sum()), ("Ø", table.mean())]
    )
    table.index = ["p", "q"] * 60
    parts = {
        "first": [sums, table],
        "average": [table, sums, means],
        "source": [table, sums, pd.DataFrame(np.nan, ["Source: a survey"], table.columns)],
        "mixed": [table, sums.assign(a=table.a.mean(), b=table.b.mean())],
    }[form]
    data = read_training(save(pd.concat(parts).to_csv(index_label="kind")))
    assert data.y.tolist() == table.y.tolist()


@pytest.mark.parametrize("above", ['"Length\n(cm)",b,label\n', "\ra,b,label\r"])
def test_no_row_is_lost_below_an_odd_header(save, above):
    rows = noise().to_csv(index=False, header=False, lineterminator=above[-1])
    assert list(read_training(save(above + rows)).X.b) == list(noise().b)


@pytest.mark.parametrize("seed", range(20))
def test_small_counts_are_not_taken_for_sums(save, seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.integers(-2, 3, (12, 3)), columns=["a", "b", "y"])
    assert len(read_training(save(table.to_csv(index=False)), task="regression").y) == 12


def test_a_company_called_total_is_a_row(save):
    text = "name,v,y\nShell,1,2.5\nBP,3,4.5\nEni,2,1.5\nTotal,5,6.5\n"
    assert len(read_training(save(text)).y) == 4


@pytest.mark.parametrize(
    ("text", "lines", "empty"),
    [
        ("v,w\n1,2\n,\n50,4\n", [2, 4], [3]),
        ("v,w\n,\n1,2\n\n50,4\n\n,\n", [3, 5], [2, 4]),
        ("name,v,w\nShell,1,2\nBP,3,4\nTotal,5,6\n", [2, 3, 4], []),
        ("name,v,w\nShell,1,2\nBP,3,4\nTotal,4,6\n", [2, 3, 4], []),
        ("v,w\n1,2\n3,4\nTotal,6\n", [2, 3], [4]),
        ("v,w\n-,-\n1,2\n50,4\n", [2, 3, 4], []),
        ("v,w\n--,--\n1,2\n50,4\n", [3, 4], []),
        ("v,w\r\r\n1,2\r\r\n3,4\r\r\n5,6\r\r\n", [3, 5, 7], []),
        ('v,w,c\n1,2,"two\nlines"\n3,4,x\n', [2, 4], []),
        ("v,w\n1,2\n,\n3,4\n,\n5,6\n", [2, 4, 6], [3, 5]),
        ("1:1 2:2\n\n1:3\n", [1, 3], [2]),
    ],
)
def test_every_row_to_predict_is_accounted_for(save, text, lines, empty):
    data = read_like(save(text), read_training(save("v,w,y\n1,2,a\n3,5,b\n")).schema)
    assert (data.lines.tolist(), data.empty_lines, len(data.X)) == (lines, empty, len(lines))


@pytest.mark.parametrize("row", [5, 300])
@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        ('1.5,"big,u\n2.5,small",v', "row at line {} has a stray quote"),
        ('1.5,"big,u\n2.5,small,v"', "row at line {} has a stray quote"),
        ('1.5,big,"u', "row at line {} has a stray quote"),
        ("1.5,big", "Line {} has 2 cells"),
        ("1.5,big\n2.5,big,u,", "Line {} has 2 cells"),
        ("1,5,big,u", "Line {} has 4 cells"),
        ("1,5,big,,u", "Line {} has 5 cells"),
        ("x,big,u", "Line {} has 'x'"),
    ],
)
def test_a_fault_is_found_below_the_first_rows_too(save, row, faulty, message):
    lines = [
        "a,size,label",
        *(f"{i}.5,{['big', 'small'][i % 2]},{'uv'[i % 2]}" for i in range(400)),
    ]
    lines[row - 1] = faulty
    with pytest.raises(ValueError, match=message.format(row)):
        read_training(save("\n".join(lines)))


@pytest.mark.parametrize("row", [1023, 1024, 2048])
def test_a_long_row_is_found_where_pandas_starts_a_part(save, row):
    lines = [",".join(["1.5", "2.5"][i % 2] for _ in range(600)) for i in range(2100)]
    lines[row] += ",7"
    with pytest.raises(ValueError, match=f"Line {row + 1} has 601 cells"):
        read_training(save("\n".join(lines)))


def test_a_code_is_found_below_the_first_rows_too(save):
    codes = [str(10001 + i % 50) for i in range(399)] + ["00501"]
    data = read_training(save(noise(400).assign(zip=codes).to_csv(index=False)))
    assert list(data.X.zip) == codes


@pytest.mark.parametrize("seed", range(6))
def test_numbers_are_read_to_the_last_bit(save, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(300, 3)) * 10.0 ** random.integers(-25, 25, (300, 3))
    text = io.StringIO()
    np.savetxt(text, X, ["%.17g", "%.45f"][seed % 2], ",\t "[seed % 3])
    np.testing.assert_array_equal(read_training(save(text.getvalue())).X, X[:, :2])
