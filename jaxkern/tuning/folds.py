"""Splits of the rows into training and validation rows, and the problems that they give."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxkern.kernels.base import (
    Kernel,
)
from jaxkern.kernels.sparse_input import (
    copyable_rows,
)
from jaxkern.machines.problems import Problem, Rows, TrainingSet
from jaxkern.tuning.copies import Observations

Fold: TypeAlias = tuple[Int[np.ndarray, " t"], Int[np.ndarray, " v"]]


def folds(y: ArrayLike, cv: Any = 5, groups: Any = None, X: Any = None) -> list[Fold]:
    """Pairs of training and validation row numbers. Make them outside `jit`.

    Args:
        cv: A number of folds, which are shuffled with a fixed seed and each get an even share of
            every class, or of every range of a numeric target. Or a scikit-learn splitter, or
            pairs of row numbers or masks.
        groups: Rows of one group stay in one fold.
        X: The rows. With a number of folds and no groups, copies of a row stay in one fold.

    Examples:
        >>> import jaxkern as jk
        >>> [len(validation) for _, validation in jk.folds([0, 0, 0, 1, 1, 1], cv=3)]
        [2, 2, 2]
    """
    y = np.asarray(y)
    rows = np.arange(len(y))
    if isinstance(cv, numbers.Integral):
        if groups is not None:
            return _pairs(_stratified_groups(y, int(cv), groups))
        if X is not None and (size := X.shape[0] if hasattr(X, "shape") else len(X)) != len(y):
            raise ValueError(f"X has {size} rows, but y has {len(y)}.")
        found = Observations.single(np.ones(len(y), int)) if X is None else Observations.of(X, y)
        return assign_folds(found, y, int(cv)).splits()
    if isinstance(cv, str) or not (is_splitter(cv) or np.iterable(cv)):
        raise ValueError(
            "cv must be a number of folds, a scikit-learn splitter or pairs of training and "
            f"validation rows, but it is {cv!r}."
        )
    if is_splitter(cv):
        cv = cv.split(rows[:, None] if X is None else X, y, groups)
    pairs = [(_numbers(train, rows), _numbers(validation, rows)) for train, validation in cv]
    if not pairs:
        raise ValueError("cv gave no folds. A generator can be used only once: pass a list.")
    return pairs


def is_splitter(cv: object) -> bool:
    """Whether it follows scikit-learn's protocol for splitters, which has no base class."""
    return hasattr(cv, "split") and not isinstance(cv, str)


class FoldPieces(NamedTuple):
    """The rows that have weight, with their folds. A weight shared among folds has a piece in each.

    Attributes:
        shares: The piece's share of its row's weight.
        counts: The observations that it is, which for a copy is a fraction.
    """

    rows: Int[np.ndarray, " p"]
    folds: Int[np.ndarray, " p"]
    shares: Float[np.ndarray, " p"]
    counts: Float[np.ndarray, " p"]

    @property
    def cuts_rows(self) -> bool:
        return bool((self.shares < 1).any())

    def splits(self) -> list[Fold]:
        """The folds as row numbers, if no row is cut."""
        return [(self.rows[train], self.rows[tested]) for train, tested in _pairs(self.folds)]

    def as_rows(self) -> "FoldPieces":
        """The same, in a table that has a row for each piece."""
        return self._replace(rows=np.arange(len(self.rows)), shares=np.ones(len(self.rows)))


