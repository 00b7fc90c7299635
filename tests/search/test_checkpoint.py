import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern.tuning.held_out import HeldOut

X = np.random.default_rng(0).normal(size=(120, 4))
Y = X[:, 0] * X[:, 1] > 0


class Killed(BaseException):
    """Ends a search at once, as a signal would: nothing in it handles this."""


def tune(path, X=X, model=None, **arguments):
    model = model or jk.SVC(kernel=jk.Gaussian(per_feature=True))
    return jk.GradientSearchCV(model, checkpoint=path, **{"cv": 3} | arguments).fit(X, Y)


def losses(search):
    return [step["loss"] for step in search.history_]


def test_a_search_that_is_killed_again_and_again_ends_the_same(tmp_path, monkeypatch):
    whole, fit, calls = tune(None), HeldOut.fit, []

    def dying(criterion, *arguments):
        # A race on one fold is no evaluation.
        if len(criterion.tasks) > 1:
            calls.append(None)
            if len(calls) % 5 == 0:
                raise Killed
        return fit(criterion, *arguments)

    monkeypatch.setattr(HeldOut, "fit", dying)
    # Each life repeats the first evaluation, and then makes three new ones.
    for _ in range((whole.n_iter_ - 2) // 3):
        with pytest.raises(Killed):
            tune(tmp_path / "run")
    resumed = tune(tmp_path / "run")
    assert "features" in {step["stage"] for step in whole.history_}
    assert losses(resumed) == losses(whole)
    assert_array_equal(resumed.decision_function(X), whole.decision_function(X))
    assert [file.name for file in tmp_path.iterdir()] == ["run"]


def test_a_kill_while_writing_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    tune(tmp_path / "run", max_iter=3)

    def torn(file, **arrays):
        file.write(b"PK")
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", torn)
        with pytest.raises(Killed):
            tune(tmp_path / "run")
    assert losses(tune(tmp_path / "run", max_iter=5)) == losses(tune(None, max_iter=5))


@pytest.mark.parametrize(
    "change",
    [{"X": X + (np.arange(120) == 7)[:, None]}, {"cv": 4}, {"tol": 0.01}, {"model": jk.SVC()}],
    ids=["data", "folds", "tol", "model"],
)
def test_another_searchs_checkpoint_is_refused_and_kept(tmp_path, change):
    tune(tmp_path / "run", max_iter=2)
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match="other data or other settings"):
        tune(tmp_path / "run", **change)
    assert (tmp_path / "run").read_bytes() == before


def test_a_changed_function_is_noticed(tmp_path):
    tune(tmp_path / "run", max_iter=2, loss=lambda f, y, w: w @ (f - y) ** 2)
    with pytest.raises(ValueError, match="other data or other settings"):
        tune(tmp_path / "run", loss=lambda f, y, w: w @ (f - y) ** 4)


def test_a_file_that_is_no_checkpoint_is_refused_and_kept(tmp_path):
    tune(tmp_path / "run", max_iter=1)
    for content in [(tmp_path / "run").read_bytes()[:500], b"a,b\n1,2\n", b""]:
        (tmp_path / "run").write_bytes(content)
        with pytest.raises(ValueError, match="is no checkpoint"):
            tune(tmp_path / "run")
        assert (tmp_path / "run").read_bytes() == content
