"""The switch for JAX's persistent compilation cache, and the upkeep of its folder."""

import contextlib
import importlib
import os
import zlib
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

# JAX names an entry after its program and a SHA-256. No other file is touched.
_ENTRIES = "*-" + "[0-9a-f]" * 64 + "-cache"
# The entries that were found whole, with their sizes and times, so that each is read only once.
_INDEX = "jaxkern-verified.txt"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def enable_cache(
    folder: str | os.PathLike[str] | None = None, max_bytes: int = 2**30
) -> Path | str:
    """Keep compiled programs on disk, so that later processes skip compiling. Returns the folder.

    This changes JAX's global settings. Each call deletes damaged entries, which are then compiled
    and stored again, and the least recently used ones beyond `max_bytes`.

    Args:
        folder: By default `$JAX_COMPILATION_CACHE_DIR`, or else `jaxkern` in `$XDG_CACHE_HOME` or
            `~/.cache`. Whoever can write to it can run code, so a folder that others can write to
            is refused. The one in `$JAX_COMPILATION_CACHE_DIR` serves other programs too, and is
            taken as it is: its only limit is JAX's own, and a URL comes back as a string.
    """
    shared = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if folder is None and shared:
        chosen = shared if "://" in shared else Path(shared)
        if isinstance(chosen, Path):
            _drop_damaged(chosen)
    else:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        chosen = _private(home / "jaxkern" if folder is None else Path(folder))
        # Reading an entry would count as a use, so eviction comes first.
        _evict(chosen, max_bytes)
        _drop_damaged(chosen)
    compilation_cache.set_cache_dir(str(chosen))
    # JAX otherwise keeps to the first folder that it opened.
    compilation_cache.reset_cache()
    # Most of our programs compile in less than JAX's default threshold of one second.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return chosen


def _private(folder: Path) -> Path:
    folder = folder.expanduser()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if os.name == "posix" and (found.st_uid != os.getuid() or found.st_mode & 0o022):
        raise PermissionError(
            f"Another user can write to {folder}, and could run code through it. "
            "Choose a folder of your own, with `chmod 700`."
        )
    return folder


def _entries(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    for entry in folder.glob(_ENTRIES):
        # Another process may delete one at any time.
        with contextlib.suppress(OSError):
            found[entry] = entry.stat()
    return found


def _drop_damaged(folder: Path) -> None:
    """Delete truncated entries. JAX writes them in place, and never replaces one."""
    known, whole = set(), set()
    with contextlib.suppress(OSError):
        known = set((folder / _INDEX).read_bytes().splitlines())
    for entry, found in _entries(folder).items():
        line = os.fsencode(f"{entry.name} {found.st_size} {found.st_mtime_ns}")
        with contextlib.suppress(OSError):
            if line in known or _decompresses(entry.read_bytes()):
                whole.add(line)
            else:
                _delete(entry)
    if whole != known:
        with contextlib.suppress(OSError):
            (folder / _INDEX).write_bytes(b"\n".join(sorted(whole)))


def _decompresses(data: bytes) -> bool:
    """Whether an entry is whole. JAX compresses with Zstandard if it has that, or else zlib."""
    if not data.startswith(_ZSTD_MAGIC):
        try:
            return bool(zlib.decompress(data))
        except zlib.error:
            return False
    for name in ("compression.zstd", "zstandard"):
        with contextlib.suppress(ImportError):
            zstd = importlib.import_module(name)
            try:
                return bool(zstd.decompress(data))
            except zstd.ZstdError:
                return False
    # An installation with Zstandard wrote it. This one cannot check it, and leaves it.
    return True


def _evict(folder: Path, max_bytes: int) -> None:
    """Delete the least recently used entries beyond `max_bytes`.

    JAX's own limit needs `filelock`, and fails on entries that were written without it.
    """
    entries, total = _entries(folder), 0
    last_use = {entry: max(found.st_atime, found.st_mtime) for entry, found in entries.items()}
    for entry in sorted(entries, key=last_use.__getitem__, reverse=True):
        total += entries[entry].st_size
        if total > max_bytes:
            with contextlib.suppress(OSError):
                _delete(entry)


def _delete(entry: Path) -> None:
    entry.unlink()
    entry.with_name(entry.name.removesuffix("cache") + "atime").unlink(missing_ok=True)
