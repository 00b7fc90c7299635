"""Scores that do not flatter, output that lines up, and a model that is never lost."""

import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.datasets import dump_svmlight_file
from sklearn.pipeline import make_pipeline

import jaxkern as jk
from jaxkern.cli import learning, train
from jaxkern.cli.splits import Examples
from jaxkern.io.preprocess import Preprocessor

pytestmark = pytest.mark.usefixtures("quick_compilation", "in_a_folder")


def noise(n_rows=120):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(n_rows, 3)), columns=list("abc"))


def test_noise_with_an_index_scores_as_noise(run):
    table = noise().assign(label=np.repeat(["u", "v"], 60)).drop(7)
    table.to_csv("t.csv")
    table.to_csv("clean.csv", index=False)
    scores = [run("fit", name, "--json").json["scores"] for name in ("t.csv", "clean.csv")]
    assert scores[0] == scores[1]
    assert run("fit", "t.csv", "--keep", "1", "--json").json["held_out_score"] > 0.9


@pytest.mark.parametrize("name", ["t.csv", "t.txt", "t.npz"])
def test_copied_noise_scores_as_noise(run, name):
    X, y = np.tile(noise(), (2, 1)), np.tile(np.random.default_rng(1).integers(0, 2, 120), 2)
    pd.DataFrame(X).assign(y=y).to_csv("t.csv")
    dump_svmlight_file(X, y, "t.txt")
    np.savez("t.npz", X=X, y=y)
    memorising = "--kernel", "Gaussian(0.1)", "-C", 100
    assert run("fit", name, *memorising, "--json").json["held_out_score"] < 0.62


def test_random_walks_do_not_predict_each_other(run):
    months = pd.period_range("2000-01", periods=120, freq="M")
    noise().cumsum().set_axis(months).to_csv("t.csv", index_label="month")
    found = run("tune", "t.csv", "-o", "m.jk", "--json").json
    assert found["held_out_score"] < 0.1
    assert (found["time"], found["scores"]["rows"]) == ("month", 24)
    assert "the latest by 'month'" in run("show", "m.jk").out
    assert run("fit", "t.csv", "--no-time", "--json").json["held_out_score"] > 0.6


def test_a_patient_stays_on_one_side(run):
    patients = noise(30).assign(label=["u", "v"] * 15, patient=range(30)).iloc[np.arange(120) % 30]
    visits = patients.assign(a=patients.a + noise().a.to_numpy() / 100)
    visits.to_csv("t.csv", index=False)
    memorising = "fit", "t.csv", "--kernel", "Gaussian(0.1)", "--json"
    assert run(*memorising, "--drop", "patient").json["held_out_score"] > 0.9
    found = run(*memorising, "--group", "patient").json
    assert found["held_out_score"] < 0.65
    assert found["columns"] == list("abc")
    assert run("tune", "t.csv", "--group", "patient", "--json").json["held_out_score"] < 0.75


@pytest.mark.parametrize("seed", range(9))
def test_no_fold_shares_a_group_or_looks_back(seed):
    random = np.random.default_rng(seed)
    times = random.integers(0, 30, 200).astype(float) if seed % 3 else None
    groups = random.integers(0, 25, 200) if seed % 3 != 1 else None
    X, y = random.normal(size=(200, 2)), random.integers(0, 2, 200)
    rows = Examples(X, y, np.arange(200), times, groups)
    outer = [map(np.flatnonzero, split) for split in rows.for_scores()]
    assert len(rows.for_tuning(4)) == 4
    for fitted, held in [*outer, *rows.for_tuning(4)]:
        assert times is None or times[fitted].max() < times[held].min()
        assert groups is None or not set(groups[fitted]) & set(groups[held])


def test_a_class_that_only_comes_last_is_still_learned(run):
    days = pd.date_range("2020", periods=60)
    noise(60).assign(day=days, label=["u"] * 54 + ["v"] * 6).to_csv("t.csv", index=False)
    result = run("tune", "t.csv", "-o", "m.jk", "--json")
    assert "scores" not in result.json
    assert "ignores time" in result.err


def test_predictions_line_up_with_the_input(run):
    Path("t.csv").write_text("v,w,y\n" + "1,2,low\n50,4,high\n2,3,low\n" * 2)
    Path("new.csv").write_text("v,w\n1,2\n,\n50,4\n")
    run("fit", "t.csv", "-C", 100, "-o", "m.jk")
    result = run("predict", "m.jk", "new.csv")
    assert result.out == "low\n\nhigh\n"
    assert "1 row without data, the first at line 3" in result.err
    found = run("predict", "m.jk", "new.csv", "--json").json
    assert found == {"predictions": ["low", None, "high"], "lines": [2, 3, 4]}
    Path("test.csv").write_text("v,w,y\n1,2,low.\n50,4,high.\n")
    result = run("predict", "m.jk", "test.csv", "--score")
    assert result.status == 1
    assert "'high.', 'low.', but training had 'high', 'low'" in result.err


