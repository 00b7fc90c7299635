"""Where the target jumps along a numeric column, which ramps between quantiles would blur.

The candidates are the splits of a decision tree, and point masses, such as a code of zero among
amounts. Only those with strong evidence are kept. Weaker ones would fit noise, which the search
then takes for signal.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.stats import rankdata
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from jaxkern.kernels.catalogue.table import step_values
from jaxkern.machines.targets import subsample

# The rows that are examined are a quarter of all, within these bounds.
_ROWS = 5120, 2**17
# The tree has a leaf for so many rows. The table gets at most `_MOST` jumps.
_ROWS_PER_LEAF, _MOST = 160, 32
# A split of classes is sharp if it leaves at most this share of its node's entropy.
_SHARP = 0.5
# A point mass has this share of the rows, and this many times those of either neighbouring value.
_MASS, _CONTRAST = 0.01, 5
# Its indicator allows this relative error, which covers a value that has passed through float32.
_TOLERANCE = 1e-6


class Jump(NamedTuple):
    """A step of a `TableKernel`: a ramp across a threshold, or the indicator of a point mass."""

    column: int
    start: float
    end: float


def find_jumps(
    X: Float[np.ndarray, "n d"], y: np.ndarray, classifies: bool, knots: Mapping[int, np.ndarray]
) -> list[Jump]:
    """Those in the columns that have `knots`, the most evident first."""
    if not knots:
        return []
    rows = subsample(y, int(np.clip(len(y) // 4, *_ROWS)), classifies)
    X, y, found = X[rows], y[rows], dict[Jump, float]()
    targets = np.eye(y.max() + 1)[y] if classifies else y[:, None]

    def test(jump: Jump, among: np.ndarray) -> None:
        x = X[among, jump.column]
        stepped = step_values(x[:, None], np.array([[0], [jump.start], [jump.end]]))[:, 0]
        # Bonferroni's correction: of so many normal scores, the largest has about this square.
        by_chance = 2 * math.log(len(x) * len(knots))
        excess = _score(x, knots[jump.column], stepped, targets[among]) - by_chance
        if excess > found.get(jump, 0):
            found[jump] = excess

    for jump, among, is_sharp in _splits(X, y, classifies, list(knots)):
        if is_sharp:
            found[jump] = math.inf
        else:
            test(jump, among)
    for column in knots:
        for ends in _point_masses(X[:, column]):
            test(Jump(column, *ends), np.arange(len(X)))
    return sorted(found, key=found.__getitem__, reverse=True)[:_MOST]


def _splits(
    X: Float[np.ndarray, "n d"], y: np.ndarray, classifies: bool, columns: list[int]
) -> Iterator[tuple[Jump, np.ndarray, bool]]:
    """Each split of a small tree, the rows of its node, and whether it separates classes sharply.

    A sharp split needs no test, which the few rows of a rare class could not pass.
    """
    # The tree works in float32, in which ranks stay apart.
    ranks = rankdata(X[:, columns], "dense", axis=0)
    settings = {"max_leaf_nodes": max(len(X), _ROWS[0]) // _ROWS_PER_LEAF, "random_state": 0}
    if classifies:
        # A split must save more bits than it takes to name it.
        price = math.log2(ranks.size) / len(X)
        grower = DecisionTreeClassifier(
            criterion="entropy", min_impurity_decrease=price, **settings
        )
    else:
        grower = DecisionTreeRegressor(**settings)
    tree, paths = grower.fit(ranks, y).tree_, grower.decision_path(ranks).T.tocsr()
    totals = tree.impurity * tree.n_node_samples
    left = totals[tree.children_left] + totals[tree.children_right]
    values = {k: np.unique(X[:, columns[k]]) for k in set(tree.feature[tree.feature >= 0])}
    for node in np.flatnonzero(tree.feature >= 0):
        k, below = tree.feature[node], int(tree.threshold[node])
        jump = Jump(columns[k], *values[k][below - 1 : below + 1])
        yield jump, paths[[node]].indices, classifies and left[node] < _SHARP * totals[node]


def _point_masses(x: Float[np.ndarray, " n"]) -> Iterator[tuple[float, float]]:
    """The start and the end of a step that sets each apart."""
    values, counts = np.unique(x, return_counts=True)
    around = np.pad(counts, 1)
    stands_out = counts > _CONTRAST * (1 + np.maximum(around[2:], around[:-2]))
    for k in np.flatnonzero(stands_out & (counts > _MASS * len(x)) & (counts < len(x))):
        near = values[max(k - 1, 0) : k + 2]
        if len(near) == 2:
            # At an end of the range it is a ramp, so that values beyond count as that end.
            yield near[0], near[1]
        else:
            gap = np.diff(near).min()
            margin = min(gap / 2, _TOLERANCE * (abs(values[k]) + gap))
            yield values[k] + margin, values[k] - margin


def _score(
    x: Float[np.ndarray, " n"],
    knots: Float[np.ndarray, " b"],
    stepped: Float[np.ndarray, " n"],
    targets: Float[np.ndarray, "n k"],
) -> float:
    """The largest squared score statistic for adding a step to a regression on a column's ramps.

    Its variance is White's (1980), so neither unequal noise nor one outlier makes it large.
    """
    ramps = step_values(x[:, None], np.array([0 * knots[1:], knots[:-1], knots[1:]]))
    design, both = np.column_stack([np.ones(len(x)), ramps]), np.column_stack([stepped, targets])
    residuals = both - design @ np.linalg.lstsq(design.T @ design, design.T @ both, 1e-10)[0]
    # What the ramps explain exactly leaves rounding errors.
    residuals[np.abs(residuals) < 1e-6] = 0
    products = residuals[:, :1] * residuals[:, 1:]
    return float(np.max(products.sum(axis=0) ** 2 / np.sum(products**2, axis=0).clip(1e-300)))
