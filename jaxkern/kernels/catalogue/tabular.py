"""A kernel for the columns of a table, whatever their units and their skew, and for categories."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxkern.kernels.base import Kernel, Mapped, ScaledInput
from jaxkern.kernels.domains import NON_NEGATIVE, ArrayT, Value, show
from jaxkern.kernels.parameters import data, length, parameter, whole_number

BINS = 12
# A few extreme values are outliers if a gap of this many times the others' range sets them apart.
_GAP = 10
# Knots and features are padded to multiples of this, so that similar tables share their programs.
_STEP = 16


class Tabular(Mapped, ScaledInput):
    """Another kernel on an encoding of each column: its value, and ramps between its quantiles.

    The value is `x / sigma`, clipped to the column's first and last knot. Between each two knots a
    ramp rises from 0 to `height / (sigma·√ramps)`. This is the piecewise linear encoding of
    Gorishniy and others (2022). The ramps add about
    `(height / sigma)²·|rank(x) − rank(z)|` to a squared distance, for ranks from 0 to 1. So
    `height` moves a column from a smooth dependence on its value to one that, like a tree's, knows
    only the order and can turn at a threshold.

    A categorical column holds codes. Each code among its knots is a feature of size `1 / sigma`.

    Attributes:
        sigma: Each column's length, in its own units.
        height: In the same units. A category ignores it, and so does a column with only two knots.
        knots: A rising list for each column. By default a fit takes them from its rows.
        bins: The number of ramps that those default knots make.
        categorical: The numbers of the columns that hold codes.

    Examples:
        >>> import jaxkern as jk
        >>> kernel = jk.Tabular(jk.Gaussian(1.0), 1.0, 1.0, knots=[[0, 1, 2]], categorical=[0])
        >>> round(float(kernel([0.0], [2.0])), 4), round(float(kernel([0.0], [1.0])), 4)
        (0.3679, 0.3679)
    """

    sigma: Value = length(start=math.sqrt(2))
    height: Value = parameter(domain=NON_NEGATIVE, power=1, per_feature=True)
    knots: Any = data(default=None)
    bins: int = BINS
    categorical: tuple[int, ...] = eqx.field(static=True, default=())
    per_feature: bool = eqx.field(static=True, default=True, kw_only=True)
    # The number of features for ramps and categories, padded. It follows from the knots.
    room: int = eqx.field(static=True, default=0, kw_only=True)
    takes_shapes: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        columns = [whole_number("A categorical column", j, 0, 10**9) for j in self.categorical]
        object.__setattr__(self, "categorical", tuple(sorted(set(columns))))
        object.__setattr__(self, "bins", whole_number("Tabular's bins", self.bins, least=1))
        if self.knots is not None:
            object.__setattr__(self, "knots", _padded(self.knots))
            object.__setattr__(self, "room", _rounded_up(self._has_feature(self.knots).sum()))

    def settled(self, X: Float[np.ndarray, "n d"]) -> Kernel:
        if self.knots is not None:
            return self
        found = self.replace(knots=quantile_knots(X, self.bins, self.categorical))
        found.__post_init__()
        return found

    def spread(self, X: Float[Array, "n d"], share: Float[Array, " n"]) -> Float[Array, " d"]:
        """The variance of each clipped column, except for flags and categories.

        There a mismatch counts as the mean squared distance in a standardised column. Scaling a
        rare flag by its small variance would set its rows far from all others.
        """
        xp, knots = X.__array_namespace__(), self._knots(X.shape[1])
        low, high = knots[:, 0], knots[:, -1]
        squares = super().spread(xp.clip(X, low[None, :], high[None, :]), share)
        squares = xp.where(self._has_feature(knots).any(axis=1), squares, (high - low) ** 2 / 2)
        return xp.where(self._is_category(len(knots)), 1, squares)

    def first_value(self, name: str, squares: Float[Array, " d"]) -> Array | None:
        if name != "height" or self.height is not None:
            return None
        # At this height the ramps add a quarter of what the value adds to a squared distance.
        squares = squares if self.per_feature else squares.mean()
        return (1.5 * (squares + (squares == 0))) ** 0.5

    def inputs(self, X: Float[Array, "n d"]) -> Float[Array, "n e"]:
        width = X.shape[1]
        knots = lax.stop_gradient(jnp.asarray(self._knots(width), X.dtype))
        sigma, height = self.each("sigma", width), self.each("height", width)
        category, wanted = jnp.asarray(self._is_category(width)), self._has_feature(knots)
        low, high = knots[None, :, 0], knots[None, :, -1]
        values = (jnp.clip(X, low, high) - low) * jnp.where(category, 0, 1 / sigma)[None, :]

        counts = wanted.sum(axis=1, dtype=X.dtype)
        sizes = jnp.where(category, 1, height * lax.rsqrt(jnp.maximum(counts, 1))) / sigma
        column, place = jnp.nonzero(wanted, size=self.room)
        x, end, start = X[:, column], knots[column, place], knots[column, place - 1]
        ramps = (x - start[None, :]) / jnp.where(end > start, end - start, 1)[None, :]
        coded = jnp.where(x == end[None, :], 1, jnp.zeros_like(x))
        features = jnp.where(category[column][None, :], coded, jnp.clip(ramps, 0, 1))
        sizes = jnp.where(jnp.arange(self.room) < wanted.sum(), sizes[column], 0)
        return jnp.concatenate([values, features * sizes[None, :]], axis=1)

    def input_width(self, n_features: int) -> int:
        return n_features + (self.bins * n_features if self.knots is None else self.room)

    def _knots(self, width: int) -> Any:
        if self.knots is None:
            raise ValueError(
                "Tabular leaves its knots to the data. Give them, or set them with "
                "jaxkern.initialize(kernel, X) outside jit."
            )
        if len(self.knots) != width:
            raise ValueError(
                f"Tabular has knots for {len(self.knots)} columns, but the data has {width}."
            )
        return self.knots

    def _is_category(self, width: int) -> Bool[np.ndarray, " d"]:
        _check_categorical(self.categorical, width)
        return np.isin(np.arange(width), self.categorical)

    def _has_feature(self, knots: ArrayT) -> ArrayT:
        """Which knots give a feature: each category, and each ramp's end if there are several."""
        xp, category = knots.__array_namespace__(), self._is_category(len(knots))[:, None]
        rises = knots[:, 1:] > knots[:, :-1]
        rises = rises & (category | (rises.sum(axis=1, keepdims=True) > 1))
        return xp.concatenate([xp.asarray(category), rises], axis=1)

    def __repr__(self) -> str:
        given = {name: self.marked(name) for name in ("sigma", "height")}
        known = isinstance(self.knots, np.ndarray) or eqx.is_array(self.knots)
        given["knots"] = [np.unique(row).tolist() for row in self.knots] if known else self.knots
        given["bins"] = None if known or self.bins == BINS else self.bins
        given["categorical"] = list(self.categorical) or None
        given["per_feature"] = None if self.per_feature else False
        named = [f"{name}={show(value)}" for name, value in given.items() if value is not None]
        return f"Tabular({', '.join([repr(self.kernel), *named])})"


