"""The tree of cells."""

import numpy as np
import pytest
from scipy.spatial import KDTree

import jaxkern as jk
from jaxkern.gp.cells import _features, split_into_cells

random = np.random.default_rng(0)
X = random.normal(size=(3000, 4))
KERNELS = [
    jk.Gaussian(np.array([0.01, 0.01, 1e3, 1e3])),
    jk.Function(lambda _, x, z: x[:2] @ z[:2]),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=["lengths", "none"])
def test_a_cell_with_its_halo_holds_the_neighbours_in_the_kernels_metric(kernel):
    tree, cells = split_into_cells(kernel, X, np.arange(3000), 110, 330)
    assert sorted(np.concatenate([cell.rows for cell in cells])) == list(range(3000))
    assert {len(cell.rows) for cell in cells} == {107, 108}
    found, neighbours = tree.cells_of(kernel, X), KDTree(X[:, :2]).query(X[:, :2], 5)[1]
    for number, cell in enumerate(cells):
        assert (found[cell.rows] == number).all()
        assert len(np.union1d(*cell)) == 330
    assert np.mean([np.isin(neighbours[c.rows], np.append(*c)).mean() for c in cells]) > 0.99


@pytest.mark.parametrize("seed", range(3))
def test_rounding_does_not_move_rows_that_tie(seed):
    rows, kernel = np.random.default_rng(seed).integers(3, size=(3000, 3)) + 0.1, jk.Gaussian(0.7)
    tree, _ = split_into_cells(kernel, rows, np.arange(3000), 100)
    nudged = rows * (1 + 1e-14 * random.normal(size=rows.shape))
    assert np.array_equal(tree.cells_of(kernel, rows), tree.cells_of(kernel, nudged))


def test_the_features_that_model_files_rely_on():
    anchors, rows = np.array([[0.0, 0], [1, 2], [2, 4]]), np.array([[3.0, 2]])
    found = _features(jk.Gaussian(2.0) + jk.Laplace(0.5).on([1]), anchors, rows)
    values = np.exp(-np.array([13, 4, 5]) / 8) + np.exp([-4, 0, -4])
    np.testing.assert_allclose(found[0], [1, 0, 0, *values])
