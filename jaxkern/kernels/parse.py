"""Reading a kernel from the expression that it prints as.

The text is parsed to a syntax tree and never run. Only kernels, markers and literals are built.
"""

import ast
import dataclasses
import difflib
import functools
import inspect
import math
import operator
import re
from collections.abc import Iterator
from typing import Any

from jaxkern.kernels.base import Columns, Combination, Kernel, Power, Weighted
from jaxkern.kernels.catalogue import (  # noqa: F401 (for their kernels)
    arc_cosine,
    bessel,
    compact,
    counts,
    dot,
    featurewise,
    spectral,
    table,
    tabular,
    tokens,
)
from jaxkern.kernels.catalogue.custom import Function, Precomputed
from jaxkern.kernels.catalogue.derived import Transformed
from jaxkern.kernels.domains import MARKERS, Marker
from jaxkern.kernels.parameters import BOOKKEEPING, describe

MAX_LENGTH = 200_000
MAX_DEPTH = 32
MAX_OPERATIONS = 500
_MOST_SHOWN = 6

_NEED_PYTHON = {kind.__name__ for kind in (Function, Precomputed, Transformed)}
_ON_KERNELS = {ast.Add: operator.add, ast.Mult: operator.mul, ast.Pow: operator.pow}
_ON_NUMBERS = {**_ON_KERNELS, ast.Sub: operator.sub, ast.Div: operator.truediv, ast.Pow: math.pow}


def parse(text: str) -> Kernel:
    """The kernel that `text` spells out. It is safe on text from anyone.

    The text may have up to 200,000 characters, 32 levels of nesting, and 500 calls and operators.

    Examples:
        >>> import jaxkern as jk
        >>> jk.parse("2 * RBF(gamma=2**-3).on(['age']) + Linear()**2")
        2.0 * RBF(gamma=0.125).on(['age']) + Linear() ** 2
    """
    if not isinstance(text, str):
        raise TypeError(f"parse takes text such as 'Gaussian() + Linear()', not {text!r}.")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"A kernel expression may have {MAX_LENGTH} characters, not {len(text)}.")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(
            f"Cannot read the kernel {_clip(text)!r}: {error.msg}. "
            "Write an expression such as 'Gaussian(sigma=2) + Linear()'."
        ) from None
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    if sum(isinstance(node, ast.Call | ast.BinOp) for node in ast.walk(tree)) > MAX_OPERATIONS:
        raise ValueError(f"A kernel expression may have {MAX_OPERATIONS} calls and operators.")
    try:
        kernel = _build(tree, 0)
    except (TypeError, ArithmeticError) as error:
        raise ValueError(f"Cannot build the kernel {_clip(text)!r}: {error}") from None
    if not isinstance(kernel, Kernel):
        raise ValueError(f"{_clip(text)!r} is no kernel. Write one such as 'Gaussian()'.")
    if _height(kernel, 0) > MAX_DEPTH:
        raise _too_deep()
    describe(kernel)
    return kernel


def in_short(expression: str) -> str:
    """A kernel's expression with four digits, a count for a long list, and no knots."""
    number = r"-?\d+\.\d+(?:e[+-]\d+)?|-?\d+e[+-]\d+"
    quoted = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""

    def shorten(found: re.Match[str]) -> str:
        if found["list"]:
            return f"[{found[0].count(',') + 1} values]"
        return f"{float(found[0]):.4g}" if found["number"] else found[0]

    many = rf"\[(?:(?:{number}), ){{{_MOST_SHOWN},}}(?:{number})\]"
    expression = re.sub(r"knots=\[\[.*?\]\]", "knots=[…]", expression)
    # Of a `TableKernel`'s hundreds of values, only those of whole terms say much by themselves.
    whole = r"TableKernel\(.*?(amplitudes=\[.*?\], exponents=\[.*?\]).*?\)"
    expression = re.sub(whole, r"TableKernel(\1, …)", expression)
    return re.sub(rf"{quoted}|(?P<list>{many})|(?P<number>{number})", shorten, expression)


