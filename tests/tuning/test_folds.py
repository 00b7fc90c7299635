import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GroupKFold, PredefinedSplit, TimeSeriesSplit

import jaxkern as jk
from jaxkern.machines.targets import subsample


@pytest.mark.parametrize("seed", range(5))
def test_folds_partition_the_rows_and_share_out_every_class(seed):
    random = np.random.default_rng(seed)
    y, count = np.sort(random.choice(list("aabbbbc"), 83)), int(random.integers(2, 8))
    folds = jk.folds(y, count)
    assert_array_equal(np.sort(np.concatenate([tested for _, tested in folds])), np.arange(83))
    for train, tested in folds:
        assert_array_equal(np.sort(np.append(train, tested)), np.arange(83))
        assert all(abs(np.sum(y[tested] == c) - np.sum(y == c) / count) < 1 for c in "abc")


def test_folds_are_shuffled_the_same_way_every_time():
    (_, first), (_, again) = (jk.folds(np.zeros(100))[0] for _ in range(2))
    assert_array_equal(first, again)
    assert len(set(np.diff(first))) > 2


def test_a_numeric_target_is_spread_over_the_folds():
    y = np.arange(100.0)
    assert all(abs(y[tested].mean() - 49.5) <= 2 for _, tested in jk.folds(y))


def test_a_group_stays_in_one_fold():
    groups = np.repeat(list("abcdefg"), 4)
    for train, tested in jk.folds(np.arange(28) % 2, 3, groups):
        assert len(tested)
        assert not set(groups[train]) & set(groups[tested])


@pytest.mark.parametrize(
    ("splitter", "groups"),
    [
        (TimeSeriesSplit(3), None),
        (GroupKFold(3), np.arange(20) // 3),
        (PredefinedSplit([-1] * 15 + [0] * 5), None),
    ],
)
def test_a_splitter_gives_its_own_folds(splitter, groups):
    y = np.arange(20) % 2
    expected = splitter.split(y[:, None], y, groups)
    for ours, theirs in zip(jk.folds(y, splitter, groups), expected, strict=True):
        assert [side.tolist() for side in ours] == [side.tolist() for side in theirs]


def test_masks_become_row_numbers():
    mask = np.array([True, False, True])
    assert [side.tolist() for side in jk.folds([0, 1, 0], [(mask, ~mask)])[0]] == [[0, 2], [1]]


@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [
        (1, None, "at least 2"),
        (7, None, "number of rows, 6"),
        (3, [0, 0, 0, 1, 1, 1], "number of groups, 2"),
        (2, [0, 1], "one entry for each of the 6 rows"),
        ("five", None, "cv must be"),
        (iter([]), None, "no folds"),
        ([([0, 1], [])], None, "at least one"),
        ([([0, 1], [9])], None, "does not fit"),
    ],
)
def test_bad_folds_are_explained(cv, groups, message):
    with pytest.raises(ValueError, match=message):
        jk.folds([0, 1] * 3, cv, groups)


def test_a_subsample_keeps_a_rare_class_and_the_proportions_of_the_rest():
    y = np.repeat([0, 1, 2], [6000, 3000, 7])
    rows = subsample(y, 307, classifies=True)
    assert np.bincount(y[rows]).tolist() == [200, 100, 7]
    assert (np.diff(rows) > 0).all()


@pytest.mark.parametrize("size", [100, 200, 400, 500, 800])
def test_every_fold_of_a_subsample_spans_the_targets(size):
    y = np.random.default_rng(0).normal(size=1000)
    rows = subsample(y, size, classifies=False)
    assert len(np.unique(rows)) == size
    for _, validation in jk.folds(y):
        kept = y[np.intersect1d(validation, rows)]
        assert len(kept) > size / 12
        assert abs(kept.mean()) < 0.5
