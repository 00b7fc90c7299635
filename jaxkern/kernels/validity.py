"""What an expression declares about Mercer's condition, and the refusal of a wrong one."""

from typing import Any

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.definiteness import Validity
from jaxkern.kernels.dot import Constant, Linear
from jaxkern.kernels.gram import require_kernel
from jaxkern.kernels.parameters import spread_shared


def validity(kernel: Kernel, n_features: int) -> Validity:
    """Whether `kernel` is PSD, conditionally PSD or indefinite on `n_features` features.

    It is unknown for a user's own formula, and where it depends on the sign of a traced value.

    >>> import jaxkern as jk
    >>> print(jk.validity(jk.Gaussian() * jk.Linear(), 10), jk.validity(jk.Tanh(), 10))
    PSD indefinite
    """
    require_kernel(kernel)
    return spread_shared(kernel).validity(n_features)


def require_valid(kernel: Kernel, n_features: int, *, intercept: bool = True) -> Any:
    """Raise if `kernel` is wrong by construction, and name what to use instead.

    A kernel that is indefinite on purpose, such as `Tanh`, passes. So does one of unknown validity.
    The result is True, or a traced Boolean where that depends on the sign of a traced value.
    """
    require_kernel(kernel)
    return _require(
        spread_shared(kernel), n_features, None if intercept else "without an intercept"
    )


def require_psd(kernel: Kernel, n_features: int, place: str) -> None:
    """As `require_valid`, in a `place` where conditionally PSD is not enough: "for PCA"."""
    require_kernel(kernel)
    _require(spread_shared(kernel), n_features, place)


def _require(kernel: Kernel, n_features: int, strict: str | None) -> Any:
    """`strict` names the place, if any, in which conditionally PSD is not enough."""
    if kernel.parts:
        width, valid = kernel.input_width(n_features), True
        for part in kernel.parts:
            valid &= _require(part, width, kernel.strictness(strict))
        return valid
    found, remedy = kernel.validity(n_features), kernel.remedy(n_features)
    if remedy and found is Validity.INDEFINITE:
        raise ValueError(f"{kernel!r} is indefinite on {n_features} features. {remedy}")
    if remedy and strict and found is Validity.CONDITIONALLY_PSD:
        raise ValueError(
            f"{kernel!r} is only conditionally PSD, so it is not valid {strict}. {remedy}"
        )
    if strict and found is Validity.UNKNOWN and isinstance(kernel, Constant | Linear):
        return kernel.c >= 0
    return True
