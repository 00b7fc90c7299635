"""How programs are compiled: quickly, at full precision, and without piling up."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {
    # Splitting every reduction into stages makes half as many kernels again and runs no faster.
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    # XLA otherwise leaves half of an AVX-512 unit idle.
    "xla_cpu_prefer_vector_width": 512,
    # Each part that is compiled by itself has a fixed cost.
    "xla_cpu_parallel_codegen_split_count": os.cpu_count() or 1,
}
if jax.__version_info__ < (0, 11):
    # This version's newer code generator takes twice as long as its older one.
    OPTIONS["xla_cpu_use_fusion_emitters"] = False

# JAX keeps thousands of programs for each function. Each holds up to hundreds of memory maps, of
# which Linux allows a process 65,530.
_MOST_PROGRAMS = 48


def on_cpu() -> bool:
    """Whether new arrays and programs go to a CPU, which `jax.default_device` can decide."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def full_precision(function: Function) -> Function:
    """A decorator under which products have full precision, where a GPU's default is less.

    It reaches those in a user's formula, and their derivatives.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return cast(Function, call)


def bounded_jit(*static_argnums: int, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `jax.jit`. A function that has been compiled too often starts afresh."""

    def decorate(function: Callable[..., Any]) -> Any:
        def fresh() -> tuple[Any, list[None]]:
            traces: list[None] = []

            # JAX's caches hold a program for as long as this function lives.
            @functools.wraps(function)
            def counted(*arguments: Any) -> Any:
                traces.append(None)
                return function(*arguments)

            return jax.jit(counted, static_argnums=static_argnums, **options), traces

        current = fresh()

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            nonlocal current
            if len(current[1]) > _MOST_PROGRAMS:
                current = fresh()
            return current[0](*arguments)

        return call

    return decorate


def host_jit(*static_argnums: int) -> Callable[[Callable[..., Any]], Any]:
    """`bounded_jit` with `OPTIONS`. The function cannot be called inside another transformation."""
    return bounded_jit(*static_argnums, compiler_options=OPTIONS)
