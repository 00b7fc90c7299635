"""The pure functions that fit a Gaussian process, and the posterior that they return."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxkern.gp.exact import Mode, Observed, posterior_mode, target_axes
from jaxkern.gp.likelihoods import Bernoulli, Likelihood, Normal
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import POSITIVE, nan_unless
from jaxkern.kernels.points import central_row, fresh_views
from jaxkern.machines.arguments import (
    frame_columns,
    hyperparameter,
    in_dtype,
    labelled_data,
    training_data,
)
from jaxkern.machines.gaussian_process import check_size
from jaxkern.machines.model import Model
from jaxkern.machines.problems import TrainingSet
from jaxkern.operators.matrix import KernelMatrix, diagonal
from jaxkern.runtime.compiling import bounded_jit
from jaxkern.solver.state import Status

Result = TypeVar("Result")


class Posterior(eqx.Module):
    """A Gaussian process, given its training rows. It is a pytree.

    With several targets, means and variances have a column for each.

    Attributes:
        model: The mean, as a `Model`. That can be saved, and holds no matrix over pairs of rows.
        log_evidence: The log marginal likelihood with its constants, summed over the targets.
    """

    model: Model
    log_evidence: Float[Array, ""]
    mode: Mode

    @property
    def status(self) -> Int[Array, ""]:
        """A `Status`: `ROUNDING` if the results may be inaccurate, `NOT_FINITE` if they are NaN."""
        return self.model.status

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the status is `CONVERGED`."""
        return self.model.converged

    def __call__(self, X: ArrayLike) -> Float[Array, " m *k"]:
        """The mean of the function on each row of `X`."""
        return self.model(X)

    def variance(self, X: ArrayLike) -> Float[Array, " m *k"]:
        """The variance of the function on each row of `X`, without the noise."""
        kernel, centres, rows = self.model.arguments(X)
        if not len(rows):
            return jnp.zeros((0, *self.model.coef.shape[1:]), centres.dtype)
        return _variance(*fresh_views((kernel, centres, self.mode)), rows, self.status)

    def left_out(self) -> tuple[Float[Array, " n *k"], Float[Array, " n *k"]]:
        """The function's mean and variance on each training row, under the fit to the others.

        They are exact for normal noise, and otherwise one Newton step from the fit to all rows.
        """
        return _left_out(self.mode, self.status)


def fit_gp(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike,
    noise: Any = 1.0,
    weights: ArrayLike | None = None,
) -> Posterior:
    """Gaussian process regression. It is differentiable in the kernel, X, y, noise and weights.

    The kernel is the prior's covariance as it is written, and the prior's mean is zero. So
    standardise `y`, or give the kernel a weight and a constant.

    Args:
        y: One target, or a column for each of several. They share one factorisation.
        noise: The variance of the noise.
        weights: A weight counts as that many copies of its row. One of zero has no derivative.

    Examples:
        >>> import jaxkern as jk
        >>> posterior = jk.fit_gp(jk.Linear(), [[1.0]], [4.0], noise=1.0)
        >>> [round(float(each[0]), 4) for each in (posterior([[1.0]]), posterior.variance([[1.0]]))]
        [2.0, 0.5]
    """
    likelihood = Normal(hyperparameter("noise", noise, POSITIVE))
    kernel, data = training_data(kernel, X, y, weights, intercept=False)
    return fit_posterior(likelihood, kernel, data, frame_columns(X))


def fit_logistic(
    kernel: Kernel, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> Posterior:
    """Gaussian process classification by Laplace's approximation. The function is the log odds.

    It is differentiable in the kernel, X and the weights. There is no intercept: add a constant to
    the kernel.

    Args:
        y: Labels −1 and +1, or a column of them for each of several problems.
        weights: As for `fit_gp`.

    Examples:
        >>> import jaxkern as jk
        >>> posterior = jk.fit_logistic(jk.Linear(), [[-1.0], [1.0]], [-1, 1])
        >>> round(float(posterior([[1.0]])[0]), 3)
        0.675
    """
    kernel, data = labelled_data(kernel, X, y, weights, intercept=False)
    return fit_posterior(Bernoulli(), kernel, data, frame_columns(X))


@bounded_jit(3)
def fit_posterior(
    likelihood: Likelihood, kernel: Kernel, data: TrainingSet, columns: tuple | None = None
) -> Posterior:
    """The posterior under any likelihood, for arguments from `training_data`."""
    (X, y, weights), likelihood = data, in_dtype(likelihood, data.X)
    check_size("A Gaussian process", len(X))
    K = KernelMatrix.of(kernel, X).dense()
    mode = posterior_mode(K, Observed(likelihood, y, weights))
    zero, status = jnp.zeros((), X.dtype), mode.status.max()
    model = Model(
        kernel,
        X,
        mode.coef,
        intercept=mode.intercept,
        status=status,
        violation=jnp.where(status == Status.CONVERGED.value, zero, jnp.inf),
        gap=zero,
        rounds=jnp.int32(1),
        support=jnp.ones(len(X), bool),
        warm=None,
        classifies=isinstance(likelihood, Bernoulli),
        columns=columns,
    )
    return Posterior(model.nan_if_failed(), _nan_if_failed(mode.log_evidence.sum(), status), mode)


def _for_each_target(function: Callable[[Mode], Result], mode: Mode) -> Result:
    if mode.coef.ndim == 1:
        return function(mode)
    return jax.vmap(function, (target_axes(mode.precision.roots.ndim == 1),), 1)(mode)


def _nan_if_failed(value: Array, status: Array) -> Array:
    return nan_unless(status < Status.NOT_FINITE.value, value)


@bounded_jit()
def _variance(kernel: Kernel, centres: Array, mode: Mode, X: Array, status: Array) -> Array:
    X, origin = X.astype(centres.dtype), central_row(centres)
    old, new = (KernelMatrix.of(kernel, rows, origin) for rows in (centres, X))
    cross, prior = old.dense(new), diagonal(kernel, X)
    found = _for_each_target(lambda own: own.precision.variances(cross, prior), mode)
    return _nan_if_failed(found, status)


@bounded_jit()
def _left_out(mode: Mode, status: Array) -> tuple[Array, Array]:
    mean, variance = _for_each_target(Mode.left_out, mode)
    return _nan_if_failed(mean, status), _nan_if_failed(variance, status)
