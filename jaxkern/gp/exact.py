"""The posterior of a Gaussian process on its training rows, given their prior covariance `K`.

With normal noise it is exact. With any other likelihood it is Laplace's approximation: the normal
distribution at the mode, in which each row has the precision `W` of its log density there. With
`S = √W`, the matrix `B = I + S·K·S` is what is factored (Rasmussen and Williams, 2006, chapters 2
and 3). The function is `K·coef`. A weight counts as that many copies of its row.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Float, Int

from jaxkern.gp.cholesky import Cholesky
from jaxkern.gp.likelihoods import Likelihood, Normal
from jaxkern.solver.arrays import dot
from jaxkern.solver.state import Status

# The least precision, relative to the largest. It lets a row without weight have a left-out value.
_LEAST_PRECISION = 1e-20
# A truncated Newton step reduces its residual to this share, in at most so many products. Its
# precisions have a higher floor, since the residual is divided by their roots.
_FORCING, _MOST_PRODUCTS, _TRUNCATED_FLOOR = 0.03, 100, 1e-10
# The most truncated steps, the most steps that each factor the matrix, and halvings of one step.
_TRUNCATED_STEPS, _FACTORED_STEPS, _HALVINGS = 30, 100, 30
# Below this `decrement` the values move by about 0.01, and a whole Newton step is safe. The cost is
# then too flat to judge it.
_QUADRATIC = 1e-4


class Observed(NamedTuple):
    """One target of the training rows."""

    likelihood: Likelihood
    y: Float[Array, " n"]
    weights: Float[Array, " n"]

    def log_likelihood(self, values: Float[Array, " n"]) -> Float[Array, ""]:
        return jnp.sum(self.weights * self.likelihood.log_density(self.y, values))

    def slopes(self, values: Float[Array, " n"]) -> Float[Array, " n"]:
        return self.weights * self.likelihood.slopes(self.y, values)

    def roots(self, values: Array, floor: float = _LEAST_PRECISION) -> Float[Array, " n"]:
        """`S`, the square roots of the rows' precisions."""
        precisions = self.weights * self.likelihood.precisions(self.y, values)
        least = floor * lax.stop_gradient(precisions).max() + jnp.finfo(values.dtype).tiny
        return jnp.sqrt(jnp.maximum(precisions, least))


class Precision(eqx.Module):
    """The rows' precisions, with the factor of `B`. The posterior's covariance follows from it."""

    roots: Float[Array, " n"]
    factor: Cholesky

    @classmethod
    def of(cls, K: Float[Array, "n n"], roots: Array, lower: Array | None = None) -> Self:
        """`lower` is the factor of `B`, if it is known."""
        scaled = roots[:, None] * roots[None, :] * K
        return cls(roots, Cholesky.of(scaled) if lower is None else Cholesky(scaled, lower))

    def newton_step(self, residuals: Float[Array, " n"]) -> Float[Array, " n"]:
        """`(I + W·K)⁻¹·residuals`: the change in `coef` that cancels them, to first order."""
        return self.roots * self.factor.solve(residuals / self.roots)

    def explained(self, cross: Float[Array, "n m"]) -> Float[Array, " m"]:
        """How much the rows lower the variance of new points, given the covariances with those."""
        return self.factor.quadratic_forms(self.roots[:, None] * cross)

    def left_out_variances(self) -> Float[Array, " n"]:
        """That of the function at each row, given the other rows."""
        diagonal, leverages = self.factor.inverse_diagonal()
        return leverages / self.roots / self.roots / diagonal


class Mode(NamedTuple):
    """The posterior of one target.

    Attributes:
        values: The mean on the training rows.
        status: A `Status`.
    """

    coef: Float[Array, " n"]
    values: Float[Array, " n"]
    log_evidence: Float[Array, ""]
    status: Int[Array, ""]
    precision: Precision

    def left_out(self) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """Each row's mean and variance without it: one Newton step, exact for normal noise."""
        variances = self.precision.left_out_variances()
        return self.values - self.coef * variances, variances


def posterior_mode(K: Float[Array, "n n"], observed: Observed) -> Mode:
    """The posterior under the covariance `K`. It has derivatives of every order."""
    y = observed.y
    if isinstance(observed.likelihood, Normal):
        # The precisions do not depend on y, so several targets under `vmap` share one factor.
        zeros = jnp.zeros(y.shape, y.dtype)
        precision = Precision.of(K, observed._replace(y=zeros).roots(zeros))
        solved = precision.factor.solve(precision.roots * y)
        coef, values, status = precision.roots * solved, y - solved / precision.roots, jnp.int32(0)
        # This form does not divide the rounding errors of the values by the noise.
        fit = observed.log_likelihood(y) - jnp.sum(coef * y) / 2
    else:
        found, lower, status = _find_mode(*lax.stop_gradient((K, observed)))
        coef = _differentiable(K, observed, found, lower)
        values = dot(K, coef)
        precision = Precision.of(K, observed.roots(values), lower)
        fit = observed.log_likelihood(values) - jnp.sum(coef * values) / 2
    log_evidence = fit - precision.factor.log_determinant() / 2
    status = jnp.where(precision.factor.is_accurate(), status, Status.ROUNDING.value)
    status = jnp.where(jnp.isfinite(log_evidence), status, Status.NOT_FINITE.value)
    return Mode(coef, values, log_evidence, status.astype(jnp.int32), precision)


