"""Tables on both sides of each size at which an automatic fit changes its way of working."""

import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit
from sklearn.metrics import r2_score

import jaxkern as jk
from jaxkern.auto.basis import Basis
from jaxkern.auto.kernels import TableFamily
from jaxkern.auto.members import Process
from jaxkern.auto.plan import EXACT_ROWS, JUDGED_BY_ALL
from jaxkern.runtime.threads import host_settings


def waves(count, seed):
    random = np.random.default_rng(seed)
    rows = random.uniform(-3, 3, (count, 4))
    return rows, 2 * np.sin(rows[:, 0] * rows[:, 1]) + rows[:, 2] / 2, random


NEW, TRUTH, _ = waves(3000, 1)


def error(kind, count):
    """That of a model of the first rows of one table, against the noiseless truth."""
    rows, truth, random = waves(20_000, 0)
    if kind is jk.AutoRegressor:
        found = kind().fit(rows[:count], random.normal(truth)[:count]).predict(NEW) - TRUTH
    else:
        model = kind().fit(rows[:count], (random.random(len(rows)) < expit(2 * truth))[:count])
        found = model.predict_proba(NEW)[:, 1] - expit(2 * TRUTH)
    return np.sqrt(np.mean(found**2))


@pytest.mark.parametrize("size", [EXACT_ROWS, JUDGED_BY_ALL])
@pytest.mark.parametrize("kind", [jk.AutoClassifier, jk.AutoRegressor])
def test_a_third_more_rows_across_a_threshold_give_a_better_model(kind, size):
    assert error(kind, size * 4 // 3) < error(kind, size)


def test_a_model_in_cells_is_saved_and_explained(tmp_path):
    rows, truth, _ = waves(4000, 2)
    model = jk.AutoClassifier(max_samples=1000).fit(rows, np.digitize(truth, [-1, 1]))
    assert "each on 1,000 of the 4,000 rows" in model.notes_[0]
    assert "in cells of near neighbours, on all rows" in model.notes_[1]
    assert model.score(NEW, np.digitize(TRUTH, [-1, 1])) > 0.9
    jk.save(model, tmp_path / "model.jk")
    again = jk.load(tmp_path / "model.jk")
    np.testing.assert_array_equal(again.predict_proba(NEW), model.predict_proba(NEW))
    assert again.relevance_["x3"] < 0.01 < again.relevance_["x2"] < again.relevance_["x0"]


@pytest.mark.parametrize(("columns", "categories"), [(16, 25), (4, 120)])
def test_cells_lose_little_on_more_categories_than_landmarks(columns, categories):
    """Those of the first table have indicators, and those of the second are compared."""
    random = np.random.default_rng(0)
    rows = random.integers(0, categories, (3000, columns))
    truth = random.normal(size=(categories, columns))[rows, np.arange(columns)].sum(axis=1)
    y, rows = random.normal(truth, 2)[:2500, None], rows.astype(float)
    start = TableFamily.of(Basis.of(rows, truth, False, tuple(range(columns)), np.ones(3000))).start
    kernel = start.replace(amplitudes=[0.2, 0.2, 1.0], step_heights=start.step_heights / 3)

    def error(exact):
        with host_settings():
            process = Process(kernel, rows[:2500], None, 0, exact)
            member, left_out = process.fit(y, np.full(2500, 1 / 4), left_out=True)
        found = member(rows[:2500], rows[2500:], 1)[:, 0] - truth[2500:], left_out.means - y
        return [np.sqrt(np.mean(each**2)) for each in found]

    assert error(exact=False) == pytest.approx(error(exact=True), rel=0.02)


def test_groups_in_cells():
    random, groups = np.random.default_rng(0), np.arange(4000) // 20
    rows = np.column_stack([random.normal(size=4000), random.normal(size=(200, 3))[groups]])
    y = rows[:, 0] + 2 * random.normal(size=200)[groups] + random.normal(0, 0.2, 4000)
    new = random.normal(size=(1000, 4))
    found = jk.AutoRegressor().fit(rows, y, groups).predict(new)
    assert r2_score(new[:, 0], found - found.mean()) > 0.9


def test_wide_sparse_rows_in_cells():
    random = np.random.default_rng(0)
    noise = scipy.sparse.random_array((4000, 30_000), density=2e-4, rng=random)
    words = random.random((4000, 3)) < 0.5
    rows, y = scipy.sparse.hstack([words * 1.0, noise], format="csr"), words.sum(axis=1) > 1
    model = jk.AutoClassifier().fit(rows[:3500], y[:3500])
    assert "in cells" in model.notes_[1]
    assert model.score(rows[3500:], y[3500:]) > 0.98


def test_without_time_it_fits_a_sample_and_says_so():
    rows, truth, _ = waves(30_000, 3)
    model = jk.AutoRegressor(max_time=0).fit(rows, truth)
    assert "on 2,048 rows" in " ".join(model.notes_)
    assert model.score(NEW, TRUTH) > 0.5
