import contextlib
import functools
import io
import json
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import jaxkern
from jaxkern.cli.app import main

# Names and labels that a terminal, a browser, a spreadsheet or matplotlib might act on.
SIZE, LABELS = "<script>$a^$[b]", ["007", "=1+1", "<b>\x1b[2J"]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture(scope="session")
def run():
    def no_cache():
        # The cache is a global setting of JAX. Every command must also work without it.
        raise PermissionError

    def command(*arguments):
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            patch.setattr(jaxkern, "enable_cache", no_cache)
            status = main(list(map(str, arguments)))
        return Result(status, out.getvalue(), err.getvalue())

    return command


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def table():
    """Three features, as in the saved fixtures, so that compiled programs are shared."""
    random = np.random.default_rng(0)
    size, colour = random.uniform(0, 300, 90).round(1), random.choice(["red", "blue"], 90)
    columns = {"customer_id": 1000 + 7 * np.arange(90), SIZE: size, "colour": colour}
    return pd.DataFrame(columns | {"Kind": np.array(LABELS)[(size // 100).astype(int)]})


@pytest.fixture(scope="session")
def folder(tmp_path_factory, table):
    folder = tmp_path_factory.mktemp("tuned")
    table[:60].to_csv(folder / "train.csv", sep=";", decimal=",", index=False)
    table[60:].to_csv(folder / "test.csv", index=False)
    return folder


@pytest.fixture
def tuned(run, folder):
    return _tune(run, folder)


# Once, but inside a test: a fixture of wider scope would miss its settings of JAX.
@functools.cache
def _tune(run, folder):
    files = "--test", folder / "test.csv", "-o", folder / "m.jk", "--report", folder / "r.html"
    model = "--kernel", "Gaussian()", "--probability"
    return run("tune", folder / "train.csv", "--target", "kind", *model, *files, "--json")


@pytest.fixture
def model(tuned, folder):
    assert tuned.status == 0, tuned.err
    return folder / "m.jk"
