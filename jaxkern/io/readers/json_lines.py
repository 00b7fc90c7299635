"""JSON Lines: one object for each row."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxkern.io.readers.source import check_shape
from jaxkern.io.readers.table import Table

# Objects inside objects that a row may have.
MAX_DEPTH = 32


def is_json(data: bytes) -> bool:
    """Whether it starts with an object, after a few lines of comments at most."""
    return bool(
        re.match(
            rb'\s*+(?:(?:#|//|```).*+\s*+){0,20}(?:\[\s*+)?\{\s*+["}]|\[[^]\n]*,[^]\n]*\]\r?$',
            data,
            re.M,
        )
    )


def read_json_lines(data: bytes) -> Table:
    """One object per line. A nested object gives columns such as `address.town`."""
    if data.lstrip().startswith(b"[") or (b"\n" not in data.strip() and b':{"0":' in data[:1000]):
        raise ValueError(
            "The file is one JSON array or table, or has arrays for rows. Write one object per "
            "line, as pandas does with to_json(orient='records', lines=True)."
        )
    rows, lines, names = [], [], set[str]()
    for number, line in enumerate(data.splitlines(), 1):
        if line.strip() and not line.lstrip().startswith((b"#", b"//")):
            try:
                rows.append(dict(_flattened(json.loads(line))))
            except (ValueError, AttributeError, RecursionError) as error:
                cause = (
                    error.msg if isinstance(error, json.JSONDecodeError) else type(error).__name__
                )
                raise ValueError(
                    f"Line {number} is not a JSON object nested at most {MAX_DEPTH} deep "
                    f"({cause}). Write one on each line."
                ) from error
            lines.append(number)
            names.update(rows[-1])
            check_shape(len(rows), len(names))
    frame = pd.DataFrame(rows, dtype=object)
    # The last column is the default target, so the first row's last key stays last.
    order = sorted(frame, key=lambda name: [name] == list(rows[0])[-1:])
    lists = {name.strip() for name in order if list in map(type, frame[name])}
    table = Table.of_frame(frame[order], lines=np.array(lines))
    return replace(table, unusable=dict.fromkeys(lists, "lists"))


def _flattened(row: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if len(path) >= MAX_DEPTH:
        raise RecursionError
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _flattened(value, (*path, name))
        else:
            yield ".".join((*path, name)), value
