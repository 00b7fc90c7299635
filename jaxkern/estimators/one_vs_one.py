"""Many classes from one machine per pair, in LIBSVM's order and layout.

Pairs run (0, 1), (0, 2), …, (1, 2), …, and a positive value speaks for the first of the pair.
With only two classes, scikit-learn turns that round: its machine is positive for the second.
"""

import itertools
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxkern.machines.problems import Problem


def pairs(n_classes: int) -> tuple[Int[np.ndarray, " k"], Int[np.ndarray, " k"]]:
    """The first and the second class of each pair."""
    first, second = np.triu_indices(n_classes, 1)
    return first, second


def sign(n_classes: int) -> float:
    """The factor between a machine's values and LIBSVM's, which favour the first of a pair."""
    return -1.0 if n_classes == 2 else 1.0


def pair_problems(
    labels: Int[np.ndarray, " n"], weights: Float[np.ndarray, " n"], n_classes: int
) -> list[Problem]:
    """One problem per pair, on the rows of each class in turn that have weight."""
    members = [np.flatnonzero((labels == c) & (weights > 0)) for c in range(n_classes)]
    problems, ones = [], [np.full(len(rows), sign(n_classes)) for rows in members]
    for first, second in itertools.combinations(range(n_classes), 2):
        rows = np.concatenate([members[first], members[second]])
        problems.append(Problem(rows, np.concatenate([ones[first], -ones[second]]), weights[rows]))
    return problems


def pack(
    n_rows: int, problems: list[Problem], values: list[np.ndarray], n_classes: int
) -> Float[np.ndarray, "c-1 n"]:
    """Each row's value, such as its coefficient, in its pair with each other class."""
    table = np.zeros((n_classes - 1, n_rows))
    rows, y, _ = map(np.concatenate, zip(*problems, strict=True))
    first, second = (np.repeat(side, [len(p.rows) for p in problems]) for side in pairs(n_classes))
    own = [each[: len(problem.rows)] for problem, each in zip(problems, values, strict=True)]
    table[np.where(y > 0, second - 1, first), rows] = np.concatenate(own)
    return table


def unpack(table: Float[np.ndarray, "c-1 s"], counts: Int[np.ndarray, " c"]) -> Any:
    """A packed table with a column per pair, given each class's rows. With many it is sparse."""
    if len(table) == 1:
        return table.T
    n_classes, (first, second) = len(counts), pairs(len(counts))
    columns = np.zeros((n_classes, n_classes - 1), np.int32)
    columns[first, second - 1] = columns[second, first] = np.arange(len(first))
    starts = (n_classes - 1) * np.arange(table.shape[1] + 1)
    entries = table.T.ravel(), np.repeat(columns, counts, axis=0).ravel(), starts
    return scipy.sparse.csr_array(entries, (table.shape[1], len(first)))


def votes(values: Float[np.ndarray, "m k"], n_classes: int) -> Float[np.ndarray, "m c"]:
    """The number of pairs that each class wins."""
    wins, counts = values.T > 0, np.zeros((n_classes, len(values)))
    # The pairs of one class with all later ones are consecutive columns.
    for first, own in enumerate(np.split(wins, np.cumsum(np.arange(n_classes - 1, 1, -1)))):
        counts[first] += own.sum(axis=0, dtype=np.int32)
        counts[first + 1 :] += ~own
    return counts.T


def scores(values: Float[np.ndarray, "m k"], n_classes: int) -> Float[np.ndarray, "m c"]:
    """Votes, plus the summed values squeezed into (−⅓, ⅓) so that they only break ties."""
    confidence = values @ _signs(n_classes)
    return votes(values, n_classes) + confidence / (3 * (np.abs(confidence) + 1))


def _signs(n_classes: int) -> Any:
    """A sparse matrix with a row per pair: 1 for its first class, and −1 for its second."""
    identity = scipy.sparse.eye_array(n_classes, format="csr")
    first, second = pairs(n_classes)
    return identity[first] - identity[second]
