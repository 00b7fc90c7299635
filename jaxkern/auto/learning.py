"""Learning one member's kernel: Adam on the leave-one-out loss of batches of near neighbours.

A step costs the same however many rows there are, and all members share its program. It runs in
float32. The priors' widths are estimated on the way, by MacKay's (1992) update.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from jaxkern.auto.kernels import BlockPrior, Blocks, KernelFamily
from jaxkern.auto.losses import MemberLoss, Sites, design_effect
from jaxkern.gp.cholesky import lower_factor
from jaxkern.gp.exact import Precision
from jaxkern.kernels.base import Kernel
from jaxkern.machines.repeats import Points
from jaxkern.runtime.arrays import padded_rows, slices
from jaxkern.runtime.compiling import full_precision, host_jit
from jaxkern.runtime.threads import stop_if_cancelled
from jaxkern.solver.arrays import AnyArray, namespace

# The rows of a batch, and the most batches of a step.
BATCH, BATCHES = 128, 8
_ADAM = optax.scale_by_adam(b1=0.8, b2=0.95, eps=1e-12)
# The first learning rate is this over the square root of the search's steps.
_RATE = 1.1
# The widths adapt after this share of the search, by this share of the way at each step. Their
# first values count as this many well-determined parameters.
_ADAPT_AFTER, _ADAPT_RATE, _WIDTH_PRIOR = 0.2, 0.1, 2
# The noise is at least this share of the kernel's variance. The share grows if a factor fails.
_JITTER = 1e-5
# The rows that are projected at once.
_TILE = 1024


class Noise(NamedTuple):
    """What a member adds to its sites.

    Attributes:
        correlation: That of the noise among identical rows: one for copies, zero for replicates.
        floor: A variance that is added to each point's.
        groups: The variance of a group's effect.
    """

    correlation: AnyArray
    floor: AnyArray
    groups: AnyArray

    def copies(self, weights: AnyArray) -> AnyArray:
        """The independent rows that points of these weights are worth."""
        return weights / (1 + self.correlation * (weights - 1).clip(0))

    def precisions(self, sites: Sites, weights: AnyArray) -> AnyArray:
        return 1 / (1 / (sites.precisions * self.copies(weights)) + self.floor)


class Hypothesis(eqx.Module):
    """A family of kernels with a loss. Its parameters are one vector, in blocks."""

    family: KernelFamily
    loss: MemberLoss

    def priors(self) -> dict[str, BlockPrior]:
        own = {name: BlockPrior((), 1.5) for name in ("gain", "correlation", "groups")}
        return own | self.loss.priors() | self.family.priors()

    def blocks(self, point: Float[AnyArray, " p"]) -> Blocks:
        priors = self.priors()
        ends = np.cumsum([math.prod(prior.shape) for prior in priors.values()])
        parts = zip(priors.items(), namespace(point).split(point, ends[:-1]), strict=True)
        return {name: part.reshape(prior.shape) for (name, prior), part in parts}

    def prior_at(self, blocks: Blocks, jitter: AnyArray) -> tuple[Kernel, Noise]:
        # These three may have far to go, and so move at twice the rate.
        exp = namespace(blocks["gain"]).exp
        gain, odds, groups = (exp(2 * blocks[name]) for name in ("gain", "correlation", "groups"))
        kernel = self.family.kernel(blocks, gain * self.loss.gain)
        floor = jitter * self.family.variance(kernel)
        return kernel, Noise(odds / (1 + odds), floor, groups * self.loss.gain)


class _Batches(NamedTuple):
    """Arrays with an entry for each row of each batch. Padding has a `count` of zero.

    Attributes:
        counts: The weights of the likelihood.
        weights: Those of the loss.
    """

    X: AnyArray
    y: AnyArray
    sites: Sites
    counts: AnyArray
    weights: AnyArray
    groups: AnyArray | None


class _Judged(NamedTuple):
    """Each row's left-out mean and variance, and its residuals under the loss."""

    means: AnyArray
    variances: AnyArray
    residuals: AnyArray


@dataclasses.dataclass(frozen=True)
class SearchData:
    """The points as the search takes them.

    Attributes:
        X: Their rows in float32, as the family's kernels take them.
        counts: Their full weights, in units of one observation.
    """

    X: Float[np.ndarray, "m w"]
    points: Points
    counts: Float[np.ndarray, " m"]

    @property
    def groups(self) -> Int[np.ndarray, " m"] | None:
        return self.points.effects.get("groups")


