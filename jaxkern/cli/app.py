"""The commands and their help. Each imports its work only when it runs."""

import contextlib
import functools
import re
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

import jaxkern
from jaxkern.cli import options as o
from jaxkern.cli.terminal import say

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
_INTERRUPTED = 130
_NO_MEMORY = r"(?i)RESOURCE_EXHAUSTED|out of memory|allocate memory|bad_alloc"


def program() -> int:
    """`main` as a process of its own, in which Ctrl-C is never lost and gives no traceback."""
    report = sys.unraisablehook

    def unraisable(event: "sys.UnraisableHookArgs") -> None:
        # Python discards a Ctrl-C that arrives in a callback of the garbage collector, such as
        # JAX's. Send it again.
        if event.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
        else:
            report(event)

    sys.unraisablehook = unraisable
    try:
        return main()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Bad input ends in one line on standard error."""
    arguments = sys.argv[1:] if arguments is None else arguments
    say_once = functools.cache(say)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say_once(f"Warning: {message}")
            status = app(list(arguments) or ["--help"], "jaxkern", standalone_mode=False) or 0
        # Typer turns Ctrl-C into this status, unless another one follows at once.
        if status == _INTERRUPTED:
            raise KeyboardInterrupt
        return status
    except typer.TyperException as error:
        say(f"Error: {error.format_message()} See --help.")
        return 2
    except OSError as error:
        say(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
    except ValueError as error:
        say(f"Error: {error}")
    except KeyboardInterrupt:
        say("Interrupted.")
        return _INTERRUPTED
    except (MemoryError, RuntimeError) as error:
        # XLA raises a RuntimeError for any fault, so only the text shows that memory ran out.
        if isinstance(error, RuntimeError) and not re.search(_NO_MEMORY, str(error)):
            raise
        say("Error: The memory ran out. Use fewer rows or columns, --max-samples or --landmarks.")
    return 1


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jaxkern {version('jaxkern')}")
        raise typer.Exit


@app.callback()
def _top(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Support vector machines whose kernels are tuned by gradient.

    Start with: jaxkern tune data.csv --target label -o model.jk
    """


def _use_cache() -> None:
    # If no private cache folder can be made, each run compiles its programs anew.
    with contextlib.suppress(OSError, RuntimeError):
        jaxkern.enable_cache()


@app.command()
def tune(
    train: o.Train,
    target: o.Target = None,
    task: o.Task = None,
    test: o.Test = None,
    drop: o.Drop = None,
    keep: o.Keep = None,
    categorical: o.Categorical = None,
    numeric: o.Numeric = None,
    group: o.Group = None,
    weight: o.Weight = None,
    time: o.Time = None,
    no_time: o.NoTime = False,
    header: o.Header = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    kernel: o.TunedKernel = None,
    scale: o.Scale = True,
    balanced: o.Balanced = False,
    probability: o.Probability = False,
    landmarks: o.Landmarks = None,
    cv: o.Folds = None,
    loss: o.Loss = None,
    max_time: o.MaxTime = None,
    max_samples: o.MaxSamples = None,
    checkpoint: o.Checkpoint = None,
    output: o.Save = None,
    report: o.Report = None,
    estimate: o.Estimate = True,
    json: o.Json = False,
) -> None:
    """Learn a kernel for the table, report how well it does, and save the model."""
    dialect = o.Dialect(header, decimal, encoding, sheet)
    roles = o.Roles(target, task, drop, keep, categorical, numeric, group, time, no_time, weight)
    design = o.Design(kernel, scale, balanced, probability, landmarks)
    search = o.Search(cv, loss, max_time, max_samples, checkpoint)
    outputs = o.Outputs(output, report, json)
    _train(o.Job(train, test, dialect, roles, design, search, estimate, outputs))


@app.command()
def fit(
    train: o.Train,
    target: o.Target = None,
    task: o.Task = None,
    test: o.Test = None,
    drop: o.Drop = None,
    keep: o.Keep = None,
    categorical: o.Categorical = None,
    numeric: o.Numeric = None,
    group: o.Group = None,
    weight: o.Weight = None,
    time: o.Time = None,
    no_time: o.NoTime = False,
    header: o.Header = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    kernel: o.Kernel = "Gaussian()",
    price: o.Price = None,
    epsilon: o.Epsilon = None,
    scale: o.Scale = True,
    balanced: o.Balanced = False,
    probability: o.Probability = False,
    landmarks: o.Landmarks = None,
    output: o.Save = None,
    report: o.Report = None,
    estimate: o.Estimate = True,
    json: o.Json = False,
) -> None:
    """Fit with the values that you give, without tuning."""
    dialect = o.Dialect(header, decimal, encoding, sheet)
    roles = o.Roles(target, task, drop, keep, categorical, numeric, group, time, no_time, weight)
    design = o.Design(kernel, scale, balanced, probability, landmarks, price, epsilon)
    outputs = o.Outputs(output, report, json)
    _train(o.Job(train, test, dialect, roles, design, None, estimate, outputs))


def _train(job: o.Job) -> None:
    _use_cache()
    from jaxkern.cli import train

    train.run(job)


@app.command()
def predict(
    model: o.Model,
    file: o.File,
    header: o.Header = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    output: o.Predictions = None,
    probabilities: o.Probabilities = False,
    score: o.Score = False,
    json: o.Json = False,
) -> None:
    """Print one prediction for each row of a file."""
    _use_cache()
    from jaxkern.cli import predict

    dialect = o.Dialect(header, decimal, encoding, sheet)
    predict.run(model, file, dialect, output, probabilities=probabilities, score=score, json=json)


@app.command()
def show(model: o.Model, json: o.Json = False) -> None:
    """Describe a saved model, with the report from its training."""
    from jaxkern.cli import inspection

    inspection.show(model, json)


@app.command()
def check(
    file: o.File,
    kernel: o.Kernel,
    target: o.Target = None,
    drop: o.Drop = None,
    keep: o.Keep = None,
    categorical: o.Categorical = None,
    numeric: o.Numeric = None,
    header: o.Header = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    scale: o.Scale = True,
    json: o.Json = False,
) -> None:
    """Test whether a kernel is valid on a file's rows. The exit status is 3 if it is not."""
    _use_cache()
    from jaxkern.cli import inspection

    dialect = o.Dialect(header, decimal, encoding, sheet)
    roles = o.Roles(target, None, drop, keep, categorical, numeric, no_time=True)
    if not inspection.check(file, dialect, roles, kernel, scale, json):
        raise typer.Exit(3)


@app.command()
def export(
    model: o.Model,
    output: o.Exported,
    data: o.Rows = None,
    header: o.Header = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    json: o.Json = False,
) -> None:
    """Write a model and its scaling for LIBSVM's svm-predict and svm-scale."""
    from jaxkern.cli import export

    export.run(model, output, data, o.Dialect(header, decimal, encoding, sheet), json)
