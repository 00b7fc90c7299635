"""The commands `show` and `check`."""

from pathlib import Path

from jaxkern.cli import design, files, report, terminal
from jaxkern.cli.display import print_report
from jaxkern.cli.options import Dialect, Roles
from jaxkern.kernels.sparse_input import dense
from jaxkern.kernels.validity import check_kernel
from jaxkern.machines.targets import subsample
from jaxkern.saving.files import read_saved

# The most rows that are checked, and the most entries that are made dense for it.
_ROWS, _ENTRIES = 2000, 2**24


def show(path: Path, json: bool) -> None:
    saved = read_saved(path)
    found = saved.report or report.plain(report.of_model(saved.model))
    print_report(found, json)


def check(path: Path, dialect: Dialect, roles: Roles, text: str, scale: bool, json: bool) -> bool:
    """Whether an SVM's dual is convex with this kernel on the features that training would see."""
    kernel = design.read_kernel(text, scale)
    data = files.training_data(path, dialect, roles)
    prepared = design.preprocessor(data, scale)
    terminal.say(*prepared.notes(data.X))
    X, sources = prepared.transform(data.X), list(prepared.feature_sources())
    assert data.y is not None
    rows = subsample(data.y, min(_ROWS, max(2, _ENTRIES // len(sources))), classifies=False)
    found = check_kernel(design.on_features(kernel, sources), dense(X[rows]))
    if json:
        names = ("symmetric", "psd", "conditionally_psd", "min_eigenvalue", "max_eigenvalue")
        facts = {"kernel": repr(kernel), "rows": len(rows)} | {n: getattr(found, n) for n in names}
        terminal.write(report.as_json(facts))
    elif found.conditionally_psd:
        terminal.write(f"{found} Fitting an SVM to them is a convex problem.\n")
    else:
        terminal.write(f"{found} An SVM may stop at a local optimum: prefer another kernel.\n")
    return found.conditionally_psd
