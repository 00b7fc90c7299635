"""Radial kernels that are zero from the distance `sigma` on. `u` is the distance over `sigma`."""

import functools
import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Validity
from jaxkern.kernels.catalogue.radial import Radial
from jaxkern.kernels.distance import root
from jaxkern.kernels.domains import Value
from jaxkern.kernels.parameters import length, whole_number


class Compact(Radial):
    """A radial kernel whose `profile` is zero for `u ≥ 1`, which is all `sparse_gram` needs."""


class _Overlap(Compact):
    """The share of a ball of diameter `sigma` that lies in its copy around the other point.

    Being a convolution of the ball with itself, it is PSD up to the ball's dimension `dim`.
    """

    sigma: Value = length(start=2.0)
    dim: ClassVar[Any]
    kinked: ClassVar[bool] = True

    def profile(self, u2: Array) -> Array:
        # Outside the support, evaluate at zero, so that the unused branch has finite derivatives.
        outside = u2 >= 1
        return jnp.where(outside, 0, _overlap(self.dim, root(jnp.where(outside, 0, u2))))

    def spread(self, X: Float[Array, "n d"], share: Float[Array, " n"]) -> Float[Array, " d"]:
        # The overlap falls to a half within about 0.7/√dim of the diameter.
        return super().spread(X, share) * (self.in_dimension(X.shape[1]).dim + 1)

    def validity(self, n_features: int) -> Validity:
        valid = n_features <= self.in_dimension(n_features).dim
        return Validity.PSD if valid else Validity.INDEFINITE

    def remedy(self, n_features: int) -> str | None:
        special = {2: "Circular() or ", 3: "Spherical() or "}.get(n_features, "")
        return (
            f"Use {special}GCS(), which takes its dimension from the data, or choose at most "
            f"{self.dim} with .on([...])."
        )


class Triangular(_Overlap):
    """`1 − u` for `u < 1`. It is PSD on one feature."""

    dim: ClassVar[int] = 1


class Circular(_Overlap):
    """`(2/π)·(arccos u − u·√(1 − u²))` for `u < 1`. It is PSD on up to two features."""

    dim: ClassVar[int] = 2


class Spherical(_Overlap):
    """`1 − 3u/2 + u³/2` for `u < 1`. It is PSD on up to three features."""

    dim: ClassVar[int] = 3


class GCS(_Overlap):
    """The regularised incomplete beta function `I(1 − u²; (dim+1)/2, 1/2)` for `u < 1`.

    It is PSD on up to `dim` features. A `dim` left out is the number of features.
    """

    dim: int | None = eqx.field(static=True, default=None)  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim is not None:
            object.__setattr__(self, "dim", whole_number("GCS's dim", self.dim, 1, 100_000))

    def in_dimension(self, n_features: int) -> Self:
        return self.replace(dim=self.dim or n_features)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _overlap(dim: int, u: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`I(w; (dim+1)/2, 1/2)` at `w = 1 − u²`, for `0 ≤ u < 1`.

    From dimension `m − 2` to `m` it loses `u·w^((m−1)/2)·slope(m)/m`, so it is a finite sum that
    starts from `1 − u` in dimension one, or from `(2/π)·arccos u` in dimension zero.
    """
    if dim == 1:
        return 1 - u
    w = (1 - u) * (1 + u)
    dims = np.arange(2 + dim % 2, dim + 1, 2)
    series = jnp.polyval(jnp.asarray((_slopes(dim) / dims)[::-1], u.dtype), w)
    if dim % 2:
        return jnp.maximum(1 - u - u * w * series, 0)
    return jnp.maximum(jnp.arccos(u) / (math.pi / 2) - u * jnp.sqrt(w) * series, 0)


@_overlap.defjvp
def _overlap_jvp(dim: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The derivatives of the sum's terms are infinite at the edge, although their total is not.
    (u,), (change,) = primals, tangents
    if dim == 1:
        return _overlap(dim, u), -change
    w = jnp.maximum((1 - u) * (1 + u), jnp.finfo(u.dtype).eps)
    return _overlap(dim, u), -float(_slopes(dim)[-1]) * w ** ((dim - 1) / 2) * change


def _slopes(dim: int) -> Float[np.ndarray, " k"]:
    """The steepness at zero, `2 / B((m+1)/2, 1/2)`, for every other dimension `m` in 2…dim."""
    dims = np.arange(2 + dim % 2, dim + 1, 2)
    return np.cumprod(dims / (dims - 1)) * (1 if dim % 2 else 2 / math.pi)
