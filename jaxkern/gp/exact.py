"""The posterior of a Gaussian process on its training rows, given their prior covariance `K`.

With normal noise it is exact. With any other likelihood it is Laplace's approximation: the normal
distribution at the mode, in which each row has the precision `W` of its log density there. With
`S = √W`, the matrix `B = I + S·K·S` is what is factored (Rasmussen and Williams, 2006, chapters 2
and 3). The function is `mean + K·coef + intercept`. A weight counts as that many copies of its row.

An intercept has a flat prior. It makes `coef` sum to zero, and subtracts a term of rank one from
the inverse of `B` (their section 2.7).
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Float, Int

from jaxkern.gp.cholesky import Cholesky
from jaxkern.gp.likelihoods import Likelihood, Normal
from jaxkern.kernels.domains import nan_unless
from jaxkern.solver.arrays import AnyArray, dot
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
# A variance that is negative by more than this share of the prior's is no rounding error.
_NEGATIVE = 0.01

# Multiplies a vector by `K`.
Product: TypeAlias = Callable[[Float[Array, " n"]], Float[Array, " n"]]


class Observed(eqx.Module):
    """The training rows' targets, with the prior's `mean` there. Its methods take one target."""

    likelihood: Likelihood
    y: Float[AnyArray, " n *k"]
    weights: Float[AnyArray, " n"]
    mean: Float[AnyArray, " #n *k"] = 0.0
    intercept: bool = eqx.field(static=True, default=False)

    def log_likelihood(self, values: Float[Array, " n"]) -> Float[Array, ""]:
        return jnp.sum(self.weights * self.likelihood.log_density(self.y, values))

    def slopes(self, values: Float[Array, " n"]) -> Float[Array, " n"]:
        return self.weights * self.likelihood.slopes(self.y, values)

    def roots(self, values: Array, floor: float = _LEAST_PRECISION) -> Float[Array, " n"]:
        """`S`, the square roots of the rows' precisions."""
        precisions = self.weights * self.likelihood.precisions(self.y, values)
        least = floor * lax.stop_gradient(precisions).max() + jnp.finfo(values.dtype).tiny
        return jnp.sqrt(jnp.maximum(precisions, least))


class Coefficients(NamedTuple):
    """The function's coefficients, or a change in them."""

    coef: Float[AnyArray, " n"]
    intercept: Float[AnyArray, ""]

    @classmethod
    def zero(cls, like: Float[Array, " n"]) -> Self:
        return cls(jnp.zeros(like.shape, like.dtype), jnp.zeros((), like.dtype))

    def values(self, times: Product) -> Float[Array, " n"]:
        return times(self.coef) + self.intercept

    def moved(self, step: "Coefficients", size: AnyArray) -> "Coefficients":
        return jax.tree.map(lambda at, change: at + size * change, self, step)


class Precision(eqx.Module):
    """The rows' precisions, with the factor of `B`. The posterior's covariance follows from it.

    Attributes:
        shift: With an intercept, `B⁻¹·roots`.
    """

    roots: Float[Array, " n"]
    factor: Cholesky
    shift: Float[Array, " n"] | None = None

    @classmethod
    def of(
        cls, K: Float[Array, "n n"], roots: Array, intercept: bool, lower: Array | None = None
    ) -> Self:
        """`lower` is the factor of `B`, if it is known."""
        scaled = roots[:, None] * (K * roots[None, :])
        factor = Cholesky.of(scaled) if lower is None else Cholesky(scaled, lower)
        return cls(roots, factor, factor.solve(roots) if intercept else None)

    @property
    def of_intercept(self) -> Float[Array, ""]:
        """The precision of the intercept."""
        assert self.shift is not None
        return jnp.sum(self.shift * self.roots)

    def solve(self, target: Float[Array, " n"]) -> tuple[Float[Array, " n"], Float[Array, ""]]:
        """The `x` and the intercept `b` with `B·x + b·roots = target`."""
        solved = self.factor.solve(target)
        if self.shift is None:
            return solved, jnp.zeros((), solved.dtype)
        intercept = jnp.sum(self.roots * solved) / self.of_intercept
        return solved - intercept * self.shift, intercept

    def newton_step(self, residuals: Float[Array, " n"]) -> Coefficients:
        """The change that cancels the `residuals`, which are the slopes less `coef`."""
        solved, intercept = self.solve(residuals / self.roots)
        return Coefficients(self.roots * solved, intercept)

    def log_determinant(self) -> Float[Array, ""]:
        found = self.factor.log_determinant()
        return found if self.shift is None else found + jnp.log(self.of_intercept)

    def _explained(self, cross: Float[Array, "n m"]) -> Float[Array, " m"]:
        """How much the rows lower the variance of new points, given the covariances with those."""
        found = self.factor.quadratic_forms(self.roots[:, None] * cross)
        if self.shift is None:
            return found
        return found - (1 - dot(self.shift * self.roots, cross)) ** 2 / self.of_intercept

    def variances(self, cross: Float[Array, "n m"], prior: Float[Array, " m"]) -> Array:
        """Those of new points, given their covariances with the rows and their own variances."""
        found = prior - self._explained(cross)
        # An indefinite kernel is no covariance, which a clearly negative variance gives away.
        valid = found >= -_NEGATIVE * jnp.abs(lax.stop_gradient(prior))
        return nan_unless(valid, jnp.maximum(found, 0))

    def inverse(self) -> Float[Array, "n n"]:
        """That of `B`, less the intercept's term."""
        found = self.factor.inverse()
        if self.shift is None:
            return found
        return found - jnp.outer(self.shift, self.shift / self.of_intercept)

    def left_out_variances(self) -> Float[Array, " n"]:
        """That of the function at each row, given the other rows."""
        diagonal, leverages = self.factor.inverse_diagonal()
        own = 0 if self.shift is None else self.shift**2 / self.of_intercept
        return (leverages + own) / self.roots / self.roots / (diagonal - own)


