import base64
import csv
import io
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import jaxkern as jk
from jaxkern.cli import design, learning
from jaxkern.cli.scores import scores
from jaxkern.cli.terminal import printable
from jaxkern.kernels.parse import in_short
from tests.cli.conftest import LABELS, SIZE
from tests.saving.fixtures import generate

pytestmark = pytest.mark.usefixtures("quick_compilation")
FIRST = Path(generate.__file__).parent / "0.1.0"


def test_tune_reports_the_test_files_score(tuned, model, table):
    report, expected = tuned.json, jk.load(model).score(table[60:], table["Kind"][60:])
    assert report["test_score"] == expected > 0.85
    assert report["scores"]["guess"]["accuracy"] < 0.6
    assert list(report["relevance"]) == [SIZE, "colour"]
    assert jk.load(model)[-1].shape_fit_ == (60, 3)
    assert repr(jk.parse(report["kernel"])) == repr(jk.load(model)[-1].kernel_)
    assert "The task is classification" in tuned.err
    assert "Left out 'customer_id'" in tuned.err


def test_probabilities_are_written_to_the_last_digit(run, model, folder, table):
    result, loaded = run("predict", model, folder / "test.csv", "--probabilities"), jk.load(model)
    found = pd.read_csv(io.StringIO(result.out), dtype=object)
    columns = [f"p({printable(label)})" for label in loaded.classes_]
    np.testing.assert_array_equal(found[columns].map(float), loaded.predict_proba(table[60:]))


def test_predict_matches_columns_by_name(run, model, tmp_path):
    path = tmp_path / "new.csv"
    path.write_text(f"extra,COLOUR,{SIZE}\n1,red,20\n2,red,150\n3,blue,290\n4,green,\n")
    result = run("predict", model, path)
    assert result.out.splitlines()[:3] == ["007", "=1+1", r"<b>\x1b[2J"]
    assert len(result.out.splitlines()) == 4
    assert "'green' in 1 row" in result.err
    assert "Filled 1 missing number" in result.err
    assert run("predict", model, path, "--json").json["predictions"][:3] == LABELS
    run("predict", model, path, "-o", tmp_path / "out.csv")
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows[:3] == [["line", "prediction"], ["2", "007"], ["3", "'=1+1"]]


def test_show_and_score_repeat_the_report(run, tuned, model, folder):
    assert run("show", model, "--json").json == tuned.json
    shown = run("show", model).out
    assert SIZE in shown
    assert "\x1b" not in shown
    assert f"{tuned.json['test_score']:.1%}" in shown
    scored = run("predict", model, folder / "test.csv", "--score", "--json").json
    assert scored["scores"]["model"] == tuned.json["scores"]["model"]


def test_the_page_stands_alone_and_keeps_text_as_text(model, folder):
    page = (folder / "r.html").read_text()
    assert "<script" not in page
    assert "<b>\\x1b" not in page
    assert "&lt;b&gt;" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 2
    drawings = [base64.b64decode(s.removeprefix("data:image/svg+xml;base64,")) for s in sources]
    assert SIZE in ElementTree.fromstring(drawings[0]).itertext()


@pytest.fixture
def noise(tmp_path):
    random = np.random.default_rng(1)
    table = pd.DataFrame(random.normal(size=(80, 3)), columns=list("abc"))
    table.assign(label=["no", "yes"] * 40).to_csv(tmp_path / "noise.csv", index=False)
    return tmp_path / "noise.csv"


def test_scores_come_from_rows_that_the_model_did_not_see(run, noise, tmp_path):
    memorising = "--kernel", "Gaussian(0.05)", "-C", 100, "-o", tmp_path / "m.jk"
    report = run("fit", noise, *memorising, "--json").json
    assert run("predict", tmp_path / "m.jk", noise, "--score", "--json").json["test_score"] == 1
    assert report["held_out_score"] < 0.65
    assert (report["scores"]["rows"], report["C"]) == (80, 100)
    assert "test_score" not in report


