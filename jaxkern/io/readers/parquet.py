"""Parquet, as pandas, Polars, Spark and databases write it."""

import io
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd

from jaxkern.io.readers.source import check_shape, check_size, library, reading
from jaxkern.io.readers.table import Table
from jaxkern.tables.cells import Cells, as_text
from jaxkern.tables.dates import is_zone


def read_parquet(data: bytes) -> Table:
    """A struct gives columns such as `address.town`, as an object does in JSON."""
    arrow, parquet = (library(m, "Parquet", "parquet") for m in ("pyarrow", "pyarrow.parquet"))
    with reading("Parquet"):
        # In the default unit, nanoseconds, Spark's INT96 times overflow after the year 2262.
        file = parquet.ParquetFile(io.BytesIO(data), coerce_int96_timestamp_unit="us")
        size = file.metadata
        groups = [size.row_group(k).total_byte_size for k in range(size.num_row_groups)]
    check_shape(size.num_rows, size.num_columns)
    check_size(sum(groups))
    with reading("Parquet"):
        content = file.read()
        while any(map(arrow.types.is_struct, content.schema.types)):
            content = content.flatten()
        frame = content.to_pandas(integer_object_nulls=True)
    # An index of numbers without a name only counts the rows.
    useless = frame.index.names == [None] and frame.index.dtype.kind in "iuf"
    frame = frame.reset_index(drop=useless, allow_duplicates=True)
    unusable = {as_text(f.name): "lists" for f in content.schema if arrow.types.is_nested(f.type)}
    for position, (name, values) in enumerate(frame.items()):
        try:
            frame.isetitem(position, _plain(values))
        except UnicodeDecodeError:
            unusable[as_text(name)] = "binary data"

    # Parquet stores only categories of text as categories. pandas' metadata names the others.
    described = (file.schema_arrow.pandas_metadata or {}).get("columns", [])
    declared = {c["name"]: c["metadata"] for c in described if c["pandas_type"] == "categorical"}
    table, columns, orders = Table.of_frame(frame, declared), [], {}
    for cells, (_, values) in zip(table.columns, frame.items(), strict=True):
        if isinstance(values.dtype, pd.CategoricalDtype):
            if values.cat.ordered:
                orders[cells.name] = list(map(as_text, values.cat.categories))
        elif (declared.get(cells.name) or {}).get("ordered"):
            orders[cells.name] = list(map(as_text, sorted(_shortest(values).dropna().unique())))
        columns.append(_spelled_shortest(cells, values) if _is_narrow(values) else cells)
    times = (field for field in content.schema if arrow.types.is_timestamp(field.type))
    zones = {as_text(f.name): f.type.tz for f in times if f.type.tz and is_zone(f.type.tz)}
    return Table(columns, orders=orders, zones=zones, unusable=unusable)


def _plain(values: pd.Series) -> pd.Series:
    """Binary strings as text, and decimals as Python's numbers."""
    categorical = isinstance(values.dtype, pd.CategoricalDtype)
    kind = pd.api.types.infer_dtype(values.cat.categories if categorical else values)
    if kind == "bytes":
        return values.map(bytes.decode, na_action="ignore")
    if kind == "decimal":
        return pd.Series(
            [None if pd.isna(each) else _number(each) for each in values], dtype=object
        )
    return values


def _number(value: Decimal) -> int | float:
    """A whole one keeps all its digits, since it may be a code."""
    return int(value) if value == int(value) else float(value)


def _is_narrow(values: pd.Series) -> bool:
    return values.dtype.kind == "f" and values.dtype.itemsize < 8


def _shortest(values: pd.Series) -> pd.Series:
    """A float32 as the shortest decimal that it stands for: 0.1, not 0.10000000149011612."""
    if not _is_narrow(values):
        return values
    narrow = values.to_numpy(f"f{values.dtype.itemsize}", na_value=np.nan)
    return pd.Series(narrow.astype(str).astype(float))


def _spelled_shortest(cells: Cells, values: pd.Series) -> Cells:
    """The same numbers, with the shortest decimals as their text for labels or categories."""
    return replace(cells, written=lambda: _shortest(values).to_numpy())
