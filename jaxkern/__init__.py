"""Support vector machines in JAX, with composable kernels that are tuned by gradient."""

import lazy_loader

from jaxkern.runtime import fork

fork.watch_forks()

# The public names are listed in __init__.pyi. Each is imported on first use, so a program that
# needs no estimator does not wait for scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
