"""The kernel from which the automatic estimators start. docs/auto.md has the ablation behind it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.stats import rankdata
from sklearn.tree import DecisionTreeClassifier

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.catalogue.dot import Linear
from jaxkern.kernels.catalogue.radial import PoweredExponential
from jaxkern.kernels.catalogue.tabular import BINS, Tabular, quantile_knots
from jaxkern.kernels.catalogue.tokens import Hamming
from jaxkern.kernels.domains import Fixed
from jaxkern.machines.targets import subsample

# Wide tables get fewer ramps for each column, so that they have about this many in all.
_MOST_RAMPS = 512
# A column of more categories than this gets no indicator for each. `Hamming` compares its codes.
_MOST_INDICATORS = 128
# Classes get a second term from this many rows.
_MANY = 2048
# The tree for thresholds: its rows and leaves, and the most entropy that a sharp split leaves.
_TREE_ROWS, _LEAVES, _SHARP = 5120, 32, 0.5


def starting_kernel(
    X: Float[np.ndarray, "n d"],
    labels: np.ndarray | None,
    categorical: tuple[int, ...],
    counts: Float[np.ndarray, " n"],
    one_term: bool = False,
) -> Kernel:
    """The kernel that the recipe tunes, with its knots from these rows of so many observations.

    Each class has an equal say in the knots, so a rare one gets ramps where its rows lie. A second
    term has lengths of its own, for what varies over short distances. A label holds less
    information than a number does, so a classifier gains from that term only if the rows are many.
    """
    bins = int(np.clip(_MOST_RAMPS // max(X.shape[1] - len(categorical), 1), 1, BINS))
    knots = quantile_knots(X, bins, categorical, None if labels is None else _balanced(labels))
    if labels is not None:
        for j, pair in thresholds(X, labels, categorical):
            knots[j] = np.union1d(knots[j], pair.clip(knots[j][0], knots[j][-1]))
    compared = []
    for j in categorical:
        codes, which = np.unique(X[:, j], return_inverse=True)
        recurring = codes[np.bincount(which, np.maximum(counts, 1)) > 1]
        knots[j] = recurring if 0 < len(recurring) <= _MOST_INDICATORS else codes[:1] - 1
        compared += [j] * (len(recurring) > _MOST_INDICATORS)

    def term(exponent: Any, knots: list[np.ndarray], height: float | None = None) -> Kernel:
        profile = PoweredExponential(Fixed(1.0), exponent, rounding=0.01)
        kernel = Tabular(profile, height=height, knots=knots, categorical=categorical)
        return kernel * Hamming().on(compared) if compared else kernel

    if one_term or (labels is not None and len(X) <= _MANY):
        return term(1.5, knots)
    ends = [own if j in categorical else own[[0, -1]] for j, own in enumerate(knots)]
    return Fixed(1.0) * term(1.5, knots) + term(Fixed(1.0), ends, height=0.0)


def sparse_kernel() -> Kernel:
    """For a wide sparse matrix, a kernel that needs only the inner products of its rows."""
    return Fixed(1.0) * PoweredExponential(rounding=0.01) + Linear()


def _balanced(labels: np.ndarray) -> Float[np.ndarray, " n"]:
    return 1 / np.bincount(labels)[labels]


def thresholds(
    X: Float[np.ndarray, "n d"], labels: np.ndarray, categorical: tuple[int, ...]
) -> Iterator[tuple[int, np.ndarray]]:
    """Where the class changes sharply: a column, and its two values on either side of the change.

    They are the splits of a small tree that remove most of their node's entropy, and more bits than
    it takes to name a split. Weaker ones would fit noise that the evidence then takes for signal.
    """
    if not (numeric := [j for j in range(X.shape[1]) if j not in categorical]):
        return
    rows = subsample(labels, _TREE_ROWS, classifies=True)
    # The tree works in float32, in which ranks stay apart.
    ranks = rankdata(X[np.ix_(rows, numeric)], "dense", axis=0)
    price = math.log2(ranks.size) / len(rows)
    grower = DecisionTreeClassifier(
        criterion="entropy", max_leaf_nodes=_LEAVES, min_impurity_decrease=price, random_state=0
    )
    tree = grower.fit(ranks, labels[rows]).tree_
    bits = tree.impurity * tree.n_node_samples
    left = bits[tree.children_left] + bits[tree.children_right]
    for node in np.flatnonzero((tree.feature >= 0) & (left < _SHARP * bits)):
        j, below = numeric[tree.feature[node]], int(tree.threshold[node])
        yield j, np.unique(X[rows, j])[below - 1 : below + 1]
