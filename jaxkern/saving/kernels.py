"""Kernels in a model file: a class's name and its constructor's arguments.

A user's code is never saved. It leaves its name, and is passed in again on loading.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTreeDef

from jaxkern.estimators import named_kernels
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.catalogue.counts import ChiSquared
from jaxkern.kernels.catalogue.derived import network
from jaxkern.kernels.domains import MARKERS, Marker, name_of
from jaxkern.kernels.parameters import BOOKKEEPING, thaw
from jaxkern.kernels.parse import kernel_classes
from jaxkern.saving.values import Reader, Unknown, Writer


class WrongCode(ValueError):
    """What was passed in on loading is not the code that the model was saved with."""


class KernelWriter(Writer):
    """Also encodes kernels and markers. `code` has the user's objects that it met, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.code: dict[str, Any] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, Kernel):
            kind = type(value)
            name = kind.__name__ if _ours().get(kind.__name__) is kind else self._named(kind)
            return {"type": "kernel", "class": name, "arguments": self.each(_arguments(value))}
        if isinstance(value, Marker):
            arguments = self.each(_fields(value))
            return {"type": "marker", "class": type(value).__name__, "arguments": arguments}
        if value is network:
            return {"type": "network"}
        if _is_users_tree(value):
            leaves = [self(leaf) if _is_data(leaf) else None for leaf in _flatten(value)[0]]
            # Kernels copy their parameters, so a tree is known by its structure.
            like = self._named(jax.tree.structure(value), type(value).__name__)
            return {"type": "tree", "like": like, "leaves": leaves}
        if callable(value):
            return self._named(value)
        return super().encode(value)

    def _named(self, code: Any, title: str = "") -> dict[str, str]:
        """A reference to a user's object, which gets a unique name in `code` when first met."""
        name = next((name for name, known in self.code.items() if _same(known, code)), None)
        if name is None:
            name = title = title or name_of(code)
            number = 1
            while name in self.code:
                number += 1
                name = f"{title} {number}"
            self.code[name] = code
        return {"type": "code", "name": name}


class KernelReader(Reader):
    """Decodes what a `KernelWriter` made, given the user's `code` by name."""

    def __init__(self, tensors: dict[str, np.ndarray], code: Mapping[str, Any]) -> None:
        super().__init__(tensors)
        self.code = code

    def decode(self, kind: str, node: dict[str, Any]) -> Any:
        match kind:
            case "kernel" if isinstance(node["class"], str):
                return build(_ours(), node["class"], self.each(node["arguments"]))
            case "kernel":
                return _users_kernel(self(node["class"]), self.each(node["arguments"]))
            case "marker":
                return build(MARKERS, node["class"], self.each(node["arguments"]))
            case "network":
                return network
            case "code":
                return self.code[node["name"]]
            case "tree":
                return _filled(self(node["like"]), self(node["leaves"]))
        return super().decode(kind, node)


def build(classes: Mapping[str, type], name: str, arguments: dict[str, Any]) -> Any:
    """An instance of one of `classes`. Arguments that are newer than the file get defaults."""
    if name not in classes:
        raise Unknown(f"a {name}")
    return classes[name](**arguments)


def _ours() -> dict[str, type[Kernel]]:
    """The built-in kernels, by their names in a file."""
    named: list[type[Kernel]] = [named_kernels.Manhattan, named_kernels.AdditiveChi2]
    builtin = [kind for kind in kernel_classes().values() if kind.is_builtin()]
    # Files of version 1 call it Chi2.
    return {kind.__name__: kind for kind in named + builtin} | {"Chi2": ChiSquared}


def _arguments(kernel: Kernel) -> dict[str, Any]:
    """A kernel's fields as a user would write them, with markers around the values."""
    own = {name: p.mark.wrap(_plain(p.value)) for name, p in kernel.own_parameters().items()}
    fields = _fields(kernel.with_own(own))
    del fields["marks"]
    if kernel.point_shape is None:
        del fields["point_shape"]
    return {
        name: value if any(map(_is_kernel, jax.tree.leaves(value, _is_kernel))) else thaw(value)
        for name, value in fields.items()
    }


def _fields(module: Kernel | Marker) -> dict[str, Any]:
    return {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}


def _plain(value: Any) -> Any:
    return value if value is None or np.ndim(value) else float(value)


def _users_kernel(kind: Any, fields: dict[str, Any]) -> Kernel:
    """A user's kernel with these fields. Its constructor may take others, so it is not called."""
    is_class = isinstance(kind, type) and issubclass(kind, Kernel)
    if not is_class or {f.name for f in dataclasses.fields(kind)} != {*fields, *BOOKKEEPING}:
        raise WrongCode(f"The model needs a Kernel class with the fields {list(fields)}.")
    kernel = object.__new__(kind)
    for name, value in {"point_shape": None, **fields, "marks": ()}.items():
        object.__setattr__(kernel, name, value)
    kernel.__post_init__()
    return kernel


def _filled(like: Any, saved: list[Any]) -> Any:
    """A user's pytree with the saved numbers. Its structure and functions stay its own."""
    leaves, structure = _flatten(like)
    if [_is_data(leaf) for leaf in leaves] != [leaf is not None for leaf in saved]:
        raise WrongCode(f"The {name_of(like)} is not built like the saved one. Pass one that is.")
    merged = [own if new is None else new for own, new in zip(leaves, saved, strict=True)]
    return jax.tree.unflatten(structure, merged)


def _flatten(tree: Any) -> tuple[list[Any], PyTreeDef]:
    return jax.tree.flatten(tree, lambda leaf: isinstance(leaf, Marker))


def _is_users_tree(value: Any) -> bool:
    """Whether it is a pytree of a user's own class, such as a neural network or a named tuple."""
    plain = value is None or type(value) in (list, tuple, dict)
    return not plain and not jax.tree_util.all_leaves([value])


def _is_data(leaf: object) -> bool:
    return isinstance(leaf, int | float | str | Marker) or eqx.is_array(leaf)


def _is_kernel(value: object) -> bool:
    return isinstance(value, Kernel)


def _same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and bool(one == other))
