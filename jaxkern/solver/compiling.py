"""`jax.jit` for programs that are only called from Python, where compiling is most of the wait."""

from collections.abc import Callable
from typing import Any

import jax

# Splitting every reduction into stages makes half as many kernels again and runs no faster.
OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
if jax.__version_info__ < (0, 11):
    # This version's newer code generator takes twice as long as its older one.
    OPTIONS["xla_cpu_use_fusion_emitters"] = False


def host_jit(*static_argnums: int) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `jax.jit`. The function cannot be called inside another transformation."""
    return lambda function: jax.jit(
        function, static_argnums=static_argnums, compiler_options=OPTIONS
    )
