"""A choice between a quick way and a general way that stays a choice under `vmap`."""

from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool


@custom_vmap
def in_any(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """`condition`, or under `vmap` whether it holds anywhere in the batch.

    A `cond` on a batched condition runs both branches, and inside a custom derivative rule JAX
    cannot transpose it. So the branch for True must be right for the whole batch.
    """
    return condition


@in_any.def_vmap
def _over_batch(size: int, batched: list[bool], conditions: Array) -> tuple[Array, bool]:
    return in_any(conditions.any()), False
