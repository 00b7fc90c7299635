"""The report as one HTML page, which holds its figures and runs no script."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from html import escape
from importlib.resources import files

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxkern import plot
from jaxkern.cli import display
from jaxkern.cli.learning import Trained
from jaxkern.cli.report import Report
from jaxkern.cli.scores import Predictions
from jaxkern.cli.terminal import printable
from jaxkern.tables.schema import Dataset

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_POINTS = 5000


def page(report: Report, data: Dataset, trained: Trained, held_out: Predictions | None) -> str:
    title = _text(f"Predicting {report['target']} in {report['file']}")
    facts = "".join(
        f"<dt>{name}</dt><dd>{_text(text)}</dd>" for name, text in display.facts(report)
    )
    sections = [
        _section("Model", f"<dl>{facts}</dl>"),
        *(_section(table.title, _table(table)) for table in display.score_tables(report)),
        *_confusions(report),
        *_figures(report, data, trained, held_out),
    ]
    if report["notes"]:
        notes = "".join(f"<li>{_text(note)}</li>" for note in report["notes"])
        sections.append(_section("Notes on the data", f"<ul>{notes}</ul>", wide=True))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title>\n"
        f"<style>{files(__package__).joinpath('page.css').read_text('utf-8')}</style></head>\n"
        f"<body><header><p>jaxkern report</p><h1>{title}</h1>{_headline(report)}</header>\n"
        f"<main>{''.join(sections)}</main></body></html>\n"
    )


def _headline(report: Report) -> str:
    if "scores" not in report:
        return ""
    scores = report["scores"]
    metric, word = ("accuracy", "accuracy") if report["classes"] else ("r2", "R²")
    value = display.figure(metric, scores["model"][metric])
    return f'<p class="lead"><b>{value}</b> {word} on {display.scored_rows(report)}</p>'


def _table(table: display.TextTable, shades: np.ndarray | None = None) -> str:
    header = "".join(f'<th scope="col">{_text(name)}</th>' for name in table.header)
    rows = []
    for i, (name, *cells) in enumerate(table.rows):
        tints = [""] * len(cells) if shades is None else map(_tint, shades[i])
        figures = "".join(
            f"<td{t}>{_text(cell)}</td>" for t, cell in zip(tints, cells, strict=True)
        )
        rows.append(f'<tr><th scope="row">{_text(name)}</th>{figures}</tr>')
    remark = f'<p class="remark">{_text(table.remark)}</p>' if table.remark else ""
    return f'<div class="scroll"><table><tr>{header}</tr>{"".join(rows)}</table></div>{remark}'


def _tint(share: float) -> str:
    return f' style="background: rgb(42 111 176 / {0.45 * share:.2f})"'


def _confusions(report: Report) -> Iterator[str]:
    if counts := report.get("scores", {}).get("confusion"):
        labels = [each["class"] for each in report["scores"]["classes"]]
        rows = [
            [label, *map(display.amount, row)] for label, row in zip(labels, counts, strict=True)
        ]
        remark = "Each row is a true class, and each column a predicted one."
        totals = np.sum(counts, axis=1, keepdims=True)
        shades = counts / np.where(totals > 0, totals, 1)
        table = _table(display.TextTable("", ["", *labels], rows, remark), shades)
        yield _section("Confusions", table, wide=len(labels) > 8)


def _figures(
    report: Report, data: Dataset, trained: Trained, held_out: Predictions | None
) -> Iterator[str]:
    if held_out and not report["classes"]:
        pairs = held_out.y, held_out.predicted["model"]
        yield _figure("Predictions for those rows", lambda ax: plot.predictions(*pairs, ax=ax))
    if shares := report.get("relevance"):
        yield _figure("Most relevant columns", lambda ax: plot.relevance(shares, top=12, ax=ax))
    if search := trained.search:
        yield _figure("Tuning", lambda ax: plot.history(search, ax=ax))
    numeric = all(column.kind != "category" for column in data.schema.features)
    if numeric and data.schema.width == 2 and len(data.lines) <= _MOST_POINTS:
        X = data.X
        title = "The model and its training rows"
        yield _figure(title, lambda ax: plot.boundary(trained.model, X, data.y, ax=ax))


def _figure(title: str, draw: Callable[[Axes], Axes]) -> str:
    image = io.BytesIO()
    # Text stays text in the SVG, so the browser can draw glyphs that matplotlib's font lacks.
    settings = {"svg.fonttype": "none", "svg.hashsalt": "jaxkern", "text.usetex": False}
    with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(5.6, 3.7), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(image, format="svg", dpi=150, metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    return _section(title, f'<img alt="{title}" src="{source}">')


def _section(title: str, content: str, wide: bool = False) -> str:
    kind = ' class="wide"' if wide else ""
    return f"<section{kind}><h2>{_text(title)}</h2>{content}</section>\n"


def _text(text: str) -> str:
    return escape(printable(text))
