"""A file's rows as a `Dataset`, and the `Schema` by which later files are read the same way."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

Task = Literal["classification", "regression"]
Kind = Literal["number", "category", "date", "target", "unused"]


@dataclass(frozen=True)
class Column:
    """How one column is read. `decimal` is set where `Schema.decimal` is wrong or ambiguous."""

    name: str
    kind: Kind
    date_format: str = ""
    decimal: str = ""


@dataclass(frozen=True)
class Schema:
    """How a training file was read. It is plain data, and is saved with the model.

    A table has `columns`: all of the file's, in order. `weight` names the one with the rows'
    weights, if any, and `subheader` has the words in any further rows of its header.

    A matrix has no columns, only a `width`, and in LIBSVM text its first column has the index
    `first_index`. Its `ignored` columns only number its rows, and are zeros in training.
    """

    format: str
    target: str
    task: Task
    classes: tuple[str, ...]
    width: int
    columns: tuple[Column, ...] = ()
    header: bool = False
    decimal: str = "."
    first_index: int = 1
    sparse: bool = False
    ignored: tuple[int, ...] = ()
    subheader: tuple[str, ...] = ()
    weight: str = ""

    @property
    def features(self) -> list[Column]:
        return [column for column in self.columns if column.kind not in ("target", "unused")]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Schema":
        try:
            columns = tuple(Column(**column) for column in saved["columns"])
            lists = {name: tuple(value) for name, value in saved.items() if isinstance(value, list)}
            return cls(**{**saved, **lists, "columns": columns})
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"The saved description of the columns is damaged ({error}). Train the model again."
            ) from error


@dataclass(frozen=True)
class Key:
    """A column of times or of groups, as a number for each row. Folds must respect it."""

    name: str
    values: np.ndarray


@dataclass(frozen=True)
class Dataset:
    """A file's rows, ready for a `Preprocessor`.

    `X` is a data frame for a table, and otherwise a matrix, dense or CSR. `y` holds labels as
    strings or a regression's floats, and is None for a file to predict. `lines` has each row's
    line in the file, and `empty_lines` those among them that hold no row. `notes` are sentences on
    what was inferred or left out. A training file may have a `time` that orders its rows, and a
    `group` that ties some together. With `weights`, each row counts as that many copies of itself.
    """

    X: Any
    y: np.ndarray | None
    lines: np.ndarray
    schema: Schema
    notes: list[str]
    empty_lines: list[int] = field(default_factory=list)
    time: Key | None = None
    group: Key | None = None
    weights: np.ndarray | None = None
