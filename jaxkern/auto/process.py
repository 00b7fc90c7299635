"""The Gaussian process of an automatic model: its fits to `Points`, given their kernel matrix.

It is kernel logistic regression for classes and kernel ridge for numbers. It is fitted with the
points' random effects, and predicts without them, as it must for a new row.
"""

import dataclasses
import operator
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.auto.plan import Limits
from jaxkern.gp.exact import Coefficients, Observed, posterior_mode
from jaxkern.gp.likelihoods import Normal
from jaxkern.machines.gaussian_process import Covariance, find_mode, solve
from jaxkern.machines.repeats import Points
from jaxkern.runtime.compiling import host_jit
from jaxkern.solver.arrays import dot
from jaxkern.tuning.mixed_model import MixedModel

# Ridge's `alpha` is raised by this factor at a time, until the loss is that much above its least.
_ALPHA_STEP, _PAST_THE_LEAST = 8, 1.05
_LEAST_ALPHA = 1e-9


class ProcessFit(NamedTuple):
    """A fit for each column of the targets, with each point's value under the fit to the others.

    Attributes:
        loss: That of those values, under the points' full weights.
    """

    coef: Float[np.ndarray, "m k"]
    intercept: Float[np.ndarray, " k"]
    left_out: Float[np.ndarray, "m k"]
    loss: float


def fit_process(
    model: MixedModel, points: Points, gram: Float[np.ndarray, "m m"], left_out: bool = False
) -> ProcessFit:
    """Without `left_out`, those values and their loss are NaN."""
    covariance, size = model.covariance(gram, points), len(points)
    coef, intercept = np.zeros(points.means.shape), np.zeros(points.means.shape[1])
    values, losses = np.full((2, *coef.shape), np.nan)
    for k, problem in enumerate(points.problems()):
        observed = model.process.observed(problem)
        if left_out and size > 1:
            found, *own = jax.device_get(
                _with_left_out(covariance, observed, find_mode(covariance, observed))
            )
            values[:, k], losses[:, k] = (each[:size] for each in own)
        else:
            found = solve(covariance, observed)
        coef[:, k] = covariance.amplitude * found.coef[:size]
        intercept[k] = observed.mean + found.intercept
    return ProcessFit(coef, intercept, values, float(points.weights @ np.nansum(losses, axis=1)))


@host_jit()
def _with_left_out(
    covariance: Covariance, observed: Observed, known: Coefficients | None
) -> tuple[Coefficients, Array, Array]:
    """The mode, the kernel's part of each point's value without that point, and its loss."""
    mode = posterior_mode(covariance.matrix(), observed, known)
    solution, values = Coefficients(mode.coef, mode.intercept), mode.left_out()[0]
    if "groups" in covariance.codes:
        # Leaving a point out subtracts a multiple of its column of the inverse from `coef`.
        inverse, roots = mode.precision.inverse(), mode.precision.roots
        K = covariance.amplitude * covariance.gram
        own = jnp.sum(inverse * K * roots[None, :], axis=1) / roots
        values = (
            observed.mean + solution.values(partial(dot, K)) - own * mode.coef / inverse.diagonal()
        )
    log_density = partial(observed.likelihood.log_density, observed.y)
    # Without its constant, the loss of a number is half its squared error.
    least = log_density(observed.y) if isinstance(observed.likelihood, Normal) else 0
    return solution, values, least - log_density(values)


def fold_values(
    model: MixedModel,
    points: Points,
    gram: Float[np.ndarray, "m m"],
    train: Int[np.ndarray, " t"],
    mean: Float[np.ndarray, " k"],
) -> Float[np.ndarray, "m k"]:
    """The points' values under a fit to some, shifted so that they have this `mean`.

    A fold whose test rows have more of a class has less of it to train on. Without the shift, that
    would look like a kernel that misleads.
    """
    coef = fit_process(model, points.take(train), gram[np.ix_(train, train)]).coef
    values = gram[:, train] @ coef
    return values - values.mean(axis=0) + mean


def effective_counts(model: MixedModel, points: Points) -> Float[np.ndarray, " m"]:
    """The counts at which the points would be as noisy without the random effect of repeats."""
    if "repeats" not in points.effects:
        return points.counts
    shared = model.variances["repeats"] / model.process.noise
    return points.counts / (1 + shared * points.counts)


@dataclasses.dataclass(frozen=True)
class Proposal:
    """A model and a weighting of all points, with its `fit` to the `stored` ones.

    Attributes:
        gram: The kernel matrix of those.
    """

    model: MixedModel
    points: Points
    stored: Int[np.ndarray, " s"]
    gram: Float[np.ndarray, "s s"]
    fit: ProcessFit

    @classmethod
    def of(cls, model: MixedModel, points: Points, stored: np.ndarray, gram: np.ndarray) -> Self:
        fit = fit_process(model, points.take(stored), gram, left_out=True)
        return cls(model, points, stored, gram, fit)

    @property
    def loss(self) -> float:
        return self.fit.loss

    @property
    def mean(self) -> Float[np.ndarray, " k"]:
        """That of its leave-one-out values."""
        return np.nan_to_num(self.fit.left_out).mean(axis=0)


def best_of(*proposals: Proposal) -> Proposal:
    """The first with the least loss."""
    return min(proposals, key=operator.attrgetter("loss"))


def with_best_alpha(learned: Proposal, lower_too: bool, limits: Limits) -> Proposal:
    """Ridge regression with another `alpha`, if that lowers the leave-one-out loss.

    Where the noise is far from equal, the evidence takes it for signal and interpolates it. So
    larger values are tried. Smaller ones are needed only if `alpha` was not learned.
    """
    best, variance = learned, learned.model.gain * learned.gram.diagonal().mean()
    for step in (_ALPHA_STEP, 1 / _ALPHA_STEP) if lower_too else (_ALPHA_STEP,):
        last, values = learned, learned.model.values()
        while last.loss <= _PAST_THE_LEAST * best.loss and limits.seconds_left > 0:
            values["alpha"] = step * values["alpha"]
            if not _LEAST_ALPHA < values["alpha"] / variance < _ALPHA_STEP:
                break
            model = learned.model.with_values(values)
            last = Proposal.of(model, learned.points, learned.stored, learned.gram)
            best = best_of(best, last)
    return best
