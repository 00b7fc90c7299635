"""Descent by an optax optimiser."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jaxkern.tuning.prior import WIDTH, Prior
from jaxkern.tuning.run import Evaluation, Run

# Steps that together gain less than the tolerance, before descent stops.
_PATIENCE = 15


class OptaxDescent:
    """Descends the loss plus a prior, per row. A step whose fit fails is halved."""

    def __init__(self, optimizer: optax.GradientTransformation, tol: float) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(
                f"optimizer must be an optax optimiser such as optax.adam(0.2), not {optimizer!r}."
            )
        if not isinstance(optimizer, optax.GradientTransformation):
            optimizer = optax.GradientTransformation(optimizer.init, optimizer.update)
        self.optimizer, self.tol = optax.with_extra_args_support(optimizer), tol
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

    def __call__(
        self, run: Run, prior: Prior, current: Evaluation, curvature: np.ndarray | None = None
    ) -> Evaluation:
        """The best point on its way."""
        count, origin = run.criterion.count, current.point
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
                last = run.evaluate(point, current)
            return last

        def value(found: Evaluation) -> float:
            return (found.measure.nats + prior.penalty(found.point)) / count

        def slope(found: Evaluation) -> np.ndarray:
            if found.failed:
                return np.zeros(len(origin))
            return allowed(run.gradient(found) + prior.gradient(found.point)) / count

        function = _on_host(lambda at: value(visit(at)), lambda at: slope(visit(at)))
        state, best, mark, idle = self.optimizer.init(position), current, value(current), 0
        while idle < _PATIENCE and np.isfinite(gradient := slope(current)).all() and gradient.any():
            step, state = self._update(gradient, state, position, value(current), function)
            # `optax.MultiSteps` stands still while it accumulates gradients.
            if optax.tree.get(state, "mini_step"):
                continue
            while visit(position + step).failed and idle < _PATIENCE:
                step, idle = step / 2, idle + 1
            position, current = position + step, last
            best = min(best, current, key=value)
            mark, idle = (value(best), 0) if value(best) < mark - self.tol else (mark, idle + 1)
        return best


def _on_host(value: Callable[[Any], float], slope: Callable[[Any], np.ndarray]) -> Any:
    """A differentiable function of concrete positions, whose own work is compiled as usual."""

    @jax.custom_jvp
    def function(position: Any) -> jax.Array:
        with jax.disable_jit(False):
            return jax.numpy.asarray(value(position))

    @function.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        with jax.disable_jit(False):
            gradient = slope(primals[0])
        return function(primals[0]), tangents[0] @ gradient

    return function
