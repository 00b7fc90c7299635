"""How programs are compiled: quickly, at full precision, and without piling up."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.custom_batching import sequential_vmap

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {
    # This pass splits reductions into stages: 50% more code to compile, which runs no faster.
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    # XLA otherwise leaves half of an AVX-512 unit idle.
    "xla_cpu_prefer_vector_width": 512,
    # Code is generated in parallel parts. Each has a fixed cost, so one per core is enough.
    "xla_cpu_parallel_codegen_split_count": os.cpu_count() or 1,
}
if jax.__version_info__ < (0, 11):
    # In these versions the fusion emitters take twice as long to compile as the older ones.
    OPTIONS["xla_cpu_use_fusion_emitters"] = False

# The compiled programs that one function may keep. JAX would keep thousands, and each holds up to
# hundreds of memory maps, of which Linux allows a process 65,530.
_MOST_PROGRAMS = 48


def on_cpu() -> bool:
    """Whether new arrays and programs go to a CPU, which `jax.default_device` can decide."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def unbatched_on_cpu(function: Function) -> Function:
    """`function`, which on a CPU runs as a loop under `vmap`.

    Calls of LAPACK need this, since JAX 0.10 can deadlock on a batch of them.
    """
    return cast(Function, sequential_vmap(function)) if on_cpu() else function


def full_precision(function: Function) -> Function:
    """A decorator under which matrix products have full precision, which on a GPU is no default.

    It also applies to the products in a user's formula, and to their derivatives.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return cast(Function, call)


def bounded_jit(*static_argnums: int, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `jax.jit`. A function that has compiled too often drops its programs."""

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
