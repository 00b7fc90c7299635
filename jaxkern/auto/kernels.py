"""The families of kernels that the automatic estimators learn in, each with its prior.

A kernel is a function of blocks of parameters, which are zero at the start and have normal priors
about zero. Most are logarithms, and add up from the whole table over a column to a single feature.
So with little data the features of a column stay alike, and so do the columns.
"""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.auto.basis import Basis
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.catalogue.dot import Linear
from jaxkern.kernels.catalogue.radial import PoweredExponential
from jaxkern.kernels.catalogue.table import TableKernel
from jaxkern.kernels.distance import inner
from jaxkern.kernels.parameters import parameters, substitute
from jaxkern.kernels.sparse_input import initialize_wide
from jaxkern.kernels.sparse_rows import SparseRows
from jaxkern.solver.arrays import AnyArray, namespace

# The values of each block, by its name.
Blocks: TypeAlias = Mapping[str, Any]

# The combinations of the numeric columns that the metric learns.
_RANK = 8
# The dimensions into which rows are projected to find their neighbours.
DIMENSIONS = 32


class BlockPrior(NamedTuple):
    """The prior of a block of parameters.

    Attributes:
        width: Its standard deviation.
        adapts: Whether the search estimates that anew.
        spread: That of a random start, for a block that has no slope at zero.
    """

    shape: tuple[int, ...]
    width: float
    adapts: bool = False
    spread: float = 0.0


class KernelFamily(eqx.Module):
    """Its methods take blocks in NumPy or JAX, and give kernels on the search's rows."""

    @abc.abstractmethod
    def priors(self) -> dict[str, BlockPrior]:
        """Those of its blocks."""

    @abc.abstractmethod
    def kernel(self, blocks: Blocks, gain: AnyArray) -> Kernel:
        """A kernel whose variance is about `gain` at the start."""

    @abc.abstractmethod
    def variance(self, kernel: Any) -> AnyArray:
        """About the largest value of one of its kernels."""

    @abc.abstractmethod
    def coordinates(self, blocks: Blocks, X: Array) -> Float[Array, f"n {DIMENSIONS}"]:
        """A random projection of the rows, in which those that the kernel finds alike are near."""


