"""The kernel that the automatic estimators learn."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel, Validity, evaluate_by_block
from jaxkern.kernels.catalogue.radial import EXPONENT, powered_exponential
from jaxkern.kernels.distance import Centred, expanded_distances, inner
from jaxkern.kernels.domains import NON_NEGATIVE, REAL, ArrayT, Domain, Value
from jaxkern.kernels.parameters import Declaration, data

# It lets distances come from a matrix product in float32. Model files rely on it: keep it as it is.
_ROUNDING = 0.02


def _array(rank: int, domain: Domain = NON_NEGATIVE) -> Value:
    return eqx.field(metadata={"declaration": Declaration(domain, rank=rank)})


class _Rows(NamedTuple):
    """Rows as each term takes them."""

    first: Centred
    second: Centred
    linear: Float[Array, "n e"]
    codes: Float[Array, "n h"]


class TableKernel(Kernel):
    """`a₁·exp(−r₁^p₁) + a₂·exp(−r₂^p₂) + a₃` plus an additive term, on the columns of a table.

    A row's features are ramps and steps. Each of `p` numeric columns has `b` ramps, which rise from
    0 to 1 between two of its knots. Each of `q` steps is one more ramp on any column, or if its
    start is not below its end, the indicator of the closed interval between them. There are
    `e = b·p + q` features, ramps first.

    The distance `r₁` is in three things: each numeric column under a monotone warp, linear
    combinations of those, and every feature times a height. `r₂` is in a second warp and the steps.
    The additive term is linear in the features. The `h` columns of `codes`, which may have any
    number of categories, are only compared: a mismatch adds to `r₁²` and `r₂²`, and a match to the
    additive term.

    The automatic estimators build it. They pad `p` and `q` with features that have no effect.

    Attributes:
        numbers: The numeric columns, `(p,)`.
        knots: Theirs, `(b + 1, p)`.
        steps: The column, the start and the end of each, `(3, q)`.
        codes: The compared columns, `(h,)`.
        means: What is subtracted from each feature, `(e,)`.
        amplitudes: `a₁`, `a₂` and `a₃`.
        exponents: `p₁` and `p₂`.
        rises: How far each warp rises along each ramp, `(2, b, p)`.
        metric: The combinations, `(p, rank)`.
        heights: Those of the features in `r₁`, `(e,)`.
        step_heights: Those of the steps in `r₂`, `(q,)`.
        linear: The features' standard deviations in the additive term, `(e,)`, or empty for zeros.
        comparisons: What each compared column adds to `r₁²`, `r₂²` and the additive term, `(3, h)`.
    """

    numbers: Any = data()
    knots: Any = data()
    steps: Any = data()
    codes: Any = data()
    means: Any = data()
    amplitudes: Value = _array(1)
    exponents: Value = _array(1, EXPONENT)
    rises: Value = _array(3)
    metric: Value = _array(2, REAL)
    heights: Value = _array(1)
    step_heights: Value = _array(1)
    linear: Value = _array(1)
    comparisons: Value = _array(2)
    declared: ClassVar[Validity] = Validity.PSD

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("numbers", "knots", "steps", "codes", "means"):
            kind = np.int32 if name in ("numbers", "codes") else float
            object.__setattr__(self, name, np.asarray(getattr(self, name), kind))
        b, p, q, h = len(self.knots) - 1, self.numbers.size, self.steps.size // 3, self.codes.size
        shapes = {
            **dict.fromkeys(["means", "heights"], (b * p + q,)),
            "linear": (b * p + q if np.size(self.linear) else 0,),
            **{"numbers": (p,), "knots": (b + 1, p), "steps": (3, q), "codes": (h,)},
            **{"amplitudes": (3,), "exponents": (2,), "rises": (2, b, p), "step_heights": (q,)},
            **{"metric": (p, np.size(self.metric) // max(p, 1)), "comparisons": (3, h)},
        }
        for name, shape in shapes.items():
            if (found := np.shape(getattr(self, name))) != shape:
                raise ValueError(f"TableKernel's {name} must have shape {shape}, not {found}.")

    def check_points(self, X: Float[np.ndarray, "n d"]) -> None:
        columns = np.concatenate([self.numbers, self.steps[0], self.codes])
        if columns.max() >= X.shape[1]:
            raise ValueError(
                f"This TableKernel reads column {columns.max():.0f}, but the data has "
                f"{X.shape[1]}, numbered from 0. Give it the output of its model's encoder_."
            )

    def lengths(self, width: int) -> Float[np.ndarray, " width"]:
        """The change of each numeric column that adds one to `r₁`, on average over its range.

        The other columns of a table of this width get NaN.
        """
        rises, metric, heights = map(np.asarray, (self.rises[0], self.metric, self.heights))
        ramps = heights[: rises.size].reshape(rises.shape)
        squares = rises.sum(axis=0) ** 2 * (1 + np.sum(metric**2, axis=1)) + np.sum(
            ramps**2, axis=0
        )
        found, used = np.full(width, np.nan), squares > 0
        found[self.numbers[used]] = np.ptp(self.knots, axis=0)[used] / np.sqrt(squares[used])
        return found

    def feature_variances(self) -> Value:
        """At most what each feature adds to the variance of the additive term."""
        return self.linear**2 * (self.means * (1 - self.means))[: len(self.linear)]

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return evaluate_by_block(self, x, z)

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> _Rows:
        knots, steps, means = (
            jnp.asarray(a, X.dtype) for a in (self.knots, self.steps, self.means)
        )
        found = features(X, self.numbers, *lax.stop_gradient((knots, steps)))
        found -= lax.stop_gradient(means)[None, :]
        ramps, stepped = jnp.split(found, [self.rises[0].size], axis=1)
        ramps = ramps.reshape(len(X), *self.rises.shape[1:])
        warped, again = (jnp.sum(ramps * each[None], axis=1) for each in self.rises)
        first = jnp.hstack([warped, inner(warped, self.metric.T), found * self.heights[None, :]])
        second = jnp.hstack([again, stepped * self.step_heights[None, :]])
        # The features are bounded and centred, so the expansion of a distance needs no guard.
        one, two = (Centred(a, jnp.sum(a**2, axis=1), guarded=False) for a in (first, second))
        linear = found[:, : len(self.linear)] * self.linear[None, :]
        return _Rows(one, two, linear, X[:, self.codes])

    def block(self, A: _Rows, B: _Rows) -> Float[Array, "a b"]:
        # XLA would fuse a plain transpose into the loops below, and read the codes with a stride.
        identity = jnp.eye(A.codes.shape[1], dtype=A.codes.dtype)
        columns = zip(inner(identity, A.codes), inner(identity, B.codes), strict=True)
        matches = [left[:, None] == right[None, :] for left, right in columns]
        # XLA runs a chain of selections as one loop, while it stores each term of a sum.
        matched = [jnp.zeros((), A.codes.dtype)] * 3
        for same, weights in zip(matches, self.comparisons.T, strict=True):
            matched = [jnp.where(same, a + w, a) for a, w in zip(matched, weights, strict=True)]
        found = inner(A.linear, B.linear) + matched[2] + self.amplitudes[2]
        for term, (a, b) in enumerate([(A.first, B.first), (A.second, B.second)]):
            squares = expanded_distances(a, b) + (self.comparisons[term].sum() - matched[term])
            profile = powered_exponential(squares, self.exponents[term], _ROUNDING)
            found += self.amplitudes[term] * profile
        return found


def _ramps(x: ArrayT, starts: ArrayT, ends: ArrayT) -> ArrayT:
    xp, starts, ends = x.__array_namespace__(), starts[None], ends[None]
    return (xp.clip(x, starts, ends) - starts) / xp.where(ends > starts, ends - starts, 1)


def step_values(X: Float[ArrayT, "n d"], steps: Float[ArrayT, "3 q"]) -> Float[ArrayT, "n q"]:
    """For each column, start and end, a ramp, or if it does not rise the interval's indicator."""
    xp, x, (_, starts, ends) = X.__array_namespace__(), X[:, steps[0].astype(np.int32)], steps
    indicators = ((ends[None] <= x) & (x <= starts[None])).astype(x.dtype)
    return xp.where((starts >= ends)[None], indicators, _ramps(x, starts, ends))


def features(
    X: Float[ArrayT, "n d"], numbers: ArrayT, knots: ArrayT, steps: ArrayT
) -> Float[ArrayT, "n e"]:
    """The ramps and then the steps of a `TableKernel`, in NumPy or JAX."""
    xp, rising = X.__array_namespace__(), _ramps(X[:, numbers][:, None, :], knots[:-1], knots[1:])
    return xp.hstack([rising.reshape(len(X), knots[1:].size), step_values(X, steps)])
