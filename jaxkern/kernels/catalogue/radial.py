"""Kernels that depend on the distance alone.

`r` is the Euclidean distance between two points, and `u` is `r` in units of the kernel's length.
"""

import abc
import functools
import math
import numbers
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.kernels.base import ScaledInput, Validity
from jaxkern.kernels.distance import Centred, in_any, root, squared_distances, sum_over_differences
from jaxkern.kernels.domains import NON_NEGATIVE, Domain, Value
from jaxkern.kernels.parameters import length, parameter

EXPONENT = Domain("above 0 and at most 2", 0.0, 2.0, True)


class Radial(ScaledInput):
    """A scalar `profile` of the squared distance in units of the kernel's length.

    Attributes:
        kinked: Whether the profile has a kink at zero. A root magnifies the rounding error of a
            matrix product there, so such a kernel's distances come from differences.
    """

    kinked: ClassVar[bool] = False

    @abc.abstractmethod
    def profile(self, u2: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """The kernel as an elementwise function of `u²`."""

    def in_dimension(self, n_features: int) -> Self:
        """This kernel with defaults that depend on the dimension, such as `order`, filled in."""
        return self

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.in_dimension(len(x)).profile(jnp.sum(self.rescale(x - z) ** 2))

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Centred:
        return Centred.of(self.rescale(X - origin[None, :]), X)

    def block(self, A: Centred, B: Centred) -> Float[Array, "a b"]:
        u2 = self._by_differences(A, B) if self.kinked else self._by_product(A, B)
        return self.in_dimension(A.rows.shape[1]).profile(u2)

    def _by_product(self, A: Centred, B: Centred) -> Float[Array, "a b"]:
        return squared_distances(A, B, self._by_differences)

    def _by_differences(self, A: Centred, B: Centred) -> Float[Array, "a b"]:
        return sum_over_differences(jnp.square, A, B, self.factors(A.rows))


class Gaussian(Radial):
    """`exp(−r² / (2·sigma²))`."""

    sigma: Value = length(start=math.sqrt(0.5))
    declared: ClassVar[Validity] = Validity.PSD

    def profile(self, u2: Array) -> Array:
        return jnp.exp(-0.5 * u2)


class RBF(Radial):
    """`exp(−gamma·r²)`: the Gaussian as LIBSVM and scikit-learn write it."""

    gamma: Value = length(power=-2)
    declared: ClassVar[Validity] = Validity.PSD

    def profile(self, u2: Array) -> Array:
        return jnp.exp(-u2)


class Laplace(Radial):
    """`exp(−r / sigma)`."""

    sigma: Value = length()
    declared: ClassVar[Validity] = Validity.PSD
    kinked: ClassVar[bool] = True

    def profile(self, u2: Array) -> Array:
        return jnp.exp(-root(u2))


class LaplaceRBF(Radial):
    """`exp(−gamma·r)`: the Laplace kernel as kernlab writes it."""

    gamma: Value = length(power=-1)
    declared: ClassVar[Validity] = Validity.PSD
    kinked: ClassVar[bool] = True

    def profile(self, u2: Array) -> Array:
        return jnp.exp(-root(u2))


class Exponential(Radial):
    """`exp(−r / (2·sigma²))`: the Laplace kernel with the Gaussian's denominator."""

    sigma: Value = length(power=0.5, start=math.sqrt(0.5))
    declared: ClassVar[Validity] = Validity.PSD
    kinked: ClassVar[bool] = True

    def profile(self, u2: Array) -> Array:
        return jnp.exp(-0.5 * root(u2))


class PoweredExponential(Radial):
    """`exp(−u^exponent)`: the Laplace kernel at an exponent of 1, and a Gaussian at 2.

    The exponent is tuned, and decides how rough the model may be.

    Attributes:
        rounding: Rounds the kink at zero, by `(u² + rounding²)^(exponent/2) − rounding^exponent` in
            place of `u^exponent`. The kernel stays PSD. From about 0.01, distances can come from a
            matrix product, which with many features is several times as fast.
    """

    sigma: Value = length()
    exponent: Value = parameter(1.5, domain=EXPONENT)
    rounding: float = eqx.field(static=True, default=0.0)
    declared: ClassVar[Validity] = Validity.PSD

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.rounding, numbers.Real) or not 0 <= self.rounding <= 1:
            raise ValueError(f"rounding must be a number from 0 to 1, not {self.rounding!r}.")
        object.__setattr__(self, "rounding", float(self.rounding))

    @property
    def kinked(self) -> bool:  # type: ignore[override]
        return self.rounding < 0.01

    def profile(self, u2: Array) -> Array:
        return powered_exponential(u2, self.exponent, self.rounding)