@jax.custom_jvp
def _differentiable(K: Array, observed: Observed, coef: Array, lower: Array) -> Array:
    """`coef`, with the derivative that keeps it at the mode, where it equals the `slopes`."""
    return coef


@_differentiable.defjvp
def _differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (K, observed, _, lower), coef = primals, _differentiable(*primals)
    residuals = jax.jvp(lambda K, seen: seen.slopes(dot(K, coef)), primals[:2], tangents[:2])[1]
    return coef, Precision.of(K, observed.roots(dot(K, coef)), lower).newton_step(residuals)


class _NewtonPoint(NamedTuple):
    """A point of Newton's method, with the step from it.

    Attributes:
        change: That of the values along the step.
        decrement: Newton's, over the sum of the precisions: about the mean square of the `change`.
            In nats it would be tiny where labels are separable, however far off the mode is.
        before: The decrement of the last step.
    """

    coef: Array
    step: Array
    change: Array
    values: Array
    decrement: Array
    before: Array
    taken: Array
    lower: Array | None


def _find_mode(K: Float[Array, "n n"], observed: Observed) -> tuple[Array, Array, Array]:
    """The mode's `coef`, the factor of `B` there, and a status.

    Steps by conjugate gradients come first, since they cost no factorisation. Those that factor `B`
    then finish the work, and the first of them usually finds that none is left.
    """

    def truncated(values: Array, residuals: Array) -> tuple[Array, None]:
        roots = observed.roots(values, _TRUNCATED_FLOOR)

        def times(vector: Array) -> Array:
            return vector + roots * dot(K, roots * vector)

        return roots * cg(times, residuals / roots, tol=_FORCING, maxiter=_MOST_PRODUCTS)[0], None

    def factored(values: Array, residuals: Array) -> tuple[Array, Array]:
        precision = Precision.of(K, observed.roots(values))
        return precision.newton_step(residuals), precision.factor.lower

    zeros, goal = jnp.zeros(len(K), K.dtype), float(jnp.finfo(K.dtype).eps)
    rough = _newton(K, observed, truncated, zeros, None, goal / 100, _TRUNCATED_STEPS)
    start = rough.coef + jnp.where(rough.decrement < _QUADRATIC, rough.step, 0)
    start = jnp.where(jnp.isfinite(start).all(), start, zeros)
    last = _newton(K, observed, factored, start, jnp.zeros_like(K), goal, _FACTORED_STEPS)
    assert last.lower is not None
    return last.coef, last.lower, jnp.where(last.decrement < _QUADRATIC, 0, Status.ROUNDING.value)


def _newton(
    K: Float[Array, "n n"],
    observed: Observed,
    solve: Callable[[Array, Array], tuple[Array, Array | None]],
    coef: Float[Array, " n"],
    lower: Array | None,
    goal: float,
    most: int,
) -> _NewtonPoint:
    """Newton's method with backtracking, until the decrement is at its `goal` or stops falling.

    Args:
        solve: From the values and the residuals to a step, and to any factor like `lower`.
    """
    sizes = 0.5 ** jnp.arange(_HALVINGS, dtype=K.dtype)

    def cost(at: _NewtonPoint, size: Array) -> Array:
        coef, values = at.coef + size * at.step, at.values + size * at.change
        return jnp.sum(coef * values) / 2 - observed.log_likelihood(values)

    def advance(at: _NewtonPoint) -> _NewtonPoint:
        costs = jax.vmap(cost, (None, 0))(at, sizes)
        best = sizes[jnp.where(jnp.isnan(costs), jnp.inf, costs).argmin()]
        coef = at.coef + jnp.where(at.decrement < _QUADRATIC, 1, best) * at.step
        values = dot(K, coef)
        residuals = observed.slopes(values) - coef
        step, lower = solve(values, residuals)
        change = dot(K, step)
        decrement = jnp.abs(jnp.sum(residuals * change)) / jnp.sum(observed.roots(values) ** 2)
        return _NewtonPoint(
            coef, step, change, values, decrement, at.decrement, at.taken + 1, lower
        )

    def going(at: _NewtonPoint) -> Bool[Array, ""]:
        stalled = (at.decrement < _QUADRATIC) & (at.decrement > at.before / 2)
        return (at.decrement > goal) & ~stalled & (at.taken <= most)

    zeros, unknown = jnp.zeros_like(coef), jnp.asarray(jnp.inf, K.dtype)
    first = _NewtonPoint(coef, zeros, zeros, zeros, unknown, unknown, jnp.int32(0), lower)
    return lax.while_loop(going, advance, first)