@pytest.mark.parametrize(("enough", "searches", "scored"), [(32, [80, 64, 64], 32), (9, [64], 16)])
def test_tuning_sees_no_scored_row(enough, searches, scored, run, noise, tmp_path, monkeypatch):
    fit, seen = jk.GradientSearchCV.fit, []
    monkeypatch.setattr(learning, "_ENOUGH", enough)
    monkeypatch.setattr(
        jk.GradientSearchCV, "fit", lambda self, X, y: seen.append(len(X)) or fit(self, X, y)
    )
    report = run(
        "tune", noise, "-k", "rbf", "--max-time", 0, "-o", tmp_path / "m.jk", "--json"
    ).json
    assert (seen, report["scores"]["rows"]) == (searches, scored)
    assert report["scores"]["folds"] == scored // 16
    assert ("a fifth at a time" in run("show", tmp_path / "m.jk").out) == (scored > 16)
    assert report["tuning"]["stop_reason"] == "max_time"
    assert jk.load(tmp_path / "m.jk")[-1].shape_fit_ == (80, 3)


def test_ctrl_c_during_tuning_saves_the_best_model_so_far(run, noise, tmp_path, monkeypatch):
    def interrupt(step):
        raise KeyboardInterrupt

    monkeypatch.setattr(learning, "_reporter", lambda show: interrupt)
    report = run("tune", noise, "-k", "rbf", "-o", tmp_path / "m.jk", "--json").json
    assert report["tuning"]["stop_reason"] == "interrupted"
    assert "scores" not in report
    assert report["C"] == jk.load(tmp_path / "m.jk")[-1].C


def test_regression_does_not_depend_on_the_targets_units(run, tmp_path):
    found = []
    for unit in (1, 1e6):
        np.savez(tmp_path / "data.npz", X=generate.X, y=unit * (generate.VALUES + 0.123456789))
        found.append(run("fit", tmp_path / "data.npz", "--json").json["scores"]["model"])
    assert found[0]["r2"] == pytest.approx(found[1]["r2"], abs=0.01)
    assert found[0]["r2"] > 0.7
    assert found[1]["rmse"] == pytest.approx(1e6 * found[0]["rmse"], rel=0.01)


@pytest.mark.parametrize("name", ["svc", "search", "svr", "one_class"])
def test_a_model_from_python_predicts_from_a_file(name, run, tmp_path):
    rows = generate.cases()[name][1]
    named = isinstance(rows, pd.DataFrame)
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False, header=named)
    found = run("predict", FIRST / f"{name}.jk", tmp_path / "rows.csv", "--json").json
    assert found["predictions"] == jk.load(FIRST / f"{name}.jk").predict(rows).tolist()
    assert "Kernel" in run("show", FIRST / f"{name}.jk").out


def test_the_first_releases_file_still_shows_and_predicts(run, tmp_path):
    generate.TABLE.to_csv(tmp_path / "rows.csv", index=False)
    predicted = run("predict", FIRST / "command.jk", tmp_path / "rows.csv").out.split()
    assert predicted == jk.load(FIRST / "command.jk").predict(generate.TABLE).tolist()
    assert "30 rows held out from tuning" in run("show", FIRST / "command.jk").out


def test_check_gives_the_verdict_in_its_status(run, noise):
    assert run("check", noise, "--kernel", "rbf", "--json").json["psd"]
    result = run("check", noise, "--kernel", "Tanh(2)")
    assert (result.status, result.out.split()[0]) == (3, "Indefinite")


