"""A report in words and figures, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import NamedTuple

from rich.console import RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from jaxkern.cli import terminal
from jaxkern.cli.report import Report, as_json
from jaxkern.kernels.parse import in_short
from jaxkern.tables.names import count

_METRICS = {"accuracy": "Accuracy", "precision": "Precision", "recall": "Recall", "f1": "F1"}
_METRICS |= {"r2": "R²", "rmse": "RMSE", "mae": "MAE"}
_STOPS = {
    "converged": "converged",
    "max_iter": "stopped at the most evaluations",
    "max_time": "stopped by the time limit",
}
_MOST_CLASSES, _MOST_COLUMNS, _BAR = 30, 8, 24


class TextTable(NamedTuple):
    """Rows of text. The first cell of each is its name, and the others are figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    remark: str = ""


def facts(report: Report) -> list[tuple[str, str]]:
    """The lines that describe the data and the model, each as a heading and a text."""
    found = {}
    if "task" in report:
        classes = f", {len(report['classes'])} classes" if report["classes"] else ""
        found["Task"] = f"{report['task']} of {report['target']!r}{classes}"
        columns = len(report["columns"]) or report["features"]
        found["Data"] = f"{count(report['rows'], 'row')}, {count(columns, 'column')}"
        if report["features"] != columns:
            found["Data"] += f" as {count(report['features'], 'feature')}"
        if weight := report.get("weight"):
            found["Weights"] = f"{weight!r}, {amount(report['total_weight'])} in all"
    elif "estimator" in report:
        width = report["features"]
        found["Model"] = report["estimator"] + (f" of {count(width, 'feature')}" if width else "")
    if report.get("kernel"):
        found["Kernel"] = in_short(report["kernel"])
    if shares := report.get("machines"):
        found["Machines"] = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    for name in ("C", "nu", "epsilon", "alpha"):
        if isinstance(report.get(name), int | float):
            found[name] = _number(report[name])
    for name in ("support_vectors", "landmarks"):
        if name in report:
            found[name.replace("_", " ").capitalize()] = f"{report[name]:,}"
    if tuning := report.get("tuning"):
        stop = _STOPS.get(tuning["stop_reason"], "interrupted")
        found["Tuning"] = f"{count(tuning['evaluations'], 'evaluation')}, {stop}"
    if steps := report.get("steps"):
        found["Steps"] = " ".join(steps)
    return list(found.items())


def score_tables(report: Report) -> Iterator[TextTable]:
    if not (scores := report.get("scores")):
        return
    tuned, classes = "tuning" in report, scores.get("classes", [])
    names = {"model": "Tuned" if tuned else "Model", "untuned": "Untuned"}
    names["guess"] = "Commonest class" if classes else "The mean"
    metrics = [name for name in _METRICS if name in scores["model"]]
    rows = [
        [title, *(figure(metric, scores[name][metric]) for metric in metrics)]
        for name, title in names.items()
        if name in scores
    ]
    header, remark = ["", *(_METRICS[metric] for metric in metrics)], ""
    if classes:
        low, high = scores["interval"]
        remark = f"Accuracy is {low:.1%} to {high:.1%} with 95% confidence. "
        remark += "The others are means over the classes."
    yield TextTable(f"Scores on {scored_rows(report)}", header, rows, remark)
    if classes:
        rows = [
            [each["class"], *(figure(n, each[n]) for n in metrics[1:]), amount(each["rows"])]
            for each in classes[:_MOST_CLASSES]
        ]
        more = len(classes) - len(rows)
        remark = f"--json has the other {more}." if more else ""
        size = "Weight" if "weight" in scores else "Rows"
        yield TextTable("Classes", ["", "Precision", "Recall", "F1", size], rows, remark)


def scored_rows(report: Report) -> str:
    """A phrase for the rows that gave the scores, such as "30 test rows"."""
    scores = report["scores"]
    weight = f" (total weight {amount(scores['weight'])})" if "weight" in scores else ""
    if scores["source"] == "test":
        return count(scores["rows"], "test row") + weight
    origin = "tuning" if "tuning" in report else "training"
    if time := report.get("time"):
        how = f", the latest by {time!r}"
    else:
        how = ", a fifth at a time" if scores.get("folds", 1) > 1 else ""
    if group := report.get("group"):
        how += f", in whole groups by {group!r}"
    return f"{scores['rows']:,} rows{weight} held out from {origin}{how}"


def figure(metric: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    if metric in ("rmse", "mae"):
        return _number(value, "#")
    return f"{value:z.3f}" if metric == "r2" else f"{value:.1%}"


def amount(value: float) -> str:
    """A number of rows, or their weight."""
    return f"{value:,.0f}" if value % 1 == 0 and value < 1e12 else _number(value)


def print_report(report: Report, json: bool) -> None:
    if json:
        terminal.write(as_json(report))
    else:
        terminal.show(_for_terminal(report))


def _for_terminal(report: Report) -> Iterator[RenderableType]:
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(style="bold")
    grid.add_column(overflow="fold")
    for name, text in facts(report):
        grid.add_row(name, _text(text))
    if grid.rows:
        yield from (grid, "")
    for table in score_tables(report):
        drawn = RichTable(box=None, pad_edge=False, header_style="dim")
        for position, name in enumerate(table.header):
            drawn.add_column(name, justify="right" if position else "left", overflow="fold")
        for row in table.rows:
            drawn.add_row(*map(_text, row))
        yield from (Text(table.title, "bold"), drawn)
        if table.remark:
            yield Text(table.remark, "dim")
        yield ""
    if shares := list(report.get("relevance", {}).items())[:_MOST_COLUMNS]:
        grid = RichTable.grid(padding=(0, 2))
        for justify in ("left", "right", "left"):
            grid.add_column(justify=justify, overflow="fold")  # type: ignore[arg-type]
        for name, share in shares:
            bar = Text("#" * round(_BAR * share / (shares[0][1] or 1)), "cyan")
            grid.add_row(_text(name), f"{share:.1%}", bar)
        yield from (Text("Most relevant columns", "bold"), grid)


def _number(value: float, style: str = "") -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e12 else f"{value:{style}.4g}"


def _text(text: str) -> Text:
    return Text(terminal.printable(text))
