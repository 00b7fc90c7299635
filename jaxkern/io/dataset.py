"""Reading a file to train on, and reading later files the same way."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path

from jaxkern.io import from_matrix, from_table
from jaxkern.io.readers.arff import is_arff, read_arff
from jaxkern.io.readers.delimited import read_delimited
from jaxkern.io.readers.header import Row, Start, prediction_layout, training_layout
from jaxkern.io.readers.json_lines import is_json, read_json_lines
from jaxkern.io.readers.matrices import Matrix, is_libsvm, read_libsvm, read_npz
from jaxkern.io.readers.parquet import read_parquet
from jaxkern.io.readers.source import as_utf8, is_plain, members, read_bytes
from jaxkern.io.readers.table import Layout, Table
from jaxkern.io.readers.workbook import WORKBOOK_PART, read_workbook
from jaxkern.tables.schema import Dataset, Schema

_UNREAD = {
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password",
    b"ARROW1\0": "a Feather file",
    b"\x93NUMPY": "one NumPy array, where numpy.savez(file, X=X, y=y) would serve",
    **dict.fromkeys([b"\x80\x04", b"\x80\x05"], "a pickle, which is never loaded"),
    **dict.fromkeys([b"<html", b"<!doctype", b"<table", b"<?xml"], "HTML or XML"),
}


def read_training(
    path: str | PathLike[str],
    *,
    target: str | None = None,
    task: str | None = None,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    group: str | None = None,
    weight: str | None = None,
    time: str | bool = True,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> Dataset:
    """Read a table, LIBSVM text or .npz, and infer what is not given.

    Columns go by name, in any letter case, or by number from 1. `drop` leaves columns out, `keep`
    uses ones that look like identifiers, and `categorical` and `numeric` say what ones hold.
    `group` names a column whose values tie rows together, and which is no feature. `time` names
    one that orders the rows, or says whether to look for one. `weight` names one that says how many
    copies of itself each row stands for.
    """
    with _naming(path):
        _check_mark(decimal)
        layout = partial(training_layout, header=header, target=target)
        content = _read(
            path, layout, partial(read_delimited, target=target), target, encoding, sheet
        )
        if isinstance(content, Table):
            given = from_table.Choices(
                target, task, drop, keep, categorical, numeric, group, weight, time
            )
            return from_table.training(content, given, decimal)
        if drop or categorical or group or weight or isinstance(time, str):
            raise ValueError(
                "--drop, --categorical, --group, --weight and --time need a table such as CSV. "
                "For a matrix, choose columns in the kernel."
            )
        return from_matrix.training(content, target, task, keep)


def read_like(
    path: str | PathLike[str],
    schema: Schema,
    *,
    labelled: bool = False,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> Dataset:
    """Read a file as the training file was read.

    For prediction every row is kept and the target is ignored. A `labelled` file is for testing:
    it must have the target, and rows without one are left out. Its rows have weights if it has
    the training file's column of them.
    """

    def layout(rows: list[Row]) -> Start:
        features = from_table.with_columns(schema).features
        names, kinds = [each.name for each in features], {each.kind for each in features}
        numeric = "number" in kinds
        return prediction_layout(rows, header, names, numeric, labelled, schema.subheader)

    def read_text(data: bytes, layout: Layout, file: Path | None) -> Table | Matrix:
        # A LIBSVM row of zeros is a bare label, which alone looks like any other format.
        bare = (re.fullmatch(rb"\s*[+-]?[\d.]*\s*", line) for line in io.BytesIO(data))
        if schema.format == "libsvm" and schema.width > 1 and all(bare):
            return read_libsvm(data)
        commas = (decimal or schema.decimal) == "," and schema.width == 1
        return read_delimited(data, layout, file, schema.target, commas)

    with _naming(path):
        _check_mark(decimal)
        array = schema.target if schema.format == "npz" else None
        content = _read(path, layout, read_text, array, encoding, sheet)
        if isinstance(content, Table):
            return from_table.later(content, schema, labelled, decimal)
        return from_matrix.later(content, schema, labelled)


def _read(
    path: str | PathLike[str],
    layout: Layout,
    read_text: Callable[[bytes, Layout, Path | None], Table | Matrix],
    array: str | None,
    encoding: str,
    sheet: str | None,
) -> Table | Matrix:
    """Choose the reader by the file's content, not its name. A new input format goes here."""
    data = read_bytes(Path(path))
    if data.startswith(b"PK\x03\x04"):
        names = members(data)
        if WORKBOOK_PART in names:
            return read_workbook(data, layout, sheet)
        if not all(name.endswith(".npy") for name in names):
            raise ValueError(
                "This is an archive or a document, not a table. Save it as CSV or .xlsx."
            )
        return read_npz(data, array)
    for start, kind in _UNREAD.items():
        if data[:20].lstrip().lower().startswith(start.lower()):
            raise ValueError(f"This is {kind}. Save it as CSV, Parquet or a plain .xlsx.")
    if data.startswith(b"PAR1") and b"\0" in data:
        return read_parquet(data)
    plain = encoding == "utf-8" and is_plain(Path(path))
    data = as_utf8(data, encoding)
    if is_arff(data):
        return read_arff(data)
    if is_json(data):
        return read_json_lines(data)
    if is_libsvm(data):
        return read_libsvm(data)
    return read_text(data, layout, Path(path).resolve() if plain else None)


def _check_mark(decimal: str | None) -> None:
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark is '.' or ',', not {decimal!r}.")


@contextmanager
def _naming(path: str | PathLike[str]) -> Iterator[None]:
    """Start each error with the file's name, since a command reads several."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