def powered_exponential(u2: Array, exponent: Array, rounding: float) -> Array:
    """The profile of `PoweredExponential`."""
    if rounding:
        return jnp.exp(rounding**exponent - jnp.exp(exponent / 2 * jnp.log(u2 + rounding**2)))
    zero = u2 <= 0
    powers = jnp.exp(exponent / 2 * jnp.log(jnp.where(zero, 1, u2)))
    return jnp.exp(-jnp.where(zero, 0, powers))


class Matern(Radial):
    """`p(t)·exp(−t)` at `t = √(2·nu)·u`, with `p` = 1, 1 + t, 1 + t + t²/3 for nu = ½, 3/2, 5/2."""

    sigma: Value = length()
    nu: float = eqx.field(static=True, default=2.5)
    declared: ClassVar[Validity] = Validity.PSD

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.nu, numbers.Real) or self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(
                f"Matern's nu must be 0.5, 1.5 or 2.5, but it is {self.nu!r}. "
                "For a smoother kernel, use Gaussian()."
            )
        object.__setattr__(self, "nu", float(self.nu))

    @property
    def kinked(self) -> bool:  # type: ignore[override]
        return self.nu == 0.5

    def profile(self, u2: Array) -> Array:
        t2 = 2 * self.nu * u2
        return jnp.exp(-root(t2)) if self.kinked else _matern(self.nu, t2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matern(nu: float, t2: Array) -> Array:
    t = jnp.sqrt(t2)
    return (1 + t if nu == 1.5 else 1 + t + t2 / 3) * jnp.exp(-t)


@_matern.defjvp
def _matern_jvp(nu: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The derivative in t² is a multiple of the Matérn profile of order nu − 1. Differentiating
    # through the root would fail at zero, and so lose the curvature at duplicate rows.
    (t2,), (change,) = primals, tangents
    slope = -jnp.exp(-root(t2)) / 2 if nu == 1.5 else -_matern(1.5, t2) / 6
    return _matern(nu, t2), slope * change


class RationalQuadratic(Radial):
    """`c / (r² + c)`."""

    c: Value = length(power=2)
    declared: ClassVar[Validity] = Validity.PSD

    def profile(self, u2: Array) -> Array:
        return 1 / (1 + u2)


class InverseMultiquadric(Radial):
    """`1 / √(r² + c²)`."""

    c: Value = parameter(power=1)
    declared: ClassVar[Validity] = Validity.PSD

    def rescale(self, X: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        return X / self.c

    def profile(self, u2: Array) -> Array:
        return jax.lax.rsqrt(1 + u2) / self.c


class Multiquadric(Radial):
    """`−√(r² + c²)`. The minus sign makes it conditionally PSD, so that the dual is convex."""

    c: Value = parameter(domain=NON_NEGATIVE, power=1)
    declared: ClassVar[Validity] = Validity.CONDITIONALLY_PSD

    def rescale(self, X: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        return X / self._unit()

    def profile(self, u2: Array) -> Array:
        return -self._unit() * root(u2 + jnp.where(self.c > 0, 1.0, 0.0))

    def block(self, A: Centred, B: Centred) -> Float[Array, "a b"]:
        # With c = 0 the kernel is −r, which has a kink.
        kinked = in_any(self.c <= 0)
        return self.profile(jax.lax.cond(kinked, self._by_differences, self._by_product, A, B))

    def remedy(self, n_features: int) -> str | None:
        return "Use InverseMultiquadric()."

    def _unit(self) -> Float[Array, ""]:
        return jnp.where(self.c == 0, 1, self.c)
