"""Tables as people save them give the clean file's rows, or an error that names the cause."""

import csv
import io
import re

import numpy as np
import pandas as pd
import pytest

from jaxkern.io.dataset import read_like, read_training
from jaxkern.io.readers import source

CLEAN = """\
size,weight,colour,label
1.5,1200.25,red,a
2.25,-3,dark blue,b
0.125,7.5,red,a
4,1e-3,dark blue,b
"""
NUMBERS = [[1.5, 1200.25], [2.25, -3], [0.125, 7.5], [4, 0.001]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)

SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "decimal commas, no header": EUROPEAN.split("\n", 1)[1],
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "thousands points": EUROPEAN.replace("1200", "1.200"),
    "thousands spaces": EUROPEAN.replace("1200", "1\xa0200"),
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "minus sign": CLEAN.replace("-3", "−3"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "empty rows": "\n" + CLEAN.replace("a\n", "a\n\n  \n,,,\n"),
    "title": "Sales by colour\n\n" + CLEAN,
    "title with a time": "Exported 12:30\n" + CLEAN,
    "title with a comma": "Sales, by colour\n\n" + CLEAN,
    "padded title": "Sales,,,\n,,,\n" + CLEAN,
    "comments": "# Exported: today\n# By: me\n" + CLEAN + "# the end\n",
    "export details": "Exported,2024-01-01\nRows,4\n" + CLEAN,
    "spaces after quotes": re.sub(r"[^,\n]+", r'"\g<0>" ', CLEAN),
    "group names": "Measures,,Other,\n" + CLEAN,
    "dashes": f"{HEADER}\n--,--,--,--\n{BODY}",
    "totals": CLEAN + "Total,1204.751,,\n",
    "no header": BODY,
    "title, no header": "Sales\n" + BODY,
    "spaces": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "separator hint": "sep=;\n" + EUROPEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing separator in header": HEADER + ",\n" + BODY,
    "trailing separator, no header": BODY.replace("\n", ",\n"),
    "upper-case header": HEADER.upper() + "\n" + BODY,
}


@pytest.mark.parametrize("form", SAVED)
def test_each_form_gives_the_clean_rows(save, form):
    path = save(SAVED[form])
    trained = read_training(path)
    tested = read_like(path, read_training(save(CLEAN)).schema, labelled=True)
    predicted = read_like(save(BODY), trained.schema)
    for data in (trained, tested, predicted):
        assert data.X.iloc[:, :2].to_numpy().tolist() == NUMBERS
        assert list(data.X.iloc[:, 2]) == ["red", "dark blue"] * 2
    assert list(trained.y) == list(tested.y) == list("abab")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "header but no rows"),
        ("a\n1\n2\n", "one column"),
        (CLEAN + "1,2\n", "Line 6 has 2 cells, but the header has 4"),
        (CLEAN + "1,5,2,red,a\n", "Line 6 has 5 cells"),
        ("x,label\n1,5,a\n2,5,b\n3,5,a\n", "Line 2 has 3 cells, but the header has 2"),
        (CLEAN.replace("-3,dark blue,b", '-3,dark blue,"b'), "line 3 has a stray quote"),
        (CLEAN.replace("7.5", "about 7"), "Line 4 has 'about 7' in column 'weight'"),
        (CLEAN.replace("7.5", "7_5"), "'7_5' in column 'weight'"),
        (CLEAN.replace("7.5", "inf"), "Line 4 .* infinite"),
        (EUROPEAN.replace("7,5", "7.5").replace("-3", "-3,5"), "'7.5'.* decimal mark is ','"),
        ("x,label\n$1.50,a\n$2.50,b\n$3.25,a\n", r"'\$1.50' in column 'x', which is not a number"),
        ("x,label\n1 kg,a\n2 kg,b\n3 kg,a\n", "'1 kg'"),
        ("x;label\n1,234;a\n12;b\n", "'1,234'.* decimals or thousands.* --decimal"),
        (CLEAN.replace("weight", "size"), "2 columns are named 'size'"),
        (CLEAN.replace("red", "röd").encode("cp1252"), "Line 2 is not utf-8.* --encoding"),
        (CLEAN.encode("utf-16"), "--encoding"),
        (CLEAN.encode("utf-16-le"), "NUL"),
        ("7,3,c\n" + "1,2,a\n3,4,b\n" * 6, "--header or --no-header"),
    ],
)
def test_errors_are_one_line_with_the_file_and_the_cause(save, text, message):
    path = save(text)
    with pytest.raises(ValueError, match=message) as error:
        read_training(path)
    assert str(error.value).startswith(str(path))
    assert "\n" not in str(error.value)


