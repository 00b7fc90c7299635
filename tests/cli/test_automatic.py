"""`tune` without a kernel."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import expit
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import r2_score, roc_auc_score

import jaxkern as jk
from jaxkern.cli import learning
from tests.cli.conftest import LABELS, SIZE
from tests.saving.fixtures import automatic

pytestmark = pytest.mark.usefixtures("quick_compilation", "in_a_folder")


def test_from_a_file_to_predictions(run, folder, table, tmp_path):
    model, test = tmp_path / "m.jk", folder / "test.csv"
    files = "--test", test, "-o", model, "--report", tmp_path / "r.html"
    report = run("tune", folder / "train.csv", "--target", "kind", *files, "--json").json
    assert report["estimator"] == "AutoClassifier"
    assert report["test_score"] > 0.9
    assert next(iter(report["relevance"])) == SIZE
    assert repr(jk.parse(report["kernel"])) == repr(jk.load(model).kernel_)
    assert "KernelLogistic" in run("show", model).out
    assert "KernelLogistic" in (tmp_path / "r.html").read_text()

    found = run("predict", model, test, "--probabilities", "--json").json
    assert found["predictions"] == jk.load(model).predict(table[60:]).tolist()
    np.testing.assert_allclose(np.sum([found["probabilities"][c] for c in LABELS], axis=0), 1)
    assert '--kernel "Gaussian()"' in run("export", model, "-o", tmp_path / "svm").err


def test_it_sees_no_scored_row(run, folder, monkeypatch):
    fit, seen = jk.AutoClassifier.fit, []
    monkeypatch.setattr(learning, "_ENOUGH", 9)
    monkeypatch.setattr(
        jk.AutoClassifier,
        "fit",
        lambda self, X, y, **more: seen.append(len(X)) or fit(self, X, y, **more),
    )
    report = run("tune", folder / "train.csv", "--target", "kind", "--max-time", 0, "--json").json
    assert (seen, report["scores"]["rows"]) == ([60, 48], 12)


def test_an_option_of_one_svm_chooses_one(run, folder):
    options = "--target", "kind", "--no-scale", "--no-estimate", "--json"
    result = run("tune", folder / "train.csv", *options)
    assert result.json["estimator"] == "SVC"
    assert "With --no-scale, one SVM is tuned" in result.err


@pytest.mark.parametrize("option", [("--loss", "accuracy"), ("--checkpoint", "c.npz")])
def test_an_option_that_it_cannot_follow_is_refused_with_the_reason(run, folder, option):
    result = run("tune", folder / "train.csv", "--target", "kind", *option, "-o", "m.jk")
    assert (result.status, Path("m.jk").exists()) == (1, False)
    assert option[0] in result.err
    assert "--kernel rbf" in result.err


def test_its_own_loss_may_be_named(run, folder):
    options = "--target", "kind", "--loss", "log_loss", "--no-estimate", "--max-time", 0, "--json"
    assert run("tune", folder / "train.csv", *options).json["estimator"] == "AutoClassifier"


def test_libsvm_features_count_from_one(run, tmp_path):
    rows = np.random.default_rng(0).normal(size=(60, 2))
    (tmp_path / "d.txt").write_text("".join(f"{int(b > 0)} 1:{a} 2:{b}\n" for a, b in rows))
    options = "-o", tmp_path / "m.jk", "--no-estimate", "--json"
    assert next(iter(run("tune", tmp_path / "d.txt", *options).json["relevance"])) == "x2"
    scored = run("predict", tmp_path / "m.jk", tmp_path / "d.txt", "--score", "--json")
    assert scored.json["test_score"] > 0.95


def test_a_model_from_python_reads_a_file(run, table, folder, tmp_path):
    model = jk.AutoClassifier().fit(table[[SIZE, "colour"]][:60], table["Kind"][:60])
    jk.save(model, tmp_path / "m.jk")
    found = run("predict", tmp_path / "m.jk", folder / "test.csv", "--json").json
    assert found["predictions"] == model.predict(pd.read_csv(folder / "test.csv")).tolist()


def test_the_released_commands_model_predicts_as_it_did(run):
    folder = Path(automatic.__file__).parent / "0.1.0-automatic"
    expected = json.loads((folder / "expected.json").read_text())["auto_command"]
    automatic.FROM_FILE[: len(expected["predict"])].to_csv("t.csv", index=False)
    found = run("predict", folder / "auto_command.jk", "t.csv", "--probabilities", "--json").json
    assert found["predictions"] == expected["predict"]
    chances = [found["probabilities"][label] for label in sorted(found["probabilities"])]
    np.testing.assert_allclose(np.transpose(chances), expected["predict_proba"], atol=1e-6)


def predictions(run, table):
    table.to_csv("new.csv", index=False)
    return np.array(run("predict", "m.jk", "new.csv", "--json").json["predictions"])


@pytest.mark.parametrize("counted", [False, True])
def test_the_printed_score_of_replicates_is_the_saved_models(run, counted):
    doses = np.linspace(0, 10, 25).repeat(20)
    chances = 0.1 + 0.08 * doses
    yes = np.tile(np.arange(20), 25) < np.round(20 * chances)
    table = pd.DataFrame({"dose": doses, "response": np.where(yes, "yes", "no")})
    (table.value_counts().reset_index() if counted else table).to_csv("t.csv", index=False)
    printed = run("tune", "t.csv", *["--weight", "count"] * counted, "-o", "m.jk", "--json").json
    saved = run("predict", "m.jk", "t.csv", "--score", "--json").json
    best = np.maximum(chances, 1 - chances).mean()
    assert printed["held_out_score"] == pytest.approx(best, abs=0.03)
    assert saved["test_score"] == pytest.approx(best, abs=0.015)
    np.testing.assert_allclose(jk.load("m.jk").predict_proba(table)[:, 1], chances, atol=0.1)


def line(n_rows):
    x, noise = np.random.default_rng(0).normal(size=(2, n_rows))
    return pd.DataFrame({"x": x, "target": x + noise / 10})


def test_a_code_for_a_gap_is_trained_on_scored_and_named(run):
    table = line(240)
    table.loc[::12, "target"] = -200
    table.to_csv("t.csv", index=False)
    result = run("tune", "t.csv", "--test", "t.csv", "-o", "m.jk", "--json")
    assert "'target' is -200 in 20 rows" in result.json["notes"][2]
    # A model without those rows has a mean of 0, and an R² of -0.09.
    assert predictions(run, table).mean() == pytest.approx(table.target.mean(), abs=4)
    assert result.json["test_score"] > -0.02


def test_a_lone_target_is_left_out_of_the_model_and_its_score(run):
    table = line(60)
    table.loc[16, "target"] = 1e5
    table.to_csv("t.csv", index=False)
    result = run("tune", "t.csv", "--max-time", 0, "-o", "m.jk", "--json")
    assert result.err.count("Left out the target 100000, at line 18.") == 1
    assert "The scores leave out the target 100000" in result.err
    assert (result.json["scores"]["rows"], "Warning" in result.err) == (59, False)
    assert result.json["held_out_score"] > 0.9
    assert result.json["scores"]["guess"]["rmse"] < 2
    assert result.out.count("Left out the target") == 1
    scored = run("predict", "m.jk", "t.csv", "--score")
    assert "100000 at line 18 outweighs all other scored rows" in scored.err
    assert "Without it, R² is 0.9" in scored.err


@pytest.mark.parametrize("option", ["--time", "--group"])
def test_dates_or_groups_that_do_not_matter_leave_the_model_as_good(run, option):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(2400, 2)), columns=list("ab"))
    table["label"] = random.random(2400) < expit(1.2 * table.a - 2)
    keys = pd.date_range("2020", periods=400) if option == "--time" else np.arange(400) % 40
    table[:400].assign(key=keys).to_csv("t.csv", index=False)
    found = run(
        "tune", "t.csv", option, "key", "--drop", "key", "--no-estimate", "-o", "m.jk", "--json"
    )
    assert "KernelLogistic" in found.json["machines"]
    new = table[400:]
    area = roc_auc_score(new.label, jk.load("m.jk").decision_function(new))
    assert area > roc_auc_score(new.label, new.a) - 0.04


def test_the_estimator_is_given_the_files_groups_beside_folds_in_time(run, monkeypatch):
    fit, seen = jk.AutoRegressor.fit, {}

    def spy(self, X, y, **more):
        seen.update(more, cv=self.cv)
        return fit(self, X, y, **more)

    monkeypatch.setattr(jk.AutoRegressor, "fit", spy)
    # Each row has a copy in another group.
    table = pd.concat([line(30)] * 2).assign(day=pd.date_range("2020", periods=60))
    table.assign(shop=np.arange(60) % 12).to_csv("t.csv", index=False)
    run("tune", "t.csv", "--group", "shop", "--drop", "day", "--no-estimate", "--max-time", 0)
    assert list(pd.factorize(seen["groups"])[0]) == list(np.arange(60) % 12)
    assert len(seen["cv"]) > 1
    assert all(train.max() < held.min() for train, held in seen["cv"])


def test_a_files_dates_give_their_weekday(run):
    days = pd.date_range("2021-01-13", periods=200)
    sales = 3.0 * (days.day_of_week > 4) + np.random.default_rng(0).normal(size=200) / 10
    table = pd.DataFrame({"day": days.strftime("%d/%m/%Y"), "sales": sales})
    table[:160].to_csv("t.csv", index=False)
    table[160:].to_csv("u.csv", index=False)
    assert run("tune", "t.csv", "--test", "u.csv", "-o", "m.jk", "--json").json["test_score"] > 0.9
    found = predictions(run, table[160:])
    assert r2_score(sales[160:], found) > 0.9
    for rows in (table[160:], pd.DataFrame({"day": days[160:]})):
        np.testing.assert_allclose(jk.load("m.jk").predict(rows), found, atol=1e-9)


def test_parquet_gives_the_model_of_its_frame(run):
    random = np.random.default_rng(0)
    ranks = random.choice([0, 1, 2, 4], 80)
    grades = pd.Categorical.from_codes(ranks, ["poor", "fair", "good", "fine", "best"], True)
    hours = pd.to_timedelta(random.integers(0, 8000, 80), "h")
    table = pd.DataFrame({"grade": grades, "at": pd.Timestamp("2021", tz="Europe/Berlin") + hours})
    y = 10 * ranks + random.normal(size=80)
    table.assign(y=y).to_parquet("t.parquet")
    run("tune", "t.parquet", "--no-estimate", "-o", "m.jk")
    encoder = clone(jk.load("m.jk").encoder_).fit(table, y)
    np.testing.assert_allclose(jk.load("m.jk").encoder_.transform(table), encoder.transform(table))
    good, fine, best = predictions(run, table.iloc[[0] * 3].assign(grade=["good", "fine", "best"]))
    assert good + 2 < fine < best - 2


def test_each_sentence_on_the_columns_is_said_once(run):
    table = line(40).assign(colour=["red", "blue"] * 19 + ["red", "pink"])
    table.assign(remark=[f"item {k}" for k in range(40)]).to_csv("t.csv", index=False)
    result = run("tune", "t.csv", "--keep", "remark", "--max-time", 0, "-o", "m.jk", "--json")
    assert result.err.count("Most values of 'remark'") == result.out.count("Most values of") == 1
    table[:3].assign(colour="Red", remark="new").to_csv("u.csv", index=False)
    predicted = run("predict", "m.jk", "u.csv")
    tested = run("tune", "t.csv", "--test", "u.csv", "--max-time", 0)
    assert predicted.err.count("'Red' in 3 rows") == tested.err.count("'Red' in 3 rows") == 1
    assert "pink" not in result.err
    assert "Warning" not in result.err + predicted.err + tested.err


def test_a_column_that_is_kept_reaches_the_model(run):
    line(40).assign(customer_id=np.arange(40), target=np.sin(np.arange(40) / 6)).to_csv(
        "t.csv", index=False
    )
    result = run("tune", "t.csv", "--keep", "customer_id", "--no-estimate", "--json")
    assert result.json["relevance"]["customer_id"] > 0.9
    assert "Left out" not in result.err


def test_only_one_svm_limits_the_categories(run):
    shops = [f"shop {k}" for k in range(1001)] * 2
    pd.DataFrame({"shop": shops, "y": np.tile(line(1001).x, 2)}).to_csv("t.csv", index=False)
    assert "'shop' has 1,001 categories, and one SVM" in run("fit", "t.csv").err
    found = run("tune", "t.csv", "--test", "t.csv", "--max-time", 0, "--json").json
    assert found["test_score"] > 0.9
    assert "untuned" not in found["scores"]


def test_a_wide_sparse_file_gets_the_automatic_model(run):
    y = np.arange(80) % 2
    noise = scipy.sparse.random_array((80, 19_999), density=2e-4, rng=np.random.default_rng(0))
    X = scipy.sparse.hstack([scipy.sparse.csr_array(y[:, None] * 2.0), noise], format="csr")
    dump_svmlight_file(X, y, "t.txt", zero_based=False)
    found = run(
        "tune", "t.txt", "--test", "t.txt", "-o", "m.jk", "--report", "r.html", "--json"
    ).json
    assert (found["estimator"], found["test_score"]) == ("AutoClassifier", 1)
    assert next(iter(found["relevance"])) == "x1"
    assert run("predict", "m.jk", "t.txt").out.split() == list(map(str, y))
