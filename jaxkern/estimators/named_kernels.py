"""scikit-learn's kernel strings, with `gamma`, `degree` and `coef0`."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.dot import Linear, Polynomial, Tanh
from jaxkern.kernels.radial import RBF

# The estimator's argument behind each parameter of these kernels.
ARGUMENTS = {"kernel__gamma": "gamma", "kernel__scale": "gamma", "kernel__c": "coef0"}


def named_kernel(
    name: Any,
    gamma: Any,
    degree: Any,
    coef0: Any,
    X: Float[np.ndarray, "n d"],
    weights: Float[np.ndarray, " n"],
) -> Kernel:
    """The kernel that scikit-learn means by these arguments."""
    match name:
        case "linear":
            return Linear()
        case "rbf":
            return RBF(_gamma(gamma, X, weights))
        case "poly":
            return Polynomial(degree, _gamma(gamma, X, weights), coef0)
        case "sigmoid":
            return Tanh(_gamma(gamma, X, weights), coef0)
    raise ValueError(
        "kernel must be a kernel such as jaxkern.Gaussian(), or one of 'linear', 'poly', 'rbf' "
        f"and 'sigmoid', but it is {name!r}."
    )


def _gamma(gamma: Any, X: np.ndarray, weights: np.ndarray) -> Any:
    if not isinstance(gamma, str):
        return gamma
    if gamma == "auto":
        return 1 / X.shape[1]
    if gamma != "scale":
        raise ValueError(f"gamma must be 'scale', 'auto' or a positive number, not {gamma!r}.")
    # Weighted, so that weights equal repeated rows.
    centred = X - np.average(X.mean(axis=1), weights=weights)
    total = np.average(np.einsum("ij,ij->i", centred, centred), weights=weights)
    return 1 / total if total > 0 else 1.0
