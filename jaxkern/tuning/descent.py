"""L-BFGS with backtracking, in NumPy.

`optax.lbfgs` traces the loss inside its line search, which rules out warm starts, and importing
and compiling it takes longer than tuning a small table.
"""

import collections
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jaxkern.tuning.prior import Prior
from jaxkern.tuning.run import Evaluation, Run

# The most that a coordinate moves in one step: a factor of 7.4.
_LONGEST_STEP = 2.0
# Curvatures per row. The first step, down the gradient, meets that across a valley. Later ones
# assume that along its floor, so a direction which is not yet explored gets a long step.
_STEEP, _FLAT = 0.04, 0.003
# Evaluations in a row that gain less than the tolerance, before descent stops.
_PATIENCE = 3


class LBFGS:
    """Descends the loss plus a prior, until steps gain less than `tol` nats per row.

    It remembers the curvature of the loss per row, apart from the prior's. So what it learned
    still serves when the prior changes, or when a subsample gives way to all rows.
    """

    def __init__(self, tol: float) -> None:
        self.tol = tol
        self._pairs: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(maxlen=20)

    def __call__(
        self, run: Run, prior: Prior, current: Evaluation, curvature: np.ndarray | None = None
    ) -> Evaluation:
        """The point where it stops. `curvature` is a guess at the loss's in each coordinate."""
        count, idle, reach = run.criterion.count, 0, _LONGEST_STEP
        tol, gain, first = self.tol * count, np.inf, curvature is None and not self._pairs
        if curvature is None:
            curvature = count * _flat(prior)

        def value(found: Evaluation) -> float:
            return found.measure.nats + prior.penalty(found.point)

        while True:
            gradient = run.gradient(current) + prior.gradient(current.point)
            if not np.isfinite(gradient).all():
                return current
            pairs = [
                (s, count * y + prior.gradient(prior.centre + s))
                for s, y in self._pairs
                if not s[~prior.free].any()
            ]
            step = -_inverse_hessian_times(gradient, pairs, lambda v: prior.step(v, curvature))
            promised = -(step @ gradient) / 2
            if promised <= tol / 100 or (promised < tol / 2 and gain < 4 * tol):
                return current
            if first:
                reach, first = np.clip(np.abs(step).max() * _FLAT / _STEEP, 0.5, 1.5), False
            step *= min(1.0, reach / np.abs(step).max())
            reach = min(3 * reach, _LONGEST_STEP)
            while True:
                trial, slope = run.evaluate(current.point + step, current), step @ gradient
                gain = value(current) - value(trial)
                idle = 0 if gain > tol else idle + (not trial.failed)
                if gain > 0:
                    break
                # The lowest point of the parabola through both values, kept from collapsing.
                step = step * np.clip(slope / (2 * (slope + gain)), 0.15, 0.5)
                reach = max(2 * np.abs(step).max(), _LONGEST_STEP / 4)
                if idle >= _PATIENCE or -(step @ gradient) <= max(tol / 2, 1e-9):
                    return current
            if idle >= _PATIENCE:
                return trial
            self._pairs.append((step, (run.gradient(trial) - run.gradient(current)) / count))
            current = trial


def _flat(prior: Prior) -> Float[np.ndarray, " p"]:
    """`_FLAT` for each coordinate, and for the mean of each group."""
    found = np.full(len(prior.centre), _FLAT)
    for where, _ in prior.groups:
        found[where] /= len(found[where])
    return found


def _inverse_hessian_times(
    vector: np.ndarray,
    pairs: list[tuple[np.ndarray, np.ndarray]],
    initial: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """The two-loop recursion, over pairs of a step `s` and the change `y` in the gradient."""
    # A kink or a concave stretch gives a pair that no convex model fits.
    pairs = [(s, y) for s, y in pairs if s @ y > 0]
    shares = []
    for s, y in reversed(pairs):
        shares.append(s @ vector / (s @ y))
        vector = vector - shares[-1] * y
    vector = initial(vector)
    for s, y in pairs:
        vector = vector + (shares.pop() - y @ vector / (s @ y)) * s
    return vector
