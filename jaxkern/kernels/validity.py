"""Mercer's condition: a kernel's declared validity, refusing invalid ones, and a test on data."""

import dataclasses

import jax
import numpy as np
import scipy.linalg
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxkern.kernels.base import Constant, Kernel, Validity
from jaxkern.kernels.catalogue.dot import Linear
from jaxkern.kernels.gram import arguments, by_definition, require_kernel
from jaxkern.kernels.initialize import initialize
from jaxkern.kernels.parameters import spread_shared
from jaxkern.runtime.compiling import bounded_jit


def validity(kernel: Kernel, n_features: int) -> Validity:
    """Whether `kernel` is PSD, conditionally PSD or indefinite on `n_features` features.

    It is unknown for a user's own formula, and where it depends on the sign of a traced value.

    Examples:
        >>> import jaxkern as jk
        >>> print(jk.validity(jk.Gaussian() * jk.Linear(), 10), jk.validity(jk.Tanh(), 10))
        PSD indefinite
    """
    require_kernel(kernel)
    return spread_shared(kernel).validity(n_features)


def require_valid(
    kernel: Kernel, n_features: int, *, intercept: bool = True
) -> bool | Bool[Array, ""]:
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


def _require(kernel: Kernel, n_features: int, strict: str | None) -> bool | Bool[Array, ""]:
    """`strict` names the place, if any, in which conditionally PSD is not enough."""
    if kernel.parts:
        width = kernel.input_width(n_features)
        valid: bool | Array = True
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


@dataclasses.dataclass(frozen=True, eq=False)
class KernelReport:
    """What `check_kernel` found. A failure is a proof; a pass holds for these rows only.

    Attributes:
        symmetric: Whether the Gram matrix is symmetric.
        psd: Whether the Gram matrix is symmetric and has no negative eigenvalue.
        conditionally_psd: The same, on vectors that sum to zero.
        min_eigenvalue: The smallest eigenvalue of the matrix's symmetric part.
        max_eigenvalue: The largest one.
        witness: None if `psd`. For an asymmetric kernel, two row numbers at which it differs.
            Otherwise a unit vector `v`, with one entry per row of the data and `v @ K @ v < 0`,
            which sums to zero unless the kernel is `conditionally_psd`.
        rows: The numbers of the rows that were tested.
    """

    symmetric: bool
    psd: bool
    conditionally_psd: bool
    min_eigenvalue: float
    max_eigenvalue: float
    witness: np.ndarray | None = dataclasses.field(repr=False)
    rows: Int[np.ndarray, " k"] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        if not self.symmetric:
            return f"Not symmetric: swapping rows {self.witness} changes the value."
        verdict = "Conditionally PSD" if self.conditionally_psd else "Indefinite"
        return (
            f"{'PSD' if self.psd else verdict} on {len(self.rows)} rows: the eigenvalues run from "
            f"{self.min_eigenvalue:.3g} to {self.max_eigenvalue:.3g}."
        )


def check_kernel(
    kernel: Kernel, X: ArrayLike, *, tol: float = 1e-10, max_rows: int = 2000
) -> KernelReport:
    """Test whether the Gram matrix of `kernel` on `X` is symmetric and positive semidefinite.

    It works in float64, and `tol` is relative to the eigenvalue of largest magnitude. Of more than
    `max_rows` rows a fixed sample is tested. Lengths that were left out are set from `X`.

    Examples:
        >>> import jaxkern as jk
        >>> print(jk.check_kernel(jk.Multiquadric(c=0.0), [[0.0], [1.0]]))
        Conditionally PSD on 2 rows: the eigenvalues run from -1 to 1.
    """
    with jax.enable_x64(True):
        kernel, points, _ = arguments(kernel, X)
        n = len(points)
        if min(n, max_rows) < 2:
            raise ValueError(f"check_kernel needs two rows or more, but has {min(n, max_rows)}.")
        points = points.astype(float)
        rows = np.sort(np.random.default_rng(0).permutation(n)[:max_rows])
        K = np.asarray(_matrix(initialize(kernel, points), points[rows]))
    for i, j in np.argwhere(~np.isfinite(K))[:1]:
        raise ValueError(
            f"{kernel!r} is {K[i, j]} on rows {rows[i]} and {rows[j]}. Look for missing values "
            "there, or scale the features."
        )
    report = examine(K, tol)
    witness = report.witness
    if not report.symmetric:
        witness = rows[witness]
    elif not report.psd:
        witness = np.zeros(n)
        witness[rows] = report.witness
    return dataclasses.replace(report, witness=witness, rows=rows)


def examine(K: Float[np.ndarray, "n n"], tol: float) -> KernelReport:
    """The report on a finite float64 matrix."""
    gap = K - K.T
    symmetric = bool(gap.max() <= tol * np.abs(K).max())
    K = K - gap / 2
    values, vectors = scipy.linalg.eigh(K)
    floor = -tol * np.abs(values).max()
    psd = conditionally_psd = symmetric and bool(values[0] >= floor)
    witness = None
    if not symmetric:
        witness = np.array(np.unravel_index(gap.argmax(), gap.shape))
    elif not psd:
        centred = K - K.mean(axis=0) - K.mean(axis=1)[:, None] + K.mean()
        lowest, direction = scipy.linalg.eigh(centred, subset_by_index=(0, 0))
        conditionally_psd = bool(lowest[0] >= floor)
        witness = vectors[:, 0] if conditionally_psd else direction[:, 0] - direction.mean()
    (lowest, highest), rows = values[[0, -1]].tolist(), np.arange(len(K))
    return KernelReport(symmetric, psd, conditionally_psd, lowest, highest, witness, rows)


@bounded_jit()
def _matrix(kernel: Kernel, X: Float[Array, "n d"]) -> Float[Array, "n n"]:
    # Slower than `block`, whose cancellation errors could look like negative eigenvalues.
    return by_definition(kernel, X, X)
