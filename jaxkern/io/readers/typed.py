"""What the readers of Parquet, workbooks, ARFF and JSON Lines share. A library reads each."""

import importlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pandas as pd

from jaxkern.io.readers.table import Table
from jaxkern.tables.cells import Cells, as_text


def as_table(frame: pd.DataFrame, declared: Collection[str] = (), lines: Any = None) -> Table:
    """The frame's columns, of which the file has `declared` some to be categories."""
    if not frame.size:
        raise ValueError("The file has no rows. Give a file with one row per example.")
    columns = [
        Cells.of(as_text(name), values.reset_index(drop=True), lines)
        for name, values in frame.items()
    ]
    return Table([replace(c, declared=c.declared or c.name in declared) for c in columns])


def library(module: str, form: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = {"arff": "liac-arff"}.get(module, module.partition(".")[0])
        raise ValueError(
            f"Reading {form} needs jaxkern's extra [{extra}]. Run: pip install {package}"
        ) from error


@contextmanager
def reading(form: str) -> Iterator[None]:
    """The libraries raise errors of many kinds on a damaged file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        try:
            cause = str(error)[:200].rstrip(". \n")
        except (TypeError, ValueError):
            # liac-arff puts the file's line into a format string.
            cause = f"a fault in line {getattr(error, 'line', '?')}"
        raise ValueError(
            f"The file cannot be read as {form} ({cause}). Correct it, or save it again."
        ) from error
