"""Principal components in a kernel's feature space."""

from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Float
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_array, check_is_fitted

from jaxkern.estimators.expansion import Expansion, KernelModel
from jaxkern.estimators.finite import require_finite_gram
from jaxkern.estimators.inputs import (
    KernelEstimator,
    checked_flag,
    checked_rows,
    decode,
    encode,
    is_precomputed,
    start_fit,
)
from jaxkern.estimators.named_kernels import resolved_gamma
from jaxkern.estimators.ridge import KernelRidge
from jaxkern.kernels.catalogue.dot import Linear
from jaxkern.kernels.parameters import whole_number
from jaxkern.kernels.sparse_input import dense, dense_parts, is_wide
from jaxkern.machines.pca import components, stored_gram


class KernelPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KernelEstimator, KernelModel):
    """Kernel PCA with scikit-learn's arguments and attributes. With "linear" it is PCA.

    Args:
        kernel: Any jaxkern kernel, one of scikit-learn's strings, or a function of two rows and
            `kernel_params`.
        alpha: The penalty of the ridge regression behind `inverse_transform`.
        eigen_solver: "dense", or "arpack" for a few components of many rows. "randomized" is
            taken as "arpack", which is exact, so `iterated_power` has no effect.

    Examples:
        >>> import jaxkern as jk
        >>> abs(jk.KernelPCA().fit_transform([[0.0, 0.0], [6.0, 8.0]])).round(6).tolist()
        [[5.0], [5.0]]
    """

    calls_on_pairs: ClassVar[bool] = True

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: Any = "linear",
        gamma: Any = None,
        degree: int = 3,
        coef0: Any = 1,
        kernel_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: str = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        iterated_power: Any = "auto",
        remove_zero_eig: bool = False,
        random_state: Any = None,
        copy_X: bool = True,
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.alpha = alpha
        self.fit_inverse_transform = fit_inverse_transform
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.iterated_power = iterated_power
        self.remove_zero_eig = remove_zero_eig
        self.random_state = random_state
        self.copy_X = copy_X
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of the rows of `X`. `y` is ignored."""
        self.fit_transform(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Float[np.ndarray, "n k"]:
        """Fit, and give the training rows' coordinates."""
        data = start_fit(self, X)
        invertible = checked_flag("fit_inverse_transform", self.fit_inverse_transform)
        if invertible and (is_precomputed(self.kernel) or is_wide(data)):
            raise ValueError(
                "Cannot fit_inverse_transform with a precomputed kernel or a wide sparse matrix."
            )
        weights = np.ones(data.shape[0])
        kernel, points = encode(self, X, data, weights)
        count, iteration = self._plan(len(points))
        # Linear components do not depend on the origin, and a far one would drown them in rounding.
        mean = points.mean(axis=0) if type(kernel) is Linear else None
        with jax.enable_x64(True):
            matrix = stored_gram(kernel, points if mean is None else points - mean)
        require_finite_gram(matrix)
        values, vectors, self.kernel_means_ = components(matrix, count, iteration)
        del matrix
        if mean is not None:
            self.kernel_means_ = points @ mean
        if self.remove_zero_eig or self.n_components is None:
            values, vectors = values[values > 0], vectors[:, values > 0]
        self.eigenvalues_, self.eigenvectors_ = values, vectors
        self.gamma_ = resolved_gamma(self.gamma, data if data.ndim == 2 else data[..., 0], weights)
        self.X_fit_ = data.copy() if self.copy_X else data
        coordinates = vectors * np.sqrt(values)
        if invertible:
            self.X_transformed_fit_ = coordinates.copy()
            ridge = self._ridge().fit(coordinates, dense(data))
            self.dual_coef_, self.inverse_kernel_ = ridge.dual_coef_, ridge.kernel_
        self.kernel_ = decode(self, kernel)
        return coordinates.astype(_dtype(X))

    def transform(self, X: Any) -> Float[np.ndarray, "m k"]:
        """Each row's coordinates."""
        check_is_fitted(self)
        rows, fitted = checked_rows(self, X), self.expansion()
        if type(self.kernel_) is Linear and not is_wide(self.X_fit_):
            known = dense(self.X_fit_)
            mean = known.mean(axis=0)
            axes = (known - mean).T @ fitted.coef
            return np.vstack([(part - mean) @ axes for part in dense_parts(rows)]).astype(_dtype(X))
        return fitted(rows, self.n_jobs).astype(_dtype(X))

    def expansion(self) -> Expansion:
        kernel, roots = self.fitted_kernel(), np.sqrt(self.eigenvalues_)
        coef = self.eigenvectors_ / np.where(roots > 0, roots, np.inf)
        # Coefficients that sum to zero centre a new row's kernel values.
        coef = coef - coef.mean(axis=0)
        return Expansion(kernel, self.X_fit_, coef, -self.kernel_means_ @ coef)

    def inverse_transform(self, X: Any) -> Float[np.ndarray, "m d"]:
        """Rows that have about these coordinates, by kernel ridge regression."""
        check_is_fitted(self)
        if not (self.fit_inverse_transform and hasattr(self, "dual_coef_")):
            raise NotFittedError("inverse_transform needs a fit with fit_inverse_transform=True.")
        ridge, rows = self._ridge(), self.X_transformed_fit_
        # Only the ridge regression's fitted attributes are kept and saved.
        ridge.kernel_, ridge.n_features_in_ = self.inverse_kernel_, rows.shape[1]
        ridge.X_fit_, ridge.dual_coef_ = rows, self.dual_coef_
        return ridge.predict(check_array(X)).astype(_dtype(X))

    def _ridge(self) -> KernelRidge:
        shared = ("alpha", "kernel", "degree", "coef0", "kernel_params", "n_jobs")
        return KernelRidge(gamma=self.gamma_, **{name: getattr(self, name) for name in shared})

    def _plan(self, n_rows: int) -> tuple[int, dict[str, Any] | None]:
        """The number of components, and the options of the iterative solver if that is used."""
        count = n_rows
        if self.n_components is not None:
            count = min(n_rows, whole_number("n_components", self.n_components, 1, 2**31))
        if self.eigen_solver not in ("auto", "dense", "arpack", "randomized"):
            raise ValueError(
                "eigen_solver must be 'auto', 'dense', 'arpack' or 'randomized', but it is "
                f"{self.eigen_solver!r}."
            )
        few = n_rows > 200 and count < n_rows / 20
        if count == n_rows or not {"auto": few, "dense": False}.get(self.eigen_solver, True):
            return count, None
        start = check_random_state(self.random_state or 0).uniform(-1, 1, n_rows)
        return count, {"tol": self.tol, "maxiter": self.max_iter, "v0": start}

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _dtype(X: Any) -> type:
    kinds = X.dtypes if hasattr(X, "columns") else [getattr(X, "dtype", float)]
    return np.float32 if all(kind == np.float32 for kind in kinds) else np.float64
