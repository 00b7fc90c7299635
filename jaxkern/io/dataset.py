"""Reading a file to train on, and reading later files the same way."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path

from jaxkern.io.readers import from_matrix, from_table
from jaxkern.io.readers.delimited import Table, read_delimited
from jaxkern.io.readers.header import prediction_layout, training_layout
from jaxkern.io.readers.matrices import Matrix, is_libsvm, read_libsvm, read_npz
from jaxkern.io.readers.source import decode, read_bytes
from jaxkern.io.schema import Dataset, Schema


def read_training(
    path: str | PathLike[str],
    *,
    target: str | None = None,
    task: str | None = None,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    categorical: Sequence[str] = (),
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """Read a table, LIBSVM text or .npz, and infer what is not given.

    Columns go by name, in any letter case, or by number from 1. `drop` leaves columns out, `keep`
    uses ones that look like identifiers, and `categorical` reads ones as categories.
    """
    with _naming(path):
        layout = partial(training_layout, header=header, target=target)
        content = _read(path, partial(read_delimited, layout=layout), target, encoding, decimal)
        if isinstance(content, Table):
            return from_table.training(content, target, task, drop, keep, categorical, decimal)
        if drop or categorical:
            raise ValueError(
                "--drop and --categorical need a table such as CSV. "
                "For a matrix, choose columns in the kernel."
            )
        return from_matrix.training(content, target, task)


def read_like(
    path: str | PathLike[str],
    schema: Schema,
    *,
    labelled: bool = False,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """Read a file as the training file was read.

    For prediction every row is kept and the target is ignored. A `labelled` file is for testing:
    it must have the target, and rows without one are left out.
    """

    def read_table(text: str) -> Table | Matrix:
        # A LIBSVM row of zeros is a bare label, which alone looks like any other format.
        bare = (re.fullmatch(r"\s*[+-]?[\d.]*\s*", line) for line in text.splitlines())
        if schema.format == "libsvm" and schema.width > 1 and all(bare):
            return read_libsvm(text)
        features = from_table.with_columns(schema).features
        layout = partial(
            prediction_layout,
            header=header,
            features=[column.name for column in features],
            numeric=any(column.kind == "number" for column in features),
        )
        return read_delimited(
            text, layout, (decimal or schema.decimal) == "," and schema.width == 1
        )

    with _naming(path):
        array = schema.target if schema.format == "npz" else None
        content = _read(path, read_table, array, encoding, decimal)
        if isinstance(content, Table):
            return from_table.later(content, schema, labelled, decimal)
        return from_matrix.later(content, schema, labelled)


def _read(
    path: str | PathLike[str],
    read_table: Callable[[str], Table | Matrix],
    array: str | None,
    encoding: str,
    decimal: str | None,
) -> Table | Matrix:
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark is '.' or ',', not {decimal!r}.")
    data = read_bytes(Path(path))
    if data.startswith(b"PK\x03\x04"):
        return read_npz(data, array)
    text = decode(data, encoding)
    del data
    return read_libsvm(text) if is_libsvm(text) else read_table(text)


@contextmanager
def _naming(path: str | PathLike[str]) -> Iterator[None]:
    """A command reads several files, so each error says which."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
