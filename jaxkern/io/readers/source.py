"""A file's bytes: decompressed, and bounded in size."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

MAX_BYTES = 512 * 2**20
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


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"The data is over the limit of {MAX_BYTES / 2**20:g} MiB, uncompressed. "
            "Use a sample of its rows, or load it in Python."
        )


def decode(data: bytes, encoding: str) -> str:
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise ValueError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"Line {line} is not {encoding} text. Save the file as CSV in UTF-8, or name its "
            "encoding with --encoding (such as cp1252 or utf-16)."
        ) from error
    if "\0" in text:
        raise ValueError(
            "The file holds NUL characters, so it is binary or in another encoding. "
            "Save it as CSV in UTF-8, or name its encoding with --encoding (such as utf-16-le)."
        )
    return text.removeprefix("\ufeff")


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not member.filename.startswith("__MACOSX/")
    ]
    if len(members) != 1:
        raise ValueError(f"The archive holds {len(members)} files, not one. Unpack it first.")
    check_size(members[0].file_size)
    return archive.open(members[0])


_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}
