"""Writing a file so that a failure leaves what was there."""

import contextlib
import os
import secrets
import shutil
from os import PathLike
from pathlib import Path


def write_atomically(path: str | PathLike[str], content: bytes) -> None:
    """Replace the file in one step. It keeps its permissions, and a link to it stays a link.

    If only that step fails, as when Windows finds the file open, the content is kept beside it.
    """
    if is_stream(path):
        descriptor = _descriptor(Path(path))
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            stream.write(content)
        return
    check_writable(path)
    target = Path(path).resolve()
    draft = target.with_name(f"{target.stem[:40]}-{secrets.token_hex(4)}{target.suffix[:20]}")
    with contextlib.ExitStack() as unfinished:
        try:
            with draft.open("xb") as file:
                unfinished.callback(draft.unlink, missing_ok=True)
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        unfinished.pop_all()
    try:
        draft.replace(target)
    except OSError as error:
        advice = f"{error.strerror}. The new content is in {draft}: rename that"
        raise OSError(error.errno, advice, os.fspath(path)) from error


def check_writable(path: str | PathLike[str]) -> None:
    """Raise if `path` cannot be written. Call it before the work whose result goes there."""
    if is_stream(path):
        return
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file in it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent}. Create it first.")
    locked = target.exists() and not os.access(target, os.W_OK)
    if locked or not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"You may not write to {path}. Choose another place.")


def is_stream(path: str | PathLike[str]) -> bool:
    """A device, a pipe or a file that is already open, which a rename would destroy."""
    path = Path(path)
    special = path.exists() and not (path.is_file() or path.is_dir())
    return special or _descriptor(path) is not None


def _descriptor(path: Path) -> int | None:
    """The open file behind a name such as /dev/stdout. The shell may be appending to it."""
    while path.exists() and path.parent.resolve() != Path("/dev/fd").resolve():
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name) if path.exists() and path.name.isdecimal() else None
