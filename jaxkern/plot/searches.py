"""The course of a search: its losses, and its path over the loss of two parameters."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from jaxkern.kernels.base import weigh_terms
from jaxkern.plot.style import BLUE, GREY, INK, ORANGE, axes, literal, open_frame
from jaxkern.search.gradient_search import GradientSearchCV
from jaxkern.search.pipelines import SplitModel
from jaxkern.search.setup import Setup, set_up
from jaxkern.tuning.rounds import plan_rounds
from jaxkern.tuning.space import Setting

# The factor by which the landscape reaches beyond the path.
_REACH = 6.0


def history(search: Any, *, ax: Axes | None = None) -> Axes:
    """The loss at each evaluation of a search, or of its `history_`, and the best so far.

    The line breaks where the search goes on with more rows or another loss.
    """
    steps, ax = _steps(search), axes(ax)
    count, losses = np.arange(1, len(steps) + 1), np.array([step["loss"] for step in steps], float)
    accepted = np.array([step["accepted"] for step in steps])
    phases = [(step["rows"], step["loss_name"]) for step in steps]
    ax.plot(count[~accepted], losses[~accepted], "o", color=GREY, markersize=4, label="not kept")
    for position, phase in enumerate(dict.fromkeys(phases)):
        kept = accepted & [each == phase for each in phases]
        # A stochastic descent keeps every step, whatever its loss.
        label = "kept" if np.any(np.diff(losses[kept]) > 0) else "best so far"
        label += f", on {phase[0]:,} rows" * (len(set(phases)) > 1)
        colour = BLUE if position == len(set(phases)) - 1 else ORANGE
        ax.plot(count[kept], losses[kept], "o-", color=colour, markersize=5, label=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="evaluation", ylabel=f"validation {_words(phases[-1][1])}")
    ax.legend(fontsize="small")
    open_frame(ax)
    return ax


def landscape(
    search: Any,
    X: Any,
    y: Any,
    *,
    parameters: Sequence[str] | None = None,
    resolution: int = 12,
    sample_weight: Any = None,
    groups: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """A fitted search's path over its own loss, on the data that it was fitted to.

    This is the grid search that tuning avoids: it costs `resolution²` cross-validations.

    Args:
        parameters: Two names from `best_params_`: by default its first positive number and its
            last, such as `C` and `sigma`. The others stay at their best values.
    """
    if not isinstance(search, GradientSearchCV):
        raise TypeError(
            f"A landscape is that of a GradientSearchCV, not of {type(search).__name__}. For an "
            "automatic model, use plot.history or plot.relevance."
        )
    steps, names = _steps(search), _pair(search.best_params_, parameters)
    path = np.array([[step["params"][name] for name in names] for step in steps], float)
    accepted = np.array([step["accepted"] for step in steps])
    shown = path[accepted & (path > 0).all(axis=1)]
    sides = np.geomspace(shown.min(axis=0) / _REACH, shown.max(axis=0) * _REACH, resolution).T
    tuned = clone(search.estimator).set_params(**search.best_params_)
    metadata = {"sample_weight": sample_weight, "groups": groups}
    loss = steps[-1]["loss_name"] if search.loss is None else search.loss
    model = SplitModel.of(tuned, X, y, metadata, search.cv).for_loss(loss)
    with jax.enable_x64(True):
        losses = _losses(
            model, set_up(model, search.cv, loss, search.max_samples, search.n_jobs), names, sides
        )
    # Even quantiles spend the colours on the valley, and not on the plateau around it.
    levels = np.unique(np.quantile(losses[np.isfinite(losses)], np.linspace(0, 1, 13) ** 1.3))
    ax = axes(ax)
    ax.set(xscale="log", yscale="log")
    for axis, side in zip((ax.xaxis, ax.yaxis), sides, strict=True):
        axis.set_major_locator(LogLocator(subs=(1, 3) if side[-1] < 1000 * side[0] else (1,)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    shades = colormaps["Blues"](np.linspace(0.8, 0.03, len(levels) - 1))
    if len(levels) > 1:
        filled = ax.contourf(*sides, losses, levels, colors=shades)
        label = f"validation {_words(steps[-1]['loss_name'])}"
        ax.figure.colorbar(filled, ax=ax, label=label, format="%.4g")
    ax.plot(*path[~accepted].T, "x", color=INK, markersize=4, alpha=0.6, label="not kept")
    ax.plot(*shown.T, "o-", color=ORANGE, markeredgecolor="white", label="descent")
    ax.plot(*shown[-1], "*", color=ORANGE, markeredgecolor=INK, markersize=15, label="best")
    ax.annotate("start", shown[0], xytext=(0, 8), textcoords="offset points", ha="center")
    first, second = (
        literal(name.removeprefix(model.prefix).removeprefix("kernel__")) for name in names
    )
    ax.set(xlabel=first, ylabel=second, xlim=sides[0][[0, -1]], ylim=sides[1][[0, -1]])
    ax.legend(fontsize="small")
    return ax


def _losses(
    model: SplitModel, setup: Setup, names: list[str], sides: np.ndarray
) -> Float[np.ndarray, "r r"]:
    """The search's criterion on a grid. Each fit starts from its neighbour's."""
    best = Setting(weigh_terms(model.training.kernel), setup.machine, setup.marks)
    inner = {given: own for own in best.parameters() for given in model.arguments(best, [own])}
    best = setup.criterion.extended(best)
    criterion = plan_rounds(setup.criterion, setup.data.problems, setup.machine, setup.exact)[-1](
        best
    )
    losses = np.empty((len(sides[1]), len(sides[0])))
    for row, second in enumerate(sides[1]):
        fits = None
        for column, first in enumerate(sides[0]):
            setting = best.with_values({inner[names[0]]: first, inner[names[1]]: second})
            fits = criterion.fit(setting, fits)
            losses[row, column] = criterion.measure(setting, fits).loss
            fits = fits if np.isfinite(losses[row, column]) else None
    return losses


def _pair(best: dict[str, Any], given: Sequence[str] | None) -> list[str]:
    usable = [name for name, value in best.items() if np.ndim(value) == 0 and value > 0]
    names = usable[:1] + usable[-1:] if given is None else list(given)
    if len(names) != 2 or len(set(names) & set(usable)) != 2:
        raise ValueError(
            f"A landscape needs two tuned parameters that are positive numbers, among {usable}, "
            f"but has {names}."
        )
    return names


def _steps(search: Any) -> list[dict[str, Any]]:
    if isinstance(search, list):
        return search
    check_is_fitted(search, "history_")
    return search.history_


def _words(name: str) -> str:
    return literal(name.replace("_", " "))
