import numpy as np
import pytest
import sklearn.datasets
from numpy.testing import assert_allclose, assert_array_equal

from tests import jitter


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_last_bits_move_and_copies_and_whole_numbers_stay(dtype):
    values = np.append(np.arange(1, 200) / 201, [0, -3, 1e20, np.inf, np.nan]).astype(dtype)
    first, copy = jitter.jittered(np.tile(values, (2, 1)), 1)
    assert_array_equal(first, copy)
    assert_array_equal(first[-5:], values[-5:])
    assert_allclose(first, values, rtol=2 * np.finfo(dtype).eps)
    assert first.dtype == dtype
    assert np.mean(first != values) > 0.5
    assert np.mean(first != jitter.jittered(values, 2)) > 0.5


def test_it_reaches_random_draws_and_data_sets(monkeypatch):
    def data():
        frame = sklearn.datasets.load_iris(as_frame=True).data
        return np.random.default_rng(0).normal(size=200), frame.to_numpy()

    before = data()
    jitter.install(monkeypatch, 12345)
    for old, new in zip(before, data(), strict=True):
        assert np.mean(old != new) > 0.5
        assert_allclose(new, old, rtol=1e-14)
