import numpy as np
import pytest

import jaxkern as jk
from jaxkern.search import selection

random = np.random.default_rng(0)
X = random.normal(size=(150, 4))


def test_a_sum_is_found_where_neither_term_is_enough(monkeypatch):
    # Every further expression would be compiled.
    monkeypatch.setattr(selection, "_LARGEST", 2)
    y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.1 * random.normal(size=150)
    wave, line = jk.Gaussian().on([0]), jk.Linear().on([1])
    found = jk.select_kernel(X, y, candidates=[wave, line], max_time=np.inf, cv=3)
    assert found.complete
    assert isinstance(found.estimator, jk.SVR)
    assert repr(found.ranking[0].kernel) == repr(line + wave)
    assert found.estimator.score(X, y) > 0.98
    assert jk.parameters(found.kernel)["gaussian__sigma"] < 1.5
    assert len(str(found).splitlines()) == len(found.ranking) + 1


def test_the_simpler_kernel_wins_within_noise():
    y = X[:, 1] + 0.5 * random.normal(size=150) > 0
    wave, line = jk.Gaussian().on([0]), jk.Linear().on([1])
    found = jk.select_kernel(X[:, [1, 1, 2, 3]], y, candidates=[wave, line], max_time=np.inf, cv=3)
    assert found.ranking[0].kernel is line
    assert found.ranking[0].behind <= 2 * found.ranking[0].noise


@pytest.mark.parametrize(("behind", "chosen"), [(0.01, "simple"), (0.1, "rich")])
def test_a_richer_kernel_must_lead_by_two_standard_errors(behind, chosen):
    # The paired differences have a standard error of 0.01.
    apart = np.tile([0.1, -0.1], 50)
    rich = selection._Trial("rich", {}, 0, 5, 0.3, np.zeros(100), np.ones(100), None, None)
    simple = selection._Trial(
        "simple", {}, 0, 2, 0.3 + behind, apart + behind, np.ones(100), None, None
    )
    assert selection._rank([rich, simple])[0][0].kernel == chosen


def test_without_time_there_is_still_a_model():
    found = jk.select_kernel(X, X[:, 0] > 0, max_time=0)
    assert not found.complete
    assert [repr(each.kernel) for each in found.ranking] == ["Gaussian()"]
    assert found.estimator.score(X, X[:, 0] > 0) > 0.9


def test_an_ambiguous_target_is_refused():
    with pytest.raises(ValueError, match="classes or quantities"):
        jk.select_kernel(X, np.arange(150))