COLUMNS = {
    "postcodes": ["00501", "02134", "10001", "99950"],
    "codes with gaps": ["007", "", "010", "NA"],
    "decimals as categories": ["0.50", "1.50", "none", "none"],
    "flags": ["1", "NA", "1", "NA"],
    "spaces and question marks": [" red", "?", "red ", "blue"],
    "dates": ["2020-01-05", "2021-06-01", "2020-02-01", "2021-08-09"],
    "dates with the day first": ["13/01/2020", "01/06/2021", "01/02/2020", "09/08/2021"],
    "months": ["2020-01", "2021-06", "2020-02", "2021-08"],
    "thousands": ["1,000.5", "9,000.5", "-", "8,000.5"],
    "regions": ["NA", "EU", "None", "AS"],
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_loaded_model_predicts_as_the_command_does(run, kind):
    table = noise(40)[["a"]].assign(x=COLUMNS[kind] * 10, y=[1.5, 5.5, 2.5, 7.5] * 10)
    table.to_csv("t.csv", index=False)
    assert run("fit", "t.csv", "--no-estimate", "-o", "m.jk", "--json").json["columns"] == [
        "a",
        "x",
    ]
    expected = run("predict", "m.jk", "t.csv", "--json").json["predictions"]
    jk.save(jk.load("m.jk"), "again.jk")
    assert run("predict", "again.jk", "t.csv", "--json").json["predictions"] == expected
    frames = [pd.read_csv("t.csv"), pd.read_csv("t.csv", dtype=str, keep_default_na=False)]
    if kind == "dates":
        days = pd.to_datetime(table.x)
        frames += [
            table.assign(x=x) for x in (days, days.dt.date, (days - pd.Timestamp(0)).dt.days)
        ]
    for model in map(jk.load, ("m.jk", "again.jk")):
        if kind == "regions":
            with pytest.raises(ValueError, match=r"'x' has a missing.*keep_default_na=False"):
                model.predict(frames[0])
        for frame in frames[kind == "regions" :]:
            np.testing.assert_allclose(model.predict(frame), expected, atol=1e-9)


def test_codes_that_pandas_has_merged_are_an_error(run):
    noise(40).assign(x=["007", "7"] * 20, y=["u", "v"] * 20).to_csv("t.csv", index=False)
    run("fit", "t.csv", "--no-estimate", "-o", "m.jk")
    with pytest.raises(ValueError, match="'x' has the number 7, and training had '007', '7'"):
        jk.load("m.jk").predict(pd.read_csv("t.csv"))


def test_a_frame_with_dates_is_fitted_as_its_file_is(run):
    days = pd.to_datetime(np.random.default_rng(0).integers(9000, 9900, 40), unit="D")
    table = noise(40).assign(day=days, zip=["00501", "10001"] * 20, y=days.year > 1995)
    table.to_csv("t.csv", index=False)
    run("fit", "t.csv", "--no-estimate", "-o", "m.jk")
    with sklearn.config_context(transform_output="pandas"):
        model = make_pipeline(Preprocessor(), jk.SVC(kernel=jk.Gaussian()))
        found = model.fit(table.drop(columns="y"), table.y).decision_function(table)
    np.testing.assert_allclose(found, jk.load("m.jk").decision_function(table), atol=1e-9)


@pytest.fixture
def easy(in_a_folder):
    noise(60).assign(y=noise(60).a > 0).to_csv("t.csv", index=False)


@pytest.mark.usefixtures("easy")
def test_the_model_is_saved_before_it_is_scored(run, monkeypatch):
    def killed(self, left_out):
        raise SystemExit

    monkeypatch.setattr(learning.Learner, "_estimate", killed)
    with pytest.raises(SystemExit):
        run("tune", "t.csv", "-o", "m.jk")
    assert run("predict", "m.jk", "t.csv", "--score", "--json").json["test_score"] > 0.9
    assert "Kernel" in run("show", "m.jk").out


@pytest.mark.usefixtures("easy")
def test_the_model_survives_a_failed_rename(run, monkeypatch):
    def held_open(self, target):
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "replace", held_open)
    result = run("fit", "t.csv", "-o", "m.jk")
    [kept] = Path().glob("m-*.jk")
    assert (result.status, kept.name in result.err) == (1, True)
    assert len(jk.load(kept).predict(pd.read_csv("t.csv"))) == 60


