"""Sampling the frequencies of a stationary kernel.

By Bochner's theorem such a kernel is `mass · E[cos(ω·(x − z))]` over a distribution of `ω`.
"""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxkern.kernels import radial
from jaxkern.kernels.algebra import Columns, Normalized, Power, Product, Sum, Weighted
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.bessel import Bessel
from jaxkern.kernels.dot import Constant
from jaxkern.kernels.featurewise import ANOVA, Periodic
from jaxkern.kernels.transforms import Projected


def sample_spectrum(
    kernel: Kernel, count: int, n_features: int, rng: np.random.RandomState
) -> tuple[Float[np.ndarray, "count d"], float]:
    """`count` independent frequencies, and the mass, of a PSD kernel that has been resolved."""

    def draw(part: Kernel) -> tuple[np.ndarray, float]:
        return sample_spectrum(part, count, kernel.input_width(n_features), rng)

    def convolve(draws: list[tuple[np.ndarray, float]]) -> tuple[np.ndarray, float]:
        return np.sum([f for f, _ in draws], axis=0), math.prod(mass for _, mass in draws)

    shape = (count, n_features)
    match kernel:
        case _ if not kernel.is_builtin():
            pass
        case Constant():
            return np.zeros(shape), float(kernel.c)
        case Periodic():
            # exp((cos θ − 1)/σ²) is the characteristic function of a difference of two Poissons.
            kernel.check_width("sigma", n_features)
            rate = 0.5 / np.asarray(kernel.sigma) ** 2
            harmonics = rng.poisson(rate, shape) - rng.poisson(rate, shape)
            return harmonics * (2 * math.pi / float(kernel.period)), 1.0
        case ANOVA():
            # Each factor of the power is a Gaussian on one feature, chosen at random.
            hits = rng.multinomial(kernel.degree, np.full(n_features, 1 / n_features), count)
            unit: Any = np.sqrt(2 * hits) * rng.standard_normal(shape)
            return np.asarray(kernel.rescale(unit)), float(n_features) ** kernel.degree
        case radial.Radial() if (unit := _isotropic(kernel, shape, rng)) is not None:
            peak = 1 / float(kernel.c) if isinstance(kernel, radial.InverseMultiquadric) else 1.0
            return np.asarray(kernel.rescale(unit)), peak
        case Sum():
            frequencies, masses = map(np.array, zip(*map(draw, kernel.terms), strict=True))
            total = masses.sum()
            chosen = rng.choice(len(masses), count, p=masses / total if total else None)
            return frequencies[chosen, np.arange(count)], total
        case Product():
            return convolve([draw(term) for term in kernel.terms])
        case Power():
            return convolve([draw(kernel.kernel) for _ in range(kernel.exponent)])
        case Weighted():
            frequencies, mass = draw(kernel.kernel)
            return frequencies, float(kernel.weight) * mass
        case Normalized():
            frequencies, mass = draw(kernel.kernel)
            return frequencies, float(mass > 0)
        case Columns():
            inner, mass = draw(kernel.kernel)
            frequencies = np.zeros(shape)
            np.add.at(frequencies.T, kernel.positions(n_features), inner.T)
            return frequencies, mass
        case Projected():
            frequencies, mass = draw(kernel.kernel)
            return frequencies @ np.asarray(kernel.matrix), mass
    raise ValueError(
        f"Random Fourier features need a stationary kernel whose spectrum is known, and {kernel!r} "
        "is not one. Use Nystroem, which takes any positive semidefinite kernel."
    )


def _isotropic(kernel: Kernel, shape: tuple[int, int], rng: np.random.RandomState) -> Any:
    """Frequencies in units of the kernel's length: normal vectors of a random scale, or None."""
    normal, each = rng.standard_normal(shape), (shape[0], 1)

    def student(freedom: float) -> np.ndarray:
        return normal * np.sqrt(freedom / rng.chisquare(freedom, each))

    def on_sphere(order: float) -> np.ndarray:
        # Uniform on the unit sphere in 2·order + 2 dimensions, of which the first d are seen.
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
            return sum(on_sphere(kernel.order_for(shape[1])) for _ in range(kernel.degree))
    return None
