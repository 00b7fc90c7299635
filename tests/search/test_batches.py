"""Searches that judge a Gaussian process on batches of near neighbours."""

import numpy as np
import pytest
from sklearn.gaussian_process.kernels import RBF
from sklearn.model_selection import TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from jaxkern.search.pipelines import SplitModel
from jaxkern.search.setup import set_up
from jaxkern.tuning import rounds
from jaxkern.tuning.objective import Objective
from jaxkern.tuning.tune import Budget

random = np.random.default_rng(0)
X = random.uniform(-3, 3, (6000, 3))
# A draw from the Gaussian process with lengths 0.4, 1.2 and infinity, by random Fourier features.
PHASES = X[:, :2] / [0.4, 1.2] @ random.normal(size=(2, 1000)) + random.uniform(0, 2 * np.pi, 1000)
SIGNAL = np.cos(PHASES) @ random.normal(size=1000) / 500**0.5
NUMBERS, LABELS = SIGNAL + 0.3 * random.normal(size=6000), random.logistic(size=6000) < 3 * SIGNAL
TRAIN, TEST = slice(5000), slice(5000, None)


@pytest.mark.parametrize("loss", ["evidence", "leave_one_out", None])
@pytest.mark.parametrize("classes", [False, True])
def test_the_true_lengths_are_found(classes, loss):
    kind, y = (jk.KernelLogistic, LABELS) if classes else (jk.KernelRidge, NUMBERS)
    search = jk.GradientSearchCV(
        kind(kernel=jk.Gaussian(per_feature=True), solver="local"), loss=loss
    )
    lengths = search.fit(X[TRAIN], y[TRAIN]).best_params_["kernel__sigma"]
    assert search.history_[0]["rows"] <= 5 * 512
    np.testing.assert_allclose(lengths[:2], [0.4, 1.2], rtol=0.3)
    assert lengths[2] > 5
    if loss is None:
        assert search.best_score_ == pytest.approx(search.score(X[TEST], y[TEST]), abs=0.04)


@pytest.mark.parametrize("loss", ["evidence", "leave_one_out"])
def test_a_kernel_that_suits_each_cell_must_suit_the_whole_table(loss):
    """Within one cell, this function is nearly a polynomial."""
    signal = np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] * X[:, 2]
    y = signal + np.random.default_rng(1).normal(0, 0.1, 6000)
    search = jk.GradientSearchCV(jk.KernelRidge(kernel=jk.Gaussian(per_feature=True)), loss=loss)
    assert np.std(search.fit(X[:4500], y[:4500]).predict(X[TEST]) - signal[TEST]) < 0.025


@pytest.mark.parametrize("loss", ["evidence", "leave_one_out"])
@pytest.mark.parametrize(
    ("width", "signal"),
    [(2, np.sin(12 * X[:, 0]) * np.cos(10 * X[:, 1])), (3, X[:, 1] + np.sin(14 * X[:, 0]) / 2)],
    ids=["rough", "ripple"],
)
def test_variation_far_below_the_starting_length_is_not_taken_for_noise(width, signal, loss):
    """Ignoring that variation leaves an error of 0.35 or more."""
    rows, y = X[:, :width], signal + np.random.default_rng(2).normal(0, 0.1, 6000)
    search = jk.GradientSearchCV(jk.KernelRidge(kernel=jk.Gaussian(per_feature=True)), loss=loss)
    assert np.std(search.fit(rows[:4500], y[:4500]).predict(rows[TEST]) - signal[TEST]) < 0.12


def on_two_batches(model, y, loss, rows):
    setup = set_up(SplitModel.of(model, rows, y, {}, None), None, loss, None, None)
    objective = Objective(setup.tune(Budget(evaluations=1)).setting, lambda *_: None)
    criterion = setup.criterion.on_batches([np.arange(60), np.arange(100, 170)])
    objective.restart(criterion, objective.space.centre)
    return objective