def quantile_knots(
    X: Float[np.ndarray, "n d"],
    bins: int,
    categorical: tuple[int, ...] = (),
    weights: Float[np.ndarray, " n"] | None = None,
) -> list[np.ndarray]:
    """For each column its weighted quantiles, or its codes that recur."""
    _check_categorical(categorical, X.shape[1])
    knots = []
    for j, column in enumerate(X.T):
        values, which, counts = np.unique(column, return_inverse=True, return_counts=True)
        if j in categorical:
            knots.append(values[counts > 1] if counts.max() > 1 else values[:1])
            continue
        shares, mass = np.linspace(0, 1, bins + 1), np.bincount(which, weights)
        found = np.unique(np.quantile(values, shares, weights=mass, method="inverted_cdf"))
        if len(found) <= bins:
            # One value fills several quantiles, so the spare knots go to the other values.
            spare = np.linspace(0, 1, bins + 3 - len(found))
            found = np.union1d(found, np.quantile(values, spare, method="nearest"))
        knots.append(_without_outlying_ends(found, values))
    return knots


def _without_outlying_ends(knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The knots, clipped to one range beyond the non-outliers among sorted, distinct `values`.

    A typing error, or a code such as 99999, would squeeze all other values into a point. It is
    clipped to the new end, where it still differs from them.
    """
    few = min(max(3, len(values) // 100), (len(values) - 2) // 3)
    gaps, low, high = np.diff(values), few, len(values) - 1 - few
    if few < 1:
        return knots
    while low > 0 or high < len(gaps):
        widest = _GAP * (values[high] - values[low])
        if low > 0 and gaps[low - 1] <= widest:
            low -= 1
        elif high < len(gaps) and gaps[high] <= widest:
            high += 1
        else:
            break
    least, most = values[low], values[high]
    return np.union1d(knots.clip(2 * least - most, 2 * most - least), [least, most])


def _check_categorical(categorical: tuple[int, ...], width: int) -> None:
    if categorical and max(categorical) >= width:
        raise ValueError(
            f"Tabular's categorical names column {max(categorical)}, but there are {width} "
            "columns, numbered from 0."
        )


def _padded(knots: Iterable[ArrayLike]) -> Float[np.ndarray, "d k"]:
    """The lists as a matrix, in which each row ends by repeating its last knot."""
    rows = [np.asarray(row, float) for row in knots] if np.iterable(knots) else []
    if not rows or not all(
        row.ndim == 1 and row.size and np.isfinite(row).all() and (np.diff(row) >= 0).all()
        for row in rows
    ):
        raise ValueError("Tabular's knots must be one rising list of finite numbers per column.")
    size = _rounded_up(max(map(len, rows)))
    return np.array([np.pad(row, (0, size - len(row)), mode="edge") for row in rows])


def _rounded_up(count: int) -> int:
    return int(-(-count // _STEP) * _STEP)
