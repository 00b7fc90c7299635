"""Fits with an infinite `C`, which must notice early that there may be no solution.

The dual is then unbounded. But any feasible `β` proves that a solution `f` has
`‖f‖ ≥ pᵀβ / √(βᵀKβ)`, and that bound grows long before the solver meets rounding.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxkern.kernels.base import Kernel
from jaxkern.machines.batch import Batch
from jaxkern.machines.machine import Trained
from jaxkern.machines.radius import rough_radius
from jaxkern.solver.host import Options
from jaxkern.solver.status import Status

# The narrowest margin that is sought, relative to the rows' radius in feature space. Its
# coefficients are near 1e12, at which float64 barely meets the default tolerance.
_NARROWEST = 1e-6
_FIRST_ROUNDS = 4


def train_hard(
    train: Callable[[Kernel, Batch, Options, Trained | None], Trained],
    kernel: Kernel,
    batch: Batch,
    options: Options,
    init: Trained | None,
    allowance: float = 0.0,
) -> Trained:
    """`train`, in stages. It ends with `Status.ROUNDING` once a solution is out of reach.

    `allowance` is how far apart the targets of two equal rows may be.
    """
    real = batch.weights > 0
    largest_norm = np.ptp(batch.y[real]) / (2 * _NARROWEST * rough_radius(kernel, batch))
    hopeless, rounds = _contradict(batch.X[real], batch.y[real], allowance), 0
    while True:
        stage = 0 if hopeless else min(max(_FIRST_ROUNDS, rounds), options.max_rounds - rounds)
        init = train(kernel, batch, dataclasses.replace(options, max_rounds=stage), init)
        rounds += init.rounds
        if init.status is not Status.MAX_ITER or rounds >= options.max_rounds:
            return init._replace(rounds=rounds)
        solution, dual = init.state
        gain, curvature = dual.linear @ solution.variables, init.coef @ solution.outputs
        if hopeless or gain > largest_norm * np.sqrt(max(curvature, 0)):
            return init._replace(rounds=rounds, status=Status.ROUNDING)


def _contradict(X: np.ndarray, y: np.ndarray, allowance: float) -> bool:
    """Whether equal rows have targets that are too far apart, which is the commonest cause."""
    group = np.unique(X, axis=0, return_inverse=True)[1].ravel()
    highest = np.full(len(y), -np.inf)
    np.maximum.at(highest, group, y)
    return bool((highest[group] - y > allowance * (1 + 1e-9)).any())
