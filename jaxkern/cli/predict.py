"""The command `predict`."""

import csv
import io
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxkern.cli import files, report, terminal
from jaxkern.cli.display import print_report
from jaxkern.cli.options import Dialect
from jaxkern.cli.scores import Predictions
from jaxkern.io.atomic import write_atomically
from jaxkern.tables.column_reader import UnknownCategoryWarning
from jaxkern.tables.names import count

# A spreadsheet runs a cell that starts like this, unless it is a number.
_FORMULA = re.compile(r"(?![+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?\Z)(\s*[=+@-]|[\t\r])")


def run(
    path: Path,
    file: Path,
    dialect: Dialect,
    output: Path | None,
    *,
    probabilities: bool,
    score: bool,
    json: bool,
) -> None:
    if score and (output or probabilities):
        raise ValueError("--score prints scores and no predictions. Use it alone, or with --json.")
    files.check_outputs([output], [path, file])
    model, schema = files.open_model(path)
    if probabilities and not hasattr(model, "predict_proba"):
        raise ValueError(f"{path} has no probabilities. Train a classifier with --probability.")
    data = files.later_data(file, schema, dialect, labelled=score)
    X = files.as_given(model, data.X)
    terminal.say_of(file, files.preprocessing_notes(model, X))
    # The notes have named the new categories.
    with warnings.catch_warnings(action="ignore", category=UnknownCategoryWarning):
        predicted = model.predict(X)
        by_class = model.predict_proba(X).T if probabilities else []
    if data.y is not None:
        scored = Predictions(data.y, {"model": predicted}, data.weights, data.lines, "test")
        terminal.say_of(file, report.lone_target_notes(scored, schema.classes))
        found = report.plain(report.of_predictions(scored, schema.classes))
        print_report(found, json)
        return
    chances: dict[str, Any] = {}
    if probabilities:
        columns = dict(zip(map(str, model.classes_), by_class, strict=True))
        chances = {label: columns[label] for label in schema.classes}
    lines = np.sort(np.append(data.lines, data.empty_lines).astype(int))
    if data.empty_lines:
        terminal.say(
            f"{file}: {count(len(data.empty_lines), 'row')} without data, the first at line "
            f"{data.empty_lines[0]}, got no prediction."
        )

    def lined_up(values: np.ndarray) -> list[Any]:
        """None stands for an empty row, so that the output lines up with the input."""
        by_line = dict(zip(data.lines.tolist(), values, strict=True))
        return [by_line.get(line) for line in lines.tolist()]

    predicted, chances = lined_up(predicted), {c: lined_up(each) for c, each in chances.items()}
    if json:
        found = {"predictions": predicted, "lines": lines}
        text = report.as_json(found | ({"probabilities": chances} if chances else {}))
    elif chances or (output and output.suffix.lower() == ".csv"):
        text = _table(lines, predicted, chances)
    else:
        text = "".join(terminal.printable(_joined(each)) + "\n" for each in predicted)
    if output:
        write_atomically(output, text.encode())
    else:
        terminal.write(text)


def _table(lines: np.ndarray, predicted: list[Any], chances: dict[str, list[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["line", "prediction", *(f"p({terminal.printable(c)})" for c in chances)])
    cells = (_as_text(terminal.printable(_joined(each))) for each in predicted)
    writer.writerows(
        zip(lines, cells, *(map(_joined, each) for each in chances.values()), strict=True)
    )
    return text.getvalue()


def _joined(prediction: Any) -> str:
    """One row's prediction as text. A model from Python may predict several targets."""
    if prediction is None:
        return ""
    return " ".join(map(str, prediction)) if np.ndim(prediction) else str(prediction)


def _as_text(cell: str) -> str:
    """The cell, with a leading apostrophe if a spreadsheet would run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
