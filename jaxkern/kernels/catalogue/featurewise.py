"""Kernels that compare two points feature by feature. `a` and `b` are one feature's values."""

import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel, Points, ScaledInput, Validity
from jaxkern.kernels.distance import Centred, fold, squared_distances, sum_over_differences
from jaxkern.kernels.domains import Value
from jaxkern.kernels.parameters import length, parameter, whole_number


class ANOVA(ScaledInput):
    """`(Σ exp(−gamma·(a − b)²))^degree`, which models interactions of up to `degree` features."""

    gamma: Value = length(power=-2)
    degree: int = eqx.field(static=True, default=2)
    declared: ClassVar[Validity] = Validity.PSD

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "degree", whole_number("ANOVA's degree", self.degree, 1))

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.sum(jnp.exp(-(self.rescale(x - z) ** 2))) ** self.degree

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Centred:
        return Centred.of(self.rescale(X - origin[None, :]), X)

    def block(self, A: Centred, B: Centred) -> Float[Array, "a b"]:
        total = sum_over_differences(lambda u: jnp.exp(-(u**2)), A, B, self.factors(A.rows))
        return total**self.degree

    def spread(self, X: Float[Array, "n d"], share: Float[Array, " n"]) -> Float[Array, " d"]:
        # Each Gaussian sees one feature, not the sum over all.
        return super().spread(X, share) / X.shape[1]


class Spline(Kernel):
    """`Π (1 + ab + [ab > 0]·(M·m²/2 − m³/6))`, with `m ≤ M` the magnitudes of `a` and `b`.

    It is the cubic spline kernel, mirrored at zero so that it stays PSD on negative inputs.
    """

    declared: ClassVar[Validity] = Validity.PSD

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.prod(_spline(x, z))

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        return fold(lambda total, a, b: total * _spline(a, b), 1, A, B)


def _spline(a: Array, b: Array) -> Array:
    # `minimum` would halve the derivative at a tie, and so get the second derivative wrong.
    first = jnp.abs(a) <= jnp.abs(b)
    small, large = jnp.abs(jnp.where(first, a, b)), jnp.abs(jnp.where(first, b, a))
    return 1 + a * b + jnp.where(a * b > 0, small**2 * (large / 2 - small / 6), 0)


class Periodic(ScaledInput):
    """`exp(−2·Σ sin²(π·(a − b)/period) / sigma²)`. Here `sigma` is a pure number, not a length.

    A search starts a period that is left out at the targets' strongest season. Without a search or
    a season it lies beyond the data's spread, where the kernel is close to a Gaussian.
    """

    sigma: Value = parameter(1.0, per_feature=True)
    period: Value = parameter(power=1, start=math.pi * math.sqrt(2))
    declared: ClassVar[Validity] = Validity.PSD

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        self.check_width("sigma", len(x))
        return jnp.exp(-2 * jnp.sum((jnp.sin(self._angle(x, z) / 2) / self.sigma) ** 2))

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Centred:
        # It is a Gaussian kernel on (sin θ, 1 − cos θ) for each feature's angle θ. Writing
        # 1 − cos θ as 2·sin²(θ/2) avoids cancellation when the period is long.
        self.check_width("sigma", X.shape[1])
        angle, sigma = self._angle(X, origin[None, :]), jnp.broadcast_to(self.sigma, X.shape)
        rows = jnp.hstack([jnp.sin(angle) / sigma, 2 * jnp.sin(angle / 2) ** 2 / sigma])
        return Centred.of(rows, X)

    def block(self, A: Centred, B: Centred) -> Float[Array, "a b"]:
        return jnp.exp(-0.5 * squared_distances(A, B, self._chords))

    def _chords(self, A: Centred, B: Centred) -> Float[Array, "a b"]:
        """The squared distances between prepared rows, as chords of the circle: nothing cancels."""
        if A.raw is None or B.raw is None:
            return fold(lambda total, a, b: total + (a - b) ** 2, 0, A.rows, B.rows)

        def add(total: Array, a: Array, b: Array, sigma: Array) -> Array:
            return total + (2 * jnp.sin(self._angle(a, b) / 2) / sigma) ** 2

        return fold(add, 0, A.raw, B.raw, jnp.broadcast_to(self.sigma, A.raw.shape[1:]))

    def _angle(self, a: Array, b: Array) -> Array:
        # The remainder is exact, and Knuth's two-sum finds what the subtraction rounds off. So the
        # phase is still right after many periods.
        offset = a - b
        kept = offset - a
        lost = lax.stop_gradient((a - (offset - kept)) - (b + kept))
        return (lax.rem(offset, self.period) + lost) * (2 * math.pi / self.period)
