"""Draw each function of `jaxkern.plot` on small synthetic data.

Usage: python examples/plot_gallery.py [docs/images/plots.png]
"""

import sys

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import make_blobs, make_circles

import jaxkern as jk


def main(path: str = "docs/images/plots.png") -> None:
    X, y = make_circles(160, noise=0.1, factor=0.4, random_state=0)
    blobs, kinds = make_blobs(160, centers=4, cluster_std=1.1, random_state=0)
    squares = np.random.default_rng(0).uniform(0, 3, (240, 2))
    colours = squares.astype(int).sum(axis=1) % 2
    search = jk.GradientSearchCV(jk.SVC(kernel=jk.Gaussian())).fit(squares, colours)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(160, 5)), columns=list("abcde"))
    target = np.sin(2 * table["a"]) + table["b"] + 0.5 * table["c"]
    regressor = jk.SVR(kernel=jk.Gaussian(2.0), C=10).fit(table[:100], target[:100])

    figure = Figure(figsize=(14, 15), layout="constrained")
    panels = iter(figure.subfigures(4, 3, wspace=0.03, hspace=0.03).flat)

    def panel(title: str, **kind: str) -> object:
        part = next(panels)
        part.suptitle(title, fontweight="bold")
        return part.add_subplot(**kind)

    plot = jk.plot
    plot.boundary(search, squares, colours, ax=panel("boundary"))
    several = jk.SVC(kernel=jk.Gaussian()).fit(blobs, kinds)
    plot.boundary(several, blobs, kinds, ax=panel("boundary, four classes"))
    quadratic = jk.SVC(kernel=jk.Polynomial(2)).fit(X, y)
    plot.lift(quadratic, X, y, ax=panel("lift", projection="3d"))
    ax = panel("kernel_shape")
    for kernel in (jk.Gaussian(1), jk.Laplace(1), jk.Triangular(2)):
        plot.kernel_shape(kernel, ax=ax)
    product = jk.Gaussian(1.5) * jk.Periodic(1, 1).on([0])
    plot.kernel_shape(product, [0, 0], ax=panel("kernel_shape, two features"))
    plot.gram(jk.Gaussian(1.5), blobs, kinds, ax=panel("gram"))
    ax = panel("spectrum")
    for kernel in (jk.Gaussian(0.3), jk.Laplace(1), jk.Tanh(1)):
        plot.spectrum(kernel, X, ax=ax)
    plot.history(search, ax=panel("history"))
    plot.landscape(search, squares, colours, ax=panel("landscape"))
    plot.relevance(regressor, ax=panel("relevance"))
    plot.predictions(target[100:], regressor.predict(table[100:]), ax=panel("predictions"))
    height = np.sin(3 * X[:, 0]) + X[:, 1]
    surface = jk.SVR(kernel=jk.Gaussian()).fit(X, height)
    plot.boundary(surface, X, height, ax=panel("boundary, regression"))
    figure.savefig(path, dpi=72)


if __name__ == "__main__":
    main(*sys.argv[1:])
