"""Tune a Gaussian SVM on two spirals, and draw its boundary beside the descent that found it.

Usage: python examples/boundary.py [docs/images/boundary.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import jaxkern as jk


def spirals(count: int = 240, noise: float = 0.17) -> tuple[np.ndarray, np.ndarray]:
    random, labels = np.random.default_rng(3), np.arange(count) % 2
    along = np.sqrt(random.uniform(0.02, 1, count))
    angle = 2.4 * np.pi * along + np.pi * labels
    points = 2.2 * along[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return points + noise * random.normal(size=(count, 2)), np.array(["a", "b"])[labels]


def main(path: str = "docs/images/boundary.png") -> None:
    X, y = spirals()
    search = jk.GradientSearchCV(jk.SVC(kernel=jk.Gaussian())).fit(X, y)
    figure = Figure(figsize=(9.6, 4.1), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1.15, 1])
    jk.plot.boundary(search, X, y, ax=left).set(xticks=[], yticks=[], xlabel="", ylabel="")
    jk.plot.landscape(search, X, y, resolution=20, ax=right)
    right.set_title(f"C and sigma, learned in {search.n_iter_} evaluations", fontsize="medium")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
