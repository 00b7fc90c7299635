"""Reading and replacing the parameters of a whole expression by name."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxkern.kernels.algebra import weigh_terms
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import REAL, SIGNED, Marker, nan_unless
from jaxkern.kernels.fields import Parameter


def parameters(kernel: Kernel) -> dict[str, Any]:
    """A kernel's parameters by name. A length that is left to the data is None.

    A name is prefixed by its kernel's when the expression has several, and kernels of one kind
    are numbered. A `Shared` parameter goes by its own name.

    >>> import jaxkern as jk
    >>> jk.parameters(jk.Gaussian(1.5))
    {'sigma': 1.5}
    >>> jk.parameters(2.0 * jk.Gaussian(1.5) + jk.Gaussian())
    {'gaussian_1__weight': 2.0, 'gaussian_1__sigma': 1.5, 'gaussian_2__sigma': None}
    """
    return {name: plain(found.value) for name, found in describe(kernel).items()}


def plain(value: Any) -> Any:
    """A concrete scalar as a Python float, and anything else as it is."""
    concrete = value is not None and not isinstance(value, jax.core.Tracer)
    return float(value) if concrete and np.ndim(value) == 0 else value


def describe(kernel: Kernel) -> dict[str, Parameter]:
    """Every parameter by name. Of the uses of a shared one, the first with a value speaks."""
    return {name: _merge(name, uses) for name, uses in _uses(kernel).items()}


def with_parameters(kernel: Kernel, values: Mapping[str, Any]) -> Kernel:
    """A copy of `kernel` with new values, which are checked as its constructors would.

    A parameter keeps its markers unless the new value brings its own. The weight of an unweighted
    term of a sum may be set too.
    """
    known = _uses(kernel)
    if not values.keys() <= known.keys():
        kernel = weigh_terms(kernel)
        known = _uses(kernel)
    for name in values.keys() - known.keys():
        raise ValueError(f"The kernel has no parameter {name!r}. It has: {', '.join(known)}.")

    def rebuild(node: Kernel, own: dict[str, Any]) -> Kernel:
        marks = tuple(item for item in node.marks if not isinstance(own.get(item[0]), Marker))
        node = node.replace(marks=marks).with_own(own)
        node.__post_init__()
        return node

    return _rewrite(kernel, values, rebuild)


def substitute(kernel: Kernel, values: Mapping[str, Any]) -> Kernel:
    """A copy of `kernel` with new values, unchecked."""
    return _rewrite(kernel, values, Kernel.with_own)


def spread_shared(kernel: Kernel) -> Kernel:
    """A copy in which every use of a shared parameter has the value that one of them was given."""
    if not any(mark.shared for node in kernel.walk() for _, mark in node.marks):
        return kernel
    shared = {name: found.value for name, found in describe(kernel).items() if found.mark.shared}
    return substitute(kernel, shared)


def resolve(kernel: Kernel, dtype: DTypeLike) -> Kernel:
    """The kernel as formulas see it: in `dtype`, with fixed and shared parameters enforced.

    A value outside its domain, which tracing hid from the constructor, becomes NaN.
    """
    values = {}
    for name, uses in _uses(kernel).items():
        merged = _merge(name, uses)
        if merged.value is None:
            raise ValueError(
                f"{kernel!r} leaves {name} to the data. Give it a value, or set it with "
                "jaxkern.initialize(kernel, X)."
            )
        value = jnp.asarray(merged.value, dtype)
        if len(uses) > 1:
            # Every use gets an equal share of the gradient, so descent keeps them equal.
            given = [jnp.asarray(use.value, dtype) for use in uses if use.value is not None]
            value = lax.stop_gradient(value) + sum(v - lax.stop_gradient(v) for v in given) / len(
                given
            )
        for domain in dict.fromkeys([merged.declaration.domain, merged.domain]):
            if domain not in (REAL, SIGNED):
                value = nan_unless(domain.contains(value), value)
        values[name] = lax.stop_gradient(value) if merged.mark.fixed else value
    return substitute(kernel, values)


def _merge(name: str, uses: list[Parameter]) -> Parameter:
    if len(uses) == 1:
        return uses[0]
    given = [use.value for use in uses if use.value is not None]
    concrete = [value for value in given if not isinstance(value, jax.core.Tracer)]
    if any(not np.array_equal(value, concrete[0]) for value in concrete):
        raise ValueError(f"Shared({name!r}) is given different values: {concrete}. Use one.")
    narrowest = max(uses, key=lambda use: (use.domain.lower, -use.domain.upper))
    mark = dataclasses.replace(narrowest.mark, fixed=any(use.mark.fixed for use in uses))
    return Parameter(given[0] if given else None, narrowest.declaration, mark)


def _uses(kernel: Kernel) -> dict[str, list[Parameter]]:
    uses = collections.defaultdict(list)
    for node, names in zip(kernel.walk(), _names(kernel), strict=True):
        for own, found in node.own_parameters().items():
            uses[names[own]].append(found)
    return dict(uses)


def _rewrite(
    kernel: Kernel, values: Mapping[str, Any], rebuild: Callable[[Kernel, dict[str, Any]], Kernel]
) -> Kernel:
    names = iter(_names(kernel))

    def visit(node: Kernel) -> Kernel:
        own = {own: values[name] for own, name in next(names).items() if name in values}
        return (rebuild(node, own) if own else node).map_parts(visit)

    return visit(kernel)


def _names(kernel: Kernel) -> list[dict[str, str]]:
    """For each kernel in `kernel.walk()`, the full names of its own parameters."""
    nodes = list(kernel.walk())
    kinds = [_snake(type(node).__name__) for node in nodes if not node.parts]
    labels = [
        f"{kind}_{kinds[: i + 1].count(kind)}" if kinds.count(kind) > 1 else kind
        for i, kind in enumerate(kinds)
    ]
    marks = [mark for node in nodes for _, mark in node.marks]
    taken = collections.Counter({mark.shared for mark in marks})
    prefixes, position = [], 0
    for node in nodes:
        # A wrapper is named after the formulas inside it, so a new weight renames nothing.
        inside = labels[position : position + sum(not part.parts for part in node.walk())]
        prefixes.append("_".join(inside) + "__" if len(labels) > 1 else "")
        position += not node.parts
    names = []
    # Repeated names are numbered from the inside out, for the same reason.
    for node, prefix in zip(nodes[::-1], prefixes[::-1], strict=True):
        full = {}
        for own, found in node.own_parameters().items():
            name = prefix + own
            if not found.mark.shared:
                taken[name] += 1
            full[own] = found.mark.shared or (f"{name}_{taken[name]}" if taken[name] > 1 else name)
        names.append(full)
    return names[::-1]


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