class TableFamily(KernelFamily):
    """`TableKernel`s on one basis.

    Attributes:
        start: The kernel in which every column has unit variance.
        owners: For each numeric column, step and compared column, the number of its column.
        n_columns: Those that the kernel reads.
    """

    start: TableKernel
    owners: Int[AnyArray, " p+q+h"]
    n_columns: Float[AnyArray, ""]

    @classmethod
    def of(cls, basis: Basis) -> Self:
        rises, heights = basis.rises, basis.heights
        of_steps = heights[rises.size :]
        start = TableKernel(
            *basis[:5],
            amplitudes=np.ones(3),
            exponents=np.ones(2),
            rises=np.stack([rises, rises]),
            metric=np.outer(rises.any(axis=0), np.ones(_RANK)),
            heights=heights,
            step_heights=of_steps,
            linear=heights,
            comparisons=np.ones((3, len(basis.codes))),
        )
        columns = np.concatenate([basis.numbers, basis.steps[0], basis.codes])
        used = np.concatenate([rises.any(axis=0), of_steps > 0, basis.codes >= 0])
        owners = np.unique(columns, return_inverse=True)[1].astype(np.int32)
        return cls(start, owners, np.float64(max(len(np.unique(columns[used])), 1)))

    def priors(self) -> dict[str, BlockPrior]:
        start, columns = self.start, self.owners.shape
        return {
            "scales": BlockPrior((2,), 1.5),
            "exponents": BlockPrior((2,), 1.5),
            "amplitudes": BlockPrior((3,), 2.0),
            "height": BlockPrior((), 1.5),
            "linear": BlockPrior((), 1.5),
            "matches": BlockPrior((), 2.0),
            "columns": BlockPrior(columns, 0.7, True),
            "second columns": BlockPrior(columns, 0.7, True),
            "column heights": BlockPrior(columns, 0.7, True),
            "linear columns": BlockPrior(columns, 0.7, True),
            "warps": BlockPrior(start.rises.shape[1:], 0.3, True),
            "heights": BlockPrior(start.heights.shape, 0.3, True),
            "linear features": BlockPrior(start.heights.shape, 0.3, True),
            "metric": BlockPrior(start.metric.shape, 0.15, True, spread=0.02),
        }

    def kernel(self, blocks: Blocks, gain: AnyArray) -> TableKernel:
        start, xp = self.start, namespace(blocks["scales"])
        (b, p), q = start.rises.shape[1:], len(start.step_heights)

        def by_part(logs: AnyArray) -> list[AnyArray]:
            """Each column's factor, for the numeric columns, the steps and the codes."""
            return xp.split(xp.exp(logs)[self.owners], [p, p + q])

        def by_feature(numbers: AnyArray, steps: AnyArray) -> AnyArray:
            return xp.concatenate([xp.tile(numbers, b), steps])

        # The constants set the start: a second term that is shorter, rougher and weaker than the
        # first, and a weak additive term.
        shared = blocks["columns"] - xp.log(2 * self.n_columns) / 2
        first = by_part(shared + blocks["scales"][0])
        second = by_part(shared + blocks["scales"][1] + 0.5 + blocks["second columns"])
        ramps = by_part(blocks["height"] - 0.5 + blocks["column heights"])[0]
        linear = by_part(shared + blocks["linear"] - 1.5 + blocks["linear columns"])
        own, warps = xp.exp(blocks["heights"]), xp.exp(blocks["warps"])
        rises = start.rises[0] * warps * first[0][None], start.rises[1] * second[0][None]
        matches = gain * xp.exp(2 * blocks["matches"]) * linear[2] ** 2
        linear_features = own * xp.exp(blocks["linear features"]) * by_feature(*linear[:2])
        return start.replace(
            amplitudes=gain * xp.exp(blocks["amplitudes"] + np.array([0, -2, -0.5], "f")),
            exponents=2 / (1 + xp.exp(-blocks["exponents"] - np.array([1, 0], "f"))),
            rises=xp.stack(rises),
            metric=start.metric * blocks["metric"],
            heights=start.heights * own * by_feature(first[0] * ramps, first[1]),
            step_heights=start.step_heights * second[1],
            linear=start.linear * gain**0.5 * linear_features,
            comparisons=xp.stack([2 * first[2] ** 2, 2 * second[2] ** 2, matches]),
        )

    def variance(self, kernel: TableKernel) -> AnyArray:
        additive = kernel.feature_variances().sum() + kernel.comparisons[2].sum()
        return kernel.amplitudes.sum() + additive

    def coordinates(self, blocks: Blocks, X: Array) -> Array:
        kernel = self.kernel(blocks, jnp.ones((), X.dtype))
        rows, random = kernel.prepare(X, X[0]), np.random.default_rng(0)
        found = _projected(rows.first.rows)
        for codes, weight in zip(rows.codes.T, kernel.comparisons[0], strict=True):
            # The sines of unrelated multiples give each code a direction of its own.
            rates = random.uniform(0, 2 * np.pi, (1, DIMENSIONS)).astype(X.dtype)
            found += weight**0.5 * jnp.sin((1 + codes[:, None]) * rates)
        return found


class SparseFamily(KernelFamily):
    """For a wide sparse matrix, kernels that need only the inner products of its rows.

    Attributes:
        start: It is on row numbers.
        mean_square: That of the rows' norms.
    """

    start: SparseRows
    mean_square: Float[AnyArray, ""]

    @classmethod
    def of(cls, X: Any) -> Self:
        kernel = 1.0 * PoweredExponential(rounding=0.02) + 1.0 * Linear() + 1.0
        kernel = initialize_wide(kernel, X, np.ones(X.shape[0]))
        return cls(SparseRows.of(kernel, X), np.float64(X.power(2).sum() / X.shape[0] or 1))

    def priors(self) -> dict[str, BlockPrior]:
        return {name: BlockPrior((), 2.0) for name in ("scale", "exponent", "linear", "constant")}

    def kernel(self, blocks: Blocks, gain: AnyArray) -> Kernel:
        exp, sigma = namespace(blocks["scale"]).exp, "powered_exponential__sigma"
        values = {
            "powered_exponential__weight": gain,
            sigma: parameters(self.start)[sigma] * exp(-blocks["scale"]),
            "powered_exponential__exponent": 2 / (1 + exp(-blocks["exponent"] - 1)),
            "linear__weight": gain * exp(2 * blocks["linear"]) / self.mean_square,
            "constant__c": gain * exp(blocks["constant"]),
        }
        return substitute(self.start, values)

    def variance(self, kernel: Any) -> AnyArray:
        radial, linear, constant = kernel.kernel.terms
        return radial.weight + linear.weight * self.mean_square + constant.c

    def coordinates(self, blocks: Blocks, X: Array) -> Array:
        rows = self.start.inputs(X)
        # Without this, the rows of least norm would be the neighbours of all.
        return _projected(rows / (jnp.linalg.norm(rows, axis=1, keepdims=True) + 1e-30))


def _projected(rows: Float[Array, "n e"]) -> Array:
    directions = np.random.default_rng(0).choice([-1, 1], (DIMENSIONS, rows.shape[1]))
    return inner(rows, jnp.asarray(directions, rows.dtype))