@pytest.mark.usefixtures("easy")
def test_a_search_resumes_from_its_checkpoint(run, monkeypatch):
    command = "tune", "t.csv", "--kernel", "rbf", "--no-estimate", "--checkpoint", "c.npz", "--json"
    first = run(*command).json
    monkeypatch.setattr("jaxkern.tuning.held_out.HeldOut.gradients", None)
    assert run(*command).json["tuning"] == first["tuning"]
    assert "would overwrite" in run("tune", "t.csv", "--checkpoint", "t.csv").err


@pytest.mark.usefixtures("easy")
def test_output_to_an_open_file_is_appended(run):
    run("fit", "t.csv", "--no-estimate", "-o", "m.jk")
    Path("log").write_text("before\n")
    with open("log", "ab") as log:
        Path("stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        run("predict", "m.jk", "t.csv", "-o", "stdout")
    assert Path("log").read_text() == "before\n" + run("predict", "m.jk", "t.csv").out


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), 1),
        (KeyboardInterrupt, 130),
    ],
)
def test_no_memory_or_another_ctrl_c_gives_no_traceback(run, monkeypatch, error, status):
    def fail(job):
        raise error

    monkeypatch.setattr(train, "run", fail)
    result = run("tune", "t.csv")
    assert (result.status, len(result.err.splitlines())) == (status, 1)


def libsvm_labels(recipe):
    """What the printed commands predict for t.txt."""
    commands = [line.replace("FILE", "t.txt") for line in recipe.splitlines() if line[:2] == "  "]
    subprocess.run(" && ".join(commands), shell=True, check=True, stdout=subprocess.DEVNULL)
    rows = Path("predictions").read_text().splitlines()
    return [row.split()[0] for row in rows if not row.startswith("labels")]


needs_libsvm = pytest.mark.skipif(not shutil.which("svm-predict"), reason="needs libsvm-tools")


@needs_libsvm
@pytest.mark.parametrize("kernel", ["Gaussian(300)", "Gaussian([300, 2])"])
def test_an_export_keeps_the_digits_of_a_time_stamp(run, kernel):
    X = noise()[["a", "b"]].to_numpy() * [1000, 1] + [1.7e9, 0]
    dump_svmlight_file(X, 1 * (X[:, 0] > 1.7e9), "t.txt", zero_based=False)
    run("fit", "t.txt", "--no-scale", "--kernel", kernel, "--no-estimate", "-o", "m.jk")
    recipe = run("export", "m.jk", "-o", "m").out
    if "--data" in recipe:
        recipe = run("export", "m.jk", "-o", "m", "--data", "t.txt").out
    assert libsvm_labels(recipe) == run("predict", "m.jk", "t.txt").out.split()


@needs_libsvm
def test_an_export_with_probabilities_keeps_long_labels_apart(run):
    X = noise().to_numpy()
    dump_svmlight_file(X, 1000001 + X.argmax(axis=1), "t.txt", zero_based=False)
    run("fit", "t.txt", "--probability", "--no-estimate", "-o", "m.jk")
    recipe = run("export", "m.jk", "-o", "m").out
    assert "2 = '1000003'" in recipe
    assert np.mean(np.array(libsvm_labels(recipe), int) == X.argmax(axis=1)) > 0.9


def test_an_export_says_that_it_breaks_no_ties(run):
    X = noise().to_numpy()
    jk.save(jk.SVC(break_ties=True).fit(X, X.argmax(axis=1)), "m.jk")
    assert "no break_ties" in run("export", "m.jk", "-o", "m").err


def test_a_pure_model_is_shown_by_its_kernel(run):
    X = noise().to_numpy()
    jk.save(jk.fit_ridge(jk.Gaussian(2.0), X, X[:, 0]), "m.jk")
    assert run("show", "m.jk", "--json").json["kernel"].startswith("Gaussian(")


def test_one_scored_class_gives_no_warning(run):
    X = noise().to_numpy()
    jk.save(jk.SVC().fit(X, y := X[:, 0] > 0), "m.jk")
    np.savez("t.npz", X=X[[X[:, 0].argmax()]], y=y[y][:1])
    found = run("predict", "m.jk", "t.npz", "--score", "--json")
    assert (found.json["scores"]["confusion"], found.err) == ([[1]], "")
