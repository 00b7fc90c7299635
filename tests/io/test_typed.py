"""Parquet, workbooks, ARFF and JSON Lines give what the same table gives as CSV."""

import datetime
import io
import json
import sys
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from openpyxl.worksheet.formula import ArrayFormula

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


def sheet_with(write, **options):
    """Columns x, z and y, where `write(book, sheet, row)` fills z in the rows 2 to 7."""
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        book.set_calc_mode(options.get("mode", "auto"))
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["x", "z", "y"])
        for row in range(2, 8):
            sheet.write_row(row - 1, 0, [row - 2, None, "ab"[row % 2]])
        for row in range(2, 8):
            write(book, sheet, row)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["auto", "manual"])
@pytest.mark.parametrize("value", [0, ""])
@pytest.mark.parametrize("formula", ["=A{}*2", "{{=A{}*2}}"])
def test_formulas_that_were_never_computed_are_refused(save, formula, value, mode):
    def write(book, sheet, row):
        sheet.write_formula(f"B{row}", formula.format(row), None, value)

    with pytest.raises(ValueError, match="formula in B2 was saved without its value"):
        read_training(save(sheet_with(write, mode=mode)))


def test_an_array_formula_needs_its_saved_value(save):
    rows = [["x", "z", "y"], [1, ArrayFormula("B2:B3", "=A2:A3*2"), "a"], [2, None, "b"]]
    with pytest.raises(ValueError, match="formula in B2 was saved without its value"):
        read_training(save(workbook(S=rows)))


def test_computed_formulas_may_give_zero(save):
    def doubled(book, sheet, row):
        sheet.write_formula(f"B{row}", f"=A{row}*2", None, 2 * (row - 2))

    def zero(book, sheet, row):
        book.calc_on_load = False
        sheet.write_formula(f"B{row}", f"=A{row}*0")

    data = read_training(save(sheet_with(doubled)))
    assert list(data.X.z) == [0, 2, 4, 6, 8, 10]
    assert list(read_like(save(sheet_with(zero)), data.schema).X.z) == [0] * 6


def test_a_formula_in_the_title_needs_no_value(save):
    data = read_training(save(workbook(S=[["Sales", "=TODAY()"], [], *CELLS])))
    assert len(data.y) == 12


@pytest.mark.parametrize(
    ("form", "values", "expected"),
    [
        ("[h]:mm", [0.25, 1.5, 3.0], [0.25, 1.5, 3.0]),
        ("[mm]:ss", [0.25, 1.5, 3.0], [0.25, 1.5, 3.0]),
        ("00000", [501, 2134, 123456], ["00501", "02134", "123456"]),
        (
            r"00000\-0000",
            [5011234, 21340001, 100010002],
            ["00501-1234", "02134-0001", "10001-0002"],
        ),
        ("0", [501, 2134, 7], [501, 2134, 7]),
        ("0.00", [501, 2134, 7], [501, 2134, 7]),
        ("0%", [1, 0.5, 0], [1, 0.5, 0]),
    ],
)
def test_a_number_format_tells_durations_and_codes(save, form, values, expected):
    def write(book, sheet, row):
        sheet.write_number(f"B{row}", values[(row - 2) % 3], book.add_format({"num_format": form}))

    assert list(read_training(save(sheet_with(write))).X.z) == expected * 2


def test_a_strict_workbook_is_named(save):
    strict, usual = io.BytesIO(), zipfile.ZipFile(io.BytesIO(FORMS["xlsx"]))
    with zipfile.ZipFile(strict, "w") as archive:
        for name in usual.namelist():
            text = usual.read(name).decode()
            for part in ("spreadsheetml", "officeDocument"):
                text = text.replace(
                    f"schemas.openxmlformats.org/{part}/2006", f"purl.oclc.org/ooxml/{part}"
                )
            archive.writestr(name, text)
    with pytest.raises(ValueError, match=r"Strict Open XML workbook.*Save it as"):
        read_training(save(strict.getvalue()))


def dated_arff(pattern, text):
    head = f"@relation r\n@attribute x real\n@attribute day date {pattern}\n@attribute y {{a,b}}\n"
    return head + f'@data\n1,"{text}",a\n2,?,b\n'


def like_dates(save, content):
    schema = read_training(save("x,day,y\n1,2020-01-01,a\n2,2020-01-02,b\n")).schema
    return read_like(save(content), schema).X


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ('"yy-MM-dd"', "24-09-18", "2024-09-18"),
        ("dd/MM/yy", "03/02/68", "1968-02-03"),
        ("yyyy-dd-MM", "2024-03-02", "2024-02-03"),
        ("yyyyMMdd", "20240918", "2024-09-18"),
        ('"d MMMM yyyy"', "3 September 2024", "2024-09-03"),
        ('"M/d/yyyy h:mm a"', "9/3/2024 1:05 PM", "2024-09-03 13:05"),
        ('"yyyy-MM-dd hh:mm a"', "2024-09-03 12:05 AM", "2024-09-03 00:05"),
        ('"dd.MM.yyyy HH:mm:ss.SSS"', "03.09.2024 01:02:03.250", "2024-09-03 01:02:03.25"),
        ("\"EEE, MMM d, ''yy 'at' HH\"", "Tue, Sep 3, '24 at 18", "2024-09-03 18:00"),
        (r"'yyyy-MM-dd\'T\'HH:mm:ssZ'", "2024-09-03T06:00:00+0900", "2024-09-03 06:00+09:00"),
        ("", "2024-09-03T06:00:00", "2024-09-03 06:00"),
        ("YYYY-MM-DD", "2024-09-03", "2024-09-03"),
    ],
)
def test_arff_dates_follow_their_pattern(save, pattern, text, expected):
    clean = like_dates(save, f"x,day\n1,{expected}\n2,\n")
    found = like_dates(save, dated_arff(pattern, text))
    pd.testing.assert_frame_equal(found, clean, check_exact=True)


