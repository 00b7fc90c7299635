"""Kernels on fingerprints, counts and histograms. `a` and `b` are a feature of two points."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel, Points, ScaledInput, Validity
from jaxkern.kernels.distance import inner
from jaxkern.kernels.domains import Value
from jaxkern.kernels.parameters import length


def ratio(shared: Array, total: Array) -> Array:
    """`shared / total`. 0 / 0 is taken as 1, since two empty points are identical."""
    return jnp.where(total > 0, shared / jnp.where(total > 0, total, 1), 1)


class Tanimoto(Kernel):
    """`x·z / (x·x + z·z − x·z)`. On bits it is Jaccard's index (Ralaivola and others, 2005).

    Examples:
        >>> import jaxkern as jk
        >>> float(jk.Tanimoto()([1, 1, 0, 1], [0, 1, 1, 1]))
        0.5
    """

    declared: ClassVar[Validity] = Validity.PSD

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return ratio(jnp.sum(x * z), jnp.sum(x * x + z * z - x * z))

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        return X, jnp.sum(X**2, axis=1)

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        shared = inner(A[0], B[0])
        return ratio(shared, A[1][:, None] + B[1][None, :] - shared)


class OnCounts(Kernel):
    """A kernel on features that are not negative."""

    declared: ClassVar[Validity] = Validity.PSD

    def check_points(self, X: Float[np.ndarray, "n d"]) -> None:
        if X.min(initial=0) < 0:
            raise ValueError(
                f"X contains negative values, and {type(self).__name__} is for counts and "
                "histograms. Scale the features without centring them."
            )


class Intersection(OnCounts):
    """`Σ min(a, b)`: the overlap of two histograms (Swain and Ballard, 1991)."""

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.sum(jnp.minimum(x, z))


class MinMax(OnCounts):
    """`Σ min(a, b) / Σ max(a, b)`: `Tanimoto` for counts (Swamidass and others, 2005)."""

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        shared = jnp.sum(jnp.minimum(x, z))
        return ratio(shared, jnp.sum(x) + jnp.sum(z) - shared)


class ChiSquared(OnCounts, ScaledInput):
    """`exp(−gamma·Σ (a − b)² / (a + b))`, which is scikit-learn's `chi2_kernel`."""

    gamma: Value = length(power=-1)

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.exp(-chi_squared(self.rescale(x), self.rescale(z)))

    def spread(self, X: Float[Array, "n d"], share: Float[Array, " n"]) -> Float[Array, " d"]:
        # A feature adds about its variance over its mean to the distance.
        xp, mean = X.__array_namespace__(), (share[:, None] * X).sum(axis=0)
        each = super().spread(X, share) / xp.where(mean > 0, mean, 1)
        return each * each.sum()


def chi_squared(x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
    return jnp.sum((x - z) ** 2 / jnp.where(x + z > 0, x + z, 1))
