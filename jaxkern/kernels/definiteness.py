"""How far a kernel meets Mercer's condition."""

import enum


class Validity(enum.Enum):
    """What holds for a kernel's Gram matrix on every set of points, from strongest to weakest.

    `CONDITIONALLY_PSD` is PSD on vectors that sum to zero, which is enough for a machine with an
    intercept. `INDEFINITE` promises neither, although the matrix of some data may be PSD.
    """

    PSD = "PSD"
    CONDITIONALLY_PSD = "conditionally PSD"
    UNKNOWN = "unknown"
    INDEFINITE = "indefinite"

    def __str__(self) -> str:
        return self.value


def weakest(*found: Validity) -> Validity:
    """The validity of a sum of kernels."""
    return max(found, key=list(Validity).index)


def multiplied(*found: Validity) -> Validity:
    """The validity of a product of kernels: Schur's theorem needs every factor to be PSD."""
    return Validity.INDEFINITE if Validity.CONDITIONALLY_PSD in found else weakest(*found)
