"""Approximate feature maps as scikit-learn transformers, for any linear model to follow."""

import math
import numbers
from typing import Any, Self

import jax
import numpy as np
import scipy.linalg
from jaxtyping import ArrayLike, Float
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern.estimators.expansion import Expansion, KernelModel
from jaxkern.estimators.finite import finite_values, locate_not_finite
from jaxkern.estimators.inputs import KernelEstimator, checked_rows, flattened, point_shape
from jaxkern.kernels.base import Kernel, bind_columns, bind_shape
from jaxkern.kernels.catalogue.radial import Gaussian
from jaxkern.kernels.fourier import Sampler
from jaxkern.kernels.gram import require_kernel
from jaxkern.kernels.initialize import initialize
from jaxkern.kernels.parameters import resolve
from jaxkern.kernels.validity import require_psd
from jaxkern.operators.streamed import Streamed
from jaxkern.runtime.threads import host_settings
from jaxkern.solver.state import Status

# Relative to the largest eigenvalue: below the first, one is rounding noise, and beyond the
# second, a negative one is too large for a matrix that was only rounded to float32.
_NULL, _NEGATIVE = 1e-12, 1e-6


class _FeatureMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KernelEstimator):
    def __init__(
        self, kernel: Kernel | None = None, *, n_components: int = 100, random_state: Any = None
    ) -> None:
        self.kernel = kernel
        self.n_components = n_components
        self.random_state = random_state

    def _chosen(self, kernel: Any) -> Kernel:
        kernel = Gaussian() if kernel is None else kernel
        require_kernel(kernel)
        return kernel

    def _start(self, X: ArrayLike) -> tuple[Kernel, Float[np.ndarray, "n d"]]:
        """The kernel with its lengths set, and the training rows, both checked."""
        check_scalar(self.n_components, "n_components", numbers.Integral, min_val=1)
        kernel = self._chosen(self.kernel)
        # A failed fit must not leave an earlier map beside the new data's attributes.
        self.__dict__.pop("kernel_", None)
        rows = validate_data(self, flattened(kernel, X)[0], dtype=np.float64)
        kernel = bind_columns(kernel, self.column_names)
        kernel = bind_shape(kernel, point_shape(X))
        require_psd(kernel, rows.shape[1], "for a feature map")
        with jax.enable_x64(True):
            return jax.device_get(initialize(kernel, rows)), rows

    def _rows(self, X: ArrayLike) -> Float[np.ndarray, "n d"]:
        check_is_fitted(self, "kernel_")
        return checked_rows(self, X, accept_sparse=False)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags


class RandomFourierFeatures(_FeatureMap):
    """Random waves whose inner products estimate a stationary kernel without bias.

    The error falls as `1/√n_components`. The data only sets the lengths that were left out.

    Args:
        kernel: A stationary PSD kernel other than a compact one, or an expression of such. The
            default is `Gaussian()`.
        n_components: The number of output features.
        random_state: Seeds the frequencies.

    Attributes:
        kernel_: The kernel, with its lengths set.
        frequencies_: One row per output feature.
        phases_: One per output feature.
        amplitude_: The waves' height. The features are
            `amplitude_ * cos(X @ frequencies_.T + phases_)`.
    """

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Draw the waves."""
        kernel, rows = self._start(X)
        rng, size = check_random_state(self.random_state), self.n_components
        with jax.enable_x64(True):
            sampler = Sampler(rng, float, smooth=False)
            waves = sampler.features(resolve(kernel, float), size, rows.shape[1])
        self.frequencies_, self.phases_, masses = map(np.array, waves)
        self.amplitude_ = math.sqrt(2 * masses[0] / size)
        self.kernel_ = kernel
        return self

    def transform(self, X: ArrayLike) -> Float[np.ndarray, "n k"]:
        """The features of each row."""
        rows = self._rows(X)
        return self.amplitude_ * np.cos(rows @ self.frequencies_.T + self.phases_)

    @property
    def _n_features_out(self) -> int:
        return len(self.phases_)


class Nystroem(_FeatureMap, KernelModel):
    """The projection, in feature space, on the span of some training rows.

    It takes any PSD kernel, and is exact between a landmark and any other row.

    Args:
        kernel: The default is `Gaussian()`.
        n_components: The number of landmarks and of output features, at most that of the rows.
        random_state: Seeds the choice of landmarks.

    Attributes:
        kernel_: The kernel, with its lengths set.
        components_: The landmarks.
        component_indices_: Their row numbers.
        normalization_: The inverse square root of the landmarks' Gram matrix, on its range.
    """

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Choose the landmarks and factor their Gram matrix."""
        kernel, rows = self._start(X)
        chosen = check_random_state(self.random_state).permutation(len(rows))[: self.n_components]
        matrix = _gram(kernel, rows[chosen], rows[chosen])
        if not np.isfinite(matrix).all():
            found = locate_not_finite(kernel, rows, chosen, chosen)
            raise ValueError(found or Status.NOT_FINITE.explanation)
        values, vectors = scipy.linalg.eigh(matrix)
        if values[0] < -_NEGATIVE * values[-1]:
            raise ValueError(
                f"{kernel!r} has no feature map: on this data its eigenvalues run from "
                f"{values[0]:.3g} to {values[-1]:.3g}. Use a PSD kernel, such as Gaussian()."
            )
        kept = values > _NULL * values[-1]
        self.normalization_ = (vectors[:, kept] / np.sqrt(values[kept])) @ vectors[:, kept].T
        self.components_, self.component_indices_ = rows[chosen], chosen
        self.kernel_ = kernel
        return self

    def transform(self, X: ArrayLike) -> Float[np.ndarray, "n k"]:
        """The features of each row."""
        rows = self._rows(X)
        # With as many outputs as centres, one large product is faster than the expansion's tiles.
        return finite_values(_gram(self.kernel_, rows, self.components_)) @ self.normalization_

    def expansion(self) -> Expansion:
        kernel, coef = self.fitted_kernel(), self.normalization_
        return Expansion(kernel, self.components_, coef, np.zeros(len(coef)))

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)


@host_settings()
def _gram(kernel: Kernel, X: np.ndarray, landmarks: np.ndarray) -> Float[np.ndarray, "n k"]:
    kernel.check_points(X)
    return Streamed(kernel, X, landmarks).dense()