class KernelSearch:
    """The state of one member's descent.

    Args:
        rows: The points by which it is judged. It does not see the others' targets.

    Attributes:
        sites: Those of all points.
        loss: The recent mean of the nats, or for numbers of the squared errors.
    """

    def __init__(
        self, hypothesis: Hypothesis, data: SearchData, rows: Int[np.ndarray, " n"], seed: int
    ) -> None:
        self.hypothesis, self.data, self.rows = hypothesis, data, rows
        self.sites = hypothesis.loss.sites(data.points.means)
        self.steps, self.loss, self._jitter = 0, math.nan, _JITTER
        self._random, self._single = np.random.default_rng(seed), jax.tree.map(_single, hypothesis)
        priors = list(hypothesis.priors().values())
        self._block = np.repeat(range(len(priors)), [math.prod(each.shape) for each in priors])
        self._first_widths = self._widths = np.array([each.width for each in priors])
        self._adapts = np.array([each.adapts for each in priors])
        spreads = np.array([each.spread for each in priors])[self._block]
        self._point = (spreads * self._random.normal(size=len(spreads))).astype(np.float32)
        zeros = np.zeros_like(self._point)
        self._adam = optax.ScaleByAdamState(np.int32(0), zeros, zeros)
        self._gradient, self._information = zeros, zeros
        weights = data.counts[rows]
        # Recent sums: the two sides of the design effect, the squared residuals, and the weights.
        self._sums = np.array([weights @ weights / weights.sum(), 1, 1, 1]) * 1e-3
        self._queue: list[np.ndarray] = []

    def prior(self) -> tuple[Kernel, Noise]:
        """The present kernel on the search's rows, and its noise."""
        return self.hypothesis.prior_at(self._blocks(), np.float64(self._jitter))

    def outputs(self) -> tuple[float, Float[np.ndarray, " k"]]:
        """The factor and the offsets that turn the process's values into the model's outputs."""
        return self.hypothesis.loss.outputs(self._blocks())

    def _blocks(self) -> Blocks:
        return self.hypothesis.blocks(self._point.astype(float))

    def descend(self, progress: Float[np.ndarray, " s"]) -> None:
        """Take a step at each of these evenly spaced shares of the whole search."""
        rounds, rate = self.steps // len(progress), _RATE * (progress[1] - progress[0]) ** 0.5
        count, coordinates = min(BATCHES, -(-len(self.rows) // BATCH)), None
        # The metric changes most at first. Later, a large table's batches last many rounds.
        if not rounds & (rounds - 1):
            self._queue.clear()
        for share in progress:
            stop_if_cancelled()
            while len(self._queue) < count:
                coordinates = self._coordinates(self.rows) if coordinates is None else coordinates
                found = neighbourhoods(coordinates, self._random)
                self._queue += [self.rows[found[k]] for k in self._random.permutation(len(found))]
            batches, self._queue = self._queue[:count], self._queue[count:]
            self._step(np.array(batches), rate * (1 + math.cos(math.pi * share)) / 2)
            if share > _ADAPT_AFTER:
                self._estimate_widths()

    def settle(self) -> None:
        """Give all points their sites under the learned kernel, which stays as it is."""
        if not self.hypothesis.loss.moves_sites:
            return
        coordinates = self._coordinates(np.arange(len(self.data.X)))
        for _ in range(2):
            batches = np.array(neighbourhoods(coordinates, self._random))
            for span in slices(len(batches), BATCHES):
                stop_if_cancelled()
                self._evaluate(batches[span], np.zeros(batches[span].shape), 0)

    def _coordinates(self, rows: np.ndarray) -> Float[np.ndarray, "n p"]:
        if len(rows) <= BATCH:
            return np.zeros((len(rows), 1))
        tiles = (self.data.X[padded_rows(rows[span], _TILE)] for span in slices(len(rows), _TILE))
        return np.vstack([_coordinates(self._single, self._point, X) for X in tiles])[: len(rows)]

    def _step(self, rows: Int[np.ndarray, "b r"], rate: float) -> None:
        data, random, share = self.data, self._random, min(rows.size / len(self.rows), 1)
        weights = data.counts[rows] * self._sums[1] / self._sums[0] * len(self.rows) / rows.size
        # With these signs, the gradient varies as it would between tables, even if every step has
        # all rows. That variance is the Fisher information.
        signed = weights * (1 + share**0.5 * random.choice([-1, 1], rows.shape))
        nats, residuals, gradient, point, adam = self._evaluate(rows, signed, rate)
        if not (valid := np.isfinite(residuals).all(axis=(1, 2))).any():
            return
        rows, residuals = rows[valid].ravel(), np.concatenate(residuals[valid])
        counts, groups = data.counts[rows], None if data.groups is None else data.groups[rows]
        squares = data.points.squares[rows].sum(axis=1) * counts / data.points.weights[rows]
        effect = design_effect(
            residuals, counts, squares * self.hypothesis.loss.counts_rows, groups
        )
        sums = np.array([*effect, counts @ np.sum(residuals**2, axis=1), counts.sum()])
        self._sums = (self._sums + sums) / 2 + 1e-9 * counts.sum()
        total = counts @ nats[valid].ravel() if self.hypothesis.loss.counts_rows else sums[2]
        self.loss = total / counts.sum()
        if np.isfinite(point).all():
            self._point, self._adam = point, adam
            change = (gradient - self._gradient) ** 2 / 2 * share * (self.steps > 0)
            self._information = self._information + (change - self._information) / min(
                self.steps + 1, 10
            )
            self._gradient, self.steps = gradient, self.steps + 1

    def _estimate_widths(self) -> None:
        determined = 1 - 1 / (1 + self._information * self._widths[self._block] ** 2)
        squares, counts = (np.bincount(self._block, each) for each in (self._point**2, determined))
        found = np.sqrt((squares + _WIDTH_PRIOR * self._first_widths**2) / (counts + _WIDTH_PRIOR))
        self._widths = self._widths * (found / self._widths) ** (_ADAPT_RATE * self._adapts)

    def _evaluate(self, rows: np.ndarray, weights: np.ndarray, rate: float) -> tuple:
        """Judge some batches, and move their sites.

        Returns:
            Each row's nats and residuals, the gradient, and the next point and state of Adam.
        """
        data, (count, size), loss = self.data, rows.shape, self.hypothesis.loss

        # Padding repeats a row, and gives it no weight.
        full = rows[np.arange(BATCHES).clip(max=count - 1)][:, np.arange(BATCH).clip(max=size - 1)]
        both = np.zeros((2, BATCHES, BATCH))
        both[:, :count, :size] = data.counts[rows], weights
        X, y, sites = data.X[full], data.points.means[full], self.sites.take(full)
        groups = None if data.groups is None else data.groups[full]
        batches = _Batches(X, y, sites, both[0], both[1], groups)
        scalars = np.array([rate, self._jitter, self._sums[2] / self._sums[3]])
        state = self._point, self._adam, self._widths[self._block]
        found = _descend(self._single, *jax.tree.map(_single, (*state, scalars, batches, count)))
        nats, judged, correlation, *rest = jax.tree.map(np.asarray, found)
        means, variances, residuals = (each[:count, :size] for each in judged)
        if not (valid := np.isfinite(residuals).all(axis=(1, 2))).all():
            self._jitter = min(2 * self._jitter, 1e-2)
        if loss.moves_sites and len(rows := rows[valid].ravel()):
            copies = Noise(correlation, 0, 0).copies(data.counts[rows])
            cavity = np.concatenate(means[valid]), variances[valid].ravel().clip(0)
            moved = loss.moved(self.sites.take(rows), data.points.means[rows], *cavity, copies)
            self.sites.targets[rows], self.sites.precisions[rows] = moved
        return nats[:count, :size], residuals, *rest


def _single(leaf: Any) -> Any:
    """In 32 bits, unless it is JAX's. Those are a sparse matrix's, which casts them itself."""
    if isinstance(leaf, jax.Array):
        return leaf
    leaf = np.asarray(leaf)
    return leaf.astype(np.float32 if leaf.dtype.kind == "f" else np.int32, copy=False)


def neighbourhoods(
    coordinates: Float[np.ndarray, "n p"], random: np.random.Generator
) -> list[Int[np.ndarray, " r"]]:
    """The leaves of a random projection tree, each of a whole batch. A few rows are in two."""

    def leaves(rows: np.ndarray) -> Iterator[np.ndarray]:
        if len(rows) <= BATCH:
            yield rows
            return
        own = coordinates[rows]
        # The rows are in random order, so this is the direction between two random ones.
        direction = own[0] - own[-1] + 1e-6 * random.normal(size=own.shape[1])
        heights = own @ direction.astype(own.dtype)
        order, count = np.argsort(heights, kind="stable"), -(-len(rows) // BATCH)
        for side in (order[: count // 2 * BATCH], order[(count // 2 - count) * BATCH :]):
            yield from leaves(rows[random.permutation(side)])

    return list(leaves(random.permutation(len(coordinates))))


@host_jit()
@full_precision
def _coordinates(hypothesis: Hypothesis, point: Array, X: Array) -> Array:
    return hypothesis.family.coordinates(hypothesis.blocks(point), X)


@host_jit()
@full_precision
def _descend(
    hypothesis: Hypothesis,
    point: Array,
    adam: optax.OptState,
    widths: Array,
    scalars: Array,
    batches: _Batches,
    count: Array,
) -> tuple:
    """Judge the first `count` batches, and take a step from `point`."""
    rate, jitter, scale = scalars

    def parts(point: Array) -> tuple[Any, Any]:
        blocks = hypothesis.blocks(point)
        own = {name: blocks[name] for name in hypothesis.loss.priors()}
        kernel, noise = hypothesis.prior_at(blocks, jitter)
        # The loop differentiates the kernel's own parameters. Their pullback follows it, once.
        values = {id(p.value) for node in kernel.walk() for p in node.own_parameters().values()}
        tuned, rest = eqx.partition(kernel, lambda leaf: id(leaf) in values)
        return (tuned, noise, own), rest

    tuned, pullback, rest = jax.vjp(parts, point, has_aux=True)

    def total(tuned: Any, batch: _Batches) -> tuple[Array, tuple[Array, _Judged]]:
        own_parameters, noise, own = tuned
        alone, (means, variances) = _left_out(eqx.combine(own_parameters, rest), noise, batch)
        nats, residuals = hypothesis.loss.judge(own, batch.y, means, variances, scale)
        return jnp.sum(batch.weights * nats), (nats, _Judged(alone[0], alone[1], residuals))

    def add(number: Array, sums: tuple) -> tuple:
        gradient, found = jax.grad(total, has_aux=True)(
            tuned, jax.tree.map(lambda a: a[number], batches)
        )
        valid = jnp.isfinite(found[0]).all()
        return (
            jax.tree.map(lambda sum, part: sum + jnp.where(valid, part, 0), sums[0], gradient),
            jax.tree.map(lambda all, part: all.at[number].set(part), sums[1], found),
        )

    like = batches.counts, _Judged(batches.sites.targets, batches.counts, batches.y)
    sums, (nats, judged) = lax.fori_loop(0, count, add, jax.tree.map(jnp.zeros_like, (tuned, like)))
    (gradient,) = pullback(sums)
    # optax raises a float to the power of its integer count.
    with jax.numpy_dtype_promotion("standard"):
        step, adam = _ADAM.update(gradient + point / widths**2, adam)
    return nats, judged, tuned[1].correlation, gradient, point - rate * step, adam


def _left_out(kernel: Kernel, noise: Noise, batch: _Batches) -> tuple[tuple, tuple]:
    """Each row's mean and variance without it, and then without its group and with its noise."""
    real = batch.counts > 0
    points = kernel.prepare(batch.X, batch.X[0])
    # The matrix is symmetric, so its derivative is twice that through its left side.
    left = jax.tree.map(
        lambda a: 2 * a - lax.stop_gradient(a) if a.dtype.kind == "f" else a, points
    )
    K = kernel.block(left, lax.stop_gradient(points))
    K = (K + K.T) / 2
    if batch.groups is not None:
        together = batch.groups[:, None] == batch.groups[None, :]
        K += jnp.where(together, noise.groups, 0)
    roots = noise.precisions(batch.sites, jnp.where(real, batch.counts, 1)) ** 0.5
    mask = real.astype(K.dtype)
    factor = Precision.of(K, roots * mask, intercept=False).factor
    targets, roots = batch.sites.targets, roots[:, None]
    solved, (diagonal, leverages) = factor.solve(roots * targets), factor.inverse_diagonal()
    means, variances = targets - solved / roots / diagonal[:, None], 1 / diagonal / roots[:, 0] ** 2
    alone = means, leverages * variances
    if batch.groups is None:
        return alone, (means, variances)
    lower = lower_factor(jnp.where(together, factor.inverse(), 0))
    inverse = jax.scipy.linalg.cho_solve((lower, True), jnp.eye(len(K), dtype=K.dtype))
    return alone, (targets - inverse @ solved / roots, inverse.diagonal() / roots[:, 0] ** 2)
