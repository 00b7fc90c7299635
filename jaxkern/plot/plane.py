"""A model of two features, drawn over their plane."""

from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from sklearn.base import BaseEstimator, is_classifier, is_regressor

from jaxkern.auto.estimators import AutoClassifier
from jaxkern.estimators.logistic import KernelLogistic
from jaxkern.estimators.wrappers import final_model, last_step, split_pipeline
from jaxkern.kernels.points import column_names
from jaxkern.kernels.sparse_input import dense
from jaxkern.machines.model import Model
from jaxkern.plot.style import GREY, INK, SIDES, axes, colours, literal

# An entry of the legend.
Mark: TypeAlias = tuple[Artist, str]

# The room around the rows, as a share of their range.
_MARGIN = 0.08
_MOST_IN_LEGEND = 12


def boundary(
    model: BaseEstimator | Model,
    X: Any,
    y: Any = None,
    *,
    ax: Axes | None = None,
    resolution: int = 300,
) -> Axes:
    """The decision boundary over the rows of `X`, which has two columns.

    Two classes get their margins, dashed, and a regressor its contours. If `X` is the training
    data, the support vectors are ringed.

    Args:
        model: A fitted estimator, pipeline or search, or what a pure fit returned.
    """
    model, points = final_model(model), _points(X, y)
    u, v, grid = _grid(X, points, resolution)
    ax, classes = axes(ax), _classes(model)
    marks: list[Mark] = []
    if _regresses(model):
        values = _values(model, grid).reshape(u.shape)
        filled = ax.contourf(u, v, values, 14, cmap="viridis", alpha=0.75)
        ax.figure.colorbar(filled, ax=ax, label="prediction")
        shade = {"c": GREY} if y is None else {"c": np.asarray(y, float), "norm": filled.norm}
        ax.scatter(
            points[:, 0], points[:, 1], _size(points), edgecolors="white", linewidths=0.5, **shade
        )
    else:
        if len(classes) > 2:
            _regions(ax, u, v, model.predict(grid).reshape(u.shape), classes)
        else:
            marks += _two_sides(ax, u, v, model, grid)
        marks = _scatter(ax, points, y, classes) + marks
    if len(support := _support(model, X)):
        across, up = points[support].T
        rings = ax.scatter(
            across, up, 3 * _size(points), facecolors="none", edgecolors=INK, linewidths=0.7
        )
        marks.append((rings, "support vector"))
    ax.set(xlim=(u.min(), u.max()), ylim=(v.min(), v.max()), **_names(X))
    _legend(ax, marks)
    return ax


def lift(
    model: BaseEstimator | Model, X: Any, y: Any = None, *, ax: Any = None, resolution: int = 60
) -> Any:
    """The rows of `X` lifted to their decision values, where a flat plane separates two classes.

    The height is a true coordinate of the kernel's feature space: the one across the margin.
    `ax` needs `projection="3d"`.
    """
    model, points = final_model(model), _points(X, y)
    classes = _classes(model)
    if len(classes) > 2 or _regresses(model):
        raise ValueError("lift needs a classifier of two classes, or a one-class model.")
    if ax is not None and ax.name != "3d":
        raise ValueError("lift needs axes in 3-D. Make them with add_subplot(projection='3d').")
    u, v, grid = _grid(X, points, resolution)
    ax, heights = axes(ax, projection="3d"), _values(model, X)
    low, high = min(heights.min(), -1), max(heights.max(), 1)
    surface = _values(model, grid).reshape(u.shape)
    near = np.where(abs(surface - (low + high) / 2) < 0.55 * (high - low), surface, np.nan)
    ax.plot_wireframe(u, v, near, rcount=20, ccount=20, color=GREY, linewidth=0.4, alpha=0.6)
    corners = np.ix_([0, -1], [0, -1])
    ax.plot_surface(u[corners], v[corners], np.zeros((2, 2)), color=GREY, alpha=0.2, shade=False)
    if surface.min() < 0 < surface.max():
        ax.contour(u, v, surface, [0], colors=INK, linewidths=1.4)
    _legend(ax, _scatter(ax, np.column_stack([points, heights]), y, classes, depthshade=False))
    ax.set(zlabel="decision value", zlim=(low, high), **_names(X))
    ax.locator_params(nbins=4)
    ax.view_init(elev=10, azim=-58)
    ax.set_box_aspect(None, zoom=1.05)
    return ax


def _points(X: Any, y: Any) -> Float[np.ndarray, "n 2"]:
    points = np.asarray(dense(X), float)
    if points.ndim != 2 or points.shape[1] != 2 or not len(points):
        raise ValueError(
            f"This plot needs rows of two features, but X has shape {points.shape}. Fit a model "
            "to two of the columns."
        )
    if y is not None and len(y) != len(points):
        raise ValueError(f"X has {len(points)} rows, but y has {len(y)}.")
    return points


def _grid(X: Any, points: np.ndarray, resolution: int) -> tuple[np.ndarray, np.ndarray, Any]:
    """A grid's two coordinates, and its points in the form of `X`."""
    low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    room = np.where(high > low, _MARGIN * (high - low), 1)
    u, v = np.meshgrid(*np.linspace(low - room, high + room, resolution).T)
    grid = np.column_stack([u.ravel(), v.ravel()])
    return u, v, pd.DataFrame(grid, columns=names) if (names := column_names(X)) else grid


