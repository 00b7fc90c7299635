"""How a solve ended."""

import enum
from typing import Any

# The error that rounding may leave in a fit's values, as a share of the margin or of the targets'
# spread. Up to here float32 losses and slopes are those of float64 to about 0.003.
_ROUNDING = 0.05


class Status(enum.IntEnum):
    """How a solve ended. Only `CONVERGED` promises that the tolerance is met."""

    CONVERGED = 0
    ROUNDING = 1
    MAX_ITER = 2
    NOT_FINITE = 3
    INFEASIBLE = 4

    @property
    def explanation(self) -> str:
        """The cause and its remedy."""
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Status.CONVERGED: "The optimality conditions hold to the tolerance.",
    Status.ROUNDING: (
        "Rounding errors exceed the tolerance. Scale the features, lower C, raise tol, "
        "or use float64 if the data is float32."
    ),
    Status.MAX_ITER: (
        "The solver reached its limit of iterations. Scale the features, lower C, "
        "or raise max_iter."
    ),
    Status.NOT_FINITE: (
        "The kernel or the data gave NaN or infinity. Scale the features, and check the "
        "kernel's formula and parameters."
    ),
    Status.INFEASIBLE: (
        "No coefficients meet the constraints. Check that C is positive, that no weight is "
        "negative, that fit_svc's labels are -1 and +1, and that nu is not too large for the "
        "smaller class."
    ),
}


def counts(status: Any, violation: Any, unit: Any = 1.0) -> Any:
    """Whether a fit is exact enough to give a loss and a slope. It takes numbers or JAX arrays."""
    nearly = (status == Status.ROUNDING.value) & (violation <= _ROUNDING * unit)
    return (status == Status.CONVERGED.value) | nearly
