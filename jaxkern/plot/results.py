"""What a fitted model uses, and how well it predicts."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from jaxkern.inspection.relevance import relevance as shares_of
from jaxkern.machines.model import Model
from jaxkern.plot.style import BLUE, GREY, axes, literal, open_frame


def relevance(
    model: BaseEstimator | Model | Mapping[str, float], *, top: int = 15, ax: Axes | None = None
) -> Axes:
    """The `top` columns by their share of a model's variation, or of a dict of such shares."""
    shares = model if isinstance(model, Mapping) else shares_of(model)
    names = sorted(shares, key=lambda name: -shares[name])[:top]
    ax = axes(ax)
    bars = ax.barh(range(len(names)), [shares[name] for name in names], 0.7, color=BLUE)
    ax.bar_label(bars, fmt="{:.1%}", padding=3, fontsize="small")
    ax.set_yticks(range(len(names)), list(map(literal, names)))
    ax.tick_params(axis="y", length=0)
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.margins(x=0.12)
    ax.set(xlabel="share of the model's variation", ylim=(len(names) - 0.4, -0.6))
    open_frame(ax)
    return ax


def predictions(y: ArrayLike, predicted: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """A regressor's predictions against the true values, with the line of no error."""
    ax, y = axes(ax), np.asarray(y, float)
    ax.scatter(y, predicted, s=12, color=BLUE, alpha=0.45, linewidths=0, rasterized=len(y) > 2000)
    ax.axline((y.mean(), y.mean()), slope=1, color=GREY, linewidth=1)
    ax.set(xlabel="true value", ylabel="prediction")
    open_frame(ax)
    return ax
