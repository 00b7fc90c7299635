"""The Bessel kernel, and the Bessel function for any real order from −½ up.

`Λ(v, t) = Γ(v+1)·(2/t)^v·J_v(t) = Σₖ (−t²/4)^k / (k!·(v+1)ₖ)` is an entire function of `t²`.
JAX's own Bessel functions take integer orders only, and fail near zero or far from it.

The order is static. Near zero `Λ` is a Chebyshev series that is fitted to the order while tracing.
Further out it is Hankel's expansion at two low orders, carried up by the three-term recurrence,
which is stable once `t` exceeds the order. The error is a few roundings of `Λ(v, 0) = 1`.
"""

import decimal
import functools
import math
import numbers
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.kernels.base import Validity
from jaxkern.kernels.catalogue.radial import Radial
from jaxkern.kernels.distance import in_any
from jaxkern.kernels.domains import Value
from jaxkern.kernels.parameters import length, whole_number

_HIGHEST_ORDER = 1_000_000
# From this argument on, that many terms of Hankel's expansion are exact in float64.
_FAR, _HANKEL_TERMS = 25.0, 18
_NODES = 64


class Bessel(Radial):
    """`(Γ(order+1)·(2/t)^order·J_order(t))^degree` at `t = gamma·r`.

    It is PSD on up to `2·order + 2` features. An order left out is the lowest valid one.
    """

    gamma: Value = length(power=-1)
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
        # Scaled so that, at any order, the starting kernel has the Gaussian's curvature at zero.
        return super().spread(X, share) * (self.degree / (4 * self.order_for(X.shape[1]) + 4))

    def validity(self, n_features: int) -> Validity:
        valid = n_features <= 2 * self.order_for(n_features) + 2
        return Validity.PSD if valid else Validity.INDEFINITE

    def remedy(self, n_features: int) -> str | None:
        return f"Use Bessel(order={n_features / 2 - 1}), or leave the order out."


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def scaled_bessel(order: float, t2: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`Λ(order, t)`, from `t²`."""
    # At a high order Λ falls like exp(−t² / (4·order)), below 1e-18 before it first oscillates.
    vanishes = 13 * math.sqrt(order + 1)
    fades = vanishes < order
    edge = vanishes if fades else max(_FAR, order)
    inside = t2 <= edge**2
    near = _near(order, edge, jnp.minimum(t2, edge**2))
    if fades:
        return jnp.where(t2 > edge**2, 0, near)

    def everywhere() -> Array:
        return jnp.where(inside, near, _far(order, jnp.maximum(t2, edge**2)))

    return lax.cond(in_any(~inside.all()), everywhere, lambda: near)


@scaled_bessel.defjvp
def _jvp(order: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (t2,), (change,) = primals, tangents
    slope = scaled_bessel(order + 1, t2) / (-4 * (order + 1))
    return scaled_bessel(order, t2), slope * change


def _near(order: float, edge: float, t2: Array) -> Array:
    """Clenshaw's sum in Reinsch's form, which never rounds a small `t²` by adding it to one."""
    coefficients = _chebyshev(order, edge)
    needed = np.flatnonzero(np.abs(coefficients) > jnp.finfo(t2.dtype).eps / 16)[-1]
    step = t2 * (4 / edge**2)
    b = d = jnp.zeros_like(t2)
    for coefficient in coefficients[needed:0:-1].tolist():
        d = step * b - d + coefficient
        b = d - b
    return jnp.where(t2 == 0, 1, step / 2 * b - d + float(coefficients[0]))


@functools.lru_cache(maxsize=256)
def _chebyshev(order: float, edge: float) -> Float[np.ndarray, " k"]:
    """The coefficients of `Λ` in the polynomials `Tₖ(2·t²/edge² − 1)`.

    They come from the power series, with digits to spare for its cancellation.
    """
    with decimal.localcontext(prec=120):
        v, quarter = decimal.Decimal(order), decimal.Decimal(edge) ** 2 / 4
        sums, term, k = [decimal.Decimal(0)] * _NODES, decimal.Decimal(1), 0
        while abs(term) > 1e-30:
            # With y = 2x − 1, x^k = 4^−k·(C(2k, k) + 2·Σⱼ C(2k, k − j)·Tⱼ(y)).
            for j in range(min(k + 1, _NODES)):
                sums[j] += term * ((2 if j else 1) * math.comb(2 * k, k - j)) / 4**k
            k += 1
            term *= -quarter / (k * (v + k))
    return np.array(sums, float)


def _far(order: float, t2: Array) -> Array:
    steps = math.floor(order + 0.5)
    low, t = order - steps, jnp.sqrt(t2)
    wave = jnp.cos(t), jnp.sin(t)

    def climb(k: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        v = low + k.astype(t.dtype)
        return pair[1], 4 * v * (v + 1) / t2 * (pair[1] - pair[0])

    if not steps:
        return _hankel(low, t, *wave)
    first = _hankel(low, t, *wave), _hankel(low + 1, t, *wave)
    return lax.fori_loop(1, steps, climb, first, unroll=8)[1]


def _hankel(order: float, t: Array, cos: Array, sin: Array) -> Array:
    """`Λ` at a low order and a large argument, by `J = √(2/πt)·(P·cos ω − Q·sin ω)`."""
    terms = [1.0]
    for k in range(1, _HANKEL_TERMS):
        terms.append(terms[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    x = -1 / t**2
    P, Q = (functools.reduce(lambda s, a: s * x + a, terms[i::2][::-1], 0 * x) for i in (0, 1))
    # ω = t − shift. Subtracting from a large t would round the phase, so it is rotated instead.
    shift = (2 * order + 1) * math.pi / 4
    a, b = math.cos(shift), math.sin(shift)
    wave = P * (cos * a + sin * b) - Q / t * (sin * a - cos * b)
    return math.gamma(order + 1) / math.sqrt(math.pi) * (2 / t) ** (order + 0.5) * wave
