"""What is drawn is read back from the axes and compared with the model."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from tests.saving.fixtures.generate import THREE, TWO, VALUES, X

pytestmark = pytest.mark.usefixtures("quick_compilation")
PLANE = pd.DataFrame(X[:, :2] * [1, 50], columns=["$x^$", "_y"])


@pytest.fixture
def ax():
    figure = Figure(figsize=(4, 3))
    yield figure.add_subplot()
    # Text that matplotlib cannot set fails only when it is drawn.
    figure.savefig(io.BytesIO(), dpi=30)


def drawn(ax, kind):
    return [each for each in ax.collections if isinstance(each, kind)]


def fitted(y, kind=jk.SVC):
    return make_pipeline(StandardScaler(), kind(kernel=jk.Gaussian())).fit(PLANE, y)


def test_the_boundary_margins_and_support_vectors_are_the_models(ax):
    model = fitted(np.array(["_a", "$b^$"])[TWO])
    assert jk.plot.boundary(model, PLANE, model.predict(PLANE), ax=ax, resolution=60) is ax
    lines = [
        pair for c in drawn(ax, ContourSet) for pair in zip(c.levels, c.get_paths(), strict=True)
    ]
    assert [level for level, _ in lines] == [0, -1, 1]
    for level, path in lines:
        values = model.decision_function(pd.DataFrame(path.vertices, columns=PLANE.columns))
        np.testing.assert_allclose(values, level, atol=0.01)
    rings = drawn(ax, PathCollection)[-1].get_offsets()
    np.testing.assert_array_equal(rings, PLANE.to_numpy()[model[-1].support_])
    assert [text.get_text() for text in ax.get_legend().get_texts()][:2] == [r"\$b^\$", "_a"]


def test_three_classes_get_regions_and_new_rows_no_rings(ax):
    model = fitted(THREE)
    jk.plot.boundary(model, PLANE[::-1], THREE[::-1], ax=ax, resolution=16)
    assert len(drawn(ax, PathCollection)) == 3
    (left, right, bottom, top), image = ax.images[0].get_extent(), ax.images[0].get_array()
    corners = pd.DataFrame([[left, top], [right, bottom]], columns=PLANE.columns)
    assert model.classes_[[image[-1, 0], image[0, -1]]].tolist() == model.predict(corners).tolist()


def test_a_regressor_gets_contours_and_no_lift(ax):
    model = fitted(VALUES, jk.KernelRidge)
    jk.plot.boundary(model, PLANE, VALUES, ax=ax, resolution=16)
    assert drawn(ax, ContourSet)[0].zmax == pytest.approx(model.predict(PLANE).max(), abs=0.3)
    with pytest.raises(ValueError, match="two classes"):
        jk.plot.lift(model, PLANE)
    with pytest.raises(ValueError, match="two features"):
        jk.plot.boundary(model, X)


def test_lift_puts_each_row_at_its_decision_value(ax):
    model = fitted(TWO)
    with pytest.raises(ValueError, match="projection='3d'"):
        jk.plot.lift(model, PLANE, TWO, ax=ax)
    space = jk.plot.lift(
        model, PLANE, TWO, ax=ax.figure.add_subplot(projection="3d"), resolution=16
    )
    heights = drawn(space, PathCollection)[1]._offsets3d[2]
    np.testing.assert_allclose(heights, model.decision_function(PLANE)[TWO == 1])


def test_a_kernels_shape_is_its_formula(ax):
    x, values = jk.plot.kernel_shape(jk.Gaussian(2.0), 1.0, ax=ax).lines[0].get_data()
    np.testing.assert_allclose(values, np.exp(-((x - 1) ** 2) / 8))
    plane = jk.plot.kernel_shape(jk.Linear(), [1, 2], span=1, ax=ax, resolution=5)
    assert drawn(plane, ContourSet)[0].zmax == 2 * 1 + 3 * 2


def test_the_gram_matrix_is_sorted_and_its_negative_eigenvalues_marked(ax):
    rows = X[np.argsort(THREE, kind="stable")]
    image = jk.plot.gram(jk.Linear(), X, THREE, ax=ax).images[0].get_array()
    np.testing.assert_allclose(image, rows @ rows.T, atol=1e-12)
    other = jk.plot.spectrum(jk.Linear(-1.0), X, ax=ax.figure.add_subplot())
    values = np.linalg.eigvalsh(X @ X.T - 1)
    assert len(other.lines[0].get_ydata()) == 4
    np.testing.assert_allclose(other.lines[1].get_ydata(), -values[:1])


def test_the_landscape_is_the_loss_that_the_search_descended(ax, monkeypatch):
    model = make_pipeline(StandardScaler(), jk.SVC(kernel=jk.Gaussian()))
    search = jk.GradientSearchCV(model, max_iter=3).fit(X, THREE)
    kept = [step["loss"] for step in search.history_ if step["accepted"]]
    assert jk.plot.history(search, ax=ax).lines[1].get_ydata().tolist() == kept
    search.history_ = [search.history_[search.best_index_]]
    other, grids = ax.figure.add_subplot(), []
    fill = other.contourf
    monkeypatch.setattr(other, "contourf", lambda *a, **k: grids.append(a) or fill(*a, **k))
    jk.plot.landscape(search, X, THREE, resolution=3, ax=other)
    C, sigma, losses, _ = grids[0]
    assert [C[1], sigma[1]] == pytest.approx(list(search.best_params_.values()))
    assert losses[1, 1] == pytest.approx(search.best_loss_, rel=0.01)
    # Both parameters move the loss. The two larger values of C may both give the hard margin.
    assert np.abs(np.diff(losses, axis=0)).min() > 1e-4
    assert np.abs(np.diff(losses[:, :2])).min() > 1e-4
    with pytest.raises(ValueError, match="two tuned parameters"):
        jk.plot.landscape(search, X, THREE, parameters=["svc__C", "gamma"])


def test_a_stochastic_descent_has_no_best_so_far_and_no_landscape(ax):
    step = {"accepted": True, "rows": 100, "loss_name": "log_loss"}
    assert (
        jk.plot.history([step | {"loss": x} for x in (1, 2)], ax=ax).lines[1].get_label() == "kept"
    )
    with pytest.raises(TypeError, match="not of AutoClassifier"):
        jk.plot.landscape(jk.AutoClassifier(), X, THREE)


def test_relevance_and_predictions(ax):
    jk.plot.relevance({"a": 0.1, "$b^$": 0.6, "c": 0.3}, top=2, ax=ax)
    assert [bar.get_width() for bar in ax.patches] == [0.6, 0.3]
    points = jk.plot.predictions([1, 2], [3, 4], ax=ax).collections[0].get_offsets()
    assert points.tolist() == [[1, 3], [2, 4]]