def kernel_classes() -> dict[str, type[Kernel]]:
    """Every kernel class that can be built, by name: ours, and those that the program defines."""

    def below(kind: Any) -> Iterator[type[Kernel]]:
        for child in kind.__subclasses__():
            yield child
            yield from below(child)

    def is_concrete(kind: type[Kernel]) -> bool:
        unfinished = kind.__abstractvars__ or kind.__abstractclassvars__
        return not (inspect.isabstract(kind) or unfinished or kind.__name__.startswith("_"))

    # Ours come last, so that a user's class of the same name cannot change what a text means.
    found = sorted(below(Kernel), key=lambda kind: kind.is_builtin())
    return {kind.__name__: kind for kind in found if is_concrete(kind)}


def _build(node: ast.expr, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise _too_deep()
    build = functools.partial(_build, depth=depth + 1)
    match node:
        case ast.Constant(value=None | int() | float() | str()):
            return node.value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()) if _is_number(value := build(node.operand)):
            return -value if isinstance(node.op, ast.USub) else value
        case ast.List() | ast.Tuple():
            items = [build(item) for item in node.elts]
            return tuple(items) if isinstance(node, ast.Tuple) else items
        case ast.BinOp():
            # A chain such as a + b + c leans left in the tree, but is not nested.
            chain = []
            while isinstance(node, ast.BinOp):
                chain.append(node)
                node = node.left
            result = build(node)
            for link in reversed(chain):
                result = _apply(link, result, build(link.right))
            return result
        case ast.Call(func=ast.Attribute(value=inner, attr="on"), args=[columns], keywords=[]):
            return Columns(build(inner), build(columns))
        case ast.Call(func=ast.Name(id=name)) if all(given.arg for given in node.keywords):
            keywords = {str(given.arg): build(given.value) for given in node.keywords}
            return _call(name, [build(argument) for argument in node.args], keywords)
        case ast.Name(id=name):
            _lookup(name)
            raise ValueError(f"{name} needs brackets: write {name}().")
    raise ValueError(
        f"A kernel expression cannot hold what starts at character {node.col_offset + 1} of line "
        f"{node.lineno}. It is made of kernels, markers, numbers, lists, +, *, ** and .on([...])."
    )


def _apply(link: ast.BinOp, left: Any, right: Any) -> Any:
    kind, sides = type(link.op), (left, right)
    if all(map(_is_number, sides)) and kind in _ON_NUMBERS:
        # In floats, because a tower of integer powers would take any time and memory.
        return _ON_NUMBERS[kind](float(left), float(right))
    operands = all(_is_number(side) or isinstance(side, Kernel | Marker) for side in sides)
    if operands and kind in _ON_KERNELS:
        return _ON_KERNELS[kind](left, right)
    raise ValueError(
        f"The operator after character {link.left.end_col_offset} does not apply there. Kernels "
        "combine by +, * and ** only: a difference or a quotient of kernels is no kernel."
    )


def _call(name: str, arguments: list[Any], keywords: dict[str, Any]) -> Kernel | Marker:
    kind = _lookup(name)
    known = [field.name for field in dataclasses.fields(kind) if field.name not in BOOKKEEPING]
    for keyword in keywords.keys() - known:
        raise ValueError(f"{name} has no argument {_clip(keyword)!r}. It has: {', '.join(known)}.")
    return kind(*arguments, **keywords)


def _lookup(name: str) -> type:
    if name in _NEED_PYTHON:
        raise ValueError(f"{name} holds code or data that text does not. Build it in Python.")
    known = {
        title: kind
        for title, kind in kernel_classes().items()
        if title not in _NEED_PYTHON
        and not issubclass(kind, Columns | Combination | Power | Weighted)
    } | MARKERS
    if name not in known:
        lower = {title.lower(): title for title in known}
        close = difflib.get_close_matches(_clip(name).lower(), lower, n=1, cutoff=0.5)
        hint = f" Did you mean {lower[close[0]]}?" if close else ""
        raise ValueError(
            f"There is no kernel {_clip(name)!r}.{hint} The names are: {', '.join(sorted(known))}."
        )
    return known[name]


def _height(kernel: Kernel, depth: int) -> int:
    """The nesting of what was built: each factor of `k * 2 * 2 * …` wraps it once more."""
    if depth > MAX_DEPTH:
        return depth
    return max((_height(part, depth + 1) for part in kernel.parts), default=depth)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _too_deep() -> ValueError:
    return ValueError(f"A kernel expression may be nested {MAX_DEPTH} deep. Flatten it.")


def _clip(text: str) -> str:
    return text if len(text) <= 80 else text[:79] + "…"
