"""scikit-learn's kernel strings, with `gamma`, `degree` and `coef0`."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel, ScaledInput, Validity
from jaxkern.kernels.catalogue.counts import ChiSquared, OnCounts, chi_squared
from jaxkern.kernels.catalogue.derived import Normalized
from jaxkern.kernels.catalogue.dot import Linear, Polynomial, Tanh
from jaxkern.kernels.catalogue.radial import RBF
from jaxkern.kernels.parameters import length
from jaxkern.kernels.sparse_input import mean_squares

# The estimator's argument behind each parameter of these kernels.
ARGUMENTS = {"kernel__gamma": "gamma", "kernel__scale": "gamma", "kernel__c": "coef0"}


class Manhattan(ScaledInput):
    """`exp(−gamma·Σ|x − z|)`, which scikit-learn calls "laplacian"."""

    gamma: Any = length(power=-1)

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.exp(-jnp.sum(self.rescale(jnp.abs(x - z))))

    def validity(self, n_features: int) -> Validity:
        return Validity.PSD


class AdditiveChi2(OnCounts):
    """`−Σ (x − z)² / (x + z)`."""

    declared: ClassVar[Validity] = Validity.UNKNOWN

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return -chi_squared(x, z)


def named_kernel(
    name: Any, gamma: Any, degree: Any, coef0: Any, X: Any, weights: Float[np.ndarray, " n"]
) -> Kernel:
    """The kernel that scikit-learn means by these arguments. `X` is dense or sparse."""
    match name:
        case "linear":
            return Linear()
        case "rbf":
            return RBF(resolved_gamma(gamma, X, weights))
        case "poly" | "polynomial":
            whole = isinstance(degree, float) and degree.is_integer()
            scale = resolved_gamma(gamma, X, weights)
            return Polynomial(int(degree) if whole else degree, scale, coef0)
        case "sigmoid":
            return Tanh(resolved_gamma(gamma, X, weights), coef0)
        case "cosine":
            return Normalized(Linear())
        case "laplacian":
            return Manhattan(resolved_gamma(gamma, X, weights))
        case "chi2":
            return ChiSquared(resolved_gamma(1.0 if gamma is None else gamma, X, weights))
        case "additive_chi2":
            return AdditiveChi2()
    raise ValueError(
        "kernel must be a kernel such as jaxkern.Gaussian(), a callable, or one of 'linear', "
        "'poly', 'rbf', 'sigmoid', 'cosine', 'laplacian', 'chi2', 'additive_chi2' and "
        f"'precomputed', but it is {name!r}."
    )


@np.errstate(over="ignore", invalid="ignore")
def resolved_gamma(gamma: Any, X: Any, weights: Float[np.ndarray, " n"]) -> Any:
    """`gamma` as a number."""
    if not (gamma is None or isinstance(gamma, str)):
        return gamma
    if gamma in (None, "auto"):
        return 1 / X.shape[1]
    if gamma != "scale":
        raise ValueError(f"gamma must be 'scale', 'auto' or a positive number, not {gamma!r}.")
    # Weighted, so that weights equal repeated rows.
    mean = np.average(np.asarray(X.mean(axis=1)).ravel(), weights=weights)
    if scipy.sparse.issparse(X):
        total = mean_squares(X, np.full(X.shape[1], mean), weights / weights.sum()).sum()
    else:
        centred = X - mean
        total = np.average(np.einsum("ij,ij->i", centred, centred), weights=weights)
    if not np.isfinite(total):
        raise ValueError("The variance of X overflows. Scale the features.")
    return 1 / total if total > 0 else 1.0
