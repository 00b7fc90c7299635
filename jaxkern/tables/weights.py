"""Rows that count more than once, by a weight or by being repeated."""

import numbers

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from sklearn.utils import check_array


def checked_weights(sample_weight: ArrayLike | None, n_rows: int) -> Float[np.ndarray, " n"]:
    """One weight per row, of which none is negative and some are positive."""
    if sample_weight is None or isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(n_rows, 1.0 if sample_weight is None else sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight.shape == {weights.shape}, but X has {n_rows} rows.")
    if weights.min() < 0:
        raise ValueError("sample_weight holds a negative weight. Use zero to leave a row out.")
    if weights.max() == 0:
        raise ValueError("Every sample weight is zero. At least one must be positive.")
    return weights


def as_counts(weights: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Positive weights, scaled up until none is below 1, for the rules that count rows."""
    return weights / min(weights.min(), 1)


def row_codes(table: pd.DataFrame) -> Int[np.ndarray, " n"]:
    """A number for each row, in order of first appearance. Identical rows share theirs."""
    return pd.factorize(pd.util.hash_pandas_object(table, index=False).to_numpy())[0]


def merge_copies(
    values: Float[np.ndarray, "n d"], y: np.ndarray | None, weights: Float[np.ndarray, " n"]
) -> tuple[Int[np.ndarray, " m"], Float[np.ndarray, " m"]]:
    """Where each distinct row first occurs, in order, and the total weight of its copies."""
    table = pd.DataFrame(values if y is None else np.column_stack([values, y]))
    # Adding zero turns −0.0 into 0.0, which has another hash.
    codes = row_codes(table + 0.0)
    return np.unique(codes, return_index=True)[1], np.bincount(codes, weights)
