"""What the host driver asks of a kernel matrix, and the ways in which its values are kept."""

import abc
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxkern.runtime.arrays import aligned_empty

# Entries that are gathered at once, so that they stay in a CPU's cache.
_STRIP = 2**16
# A block whose rows form at most this many consecutive runs is copied by slices, which is ten times
# as fast as gathering it.
_RUNS = 4
# Blocks of up to this many rows cost less to gather than Python would spend on their slices.
_TINY = 64

# The kernel values of a working set: an array, or for each dual a function that computes its own.
Block: TypeAlias = np.ndarray | list[Callable[[], np.ndarray]]


def empty_block(batch: tuple[int, ...], size: int, exact: bool) -> np.ndarray:
    return aligned_empty((*batch, size, size), float if exact else np.float32)


class Operator(abc.ABC):
    """The kernel matrices of a batch of duals. It takes and gives NumPy arrays.

    Values are float64, unless a caller that checks its result passes `exact=False`.

    Attributes:
        eps: The relative error of the values in a product that is not `exact`.
        which: If the duals have several matrices, the position of each one's.
    """

    eps: float = float(np.finfo(float).eps)
    which: Int[np.ndarray, " t"] | None = None

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @abc.abstractmethod
    def times(
        self,
        vectors: Float[np.ndarray, "t n"],
        support: Bool[np.ndarray, "t n"],
        wanted: Bool[np.ndarray, "t n"] | None = None,
        exact: bool = True,
    ) -> Float[np.ndarray, "t n"]:
        """Each dual's matrix times its vector, which is zero off `support`.

        Rows that are not `wanted` may come out as zero.
        """

    @abc.abstractmethod
    def block(
        self, rows: Int[np.ndarray, " q"], exact: bool = True, out: np.ndarray | None = None
    ) -> Any:
        """The square submatrix of each matrix on some rows, as a `Block`.

        For a single matrix, an `exact` block is `out` or a new NumPy array.
        """

    def take(self, rows: Int[np.ndarray, " k"], budget: float = 0) -> "Operator":
        """The operator on some rows of a single matrix. It may cache `budget` bytes of values."""
        raise NotImplementedError

    def stack(self, rows: Int[np.ndarray, "u q"], which: np.ndarray, capacity: int) -> "Stored":
        """The blocks of a single matrix on some lists of rows, with room for `capacity` of them."""
        values = empty_block((capacity,), rows.shape[1], True)
        # The padding repeats the first row.
        counts = rows.shape[1] - (rows != rows[:, :1])[:, ::-1].argmax(axis=1)
        for place, each, count in zip(values, rows, counts.tolist(), strict=False):
            self.block(each[:count], out=place[:count, :count])
            place[:count, count:] = place[:count, :1]
            place[count:] = place[0]
        return Stored(values, which)

    def task(self, position: int) -> "Operator":
        """The operator of one dual."""
        return self

    def outlying(self) -> Bool[np.ndarray, " n"]:
        """Rows that may have unusually large errors in a product that is not `exact`."""
        return np.zeros(len(self), bool)


