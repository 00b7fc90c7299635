"""What is inferred from a training table, and how later tables follow it."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from jaxkern.io.dataset import read_like, read_training
from jaxkern.tables.schema import Schema

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=2000).round(3)


@pytest.fixture
def table(save):
    """Save columns, after a feature `f`, as a table."""

    def write(**columns):
        rows = len(next(iter(columns.values())))
        return save(pd.DataFrame({"f": NOISE[:rows], **columns}).to_csv(index=False))

    return write


def noted(data, text):
    return any(text in note for note in data.notes)


def test_the_target_is_chosen_by_name_or_is_last(table):
    path = table(Class=list("abab"), other=[1, 2, 2, 1])
    assert read_training(path).schema.target == "Class"
    assert read_training(path, target="OTHER").schema.target == "other"
    assert read_training(path, target="3").schema.target == "other"
    path = table(x=[1, 2, 3, 4], y=[2, 1, 4, 3], kind=list("abab"), remark=list("pqqp"))
    data = read_training(path, drop=["Remark"])
    assert (data.schema.target, list(data.X)) == ("kind", ["f", "x", "y"])
    assert noted(data, "'kind', the last column")
    with pytest.raises(ValueError, match=r"no column 'kinds'\. Is it 'kind'"):
        read_training(path, target="kinds")
    with pytest.raises(ValueError, match="both the target and in --drop"):
        read_training(path, target="kind", drop=["kind"])


@pytest.mark.parametrize(
    ("labels", "task", "reason"),
    [
        (["yes", "no"] * 5, "classification", "holds text"),
        ([0.5, 1.5] * 5, "classification", "two values"),
        ([3, 5, 8] * 5, "classification", "3 distinct whole numbers"),
        (list(range(1, 27)) * 6, "classification", "26 distinct"),
        (["001", "002", "010"] * 2, "classification", "leading zeros"),
        ([0.5, 1.5, 2.0] * 5, "regression", "fractional"),
        ([10, 25, 31, 47], "regression", "4 distinct whole numbers in 4 rows"),
        (RNG.geometric(0.15, 2000), "regression", "distinct whole numbers"),
    ],
)
def test_the_task_is_inferred_with_a_reason(table, labels, task, reason):
    data = read_training(table(label=labels))
    assert data.schema.task == task
    assert noted(data, reason)


def test_the_task_can_be_overridden(table):
    assert list(read_training(table(label=[3, 5] * 2), task="regression").y) == [3.0, 5.0] * 2
    data = read_training(table(label=[10.5, 9.5, 2] * 2), task="classification")
    assert data.schema.classes == ("2.0", "9.5", "10.5")


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        (["a"] * 4, None, "fewer than two"),
        ([""] * 4, None, "has no values"),
        (["a", "b"] * 2, "regression", "Line 2 has 'a'"),
        (["1.5", "2.5", "3.5", "4.x"], None, "Line 5 has '4.x'"),
        (NOISE[:50], "classification", "too many"),
        (["a", "b"], "ranking", "Unknown task"),
    ],
)
def test_useless_targets(table, labels, task, message):
    with pytest.raises(ValueError, match=message):
        read_training(table(label=labels), task=task)


@pytest.mark.parametrize(
    "labels", [["007", "7", "NA", "1.0"], ["NA", "EU", "None", "null"], ["+", "-"], ["1.0", "2.0"]]
)
def test_labels_stay_as_written(table, labels):
    path = table(label=labels * 3)
    data = read_training(path)
    assert list(data.y) == list(read_like(path, data.schema, labelled=True).y) == labels * 3


def test_spellings_of_one_label_are_one_class(table):
    data = read_training(table(label=["1", "1.0", "1", "0", "+1", "0"]))
    assert list(data.y) == list("111010")
    tested = read_like(table(label=["0.0", "NA", "2"]), data.schema, labelled=True)
    assert list(tested.y) == ["0", "2"]
    assert noted(tested, "no class '2'")
    assert read_training(table(label=["é", "e\u0301", "é", "x"])).schema.classes == ("x", "é")
    assert noted(read_training(table(label=["yes", "Yes", "no"] * 2)), "both 'Yes', 'yes'")


@pytest.mark.parametrize("labels", [["a", "", "b", "?"], [0, "NA", 1, ""], [0.5, "", 2, "n/a"]])
def test_rows_without_a_target_are_left_out_of_training_only(table, labels):
    path = table(label=labels)
    data = read_training(path)
    assert (list(data.X.f), list(data.lines)) == ([NOISE[0], NOISE[2]], [2, 4])
    assert noted(data, "2 rows without a target, the first at line 3")
    assert len(read_like(path, data.schema).X) == 4


def test_identifiers_and_constants_are_left_out(table):
    path = table(
        instant=RNG.permutation(30) + 1,
        customerId=np.arange(30) * 7 + 100,
        name=[f"person {chr(97 + i % 26)}{i}" for i in range(30)],
        same=[1] * 30,
        paid=np.arange(30) * 7 + 100,
        year=np.arange(1990, 2020),
        label=list("ab") * 15,
    )
    data = read_training(path)
    assert list(data.X) == ["f", "paid", "year"]
    assert noted(data, "'instant', 'customerId', 'name': an identifier")
    assert noted(data, "'same': the same in every row")
    assert "instant" in read_training(path, keep=["instant"]).X
    only = read_training(path, drop=["f", "customerId", "paid", "year"])
    assert list(only.X) == ["instant"]


def test_numbers_become_categories_only_with_a_note(table):
    path = table(doors=["2", "3", "5more"] * 4, zone=[10, 20] * 6, label=list("ab") * 6)
    data = read_training(path)
    assert noted(data, "Read as categories: 'doors'.")
    assert noted(data, "'doors' has numbers, but also '5more'")
    assert noted(read_training(path, categorical=["zone"]), "categories: 'doors', 'zone'.")
    with pytest.raises(ValueError, match="'l' in column 'rooms'"):
        read_training(table(rooms=[1, 2, 3] * 4 + ["l"], label=list("ab") * 6 + ["a"]))


def test_ticks_among_empty_cells_are_kept(table):
    assert (
        list(read_training(table(tick=["1", ""] * 2, label=list("aabb"))).X.tick) == ["1", ""] * 2
    )


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y/%m/%d", "%d-%m-%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%m/%d/%Y %H:%M"],
)
def test_dates_are_days(table, form):
    dates = pd.to_datetime(["2018-01-02", "2018-01-13", "2018-02-01"]).strftime(form)
    data = read_training(table(day=dates, label=list("aba")))
    assert list(data.X.day) == [17533, 17544, 17563]
    # Alone, this row could be either way round.
    assert list(read_like(table(day=dates[:1]), data.schema).X.day) == [17533]
    assert list(read_like(table(day=["2018-01-02T18:00+06:00"]), data.schema).X.day) == [17533.5]


def test_doubtful_dates(table):
    with pytest.raises(ValueError, match="either the day or the month"):
        read_training(table(day=["01/02/2024", "03/04/2024"], label=list("ab")))
    with pytest.raises(ValueError, match="Line 4 has '2024-02-30'"):
        read_training(table(day=["2024-02-01", "2024-02-02", "2024-02-30"], label=list("aba")))


def test_columns_that_give_the_target_away(table):
    a, b = RNG.integers(0, 999, (2, 60))
    assert noted(read_training(table(a=a, b=b, cnt=a + b)), "exactly from 'a', 'b'.")
    assert not noted(read_training(table(a=a, b=b, cnt=a + b + NOISE[60:120])), "exactly")
    labels = np.where(a > 500, "high", "low")
    assert noted(read_training(table(flag=(a > 500) * 1, label=labels)), "exactly from 'flag'.")
    assert not noted(read_training(table(flag=(a > 600) * 1, label=labels)), "exactly")


TRAINING = "id;label;size;grade\n" + "".join(
    f"r{i};{'ab'[i % 2]};{i},5;{['A', 'B', '01'][i % 3]}\n" for i in range(9)
)


@pytest.mark.parametrize(
    "text",
    [
        "id;label;size;grade\nq;?;1,125;01\n",
        "Grade,remark,SIZE\n01,none,1.125\n",
        "New rows\nsize;grade\n1,125;01",
        "q;a;1,125;01\n",
        "q;1,125;01\n",
        "1,125;01\n",
        "1.125,01\n",
    ],
)
def test_one_row_is_read_as_in_training(save, text):
    schema = read_training(save(TRAINING)).schema
    restored = Schema.from_dict(json.loads(json.dumps(schema.to_dict())))
    assert restored == schema
    assert read_like(save(text), restored).X.to_dict("list") == {"size": [1.125], "grade": ["01"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,size\nq,1\n", "no column 'grade'"),
        ("sizes,grade\n1,A\n", "no column 'size'. Is it 'sizes'"),
        ("size,size,grade\n1,2,A\n", "2 columns are named 'size'"),
        ("1,2,3,4,5\n", "5 columns.* 4 or 3 or 2 columns"),
        ("size,grade\nbig,A\n", "Line 2 has 'big' in column 'size'"),
        ("size;grade\n1.125;A\n", "decimals or thousands"),
        ("size,grade\n", "no rows"),
    ],
)
def test_files_that_do_not_match(save, text, message):
    with pytest.raises(ValueError, match=message):
        read_like(save(text), read_training(save(TRAINING)).schema)


def test_no_later_cell_changes_how_another_is_read(save):
    def sizes(training, cells):
        rows = [f"{size};{label}" for size, label in zip(training, "abab", strict=True)]
        schema = read_training(save("\n".join(["size;label", *rows]))).schema
        later = save("\n".join(["size;label", *(f"{size};a" for size in cells)]))
        return read_like(later, schema).X["size"].tolist()

    plain, grouped = ["1.5", "2.5", "7", "3.25"], ["1,234.5", "2,000", "3,000", "10"]
    assert sizes(plain, ["1.250"]) == [1.25]
    assert sizes(plain, ["1,25", "2,5"]) == [1.25, 2.5]
    assert sizes(grouped, ["2,000"]) == [2000]
    for training, cells in [(plain, ["1.250", "2,5"]), (grouped, ["2,000", "1,5"])]:
        with pytest.raises(ValueError, match="--decimal"):
            sizes(training, cells)


def test_a_test_file_needs_its_target(save):
    with pytest.raises(ValueError, match="no column 'label'"):
        read_like(save("size,grade\n1,A\n"), read_training(save(TRAINING)).schema, labelled=True)


@pytest.mark.parametrize(
    ("training", "text", "rows"),
    [
        ("x;label\n1,5;a\n2,5;b\n", "x\n3,5\n4\n", [[3.5], [4]]),
        ("x;label\n1,5;a\n2,5;b\n", "3,5\n", [[3.5]]),
        ("x,label\n1.5,a\n2.5,b\n", "3\n4.5\n", [[3], [4.5]]),
        ("x,c,label\n1,p,a\n2,q,b\n", ",p\n3,q\n", [[None, "p"], [3, "q"]]),
        ("c,x,label\np,1,a\nq,2,b\n", "p,\nq,3\n", [["p", None], ["q", 3]]),
        ("c,d,label\np,r,a\nq,s,b\n", "q,r\n", [["q", "r"]]),
        ("c,label\nNew York,a\nOslo,b\n", "New York\nOslo\n", [["New York"], ["Oslo"]]),
        ("0,1,2\n5,6,a\n7,8,b\n", "1,0\n0,1\n", [[1, 0], [0, 1]]),
        ("1,2,a\n3,4,b\n", "p,q\n5,6\n", [[5, 6]]),
        ("t,T,label\n1,2,a\n3,4,b\n", "T,t\n5,6\n", [[6, 5]]),
    ],
)
def test_every_row_of_a_narrow_file_is_kept(save, training, text, rows):
    X = read_like(save(text), read_training(save(training)).schema).X
    assert X.astype(object).where(X.notna(), None).to_numpy().tolist() == rows


def test_reading_needs_no_jax():
    code = "import sys, jaxkern.io.dataset, jaxkern.io.preprocess; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("gap", ["", "NA", "null"])
def test_a_flag_with_gaps_is_kept(table, gap):
    data = read_training(table(flag=["1", gap] * 20, label=list("aabb") * 10))
    assert list(data.X.flag) == ["1", ""] * 20


def test_trailing_zeros_do_not_make_a_class(table):
    data = read_training(table(label=["1", "1.000", "2", "1", "2.0000", "2"]))
    assert list(data.y) == list("112122")
    assert list(read_like(table(label=["2.000"]), data.schema, labelled=True).y) == ["2"]


def test_codes_are_categories_unless_they_are_said_to_be_numbers(table):
    path = table(zip=["00501", "02134", "10001"] * 2, label=list("ab") * 3)
    assert list(read_training(path).X.zip[:3]) == ["00501", "02134", "10001"]
    assert list(read_training(path, numeric=["zip"]).X.zip[:3]) == [501, 2134, 10001]


ANSWERS = "".join(
    f"{i % 7},{['red', 'blue'][i % 3 > 0]},{['no', 'yes'][i % 2]}\n" for i in range(12)
)
MEASURES = "".join(f"{i % 7},{i % 5}.5,{['no', 'yes'][i % 2]}\n" for i in range(12))


@pytest.mark.parametrize("workbook", [False, True])
@pytest.mark.parametrize(
    ("more", "rows"),
    [
        (",Response,Response\n", ANSWERS),
        (",,Response\n", ANSWERS),
        (",Antwort,Antwort\n", ANSWERS),
        ("years,kg,\n", MEASURES),
        ('Age?,Weight?,Ill?\n"{""ImportId"":""Q1""}",,"{""ImportId"":""Q3""}"\n', MEASURES),
    ],
    ids=["SurveyMonkey", "one question", "German", "units", "Qualtrics"],
)
def test_further_rows_of_a_header_are_skipped(save, more, rows, workbook):
    def saved(text):
        if not workbook:
            return save(text)
        cells = pd.read_csv(save(text), dtype=str)
        cells.to_excel(path := save("", "t.xlsx"), index=False)
        return path

    clean, path = read_training(save("a,b,c\n" + rows)), saved("a,b,c\n" + more + rows)
    data = read_training(path)
    for found in (data, read_like(path, data.schema), read_like(path, clean.schema, labelled=True)):
        pd.testing.assert_frame_equal(found.X, clean.X)
        assert noted(found, "below the header")
        assert found.lines[0] == 2 + more.count("\n")
    assert data.schema.classes == ("no", "yes")
    assert len(read_like(saved("a,b,c\n" + more + rows.split()[0]), data.schema).X) == 1


@pytest.mark.parametrize(
    "first", [",green,maybe", ",green,yes", "3,Response,Response", ",,maybe", ",red,Response"]
)
def test_a_first_row_with_rare_values_is_data(save, first):
    path = save(f"a,b,c\n{first}\n{ANSWERS}")
    data = read_training(path)
    assert len(data.y) == len(read_like(path, data.schema).X) == 13


def test_a_row_to_predict_is_not_taken_for_headings(save):
    schema = read_training(save("a,b,c\n" + MEASURES)).schema
    with pytest.raises(ValueError, match="Line 2 has 'old' in column 'a'"):
        read_like(save("a,b\nold,heavy\n1,2\n"), schema)


WEIGHTED = "x;label;n\n1;a;2\n2;b;0,5\n3;c;0\n4;;\n5;a;1\n"


def test_weights_are_neither_a_feature_nor_the_target(save):
    data = read_training(save(WEIGHTED), weight="N")
    assert (data.X.to_dict("list"), list(data.y)) == ({"x": [1, 2, 5]}, ["a", "b", "a"])
    assert (list(data.weights), data.schema.classes) == ([2, 0.5, 1], ("a", "b"))
    assert noted(data, "1 row of weight 0, the first at line 4")
    assert read_training(save(WEIGHTED), target="label").weights is None
    with pytest.raises(ValueError, match="both the target and in --weight"):
        read_training(save(WEIGHTED), weight="n", target="n")
    with pytest.raises(ValueError, match="--weight and --time need a table"):
        read_training(save("1 1:2\n0 1:3\n"), weight="n")


@pytest.mark.parametrize(
    ("text", "labelled", "weights"),
    [
        ("N,label,x\n3,a,7\n0,a,9\n1.5,b,8\n", True, [3, 1.5]),
        ("7,a,3\n8,b,1.5\n", True, [3, 1.5]),
        ("x,label\n7,a\n8,b\n", True, None),
        ("7,a\n8,b\n", True, None),
        ("x,n\n7,0\n8,many\n", False, None),
        ("x\n7\n8\n", False, None),
        ("7\n8\n", False, None),
    ],
)
def test_only_a_test_file_uses_its_weights(save, text, labelled, weights):
    schema = read_training(save(WEIGHTED), weight="n").schema
    data = read_like(save(text), schema, labelled=labelled)
    assert data.X.to_dict("list") == {"x": [7, 8]}
    assert (None if data.weights is None else list(data.weights)) == weights
    assert noted(data, "each row counts once") == (labelled and not weights)


@pytest.mark.parametrize(
    ("weight", "message"),
    [("-1", "the weight -1"), ("", "no weight"), ("two", "'two'"), ("inf", "'inf'")],
)
def test_a_bad_weight_is_named_with_its_line(save, weight, message):
    path = save(f"x,label,n\n1,a,2\n2,b,{weight}\n3,b,1\n")
    with pytest.raises(ValueError, match=f"Line 3 has {message} in column 'n'"):
        read_training(path, weight="n")
    with pytest.raises(ValueError, match=f"Line 3 has {message} in column 'n'"):
        read_like(path, read_training(save(WEIGHTED), weight="n").schema, labelled=True)


def test_weights_must_leave_a_row(save):
    with pytest.raises(ValueError, match="Every weight in column 'n' is 0"):
        read_training(save("x,label,n\n1,a,0\n2,b,0\n"), weight="n")


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M"])
def test_a_last_column_of_times_does_not_look_like_libsvm(table, form):
    times = pd.date_range("2024-01-13 10:30", periods=4).strftime(form)
    data = read_training(table(label=list("abab"), day=times))
    assert [column.kind for column in data.schema.features] == ["number", "date"]


def every_twelfth(values, code):
    return np.where(np.arange(len(values)) % 12 == 5, code, values)


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (NOISE[:120], -200),
        (1000 * abs(NOISE[:120]), -200),
        (10 * abs(NOISE[:120]), -1),
        (40 + 10 * NOISE[:120], 999),
        (NOISE[:120], -999.9),
    ],
)
def test_a_code_for_a_gap_is_named_and_kept(table, values, code):
    path = table(label=every_twelfth(values, code))
    data = read_training(path)
    for found in (data, read_like(path, data.schema, labelled=True)):
        assert noted(found, f"'label' is {code} in 10 rows")
        assert noted(found, "a code for a gap")
        assert np.count_nonzero(found.y == code) == 10


NO_CODES = {
    "zero-inflated": np.where(NOISE[200:400] < 1, 0, 1000 + NOISE[:200]),
    "a cap": np.minimum(NOISE[:200] * 100 + 900, 999),
    "a cap on a heavy tail": every_twelfth(np.exp(NOISE[:200]), 100),
    "a floor": np.maximum(NOISE[:200], -1),
    "large losses": every_twelfth(NOISE[:200], -60 + NOISE[200:400]),
    "a scale from -1": np.arange(200) % 30 - 1,
}


@pytest.mark.parametrize("kind", NO_CODES)
def test_real_extremes_are_no_codes(table, kind):
    assert not noted(read_training(table(label=NO_CODES[kind]), task="regression"), "code")


def test_whole_doses_with_two_outcomes_each_do_not_number_the_rows(table):
    doses = np.repeat(np.arange(1, 26), 2)
    assert "dose" in read_training(table(dose=doses, label=["no", "yes"] * 25)).X
    assert "dose" not in read_training(table(dose=doses, label=["no"] * 24 + ["yes"] * 26)).X


def test_a_heavy_row_makes_its_word_a_category(save):
    path = save("doors,label,n\n2,a,30\n3,b,20\n5more,a,25\n")
    assert list(read_training(path, weight="n").X.doors) == ["2", "3", "5more"]
    with pytest.raises(ValueError, match="Line 4 has '5more'"):
        read_training(path, drop=["n"])
