"""The command `export`.

Each format is a function such as `_for_libsvm`, from a model to its `Exported` files, and `run`
picks one. The mathematics of a format goes in a module of `saving/`, and reads `expansion()`.
"""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sklearn.base import BaseEstimator

from jaxkern.cli import files, report, terminal
from jaxkern.cli.options import Dialect
from jaxkern.io.atomic import write_atomically
from jaxkern.io.dataset import read_like
from jaxkern.saving.libsvm import Export
from jaxkern.tables.schema import Dataset, Schema


class Exported(NamedTuple):
    """A model in another program's format.

    Attributes:
        contents: What to write to each file.
        facts: What `--json` prints.
        advice: The lines that are printed otherwise, on how to use the files.
    """

    contents: dict[Path, bytes]
    facts: report.Report
    advice: list[str]


def run(path: Path, output: Path, table: Path | None, dialect: Dialect, json: bool) -> None:
    model, schema = files.open_model(path)
    data = _rows(table, model, schema, dialect) if table else None
    exported = _for_libsvm(model, schema, data, output)
    files.check_outputs(list(exported.contents), [path, table])
    for file, content in exported.contents.items():
        write_atomically(file, content)
    if json:
        terminal.write(report.as_json(exported.facts))
    else:
        lines = [f"Wrote {', '.join(map(str, exported.contents))}.", *exported.advice]
        terminal.write("".join(terminal.printable(line) + "\n" for line in lines))


def _rows(table: Path, model: BaseEstimator, schema: Schema, dialect: Dialect) -> Dataset:
    """Every row of a file as the model takes it, with its target if each has one."""
    data = files.later_data(table, schema, dialect, labelled=False)
    try:
        labelled = read_like(table, replace(schema, weight=""), labelled=True, **vars(dialect))
    except ValueError:
        labelled = None
    if labelled and len(labelled.lines) == len(data.lines):
        data = labelled
    else:
        terminal.say(f"{table}: Not every row has a target, so all are written with the label 0.")
    X = files.as_given(model, data.X)
    terminal.say_of(table, files.preprocessing_notes(model, X))
    return replace(data, X=X)


def _for_libsvm(
    model: BaseEstimator, schema: Schema, data: Dataset | None, output: Path
) -> Exported:
    """A model for `svm-predict`, its scaling for `svm-scale`, and any rows, already scaled."""
    export = Export(model)
    ranges, rows = (output.parent / f"{output.name}.{suffix}" for suffix in ("range", "data"))
    contents = {output: export.model().encode(), ranges: export.ranges().encode()}
    if data:
        contents[rows] = export.rows(data.X, data.y).encode()
    facts = {"model": output, "range": ranges, "data": data and rows, "labels": export.labels}
    lines = []
    if any(label != str(number) for label, number in export.labels.items()):
        codes = ", ".join(f"{number} = {label!r}" for label, number in export.labels.items())
        lines.append(f"LIBSVM's labels are: {codes}.")
    name, scaling, scaled = (shlex.quote(str(file)) for file in (output, ranges, rows))
    predict = "svm-predict -b 1" if export.calibrated else "svm-predict"
    if data:
        lines += ["Predict with:", f"  {predict} {scaled} {name} predictions"]
    elif export.needs_encoding or schema.columns or schema.first_index != 1:
        lines.append("Add --data FILE to write a file's rows as this model takes them.")
    elif not export.scales:
        lines += ["Predict with:", f"  {predict} FILE {name} predictions"]
    elif export.needs_digits:
        lines.append("Add --data FILE to scale a file's rows. svm-scale would keep too few digits.")
    else:
        lines += ["Predict with:", f"  svm-scale -r {scaling} FILE > scaled"]
        lines.append(f"  {predict} scaled {name} predictions")
    return Exported(contents, facts, lines)
