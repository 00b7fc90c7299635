"""A member of the ensemble: the posterior mean under a learned kernel, exact or in cells."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from jaxkern.estimators.expansion import Expansion, LocalExpansion, by_row_number
from jaxkern.estimators.inputs import on_wide
from jaxkern.gp.cells import split_into_cells
from jaxkern.gp.exact import Observed, posterior_mode
from jaxkern.gp.likelihoods import Normal
from jaxkern.kernels.base import Kernel, Points, Wrapper, evaluate_by_block
from jaxkern.kernels.catalogue.table import TableKernel, step_values
from jaxkern.kernels.domains import NON_NEGATIVE, Value
from jaxkern.kernels.parameters import parameter
from jaxkern.kernels.sparse_input import row_numbers
from jaxkern.machines.gaussian_process import padded_gram
from jaxkern.machines.local.fit import Layout, fit_locally, random_landmarks
from jaxkern.machines.local.model import CELL, LocalModel, LocalPosterior
from jaxkern.machines.problems import Problem
from jaxkern.machines.ridge import Ridge
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.arrays import pad
from jaxkern.runtime.compiling import host_jit

# The landmarks of a local fit, and the rows of a cell with its halo.
_LANDMARKS, _WITH_HALO = 256, 768
# A local fit has up to this many features of the additive term as basis functions, and up to as
# many categories of the compared columns.
_EXPLICIT = 512
_UNIT_RIDGE = Ridge(np.float64(1))


class _ExplicitBasis(eqx.Module):
    """Parts of a `TableKernel`'s additive term, as the explicit basis functions of a local fit.

    All rows inform their weights. Landmarks could not stand for so many features.

    Attributes:
        table: Each function's column, start and end, as for a step, and its mean and factor.
    """

    table: Float[np.ndarray, "5 e"]

    def __call__(self, X: Float[Array, "n d"]) -> Float[Array, "n e"]:
        steps, means, factors = jnp.split(self.table, [3, 4])
        return (step_values(X, steps) - means) * factors


def _split(kernel: TableKernel, X: Float[np.ndarray, "n d"]) -> tuple[TableKernel, _ExplicitBasis]:
    """The kernel's two parts, which add up to it between any row and the rows `X`."""
    linear, comparisons = np.array(kernel.linear), np.array(kernel.comparisons)
    starts, ends = kernel.knots[:-1], kernel.knots[1:]
    ramps = np.reshape([np.broadcast_to(kernel.numbers, ends.shape), starts, ends], (3, -1))
    every = np.vstack([np.hstack([ramps, kernel.steps]), kernel.means, linear])
    chosen = np.argsort(-kernel.feature_variances(), kind="stable")[:_EXPLICIT]
    parts, linear[chosen] = [every[:, chosen]], 0
    if len(chosen) == len(linear):
        linear = linear[:0]
    categories = [np.unique(column) for column in X.T[kernel.codes]]
    order = np.argsort(sizes := np.array([len(each) for each in categories], int), kind="stable")
    for k in order[np.cumsum(sizes[order]) <= _EXPLICIT]:
        own = kernel.codes[k], categories[k], categories[k], 0, comparisons[2, k] ** 0.5
        parts.append(np.array(np.broadcast_arrays(*own)))
        comparisons[2, k] = 0
    return kernel.replace(linear=linear, comparisons=comparisons), _ExplicitBasis(np.hstack(parts))


class Member(NamedTuple):
    """A kernel expansion on the ensemble's centres, without an intercept.

    Attributes:
        coef: Its coefficients, or the cells that each have their own.
        rest: The kernel of the cells' expansions, if basis functions hold a part of `kernel`.
    """

    kernel: Kernel
    coef: Float[np.ndarray, "m k"] | LocalPosterior
    rest: Kernel | None = None

    def __call__(self, centres: Any, X: Any, n_jobs: int | None) -> Float[np.ndarray, "t k"]:
        kernel, coef = self.rest or self.kernel, self.coef
        if not isinstance(coef, LocalPosterior):
            return Expansion(kernel, centres, coef, np.zeros(coef.shape[1]))(X, n_jobs)
        if scipy.sparse.issparse(centres):
            kernel, centres, X = by_row_number(kernel, centres, X)
        zeros = np.zeros(coef.coef.shape[2])
        return LocalExpansion(kernel, LocalModel(kernel, centres, coef), zeros)(X, n_jobs)

    def scaled(self, factor: float) -> Self:
        if not isinstance(cells := self.coef, LocalPosterior):
            return self._replace(coef=factor * cells)
        scaled = cells._replace(coef=factor * cells.coef, weights=factor * cells.weights)
        return self._replace(coef=scaled)

    def as_dict(self) -> dict[str, Any]:
        """As a model file holds it."""
        if not isinstance(self.coef, LocalPosterior):
            return {"kernel": self.kernel, "coef": self.coef}
        own: dict[str, Any] = {"kernel": self.kernel, "cells": self.coef.arrays()}
        if isinstance(basis := self.coef.landmarks.basis, _ExplicitBasis):
            own |= {"rest": self.rest, "basis": basis.table}
        return own

    @classmethod
    def from_dict(cls, own: dict[str, Any]) -> Self:
        if "cells" not in own:
            return cls(own["kernel"], own["coef"])
        basis = _ExplicitBasis(own["basis"]) if "basis" in own else None
        return cls(own["kernel"], LocalPosterior.from_arrays(own["cells"], basis), own.get("rest"))


