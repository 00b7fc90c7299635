"""Random Fourier features (Rahimi and Recht, 2007).

By Bochner's theorem a stationary kernel is `E[mass·cos(ω·(x − z))]` over a distribution of `ω`. The
draws use the reparameterisation trick: fixed noise is scaled by the parameters, so the features are
differentiable in them.
"""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from jaxkern.kernels.base import Columns, Constant, Kernel, Power, Product, Sum, Weighted
from jaxkern.kernels.catalogue import radial
from jaxkern.kernels.catalogue.bessel import Bessel
from jaxkern.kernels.catalogue.derived import Normalized, Projected, Transformed
from jaxkern.kernels.catalogue.featurewise import ANOVA, Periodic
from jaxkern.kernels.catalogue.spectral import SpectralMixture
from jaxkern.kernels.distance import inner, root
from jaxkern.kernels.feature_maps import MAX_COLUMNS
from jaxkern.kernels.gram import arguments
from jaxkern.kernels.parameters import resolve, whole_number
from jaxkern.kernels.validity import require_psd

Waves = tuple[Float[Array, "count d"], Float[Array, " count"]]


def fourier_features(
    kernel: Kernel, X: ArrayLike, n_components: int = 100, seed: int = 0
) -> Float[Array, "n k"]:
    """Rows `Φ(X)` for which `Φ(X) @ Φ(Z).T` estimates `gram(kernel, X, Z)` without bias.

    It is the pure form of `RandomFourierFeatures`, differentiable in the kernel and the rows. One
    `seed` gives the same waves each time. `Periodic` has a discrete spectrum, so the gradient in
    its `sigma` is a score-function estimate, which is right only on average.

    Examples:
        >>> import jaxkern as jk
        >>> features = jk.fourier_features(jk.Gaussian(1.0), [[0.0], [1.0]], 20_000)
        >>> round(float(features[0] @ features[1]), 1)  # exp(−½)
        0.6
    """
    kernel, X, _ = arguments(kernel, X)
    size = whole_number("n_components", n_components, 1, MAX_COLUMNS)
    require_psd(kernel, X.shape[1], "for a feature map")
    kernel = resolve(kernel, X.dtype)
    rng = np.random.RandomState(whole_number("seed", seed, most=2**32 - 1))
    while type(kernel) is Transformed:
        kernel, X = kernel.kernel, kernel.inputs(X)
    sampler = Sampler(rng, X.dtype, smooth=True)
    frequencies, phases, masses = sampler.features(kernel, size, X.shape[1])
    return root(2 * masses / size)[None, :] * jnp.cos(inner(X, frequencies) + phases[None, :])


