"""The optimisers of a search: L-BFGS by default, or any of optax's."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Float

from jaxkern.tuning.objective import Evaluation, Objective
from jaxkern.tuning.prior import WIDTH, Prior

# The most that a coordinate moves in one step: a factor of 7.4.
_LONGEST_STEP = 2.0
# Typical curvatures of a loss per row, across a valley and along its floor. The first step assumes
# the first. Later ones assume the second, so a direction that is not yet explored gets a long step.
_STEEP, _FLAT = 0.04, 0.003
# Evaluations in a row that gain less than the tolerance, before descent stops.
_PATIENCE = 3
# A rejected step does not count among those if its predicted gain was this many times `tol`.
_MUCH = 30
# Steps of an optax optimiser that together gain less than the tolerance, before descent stops.
_OPTAX_PATIENCE = 15


class Optimizer(Protocol):
    """What the stages of a search ask of an optimiser."""

    def minimize(
        self,
        objective: Objective,
        prior: Prior,
        current: Evaluation,
        curvature: np.ndarray | None = None,
    ) -> Evaluation:
        """Descend the loss plus `prior` from `current`, and give the point where that ends.

        `curvature` is a guess at the loss's in each coordinate.
        """


class LBFGS:
    """L-BFGS (Liu and Nocedal, 1989) in a trust region, until steps gain under `tol` nats per row.

    It remembers the curvature of the loss per row, apart from the prior's. So what it learned
    still serves when the prior changes, or when a subsample gives way to all rows.
    docs/benchmarks.md compares it with SciPy's and optax's.
    """

    def __init__(self, tol: float) -> None:
        self.tol = tol
        self._curvature: np.ndarray | float = 0.0
        self._pairs: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(maxlen=20)

    def minimize(
        self,
        objective: Objective,
        prior: Prior,
        current: Evaluation,
        curvature: np.ndarray | None = None,
    ) -> Evaluation:
        count, idle, reach = objective.criterion.count, 0, _LONGEST_STEP
        tol, gain, limit = self.tol * count, np.inf, np.inf
        if curvature is not None:
            self._curvature = curvature / count

        def value(found: Evaluation) -> float:
            return found.measure.nats + prior.penalty(found.point)

        def slope(found: Evaluation) -> np.ndarray:
            return objective.gradient(found) + prior.gradient(found.point)

        while np.isfinite(gradient := slope(current)).all():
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
            trial = objective.evaluate(current.point + step, current)
            gain, before = value(current) - value(trial), current
            if gain > 0 and not np.isfinite(objective.gradient(trial)).all():
                # Descent could not go on from there, so it is a step too far.
                gain = 0.0
            if gain > 0:
                current, reach, limit = trial, min(3 * reach, _LONGEST_STEP), np.inf
            else:
                reach, limit = np.abs(step).max() / 2, promised / 2
            if not (trial.failed or objective.stop_reason):
                # A step that overshot although a large gain was predicted is no sign of a minimum.
                idle = 0 if gain > tol else idle + (gain > 0 or promised < _MUCH * tol)
                if idle >= _PATIENCE:
                    break
                self._learn(objective, before, trial, rejected=gain <= 0)
        return current

    def _learn(
        self, objective: Objective, start: Evaluation, end: Evaluation, rejected: bool
    ) -> None:
        """Store the step and its change in the gradient. A rejected step counts too."""
        s, y = end.point - start.point, objective.gradient(end) - objective.gradient(start)
        if rejected:
            # Beyond a steep rise the loss may be flat again, and the gradients miss it. Raise the
            # curvature to that of the parabola through the two values.
            bend = 2 * (end.measure.nats - start.measure.nats - s @ objective.gradient(start))
            along = np.maximum(_FLAT, self._curvature) * s
            y = y + max(bend - s @ y, 0) / (s @ along) * along
        # A concave stretch gives a pair that no convex model fits.
        if np.isfinite(y).all() and s @ y > 0:
            self._pairs.append((s, y / objective.criterion.count))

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


class Optax:
    """Descends the loss plus a prior, per row. A step whose fit fails is halved."""

    def __init__(self, optimizer: Any, tol: float) -> None:
        # Importing optax takes as long as tuning a small table does.
        import optax

        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(
                f"optimizer must be an optax optimiser such as optax.adam(0.2), not {optimizer!r}."
            )
        if not isinstance(optimizer, optax.GradientTransformation):
            optimizer = optax.GradientTransformation(optimizer.init, optimizer.update)
        self.optimizer, self.tol = optax.with_extra_args_support(optimizer), tol
        self._get = optax.tree.get
        position = np.ones(2)
        try:
            state = self.optimizer.init(position)
            self._update(position, state, position, 1.0, lambda at: at @ at / 2)
        except (AttributeError, TypeError, ValueError) as error:
            raise TypeError(
                "optimizer must be able to update a plain vector from its gradient and its loss. "
                "Those that need more, such as optax.lookahead, cannot tune a search: use one such "
                f"as optax.adam(0.2), or write your own loop over jaxkern.cv_loss. ({error})"
            ) from error

    def _update(
        self, gradient: np.ndarray, state: Any, position: np.ndarray, value: float, function: Any
    ) -> tuple[np.ndarray, Any]:
        # Without jit, a line search calls the loss with numbers and not with tracers. optax's own
        # arithmetic mixes dtypes.
        with jax.disable_jit(), jax.numpy_dtype_promotion("standard"):
            step, state = self.optimizer.update(
                gradient, state, position, value=value, grad=gradient, value_fn=function
            )
        return np.asarray(step), state

    def minimize(
        self,
        objective: Objective,
        prior: Prior,
        current: Evaluation,
        curvature: np.ndarray | None = None,
    ) -> Evaluation:
        count, origin = objective.criterion.count, current.point
        position, last = np.zeros(len(origin)), current

        # The optimiser moves freely, and this symmetric map ties and freezes what the prior does.
        def allowed(vector: np.ndarray) -> np.ndarray:
            vector = np.where(prior.free, vector, 0)
            for where, width in prior.groups:
                mean = vector[where].mean()
                vector[where] = mean + min(1, 3 * width / WIDTH) * (vector[where] - mean)
            return vector

        def visit(position: Any) -> Evaluation:
            nonlocal last
            point = origin + allowed(np.asarray(position))
            if not np.allclose(point, last.point, rtol=0, atol=1e-12):
                last = objective.evaluate(point, current)
            return last

        def value(found: Evaluation) -> float:
            return (found.measure.nats + prior.penalty(found.point)) / count

        def slope(found: Evaluation) -> np.ndarray:
            if found.failed:
                return np.zeros(len(origin))
            return allowed(objective.gradient(found) + prior.gradient(found.point)) / count

        function = _on_host(lambda at: value(visit(at)), lambda at: slope(visit(at)))
        state, best, mark, idle = self.optimizer.init(position), current, value(current), 0
        while (
            idle < _OPTAX_PATIENCE
            and np.isfinite(gradient := slope(current)).all()
            and gradient.any()
        ):
            step, state = self._update(gradient, state, position, value(current), function)
            # `optax.MultiSteps` stands still while it accumulates gradients.
            if self._get(state, "mini_step"):
                continue
            while visit(position + step).failed and idle < _OPTAX_PATIENCE:
                step, idle = step / 2, idle + 1
            position, current = position + step, last
            best = min(best, current, key=value)
            mark, idle = (value(best), 0) if value(best) < mark - self.tol else (mark, idle + 1)
        return best


def _on_host(value: Callable[[Any], float], slope: Callable[[Any], np.ndarray]) -> Any:
    """A differentiable function of concrete positions, whose own work is outside any trace."""

    @jax.custom_jvp
    def function(position: Any) -> jax.Array:
        with jax.disable_jit(False), jax.core.eval_context():
            found = value(position)
        return jax.numpy.asarray(found)

    @function.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        with jax.disable_jit(False), jax.core.eval_context():
            gradient = slope(primals[0])
        return function(primals[0]), tangents[0] @ gradient

    return function