def test_options_settle_what_is_ambiguous(save):
    path = save("x;label\n1,234;a\n12;b\n")
    assert list(read_training(path, decimal=",").X.x) == [1.234, 12]
    assert list(read_training(path, decimal=".").X.x) == [1234, 12]
    path = save("7,3,c\n" + "1,2,a\n3,4,b\n" * 6)
    assert list(read_training(path, header=True).X) == ["7", "3"]
    assert list(read_training(path, target="C").X) == ["7", "3"]
    assert len(read_training(path, header=False).X) == 13
    path = save(CLEAN.replace("size", "größe").encode("utf-16"))
    assert "größe" in read_training(path, encoding="utf-16").X


def test_a_dot_is_the_decimal_mark_unless_decimal_commas_occur(save):
    assert list(read_training(save("x;z;label\n1.234;1;a\n5;2;b\n")).X.x) == [1.234, 5]
    assert list(read_training(save("x;z;label\n1.234;1,5;a\n5;2;b\n")).X.x) == [1234, 5]


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("400,410,420,kind", ["400", "410", "420"]),
        ("0,1,2,3", ["0", "1", "2"]),
        ("NA,007,b,kind", ["NA", "007", "b"]),
        (",x1,b,kind", ["x1'", "x1", "b"]),
    ],
)
def test_names_stay_text(save, header, names):
    assert list(read_training(save(header + "\n" + "1,2,3,a\n4,5,6,b\n" * 6)).X) == names


def test_a_table_of_words_has_a_header_unless_its_first_row_recurs(save):
    rows = "low,red,yes\nhigh,blue,no\nlow,blue,no\nhigh,red,yes\n"
    assert len(read_training(save(rows)).y) == 4
    assert list(read_training(save("price,colour,buy\n" + rows)).X) == ["price", "colour"]
    assert list(read_training(save("low,red,label\n" + rows)).X) == ["low", "red"]


def test_numpy_savetxt(tmp_path):
    table = np.column_stack([np.random.default_rng(0).normal(size=(8, 2)), [0, 1] * 4])
    np.savetxt(tmp_path / "data.txt", table)
    data = read_training(tmp_path / "data.txt")
    np.testing.assert_array_equal(data.X, table[:, :2])
    assert data.schema.task == "classification"


@pytest.mark.parametrize("seed", range(20))
def test_what_pandas_writes_is_read_back(save, seed):
    rng = np.random.default_rng(seed)
    words = ["a,b", "c;d", 'say "e"', "two\nlines", "NA", "tab\there", "é", "#7"]
    frame = pd.DataFrame(
        {
            "kind": rng.choice(words, 40),
            "x, m": rng.normal(size=40) * 10.0 ** rng.integers(-8, 8, 40),
            "z": np.where(rng.random(40) < 0.2, np.nan, rng.integers(-5, 5, 40)),
            "label": rng.choice(words, 40),
        }
    )
    text = io.StringIO()
    frame.to_csv(
        text,
        sep=",;\t"[seed % 3],
        decimal=".,"[seed % 2],
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]).item(),
        header=seed % 5 > 0,
        index=seed % 4 == 1,
    )
    data = read_training(save(text.getvalue()))
    np.testing.assert_array_equal(data.X.iloc[:, 1:], frame.iloc[:, 1:3])
    assert list(data.X.iloc[:, 0]) == list(frame.kind)
    assert list(data.y) == list(frame.label)


def test_too_many_columns(save, monkeypatch):
    monkeypatch.setattr(source, "MAX_COLUMNS", 3)
    with pytest.raises(ValueError, match="limit of 3 columns"):
        read_training(save(CLEAN))


def test_numbers_apart_by_spaces_with_a_tab_before_a_name(save):
    rows = '18.0   8   307.0\t"ford torino"\n15.5   6   350.0\t"amc rebel"\n' * 2
    data = read_training(save(rows))
    assert data.X.to_numpy().tolist() == [[18, 8, 307], [15.5, 6, 350]] * 2
    assert list(data.y) == ["ford torino", "amc rebel"] * 2
