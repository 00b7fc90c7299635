"""Newton's step, and the rules that the host's loop and the pure one share.

With `K` the kernel between rows and landmarks, and `L·Lᵀ` the landmarks' own Gram matrix, a row's
features are `K·L⁻ᵀ` and then a one for the intercept. A *point* holds the weights on them, so its
penalty is a plain sum of squares and the Hessian is far better conditioned than in coefficients.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from jaxkern.machines.targets import winsorize
from jaxkern.solver.arrays import namespace

# The factor by which each stage narrows the band.
NARROWING = 4.0
# A stage ends when a step moves fewer rows to another piece than this share of those in the band.
SETTLED = 0.15
# Steps in a row that gain nothing, before rounding is blamed.
MAX_STALLS = 8
# Steps between two comparisons of the values that they added up to with those of the point. If the
# two differ by more than the band's width, rounding decides which rows are in it.
AUDIT = 64
# Relative to the trace, the most negative eigenvalue that is put down to rounding.
_NEGATIVE = 1e-6


class Goal(NamedTuple):
    """The first and the last width of the band, and the step in the values that counts as none."""

    first: Any
    last: Any
    small: Any

    @classmethod
    def kinked(cls, y: Any, weights: Any, tol: Any) -> "Goal":
        """For a hinge or a tube. The first band holds most of the rows."""
        scale = (weights * abs(winsorize(y, weights))).sum() / weights.sum()
        return cls(namespace(y).maximum(2 * scale, tol), tol, tol / 100)

    @classmethod
    def quadratic(cls, y: Any) -> "Goal":
        return cls(1.0, 1.0, namespace(y).finfo(y.dtype).eps ** 0.4 * abs(y).max())


def whitening(gram: Float[Array, "m m"]) -> tuple[Float[Array, "m m"], Float[Array, ""]]:
    """`L⁻ᵀ`, or NaN if `gram` is not PSD, and the share of the trace that was put on the diagonal.

    Unlike dropping small eigenvalues, that leaves the model a smooth function of the kernel.
    """
    eps = jnp.finfo(gram.dtype).eps
    # Twice the least shift that works keeps the smallest eigenvalue clear of zero.
    jitter = 2 * _least_shift(gram, eps if gram.dtype == jnp.float32 else 16 * eps, _NEGATIVE)[1]
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    return solve_triangular(_factor(gram, jitter), identity, lower=True).T, jitter


def curvature(
    block: Float[Array, "t m"], whiten: Float[Array, "m m"], weights: Float[Array, " t"]
) -> Float[Array, "m+1 m+1"]:
    """The weighted sum of the outer products of some rows' features."""
    features = jnp.matmul(block, whiten, precision="highest")
    features = jnp.pad(features, ((0, 0), (0, 1)), constant_values=1)
    return jnp.matmul(features.T, weights[:, None] * features, precision="highest")


def hessian_factor(
    summed: Float[Array, "m+1 m+1"], penalty: Any, free: Any, spare: Any
) -> tuple[Float[Array, "m+1 m+1"], Bool[Array, ""]]:
    """The Hessian's Cholesky factor, and whether it had to be damped.

    Args:
        summed: The loss's part of the Hessian.
        free: Whether rows in the band hold the intercept. If not, it has the curvature `spare`.
    """
    last = jnp.arange(len(summed)) == len(summed) - 1
    summed = jnp.where((last[:, None] | last[None, :]) & ~free, 0, summed)
    hessian = summed + jnp.diag(jnp.where(last, jnp.where(free, 0, spare), penalty))
    eps = jnp.finfo(summed.dtype).eps
    # Without a penalty, directions that only rounding gives a curvature must not be followed.
    factor, shift = _least_shift(hessian, jnp.where(penalty > 0, 0, eps**0.75), 1.0)
    return factor, shift > 0


def is_stationary(gradient: Any, point: Any, penalty: Any, total_pull: Any) -> Any:
    """Whether the gradient alone proves the point right, by the penalty's strong convexity."""
    xp = namespace(gradient)
    eps = xp.finfo(gradient.dtype).eps
    near = xp.sum(gradient[:-1] ** 2) <= eps**0.8 * penalty**2 * xp.sum(point[:-1] ** 2)
    return near & (abs(gradient[-1]) <= eps**0.75 * total_pull)


def _factor(matrix: Array, shift: Array) -> Array:
    trace = jnp.trace(matrix)
    added = shift * jnp.where(trace == 0, 1, trace) * jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.cholesky(matrix + added, symmetrize_input=False)


def _least_shift(matrix: Array, start: Any, most: float) -> tuple[Array, Array]:
    """The factor under the first of some growing shifts that gives one, and that shift."""

    def failed(carry: tuple) -> Array:
        return jnp.isnan(carry[0][-1, -1]) & (carry[1] < most)

    def again(carry: tuple) -> tuple:
        shift = carry[2]
        return _factor(matrix, shift), shift, jnp.maximum(10 * shift, jnp.finfo(shift.dtype).eps)

    start = jnp.asarray(start, matrix.dtype)
    return lax.while_loop(failed, again, (jnp.full_like(matrix, jnp.nan), 0 * start, start))[:2]
