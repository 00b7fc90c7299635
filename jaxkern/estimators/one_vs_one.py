"""Many classes from one machine per pair, in LIBSVM's order and layout.

Pairs run (0, 1), (0, 2), …, (1, 2), …, and a positive value speaks for the first of the pair.
"""

import numpy as np
from jaxtyping import Float, Int

from jaxkern.machines.batch import Problem


def pairs(n_classes: int) -> tuple[Int[np.ndarray, " k"], Int[np.ndarray, " k"]]:
    """The first and the second class of each pair."""
    first, second = np.triu_indices(n_classes, 1)
    return first, second


def pair_problems(
    labels: Int[np.ndarray, " n"], weights: Float[np.ndarray, " n"], n_classes: int
) -> list[Problem]:
    """One problem per pair, on its rows that have weight."""
    problems = []
    for first, second in zip(*pairs(n_classes), strict=True):
        rows = np.flatnonzero(((labels == first) | (labels == second)) & (weights > 0))
        problems.append(Problem(rows, np.where(labels[rows] == first, 1.0, -1.0), weights[rows]))
    return problems


def pack(
    n_rows: int, problems: list[Problem], values: list[np.ndarray], n_classes: int
) -> Float[np.ndarray, "c-1 n"]:
    """Each row's value, such as its coefficient, in its pair with each other class."""
    table = np.zeros((n_classes - 1, n_rows))
    for first, second, problem, each in zip(*pairs(n_classes), problems, values, strict=True):
        table[np.where(problem.y > 0, second - 1, first), problem.rows] = each[: len(problem.rows)]
    return table


def unpack_coefficients(
    table: Float[np.ndarray, "c-1 s"], counts: Int[np.ndarray, " c"]
) -> Float[np.ndarray, "s k"]:
    """One column of coefficients per pair, given the number of support vectors of each class."""
    ends = np.cumsum(counts)
    spans = [slice(end - count, end) for end, count in zip(ends, counts, strict=True)]
    coef = np.zeros((table.shape[1], len(counts) * (len(counts) - 1) // 2))
    for k, (first, second) in enumerate(zip(*pairs(len(counts)), strict=True)):
        coef[spans[first], k] = table[second - 1, spans[first]]
        coef[spans[second], k] = table[first, spans[second]]
    return coef


def votes(values: Float[np.ndarray, "m k"], n_classes: int) -> Float[np.ndarray, "m c"]:
    """The number of pairs that each class wins."""
    _, second = pairs(n_classes)
    return (values > 0) @ _signs(n_classes) + np.bincount(second, minlength=n_classes)


def scores(values: Float[np.ndarray, "m k"], n_classes: int) -> Float[np.ndarray, "m c"]:
    """Votes, plus the summed values squeezed into (−⅓, ⅓) so that they only break ties."""
    confidence = values @ _signs(n_classes)
    return votes(values, n_classes) + confidence / (3 * (np.abs(confidence) + 1))


def _signs(n_classes: int) -> Float[np.ndarray, "k c"]:
    first, second = pairs(n_classes)
    return np.eye(n_classes)[first] - np.eye(n_classes)[second]
