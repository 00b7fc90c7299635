"""Files that hold a matrix and its labels: LIBSVM text and .npz."""

import io
import re
import zipfile
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from jaxkern.io.readers.source import DAMAGED
from jaxkern.io.readers.table import among_rows
from jaxkern.tables.cells import Cells
from jaxkern.tables.names import listing, quote

MAX_FEATURES = 5_000_000
# An optional label and then index:value. The lookaheads rule out a table's dates and times of day.
_LIBSVM_ROW = re.compile(
    r"\s*(?:(?!\S*\d[-/.]\w+[-/.]\d)[^\s:]+\s+)?(?:qid:\d+\s+)?"
    r"\d+ ?:\s*[^\s:,;]+(?=\s+\d+ ?:|\s*$)"
)
_SAMPLE_ROWS = 20


@dataclass(frozen=True)
class Matrix:
    """For LIBSVM text, `X` is sparse and its column `j` is the file's index `j`."""

    format: str
    X: Any
    labels: Cells | None
    lines: np.ndarray
    empty_lines: list[int] = field(default_factory=list)


def is_libsvm(data: bytes) -> bool:
    """Whether the first rows with more than a label are LIBSVM's. A title can look like one."""
    text = io.TextIOWrapper(io.BytesIO(data[: 2**20]), "utf-8", errors="ignore")
    lines = (line.partition("#")[0] for line in text)
    rows = (line for line in lines if not re.fullmatch(r"\s*[\d.eE+-]*\s*", line))
    matches = [bool(_LIBSVM_ROW.match(row)) for row in islice(rows, _SAMPLE_ROWS)]
    return 2 * sum(matches) > len(matches)


def read_libsvm(data: bytes) -> Matrix:
    labels, rows, lines, empty = [], [], [], []
    for number, line in enumerate(data.splitlines(), 1):
        # LIBSVM allows space after a colon.
        if parts := re.sub(rb" ?:[ \t]*", b":", line.partition(b"#")[0]).split(None, 1):
            # scikit-learn would turn labels into floats, so it gets the features only.
            labels.append("" if b":" in parts[0] else parts.pop(0).decode())
            rows.append(b" ".join([b"0", *parts]).rstrip())
            lines.append(number)
        elif lines and not line.strip():
            empty.append(number)
    if not rows:
        raise ValueError("The file is empty. Give a file with one row per example.")
    if all(row.startswith(b"0 0:?") for row in rows):
        raise _precomputed()
    try:
        X = _parse(rows)
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"Line {lines[_first_fault(rows)]} is not LIBSVM text ({str(error)[:80].rstrip('.')}). "
            "Write a label, then index:value with rising indices."
        ) from error
    places, serials = np.array(lines), X[:, [0]].toarray().ravel()
    # A kernel matrix has a column for each row's serial number.
    numbered = (serials == np.round(serials)).all() and serials.min() >= 0
    square = X.shape[1] > max(serials.max(), len(rows)) and X.nnz > X.shape[0] * X.shape[1] / 2
    if numbered and square and len(np.unique(serials)) == len(rows) > 3:
        raise _precomputed()
    if not (finite := np.isfinite(X.data)).all():
        row = np.searchsorted(X.indptr, np.argmin(finite), side="right") - 1
        raise ValueError(f"Line {lines[row]} has a value that is not finite. Correct or remove it.")
    cells = Cells.of("label", np.array(labels, dtype=object), places)
    if (several := cells.where(re.compile(r"\d+(,\d+)+").fullmatch)).any():
        raise ValueError(f"{cells.cite(several)}, which is several labels. Keep one per row.")
    empty = among_rows(empty, places, places[0])
    return Matrix("libsvm", X, cells if any(labels) else None, places, empty)


def _precomputed() -> ValueError:
    return ValueError(
        "This is a precomputed kernel matrix in LIBSVM's format, whose index 0 numbers the rows. "
        "Give the features, or in Python use SVC(kernel='precomputed')."
    )


def _parse(rows: list[bytes]) -> sparse.csr_array:
    X, _ = load_svmlight_file(io.BytesIO(b"\n".join(rows)), zero_based=True)
    if X.shape[1] > MAX_FEATURES + 1:
        raise ValueError(f"an index is over the limit of {MAX_FEATURES:,}")
    return sparse.csr_array(X)


def _first_fault(rows: list[bytes]) -> int:
    """scikit-learn does not say which row it refused, so bisect."""
    low, high = 0, len(rows)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _parse(rows[low:middle])
            low = middle
        except (ValueError, OverflowError):
            high = middle
    return low


def read_npz(data: bytes, target: str | None) -> Matrix:
    """The arrays `X` and, if it is there, `y` or the one that `target` names."""
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        X, y = _array(archive, "X"), _array(archive, target or "y")
        if X is None:
            raise ValueError(
                f"There is no array 'X', only {listing(archive.files)}. "
                "Save the data with numpy.savez(file, X=X, y=y)."
            )
    if X.ndim != 2 or not X.size or X.dtype.kind not in "biuf":
        raise ValueError(
            f"X has shape {X.shape} and type {X.dtype}. Save a matrix of numbers, "
            "one row per example."
        )
    if np.isinf(X).any():
        row, column = np.argwhere(np.isinf(X))[0]
        raise ValueError(f"X[{row}, {column}] is infinite. Correct it, or make it NaN if unknown.")
    rows, labels = np.arange(1, len(X) + 1), None
    if y is not None:
        if y.shape not in ((len(X),), (len(X), 1)) or y.dtype.kind not in "biufSU":
            raise ValueError(
                f"The target has shape {y.shape} and type {y.dtype}, and X has {len(X)} rows. "
                "Save one number or text per row."
            )
        texts = np.strings.decode(y, "utf-8") if y.dtype.kind == "S" else y.astype(str)
        labels = Cells.of(target or "y", texts.ravel())
    return Matrix("npz", X.astype(float, copy=False), labels, rows)


def _array(archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray | None:
    for key in (name, *(key for key in archive.files if key.lower() == name.lower())):
        if key in archive.files:
            try:
                array = archive[key]
                if not isinstance(array, np.ndarray):
                    raise zipfile.BadZipFile("not an array")
            except (ValueError, MemoryError, *DAMAGED) as error:
                raise ValueError(
                    f"The array {quote(key)} is damaged or holds Python objects, which are never "
                    "loaded. Save it again as numbers or with astype(str)."
                ) from error
            return array
    return None
