"""How a kernel declares its parameters, and how their values are stored."""

import dataclasses
import numbers
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels.domains import POSITIVE, REAL, Domain, Mark, Marker


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What a kernel says about one of its parameters.

    Attributes:
        power: Its power of length: multiplying the data by `s` and the parameter by `s**power`
            leaves the kernel's shape unchanged.
        start: A value left out becomes `start * spread**power`, for the data's spread.
        per_feature: Whether it may hold one value per feature.
        rank: Its number of axes, if it is not one number or one per feature.
    """

    domain: Domain = REAL
    power: float = 0.0
    start: float = 1.0
    per_feature: bool = False
    rank: int = 0


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A value, or None when it is left to the data, with all that is known about it."""

    value: Any
    declaration: Declaration = dataclasses.field(default_factory=Declaration)
    mark: Mark = dataclasses.field(default_factory=Mark)

    @property
    def domain(self) -> Domain:
        return self.mark.domain or self.declaration.domain

    def check(self, name: str) -> None:
        """Raise if the value, or the range that a marker allows, leaves the declared domain."""
        self.declaration.domain.check(name, self.value)
        self.domain.check(name, self.value)
        declared = self.declaration.domain
        if self.mark.domain and self.domain.lower < declared.lower:
            raise ValueError(f"{name} must be {declared.wording}: raise its lower bound.")


def parameter(
    default: float | None = None,
    *,
    domain: Domain = POSITIVE,
    power: float = 0.0,
    start: float = 1.0,
    per_feature: bool = False,
) -> Any:
    """Declare a field of a kernel as a parameter. See `Declaration` for the arguments."""
    declaration = Declaration(domain, power, start, per_feature)
    return eqx.field(default=default, metadata={"declaration": declaration})


def length(power: float = 1.0, start: float = 1.0) -> Any:
    """Declare the parameter that scales a kernel's input: one number, or one per feature."""
    return parameter(power=power, start=start, per_feature=True)


def data() -> Any:
    """Declare a field that holds an array which is traced but is no parameter."""
    return eqx.field(metadata={"data": True})


class Static(eqx.Module):
    """Hides from JAX a leaf of a user's parameters that is structure: an integer, a function."""

    value: Any = eqx.field(static=True)


def thaw(tree: Any) -> Any:
    """A user's parameters as the user gave them, less the markers."""
    return jax.tree.map(
        lambda leaf: leaf.value if isinstance(leaf, Static) else leaf,
        tree,
        is_leaf=lambda leaf: isinstance(leaf, Static),
    )


def store(name: str, value: Any) -> Any:
    """`value` as float64 NumPy, which unlike `jnp.asarray` never rounds, or as a tracer."""
    if value is None or isinstance(value, jax.core.Tracer):
        return value
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = np.asarray(value)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be a number or an array of numbers, but it is {value!r}.")
    return array.astype(np.float64)[()]


def is_tunable(leaf: Any) -> bool:
    """Whether a leaf of a user's parameters is a parameter, and not structure or indices."""
    return isinstance(leaf, float | Marker) or eqx.is_inexact_array(leaf)


def whole_number(title: str, value: Any, least: int = 0, most: int = 1000) -> int:
    """`value` as an `int`, for a field that is structure and not a parameter."""
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{title} must be an integer from {least} to {most}, but it is {value!r}.")
    return int(value)
