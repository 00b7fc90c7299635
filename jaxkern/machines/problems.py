"""Problems padded to a few sizes and gathered in batches, so that programs are used again."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import DTypeLike

from jaxkern.operators.tiles import RowSource
from jaxkern.runtime.arrays import pad, padded_size
from jaxkern.solver.arrays import AnyArray
from jaxkern.solver.host import task_capacity
from jaxkern.solver.working_set import fits_whole

# The sizes to which a dual is padded if it is its own working set.
_SIZES = (*range(64, 512, 64), *range(512, 2049, 128))
# A larger one is padded to a multiple of this, only so that its gradient is seldom compiled again.
_STEP = 256
# Padding by this many matrix entries, over all duals, costs a search as much as one compilation.
_COMPILATION = 2**24
# The most kernel values in a stack of matrices.
_STACK_ENTRIES = 2**20
# More than _SEPARATE problems above _STACKED rows, without folds, are not stacked. They are solved
# in batches of _SEPARATE, on float32 kernel values, which cost half as much.
_STACKED, _SEPARATE = 512, 12


class TrainingSet(NamedTuple):
    """Rows, their targets and their weights. A row without weight takes no part in a fit.

    They are NumPy arrays for a fit from Python, and JAX arrays for a pure one.
    """

    X: Float[AnyArray, "n d"]
    y: Float[AnyArray, " n"]
    weights: Float[AnyArray, " n"]


class Problem(NamedTuple):
    """What one machine is fitted to: some rows of a table, such as those of two classes.

    With a leading axis, it is several problems that are padded to one size.
    """

    rows: Int[np.ndarray, " k"]
    y: Float[np.ndarray, " k"]
    weights: Float[np.ndarray, " k"]

    def data(self, X: RowSource) -> TrainingSet:
        """Its rows of `X`, padded with weightless copies, which any kernel accepts."""
        rows, y, weights = self
        size = padded_size(len(rows))
        return TrainingSet(X[pad(rows, size, rows[0])], pad(y, size, y[0]), pad(weights, size))


class Stack(NamedTuple):
    """Problems of one padded size, whose duals are solved together.

    Attributes:
        positions: Where they are in the list that was given.
        which: For each, the position of its matrix in the stack. Folds of one problem share one.
        capacity: How many matrices the stack has room for, or zero if they are not stacked.
    """

    positions: list[int]
    problems: Problem
    which: Int[np.ndarray, " t"]
    capacity: int


def first_uses(problems: Sequence[Problem], n_rows: int) -> Float[np.ndarray, " n"]:
    """For each row, the number of the first problem that has it, plus its relative place there.

    Sorting by this makes neighbours of the rows that are read together.
    """
    counts = np.array([len(problem.rows) for problem in problems])
    rows, first = np.unique(np.concatenate([each.rows for each in problems]), return_index=True)
    uses = np.full(n_rows, np.inf)
    uses[rows] = np.interp(first, np.append(0, np.cumsum(counts)), np.arange(len(counts) + 1))
    return uses


def on_same_rows(problems: Sequence[Problem], positions: Iterable[int]) -> list[list[int]]:
    """The `positions` in groups whose problems have the same rows, as the folds of one have."""
    groups: dict[bytes, list[int]] = {}
    for position in positions:
        groups.setdefault(problems[position].rows.tobytes(), []).append(position)
    return list(groups.values())


def dual_sizes(problems: Sequence[Problem], multiplicity: int) -> list[int]:
    """The rows to which each problem is padded, if a row has this many variables.

    Each size is compiled. So small problems are padded to the size of larger ones, unless that more
    than quadruples them, or the padding would cost more than another compilation.
    """
    counts = collections.Counter(len(problem.rows) for problem in problems)
    sizes = {n: -(-n // _STEP) * _STEP for n in counts if not fits_whole(multiplicity * n)}
    small, size = sorted(counts.keys() - sizes.keys(), reverse=True), 0
    for own, alike in itertools.groupby(
        small, lambda n: next(s for s in _SIZES if s >= multiplicity * n)
    ):
        lengths = list(alike)
        padding = sum(counts[n] for n in lengths) * (size**2 - own**2)
        size = size if 0 < size <= 4 * own and padding < _COMPILATION else own
        sizes |= dict.fromkeys(lengths, size // multiplicity)
    return [sizes[len(problem.rows)] for problem in problems]


def stacks(problems: Sequence[Problem], sizes: Sequence[int], multiplicity: int) -> list[Stack]:
    """The problems in batches, the largest first. They do not depend on the number of threads."""
    found = []
    for size in sorted(set(sizes), reverse=True):
        sharing = on_same_rows(problems, np.flatnonzero(np.equal(sizes, size)).tolist())
        if not fits_whole(multiplicity * size):
            batches, capacity = [[[k]] for k in itertools.chain(*sharing)], 0
        elif size > _STACKED and len(sharing) > _SEPARATE and max(map(len, sharing)) == 1:
            batches, capacity = _filled(sharing, _SEPARATE, _SEPARATE), 0
        else:
            capacity = max(1, _STACK_ENTRIES // (multiplicity * size) ** 2 * (len(sharing) > 1))
            batches = _filled(sharing, capacity, task_capacity(capacity))
        found += [_stack(problems, batch, size, capacity) for batch in batches]
    return found


def _filled(groups: list[list[int]], most_groups: int, most: int) -> list[list[list[int]]]:
    """Groups in batches of at most `most_groups` groups and `most` members."""
    batches: list[list[list[int]]] = []
    room = 0
    for group in (whole[i : i + most] for whole in groups for i in range(0, len(whole), most)):
        if len(group) > room or len(batches[-1]) == most_groups:
            batches.append([])
            room = most
        batches[-1].append(group)
        room -= len(group)
    return batches


def _stack(problems: Sequence[Problem], groups: list[list[int]], size: int, capacity: int) -> Stack:
    positions = list(itertools.chain(*groups))
    rows, y, weights = map(np.concatenate, zip(*(problems[k] for k in positions), strict=True))
    counts = np.array([len(problems[k].rows) for k in positions])[:, None]
    real = np.arange(size) < counts
    # The padding is weightless copies of the first row, which any kernel accepts.
    places = np.cumsum(counts)[:, None] - counts + real * np.arange(size)
    which = np.repeat(np.arange(len(groups), dtype=np.int32), [len(group) for group in groups])
    padded = Problem(rows[places], y[places], weights[places] * real)
    return Stack(positions, padded, which, capacity)


class Rows:
    """The rows `numbers` of a `table` of any numeric dtype. Indexing copies some, in float64."""

    def __init__(
        self, table: np.ndarray | RowSource, numbers: Int[np.ndarray, " n"] | None = None
    ) -> None:
        self.table, self.numbers = table, numbers

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.table.shape[1]

    def __len__(self) -> int:
        return len(self.table if self.numbers is None else self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> Float[np.ndarray, "k d"]:
        chosen = rows if self.numbers is None else self.numbers[rows]
        return np.ascontiguousarray(self.table[chosen], np.float64)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype, copy=copy)
