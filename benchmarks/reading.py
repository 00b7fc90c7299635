"""The time to read a table, beside `pandas.read_csv`, and to refuse one under a cap on memory.

    python benchmarks/reading.py [--rows 100000]

A table has 20 columns and a target. The cap needs Linux.
"""

import argparse
import gzip
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from timing import describe_machine

from jaxkern.io.dataset import read_training

CAP = 3 * 2**30


def tables(n_rows):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(n_rows, 20))).add_prefix("c")
    labels = random.integers(0, 2, n_rows)
    yield "17 digits, two classes", X.assign(label=labels), {}
    yield "7 decimals, two classes", X.round(7).assign(label=labels), {}
    yield "7 decimals, a numeric target", X.assign(target=random.normal(size=n_rows)).round(7), {}
    yield "whole numbers", (1e5 * X).astype(int).assign(label=labels), {}
    yield "decimal commas", X.round(7).assign(label=labels), {"sep": ";", "decimal": ","}
    words = np.array(["red", "green", "blue"])[(X.iloc[:, :5] > 0).astype(int) + 1]
    mixed = X.round(7).assign(**dict(zip(X.columns[:5], words.T, strict=True)), label=labels)
    yield "five columns of text", mixed, {}
    yield "gaps in every column", X.round(7).mask(X > 2.5).assign(label=labels).iloc[:, ::-1], {}


def best_of_five(*works):
    """They take turns, so that all meet the same state of the machine."""
    times = np.zeros((5, len(works)))
    for row, column in np.ndindex(times.shape):
        began = time.perf_counter()
        works[column]()
        times[row, column] = time.perf_counter() - began
    return times.min(axis=0)


def speed(path, n_rows):
    for title, table, dialect in tables(n_rows):
        table.to_csv(path, index=False, **dialect)
        ours, theirs = best_of_five(
            partial(read_training, path), partial(pd.read_csv, path, **dialect)
        )
        print(f"{title}: {ours:.3f} s, pandas {theirs:.3f} s, {ours / theirs:.1f} times")
    times = []
    for count in (n_rows, 10 * n_rows):
        next(tables(count))[1].round(7).to_csv(path, index=False)
        times.extend(best_of_five(partial(read_training, path)))
    print(f"ten times the rows: {times[1]:.2f} s, {times[1] / times[0]:.1f} times as long")


def refusals(path):
    code = "import sys; from jaxkern.io.dataset import read_training; read_training(sys.argv[1])"
    for title, part, count in [
        ("2 GiB unpacked", b"1,2\n" * 2**18, 2048),
        ("one line of 400 MiB", b"1," * 2**19, 400),
        ("200 million cells", b"1,2\n" * 2**18, 400),
    ]:
        path.write_bytes(gzip.compress(part) * count)
        began = time.perf_counter()
        found = subprocess.run(
            [sys.executable, "-c", code, path],
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP)),
        )
        message = found.stderr.splitlines()[-1].rpartition(": ")[2]
        print(f"{title}: {time.perf_counter() - began:.1f} s with imports. {message}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000)
    n_rows = parser.parse_args().rows
    print(f"{describe_machine()}, pandas {pd.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        speed(Path(folder, "table.csv"), n_rows)
        refusals(Path(folder, "table.csv.gz"))
