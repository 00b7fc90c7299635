"""Writing a file so that a failure leaves what was there."""

import os
import secrets
import shutil
from os import PathLike
from pathlib import Path


def write_atomically(path: str | PathLike[str], content: bytes) -> None:
    """Replace the file in one step. It keeps its permissions, and a link to it stays a link."""
    if _is_stream(Path(path)):
        Path(path).write_bytes(content)
        return
    check_writable(path)
    target = Path(path).resolve()
    draft = target.with_name(f".jaxkern-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: str | PathLike[str]) -> None:
    """Raise now, and not after the work whose result is to go there."""
    if _is_stream(Path(path)):
        return
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file in it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent}. Create it first.")
    locked = target.exists() and not os.access(target, os.W_OK)
    if locked or not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"You may not write to {path}. Choose another place.")


def _is_stream(path: Path) -> bool:
    """A device or a pipe, which a rename would destroy."""
    return path.exists() and not (path.is_file() or path.is_dir())
