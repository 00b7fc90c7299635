"""Every operator against scikit-learn's kernel values, and what the budget and shrinking change."""

import tracemalloc

import jax
import numpy as np
import pytest
import scipy.sparse
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk
from jaxkern.estimators import base
from jaxkern.operators import tiled
from jaxkern.operators.stored import RowCache, Separate
from jaxkern.operators.streamed import Streamed
from jaxkern.operators.tiled import Tiled

# A formula on pairs is costly enough for a cache of rows.
BY_PAIRS = jk.Function(lambda _, x, z: jax.numpy.exp(-0.1 * ((x - z) ** 2).sum()))


def table(n_rows, n_features=3, n_classes=2, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, n_features))
    signal = X[:, 0] * X[:, 1] + 0.3 * random.normal(size=n_rows)
    return X, np.digitize(signal, np.quantile(signal, np.arange(1, n_classes) / n_classes))


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_blocks_and_products_on_any_rows(seed, stored):
    random = np.random.default_rng(seed)
    X = table(random.integers(300, 900))[0]
    matrix, rows = Tiled(jk.RBF(0.3), X), random.integers(len(X), size=400)
    matrix.store(1e9 * stored, random.permutation(len(X)) if seed % 2 else np.arange(len(X)))
    K, part = rbf_kernel(X[rows], gamma=0.3), matrix.take(rows)
    vector = random.normal(size=(1, 400)) * (random.random((1, 400)) < 0.3)
    wanted = random.random((1, 400)) < 0.5
    np.testing.assert_allclose(part.block(np.arange(400)), K, atol=1e-14)
    np.testing.assert_allclose(part.times(vector, vector != 0), vector @ K, atol=1e-12)
    rough = part.times(vector, vector != 0, wanted, exact=False)
    np.testing.assert_allclose(rough[wanted], (vector @ K)[wanted], atol=1e-4)
    runs = np.r_[100:250, 3:70]
    np.testing.assert_allclose(matrix.block(runs), rbf_kernel(X[runs], gamma=0.3), atol=1e-14)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("size", [64, 128])
def test_a_batch_multiplies_each_vector_by_its_own_matrix(size, stored):
    random, X = np.random.default_rng(0), table(300)[0]
    matrix, which = Tiled(jk.RBF(0.3), X), np.array([0, 0, 0, 1, 2, 2])
    matrix.store(1e9 * stored, np.arange(300))
    rows, vectors = random.integers(300, size=(3, size)), random.normal(size=(6, size))
    rows[1, 20:] = rows[1, 0]
    expected = [v @ rbf_kernel(X[r], gamma=0.3) for v, r in zip(vectors, rows[which], strict=True)]
    for batch in matrix.stack(rows, which, 4), Separate([matrix.take(r) for r in rows[which]]):
        np.testing.assert_allclose(batch.times(vectors, vectors != 0), expected, atol=1e-12)


def test_the_gradient_of_many_terms_of_rank_one():
    random, X = np.random.default_rng(0), table(700)[0]
    left, right = random.normal(size=(2, 30, 700)) * (random.random((2, 30, 700)) < 0.02)
    sides = map(scipy.sparse.csr_array, (left, right))
    found = Tiled(jk.RBF(0.3), X).pullback(*sides, random.integers(5, size=700), None)
    K = rbf_kernel(X, gamma=0.3)
    assert found.gamma == pytest.approx(np.sum((left @ (K * np.log(K) / 0.3)) * right))


def test_the_gradient_under_a_dense_cotangent():
    random, X = np.random.default_rng(0), table(700)[0]
    rows, padded = random.permutation(700)[:600], random.normal(size=(640, 640))
    found = Tiled(jk.RBF(0.3), X).pullback_dense(rows, padded, None)
    K, cotangent = rbf_kernel(X[rows], gamma=0.3), padded[:600, :600]
    assert found.gamma == pytest.approx(np.sum(cotangent * K * np.log(K) / 0.3))


@pytest.mark.parametrize("keep", [False, True])
def test_streamed_rows_against_a_few_columns(keep):
    random, X, Z = np.random.default_rng(0), table(700)[0], table(300, seed=1)[0]
    matrix, K = Streamed(jk.RBF(0.3), X, Z), rbf_kernel(X, Z, gamma=0.3)
    rows, left, right = random.permutation(700)[:400], X[:, :2], Z[:, :2]
    np.testing.assert_allclose(matrix.dense(), K, atol=1e-14)
    np.testing.assert_allclose(matrix.square().dense(), Tiled(jk.RBF(0.3), Z).dense(), atol=1e-14)
    np.testing.assert_allclose(matrix.product(rows, keep)(Z[:, 0]), K[rows] @ Z[:, 0], atol=1e-12)
    np.testing.assert_allclose(matrix.total(rows, X[rows, 0]), X[rows, 0] @ K[rows], atol=1e-12)
    slopes = K * np.log(K) / 0.3
    expected = np.sum(left * (slopes @ right)) + 5 * np.trace(slopes)
    assert matrix.pullback(left, right, 5.0).gamma == pytest.approx(expected)