class Mode(NamedTuple):
    """The posterior of a target. Several have a column each, and may share their `precision`.

    Attributes:
        values: The mean on the training rows.
        status: A `Status`.
    """

    coef: Float[Array, " n"]
    intercept: Float[Array, ""]
    values: Float[Array, " n"]
    log_evidence: Float[Array, ""]
    status: Int[Array, ""]
    precision: Precision

    def left_out(self) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """Each row's mean and variance without it: one Newton step, exact for normal noise."""
        variances = self.precision.left_out_variances()
        return self.values - self.coef * variances, variances


def target_axes(shared: bool) -> Any:
    """The axis of several targets in each field of a `Mode`."""
    return Mode._make([1, 0, 1, 0, 0, None if shared else 0])


def posterior_mode(
    K: Float[Array, "n n"], observed: Observed, known: Coefficients | None = None
) -> Mode:
    """The posterior under the covariance `K`. It has derivatives of every order.

    Args:
        known: The mode, if it has been found already.
    """
    y, status, lower = observed.y, jnp.int32(0), None
    if y.ndim == 2:

        def of_target(y: Array, mean: Array) -> Mode:
            return posterior_mode(K, dataclasses.replace(observed, y=y, mean=mean))

        axes = target_axes(shared=isinstance(observed.likelihood, Normal))
        return jax.vmap(of_target, 1, axes)(y, jnp.broadcast_to(observed.mean, y.shape))
    if isinstance(observed.likelihood, Normal):
        # The precisions do not depend on y, so several targets under `vmap` share one factor.
        zeros = jnp.zeros(y.shape, y.dtype)
        roots = dataclasses.replace(observed, y=zeros).roots(zeros)
        precision = Precision.of(K, roots, observed.intercept)
        solved, intercept = precision.solve(roots * (y - observed.mean))
        coef, values = roots * solved, y - solved / roots
        # This form does not divide the rounding errors of the values by the noise.
        fit = observed.log_likelihood(y) - jnp.sum(coef * (y - observed.mean)) / 2
    else:
        constants = lax.stop_gradient((K, observed))
        if known is None:
            rough, _ = truncated_newton(
                partial(dot, constants[0]),
                constants[1],
                Coefficients.zero(y),
                jnp.finfo(y.dtype).eps / 100,
            )
            known, lower, status = factored_newton(*constants, rough)
        else:
            lower = _precision_at(*constants, known).factor.lower
        coef, intercept = found = _differentiable(K, observed, known, lower)
        values = observed.mean + found.values(partial(dot, K))
        precision = Precision.of(K, observed.roots(values), observed.intercept, lower)
        fit = observed.log_likelihood(values) - jnp.sum(coef * (values - observed.mean)) / 2
    log_evidence = fit - precision.log_determinant() / 2
    status = jnp.where(precision.factor.is_accurate(), status, Status.ROUNDING.value)
    status = jnp.where(jnp.isfinite(log_evidence), status, Status.NOT_FINITE.value)
    return Mode(coef, intercept, values, log_evidence, status.astype(jnp.int32), precision)


def _precision_at(
    K: Array, observed: Observed, at: Coefficients, lower: Array | None = None
) -> Precision:
    roots = observed.roots(observed.mean + at.values(partial(dot, K)))
    return Precision.of(K, roots, observed.intercept, lower)


@jax.custom_jvp
def _differentiable(K: Array, observed: Observed, mode: Coefficients, lower: Array) -> Coefficients:
    """`mode`, with the derivative that keeps its `coef` equal to the `slopes`."""
    return mode


@_differentiable.defjvp
def _differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[Coefficients, Coefficients]:
    (K, observed, _, lower), mode = primals, _differentiable(*primals)
    _, residuals = jax.jvp(
        lambda K, seen: seen.slopes(seen.mean + mode.values(partial(dot, K))),
        primals[:2],
        tangents[:2],
    )
    return mode, _precision_at(K, observed, mode, lower).newton_step(residuals)