class Sampler:
    """Draws the frequencies of a PSD kernel that has been resolved.

    Args:
        smooth: Whether the result must be differentiable. Each term of a sum then gets an equal
            number of frequencies, scaled by its mass `k(x, x)`. Otherwise terms are drawn in
            proportion to their masses, which has less variance.
    """

    def __init__(self, rng: np.random.RandomState, dtype: DTypeLike, smooth: bool) -> None:
        self.rng, self.dtype, self.smooth = rng, dtype, smooth

    def features(self, kernel: Kernel, size: int, n_features: int) -> tuple[Array, Array, Array]:
        """The frequency, the phase and the mass of each of `size` features."""
        count = math.ceil(size / 2)
        waves = self._draw(kernel, (count, n_features))
        frequencies, masses = (jnp.repeat(part, 2, axis=0)[:size] for part in waves)
        # A sine beside each cosine cancels the noise of the phase. The phase is random all the
        # same, so that the last of an odd number of features has no bias.
        phases = self.rng.uniform(0, 2 * math.pi, (count, 1)) + np.array([0, math.pi / 2])
        return frequencies, self._array(phases.ravel()[:size]), masses

    def _array(self, values: ArrayLike) -> Array:
        return jnp.asarray(values, self.dtype)

    def _draw(self, kernel: Kernel, shape: tuple[int, int]) -> Waves:
        (count, width), rng, ones = shape, self.rng, jnp.ones(shape[0], self.dtype)

        def of(part: Kernel) -> Waves:
            return self._draw(part, (count, kernel.input_width(width)))

        def convolved(parts: Iterable[Kernel]) -> Waves:
            # The spectrum of a product is the convolution of its factors', so frequencies add.
            frequencies, masses = map(jnp.stack, zip(*map(of, parts), strict=True))
            return frequencies.sum(axis=0), masses.prod(axis=0)

        match kernel:
            case _ if not kernel.is_builtin():
                pass
            case Constant():
                return jnp.zeros(shape, self.dtype), kernel.c * ones
            case Periodic():
                harmonics, masses = self._harmonics(kernel.each("sigma", width), shape)
                return harmonics * (2 * math.pi / kernel.period), masses
            case ANOVA():
                # Each factor of the power is a Gaussian on one feature, chosen at random.
                hits = rng.multinomial(kernel.degree, np.full(width, 1 / width), count)
                unit = self._array(np.sqrt(2 * hits) * rng.standard_normal(shape))
                return kernel.rescale(unit), float(width) ** kernel.degree * ones
            case radial.Radial() if (drawn := _isotropic(kernel, shape, rng)) is not None:
                peak = 1 / kernel.c if isinstance(kernel, radial.InverseMultiquadric) else 1.0
                return kernel.rescale(self._array(drawn)), peak * ones
            case SpectralMixture():
                parts = zip(*kernel.components(width), kernel.weights, strict=True)
                noise = self._array(rng.standard_normal(shape))
                return self._mixed(
                    [(2 * math.pi * f[None] + noise / s[None], w * ones) for f, s, w in parts]
                )
            case Sum():
                return self._mixed(list(map(of, kernel.terms)))
            case Product():
                return convolved(kernel.terms)
            case Power():
                return convolved([kernel.kernel] * kernel.exponent)
            case Weighted():
                frequencies, masses = of(kernel.kernel)
                return frequencies, kernel.weight * masses
            case Normalized():
                frequencies, masses = of(kernel.kernel)
                return frequencies, masses * kernel.inverse_norm(jnp.zeros(width, self.dtype)) ** 2
            case Columns():
                frequencies, masses = of(kernel.kernel)
                places = np.array(kernel.positions(width))
                return jnp.zeros(shape, self.dtype).at[:, places].add(frequencies), masses
            case Projected():
                frequencies, masses = of(kernel.kernel)
                return inner(frequencies, kernel.matrix.T), masses
        raise ValueError(
            f"Random Fourier features need a stationary kernel whose spectrum is known, and "
            f"{kernel!r} is not one. Use Nystroem, which takes any positive semidefinite kernel."
        )

    def _mixed(self, parts: list[Waves]) -> Waves:
        """Draws from the spectrum of a sum, given draws from that of each term."""
        frequencies, masses = map(jnp.stack, zip(*parts, strict=True))
        n_parts, count = masses.shape
        rows = np.arange(count)
        if self.smooth:
            chosen = self.rng.permutation((rows + self.rng.randint(n_parts)) % n_parts)
            return frequencies[chosen, rows], n_parts * masses[chosen, rows]
        each = np.asarray(masses[:, 0])
        chosen = self.rng.choice(n_parts, count, p=each / each.sum() if each.any() else None)
        return frequencies[chosen, rows], masses.sum(axis=0)

    def _harmonics(self, sigma: Float[Array, " d"], shape: tuple[int, int]) -> Waves:
        """`exp((cos θ − 1)/σ²)` is the characteristic function of a difference of two Poissons."""
        rate = jnp.broadcast_to(0.5 / sigma**2, (2, *shape))
        if self.smooth:
            key = jax.random.key(self.rng.randint(2**31 - 1))
            draws = self._array(jax.random.poisson(key, lax.stop_gradient(rate)))
        else:
            draws = self._array(self.rng.poisson(np.asarray(rate)))
        # The score-function estimator: a factor of one with the log likelihood's derivative.
        likelihood = jnp.sum(draws * jnp.log(rate) - rate, axis=(0, 2))
        return draws[0] - draws[1], jnp.exp(likelihood - lax.stop_gradient(likelihood))


def _isotropic(
    kernel: Kernel, shape: tuple[int, int], rng: np.random.RandomState
) -> np.ndarray | None:
    """A radial kernel's frequencies at a length of one, or None if its spectrum is unknown."""
    normal, each = rng.standard_normal(shape), (shape[0], 1)

    def student(freedom: float) -> np.ndarray:
        return normal * np.sqrt(freedom / rng.chisquare(freedom, each))

    def on_sphere(order: float) -> np.ndarray:
        # Uniform on the unit sphere in 2·order + 2 dimensions, projected on the first d.
        seen, unseen = rng.standard_normal(shape), rng.gamma(order + 1 - shape[1] / 2, 2, each)
        return seen / np.sqrt(np.sum(seen**2, axis=1, keepdims=True) + unseen)

    match kernel:
        case radial.Gaussian():
            return normal
        case radial.RBF():
            return normal * math.sqrt(2)
        case radial.Laplace() | radial.LaplaceRBF():
            return student(1)
        case radial.Exponential():
            return student(1) / 2
        case radial.Matern():
            return student(2 * kernel.nu)
        # (1 + u²)^−a is the mean of exp(−τ·u²) over τ ~ Gamma(a).
        case radial.RationalQuadratic():
            return normal * np.sqrt(2 * rng.gamma(1, 1, each))
        case radial.InverseMultiquadric():
            return normal * np.sqrt(2 * rng.gamma(0.5, 1, each))
        case Bessel():
            order = kernel.order_for(shape[1])
            return sum((on_sphere(order) for _ in range(kernel.degree)), np.zeros(shape))
    return None
