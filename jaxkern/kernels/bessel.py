"""The Bessel kernel, whose spectrum has a sharp upper frequency."""

import numbers
from typing import Any, Self

import equinox as eqx
from jaxtyping import Array, Float

from jaxkern.kernels.definiteness import Validity
from jaxkern.kernels.fields import length, whole_number
from jaxkern.kernels.radial import Radial
from jaxkern.kernels.special import scaled_bessel

_HIGHEST_ORDER = 1_000_000


class Bessel(Radial):
    """`(Γ(order+1)·(2/t)^order·J_order(t))^degree` at `t = gamma·r`.

    It is PSD on up to `2·order + 2` features. An order left out is the lowest valid one.
    """

    gamma: Any = length(power=-1)
    order: float | None = eqx.field(static=True, default=None)
    degree: int = eqx.field(static=True, default=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "degree", whole_number("Bessel's degree", self.degree, 1))
        if self.order is None:
            return
        if not isinstance(self.order, numbers.Real) or not -0.5 <= self.order <= _HIGHEST_ORDER:
            raise ValueError(
                f"Bessel's order must be a number from -0.5 to {_HIGHEST_ORDER}, but it is "
                f"{self.order!r}. Leave it out to get the lowest valid one."
            )
        object.__setattr__(self, "order", float(self.order))

    def order_for(self, n_features: int) -> float:
        return n_features / 2 - 1 if self.order is None else self.order

    def in_dimension(self, n_features: int) -> Self:
        return self.replace(order=self.order_for(n_features))

    def profile(self, u2: Array) -> Array:
        return scaled_bessel(self.order, u2) ** self.degree

    def spread(self, X: Float[Array, "n d"], share: Float[Array, " n"]) -> Float[Array, " d"]:
        # The start then has the curvature at zero of the Gaussian's start, whatever the order.
        return super().spread(X, share) * (self.degree / (4 * self.order_for(X.shape[1]) + 4))

    def validity(self, n_features: int) -> Validity:
        valid = n_features <= 2 * self.order_for(n_features) + 2
        return Validity.PSD if valid else Validity.INDEFINITE

    def remedy(self, n_features: int) -> str | None:
        return f"Use Bessel(order={n_features / 2 - 1}), or leave the order out."