def test_export_writes_encoded_rows_with_their_labels(run, model, folder, table, tmp_path):
    found = run("export", model, "-o", tmp_path / "m", "--data", folder / "test.csv", "--json").json
    labels = [int(line.split()[0]) for line in Path(found["data"]).read_text().splitlines()]
    assert labels == [found["labels"][label] for label in table["Kind"][60:]]
    assert Path(found["model"]).read_text().startswith("svm_type c_svc\nkernel_type rbf\n")
    assert "--data" in run("export", model, "-o", tmp_path / "m").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune absent.csv -o old", "absent.csv: No such file"),
        ("tune TRAIN --target kinds -o old", "no column 'kinds'. Is it 'Kind'?"),
        ("tune TRAIN --kernel Gausian() -o old", "Did you mean Gaussian?"),
        ("tune TRAIN --kernel Linear().on(['weight']) -o old", "no column 'weight'"),
        ("tune TRAIN --kernel Periodic(period=7) -o old", "--no-scale"),
        ("tune TRAIN --kernel rbf --loss nothing -o old", "'log_loss'"),
        ("tune TRAIN --cv 1 -o old", "--cv"),
        ("tune TRAIN --tagret x -o old", "--target"),
        ("tune TRAIN --drop colour,nothing -o old", "no column 'nothing'"),
        ("tune TRAIN --test short.csv -o old", "short.csv: There is no column"),
        ("tune TRAIN -o nowhere/m.jk", "There is no folder"),
        ("tune TRAIN -o .", "is a folder"),
        ("tune old -o ./old", "would overwrite"),
        ("tune TRAIN -o new --report new", "would overwrite"),
        ("fit TRAIN -C -1 -o old", "C must be positive"),
        ("fit TRAIN --epsilon 1 -o old", "is for regression"),
        ("predict MODEL short.csv -o old", "no column 'colour'"),
        ("predict TRAIN MODEL -o old", "is not a jaxkern model"),
        ("predict svr.jk TRAIN --probabilities", "--probability"),
        ("predict pca.jk TRAIN", "does not predict"),
        ("show svc_own_code.jk", "jaxkern.load"),
        ("export svc_precomputed.jk -o old", "LIBSVM has no"),
        ("export MODEL -o old --data short.csv", "no column 'colour'"),
    ],
)
def test_bad_input_ends_in_one_line(arguments, message, run, model, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("old").write_text("kept")
    Path("short.csv").write_text(f"{SIZE},Kind\n1,007\n")
    known = {file.name: file for file in FIRST.iterdir()}
    known |= {"TRAIN": folder / "train.csv", "MODEL": model}
    result = run(*(known.get(word, word) for word in arguments.split()))
    assert result.status in (1, 2)
    assert result.out == ""
    assert result.err.splitlines()[-1].startswith("Error: ")
    assert message in result.err.splitlines()[-1]
    assert Path("old").read_text() == "kept"
    assert sorted(os.listdir()) == ["old", "short.csv"]


def test_a_kernels_columns_become_their_features_and_back():
    sources = ["age", "town", "town", "pay"]
    kernel = jk.parse("(Linear().on([1]) + Gaussian()).on(['pay', 'TOWN']) * Linear().on([-1])")
    bound = design.on_features(kernel, sources)
    assert repr(bound) == "(Linear().on([1, 2]) + Gaussian()).on([3, 1, 2]) * Linear().on([3])"
    assert repr(design.on_columns(bound, sources)) == (
        "(Linear().on(['town']) + Gaussian()).on(['pay', 'town']) * Linear().on(['pay'])"
    )
    long = jk.Gaussian(np.arange(1, 8) / 7) + jk.Linear(1 / 3).on(["0.123456"])
    assert in_short(repr(long)) == (
        "Gaussian(sigma=[7 values], per_feature=True) + Linear(c=0.3333).on(['0.123456'])"
    )


def test_scores_agree_with_scikit_learn():
    y, predicted = list("aaabbcdd"), list("abaabbae")
    expected = metrics.precision_recall_fscore_support(
        y, predicted, average="macro", zero_division=0
    )
    found = scores(np.array(y), np.array(predicted), ("a", "b", "c", "e", "f"))
    assert [found[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected[:3])
    assert found["accuracy"] == metrics.accuracy_score(y, predicted)


def test_f1_is_tuned_for_the_same_class_however_the_labels_are_spelled(run, tmp_path):
    X = np.random.default_rng(0).normal(size=(60, 3))
    found = []
    for negative, positive in [("0", "1"), ("-1", "+1")]:
        labels = np.where(X[:, 0] + X[:, 1] ** 2 > 1.5, positive, negative)
        pd.DataFrame(X, columns=list("abc")).assign(y=labels).to_csv(
            tmp_path / "t.csv", index=False
        )
        options = ("--target", "y", "--kernel", "rbf", "--loss", "f1", "--no-estimate", "--json")
        found.append(run("tune", tmp_path / "t.csv", *options).json["tuning"]["loss"])
    assert found[0] == pytest.approx(found[1])


def test_copied_rows_do_not_flatter_the_score(run, tmp_path):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=list("abc"))
    pd.concat([noise.assign(y=["u", "v"] * 30)] * 3).to_csv(tmp_path / "t.csv", index=False)
    found = run("tune", tmp_path / "t.csv", "--target", "y", "-o", tmp_path / "m.jk", "--json")
    assert found.json["held_out_score"] < 0.7
