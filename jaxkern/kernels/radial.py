"""Kernels that depend on the distance alone.

`r` is the Euclidean distance between two points, and `u` is `r` in units of the kernel's length.
"""

import abc
import math
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.kernels.base import ScaledInput
from jaxkern.kernels.definiteness import Validity
from jaxkern.kernels.distance import Centred, by_differences, root, squared_distances
from jaxkern.kernels.fields import length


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

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.profile(jnp.sum(self.rescale(x - z) ** 2))

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Centred:
        rows = self.rescale(X - origin[None, :])
        return Centred(rows, jnp.sum(rows**2, axis=1))

    def block(self, A: Centred, B: Centred) -> Float[Array, "a b"]:
        return self.profile(by_differences(A, B) if self.kinked else squared_distances(A, B))


class Gaussian(Radial):
    """`exp(−r² / (2·sigma²))`."""

    sigma: Any = length(start=math.sqrt(0.5))
    declared: ClassVar[Validity] = Validity.PSD

    def profile(self, u2: Array) -> Array:
        return jnp.exp(-0.5 * u2)


class RBF(Radial):
    """`exp(−gamma·r²)`: the Gaussian as LIBSVM and scikit-learn write it."""

    gamma: Any = length(power=-2)
    declared: ClassVar[Validity] = Validity.PSD

    def profile(self, u2: Array) -> Array:
        return jnp.exp(-u2)


class Laplace(Radial):
    """`exp(−r / sigma)`."""

    sigma: Any = length()
    declared: ClassVar[Validity] = Validity.PSD
    kinked: ClassVar[bool] = True

    def profile(self, u2: Array) -> Array:
        return jnp.exp(-root(u2))
