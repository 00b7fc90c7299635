"""An error, in place of a deadlock, in a process that was forked after JAX had started.

A child inherits JAX's thread pools without their threads, so its first computation waits for ever.
"""

import os
import sys

_started = _forked = False


def require_unforked() -> None:
    """Raise if JAX cannot compute in this process."""
    if _forked:
        raise RuntimeError(
            "This process was forked after JAX had started, so a computation would hang. Start "
            "workers with multiprocessing.get_context('spawn'), or with joblib's default backend."
        )


def watch_forks() -> None:
    """Have each child learn whether JAX had started in its parent."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_in_parent, after_in_child=_in_child)


def _in_parent() -> None:
    global _started
    # Every public way to ask this starts JAX.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _started = getattr(bridge, "backends_are_initialized", lambda: False)()


def _in_child() -> None:
    global _forked
    _forked = _started
