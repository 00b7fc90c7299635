import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_every_way_to_combine_kernels_beats_the_majority_class(capsys):
    scores = runpy.run_path(str(Path(__file__).parents[2] / "examples/ensembles.py"))["main"]()
    assert scores.keys() == {"gaussian", "linear", "vote", "stack", "learned sum"}
    assert min(scores.values()) > 0.93
    assert capsys.readouterr().out.count("moves the decision value") == 2
