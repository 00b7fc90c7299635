"""L-BFGS in a trust region, in NumPy.

`optax.lbfgs` traces the loss inside its line search, which rules out warm starts, and importing
and compiling it takes longer than tuning a small table.
"""

import collections
import dataclasses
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
_MUCH = 30


class LBFGS:
    """Descends the loss plus a prior, until steps gain less than `tol` nats per row.

    It remembers the curvature of the loss per row, apart from the prior's. So what it learned
    still serves when the prior changes, or when a subsample gives way to all rows.
    """

    def __init__(self, tol: float) -> None:
        self.tol = tol
        self._curvature: np.ndarray | float = 0.0
        self._pairs: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(maxlen=20)

    def __call__(
        self, run: Run, prior: Prior, current: Evaluation, curvature: np.ndarray | None = None
    ) -> Evaluation:
        """The point where it stops. `curvature` is a guess at the loss's in each coordinate."""
        count, idle, reach = run.criterion.count, 0, _LONGEST_STEP
        tol, gain, limit = self.tol * count, np.inf, np.inf
        if curvature is not None:
            self._curvature = curvature / count

        def value(found: Evaluation) -> float:
            return found.measure.nats + prior.penalty(found.point)

        while np.isfinite(gradient := run.gradient(current) + prior.gradient(current.point)).all():
            step = self._step(gradient, prior, count, 0.0)
            if not self._pairs and gain == np.inf:
                reach = np.clip(np.abs(step).max() * _FLAT / _STEEP, 0.5, 1.5)
            # Damping shortens a step in its flat directions, and leaves the steep ones theirs.
            damping = _FLAT * count / 4
            while np.abs(step).max() > reach:
                step, damping = self._step(gradient, prior, count, damping), 1.3 * damping
            promised = -(step @ gradient) / 2
            if promised > limit:
                # The last step may have failed in a steep direction, which damping spares.
                step, promised = step * (limit / promised), limit
            if promised <= max(tol / 100, 1e-9) or (promised < tol / 2 and gain < 4 * tol):
                break
            trial = run.evaluate(current.point + step, current)
            gain, before = value(current) - value(trial), current
            if gain > 0 and not np.isfinite(run.gradient(trial)).all():
                # Descent could not go on from there, so it is a step too far.
                gain = 0.0
            if gain > 0:
                current, reach, limit = trial, min(3 * reach, _LONGEST_STEP), np.inf
            else:
                reach, limit = np.abs(step).max() / 2, promised / 2
            if not trial.failed:
                # To overshoot where much is promised is no sign of a minimum.
                idle = 0 if gain > tol else idle + (gain > 0 or promised < _MUCH * tol)
                if idle >= _PATIENCE:
                    break
                self._learn(run, before, trial, rejected=gain <= 0)
        return current

    def _learn(self, run: Run, start: Evaluation, end: Evaluation, rejected: bool) -> None:
        """Note the curvature along a step. A rejected one shows where not to go, often a kink."""
        s, y = end.point - start.point, run.gradient(end) - run.gradient(start)
        if rejected:
            # Beyond a wall the loss may be flat again, so the values can say more than the slopes.
            bend = 2 * (end.measure.nats - start.measure.nats - s @ run.gradient(start))
            along = np.maximum(_FLAT, self._curvature) * s
            y = y + max(bend - s @ y, 0) / (s @ along) * along
        # A concave stretch gives a pair that no convex model fits.
        if np.isfinite(y).all() and s @ y > 0:
            self._pairs.append((s, y / run.criterion.count))

    def _step(self, gradient: np.ndarray, prior: Prior, count: int, damping: float) -> np.ndarray:
        """The step to the minimum of the quadratic model."""
        prior = dataclasses.replace(prior, damping=damping)
        curvature = count * np.maximum(_flat(prior), self._curvature)
        pairs = [
            (s, count * y + prior.gradient(prior.centre + s))
            for s, y in self._pairs
            if not s[~prior.free].any()
        ]
        return -_inverse_hessian_times(gradient, pairs, lambda v: prior.step(v, curvature))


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
    shares = []
    for s, y in reversed(pairs):
        shares.append(s @ vector / (s @ y))
        vector = vector - shares[-1] * y
    vector = initial(vector)
    for s, y in pairs:
        vector = vector + (shares.pop() - y @ vector / (s @ y)) * s
    return vector
