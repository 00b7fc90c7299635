"""`jax.jit` for programs that are only called from Python, where compiling is most of the wait."""

from collections.abc import Callable
from typing import Any

import jax

OPTIONS: dict[str, Any] = {
    # Splitting every reduction into stages makes half as many kernels again and runs no faster.
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    # XLA otherwise leaves half of an AVX-512 unit idle.
    "xla_cpu_prefer_vector_width": 512,
}
if jax.__version_info__ < (0, 11):
    # This version's newer code generator takes twice as long as its older one.
    OPTIONS["xla_cpu_use_fusion_emitters"] = False


def host_jit(*static_argnums: int) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `jax.jit`. The function cannot be called inside another transformation."""
    return lambda function: jax.jit(
        function, static_argnums=static_argnums, compiler_options=OPTIONS
    )
