"""The criteria that a Gaussian process gives from one fit: the evidence, and leave-one-out."""

import abc
import copy
import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.gp.exact import Coefficients, Mode, Observed, posterior_mode
from jaxkern.gp.likelihoods import Normal
from jaxkern.machines.gaussian_process import (
    Covariance,
    enough_memory,
    find_mode,
    padded_gram,
)
from jaxkern.machines.machine import summed
from jaxkern.machines.repeats import Points
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import in_threads, serial_blas
from jaxkern.solver.state import Status
from jaxkern.tuning.criteria import Batched, Measure
from jaxkern.tuning.mixed_model import MOST_VARIANCE, MixedModel
from jaxkern.tuning.rounds import has_batches
from jaxkern.tuning.space import Setting

# Up to this many rows, the threads of BLAS gain less than their spinning then takes from XLA.
_SERIAL = 2048


# From a posterior to its nats, and to the sum of squares that normal noise adds to those.
Terms: TypeAlias = Callable[[Mode, Observed], tuple[Array, Array]]


class _Found(NamedTuple):
    """The nats of all problems, their gradient, and the modes of each batch for a warm start."""

    nats: float
    gradient: Any
    modes: list[list[Coefficients | None]]


class ProcessCriterion(Batched):
    """A negative log likelihood of a `MixedModel` on some points, per row.

    For numbers, the overall variance is profiled out, so that only `alpha` is left to tune.

    Args:
        for_plain_fit: Whether the tuned machine will be fitted without random effects.
    """

    smooth: ClassVar[bool] = True

    def __init__(
        self,
        X: Float[np.ndarray, "n d"],
        points: Points,
        n_jobs: int | None,
        for_plain_fit: bool = False,
    ) -> None:
        self.X, self.points, self.n_jobs, self.count = X, points, n_jobs, len(points)
        self.for_plain_fit, self._heaviest = for_plain_fit, points.counts.max()
        # The positions of the points that are fitted together.
        self._spans: list[np.ndarray] = [np.arange(len(points))]
        self.n_fits = points.means.shape[1]

    @staticmethod
    @abc.abstractmethod
    def terms(mode: Mode, observed: Observed) -> tuple[Array, Array]:
        """Its `Terms`."""

    def extended(self, setting: Setting) -> MixedModel:
        model = MixedModel.starting(setting, self.points)
        if setting.machine.intercept and has_batches(len(self.points)):
            # A batch may hold one class only, and so cannot have an intercept of its own.
            share = np.average(self.points.means, axis=0, weights=self.points.counts)
            model = dataclasses.replace(model, odds=(1 + share) / (1 - share))
        return model.for_plain_fit(self.points) if self.for_plain_fit else model

    def on_batches(self, batches: list[Int[np.ndarray, " b"]]) -> Self:
        # The copy keeps `_heaviest`: a setting that it allows must be allowed on all points.
        found, points = copy.copy(self), self.points.take(np.concatenate(batches))
        found.X, found.count, found.batches = self.X[points.rows], len(points), batches
        found.points = dataclasses.replace(points, rows=np.arange(len(points)))
        found._spans = np.split(found.points.rows, np.cumsum(list(map(len, batches)))[:-1])
        return found

    def inputs(self) -> Any:
        return self.X, self.points.problems(), self.points.squares, dict(self.points.effects)

    def fit(self, setting: Setting, near: list[Any] | None) -> list[Any]:
        assert isinstance(setting, MixedModel)
        matrix, counts = Tiled(setting.kernel, self.X), self.points.counts
        with enough_memory(size := len(self._spans[0])), serial_blas(size <= _SERIAL):
            batches = self._fitted(setting, matrix, near and near[0].modes)
            # The profiled variance couples the batches, so each must know the others' squares.
            own = np.zeros((len(batches), self.n_fits))
            if len(batches) > 1 and not setting.machine.classifies:
                own = np.array(self._terms(self.terms, batches))[:, 1]
            others, count = self.points.squares.sum(axis=0) + own.sum(axis=0) - own, counts.sum()

            def one(k: int) -> tuple[float, dict[str, Any]]:
                rows, share = self.points.rows[self._spans[k]], counts[self._spans[k]].sum() / count
                nats, by = batches[k].nats_and_gradient(self.terms, others[k], count, share)
                return nats, by | {"gram": matrix.pullback_dense(rows, by["gram"], self.n_jobs)}

            nats, by = summed(in_threads(one, range(len(batches)), self.n_jobs))
        variance = max(batch.largest_variance() for batch in batches)
        nats = nats if variance <= MOST_VARIANCE * self._least_noise(setting) else math.nan
        gradient = by["gram"], *setting.gradient(by["amplitude"], by["variances"], by["mean"])
        return [_Found(float(nats), gradient, [batch.modes for batch in batches])]

    def by_row(self, setting: Setting, fits: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(setting, MixedModel)
        batches = self._fitted(setting, Tiled(setting.kernel, self.X), fits[0].modes)
        each = zip(self._terms(_left_out_terms, batches), self._spans, strict=True)
        nats, squares = np.concatenate([terms[..., : len(span)] for terms, span in each], axis=2)
        if not setting.machine.classifies:
            counts, squares = self.points.counts, squares + self.points.squares.T
            noise = (squares.sum(axis=1, keepdims=True) / counts.sum()).clip(1e-300)
            nats = nats + (squares / noise + counts * np.log(noise)) / 2
        return nats.sum(axis=0), self.points.counts

    def _fitted(self, setting: MixedModel, matrix: Tiled, guesses: Any) -> list["_Batch"]:
        """The batches at their modes, which are sought from the `guesses` of each, if any."""
        shared = self.batches and setting.odds is not None
        means = np.log(np.asarray(setting.odds)) if shared else [None] * self.n_fits

        def one(k: int) -> _Batch:
            points = self.points.take(self._spans[k], pool=False)
            covariance = setting.covariance(padded_gram(matrix, points.rows), points)
            targets = list(map(setting.process.observed, points.problems(), means))
            starts = guesses[k] if guesses else [None] * self.n_fits
            modes = list(map(partial(find_mode, covariance), targets, starts))
            return _Batch(covariance, targets, modes)

        return in_threads(one, range(len(self._spans)), self.n_jobs)

    def _terms(self, terms: Terms, batches: list["_Batch"]) -> list[np.ndarray]:
        return in_threads(lambda batch: batch.evaluate(terms), batches, self.n_jobs)

    def _least_noise(self, setting: MixedModel) -> float:
        """The least variance that a point shares with no other."""
        shared = "groups" in setting.variances
        return 1 / self._heaviest + (0 if shared else setting.variances.get("repeats", 0))

    def measure(self, setting: Setting, fits: list[Any]) -> Measure:
        if not math.isfinite(nats := float(fits[0].nats)):
            return Measure(math.inf, math.inf, math.nan, Status.NOT_FINITE)
        return Measure(nats / self.points.counts.sum(), nats, -nats, Status.CONVERGED)

    def gradients(self, setting: Setting, fits: list[Any]) -> list[Any]:
        return [fits[0].gradient]


class Evidence(ProcessCriterion):
    """The marginal likelihood: that of predicting each row from those before it.

    So it is a validation loss, which takes one fit in place of one for each fold, and is smoother
    than theirs.
    """

    names = ("evidence", "evidence")
    # It charges for every length that it uses, so they need less shrinkage than on folds.
    width: ClassVar[float] = 2.0

    @staticmethod
    def terms(mode: Mode, observed: Observed) -> tuple[Array, Array]:
        if isinstance(observed.likelihood, Normal):
            return mode.precision.log_determinant() / 2, jnp.sum(mode.coef * observed.y)
        return -mode.log_evidence, jnp.zeros(())


class PseudoLikelihood(ProcessCriterion):
    """The likelihood of predicting each point from all others (Rasmussen and Williams, 5.4.2)."""

    names = ("leave_one_out", "leave_one_out")
    width: ClassVar[float] = 1.0

    @staticmethod
    def terms(mode: Mode, observed: Observed) -> tuple[Array, Array]:
        return jax.tree.map(jnp.sum, _left_out_terms(mode, observed))


def _left_out_terms(mode: Mode, observed: Observed) -> tuple[Array, Array]:
    """The pseudo-likelihood's `Terms` for each point."""
    (means, variances), y, weights = mode.left_out(), observed.y, observed.weights
    if isinstance(observed.likelihood, Normal):
        ratios = 1 + weights * variances
        return jnp.log(ratios) / 2, weights * (y - means) ** 2 / ratios
    return -weights * observed.likelihood.log_density(y, means), jnp.zeros_like(y)


# Those by the names that `loss` takes.
PROCESS_CRITERIA = {kind.names[0]: kind for kind in (Evidence, PseudoLikelihood)}


class _Batch(NamedTuple):
    """Points that are fitted together, with the targets and the mode of each problem."""

    covariance: Covariance
    targets: list[Observed]
    modes: list[Coefficients | None]

    def largest_variance(self) -> float:
        gram, amplitude, variances, _ = self.covariance
        return amplitude * gram.diagonal().max() + sum(variances.values())

    def evaluate(self, terms: Terms) -> Float[np.ndarray, "2 k *n"]:
        """Each problem's terms."""
        pairs = zip(self.targets, self.modes, strict=True)
        return np.stack([_evaluate(terms, self.covariance, *pair) for pair in pairs], axis=1)

    def nats_and_gradient(
        self, terms: Terms, others: Float[np.ndarray, " k"], count: float, share: float
    ) -> tuple[float, dict[str, Any]]:
        """Its part of the nats of all problems, with the gradient in its covariance and means.

        Args:
            others: For each problem, the sum of squares outside this batch.
            count: The observations in all batches, of which it has this `share`.
        """
        nats, total, means = 0.0, None, list[float]()
        for observed, mode, squares in zip(self.targets, self.modes, others, strict=True):
            found = _with_gradient(terms, self.covariance, observed, mode, squares, count)
            (own, profiled), by, by_mean = jax.device_get(found)
            nats, means = nats + own + share * profiled, [*means, by_mean]
            total = by if total is None else jax.tree.map(np.add, total, by)
        assert total is not None
        return nats, total._asdict() | {"mean": np.array(means)}


@host_jit(0)
def _evaluate(
    terms: Terms, covariance: Covariance, observed: Observed, known: Coefficients | None
) -> Array:
    return jnp.stack(terms(posterior_mode(covariance.matrix(), observed, known), observed))


@host_jit(0)
def _with_gradient(
    terms: Terms,
    covariance: Covariance,
    observed: Observed,
    known: Coefficients | None,
    others: Array,
    count: Array,
) -> tuple[tuple[Array, Array], Covariance, Array]:
    @eqx.filter_grad(has_aux=True)
    def gradient(both: tuple[Covariance, Array]) -> tuple[Array, tuple[Array, Array]]:
        seen = dataclasses.replace(observed, mean=both[1])
        own, squares = terms(posterior_mode(both[0].matrix(), seen, known), seen)
        profiled = count / 2 * jnp.log(jnp.maximum((squares + others) / count, 1e-300))
        profiled = profiled if isinstance(seen.likelihood, Normal) else jnp.zeros(())
        return own + profiled, (own, profiled)

    by, nats = gradient((covariance, observed.mean))
    return nats, by[0], by[1]
