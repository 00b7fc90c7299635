"""Kernels on counts, tokens, sequences and images, against scikit-learn, SciPy and counting."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.metrics.pairwise import chi2_kernel, rbf_kernel

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("quick_compilation")
RANDOM = np.random.default_rng(0)
# The last two rows are empty.
COUNTS = np.vstack([RANDOM.poisson(1.0, (8, 6)), np.zeros((2, 6), int)])
WEIGHTS = RANDOM.uniform(0.5, 2, 6)
WORDS = ["banana", "ananas", "", "ban", "aaaaaa", "bänänä"]


def pairs(function, points):
    return np.array([[function(x, z) for z in points] for x in points], float)


def spectrum(x, z, k=2):
    counts = [collections.Counter(s[i : i + k] for i in range(len(s) - k + 1)) for s in (x, z)]
    return sum(count * counts[1][word] for word, count in counts[0].items())


def weighted_degree(x, z):
    places = [(i, k) for k in (1, 2, 3) for i in range(min(len(x), len(z)) - k + 1)]
    return sum(WEIGHTS[i] * (4 - k) / 6 for i, k in places if x[i : i + k] == z[i : i + k])


BRAY_CURTIS = np.nan_to_num(cdist(COUNTS, COUNTS, "braycurtis"))
L1, SUMS = cdist(COUNTS, COUNTS, "cityblock"), COUNTS.sum(axis=1)
CASES = {
    "Tanimoto()": (COUNTS > 0, 1 - cdist(COUNTS > 0, COUNTS > 0, "jaccard")),
    "MinMax()": (COUNTS, (1 - BRAY_CURTIS) / (1 + BRAY_CURTIS)),
    "Intersection()": (COUNTS, (SUMS[:, None] + SUMS - L1) / 2),
    "ChiSquared(0.7)": (COUNTS, chi2_kernel(1.0 * COUNTS, gamma=0.7)),
    f"Hamming({WEIGHTS.tolist()})": (
        COUNTS,
        np.exp(-WEIGHTS.mean() * cdist(COUNTS, COUNTS, "hamming", w=WEIGHTS)),
    ),
    "Spectrum(2)": (WORDS, pairs(spectrum, WORDS)),
    "Spectrum(2, alphabet='abnsä')": (WORDS, pairs(spectrum, WORDS)),
    f"WeightedDegree(3, {WEIGHTS.tolist()})": (WORDS, pairs(weighted_degree, WORDS)),
}


@pytest.mark.parametrize("text", CASES, ids=lambda text: text[:16])
def test_values_and_the_contract_with_empty_rows(text):
    kernel, (points, expected) = jk.parse(text), CASES[text]
    np.testing.assert_allclose(jk.gram(kernel, points), expected, atol=1e-12)
    assert kernel(points[0], points[1]) == pytest.approx(expected[0, 1])
    assert repr(jk.parse(repr(kernel))) == repr(kernel)
    jk.check_contract(kernel, points)


@pytest.mark.parametrize("depth", [1, 3])
def test_arc_cosine_is_a_wide_network(depth):
    X = np.vstack([np.random.default_rng(0).normal(size=(4, 3)), np.zeros(3)])
    K = X @ X.T + 0.5
    for layer in range(depth):
        units = np.random.default_rng(layer).multivariate_normal(np.zeros(5), K, 1_000_000).clip(0)
        K = 2 * units.T @ units / len(units)
    np.testing.assert_allclose(jk.gram(jk.ArcCosine(depth, c=0.5), X), K, rtol=0.02)
    jk.check_contract(jk.ArcCosine(depth), X)


def test_a_spectral_mixture_learns_a_frequency():
    t = np.random.default_rng(0).uniform(0, 10, (120, 1))
    kernel = jk.SpectralMixture(frequencies=[0.67], sigma=jk.Fixed([30.0]))
    # The error on folds is flat from 0.68 to 0.72, since the envelope makes up the difference.
    search = jk.GradientSearchCV(jk.KernelRidge(kernel=kernel), loss="evidence")
    noisy = np.sin(1.4 * np.pi * t[:, 0]) + 0.2 * np.random.default_rng(1).normal(size=120)
    assert search.fit(t, noisy).best_params_["kernel__frequencies"] == pytest.approx(0.7, abs=0.01)


def test_tanimoto_keeps_wide_fingerprints_sparse():
    bits = np.random.default_rng(0).random((60, 5000)) < 0.01
    K, y = 1 - cdist(bits, bits, "jaccard"), np.arange(60) % 2
    model = jk.SVC(kernel=jk.Tanimoto()).fit(scipy.sparse.csr_array(bits), y)
    expected = svm.SVC(kernel="precomputed", tol=1e-9).fit(K, y).decision_function(K)
    np.testing.assert_allclose(model.decision_function(bits), expected, atol=1e-5)


def test_sequences_of_other_lengths_and_letters_are_predicted(tmp_path):
    new, y = ["a", "bananarama", "xyzan"], [0, 1, 0, 0, 1, 1]
    K = pairs(spectrum, WORDS + new)
    expected = (
        svm.SVC(kernel="precomputed", tol=1e-9).fit(K[:6, :6], y).decision_function(K[6:, :6])
    )
    jk.save(jk.SVC(kernel=jk.Spectrum(2)).fit(WORDS, y), tmp_path / "m.jk")
    model, pure = (
        jk.load(tmp_path / "m.jk"),
        jk.fit_svc(jk.Spectrum(2), WORDS, 2 * np.array(y) - 1, tol=1e-9),
    )
    for found in (model.decision_function(new), model.model_(new), pure(new)):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert model.decision_function(new[:1]) == pytest.approx(expected[:1], abs=1e-5)


IMAGES = RANDOM.integers(0, 256, (40, 4, 3), np.uint8)
LABELS = np.sign(IMAGES[:, 0].sum(axis=1) - 380.5)


def by_row_means(p, x, z):
    return jnp.exp(-jnp.sum((x.mean(axis=1) - z.mean(axis=1)) ** 2) / p)


def of_batches(p, X, Z):
    return jnp.exp(-jnp.sum((X.mean(axis=2)[:, None] - Z.mean(axis=2)[None]) ** 2, axis=2) / p)


class RowMeans(jk.Kernel):
    scales: float = jk.parameter(np.full(4, 1e4))

    def evaluate(self, x, z):
        return jnp.exp(-jnp.sum((x.mean(axis=1) - z.mean(axis=1)) ** 2 / self.scales))


def row_means(_, x):
    return x.mean(axis=1)


ON_IMAGES = {
    "Function": jk.Function(by_row_means, jk.Positive(1e4)),
    "batched": jk.Function(of_batches, jk.Positive(1e4), batched=True),
    "subclass": RowMeans(),
    "Transformed": jk.Transformed(jk.RBF(1e-4), row_means),
}


@pytest.mark.parametrize("form", ON_IMAGES)
def test_images_keep_their_axes(form, tmp_path):
    kernel, K = ON_IMAGES[form], rbf_kernel(IMAGES.mean(axis=2), gamma=1e-4)
    np.testing.assert_allclose(jk.gram(kernel, IMAGES), K, atol=1e-12)
    assert kernel(IMAGES[0], IMAGES[1]) == pytest.approx(K[0, 1])
    expected = svm.SVC(kernel="precomputed", tol=1e-9).fit(K, LABELS).decision_function(K)
    pure = jax.jit(jk.fit_svc)(kernel, IMAGES, LABELS, tol=1e-9)
    for model in (pure, jk.SVC(kernel=kernel).fit(IMAGES, LABELS)):
        jk.save(model, tmp_path / "m.jk")
        code = {each.__name__: each for each in (by_row_means, of_batches, RowMeans, row_means)}
        loaded = jk.load(tmp_path / "m.jk", code)
        values = getattr(loaded, "decision_function", loaded)
        np.testing.assert_allclose(values(IMAGES), expected, atol=1e-5)
        with pytest.raises(ValueError, match=r"shape \(4, 3\), not \(3, 4\)"):
            values(IMAGES.transpose(0, 2, 1))


def test_an_array_parameter_of_a_subclass_is_tuned():
    search = jk.GradientSearchCV(jk.SVC(kernel=RowMeans())).fit(IMAGES, LABELS)
    assert search.best_params_["kernel__scales"].argmin() == 0


def test_tokens_are_looked_up_and_products_do_not_overflow():
    table = np.random.default_rng(0).normal(size=(256, 2))
    embedded = jk.Transformed(jk.Linear(), lambda p, x: p[x].sum(axis=0), table)
    tokens, vectors = IMAGES[:, 0], table[IMAGES[:, 0]].sum(axis=1)
    np.testing.assert_allclose(jk.gram(embedded, tokens), vectors @ vectors.T)
    assert (
        jk.SVR(kernel=embedded, C=100).fit(tokens, vectors[:, 0]).score(tokens, vectors[:, 0])
        > 0.99
    )
    assert np.isnan(jk.gram(embedded, tokens + 0.5)).all()
    power = jk.Function(lambda _, x, z: (x @ z) ** 5)
    np.testing.assert_allclose(jk.gram(power, tokens), (1.0 * tokens @ tokens.T) ** 5)


def test_tokens_that_float32_would_merge_are_refused():
    tokens = np.array([[2**24], [2**24 + 1]])
    assert jk.gram(jk.Hamming(), tokens)[0, 1] == pytest.approx(np.exp(-1))
    with jax.enable_x64(False), pytest.raises(ValueError, match="Number the tokens"):
        jk.gram(jk.Hamming(), tokens)


@pytest.mark.parametrize(
    "kernel", [jk.Gaussian(3.0), 2 * jk.Linear() + jk.Gaussian(3.0).on([0, 5])], ids=repr
)
def test_images_with_their_axes_in_another_order_are_refused(kernel, tmp_path):
    images, y = np.random.default_rng(0).normal(size=(10, 4, 4, 3)), (-1) ** np.arange(10)
    jk.save(jk.SVC(kernel=kernel).fit(images, y), tmp_path / "m.jk")
    features = jk.Nystroem(kernel).fit(images).transform
    for apply in jk.load(tmp_path / "m.jk").predict, jk.fit_ridge(kernel, images, y), features:
        np.testing.assert_array_equal(apply(images), apply(images.reshape(10, -1)))
        with pytest.raises(ValueError, match="points of shape"):
            apply(images.transpose(0, 3, 1, 2))


def test_tokens_that_floats_round_never_give_a_value():
    odd = jk.Function(lambda _, a, b: ((a & 1) * (b & 1)).sum())
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match="too large for float32"):
            jk.gram(jk.Hamming(), [[2**24]], [[2**24 + 1]])
        assert np.isnan(jk.gram(odd, [[2**24 + 1]])).all()
        assert jk.gram(odd, [[2**24 - 1]]) == 1
    with pytest.raises(ValueError, match="too large for float64"):
        jk.SVC(kernel=jk.Hamming()).fit(2**60 + np.arange(4)[:, None], [0, 1, 0, 1])


@pytest.mark.parametrize("kernel", [jk.WeightedDegree(), jk.Hamming(), jk.Spectrum(2)], ids=repr)
def test_a_short_string_has_its_value_wherever_it_is_given(kernel):
    texts, y = ["GATTACA", "CCGG", "TATA"], np.array([1.0, -1.0, 1.0])
    matrix = jk.gram(kernel, texts)
    np.testing.assert_allclose(jk.gram(kernel, [b"TATA"], texts), matrix[2:])
    np.testing.assert_allclose(jk.gram(kernel, texts, ["TATA"]), matrix[:, 2:])
    model, features = jk.fit_svc(kernel, texts, y), jk.Nystroem(kernel).fit(texts).transform
    np.testing.assert_allclose(model(["TATA"]), model(texts)[2:])
    np.testing.assert_allclose(features(["TATA"]) @ features(texts).T, matrix[2:], atol=1e-9)
