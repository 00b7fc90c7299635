"""A file's bytes and the limits on their size, and calling a library that parses them."""

import bz2
import codecs
import gzip
import importlib
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import IO, Any

MAX_BYTES = 512 * 2**20
MAX_COLUMNS, MAX_CELLS = 20_000, 2**27
DAMAGED = (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, RuntimeError)


def read_bytes(path: Path) -> bytes:
    """The content of a file, decompressed as its suffix says."""
    check_size(path.stat().st_size)
    with path.open("rb") as file:
        unpack = _UNPACKERS.get(path.suffix.lower())
        try:
            # Neither a pipe nor a compressed stream tells its size in advance.
            data = (unpack(file) if unpack else file).read(MAX_BYTES + 1)
        except DAMAGED as error:
            if not unpack:
                raise
            raise ValueError(
                f"The file cannot be unpacked as {path.suffix} ({error}). Fetch or save it again."
            ) from error
    check_size(len(data))
    return data


def is_plain(path: Path) -> bool:
    """Whether the file can be read again, and needs no unpacking."""
    return path.resolve().is_file() and path.suffix.lower() not in _UNPACKERS


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"The data is over the limit of {MAX_BYTES / 2**20:g} MiB, uncompressed. "
            "Use a sample of its rows, or load it in Python."
        )


def check_shape(n_rows: int, n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise ValueError(
            f"The table is over the limit of {MAX_COLUMNS:,} columns. Use LIBSVM text or .npz."
        )
    if n_rows * n_columns > MAX_CELLS:
        raise ValueError(
            f"The table is over the limit of {MAX_CELLS:,} cells. Use a sample of its rows, or "
            "load it in Python."
        )


def as_utf8(data: bytes, encoding: str) -> bytes:
    """Text in the encoding that pandas reads fastest, without a byte-order mark."""
    try:
        if encoding != "utf-8" or not data.isascii():
            data = data.decode(encoding).encode()
    except LookupError as error:
        raise ValueError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"Line {line} is not {encoding} text. Save the file as CSV in UTF-8, or name its "
            "encoding with --encoding (such as cp1252 or utf-16)."
        ) from error
    if b"\0" in data:
        raise ValueError(
            "The file holds NUL characters, so it is binary or in another encoding. "
            "Save it as CSV in UTF-8, or name its encoding with --encoding (such as utf-16-le)."
        )
    return data.removeprefix(codecs.BOM_UTF8)


def members(data: bytes) -> list[str]:
    """The names in a zip archive, such as a workbook, if it is within the limit unpacked."""
    try:
        found = zipfile.ZipFile(io.BytesIO(data)).infolist()
    except DAMAGED as error:
        raise ValueError(f"The archive is damaged ({error}). Fetch or save it again.") from error
    check_size(sum(member.file_size for member in found))
    return [member.filename for member in found]


def library(module: str, form: str, extra: str) -> ModuleType:
    """Import the optional module that reads a format, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = {"arff": "liac-arff"}.get(module, module.partition(".")[0])
        raise ValueError(
            f"Reading {form} needs jaxkern's extra [{extra}]. Run: pip install {package}"
        ) from error


@contextmanager
def reading(form: str) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into one `ValueError`."""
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


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    files = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not member.filename.startswith("__MACOSX/")
    ]
    if len(files) != 1:
        raise ValueError(f"The archive holds {len(files)} files, not one. Unpack it first.")
    check_size(files[0].file_size)
    return archive.open(files[0])


_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}
