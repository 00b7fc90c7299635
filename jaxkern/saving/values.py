"""Plain data to and from JSON, with its arrays set aside as tensors.

JSON's own values stand for themselves. Any other is an object whose "type" says what it is.
"""

import math
from typing import Any

import jax
import numpy as np
import pandas as pd
import scipy.sparse

MAX_DEPTH = 128
_SPARSE = {"csr_array": scipy.sparse.csr_array, "csr_matrix": scipy.sparse.csr_matrix}
# Fixed-width text is padded to its declared width, which a small file must not blow up.
_WIDEST = 2**20


class Writer:
    """Encodes values, and collects their `tensors`."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._depth = 0

    def __call__(self, value: Any) -> Any:
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH:
                raise ValueError(f"A saved model may be nested {MAX_DEPTH} deep. Flatten it.")
            return self.encode(value)
        finally:
            self._depth -= 1

    def each(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self(value) for name, value in values.items()}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return {"type": "scalar", "array": self._array(np.asarray(value))}
        if isinstance(value, np.ndarray | jax.Array):
            return self._array(np.asarray(value))
        if isinstance(value, float) and not math.isfinite(value):
            return {"type": "float", "text": repr(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, bytes):
            return {"type": "bytes", "hex": value.hex()}
        if isinstance(value, pd.Interval):
            return {
                "type": "interval",
                "ends": self([value.left, value.right]),
                "closed": value.closed,
            }
        if isinstance(value, pd.Timestamp):
            return {"type": "timestamp", "text": value.isoformat()}
        if type(value) is list:
            return [self(item) for item in value]
        if type(value) is tuple:
            return {"type": "tuple", "items": self(list(value))}
        if type(value) is dict:
            return {"type": "dict", "items": [[self(k), self(v)] for k, v in value.items()]}
        if scipy.sparse.issparse(value):
            kind = "csr_matrix" if isinstance(value, scipy.sparse.spmatrix) else "csr_array"
            rows = value.tocsr()
            parts = {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
            return {"type": kind, "shape": list(map(int, rows.shape)), **self.each(parts)}
        raise TypeError(
            f"A model file cannot hold a {type(value).__name__}. Use numbers, text, arrays, "
            "lists and dicts."
        )

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        if array.dtype.kind in "mM":
            return {"type": "times", "dtype": array.dtype.str, "ticks": self(array.astype("i8"))}
        if array.dtype.kind in "OSTU":
            if array.dtype.itemsize > _WIDEST:
                raise ValueError(
                    f"A model file cannot hold text as wide as {array.dtype}. Shorten the labels, "
                    "or give them as objects."
                )
            dtype = "T" if array.dtype.kind == "T" else array.dtype.str
            items = self(array.ravel().tolist())
            return {"type": "items", "dtype": dtype, "shape": list(array.shape), "items": items}
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            raise TypeError(f"A model file cannot hold an array of {array.dtype}. Convert it.")
        name = str(len(self.tensors))
        self.tensors[name] = array.astype(array.dtype.newbyteorder("<"), copy=False)
        # The order in memory decides the order of a product's sums, and so its last digit.
        order = {"order": "F"} if array.flags.f_contiguous and not array.flags.c_contiguous else {}
        return {"type": "tensor", "name": name, **order}


class Reader:
    """Decodes what a `Writer` made. It builds only the types that are named here."""

    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self.tensors = tensors

    def __call__(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self(item) for item in node]
        return self.decode(node["type"], node) if isinstance(node, dict) else node

    def each(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: self(node) for name, node in nodes.items()}

    def decode(self, kind: str, node: dict[str, Any]) -> Any:
        match kind:
            case "tensor":
                return np.array(self.tensors[node["name"]], order=node.get("order", "C"))
            case "scalar":
                return self(node["array"])[()]
            case "times":
                return self(node["ticks"]).astype(_dtype(node["dtype"], "mM"))
            case "items":
                array = np.empty(len(node["items"]), _dtype(node["dtype"], "OSTU"))
                for position, item in enumerate(self(node["items"])):
                    array[position] = item
                return array.reshape(node["shape"])
            case "float":
                return float(node["text"])
            case "bytes":
                return bytes.fromhex(node["hex"])
            case "interval":
                return pd.Interval(*self(node["ends"]), closed=node["closed"])
            case "timestamp":
                return pd.Timestamp(node["text"])
            case "tuple":
                return tuple(self(node["items"]))
            case "dict":
                return dict(self(node["items"]))
            case "csr_array" | "csr_matrix":
                parts = tuple(self(node[name]) for name in ("data", "indices", "indptr"))
                matrix = _SPARSE[kind](parts, shape=tuple(node["shape"]))
                # SciPy's compiled code trusts the indices.
                matrix.check_format()
                return matrix
        raise Unknown(f"a value of the type {kind!r}")


class Unknown(Exception):
    """The file names something that this release does not have."""


def _dtype(text: str, kinds: str) -> np.dtype:
    dtype = np.dtype(text)
    if dtype.kind not in kinds or dtype.itemsize > _WIDEST:
        raise TypeError(f"unexpected dtype {text}")
    return dtype
