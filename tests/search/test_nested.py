import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, TimeSeriesSplit, cross_val_score

import jaxkern as jk

random = np.random.default_rng(0)
X = random.normal(size=(90, 4))
Y = X[:, 0] + 0.5 * random.normal(size=90) > 0


def test_it_matches_scikit_learns_outer_loop():
    search, groups = jk.GradientSearchCV(jk.SVC(), cv=GroupKFold(3), max_iter=3), np.arange(90) // 5
    ours = jk.nested_score(search, X, Y, cv=GroupKFold(3), scoring="roc_auc", groups=groups)
    theirs = cross_val_score(
        search, X, Y, cv=GroupKFold(3), scoring="roc_auc", groups=groups, params={"groups": groups}
    )
    assert ours.scores == pytest.approx(theirs)
    assert ours.mean == pytest.approx(theirs.mean())


def test_on_pure_noise_the_nested_score_is_that_of_guessing():
    noise, y = random.normal(size=(60, 100)), np.arange(60) % 2
    search = jk.GradientSearchCV(jk.SVC(kernel=jk.Gaussian(per_feature=True)), cv=3, max_iter=15)
    found = jk.nested_score(search, noise, y, cv=3)
    # Two standard deviations of the mean of sixty coins.
    assert found.mean == pytest.approx(0.5, abs=0.13)


def test_ctrl_c_ends_all_folds():
    def interrupt(step):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jk.nested_score(jk.GradientSearchCV(jk.SVC(), callback=interrupt), X, Y)


def test_fixed_inner_rows_are_refused():
    with pytest.raises(ValueError, match="names fixed rows"):
        jk.nested_score(jk.GradientSearchCV(jk.SVC(), cv=[([0, 1], [2])]), X, Y)


def test_the_searchs_splitter_also_makes_the_outer_folds():
    search = jk.GradientSearchCV(jk.SVC(), cv=TimeSeriesSplit(2), max_iter=1)
    expected = cross_val_score(search, X, Y, cv=TimeSeriesSplit(2))
    assert jk.nested_score(search, X, Y).scores == pytest.approx(expected)
