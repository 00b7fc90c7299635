"""Parameters as real numbers without limits, on which any optimiser can descend."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import Value
from jaxkern.kernels.gram import require_kernel
from jaxkern.kernels.initialize import initialize
from jaxkern.kernels.parameters import Parameter, describe, spread_shared, substitute
from jaxkern.kernels.points import is_hidden

# The logit's slope vanishes at a bound, so a start is kept this share of the range inside.
_INSIDE = 0.01


def unconstrain(
    kernel: Kernel, X: ArrayLike | None = None
) -> tuple[dict[str, Array], Callable[[Mapping[str, ArrayLike]], Kernel]]:
    """A kernel's parameters as real numbers by name, and the function that rebuilds the kernel.

    Whatever an optimiser does to the numbers, every marker holds in the rebuilt kernel. They are
    the coordinates in which `GradientSearchCV` descends: the logarithm of a positive value, a logit
    between bounds, and any other value over its root mean square. A `Fixed` value is left out, and
    so is a zero that keeps its sign, such as the `c` of `Linear()`. A value on a bound would have
    no gradient, so it starts 1 % of the range inside.

    Args:
        X: The rows from which to set any length that is left out.

    Examples:
        >>> import jaxkern as jk
        >>> free, rebuild = jk.unconstrain(jk.Fixed(3.0) * jk.Gaussian(jk.Bounded(2.0, 1.0, 2.5)))
        >>> list(free)
        ['sigma']
        >>> jk.parameters(rebuild({"sigma": -1000.0}))
        {'weight': 3.0, 'sigma': 1.0}
    """
    require_kernel(kernel)
    kernel = spread_shared(kernel if X is None else initialize(kernel, X))
    axes = {}
    for name, found in describe(kernel).items():
        if found.value is None or is_hidden(found.value):
            raise ValueError(
                f"unconstrain needs a known value for {name}. Call it outside jit, and pass X if "
                "the kernel leaves lengths to the data."
            )
        if is_tuned(found):
            axes[name] = Coordinates(found)

    def rebuild(free: Mapping[str, ArrayLike]) -> Kernel:
        values = {}
        for name, axis in axes.items():
            numbers = jnp.asarray(free[name])
            if axis.parameter.domain.keeps_sign:
                # The exponential must not reach zero or infinity.
                limit = 0.9 * float(np.log(jnp.finfo(numbers.dtype).max)) / axis.rate
                numbers = numbers.clip(-limit, limit)
            values[name] = axis.decode(numbers)[0]
        return substitute(kernel, values)

    return {name: jnp.asarray(axis.encode(axis.start)) for name, axis in axes.items()}, rebuild


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """One parameter's coordinates: logarithms, logits between two bounds, or scaled values."""

    parameter: Parameter

    @property
    def start(self) -> np.ndarray:
        return np.asarray(self.parameter.value, float)

    @property
    def rate(self) -> float:
        """d log(value) / d coordinate. Any length, `sigma` or `gamma`, moves as log(length²)."""
        return abs(self.parameter.declaration.power) / 2 or 1.0

    def encode(self, value: ArrayLike) -> np.ndarray:
        domain, value = self.parameter.domain, np.broadcast_to(value, self.start.shape)
        if domain.keeps_sign:
            return np.log(np.abs(np.where(value == 0, 1, value))) / self.rate
        if np.isinf(domain.upper):
            return value / self._unit()
        lower, upper, value = map(self._warp, (domain.lower, domain.upper, value))
        share = np.clip((value - lower) / (upper - lower), _INSIDE, 1 - _INSIDE)
        return np.log(share / (1 - share))

    def decode(self, coordinates: np.ndarray | Array) -> tuple[Value, Value]:
        """The value, and its derivative in the coordinates. They are NumPy's arrays or JAX's."""
        xp: Any = jnp if isinstance(coordinates, jax.Array) else np
        domain, coordinates = self.parameter.domain, xp.reshape(coordinates, self.start.shape)
        if domain.keeps_sign:
            value = np.sign(self.start).astype(coordinates.dtype) * xp.exp(self.rate * coordinates)
            return value, self.rate * value
        if np.isinf(domain.upper):
            return coordinates * self._unit(), np.full(self.start.shape, self._unit())
        lower, upper = float(self._warp(domain.lower)), float(self._warp(domain.upper))
        share = (1 + xp.tanh(coordinates / 2)) / 2
        value, slope = lower + share * (upper - lower), share * (1 - share) * (upper - lower)
        if domain.lower > 0:
            value, slope = xp.exp(value), xp.exp(value) * slope
        return xp.clip(value, domain.lower, domain.upper), slope

    def _warp(self, value: Value) -> Value:
        """Positive bounds may span decades, so the logit is taken between their logarithms."""
        return np.log(value) if self.parameter.domain.lower > 0 else value

    def _unit(self) -> float:
        return float(np.sqrt(np.mean(self.start**2))) or 1.0


def is_tuned(parameter: Parameter) -> bool:
    """Whether tuning can move it: on a logarithmic scale, zero and infinity cannot move."""
    value = np.asarray(parameter.value, float)
    stuck = parameter.domain.keeps_sign and not (np.any(value) and np.isfinite(value).all())
    return bool(value.size) and not (parameter.mark.fixed or stuck)
