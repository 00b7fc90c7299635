"""NumPy arrays on their way to compiled code: aligned, cut into spans and padded."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from numpy.typing import DTypeLike

# XLA reads a NumPy array in place if its address is a multiple of this, and otherwise copies it.
_ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """`numpy.empty`, for an array that compiled code will read."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """`numpy.concatenate`, which does not copy a single part."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def slices(count: int, size: int) -> list[slice]:
    """`range(count)` in parts of at most `size`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def padded_rows(rows: Int[np.ndarray, " k"], size: int) -> Int[np.ndarray, " size"]:
    """Row numbers, filled up to `size` with repeats of the first."""
    return pad(rows, size, rows[0])


def padded_size(n_rows: int) -> int:
    """The next of 256, 512, 768, 1024, 1280 and so on, in steps of at most a quarter."""
    step = max(256, 2 ** ((n_rows - 1).bit_length() - 3))
    return max(1, -(-n_rows // step)) * step


def pad(values: np.ndarray, size: int, filler: np.ndarray | float = 0) -> np.ndarray:
    """`values` with `filler` appended until it has `size` rows."""
    padded = np.empty((size, *values.shape[1:]), values.dtype)
    padded[: len(values)], padded[len(values) :] = values, filler
    return padded


def padded_tiles(count: int, height: int) -> list[Int[np.ndarray, " h"]]:
    """`range(count)` in tiles of `height`, or of an eighth of that if few would fill one.

    The last is filled up with repeats.
    """
    height = height // 8 if count <= height // 4 else height
    return [padded_rows(np.arange(s.start, s.stop), height) for s in slices(count, height)]
