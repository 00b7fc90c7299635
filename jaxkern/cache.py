"""The switch for JAX's persistent compilation cache."""

import os
from pathlib import Path

import jax


def enable_cache(folder: str | os.PathLike[str] | None = None) -> Path:
    """Keep compiled programs on disk, so that later processes skip compiling. Returns the folder.

    This changes JAX's global settings. The default folder is `jaxkern` in `$XDG_CACHE_HOME` or
    `~/.cache`. Whoever can write to it can run code, so a folder that others can write to is
    refused.
    """
    if folder is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxkern"
    folder = Path(folder).expanduser()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if os.name == "posix" and (found.st_uid != os.getuid() or found.st_mode & 0o022):
        raise PermissionError(
            f"Another user can write to {folder}, and could run code through it. "
            "Choose a folder of your own, with `chmod 700`."
        )
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # Most of our programs compile in less than JAX's default threshold of one second.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return folder