def test_arff_dates_that_cannot_be_read_are_named(save):
    with pytest.raises(ValueError, match=r"Row 1 has '24-13-18' in column 'day'.*'yy-MM-dd'"):
        read_training(save(dated_arff("yy-MM-dd", "24-13-18")))
    with pytest.raises(ValueError, match="pattern of 'day' has the field 'ww'"):
        read_training(save(dated_arff("yyyy-ww", "2024-13")))


def parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


def test_sparks_times_reach_the_year_9999(save):
    days = pa.array([datetime.datetime(9999, 12, 31), datetime.datetime(1500, 1, 2, 6)])
    content = parquet({"x": [1, 2], "day": days}, use_deprecated_int96_timestamps=True)
    clean = like_dates(save, "x,day\n1,9999-12-31 00:00\n2,1500-01-02 06:00\n")
    pd.testing.assert_frame_equal(like_dates(save, content), clean, check_exact=True)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([b"red", "grün".encode(), None]), ["red", "grün"]),
        (pa.array([b"red", b"tan", None]).dictionary_encode(), ["red", "tan"]),
        (pa.array([Decimal(0), Decimal(100), None], pa.decimal128(38, 10)), ["0", "100"]),
        (pa.array([Decimal("0.5"), Decimal("1.25"), None], pa.decimal128(9, 4)), ["0.5", "1.25"]),
        (pa.array([0.1, 0.7, None], pa.float32()), ["0.1", "0.7"]),
    ],
)
def test_parquet_labels_and_categories_are_spelled_plainly(save, values, expected):
    path = save(parquet({"x": [1, 2, 3], "z": values, "y": values}))
    data = read_training(path, categorical=["z"])
    assert list(data.y) == list(data.X.z) == expected


def test_parquet_decimals_are_numbers_beside_decimal_commas(save):
    prices = pa.array([Decimal("1.234"), Decimal("2.5")])
    data = read_training(save(parquet({"price": prices, "text": ["1,5", "2,5"], "y": ["a", "b"]})))
    assert data.X.to_numpy().tolist() == [[1.234, 1.5], [2.5, 2.5]]


NESTED = [
    {"home": {"rooms": 3, "at": {"town": "Ulm"}}, "sizes": [1.5, 2.5], "y": "a"},
    {"home": {"rooms": 5, "at": {"town": "Graz"}}, "sizes": [3.5], "y": "b"},
    {"home": None, "sizes": None, "y": "a"},
]


@pytest.mark.parametrize(
    "content", [parquet(pa.Table.from_pylist(NESTED)), "\n".join(map(json.dumps, NESTED))]
)
def test_structs_are_flattened_and_lists_are_named(save, content):
    data = read_training(save(content))
    assert list(data.X) == ["home.rooms", "home.at.town"]
    np.testing.assert_array_equal(data.X["home.rooms"], [3, 5, np.nan])
    assert list(data.X["home.at.town"]) == ["Ulm", "Graz", ""]
    assert any("Left out 'sizes', which holds lists" in note for note in data.notes)
    with pytest.raises(ValueError, match="target 'sizes' holds lists"):
        read_training(save(content), target="sizes")


def test_bytes_that_are_no_text_are_named(save):
    data = read_training(save(parquet({"x": [1, 2], "photo": [b"\xff", b"\xfe"], "y": ["a", "b"]})))
    assert list(data.X) == ["x"]
    assert any("'photo', which holds binary data" in note for note in data.notes)


@pytest.mark.parametrize("levels", [["low", "None", "mid", "high"], [2, 5, 10, 30]])
@pytest.mark.parametrize("ordered", [True, False])
def test_parquet_keeps_the_order_of_categories(save, levels, ordered):
    grades = pd.Categorical.from_codes([3, 0, -1, 1, 2, 0], levels, ordered)
    table = pd.DataFrame({"grade": grades, "y": list("ababab")})
    found = read_training(save(written("to_parquet", table, row_group_size=2))).X.grade
    assert found.cat.ordered == ordered
    if ordered:
        assert list(found.cat.categories) == list(map(str, levels))
        assert list(found.cat.codes) == [3, 0, -1, 1, 2, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["csv", "parquet", "xlsx", "arff", "jsonl"])
def test_reading_gives_no_warning(save, form):
    table = pd.concat([TABLE] * 2)
    content = {
        "csv": table.to_csv(index=False),
        "parquet": written("to_parquet", table, index=False),
    }
    assert read_training(save((FORMS | content)[form], "data")).schema.classes == ("0", "1")
