import jax
import numpy as np
import pytest
from sklearn.datasets import make_blobs

from examples import few_shot, intervals, molecules, splice_sites, text


def test_episodes_teach_a_network_which_features_matter():
    X, y = make_blobs(1200, 4, centers=30, random_state=0)
    X = np.hstack([X, np.random.default_rng(0).normal(size=(1200, 20))])
    # optax's Adam raises a float to an integer's power, which the strict mode refuses.
    with jax.numpy_dtype_promotion("standard"):
        raw, trained = few_shot.main(X, y, steps=100, tests=16)["svm"]
    assert trained > max(0.9, raw + 0.1)


def test_a_learned_sum_of_fingerprints_beats_each_one():
    bits = np.random.default_rng(0).random((3, 250, 24)) < 0.3
    errors = molecules.main(dict(zip("abc", bits, strict=True)), bits[:2, :, :6].sum((0, 2)), 1)
    assert errors.pop("learned sum") < 0.7 * min(errors.values())


def test_position_weights_find_a_planted_motif():
    letters, labels = np.random.default_rng(0).choice(list("ACGT"), (360, 24)), np.arange(360) % 2
    letters[labels == 1, 11:14] = list("GTA")
    accuracy, places = splice_sites.main(list(map("".join, letters)), labels)
    assert accuracy > 0.96
    assert places[0] == 12


def test_a_text_pipeline_is_tuned():
    tuned, plain = text.main(["linalg", "optimize"])
    assert tuned > max(0.85, plain - 0.03)


def test_conformal_intervals_hold_their_share():
    coverage, width = intervals.main(200)
    assert coverage == pytest.approx(0.9, abs=0.04)
    assert width < 7
