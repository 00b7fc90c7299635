"""A table in cells of near neighbours: the leaves of a balanced tree, in a kernel's own metric.

Each node cuts its rows across the direction in which they spread most. The tree's shape follows
from its number of cells, so a node is known by the first cell on its right.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from sklearn.utils.extmath import randomized_svd

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.distance import centred_parts
from jaxkern.kernels.points import central_row
from jaxkern.operators.matrix import KernelMatrix
from jaxkern.operators.tiles import RowSource, in_turn
from jaxkern.runtime.arrays import padded_tiles
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import serial_blas

# The rows against which the kernel is evaluated, and the principal components that are kept.
_ANCHORS, _DIMENSIONS = 128, 32
# The rows from which those components, or the direction of a cut, are estimated.
_SAMPLE = 512
# A direction takes this many steps of the power method, and then of balanced 2-means.
_POWER_STEPS, _MEANS_STEPS = 8, 5
# A cut passes a row by this share of its norm, so that rounding does not decide a tie.
_MARGIN = 1e-9


class Tree(NamedTuple):
    """What sends a row to its cell.

    Attributes:
        projection: From a row's `_features` to its coordinates.
        normals, thresholds: A row goes to the right if its product with the normal is that large.
    """

    anchors: Float[np.ndarray, "a d"]
    projection: Float[np.ndarray, "f p"]
    normals: Float[np.ndarray, "cuts p"]
    thresholds: Float[np.ndarray, " cuts"]

    def cells_of(self, kernel: Kernel, X: RowSource) -> Int[np.ndarray, " m"]:
        """The cell of each row."""
        coordinates = _coordinates(kernel, self.anchors, self.projection, X, np.arange(len(X)))
        first, end = np.zeros(len(X), int), np.full(len(X), len(self.thresholds) + 1)
        while len(rows := np.flatnonzero(end - first > 1)):
            middle = (first[rows] + end[rows]) // 2
            heights = np.einsum("ij,ij->i", coordinates[rows], self.normals[middle - 1])
            right = heights >= self.thresholds[middle - 1]
            first[rows[right]], end[rows[~right]] = middle[right], middle[~right]
        return first


class Cell(NamedTuple):
    """A leaf's own rows, and the rows of other leaves that lie nearest to it, in that order."""

    rows: Int[np.ndarray, " k"]
    halo: Int[np.ndarray, " h"]


@serial_blas()
def split_into_cells(
    kernel: Kernel, X: RowSource, rows: Int[np.ndarray, " n"], size: int, with_halo: int = 0
) -> tuple[Tree, list[Cell]]:
    """Some `rows` in equal cells of at most `size`, whose halos fill them up to `with_halo` rows.

    Use it with float64 enabled.
    """
    random, count = np.random.default_rng(0), -(-len(rows) // size)
    anchors = X[random.choice(rows, _ANCHORS)]
    projection = _principal_axes(kernel, anchors, X[random.choice(rows, _SAMPLE)])
    coordinates = _coordinates(kernel, anchors, projection, X, rows)
    tree = Tree(
        anchors, projection, np.zeros((count - 1, projection.shape[1])), np.zeros(count - 1)
    )

    def grow(
        own: np.ndarray, halo: np.ndarray, far: np.ndarray, first: int, end: int
    ) -> Iterator[Cell]:
        """`far` is the halo's sum of squared distances from the cuts that it lies beyond."""
        spare = max(with_halo - len(own), 0) if end - first == 1 else with_halo / size * len(own)
        if (room := int(spare)) < len(halo):
            nearest = np.argpartition(far, room)[:room]
            halo, far = halo[nearest], far[nearest]
        if end - first == 1:
            yield Cell(rows[own], rows[halo[np.argsort(far, kind="stable")]])
            return
        middle = (first + end) // 2
        normal = _direction(coordinates[random.choice(own, _SAMPLE)], random)
        heights, cut = coordinates[own] @ normal, len(own) * (middle - first) // (end - first)
        order = np.argpartition(heights, cut)
        threshold = heights[order[cut]] - _MARGIN * (
            1 + np.linalg.norm(coordinates[own[order[cut]]])
        )
        tree.normals[middle - 1], tree.thresholds[middle - 1] = normal, threshold
        beyond, left, right = coordinates[halo] @ normal - threshold, order[:cut], order[cut:]
        for side, other, sign, span in [
            (left, right, 1, (first, middle)),
            (right, left, -1, (middle, end)),
        ]:
            distances = far + (sign * beyond).clip(0) ** 2, (heights[other] - threshold) ** 2
            yield from grow(own[side], np.append(halo, own[other]), np.append(*distances), *span)

    return tree, list(grow(np.arange(len(rows)), rows[:0], np.zeros(0), 0, count))


def _direction(sample: Float[np.ndarray, "s p"], random: np.random.Generator) -> np.ndarray:
    def unit(vector: np.ndarray) -> np.ndarray:
        return vector / (np.linalg.norm(vector) or 1)

    sample = sample - sample.mean(axis=0)
    sample = sample / (np.abs(sample).max() or 1)
    found = random.normal(size=len(sample)) @ sample
    for _ in range(_POWER_STEPS):
        found = unit(sample @ found @ sample)
    for _ in range(_MEANS_STEPS):
        heights = sample @ found
        found = unit(np.sign(heights - np.median(heights)) @ sample)
    return found


def _principal_axes(kernel: Kernel, anchors: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """The projection on them. The kernel's values together count as much as one length does."""
    features = np.nan_to_num(np.asarray(_features(kernel, anchors, sample)), posinf=0, neginf=0)
    features -= features.mean(axis=0)
    scales = np.ones(features.shape[1])
    scales[-_ANCHORS:] /= np.linalg.norm(features[:, -_ANCHORS:]) / len(sample) ** 0.5 or 1
    # LAPACK's default driver, gesdd, can fail to converge on features of low rank.
    *_, axes = randomized_svd(
        features * scales,
        _DIMENSIONS,
        power_iteration_normalizer="QR",
        random_state=0,
        svd_lapack_driver="gesvd",
    )
    return np.ascontiguousarray((axes * scales).T)


def _coordinates(
    kernel: Kernel, anchors: np.ndarray, projection: np.ndarray, X: RowSource, rows: np.ndarray
) -> Float[np.ndarray, "n p"]:
    found, tiles = np.empty((len(rows), projection.shape[1])), padded_tiles(len(rows), _SAMPLE)
    calls = (_features(kernel, anchors, X[rows[tile]]) for tile in tiles)
    with np.errstate(invalid="ignore", over="ignore"):
        for tile, features in zip(tiles, in_turn(calls), strict=True):
            found[tile] = features @ projection
    return found


@host_jit()
def _features(kernel: Kernel, anchors: Array, X: Array) -> Float[Array, "m f"]:
    """The rows in units of each of the kernel's lengths, and its values against the anchors.

    The first tell apart rows whose values underflow, and the second serve a kernel without lengths.
    Model files hold projections of these: keep them as they are.
    """
    rows, columns = (KernelMatrix.of(kernel, each, central_row(anchors)) for each in (X, anchors))
    return jnp.hstack([*(part.rows for part in centred_parts(rows.points)), rows.dense(columns)])
