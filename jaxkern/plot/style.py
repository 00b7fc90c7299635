"""What the figures share. It changes none of matplotlib's global settings."""

from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.typing import ColorType

BLUE, ORANGE, INK, GREY = "#2a6fb0", "#e07b22", "#22262b", "#8b939c"
SIDES = LinearSegmentedColormap.from_list("sides", ["#8db6de", "#ffffff", "#f5b87f"])
_PALETTE = [BLUE, ORANGE, "#1f9e78", "#b5559b", "#d4b106", "#56b4e9", "#8c564b", "#555555"]
_LONGEST = 32


def axes(ax: Axes | None, **kind: Any) -> Axes:
    """`ax`, or new ones. pyplot is imported only then, since it chooses a backend."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(layout="constrained").add_subplot(**kind)
    return ax


def open_frame(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)


def colours(count: int) -> Sequence[ColorType]:
    if count <= len(_PALETTE):
        return _PALETTE[:count]
    return [colormaps["turbo"]((position + 0.5) / count) for position in range(count)]


def literal(text: object, longest: int = _LONGEST) -> str:
    """A user's text, short and on one line, which matplotlib will not read as mathematics."""
    shown = "".join(c if c.isprintable() else " " for c in str(text))
    shown = shown if len(shown) <= longest else shown[: longest - 1] + "…"
    return shown.replace("$", r"\$")
