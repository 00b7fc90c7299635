"""A kernel's shape, its Gram matrix and that matrix's eigenvalues."""

import re
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxkern.kernels import gram as grams
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.initialize import initialize
from jaxkern.plot.style import INK, axes, literal, open_frame

# An eigenvalue below this share of the largest is rounding error.
_NULL = 1e-12
_MOST_TICKS = 12


def kernel_shape(
    kernel: Kernel,
    point: ArrayLike = 0.0,
    *,
    span: float = 3.0,
    ax: Axes | None = None,
    resolution: int = 201,
) -> Axes:
    """`kernel(x, point)` for `x` within `span` of the point: a curve, or for two features a map.

    Curves on the same axes add up to a legend. A length that was left out is set from the grid.
    """
    point = np.atleast_1d(np.asarray(point, float))
    if point.shape not in ((1,), (2,)):
        raise ValueError(f"point must have one or two coordinates, but has shape {point.shape}.")
    sides = np.meshgrid(*np.linspace(point - span, point + span, resolution).T)
    grid = np.column_stack([side.ravel() for side in sides])
    with jax.enable_x64(True):
        kernel = initialize(kernel, grid)
        values = np.asarray(grams.gram(kernel, grid, point[None])).reshape(sides[0].shape)
    ax = axes(ax)
    if len(point) == 1:
        ax.plot(sides[0], values, label=_title(kernel))
        ax.set(xlabel="x", ylabel=f"k(x, {point[0]:g})")
        ax.legend(fontsize="small")
        open_frame(ax)
        return ax
    filled = ax.contourf(*sides, values, 24, **_shading(values))
    ax.plot(*point, "o", color="white", markeredgecolor=INK)
    ax.figure.colorbar(filled, ax=ax, label=f"k(x, ({point[0]:g}, {point[1]:g}))")
    ax.set(xlabel="x0", ylabel="x1", aspect="equal")
    ax.set_title(_title(kernel), fontsize="medium")
    return ax


def gram(
    kernel: Kernel, X: Any, y: Any = None, *, ax: Axes | None = None, max_rows: int = 500
) -> Axes:
    """The Gram matrix of a fixed sample of the rows, sorted by `y`. A good kernel shows blocks."""
    if y is not None and len(y) != len(X):
        raise ValueError(f"X has {len(X)} rows, but y has {len(y)}.")
    kernel, K, rows = _matrix(kernel, X, max_rows)
    ax, targets = axes(ax), np.zeros(len(rows)) if y is None else np.asarray(y)[rows]
    order = np.argsort(targets, kind="stable")
    image = ax.imshow(K[np.ix_(order, order)], **_shading(K))
    ax.figure.colorbar(image, ax=ax, label="k(x, z)")
    labels, first, counts = np.unique(targets[order], return_index=True, return_counts=True)
    if 1 < len(labels) <= _MOST_TICKS:
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_ticks(first + (counts - 1) / 2, list(map(literal, labels)))
        for edge in first[1:] - 0.5:
            ax.axhline(edge, color=INK, linewidth=0.6)
            ax.axvline(edge, color=INK, linewidth=0.6)
    ax.set_title(_title(kernel), fontsize="medium")
    return ax


def spectrum(kernel: Kernel, X: Any, *, ax: Axes | None = None, max_rows: int = 500) -> Axes:
    """The Gram matrix's eigenvalues by magnitude, down to rounding. Negative ones are crossed.

    A fast fall means few effective dimensions. Curves on the same axes add up to a legend.
    """
    kernel, K, _ = _matrix(kernel, X, max_rows)
    values = np.linalg.eigvalsh(K)
    values = values[np.argsort(-np.abs(values))]
    values = values[np.abs(values) > _NULL * np.abs(values[0])]
    ax, rank, negative = axes(ax), np.arange(1, len(values) + 1), values < 0
    label = _title(kernel) + (f", {negative.sum()} negative" if negative.any() else "")
    (line,) = ax.semilogy(rank, np.abs(values), ".-", markersize=3, linewidth=1, label=label)
    if negative.any():
        ax.semilogy(rank[negative], -values[negative], "x", markersize=5, color=line.get_color())
    ax.set(xlabel="rank", ylabel="|eigenvalue|")
    ax.legend(fontsize="small")
    open_frame(ax)
    return ax


def _matrix(
    kernel: Kernel, X: Any, most: int
) -> tuple[Kernel, Float[np.ndarray, "k k"], np.ndarray]:
    """The kernel with its lengths set, its Gram matrix on a sample of rows, and their numbers."""
    with jax.enable_x64(True):
        kernel, points, _ = grams.arguments(kernel, X)
        points = points.astype(float)
        rows = np.sort(np.random.default_rng(0).permutation(len(points))[:most])
        kernel = initialize(kernel, points)
        K = np.asarray(grams.gram(kernel, points[rows]))
    if not np.isfinite(K).all():
        raise ValueError(f"{kernel!r} is not finite on X. Fill missing values and scale it.")
    return kernel, K, rows


def _shading(values: np.ndarray) -> dict[str, Any]:
    """A colour map, and limits for it, under which zero is white."""
    reach = np.abs(values).max()
    if values.min() >= 0:
        return {"cmap": "Blues", "vmin": 0, "vmax": reach}
    return {"cmap": "RdBu", "vmin": -reach, "vmax": reach}


def _title(kernel: Kernel) -> str:
    rounded = re.sub(r"\d+\.\d+(e[+-]\d+)?", lambda found: f"{float(found[0]):.3g}", repr(kernel))
    return literal(rounded, longest=56)
