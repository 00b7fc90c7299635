"""The commands' arguments, each declared once, and the groups in which they are passed on."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


class TaskName(enum.StrEnum):
    classification = "classification"
    regression = "regression"


@dataclass(frozen=True)
class Dialect:
    """How a table is written."""

    header: bool | None
    decimal: str | None
    encoding: str
    sheet: str | None


@dataclass(frozen=True)
class Roles:
    """What the columns of a training file are for."""

    target: str | None = None
    task: str | None = None
    drop: list[str] | None = None
    keep: list[str] | None = None
    categorical: list[str] | None = None
    numeric: list[str] | None = None
    group: str | None = None
    time: str | None = None
    no_time: bool = False
    weight: str | None = None


@dataclass(frozen=True)
class Design:
    """The model, before any data."""

    kernel: str | None
    scale: bool
    balanced: bool
    probability: bool
    landmarks: int | None
    C: float | None = None
    epsilon: float | None = None


@dataclass(frozen=True)
class Search:
    """How to tune."""

    cv: int | None
    loss: str | None
    max_time: float | None
    max_samples: int | None
    checkpoint: Path | None


@dataclass(frozen=True)
class Outputs:
    """Where the results go."""

    model: Path | None
    page: Path | None
    json: bool


@dataclass(frozen=True)
class Job:
    """All that `tune` or `fit` was asked. `fit` has no `search`."""

    train: Path
    test: Path | None
    dialect: Dialect
    roles: Roles
    design: Design
    search: Search | None
    estimate: bool
    outputs: Outputs


def _in(panel: str) -> Callable[..., Any]:
    """A maker of options that `--help` lists under this heading."""
    return lambda text, *names, **more: Option(*names, help=text, rich_help_panel=panel, **more)


_data, _model, _tuning, _output = map(_in, ["Data", "Model", "Tuning", "Output"])
_FORMATS = "CSV, TSV, .xlsx, Parquet, ARFF, JSON Lines, LIBSVM text or .npz."

Train = Annotated[Path, Argument(metavar="TRAIN", help=f"The rows to learn from: {_FORMATS}")]
File = Annotated[Path, Argument(metavar="FILE", help=_FORMATS)]
Model = Annotated[Path, Argument(metavar="MODEL", help="A file from tune, fit or jaxkern.save.")]

Target = Annotated[str | None, _data("The column to predict. Default: inferred.", metavar="COLUMN")]
Task = Annotated[
    TaskName | None,
    _data("classification or regression. Default: inferred.", metavar="TASK", case_sensitive=False),
]
Test = Annotated[Path | None, _data("Score on this file's rows.", metavar="FILE")]
Drop = Annotated[list[str] | None, _data("Leave these out: a,b or repeated.", metavar="COLUMNS")]
Keep = Annotated[
    list[str] | None, _data("Use these though they look like identifiers.", metavar="COLUMNS")
]
Categorical = Annotated[list[str] | None, _data("Read these as categories.", metavar="COLUMNS")]
Numeric = Annotated[
    list[str] | None,
    _data("Read these as numbers, though they look like codes.", metavar="COLUMNS"),
]
Group = Annotated[
    str | None, _data("Keep rows with the same value here on one side.", metavar="COLUMN")
]
Weight = Annotated[
    str | None, _data("Count each row as this many copies of itself.", metavar="COLUMN")
]
Time = Annotated[
    str | None, _data("Look forward only, by this column. Default: inferred.", metavar="COLUMN")
]
NoTime = Annotated[bool, _data("Hold rows out at random, even if in time order.", "--no-time")]
Sheet = Annotated[str | None, _data("Of a workbook with several tables.", metavar="NAME")]
Header = Annotated[
    bool | None, _data("Whether the first row names the columns.", "--header/--no-header")
]
Decimal = Annotated[str | None, _data("The decimal mark, '.' or ','.", metavar="MARK")]
Encoding = Annotated[str, _data("Of the text.", metavar="NAME")]

Kernel = Annotated[
    str,
    _model('Such as "Gaussian(per_feature=True) + Linear()".', "--kernel", "-k", metavar="EXPR"),
]
TunedKernel = Annotated[
    str | None,
    _model(
        'Tune one SVM with this, such as "Gaussian()". Default: a kernel is chosen and learned.',
        "--kernel",
        "-k",
        metavar="EXPR",
    ),
]
Scale = Annotated[bool, _model("Standardise the numbers.", "--scale/--no-scale")]
Balanced = Annotated[bool, _model("Weight the classes equally.", "--balanced")]
Probability = Annotated[bool, _model("Also learn the classes' probabilities.", "--probability")]
Landmarks = Annotated[
    int | None, _model("Approximate with this many rows, for large data.", min=1, metavar="N")
]
Price = Annotated[
    float | None,
    _model("The price of an error. Default: 1, or the target's spread.", "-C", "--C", metavar="X"),
]
Epsilon = Annotated[
    float | None,
    _model("The error that costs nothing. Default: a tenth of the target's spread.", metavar="X"),
]

Folds = Annotated[int | None, _tuning("Tune on this many folds.", "--cv", min=2, metavar="N")]
Loss = Annotated[
    str | None,
    _tuning("Such as f1, balanced_accuracy, roc_auc or absolute_error.", metavar="NAME"),
]
MaxTime = Annotated[float | None, _tuning("Stop at about this time.", min=0, metavar="SECONDS")]
MaxSamples = Annotated[
    int | None, _tuning("Tune on this many rows. The model gets all.", min=10, metavar="N")
]
Checkpoint = Annotated[
    Path | None, _tuning("Record the search here, and resume it from there.", metavar="FILE")
]

Estimate = Annotated[
    bool, _output("Without --test, score on held-out rows.", "--estimate/--no-estimate")
]
Save = Annotated[Path | None, _output("Save the model here.", "--output", "-o", metavar="MODEL")]
Report = Annotated[Path | None, _output("Write a page with plots.", metavar="FILE.html")]
Json = Annotated[bool, _output("Print one JSON object.", "--json")]

Predictions = Annotated[
    Path | None,
    _output("Write here, as CSV if the name ends in .csv.", "--output", "-o", metavar="FILE"),
]
Probabilities = Annotated[bool, _output("Give CSV with each class's.", "--probabilities")]
Score = Annotated[bool, _output("Give scores against the file's target instead.", "--score")]

Exported = Annotated[
    Path, _output("The model. Its scaling goes to FILE.range.", "--output", "-o", metavar="FILE")
]
Rows = Annotated[
    Path | None, _data("Also write these rows, encoded and scaled, to FILE.data.", metavar="TABLE")
]
