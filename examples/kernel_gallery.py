"""Draw each kernel's value between one fixed point and the rest of the plane.

Usage: python examples/kernel_gallery.py [docs/images/kernel_gallery.png]
"""

import sys
import textwrap

import numpy as np
from matplotlib.figure import Figure

import jaxkern as jk

EXPRESSIONS = [
    *("Gaussian(1)", "RBF(1)", "Matern(1)", "Laplace(1)", "LaplaceRBF(2)", "Exponential(1)"),
    *("RationalQuadratic(1)", "InverseMultiquadric(1)", "Multiquadric(1)", "Bessel(4)"),
    *("ANOVA(2)", "Periodic(1, period=2)"),
    *("Triangular(2).on([0])", "Circular(2)", "Spherical(2)", "GCS(2, dim=10)"),
    *("Spline()", "Constant()"),
    *("Linear()", "Polynomial(3, 0.3)", "Tanh(1)", "Normalized(Linear())"),
    *("Gaussian([2, 0.5])", "Projected(Laplace(1), [[1, -1], [0.3, 0.3]])"),
    *("Gaussian(0.5) + 0.2 * Linear()", "Gaussian(1.5) * Periodic(1, 1).on([0])"),
    *("Linear() * Gaussian(1.5)", "Bessel(3) ** 2", "Exp(0.3 * Linear())"),
    "Triangular(2).on([0]) * Triangular(2).on([1])",
]
POINT = (1.0, 0.5)
REACH, PIXELS, COLUMNS = 3.5, 160, 6


def main(path: str = "docs/images/kernel_gallery.png") -> None:
    axis = np.linspace(-REACH, REACH, PIXELS)
    plane = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    figure = Figure(figsize=(12, 11.6), layout="constrained")
    panels = figure.subplots(len(EXPRESSIONS) // COLUMNS, COLUMNS)
    for panel, text in zip(panels.flat, EXPRESSIONS, strict=True):
        values = np.asarray(jk.gram(jk.parse(text), plane, [POINT])).reshape(PIXELS, PIXELS)
        image = panel.imshow(
            values / np.abs(values).max(),
            cmap="RdBu_r",
            vmin=-1,
            vmax=1,
            origin="lower",
            extent=(-REACH, REACH, -REACH, REACH),
        )
        panel.plot(*POINT, "o", color="white", markeredgecolor="black", markersize=4)
        panel.set(xticks=[], yticks=[])
        panel.set_title(textwrap.fill(text, 24), fontsize=10)
    label = f"k(x, z) over its largest magnitude, for z = {POINT} and x in [−{REACH}, {REACH}]²"
    figure.colorbar(
        image, ax=panels, location="bottom", shrink=0.5, aspect=50, pad=0.015, label=label
    )
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
