"""From a matrix and its labels to a data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from jaxkern.io.readers.matrices import Matrix
from jaxkern.io.target import later_target, training_target
from jaxkern.tables.identifiers import is_identifier
from jaxkern.tables.names import choose, count, listing, numbered, quote
from jaxkern.tables.schema import Dataset, Schema

# LIBSVM data is made dense if it has at most `NARROW` columns and `_SMALL` entries, or if the share
# of its entries that are not zero reaches `_FULL`.
NARROW, _SMALL, _FULL = 1000, 2**25, 1 / 3


def training(matrix: Matrix, target: str | None, task: str | None, keep: Sequence[str]) -> Dataset:
    """The data set and its schema, without unlabelled rows, and with row indices zeroed."""
    if matrix.labels is None:
        raise _unlabelled(matrix, target or "y")
    X, first_index, sparse = matrix.X, 1, False
    if matrix.format == "libsvm":
        if target is not None and target.lower() != "label":
            raise ValueError("The target of LIBSVM text starts each line. Leave out --target.")
        first_index = int(0 not in X.indices)
        X = X[:, first_index:]
        size = X.shape[0] * X.shape[1]
        sparse = (X.shape[1] > NARROW or size > _SMALL) and X.nnz < _FULL * size
        X = X if sparse else X.toarray()
    found, notes = training_target(matrix.labels, task, "."), []
    X = X[found.known]
    if ignored := _indices(X, found.y, keep):
        if sparse:
            X.data[np.isin(X.indices, ignored)] = 0
        else:
            X[:, ignored] = 0
        names = listing(f"x{j + 1}" for j in ignored)
        notes.append(f"Left out {names}: a row index. Override with --keep.")
    schema = Schema(
        format=matrix.format,
        target=matrix.labels.name,
        task=found.task,
        classes=found.classes,
        width=X.shape[1],
        first_index=first_index,
        sparse=bool(sparse),
        ignored=ignored,
    )
    return Dataset(X, found.y, matrix.lines[found.known], schema, found.notes + notes)


def later(matrix: Matrix, schema: Schema, labelled: bool) -> Dataset:
    """The rows of a file to predict or to test on, with the columns of `schema`."""
    if any(column.kind != "number" for column in schema.features):
        raise ValueError("The model uses categories or dates, so it needs a table such as CSV.")
    X, notes = _aligned(matrix, schema)
    if schema.columns:
        X = pd.DataFrame(X, columns=[column.name for column in schema.features])
    if not labelled:
        return Dataset(X, None, matrix.lines, schema, notes, matrix.empty_lines)
    if matrix.labels is None:
        raise _unlabelled(matrix, schema.target if schema.format == "npz" else "y")
    found = later_target(matrix.labels, schema, ".")
    return Dataset(X[found.known], found.y, matrix.lines[found.known], schema, notes + found.notes)


def _indices(X: Any, y: np.ndarray, keep: Sequence[str]) -> tuple[int, ...]:
    """The columns that number the rows, unless they are all that there is."""
    if issparse(X):
        likely = np.flatnonzero(np.bincount(X.indices) >= max(X.shape[0] - 3, 20))
    else:
        likely = np.flatnonzero((X[:20] % 1 == 0).all(axis=0))
    kept = {choose(name, numbered(X.shape[1])) for name in keep}
    found = tuple(
        j
        for j in likely.tolist()
        if f"x{j + 1}" not in kept
        and is_identifier("", X[:, [j]].toarray()[:, 0] if issparse(X) else X[:, j], y, j == 0)
    )
    return found if len(found) < X.shape[1] else ()


def _aligned(matrix: Matrix, schema: Schema) -> tuple[Any, list[str]]:
    """The training file's columns, whichever of them a LIBSVM file happens to mention."""
    X = matrix.X
    if matrix.format == "npz":
        if X.shape[1] != schema.width:
            raise ValueError(
                f"X has {count(X.shape[1], 'column')}, but training had {schema.width}. "
                "Give the same columns in the same order."
            )
        return X, []
    start, stop = schema.first_index, schema.first_index + schema.width
    outside = np.unique(X.indices[(X.indices < start) | (X.indices >= stop)])
    notes = []
    if len(outside):
        notes.append(
            f"Ignored {count(len(outside), 'feature')} that training did not have, "
            f"the first with index {outside[0]}."
        )
    X.resize(X.shape[0], stop)
    return X[:, start:] if schema.sparse else X[:, start:].toarray(), notes


def _unlabelled(matrix: Matrix, array: str) -> ValueError:
    if matrix.format == "npz":
        return ValueError(f"There is no array {quote(array)}. Save the target under that name.")
    return ValueError("The rows have no labels. Start each line with its label.")