def _classes(model: BaseEstimator | Model) -> np.ndarray:
    """A classifier's labels. A pure `Model` keeps none."""
    return model.classes_ if not isinstance(model, Model) and is_classifier(model) else np.empty(0)


def _regresses(model: BaseEstimator | Model) -> bool:
    return not isinstance(model, Model) and is_regressor(model)


def _values(model: BaseEstimator | Model, X: Any) -> Float[np.ndarray, " m"]:
    if isinstance(model, Model):
        return np.asarray(model(X))
    return model.predict(X) if is_regressor(model) else model.decision_function(X)


def _two_sides(
    ax: Axes, u: np.ndarray, v: np.ndarray, model: BaseEstimator | Model, grid: Any
) -> list[Mark]:
    """Shade the decision values, and draw the boundary and any margins."""
    values = _values(model, grid).reshape(u.shape)
    classifies = model.classifies if isinstance(model, Model) else is_classifier(model)
    reach = 2 if classifies else np.abs(values).max()
    extent = (u.min(), u.max(), v.min(), v.max())
    shade = {"cmap": SIDES, "vmin": -reach, "vmax": reach, "interpolation": "bilinear"}
    ax.imshow(values, extent=extent, origin="lower", aspect="auto", **shade)  # type: ignore[arg-type]
    # With probabilities, the predicted class changes where they are equal.
    side = values
    if hasattr(model, "predict_proba"):
        side = model.predict_proba(grid)[:, 1].reshape(u.shape) - 0.5
    marks: list[Mark] = []
    lines = [("boundary", side, [0], "solid", 1.6)]
    # Log odds have no margin.
    if classifies and not isinstance(split_pipeline(model)[1], AutoClassifier | KernelLogistic):
        lines.append(("margin", values, [-1, 1], "dashed", 0.8))
    for name, field, levels, style, width in lines:
        if crossed := [level for level in levels if field.min() < level < field.max()]:
            drawn = ax.contour(u, v, field, crossed, colors=INK, linestyles=style, linewidths=width)
            marks.append((drawn.legend_elements()[0][0], name))
    return marks


def _regions(
    ax: Axes, u: np.ndarray, v: np.ndarray, predicted: np.ndarray, classes: np.ndarray
) -> None:
    """Tint and outline the region in which each class is predicted."""
    index = np.searchsorted(classes, predicted)
    palette = ListedColormap(colours(len(classes)))
    extent = (u.min(), u.max(), v.min(), v.max())
    shade = {"cmap": palette, "vmin": -0.5, "vmax": len(classes) - 0.5, "alpha": 0.2}
    ax.imshow(index, extent=extent, origin="lower", aspect="auto", **shade)  # type: ignore[arg-type]
    for label in np.unique(index)[1:]:
        ax.contour(u, v, index == label, [0.5], colors=INK, linewidths=0.8)


def _scatter(ax: Axes, points: np.ndarray, y: Any, classes: np.ndarray, **more: Any) -> list[Mark]:
    style = {"s": _size(points), "edgecolors": "white", "linewidths": 0.4, **more}
    if y is None:
        ax.scatter(*points.T, color=GREY, **style)
        return []
    y = np.asarray(y)
    labels = [*classes, *np.unique(y[~np.isin(y, classes)])]
    marks: list[Mark] = [
        (ax.scatter(*points[y == label].T, color=colour, **style), literal(label))
        for label, colour in zip(labels, colours(len(labels)), strict=True)
    ]
    return marks if len(marks) <= _MOST_IN_LEGEND else []


def _support(model: BaseEstimator | Model, X: Any) -> np.ndarray:
    """The rows of `X` that are support vectors, if it is the training data."""
    if isinstance(model, Model):
        rows = np.flatnonzero(model.coef)
        kept = np.asarray(model.X)[rows]
    else:
        estimator, X = last_step(model, X)
        # These are scikit-learn's names, so its own SVMs get their rings too.
        rows = getattr(estimator, "support_", np.empty(0, int))
        kept = getattr(estimator, "support_vectors_", np.empty((0, 0)))
    given, kept = np.asarray(dense(X)), dense(kept)
    if len(kept) and np.max(rows) < len(given) and np.allclose(given[rows], kept):
        return rows
    return np.empty(0, int)


def _size(points: np.ndarray) -> float:
    return float(np.clip(6000 / len(points), 4, 24))


def _names(X: Any) -> dict[str, str]:
    first, second = map(literal, column_names(X) or ["x0", "x1"])
    return {"xlabel": first, "ylabel": second}


def _legend(ax: Axes, marks: list[Mark]) -> None:
    if marks:
        artists, labels = zip(*marks, strict=True)
        style: dict[str, Any] = {"frameon": False, "fontsize": "small", "ncols": min(len(marks), 5)}
        style |= {"handletextpad": 0.4, "columnspacing": 1.2, "borderaxespad": 0.2}
        ax.legend(artists, labels, loc="lower center", bbox_to_anchor=(0.5, 1), **style)
