"""Solves, the determinant and the inverse of `B = I + matrix`, from one Cholesky factor.

The factor is a constant to JAX. Each result has its own derivative in `B`, which reuses the factor.
For the determinant that takes a third of the work of differentiating the factorisation.
"""

import itertools
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from jaxkern.runtime.compiling import unbatched_on_cpu
from jaxkern.solver.arrays import dot

# OpenBLAS's threaded symmetric update overruns its buffer on a large matrix, and the process dies.
# With AVX2 that starts between 22,000 and 24,000 rows. Above this size, blocks are factored.
LAPACK_ROWS = 12_288
# The inverse is computed in at most this many strips of columns, each at least this wide.
_STRIPS, _LEAF = 4, 128
# Results count as blurred by rounding if a pivot's estimated relative error exceeds this.
_PIVOT_ERROR = 0.01


def lower_factor(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The Cholesky factor of a symmetric matrix, or NaN if it is not positive definite."""
    if len(matrix) <= LAPACK_ROWS:
        # LAPACK wants columns in order, which the transpose has without a copy.
        return lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    half = len(matrix) // 2
    first = lower_factor(matrix[:half, :half])
    below = solve_triangular(first, matrix[half:, :half].T, lower=True).T
    second = lower_factor(matrix[half:, half:] - dot(below, below.T))
    return jnp.block([[first, jnp.zeros_like(below.T)], [below, second]])


class Cholesky(eqx.Module):
    """`B = I + matrix`, with its `lower` factor. Derivatives come from the `matrix` alone."""

    matrix: Float[Array, "n n"]
    lower: Float[Array, "n n"]

    @classmethod
    def of(cls, matrix: Float[Array, "n n"]) -> Self:
        whole = lax.stop_gradient(matrix) + jnp.eye(len(matrix), dtype=matrix.dtype)
        return cls(matrix, unbatched_on_cpu(lower_factor)(whole))

    def solve(self, target: Float[Array, " n *k"]) -> Float[Array, " n *k"]:
        """`B⁻¹·target`."""
        solve = unbatched_on_cpu(lambda lower, target: cho_solve((lower, True), target))
        return lax.custom_linear_solve(
            lambda columns: columns + dot(self.matrix, columns),
            target,
            lambda _, columns: solve(self.lower, columns),
            symmetric=True,
        )

    def quadratic_forms(self, columns: Float[Array, "n m"]) -> Float[Array, " m"]:
        """`vᵀ·B⁻¹·v` for each column `v`."""
        return _quadratic_forms(self.matrix, lax.stop_gradient(self.lower), columns)

    def log_determinant(self) -> Float[Array, ""]:
        return _log_determinant(self.matrix, lax.stop_gradient(self.lower))

    def inverse(self) -> Float[Array, "n n"]:
        return _inverse(self.matrix, lax.stop_gradient(self.lower))

    def inverse_diagonal(self) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """The diagonal of `B⁻¹`, and one minus that. Each is accurate even where it is tiny."""
        return _inverse_diagonal(self.matrix, lax.stop_gradient(self.lower))

    def is_accurate(self) -> Bool[Array, ""]:
        """Whether the rounding errors in the matrix leave its pivots nearly unchanged."""
        error = jnp.finfo(self.lower.dtype).eps * len(self.lower) ** 0.5 * self.matrix.diagonal()
        return (error <= _PIVOT_ERROR * self.lower.diagonal() ** 2).all()


@jax.custom_jvp
def _log_determinant(matrix: Array, lower: Array) -> Array:
    return 2 * jnp.log(lower.diagonal()).sum()


@_log_determinant.defjvp
def _log_determinant_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _log_determinant(*primals), jnp.sum(_inverse(*primals) * tangents[0])


@jax.custom_jvp
def _quadratic_forms(matrix: Array, lower: Array, columns: Array) -> Array:
    half = unbatched_on_cpu(lambda a, b: solve_triangular(a, b, lower=True))(lower, columns)
    return jnp.sum(half**2, axis=0)


@_quadratic_forms.defjvp
def _quadratic_forms_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (matrix, lower, columns), (matrix_dot, _, columns_dot) = primals, tangents
    solved = Cholesky(matrix, lower).solve(columns)
    change = jnp.sum(solved * (2 * columns_dot - dot(matrix_dot, solved)), axis=0)
    return _quadratic_forms(*primals), change


@jax.custom_jvp
def _inverse_diagonal(matrix: Array, lower: Array) -> tuple[Array, Array]:
    inverse = _inverse(matrix, lower)
    diagonal = inverse.diagonal()
    # Since B⁻¹·(I + matrix) = I, this is one minus the diagonal, without the subtraction.
    rest = jnp.sum(inverse * matrix, axis=1)
    return diagonal, jnp.where(diagonal < 0.5, 1 - diagonal, rest)


@_inverse_diagonal.defjvp
def _inverse_diagonal_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    # Written out, the derivative takes one product of two matrices, where the inverse's takes two.
    inverse = _inverse(*primals)
    change = jnp.sum(inverse * dot(tangents[0], inverse), axis=0)
    return _inverse_diagonal(*primals), (-change, change)


@jax.custom_jvp
def _inverse(matrix: Array, lower: Array) -> Array:
    return unbatched_on_cpu(_from_factor)(lower)


@_inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -dot(inverse, dot(tangents[0], inverse))


def _from_factor(lower: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The inverse, as `U·Uᵀ` with `U = L⁻ᵀ`, in strips that skip the zeros of `U`."""
    size, upper = len(lower), inverse_transposed(lower)
    count = max(1, min(_STRIPS, size // _LEAF))
    inverse = jnp.zeros_like(lower)
    for start, end in itertools.pairwise(size * k // count for k in range(count + 1)):
        strip = dot(upper[:end, start:], upper[start:end, start:].T)
        # Mirroring a whole triangle by `where` would take JAX 0.10 minutes to compile.
        inverse = lax.dynamic_update_slice(inverse, strip, (0, start))
        inverse = lax.dynamic_update_slice(inverse, strip.T, (start, 0))
    return inverse


def inverse_transposed(lower: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`L⁻ᵀ`, by halves. Most of the work is then products, which beat triangular solves."""

    def of(part: Array) -> Array:
        if len(part) <= max(_LEAF, -(-len(lower) // _STRIPS)):
            return solve_triangular(part, jnp.eye(len(part), dtype=part.dtype), lower=True).T
        half = len(part) // 2
        first, second = of(part[:half, :half]), of(part[half:, half:])
        corner = -dot(dot(first, part[half:, :half].T), second)
        return jnp.block([[first, corner], [jnp.zeros_like(corner.T), second]])

    return of(lower)
