"""Probabilities from decision values: a sigmoid for each pair of classes, then their coupling.

The sigmoid is Platt's (1999), `1 / (1 + exp(A·value + B))`. The coupling is the second method of
Wu, Lin and Weng (2004).
"""

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jaxkern.estimators.inputs import Training
from jaxkern.estimators.one_vs_one import pairs
from jaxkern.machines.machine import Fit, Machine
from jaxkern.solver.state import Status
from jaxkern.tuning.calibration import fit_logits, smoothed_targets
from jaxkern.tuning.copies import Observations
from jaxkern.tuning.folds import FoldPieces, assign_folds

_FOLDS = 5
# No pair is ever certain, which keeps the coupling regular and every logarithm finite.
_LEAST = 1e-12


def calibrate(
    machine: Machine,
    training: Training,
    fits: list[Fit],
    observations: Observations,
    seed: int,
) -> Float[np.ndarray, "2 k"]:
    """`A` and `B` for each problem, from the held-out values of refits that start from `fits`."""
    pieces = assign_folds(observations, training.y, min(_FOLDS, len(observations)), seed)
    held_out, tasks = [], []
    for k, (problem, fit) in enumerate(zip(training.problems, fits, strict=True)):
        places = np.full(len(training.y), -1)
        places[problem.rows] = np.arange(len(problem.rows))
        own = FoldPieces(*(part[places[pieces.rows] >= 0] for part in pieces))
        rows = places[own.rows]
        values, weights = fit.values[rows], problem.weights[rows] * own.shares
        held_out.append((values, problem.y[rows], weights, own.counts))
        for fold in np.unique(own.folds):
            tested = own.folds == fold
            left = np.bincount(rows[~tested], weights[~tested], len(problem.rows))
            # If training would lack a class, the fold's rows keep the full fit's values.
            if len(np.unique(problem.y[left > 0])) > 1:
                # The same total weight gives values on the scale of the full fit's.
                refit = problem._replace(weights=left * (problem.weights.sum() / left.sum()))
                tasks.append((k, refit, tested, rows[tested]))
    problems, inits = [task[1] for task in tasks], [fits[task[0]] for task in tasks]
    refits = machine.train(training.matrix, problems, training.options, inits)
    for (k, _, tested, rows), fit in zip(tasks, refits, strict=True):
        if fit.status < Status.NOT_FINITE:
            held_out[k][0][tested] = fit.values[rows]
    return np.transpose([sigmoid(*each) for each in held_out]).copy()


def sigmoid(
    values: Float[np.ndarray, " n"],
    y: Float[np.ndarray, " n"],
    weights: Float[np.ndarray, " n"],
    counts: Float[np.ndarray, " n"] | None = None,
) -> tuple[float, float]:
    """The most likely `A` and `B`. `A` is negative, so a larger value never speaks against +1.

    Args:
        counts: The observations that each value stands for. None means one.
    """
    targets = smoothed_targets(y, weights, counts)
    share, centre, spread = weights / weights.sum(), values.mean(), values.std()
    spread = spread if spread > 1e-12 * abs(centre) else 1.0
    standard, both = (values - centre) / spread, np.column_stack([1 - targets, targets])
    (slope,), (offset,) = fit_logits(
        standard[None, :, None], share[:, None] * both, np.ones(1), least=1e-6
    )
    return -slope / spread, slope * centre / spread - offset


def probabilities(
    values: Float[np.ndarray, "m k"],
    A: Float[np.ndarray, " k"],
    B: Float[np.ndarray, " k"],
    n_classes: int,
) -> Float[np.ndarray, "m c"]:
    """The class probabilities that agree best with those of the pairs."""
    logits = A * values + B
    wins, losses = (expit(side).clip(_LEAST, 1 - _LEAST) for side in (-logits, logits))
    if n_classes == 2:
        return np.hstack([wins, losses])
    step = max(1, 2**22 // n_classes**2)
    parts = [slice(start, start + step) for start in range(0, len(values), step)]
    return np.concatenate([_couple(wins[part], losses[part], n_classes) for part in parts])


def _couple(wins: np.ndarray, losses: np.ndarray, n_classes: int) -> Float[np.ndarray, "m c"]:
    """Minimises the sum over pairs of `(loss·p[first] − win·p[second])²`, where `Σp = 1`."""
    first, second = pairs(n_classes)
    beats = np.zeros((len(wins), n_classes, n_classes))
    beats[:, first, second], beats[:, second, first] = wins, losses
    # Adding one to every entry changes the objective by a constant, and makes it definite.
    system = 1 - beats * beats.transpose(0, 2, 1)
    system[:, range(n_classes), range(n_classes)] += np.sum(beats**2, axis=1)
    found = np.linalg.solve(system, np.ones(n_classes)).clip(_LEAST)
    return found / found.sum(axis=1, keepdims=True)
