"""Estimators with `n_landmarks`. Most fits take 40 or 150 of them, which keeps compilations few."""

import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from sklearn import kernel_ridge, linear_model, svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import jaxkern as jk
from jaxkern.estimators.base import checked_training
from jaxkern.kernels import sparse_input
from jaxkern.machines.nystrom import host
from jaxkern.machines.problems import Rows
from jaxkern.operators import streamed, tiles
from jaxkern.tuning.checkpoint import fingerprint


def features(model, X):
    """scikit-learn's Nyström features on the model's landmarks."""
    found = Nystroem(gamma=model.gamma, n_components=len(model.landmarks_), random_state=0)
    return found.fit(model.landmarks_).transform(X)


def rings(n_rows, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 4))
    return X, (X[:, :2] ** 2).sum(axis=1) + 0.5 * random.normal(size=n_rows)


@pytest.mark.parametrize("C", [1e-4, 1.0, 100.0])
def test_every_row_as_a_landmark_gives_libsvm(table, C):
    # At the smallest C no row is on the margin, so the intercept is the middle of an interval.
    balanced = table.target > np.median(table.target)
    ours = jk.SVC(C=C, tol=1e-6, n_landmarks=1000).fit(table.X, balanced)
    theirs = svm.SVC(C=C, tol=1e-9).fit(table.X, balanced)
    assert ours.decision_function(table.new) == pytest.approx(
        theirs.decision_function(table.new), abs=1e-4
    )
    ours = jk.SVR(C=C, gamma=0.3, tol=1e-6, n_landmarks=150).fit(
        table.X, table.target, table.weights
    )
    theirs = svm.SVR(C=C, gamma=0.3, tol=1e-9).fit(table.X, table.target, table.weights)
    assert ours.predict(table.new) == pytest.approx(theirs.predict(table.new), abs=1e-4)


def test_classes_and_weights_match_libsvm_on_the_same_features(table):
    shared = {"class_weight": {"low": 3.0}, "decision_function_shape": "ovo", "tol": 1e-7}
    weights = table.weights * (np.arange(150) % 7 > 0)
    ours = jk.SVC(gamma=0.3, n_landmarks=40, **shared).fit(table.X, table.three, weights)
    kept = weights > 0
    theirs = svm.SVC(kernel="linear", **shared)
    theirs.fit(features(ours, table.X[kept]), table.three[kept], weights[kept])
    expected = theirs.decision_function(features(ours, table.new))
    assert ours.decision_function(table.new) == pytest.approx(expected, abs=1e-4)
    assert kept[ours.landmark_indices_].all()
    by_hand = rbf_kernel(table.new, ours.landmarks_, 0.3) @ ours.landmark_coef_ + ours.intercept_
    assert by_hand == pytest.approx(expected, abs=1e-4)


def test_ridge_matches_its_closed_forms(table):
    Y, alpha = np.column_stack([table.target, table.X[:, 0]]), np.array([0.1, 2.0])
    ours = jk.KernelRidge(alpha, kernel="rbf", gamma=0.3, n_landmarks=40)
    ours.fit(table.X, Y, table.weights)
    theirs = linear_model.Ridge(alpha, fit_intercept=False)
    theirs.fit(features(ours, table.X), Y, table.weights)
    assert ours.predict(table.new) == pytest.approx(theirs.predict(features(ours, table.new)))
    ours.set_params(alpha=0.1, n_landmarks=150).fit(table.X, table.target)
    theirs = kernel_ridge.KernelRidge(0.1, kernel="rbf", gamma=0.3).fit(table.X, table.target)
    assert ours.predict(table.new) == pytest.approx(theirs.predict(table.new))


def test_a_kernel_of_low_rank_needs_no_penalty(table):
    ours = jk.KernelRidge(0, n_landmarks=40).fit(table.X, table.target)
    slopes = np.linalg.lstsq(table.X, table.target)[0]
    assert ours.predict(table.new) == pytest.approx(table.new @ slopes, abs=1e-5)