def truncated_newton(
    times: Product, observed: Observed, guess: Coefficients, goal: float
) -> tuple[Coefficients, Float[Array, ""]]:
    """The mode by conjugate gradients, which factor nothing, and about its mean squared error.

    Args:
        guess: The search starts from its best multiple.
        goal: The error at which to stop.
    """

    def solve(values: Array, residuals: Array) -> tuple[Coefficients, None]:
        roots = observed.roots(values, _TRUNCATED_FLOOR)
        total = jnp.sum(roots**2)

        def centred(vector: Array) -> Array:
            return (
                vector - jnp.sum(roots * vector) / total * roots if observed.intercept else vector
            )

        def system(vector: Array) -> Array:
            return vector + centred(roots * times(roots * vector))

        solved, _ = cg(system, centred(residuals / roots), tol=_FORCING, maxiter=_MOST_PRODUCTS)
        step = Coefficients.zero(roots)._replace(coef=roots * centred(solved))
        if observed.intercept:
            step = step._replace(
                intercept=jnp.sum(residuals - roots**2 * step.values(times)) / total
            )
        return step, None

    last = _newton(
        times, observed, solve, Coefficients.zero(observed.y), guess, None, goal, _TRUNCATED_STEPS
    )
    found = last.at.moved(last.step, jnp.where(last.decrement < _QUADRATIC, 1, 0))
    finite = jnp.isfinite(found.coef).all()
    return jax.tree.map(lambda leaf: jnp.where(finite, leaf, 0), found), last.decrement


def factored_newton(
    K: Float[Array, "n n"], observed: Observed, start: Coefficients
) -> tuple[Coefficients, Float[Array, "n n"], Int[Array, ""]]:
    """The mode however ill-conditioned `B` is, the factor of `B` there, and a `Status`."""

    def solve(values: Array, residuals: Array) -> tuple[Coefficients, Array]:
        precision = Precision.of(K, observed.roots(values), observed.intercept)
        return precision.newton_step(residuals), precision.factor.lower

    still, goal = Coefficients.zero(observed.y), float(jnp.finfo(K.dtype).eps)
    last = _newton(
        partial(dot, K), observed, solve, start, still, jnp.zeros_like(K), goal, _FACTORED_STEPS
    )
    assert last.lower is not None
    return last.at, last.lower, jnp.where(last.decrement < _QUADRATIC, 0, Status.ROUNDING.value)


class _NewtonPoint(NamedTuple):
    """A point of Newton's method, with the step from it.

    Attributes:
        change: That of the values along the step.
        decrement: Newton's, over the sum of the precisions: about the mean square of the `change`.
            In nats it would be tiny where labels are separable, however far off the mode is.
        before: The decrement of the last step.
    """

    at: Coefficients
    step: Coefficients
    change: Array
    values: Array
    decrement: Array
    before: Array
    taken: Array
    lower: Array | None


def _newton(
    times: Product,
    observed: Observed,
    solve: Callable[[Array, Array], tuple[Coefficients, Array | None]],
    start: Coefficients,
    step: Coefficients,
    lower: Array | None,
    goal: float,
    most: int,
) -> _NewtonPoint:
    """Newton's method with backtracking, until the decrement is at its `goal` or stops falling.

    Args:
        solve: From the values and the residuals to a step, and to any factor like `lower`.
        step: The first one.
    """
    sizes = 0.5 ** jnp.arange(_HALVINGS, dtype=observed.y.dtype)

    def cost(point: _NewtonPoint, size: Array) -> Array:
        coef, values = point.at.moved(point.step, size).coef, point.values + size * point.change
        return jnp.sum(coef * (values - observed.mean)) / 2 - observed.log_likelihood(values)

    def advance(point: _NewtonPoint) -> _NewtonPoint:
        costs = jax.vmap(cost, (None, 0))(point, sizes)
        best = sizes[jnp.where(jnp.isnan(costs), jnp.inf, costs).argmin()]
        at = point.at.moved(point.step, jnp.where(point.decrement < _QUADRATIC, 1, best))
        values = observed.mean + at.values(times)
        residuals = observed.slopes(values) - at.coef
        step, lower = solve(values, residuals)
        change = step.values(times)
        decrement = jnp.abs(jnp.sum(residuals * change)) / jnp.sum(observed.roots(values) ** 2)
        return _NewtonPoint(
            at, step, change, values, decrement, point.decrement, point.taken + 1, lower
        )

    def going(point: _NewtonPoint) -> Bool[Array, ""]:
        stalled = (point.decrement < _QUADRATIC) & (point.decrement > point.before / 2)
        return (point.decrement > goal) & ~stalled & (point.taken <= most)

    unknown, values = jnp.asarray(jnp.inf, sizes.dtype), observed.mean + start.values(times)
    first = _NewtonPoint(
        start, step, step.values(times), values, unknown, unknown, jnp.int32(0), lower
    )
    return lax.while_loop(going, advance, first)