class Cavity(NamedTuple):
    """Each point's mean and variance under the fit to the others."""

    means: Float[np.ndarray, "m k"]
    variances: Float[np.ndarray, " m"]


@dataclasses.dataclass(frozen=True)
class Process:
    """A Gaussian process on some rows, which may be dense or sparse.

    It is fitted with the effects of any `groups`, and predicts without them, as for a new group.

    Attributes:
        effect: The variance of those effects.
        exact: Whether it is fitted exactly, and not in cells.
    """

    kernel: Kernel
    X: Any
    groups: Int[np.ndarray, " m"] | None
    effect: float
    exact: bool

    @functools.cached_property
    def _plain(self) -> Tiled:
        if scipy.sparse.issparse(self.X):
            lookup = on_wide(self.kernel, self.X, store=self.exact)
            return Tiled(lookup, row_numbers(0, self.X.shape[0]))
        return Tiled(self.kernel, self.X)

    @functools.cached_property
    def _matrix(self) -> Tiled:
        if self.groups is None:
            return self._plain
        kernel = _WithGroups(self._plain.kernel, self.effect)
        return Tiled(kernel, np.column_stack([self._plain.X, self.groups]))

    @functools.cached_property
    def _gram(self) -> Float[np.ndarray, "n n"]:
        return padded_gram(self._matrix, np.arange(len(self._matrix)))

    def fit(
        self, targets: Float[np.ndarray, "m k"], precisions: Float[np.ndarray, " m"], left_out: bool
    ) -> tuple[Member, Cavity | None]:
        """Points without precision take no part. Use it with float64 enabled."""
        if not self.exact:
            return self._fit_locally(targets, precisions, left_out)
        padded = (pad(each, len(self._gram)) for each in (targets, precisions))
        found = _fit_exactly(left_out, self._gram, *padded)
        coef, *rest = (np.asarray(each)[: len(targets)] for each in found)
        return Member(self.kernel, coef), Cavity(*rest) if left_out else None

    def _fit_locally(
        self, targets: np.ndarray, precisions: np.ndarray, left_out: bool
    ) -> tuple[Member, Cavity | None]:
        rest, basis = self, None
        if isinstance(self.kernel, TableKernel):
            kernel, basis = _split(self.kernel, self.X)
            rest = dataclasses.replace(self, kernel=kernel)
        matrix, rows = rest._matrix, np.flatnonzero(precisions)
        tree, cells = split_into_cells(rest._plain.kernel, rest._plain.X, rows, CELL, _WITH_HALO)
        landmarks = random_landmarks(matrix.kernel, matrix.X, rows, _LANDMARKS)._replace(
            basis=basis
        )
        layout = Layout(matrix.kernel, matrix.X, landmarks, tree, cells, _WITH_HALO)
        problem = Problem(rows, targets[rows], precisions[rows])
        posterior, found = fit_locally(layout, [_UNIT_RIDGE], [problem], 1).posterior, None
        if left_out:
            model = LocalModel(matrix.kernel, matrix.X, posterior)
            means, variances = model.left_out([_UNIT_RIDGE], precisions, 1)
            found = Cavity(means, variances[:, 0])
        plain = posterior.landmarks._replace(X=posterior.landmarks.X[:, : rest._plain.X.shape[1]])
        posterior = posterior._replace(landmarks=plain)
        return Member(self.kernel, posterior, rest.kernel if basis else None), found


@host_jit(0)
def _fit_exactly(left_out: bool, gram: Array, targets: Array, precisions: Array) -> tuple:
    mode = posterior_mode(gram, Observed(Normal(jnp.ones(())), targets, precisions))
    if not left_out:
        return (mode.coef,)
    variances = mode.precision.left_out_variances()
    return mode.coef, mode.values - mode.coef * variances[:, None], variances


class _WithGroups(Wrapper):
    """A kernel on all columns but the last, plus a `variance` for rows that agree in the last."""

    variance: Value = parameter(1.0, domain=NON_NEGATIVE)

    def evaluate(self, x: Array, z: Array) -> Array:
        return evaluate_by_block(self, x, z)

    def prepare(self, X: Array, origin: Array) -> Points:
        return self.kernel.prepare(X[:, :-1], origin[:-1]), X[:, -1]

    def block(self, A: Points, B: Points) -> Array:
        same = A[1][:, None] == B[1][None, :]
        return self.kernel.block(A[0], B[0]) + jnp.where(same, self.variance, 0)