@pytest.mark.parametrize("reach", [1.5, 0.01])
@pytest.mark.parametrize("kind", [jk.SVC, jk.SVR])
def test_subsamples_and_shrinking_change_nothing(monkeypatch, kind, reach):
    X, target = rings(20_000)
    y, model = target > 2 if kind is jk.SVC else target, kind(gamma=0.3, C=3.0, n_landmarks=40)
    with monkeypatch.context() as patch:
        # A short reach leaves out rows that are needed later. Nothing is kept between steps.
        patch.setattr(host, "_REACH", reach)
        patch.setattr(host, "_ACTIVE", 1)
        patch.setattr(streamed, "_KEPT_BYTES", 0)
        found = model.fit(X, y)._values(X[:500])
    monkeypatch.setattr(host, "_SUBSAMPLE", 150)
    monkeypatch.setattr(host, "_ACTIVE", 10**6)
    assert found == pytest.approx(model.fit(X, y)._values(X[:500]), abs=1e-5)


def test_the_gap_bounds_the_distance_from_libsvms_objective(table):
    model = jk.SVC(gamma=0.3, C=5.0, tol=0.1, n_landmarks=40).fit(table.X, table.two)
    signs, coef = 2 * table.two - 1, model.landmark_coef_[:, 0]
    ours = coef @ rbf_kernel(model.landmarks_, gamma=0.3) @ coef / 2
    ours += 5 * np.maximum(0, 1 - signs * model.decision_function(table.X)).sum()
    best = svm.SVC(kernel="linear", C=5.0, tol=1e-9).fit(features(model, table.X), table.two)
    least = np.abs(best.dual_coef_).sum() - np.sum(best.coef_**2) / 2
    assert 0 < ours - least <= model.gap_[0] < 0.02 * least
    assert 0 < model.violation_[0] <= 0.1


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_a_mapped_file_is_never_copied(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(sparse_input, "PART", 2**10)
    X = (100 * np.random.default_rng(0).normal(size=(40_000, 256))).astype(dtype)
    y = X[:, 0] > 0
    np.save(tmp_path / "X.npy", X)
    mapped, model = np.load(tmp_path / "X.npy", mmap_mode="r"), jk.SVC(tol=0.5, n_landmarks=8)
    expected = model.fit(X.astype(float), y).decision_function(X[:2000].astype(float))
    tracemalloc.start()
    try:
        found = model.fit(mapped, y).decision_function(mapped)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * X.size * 0.75
    assert found[:2000] == pytest.approx(expected, abs=1e-9)
    assert type(model.landmarks_) is np.ndarray


def test_sparse_rows_and_a_gram_matrix_give_the_dense_result(table):
    model = jk.SVR(gamma=0.3, n_landmarks=40)
    expected = model.fit(table.X, table.target).predict(table.new)
    model.fit(scipy.sparse.csr_array(table.X), table.target)
    assert model.predict(table.new) == pytest.approx(expected)
    model.set_params(kernel="precomputed").fit(rbf_kernel(table.X, gamma=0.3), table.target)
    assert model.predict(rbf_kernel(table.new, table.X, 0.3)) == pytest.approx(expected)


def test_probabilities_are_those_of_the_exact_machine(table):
    ours, exact = (
        jk.SVC(probability=True, n_landmarks=count).fit(table.X, table.three)
        for count in (150, None)
    )
    found = pickle.loads(pickle.dumps(ours)).predict_proba(table.new)
    assert found == pytest.approx(exact.predict_proba(table.new), abs=0.01)
    assert log_loss(table.three, ours.predict_proba(table.X)) < 0.6


def test_a_rare_class_gets_landmarks():
    X, _ = rings(3000)
    y = np.arange(3000) < 5
    assert y[jk.SVC(n_landmarks=40, tol=0.1).fit(X, y).landmark_indices_].sum() == 5


def test_a_refit_leaves_nothing_of_the_other_kind(table):
    model = jk.SVC(n_landmarks=40).fit(table.X, table.two)
    assert not hasattr(model, "support_")
    with pytest.raises(TypeError, match="n_landmarks"):
        jk.diagnose(model)
    model.set_params(n_landmarks=None).fit(table.X, table.two)
    assert not hasattr(model, "landmarks_")


@pytest.mark.parametrize("kind", [jk.SVC, jk.SVR, jk.KernelRidge])
def test_a_search_tunes_it(kind):
    (X, target), (new, truth) = rings(250), rings(1000, seed=1)
    y, wanted = (target > 1.5, truth > 1.5) if kind is jk.SVC else (target, truth)
    search = jk.GradientSearchCV(kind(kernel="rbf", n_landmarks=40), cv=3, max_iter=8).fit(X, y)
    assert search.best_loss_ < 0.95 * search.history_[0]["loss"]
    assert len(search.best_estimator_.landmarks_) == 40
    assert search.score(new, wanted) > 0.8


def test_a_pipeline_keeps_the_landmarks_that_lie_outside_a_fold():
    (X, target), model = rings(250), jk.SVR(n_landmarks=40)
    alone, behind = (
        jk.GradientSearchCV(each, cv=TimeSeriesSplit(3), max_iter=1, refit=False).fit(X, target)
        for each in (model, make_pipeline(FunctionTransformer(), model))
    )
    assert behind.best_loss_ == pytest.approx(alone.best_loss_, rel=1e-3)


def test_a_checkpoint_reads_the_rows_in_parts():
    table = np.arange(4_000_000, dtype=np.float32).reshape(-1, 20)
    tracemalloc.start()
    try:
        digest, peak = fingerprint(Rows(table)), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < table.nbytes / 2
    assert digest == fingerprint(table.astype(float))
    table[-1, -1] = 0
    assert digest != fingerprint(Rows(table))


def test_an_unfinished_fit_warns(table):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = jk.SVC(n_landmarks=40, max_iter=3).fit(table.X, table.two)
    assert model.status_ is jk.Status.MAX_ITER
    assert model.violation_[0] > 1e-3


def test_ctrl_c_is_heard_between_tiles(table, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    model = jk.SVC(n_landmarks=40).fit(table.X, table.two)
    monkeypatch.setattr(tiles, "stop_if_cancelled", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(table.X, table.two)
    assert not hasattr(model, "landmarks_")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_landmarks": 0}, "n_landmarks must be"),
        ({"n_landmarks": 0.5}, "n_landmarks must be"),
        ({"n_landmarks": True}, "n_landmarks must be"),
        ({"C": np.inf}, "finite C"),
        ({"kernel": "sigmoid"}, "Tanh.*indefinite"),
        ({"kernel": rbf_kernel}, "jaxkern.Function"),
        ({"kernel": jk.Function(lambda p, x, z: -p * (x @ z), 1.0)}, "Function.*not PSD"),
    ],
)
def test_what_it_cannot_do_is_refused(table, arguments, message):
    with pytest.raises(ValueError, match=message):
        jk.SVC(**{"n_landmarks": 40} | arguments).fit(table.X, table.two)


@pytest.mark.filterwarnings("error::jaxkern.SlowFitWarning")
@pytest.mark.parametrize(
    ("kind", "n_rows"), [(jk.SVC, 600_000), (partial(jk.KernelRidge, solver="exact"), 50_000)]
)
def test_a_slow_exact_fit_says_so_before_it_starts(kind, n_rows):
    X, y = np.zeros((n_rows, 4)), np.arange(n_rows) % 2
    for model in kind(), jk.GradientSearchCV(kind()):
        with pytest.raises(jk.SlowFitWarning, match=rf"{n_rows:,} rows.*n_landmarks"):
            model.fit(X, y)
    checked_training(kind(), X[:20_000], y[:20_000], None)
