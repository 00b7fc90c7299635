"""A kernel's parameters as those of its estimator, so that scikit-learn's searches reach them."""

from typing import Any, Self

from sklearn.base import BaseEstimator

from jaxkern.kernels.base import Kernel, with_parameters
from jaxkern.kernels.parameters import parameters
from jaxkern.tuning.setting import KERNEL


class KernelParameters(BaseEstimator):
    """An estimator with a `kernel` argument."""

    kernel: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, and with `deep` the kernel's as `kernel__<name>`."""
        found = super().get_params(deep)
        if deep and isinstance(self.kernel, Kernel):
            found |= {KERNEL + name: value for name, value in parameters(self.kernel).items()}
        return found

    def set_params(self, **params: Any) -> Self:
        """Set arguments. Kernels are immutable, so `kernel__<name>` replaces the kernel."""
        inner = [name for name in params if name.startswith(KERNEL)]
        kernel = self._chosen(params.get("kernel", self.kernel)) if inner else None
        if isinstance(kernel, Kernel):
            values = {name.removeprefix(KERNEL): params.pop(name) for name in inner}
            params["kernel"] = with_parameters(kernel, values)
        elif isinstance(kernel, str):
            raise ValueError(
                f"{inner[0]} needs a kernel object such as jaxkern.Gaussian(). "
                f"The kernel {kernel!r} takes gamma, degree and coef0."
            )
        return super().set_params(**params)

    def _chosen(self, kernel: Any) -> Any:
        """The kernel that this value of the argument stands for."""
        return kernel
