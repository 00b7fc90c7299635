"""`tune` without a kernel."""

import numpy as np
import pandas as pd
import pytest

import jaxkern as jk
from jaxkern.cli import learning
from tests.cli.conftest import LABELS, SIZE

pytestmark = pytest.mark.usefixtures("quick_compilation")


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
        jk.AutoClassifier, "fit", lambda self, X, y: seen.append(len(X)) or fit(self, X, y)
    )
    report = run("tune", folder / "train.csv", "--target", "kind", "--max-time", 0, "--json").json
    assert (seen, report["scores"]["rows"]) == ([60, 48], 12)


def test_an_option_of_one_svm_chooses_one(run, folder):
    options = "--target", "kind", "--loss", "accuracy", "--no-estimate", "--json"
    result = run("tune", folder / "train.csv", *options)
    assert result.json["estimator"] == "SVC"
    assert "With --loss, one SVM is tuned" in result.err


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
