"""Parquet, workbooks, ARFF and JSON Lines give what the same table gives as CSV."""

import datetime
import io
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxkern.io.dataset import read_like, read_training
from jaxkern.io.readers import source

TABLE = pd.DataFrame(
    {
        "size": [1.234, np.nan, 0.5, 7] * 3,
        "zip": ["00501", "10001", "02134"] * 4,
        "region": ["NA", "Süd, Ost", None] * 4,
        "day": pd.to_datetime(["2024-02-01", "2023-01-13", "2024-03-05", "2022-01-01"] * 3),
        "member": [True, False] * 6,
        "label": [1, 0, 0] * 4,
    }
)


def written(method, table=TABLE, **options):
    file = io.BytesIO()
    getattr(table, method)(file, **options)
    return file.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


ARFF = """% A comment
@RELATION shop
@attribute\tsize\tREAL % in metres
@attribute zip{00501, 10001, 02134}
@attribute 'region' string
@attribute day date "dd/MM/yyyy"
@attribute member {True,False}
@attribute label integer
@data
""" + TABLE.to_csv(index=False, header=False, na_rep="?", quotechar="'", date_format="%d/%m/%Y")
CELLS = [list(TABLE), *TABLE.astype(object).where(TABLE.notna(), None).to_numpy().tolist()]
FORMS = {
    "parquet": written("to_parquet"),
    "parquet with an index": written("to_parquet", TABLE.set_axis(range(24, 0, -2))),
    "parquet of nullable types": written("to_parquet", TABLE.convert_dtypes()),
    "parquet indexed by a column": written("to_parquet", TABLE.set_index("size")),
    "xlsx": written("to_excel", index=False, engine="openpyxl"),
    "xlsx with an index": written("to_excel", engine="openpyxl"),
    "xlsx from C4": written("to_excel", index=False, engine="openpyxl", startrow=3, startcol=2),
    "xlsx with a title and notes": workbook(Notes=[["Read me"]], Data=[["Sales"], [], *CELLS]),
    "jsonl with a comment": "# Sales\n"
    + TABLE.to_json(orient="records", lines=True, date_format="iso"),
    "arff": ARFF,
    "jsonl": TABLE.to_json(orient="records", lines=True, date_format="iso"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_format_gives_the_rows_of_the_csv_file(save, form):
    clean, path = read_training(save(TABLE.to_csv(index=False))), save(FORMS[form], "data")
    assert [column.kind for column in clean.schema.features] == [
        *("number", "category", "category", "date", "category")
    ]
    for data in (read_training(path), read_like(path, clean.schema, labelled=True)):
        pd.testing.assert_frame_equal(data.X, clean.X)
        assert list(data.y) == ["1", "0", "0"] * 4


@pytest.mark.parametrize("form", ["parquet", "xlsx", "arff", "jsonl"])
def test_a_file_that_is_cut_short_is_refused_in_one_line(save, form):
    with pytest.raises(ValueError, match=r"cannot be read|damaged|Line 12 is not") as error:
        read_training(save(FORMS[form][:-9], "data"))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("form", ["parquet", "xlsx", "arff", "jsonl"])
def test_the_limit_on_cells_holds(save, monkeypatch, form):
    monkeypatch.setattr(source, "MAX_CELLS", 50)
    with pytest.raises(ValueError, match="limit of 50 cells"):
        read_training(save(FORMS[form], "data"))


@pytest.mark.parametrize(
    ("form", "module", "package"),
    [
        ("parquet", "pyarrow.parquet", "pyarrow"),
        ("xlsx", "openpyxl", "openpyxl"),
        ("arff", "arff", "liac-arff"),
    ],
)
def test_a_missing_library_is_named(save, monkeypatch, form, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=f"pip install {package}"):
        read_training(save(FORMS[form], "data"))


def test_declared_categories_are_categories(save):
    table = pd.DataFrame({"zone": pd.Categorical([1, 2, 3] * 2), "y": [0.5, 1.5, 2.5] * 2})
    sparse = "@relation r\n@attribute zone {1,2,3}\n@attribute y real\n@data\n"
    sparse += "{1 0.5}\n{0 2, 1 1.5}\n{0 3, 1 2.5}\n" * 2
    for content in (written("to_parquet", table), sparse):
        data = read_training(save(content))
        assert (list(data.X.zone), list(data.y)) == (list("123123"), list(table.y))


def test_several_tables_need_a_sheet(save):
    path = save(workbook(Train=CELLS, Test=CELLS[:4]))
    with pytest.raises(ValueError, match="'Train', 'Test' with --sheet"):
        read_training(path)
    assert len(read_training(path, sheet="test").y) == 3


def test_a_workbook_mixes_numbers_and_text(save):
    rows = [
        ["x", "day", "y"],
        [1.234, datetime.date(2024, 1, 2), "a"],
        [],
        ["2,5", "2024-01-03", "b"],
    ]
    schema = (data := read_training(save(workbook(S=rows)))).schema
    assert data.X.to_numpy().tolist() == [[1.234, 19724], [2.5, 19725]]
    assert read_like(save(workbook(S=rows)), schema).empty_lines == [3]
    with pytest.raises(ValueError, match="Row 3 has 'big' in column 'x'"):
        read_like(save(workbook(S=[rows[0], [5, "2024-01-02"], ["big", "2024-01-03"]])), schema)


def test_merged_cells_hold_for_each_row(save):
    table = pd.DataFrame({"town": list("aaabb"), "kind": list("pqrpq"), "y": [1.5, 2, 3, 4, 5]})
    data = read_training(
        save(written("to_excel", table.set_index(["town", "kind"]), engine="openpyxl"))
    )
    assert list(data.X.town) == list("aaabb")


def test_a_formula_needs_its_saved_value(save):
    with pytest.raises(ValueError, match="formula in B3 was saved without its value"):
        read_training(save(workbook(S=[["x", "z", "y"], [1, 2, "a"], [2, "=A3*2", "b"]])))


def test_json_objects_nest_and_lack_keys(save):
    text = '{"y": "a", "home": {"rooms": 3}}\n\n{"home": {"rooms": 5, "m2": 2.5}, "y": "b"}\n'
    data = read_training(save(text + '{"y": "a", "home": {"m2": 1}}'))
    assert data.X.fillna(-1).to_dict("list") == {"home.rooms": [3, 5, -1], "home.m2": [-1, 2.5, 1]}
    assert list(data.lines) == [1, 3, 4]
    for depth in (40, 100_000):
        with pytest.raises(ValueError, match="nested at most 32 deep"):
            read_training(save('{"a":' * depth + "1" + "}" * depth))
    with pytest.raises(ValueError, match="one JSON array"):
        read_training(save(TABLE[["size", "label"]].to_json(orient="records")))
