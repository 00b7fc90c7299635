"""The Gaussian process of an automatic model: its fits to `Points`, given their kernel matrix.

It is kernel logistic regression for classes and kernel ridge for numbers. It is fitted with the
points' random effects, and predicts without them, as it must for a new row.
"""

import dataclasses
import operator
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxkern.auto.plan import Limits
from jaxkern.machines.gaussian_process import HostPosterior
from jaxkern.machines.repeats import Points
from jaxkern.tuning.evidence import MixedModel

# Ridge's `alpha` is raised by this factor at a time, until the loss is that much above its least.
_ALPHA_STEP, _PAST_THE_LEAST = 8, 1.05
_LEAST_ALPHA = 1e-9


class ProcessFit(NamedTuple):
    """A fit for each column of the targets, with each point's value under the fit to the others."""

    coef: Float[np.ndarray, "m k"]
    intercept: Float[np.ndarray, " k"]
    left_out: Float[np.ndarray, "m k"]


def fit_process(
    model: MixedModel, points: Points, gram: Float[np.ndarray, "m m"], left_out: bool = False
) -> ProcessFit:
    """Without `left_out`, those values are NaN and the matrix `gram` is overwritten."""
    amplitude = model.gain * float(model.process.amplitude)
    A = np.multiply(gram, amplitude, out=None if left_out else gram)
    points.add_effects(A, {name: model.variances[name] for name in points.effects})
    coef, intercept = np.zeros(points.means.shape), np.zeros(points.means.shape[1])
    values = np.full(coef.shape, np.nan)
    for k, problem in enumerate(points.problems()):
        if model.machine.classifies and (np.abs(problem.y.mean()) == 1):
            # A fold may lack a class. Laplace's rule of succession gives its odds.
            intercept[k] = problem.y[0] * np.log(points.counts.sum() + 1)
            continue
        found = model.process.posterior(A, problem)
        coef[:, k], intercept[k] = amplitude * found.coef, found.intercept
        if left_out and len(points) > 1:
            values[:, k] = _left_out(found, points, amplitude, gram)
    return ProcessFit(coef, intercept, values)


def _left_out(
    found: HostPosterior, points: Points, amplitude: float, gram: np.ndarray
) -> np.ndarray:
    """The kernel's part of each point's value, under the fit to the other points."""
    if "groups" not in points.effects:
        # No other point shares an effect with it.
        return found.left_out()
    # Leaving a point out subtracts a multiple of its column of the inverse from the coefficients.
    inverse = found.factor.inverse
    products = inverse * gram
    own = products.sum(axis=0) + products.sum(axis=1) - products.diagonal()
    change = own * found.coef / inverse.diagonal()
    return amplitude * (gram @ found.coef - change) + found.intercept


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
        loss: Their leave-one-out loss, under their full weights.
    """

    model: MixedModel
    points: Points
    stored: Int[np.ndarray, " s"]
    gram: Float[np.ndarray, "s s"]
    fit: ProcessFit
    loss: float

    @classmethod
    def of(cls, model: MixedModel, points: Points, stored: np.ndarray, gram: np.ndarray) -> Self:
        fit = fit_process(model, some := points.take(stored), gram, left_out=True)
        losses = model.process.losses(some.means, np.nan_to_num(fit.left_out))
        return cls(model, points, stored, gram, fit, float(some.weights @ losses.sum(axis=1)))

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
