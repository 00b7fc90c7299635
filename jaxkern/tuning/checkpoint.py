"""A record of a search's costly results, from which it can go on after a kill.

The tuner is deterministic, so a resumed search starts again and is answered from the record until
that ends. No optimiser's state need be saved. Of the fits, only those that the search still holds
are kept, since no others can be asked for again.
"""

import hashlib
import math
import os
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxkern.machines.problems import Rows
from jaxkern.solver.state import Status
from jaxkern.tuning.criteria import Measure

_FORMAT = "jaxkern checkpoint 2"
# Numbers that are copied at once.
_PART = 2**18


def fingerprint(*things: Any) -> str:
    """A digest of pytrees of arrays, numbers and text."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(things):
        # Part by part, since the rows may be a mapped file that does not fit in memory.
        rows = leaf if isinstance(leaf, Rows) else np.atleast_1d(leaf)
        digest.update(f"{rows[:0].dtype}{np.shape(leaf)}".encode())
        step = max(1, _PART // max(1, math.prod(rows.shape[1:])))
        for start in range(0, len(rows), step):
            digest.update(rows[start : start + step].tobytes())
    return digest.hexdigest()


class _Fits(list):
    """A list that can be referred to weakly."""


class Checkpoint:
    """The record, in an npz file. `fingerprint` stands for the data and the settings."""

    def __init__(self, path: str | os.PathLike[str], fingerprint: str) -> None:
        self.path, self.fingerprint = Path(path), fingerprint
        self._entries: list[np.ndarray] = []
        self._position = 0
        self._held: weakref.WeakValueDictionary[int, _Fits] = weakref.WeakValueDictionary()
        self._saved: dict[str, np.ndarray] = {}
        self._example: Any = None
        if self.path.exists():
            self._read()
        else:
            # A folder that cannot be written to is reported before any work is done.
            self._write()

    def array(self, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """The next recorded array, or else the one that `compute` gives."""
        if self._position == len(self._entries):
            self._entries.append(compute())
        self._position += 1
        return self._entries[self._position - 1]

    def evaluation(
        self, point: np.ndarray, compute: Callable[[], tuple[Measure, list[Any]]], cold: bool
    ) -> tuple[Measure, list[Any]]:
        """As `array`, for the fits at `point`. They are `cold` if they start from no others."""
        position, replayed = self._position, self._position < len(self._entries)
        if replayed:
            entry = self._entries[position]
            loss, nats, metric, status = entry[:4].tolist()
            measure = Measure(loss, nats, metric, Status(int(status)))
            if not _close(entry[4:], point):
                raise self._foreign()
        if replayed and not cold:
            fits = self._restore(position)
        else:
            # A cold start is always run. It shows the structure of a fit, and whether a user's
            # function has changed, which no fingerprint can.
            fresh, fits = compute()
            if replayed and not _close(fresh.loss, measure.loss):
                raise self._foreign()
            measure, self._example = fresh, fits[0]
        self._held[position] = held = _Fits(fits)
        self._position += 1
        if not replayed:
            self._entries.append(np.append(measure, point))
            self._write()
        return measure, held

    def _restore(self, position: int) -> list[Any]:
        examples, structure = jax.tree.flatten(self._example)
        fits: list[Any] = []
        while f"fit_{position}_{len(fits)}_0" in self._saved:
            saved = (
                self._saved.pop(f"fit_{position}_{len(fits)}_{k}") for k in range(len(examples))
            )
            leaves = (
                leaf if isinstance(example, np.ndarray | jax.Array) else type(example)(leaf.item())
                for example, leaf in zip(examples, saved, strict=True)
            )
            fits.append(jax.tree.unflatten(structure, list(leaves)))
        return fits

    def _read(self) -> None:
        try:
            with np.load(self.path, allow_pickle=False) as file:
                self._saved = dict(file)
            known = self._saved["format"] == _FORMAT
            self._entries = [self._saved[f"entry_{i}"] for i in range(self._saved["entries"])]
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile):
            known = False
        if not known:
            raise ValueError(
                f"{self.path} is no checkpoint of this version of jaxkern, or is damaged. "
                "Name another file, or delete it."
            )
        if self._saved["fingerprint"] != self.fingerprint:
            raise self._foreign()

    def _write(self) -> None:
        arrays: dict[str, Any] = {"format": _FORMAT, "fingerprint": self.fingerprint}
        arrays |= {f"entry_{i}": entry for i, entry in enumerate(self._entries)}
        for position, fits in list(self._held.items()):
            for i, fit in enumerate(fits):
                leaves = enumerate(jax.tree.leaves(fit))
                arrays |= {f"fit_{position}_{i}_{k}": leaf for k, leaf in leaves}
        draft = self.path.with_name(f".{self.path.name}.part")
        with draft.open("wb") as file:
            np.savez(file, entries=len(self._entries), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    def _foreign(self) -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} comes from other data or other settings. "
            "Name another file, or delete it to start again."
        )


def _close(one: Any, other: Any) -> bool:
    """Equal but for the rounding of another processor."""
    return np.shape(one) == np.shape(other) and np.allclose(one, other, rtol=1e-3, atol=1e-9)