def assign_folds(
    observations: Observations, y: np.ndarray, count: int | None, seed: int = 0
) -> FoldPieces:
    """The observations in `count` folds, or fewer if they are too few. None gives each its own."""
    repeats, leaders = observations.repeats, observations.leaders
    counts = observations.counts[leaders]
    if count is None:
        group, fold = np.repeat(np.arange(len(leaders)), counts), np.arange(len(observations))
        sizes = np.ones(len(fold), int)
    else:
        _check_count(count, max(int(repeats.sum()), len(repeats)), "rows")
        table = _stratified_counts(y[leaders], counts, count, seed)
        (group, fold), sizes = np.nonzero(table), table[table > 0]
    # Number all repeats, group by group. A piece is a run of them within one row and one fold.
    rows = np.flatnonzero(repeats)
    rows = rows[np.argsort(observations.groups[rows], kind="stable")]
    per_observation = np.bincount(observations.groups, repeats)[leaders].astype(int) // counts
    fold_ends, row_ends = np.cumsum(sizes * per_observation[group]), np.cumsum(repeats[rows])
    ends = np.union1d(fold_ends, row_ends)
    rows, lengths = rows[np.searchsorted(row_ends, ends)], np.diff(ends, prepend=0)
    fold = np.unique(fold[np.searchsorted(fold_ends, ends)], return_inverse=True)[1]
    equal = np.bincount(observations.equal, repeats)[observations.equal[rows]]
    found = rows, fold, lengths / repeats[rows], observations.counts[rows] * lengths / equal
    return FoldPieces(*(part[np.argsort(rows, kind="stable")] for part in found))


def folds_among(splits: Sequence[Fold], rows: Int[np.ndarray, " k"]) -> list[Fold]:
    """The folds as positions among some sorted rows, less those left with an empty side."""
    moved = [[np.searchsorted(rows, side[np.isin(side, rows)]) for side in fold] for fold in splits]
    return [(train, tested) for train, tested in moved if len(train) and len(tested)]


def _pairs(fold: Int[np.ndarray, " n"]) -> list[Fold]:
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(fold.max() + 1)]


def _stratified(y: np.ndarray, count: int, seed: int = 0) -> Int[np.ndarray, " n"]:
    """Each row's stratified fold: the rows are sorted by target, and go to each fold in turn."""
    fold, shuffled = np.empty(len(y), int), np.random.default_rng(seed).permutation(len(y))
    order = np.argsort(y[shuffled].reshape(len(y), -1)[:, 0], kind="stable")
    fold[shuffled[order]] = np.arange(len(y)) % count
    return fold


