"""The choice of landmarks, and what a fit on them asks of its arguments."""

import numpy as np

from jaxkern.kernels.base import Kernel, Validity
from jaxkern.kernels.parameters import whole_number
from jaxkern.kernels.validity import require_psd, validity
from jaxkern.machines.arguments import concrete
from jaxkern.machines.targets import subsample
from jaxkern.solver.arrays import AnyArray

# A fit holds a few square matrices of this side, of 2 GB each.
MAX_LANDMARKS = 16384


def choose_landmarks(
    y: AnyArray, weights: AnyArray, n_landmarks: object, classifies: bool
) -> AnyArray:
    """The row numbers of a stratified sample of the rows with weight, in NumPy or in JAX."""
    count = checked_count(n_landmarks)
    if isinstance(weights, np.ndarray):
        rows = np.flatnonzero(weights)
        return rows[subsample(y[rows], count, classifies)]
    return subsample(y, count, classifies, weights > 0)


def checked_count(n_landmarks: object) -> int:
    if isinstance(n_landmarks, bool):
        raise ValueError(f"n_landmarks must be a count, such as 500, or None, not {n_landmarks}.")
    return whole_number("n_landmarks", n_landmarks, least=1, most=MAX_LANDMARKS)


def check_finite_C(C: AnyArray) -> AnyArray:
    """`C`, if it is finite."""
    if concrete(C) is not None and np.isinf(C):
        raise ValueError("C=inf asks for a hard margin, which n_landmarks lacks. Use a finite C.")
    return C


def check_definite(kernel: Kernel, n_features: int) -> None:
    """Raise if `kernel` is known not to be PSD. Its norm would then be no penalty."""
    require_psd(kernel, n_features, "with n_landmarks")
    if (found := validity(kernel, n_features)) in (Validity.INDEFINITE, Validity.CONDITIONALLY_PSD):
        raise ValueError(
            f"n_landmarks needs a PSD kernel, but {kernel!r} is {found}. Use one such as "
            "Gaussian(), or leave n_landmarks out."
        )