@pytest.mark.parametrize("loss", ["evidence", "leave_one_out", None])
@pytest.mark.parametrize("classes", [False, True])
def test_gradients_match_finite_differences(classes, loss):
    kind, y = (
        (jk.KernelLogistic, np.digitize(NUMBERS, [0, 2])) if classes else (jk.KernelRidge, NUMBERS)
    )
    # Rows repeat with other targets, so there is a random effect too.
    objective = on_two_batches(kind(kernel=jk.Gaussian()), y, loss, X[np.arange(6000) % 5000])
    at, way = objective.best, np.random.default_rng(0).normal(size=len(objective.space.centre))
    up, down = (objective.evaluate(at.point + h * way, at).measure.nats for h in (1e-2, -1e-2))
    assert objective.gradient(at) @ way == pytest.approx((up - down) / 2e-2, rel=2e-3)


def test_the_evidence_is_that_of_a_block_diagonal_covariance():
    objective = on_two_batches(jk.KernelRidge(kernel=jk.Gaussian()), NUMBERS, "evidence", X)
    criterion, setting = objective.criterion, objective.best.setting
    first, y = np.arange(130) < 60, criterion.points.means[:, 0]
    K = RBF(setting.kernel.sigma)(criterion.X) * (first[:, None] == first)
    K += setting.machine.alpha * np.eye(130)
    expected = np.linalg.slogdet(K * (y @ np.linalg.solve(K, y)) / 130)[1] / 2
    assert objective.best.measure.nats == pytest.approx(expected)


def test_groups_do_not_judge_themselves():
    """Each group is a cloud of near copies with a random target. There is no other signal."""
    groups = np.arange(5000) // 10
    rows, y = X[groups] + 1e-3 * X[TRAIN], np.random.default_rng(1).normal(size=500)[groups]
    model = make_pipeline(StandardScaler(), jk.KernelRidge(kernel="rbf"))
    search = jk.GradientSearchCV(model, loss="squared_error", refit=False, max_iter=25)
    assert search.fit(rows, y, groups=groups).best_score_ < 0.1


def test_folds_in_time_still_validate_most_rows():
    days = np.arange(5000.0)[:, None]
    search = jk.GradientSearchCV(jk.KernelRidge(kernel="rbf"), cv=TimeSeriesSplit(4), refit=False)
    search.set_params(loss="squared_error").fit(days, np.sin(days[:, 0] / 900) + NUMBERS[TRAIN] / 9)
    assert search.history_[-1]["rows"] == 4000


@pytest.mark.parametrize("scoring", [None, "r2"])
def test_a_search_that_is_cut_short_has_a_score(scoring):
    model = jk.KernelRidge(kernel=jk.Gaussian(), solver="local")
    search = jk.GradientSearchCV(model, scoring=scoring, cv=2, max_iter=2, refit=False)
    assert 0 < search.fit(X, NUMBERS).best_score_ < 1


def test_a_search_on_batches_resumes(tmp_path):
    search = jk.GradientSearchCV(jk.KernelLogistic(), loss="evidence", refit=False)
    expected = search.fit(X, LABELS).best_params_
    search.set_params(checkpoint=tmp_path / "search.npz", max_iter=search.n_iter_ - 2).fit(
        X, LABELS
    )
    assert search.set_params(max_iter=100).fit(X, LABELS).best_params_ == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["evidence", "leave_one_out"])
@pytest.mark.parametrize("size", [300, 4500])
def test_a_kernel_is_selected_by_either_loss(size, loss):
    candidates, rows = [jk.Linear(), jk.Gaussian()], X[:size, :2]
    for y, expected in [(NUMBERS[:size], "Gaussian"), (X[:size, 0] + X[:size, 2] > 1, "Linear")]:
        found = jk.select_kernel(rows, y, candidates=candidates, loss=loss, max_time=np.inf)
        assert expected in repr(found.kernel)
        assert isinstance(found.estimator, jk.KernelRidge | jk.KernelLogistic)
    assert found.ranking[0].size == min(each.size for each in found.ranking)


def test_the_rounds():
    assert rounds.count_batches(3000, 1, exact=False) == [None]
    assert rounds.count_batches(10**5, 1, exact=True)[-1] is None
    counts = [rounds.count_batches(n, 1, exact=False)[-1] for n in (5000, 10**6, 10**9)]
    assert counts[0] < counts[1] == counts[2]