@pytest.mark.parametrize("capacity", [1, 7, 40])
def test_the_row_cache_computes_only_what_it_has_not_kept(capacity):
    random, computed = np.random.default_rng(0), []
    K, cache = random.normal(size=(40, 40)).astype(np.float32), RowCache(40, 4 * 40 * capacity)

    def compute(rows):
        computed.extend(rows)
        return (K[rows[start : start + 3]] for start in range(0, len(rows), 3))

    for _ in range(50):
        rows, coef = random.choice(40, 6, replace=False), random.normal(size=6)
        np.testing.assert_allclose(cache.times(rows, coef, compute), coef @ K[rows], atol=1e-5)
        before = len(computed)
        cache.times(rows, coef, compute)
        assert len(computed) - before == max(0, 6 - capacity)
    assert (len(computed) == len(set(computed))) == (capacity == 40)


@pytest.fixture
def entries(monkeypatch):
    """The number of kernel values in each compiled call."""
    counts = []

    def counting(program):
        def call(kernel, left, right, *rest):
            counts.append(np.prod([len(jax.tree.leaves(side)[0]) for side in (left, right)]))
            return program(kernel, left, right, *rest)

        return call

    for name in ("tile_values", "tile_product"):
        monkeypatch.setattr(tiled, name, counting(getattr(tiled, name)))
    return counts


def test_all_pairs_and_the_folds_of_their_probabilities_share_one_matrix(entries):
    X, y = table(500, n_classes=6)
    stored = jk.SVC(probability=True, tol=1e-6).fit(X, y)
    assert sum(entries) <= 512**2
    computed = jk.SVC(probability=True, tol=1e-6, cache_size=1).fit(X, y)
    assert sum(entries) > 4 * 512**2
    np.testing.assert_allclose(stored.predict_proba(X), computed.predict_proba(X), atol=1e-4)


def test_the_row_cache_and_shrinking_save_kernel_values_and_change_no_result(entries):
    X, y = table(2600, n_features=22)
    X[:, 2:] *= 0.17
    expected = svm.SVC(C=300, gamma=0.1, tol=1e-6).fit(X, y).decision_function(X[:200])

    def work(**options):
        entries.clear()
        model = jk.SVC(C=300, kernel=BY_PAIRS, tol=1e-5, **options).fit(X, y)
        count = sum(entries)
        np.testing.assert_allclose(model.decision_function(X[:200]), expected, atol=2e-3)
        return count

    plain = work(cache_size=0, shrinking=False)
    assert work(cache_size=0) < plain
    assert work(cache_size=5, shrinking=False) > work(shrinking=False)
    assert work(shrinking=False) < plain


def test_many_pairs_beyond_the_budget_match_libsvm():
    X, y = table(1800, n_classes=6)
    options = {"C": 10, "tol": 1e-6, "decision_function_shape": "ovo"}
    found = jk.SVC(cache_size=1, **options).fit(X, y).decision_function(X)
    expected = svm.SVC(**options).fit(X, y).decision_function(X)
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_memory_beyond_the_budget_is_far_from_quadratic():
    X, y = table(8000, n_classes=3)
    search = jk.GradientSearchCV(jk.SVC(cache_size=1), max_iter=2, refit=False, n_jobs=1)
    search.fit(X[:3000], y[:3000])
    tracemalloc.start()
    search.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(X) ** 2 / 10


@pytest.mark.parametrize("n_rows", [600, 2400])
def test_the_number_of_threads_changes_no_digit(n_rows):
    X, y = table(n_rows, n_classes=3)
    one, two = (jk.GradientSearchCV(jk.SVC(), max_iter=3, n_jobs=n).fit(X, y) for n in (1, 2))
    assert one.best_params_ == two.best_params_


def test_the_size_of_the_row_cache_and_the_threads_change_no_digit():
    X, y = table(2400, n_features=22, n_classes=3)
    one, other = (
        jk.SVC(C=10, kernel=BY_PAIRS, cache_size=size, n_jobs=n_jobs).fit(X, y).dual_coef_
        for size, n_jobs in [(8, 1), (3, 2)]
    )
    np.testing.assert_array_equal(one, other)


def test_predicting_many_classes_holds_the_values_of_few_rows(monkeypatch):
    X, y = table(300, n_classes=30)
    new, model = table(6000, seed=1)[0], jk.SVC(tol=1e-8).fit(X, y)
    expected = svm.SVC(tol=1e-8).fit(X, y).decision_function(new)
    monkeypatch.setattr(base, "_VALUES", 256 * 435)
    model.predict(new[:256])
    tracemalloc.start()
    found, peak = model.decision_function(new), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000 * 435 * 8 / 3
    assert np.mean(np.abs(found - expected) < 1e-5) > 0.999
    new[5000] = 1e200
    with pytest.raises(ValueError, match="on row 5000 of X"):
        jk.SVC(kernel="poly").fit(X, y).predict(new)


def test_a_large_precomputed_matrix_gives_libsvms_values():
    X, y = table(1400)
    K = rbf_kernel(X)
    ours, theirs = (kind(kernel="precomputed", tol=1e-6).fit(K, y) for kind in (jk.SVC, svm.SVC))
    np.testing.assert_allclose(ours.decision_function(K), theirs.decision_function(K), atol=1e-4)
