"""A stationary kernel whose spectrum is a mixture of Gaussians (Wilson and Adams, 2013)."""

import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel, Points, Validity
from jaxkern.kernels.distance import Centred, inner, squared_distances, sum_over_differences
from jaxkern.kernels.domains import NON_NEGATIVE, POSITIVE, REAL, Value, unmark
from jaxkern.kernels.parameters import Declaration, store, whole_number


def _array(declaration: Declaration) -> Value:
    return eqx.field(default=None, metadata={"declaration": declaration})


class SpectralMixture(Kernel):
    """`Σ weights·exp(−‖τ / sigma‖²/2)·cos(2π·frequencies·τ)` over the components, at `τ = x − z`.

    Attributes:
        n_components: By default as many as the other arguments have rows, or three.
        weights: One for each component. By default they are equal, and sum to one.
        frequencies: In cycles per unit, with a row for each component. A row is one number, or one
            per feature. If they are left out, a search starts them at the peaks of the targets'
            periodogram. Without a search or a peak they are a few cycles across the data.
        sigma: The length of each component's Gaussian envelope, in the same form.
    """

    n_components: int | None = eqx.field(static=True, default=None)
    weights: Value = _array(Declaration(NON_NEGATIVE, rank=1))
    frequencies: Value = _array(Declaration(REAL, power=-1, rank=2))
    sigma: Value = _array(Declaration(POSITIVE, power=1, rank=2))
    declared: ClassVar[Validity] = Validity.PSD

    def __post_init__(self) -> None:
        given = [unmark(value)[0] for value in (self.weights, self.frequencies, self.sigma)]
        shapes = [np.shape(store("SpectralMixture's argument", v)) for v in given if v is not None]
        count = self.n_components
        if count is None:
            count = next((shape[0] for shape in shapes if shape), 3)
        count = whole_number("SpectralMixture's n_components", count, 1)
        object.__setattr__(self, "n_components", count)
        if self.weights is None:
            object.__setattr__(self, "weights", np.full(count, 1 / count))
        super().__post_init__()
        if np.ndim(self.weights) != 1 or any(s[:1] != (count,) or len(s) > 2 for s in shapes):
            raise ValueError(
                f"SpectralMixture needs a weight, and a row of frequencies and of sigma, for each "
                f"of its {count} components, but is given the shapes {shapes}."
            )

    def first_value(self, name: str, squares: Float[Array, " d"]) -> Array:
        xp, steps = squares.__array_namespace__(), np.arange(len(self.weights))[:, None]
        lengths = xp.sqrt(xp.where(squares > 0, len(squares) * squares, 1))[None, :]
        # Start away from a frequency of zero, where the gradient vanishes by symmetry.
        steps = (steps + 0.25).astype(squares.dtype)
        return lengths + 0 * steps if name == "sigma" else steps / (2 * math.pi * lengths)

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        (frequencies, sigma), apart = self.components(len(x)), (x - z)[None, :]
        waves = jnp.cos(2 * math.pi * jnp.sum(frequencies * apart, axis=1))
        return jnp.sum(self.weights * waves * jnp.exp(-jnp.sum((apart / sigma) ** 2, axis=1) / 2))

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        (frequencies, sigma), centred = self.components(X.shape[1]), X - origin[None, :]
        phases = 2 * math.pi * inner(centred, frequencies)
        circles = jnp.stack([jnp.cos(phases), jnp.sin(phases)], axis=2)
        return [Centred.of(centred / each[None, :], X) for each in sigma], circles

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        def component(q: int, scale: Array) -> Array:
            def exactly(left: Centred, right: Centred) -> Array:
                return sum_over_differences(jnp.square, left, right, scale)

            decay = jnp.exp(-squared_distances(A[0][q], B[0][q], exactly) / 2)
            return self.weights[q] * decay * inner(A[1][:, q], B[1][:, q])

        scales = 1 / self.components(A[0][0].rows.shape[1])[1]
        return jnp.stack([component(q, scale) for q, scale in enumerate(scales)]).sum(axis=0)

    def components(self, n_features: int) -> tuple[Float[Array, "q d"], Float[Array, "q d"]]:
        """The frequencies and the lengths, with a column for each feature."""
        shape = len(self.weights), n_features
        rows = [jnp.reshape(each, (shape[0], -1)) for each in (self.frequencies, self.sigma)]
        for width in {each.shape[1] for each in rows} - {1, n_features}:
            raise ValueError(
                f"SpectralMixture has rows of {width} values, but the data has {n_features} "
                "features. Give one value, or one per feature."
            )
        return jnp.broadcast_to(rows[0], shape), jnp.broadcast_to(rows[1], shape)
