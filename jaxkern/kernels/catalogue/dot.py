"""Kernels that depend on the inner product alone."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.kernels.base import Points, ScaledInput, Validity, by_sign
from jaxkern.kernels.distance import inner
from jaxkern.kernels.domains import REAL, SIGNED, Value
from jaxkern.kernels.parameters import length, parameter, whole_number


class DotProduct(ScaledInput):
    """A scalar `profile` of the inner product in units of the kernel's length."""

    @abc.abstractmethod
    def profile(self, product: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """The kernel as an elementwise function of the scaled inner product."""

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.profile(jnp.sum(self.rescale(x) * self.rescale(z)))

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        return self.rescale(X)

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        return self.profile(inner(A, B))

    def spread(self, X: Float[Array, "n d"], share: Float[Array, " n"]) -> Float[Array, " d"]:
        # The mean square and not the variance, since an inner product is not shift invariant.
        return (share[:, None] * X**2).sum(axis=0)


class Linear(DotProduct):
    """`x·z + c`."""

    c: Value = parameter(0.0, domain=SIGNED, power=2)

    def profile(self, product: Array) -> Array:
        return product + self.c

    def validity(self, n_features: int) -> Validity:
        return by_sign(self, Validity.CONDITIONALLY_PSD)

    def remedy(self, n_features: int) -> str | None:
        return "Use Linear(c) with c ≥ 0."


class Polynomial(DotProduct):
    """`(scale·x·z + c)^degree`."""

    degree: int = eqx.field(static=True, default=3)
    scale: Value = length(power=-2)
    c: Value = parameter(1.0, domain=SIGNED)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "degree", whole_number("Polynomial's degree", self.degree))

    def profile(self, product: Array) -> Array:
        return (product + self.c) ** self.degree

    def validity(self, n_features: int) -> Validity:
        low = {0: Validity.PSD, 1: Validity.CONDITIONALLY_PSD}
        return by_sign(self, low.get(self.degree, Validity.INDEFINITE))

    def remedy(self, n_features: int) -> str | None:
        # LIBSVM fits a polynomial whatever the sign of c.
        return None


class Tanh(DotProduct):
    """`tanh(scale·x·z + c)`, which is indefinite in general."""

    scale: Value = length(power=-2)
    c: Value = parameter(-1.0, domain=REAL)
    declared: ClassVar[Validity] = Validity.INDEFINITE

    def profile(self, product: Array) -> Array:
        return jnp.tanh(product + self.c)
