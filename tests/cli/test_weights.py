"""With --weight, a row counts as that many copies of itself."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("quick_compilation", "in_a_folder")


def weighted_table(seed, classes):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(40, 3)), columns=list("abc"))
    y = table.a + random.normal(size=40)
    # The rarer targets have the more weight.
    n = np.where(y > 0.7, 5, 1) + random.integers(0, 2, 40) * (y > 0)
    return table.assign(y=np.where(y > 0.7, "high", "low") if classes else y, n=n)


def copied(table):
    return table.loc[table.index.repeat(table.n)].drop(columns="n")


@pytest.mark.parametrize("classes", [True, False])
def test_a_fit_and_its_scores_are_those_of_the_copies(run, classes):
    for name, table in {"t": weighted_table(0, classes), "u": weighted_table(1, classes)}.items():
        table.to_csv(f"{name}.csv", index=False)
        copied(table).to_csv(f"{name}_copies.csv", index=False)
    options = "--kernel", "Gaussian(2)", "--no-scale", "--json"
    files = "--test", "u.csv", "-o", "m.jk", "--report", "r.html"
    found = run("fit", "t.csv", "--weight", "n", *files, *options).json
    expected = run("fit", "t_copies.csv", "--test", "u_copies.csv", "-o", "c.jk", *options).json
    assert (found["columns"], found["total_weight"]) == (list("abc"), expected["rows"])
    assert found["C"] == pytest.approx(expected["C"])
    rows, method = pd.read_csv("u.csv"), "decision_function" if classes else "predict"
    values = [getattr(jk.load(name), method)(rows) for name in ("m.jk", "c.jk")]
    np.testing.assert_allclose(*values, atol=0.01)
    scores = found["scores"]
    assert (scores["rows"], scores["weight"]) == (40, expected["scores"]["rows"])
    assert scores["guess"] == pytest.approx(expected["scores"]["guess"])

    # The same model scores the weighted rows and their copies alike.
    again = run("predict", "m.jk", "u.csv", "--score", "--json").json["scores"]
    assert again["model"] == scores["model"]
    result = run("predict", "m.jk", "u_copies.csv", "--score", "--json")
    assert "no column 'n', so each row counts once" in result.err
    assert result.json["scores"]["model"] == pytest.approx(scores["model"])
    assert f"40 test rows (total weight {rows.n.sum()})" in run("show", "m.jk").out
    if classes:
        assert scores["confusion"] == result.json["scores"]["confusion"]
        right = int(np.trace(scores["confusion"]))
        interval = binomtest(right, rows.n.sum()).proportion_ci(method="wilson")
        assert scores["interval"] == pytest.approx(list(interval))
    rows[list("abc")].to_csv("new.csv", index=False)
    assert len(run("predict", "m.jk", "new.csv").out.split()) == 40


@pytest.mark.parametrize("options", [("fit",), ("tune", "--kernel", "rbf", "--max-time", 0)])
def test_heavy_rows_decide_the_model_and_every_score(run, options):
    x = np.random.default_rng(0).normal(size=(90, 3))
    heavy = np.arange(90) % 3 == 0
    table = pd.DataFrame(x, columns=list("abc")).assign(y=np.where(heavy, "u", "v"))
    table.assign(n=np.where(heavy, 0.98, 0.01)).to_csv("t.csv", index=False)
    scores = run(options[0], "t.csv", *options[1:], "--weight", "n", "--json").json["scores"]
    assert (scores["rows"], scores["weight"]) == (90, pytest.approx(30))
    for name in {"model", "untuned", "guess"} & scores.keys():
        assert scores[name]["accuracy"] == pytest.approx(0.98, abs=0.02)


def test_a_weighted_row_does_not_help_to_predict_itself(run):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(90, 3)), columns=list("abc"))
    table.assign(y=["u", "v"] * 45, n=random.integers(500, 1500, 90)).to_csv("t.csv", index=False)
    found = run("fit", "t.csv", "--weight", "n", "--kernel", "Gaussian(0.05)", "--json").json
    assert found["held_out_score"] < 0.65


@pytest.mark.parametrize("command", [("fit",), ("tune", "--kernel", "rbf")])
def test_a_contingency_table_scores_as_its_observations(run, command):
    """Each case has its own rate, so neither whole rows nor whole cases may be held out."""
    cases = pd.DataFrame({"a": list("ppqq") * 2, "b": list("rsrs") * 2})
    table = cases.assign(y=["yes"] * 4 + ["no"] * 4, n=[80, 20, 20, 80, 20, 80, 80, 20])
    table.to_csv("t.csv", index=False)
    found = run(command[0], "t.csv", *command[1:], "--weight", "n", "--json").json
    assert found["held_out_score"] == pytest.approx(0.8)
    assert (found["scores"]["rows"], found["scores"]["weight"]) == (8, 400)
    assert found["scores"]["folds"] == 5


def test_a_bad_weight_ends_in_one_line(run):
    weighted_table(0, True).assign(n=[1, 2, -3] + [1] * 37).to_csv("t.csv", index=False)
    result = run("tune", "t.csv", "--weight", "n")
    assert result.status == 1
    assert result.err.startswith("Error: t.csv: Line 4 has the weight -3 in column 'n'.")
