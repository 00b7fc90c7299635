"""The command `export`."""

import shlex
from dataclasses import replace
from pathlib import Path

from jaxkern.cli import files, terminal
from jaxkern.cli.options import Dialect
from jaxkern.io.atomic import write_atomically
from jaxkern.io.dataset import read_like
from jaxkern.saving.libsvm import Export
from jaxkern.tables.schema import Dataset, Schema


def run(path: Path, output: Path, table: Path | None, dialect: Dialect, json: bool) -> None:
    ranges, rows = (output.parent / f"{output.name}.{suffix}" for suffix in ("range", "data"))
    files.check_outputs([output, ranges, table and rows], [path, table])
    (model, *_), schema = files.open_model(path)
    export = Export(model)
    # Every text is made before any file is touched.
    texts = {output: export.model(), ranges: export.ranges()}
    if table:
        data = _rows(table, schema, dialect)
        X = files.as_given(model, data.X)
        terminal.say(*(f"{table}: {note}" for note in files.preprocessing_notes(model, X)))
        texts[rows] = export.rows(X, data.y)
    for file, text in texts.items():
        write_atomically(file, text.encode())
    if json:
        written = {"model": output, "range": ranges, "data": table and rows}
        terminal.write(terminal.as_json(written | {"labels": export.labels}))
        return
    lines = [f"Wrote {', '.join(map(str, texts))}."]
    if any(label != str(number) for label, number in export.labels.items()):
        codes = ", ".join(f"{number} = {label!r}" for label, number in export.labels.items())
        lines.append(f"LIBSVM's labels are: {codes}.")
    name, scaling, scaled = (shlex.quote(str(file)) for file in (output, ranges, rows))
    predict = "svm-predict" + " -b 1" * hasattr(model, "predict_proba")
    if table:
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
    terminal.write("".join(terminal.printable(line) + "\n" for line in lines))


def _rows(table: Path, schema: Schema, dialect: Dialect) -> Dataset:
    """Every row, with its target if each has one."""
    data = files.later_data(table, schema, dialect, labelled=False)
    try:
        labelled = read_like(table, replace(schema, weight=""), labelled=True, **vars(dialect))
    except ValueError:
        labelled = None
    if labelled and len(labelled.lines) == len(data.lines):
        return labelled
    terminal.say(f"{table}: Not every row has a target, so all are written with the label 0.")
    return data