class Stored(Operator):
    """One matrix whose values are all in memory, or a stack of small ones.

    Attributes:
        values: The matrix, or the stack. Matrices that `which` does not name are uninitialised.
        rows: The rows of a single matrix that this operator is on. None means all.
    """

    def __init__(
        self,
        values: Float[np.ndarray, "*u m m"],
        which: Int[np.ndarray, " t"] | None = None,
        rows: Int[np.ndarray, " n"] | None = None,
    ) -> None:
        self.values, self.which, self.rows = values, which, rows

    def __len__(self) -> int:
        return self.values.shape[-1] if self.rows is None else len(self.rows)

    def times(
        self,
        vectors: np.ndarray,
        support: np.ndarray,
        wanted: np.ndarray | None = None,
        exact: bool = True,
    ) -> np.ndarray:
        if not support.any():
            return np.zeros_like(vectors)
        if self.which is not None:
            # The vectors of the duals on one matrix are stacked, so that it is read only once.
            place = self.which, np.arange(len(vectors)) - np.searchsorted(self.which, self.which)
            grouped = np.zeros((self.which[-1] + 1, place[1].max() + 1, len(self)))
            grouped[place] = vectors
            return (grouped @ self.values[: len(grouped)])[place]
        used = np.flatnonzero(support.any(axis=0))
        rows, step = self._among_all(used), max(8, _STRIP // len(self.values))
        total = np.zeros((len(vectors), len(self.values)))
        for start in range(0, len(used), step):
            part = slice(start, start + step)
            total += vectors[:, used[part]] @ self.values.take(rows[part], axis=0)
        return total if self.rows is None else total.take(self.rows, axis=1)

    def block(
        self, rows: np.ndarray, exact: bool = True, out: np.ndarray | None = None
    ) -> np.ndarray:
        rows, (*batch, _, width) = self._among_all(rows), self.values.shape
        block = empty_block(tuple(batch), len(rows), exact) if out is None else out
        if len(breaks := np.flatnonzero(rows[1:] - rows[:-1] != 1)) < _RUNS:
            ends = itertools.pairwise([0, *(breaks + 1).tolist(), len(rows)])
            runs = [(slice(a, b), slice(rows[a], rows[a] + b - a)) for a, b in ends]
            for (down, above), (across, beside) in itertools.product(runs, runs):
                block[..., down, across] = self.values[..., above, beside]
            return block
        flat, step = self.values.reshape(*batch, -1), max(1, _STRIP // len(rows))
        for start in range(0, len(rows), step):
            positions = rows[start : start + step, None] * width + rows
            block[..., start : start + step, :] = flat.take(positions, axis=-1, mode="clip")
        return block

    def stack(self, rows: np.ndarray, which: np.ndarray, capacity: int) -> "Stored":
        if rows.shape[1] > _TINY:
            return super().stack(rows, which, capacity)
        values, rows = empty_block((capacity,), rows.shape[1], True), self._among_all(rows)
        flat, step = self.values.ravel(), _STRIP // rows.shape[1] ** 2
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            positions = some[:, :, None] * len(self.values) + some[:, None, :]
            flat.take(positions, out=values[start : start + len(some)], mode="clip")
        return Stored(values, which)

    def between(self, rows: np.ndarray, columns: np.ndarray) -> Float[np.ndarray, "r c"]:
        return self.values[np.ix_(self._among_all(rows), self._among_all(columns))]

    def take(self, rows: np.ndarray, budget: float = 0) -> "Stored":
        return Stored(self.values, rows=self._among_all(rows))

    def task(self, position: int) -> "Stored":
        return self if self.which is None else Stored(self.values[self.which[position]])

    def _among_all(self, rows: np.ndarray) -> Int[np.ndarray, " k"]:
        return np.asarray(rows, np.intp) if self.rows is None else self.rows[rows]


class Separate(Operator):
    """One operator for each dual. A block is a list of functions, which each give one dual's."""

    def __init__(self, parts: list[Operator]) -> None:
        self.parts, self.eps = parts, parts[0].eps

    def __len__(self) -> int:
        return len(self.parts[0])

    def times(
        self,
        vectors: np.ndarray,
        support: np.ndarray,
        wanted: np.ndarray | None = None,
        exact: bool = True,
    ) -> np.ndarray:
        outputs = np.zeros_like(vectors)
        for k in np.flatnonzero(support.any(axis=1)):
            own = None if wanted is None else wanted[k, None]
            outputs[k] = self.parts[k].times(vectors[k, None], support[k, None], own, exact)
        return outputs

    def block(self, rows: np.ndarray, exact: bool = True, out: np.ndarray | None = None) -> Block:
        return [partial(part.block, rows, exact) for part in self.parts]

    def task(self, position: int) -> Operator:
        return self.parts[position]

    def outlying(self) -> Bool[np.ndarray, "t n"]:
        return np.array([part.outlying() for part in self.parts])


class RowCache:
    """An LRU cache of whole rows of a matrix, in float32 and within a budget of bytes."""

    def __init__(self, n_rows: int, budget: float) -> None:
        capacity = int(min(n_rows, max(1, budget // (4 * n_rows))))
        self._values = np.empty((capacity, n_rows), np.float32)
        self._slots, self._owners = np.full(n_rows + 1, -1), np.full(capacity, n_rows)
        self._used, self._clock = np.zeros(capacity, int), 0

    def times(
        self,
        rows: Int[np.ndarray, " k"],
        coef: Float[np.ndarray, " k"],
        compute: Callable[[np.ndarray], Iterable[np.ndarray]],
    ) -> Float[np.ndarray, " n"]:
        """The sum of distinct rows times `coef`. `compute` gives missing ones, some at a time.

        The order of the terms, and so the rounding, does not depend on which rows were kept.
        """
        n_rows, slots, self._clock = self._values.shape[1], self._slots[rows], self._clock + 1
        hits = slots[slots >= 0]
        self._used[hits] = self._clock
        places = iter(np.argsort(self._used, kind="stable")[: len(self._used) - len(hits)].tolist())
        computed = itertools.chain.from_iterable(compute(rows[slots < 0]))
        total, step = np.zeros(n_rows), max(8, _STRIP // n_rows)
        strip, coef = aligned_empty((step, n_rows), np.float32), coef.astype(np.float32)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            for into, row, slot in zip(strip, rows[part], slots[part], strict=False):
                into[:] = self._values[slot] if slot >= 0 else next(computed)
                if slot < 0 and (place := next(places, None)) is not None:
                    self._slots[self._owners[place]], self._slots[row] = -1, place
                    self._values[place], self._owners[place] = into, row
                    self._used[place] = self._clock
            total += coef[part] @ strip[: len(coef[part])]
        return total