def _stratified_counts(
    y: np.ndarray, counts: Int[np.ndarray, " g"], count: int, seed: int
) -> Int[np.ndarray, "g count"]:
    """Each group's observations in each fold. Its first is stratified, the rest are random.

    Even shares of each group would make every fold a small copy of its training rows.
    """
    table, left = np.zeros((len(y), count), int), counts - 1
    table[np.arange(len(y)), _stratified(y, count, seed)] = 1
    random = np.random.default_rng(seed)
    for fold in range(count if left.any() else 0):
        drawn = random.multivariate_hypergeometric(left, left.sum() // (count - fold))
        table[:, fold] += drawn
        left -= drawn
    return table


def group_numbers(groups: ArrayLike, used: Bool[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Each row's group as a number from zero. Only a row that is not `used` may lack one."""
    # `cv_loss` does not wait for this import.

    # NumPy would make text of a NaN in a list of names.
    has_gaps = isinstance(groups, list) and np.any(pd.isna(groups))
    groups = np.asarray(groups, object if has_gaps else None)
    if groups.shape != used.shape:
        raise ValueError(
            f"groups must have one entry for each of the {len(used)} rows, as X['patient'] has, "
            f"but its shape is {groups.shape}."
        )
    numbers = pd.factorize(groups, sort=True)[0]
    for position in np.flatnonzero((numbers < 0) & used)[:1]:
        raise ValueError(
            f"groups is missing at position {position}. Give each such row its group, or a new one."
        )
    return numbers


def _stratified_groups(y: np.ndarray, count: int, groups: Any) -> Int[np.ndarray, " n"]:
    """Each row's fold, with whole groups stratified by the target of their first row."""
    group = group_numbers(groups, np.ones(len(y), bool))
    first = np.unique(group, return_index=True)[1]
    _check_count(count, len(first), "groups")
    return _stratified(y[first], count)[group]


def _check_count(count: int, available: int, what: str) -> None:
    if not 2 <= count <= available:
        raise ValueError(
            f"cv must be at least 2 and at most the number of {what}, {available}, but is {count}."
        )


def _numbers(chosen: Any, rows: np.ndarray) -> np.ndarray:
    if not np.size(chosen):
        raise ValueError("Every fold needs at least one training row and one validation row.")
    try:
        return rows[np.asarray(chosen)]
    except IndexError as error:
        raise ValueError(f"A fold does not fit the {len(rows)} rows of the data: {error}") from None


class Problems(NamedTuple):
    """The problems that one kernel and machine are tuned for, on the rows of one table.

    Attributes:
        X: The points that the kernel takes. For a low-rank machine they may be `Rows`.
        y: Each row's class number or first target. Samples are stratified by it.
        weights: Each row's, without class weights.
        counts: The observations that each row stands for. None means one.
    """

    X: Float[np.ndarray, "n d"]
    y: np.ndarray
    weights: Float[np.ndarray, " n"]
    each: list[Problem]
    counts: Float[np.ndarray, " n"] | None = None

    def training_set(self) -> TrainingSet:
        """The rows, or of a mapped file as many as can be copied."""
        rows = np.arange(len(self.y))
        if isinstance(self.X, Rows):
            rows = copyable_rows(self.weights, self.X.shape[1])
        return Problem(rows, self.y[rows], self.weights[rows]).data(self.X)


class FoldData(NamedTuple):
    """The points that one fold's kernel sees. A pipeline transforms the rows anew for each fold.

    Attributes:
        bind: Gives a kernel this fold's data, if the points are row numbers that it looks up.
    """

    X: Float[np.ndarray, "m d"]
    bind: Callable[[Kernel], Kernel] = lambda kernel: kernel


@dataclasses.dataclass(frozen=True)
class Task:
    """One fold of one problem, such as a pair of classes. Its validation rows have no weight.

    Keeping those rows in the problem gives their values at no cost.

    Attributes:
        held_out: Each of the problem's rows' weight in the loss.
        fold: The fold's number.
        index: The problem's number.
    """

    table: FoldData
    problem: Problem
    held_out: Float[np.ndarray, " k"]
    fold: int = 0
    index: int = 0

    def is_usable(self, classifies: bool) -> bool:
        """Whether it has rows to validate, and rows to train on, of both classes if it has any."""
        targets = self.problem.y[self.problem.weights > 0]
        return bool(self.held_out.any() and len(targets) and (not classifies or np.ptp(targets)))

    def on_rows(self, rows: np.ndarray) -> "Task":
        """The same on some of the table's rows only."""
        kept = np.isin(self.problem.rows, rows)
        problem = Problem(*(part[kept] for part in self.problem))
        return dataclasses.replace(self, problem=problem, held_out=self.held_out[kept])


def make_tasks(
    tables: Iterable[FoldData],
    problems: Sequence[Problem],
    folds: Sequence[Fold],
    classifies: bool,
) -> list[Task]:
    """Every problem on every fold, as far as that is usable."""
    tasks = []
    for number, (table, fold) in enumerate(zip(tables, folds, strict=True)):
        train, validation = (np.bincount(rows, minlength=len(table.X)) for rows in fold)
        for index, problem in enumerate(problems):
            weights, held_out = (
                problem.weights * count[problem.rows] for count in (train, validation)
            )
            tasks.append(Task(table, problem._replace(weights=weights), held_out, number, index))
    return [task for task in tasks if task.is_usable(classifies)]


def restrict(problems: Sequence[Problem], rows: np.ndarray) -> list[Problem]:
    """The problems on some rows only."""
    kept = [np.isin(problem.rows, rows) for problem in problems]
    return [
        Problem(*(part[keep] for part in problem))
        for problem, keep in zip(problems, kept, strict=True)
    ]


def merged(problem: Problem, same: np.ndarray) -> Problem:
    """One row for all that share a number in `same`, with their total weight and mean target."""
    _, first, group = np.unique(same[problem.rows], return_index=True, return_inverse=True)
    order, weights = np.argsort(first), np.bincount(group, problem.weights)
    y = problem.y[first]
    y = y + np.bincount(group, problem.weights * (problem.y - y[group])) / weights
    return Problem(problem.rows[first[order]], y[order], weights[order])
