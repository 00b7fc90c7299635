"""Rows that stay where they are, such as in a memory-mapped file, until a few are asked for."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int


class Rows:
    """The rows `numbers` of a `table` of any numeric dtype. Indexing copies some, in float64."""

    def __init__(self, table: Any, numbers: Int[np.ndarray, " n"] | None = None) -> None:
        self.table, self.numbers = table, numbers

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.table.shape[1]

    def __len__(self) -> int:
        return len(self.table if self.numbers is None else self.numbers)

    def __getitem__(self, rows: Any) -> Float[np.ndarray, "k d"]:
        chosen = rows if self.numbers is None else self.numbers[rows]
        return np.ascontiguousarray(self.table[chosen], np.float64)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype, copy=copy)
