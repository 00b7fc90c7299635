"""The commands `tune` and `fit`."""

import time

import pandas as pd
from sklearn.pipeline import Pipeline

from jaxkern.cli import design, files, report, terminal
from jaxkern.cli.learning import Learner, Predictions, Trained
from jaxkern.cli.options import Job
from jaxkern.cli.tables import for_terminal
from jaxkern.io.atomic import is_stream, write_atomically
from jaxkern.io.names import count
from jaxkern.io.preprocess import Preprocessor
from jaxkern.io.schema import Dataset
from jaxkern.saving.files import Saved, write_saved
from jaxkern.tuning.copies import copies


def run(job: Job) -> None:
    began, outputs = time.perf_counter(), job.outputs
    # All that can be wrong with the input is found before the long work.
    checkpoint = job.search.checkpoint if job.search else None
    files.check_outputs([outputs.model, outputs.page, checkpoint], [job.train, job.test])
    kernel = design.read_kernel(job.design.kernel or design.DEFAULT_KERNEL, job.design.scale)
    data = files.training_data(job.train, job.dialect, job.roles)
    prepared, automatic, notes = Preprocessor(job.design.scale).fit(data.X), None, []
    if not job.design.kernel and (obstacle := design.obstacle(job, data)):
        notes.append(f"With {obstacle}, one SVM is tuned, with the kernel {design.DEFAULT_KERNEL}.")
    elif not job.design.kernel:
        automatic = design.automatic(job.design, data)
    terminal.say(*(notes := notes + prepared.notes(data.X)))
    test = files.later_data(job.test, data.schema, job.dialect, True) if job.test else None
    if test is not None:
        terminal.say(*(f"{job.test}: {note}" for note in prepared.notes(test.X)))
    kernel = design.on_features(kernel, list(prepared.feature_sources()))
    learner = Learner(job, design.pipeline(job.design, kernel, data), automatic, data)

    trained = learner.train()
    # Scoring can take five times as long, and a kill must not cost the model.
    if outputs.model and not is_stream(outputs.model):
        write_saved(Saved(trained.model, data.schema), outputs.model)
    held_out = learner.score(trained, test)

    if held_out and test is None:
        terminal.say(*(cautions := _cautions(data)))
        notes += cautions
    found = _report(job, data, trained, held_out) | {"notes": data.notes + notes}
    found = terminal.plain(found | {"seconds": time.perf_counter() - began})
    if outputs.model:
        write_saved(Saved(trained.model, data.schema, found), outputs.model)
    if outputs.page:
        # matplotlib takes a second to import.
        from jaxkern.cli.page import page

        content = page(found, data, trained, held_out)
        write_atomically(outputs.page, content.encode(errors="backslashreplace"))
    if outputs.json:
        terminal.write(terminal.as_json(found))
    else:
        terminal.show(for_terminal(found))
    saved = f"Saved the model to {outputs.model}." if outputs.model else "Add -o to save the model."
    terminal.say(saved + f" Wrote the report to {outputs.page}." * bool(outputs.page))


def _report(
    job: Job, data: Dataset, trained: Trained, held_out: Predictions | None
) -> report.Report:
    schema = data.schema
    found = {
        "file": job.train.name,
        "task": schema.task,
        "target": schema.target,
        "classes": schema.classes,
        "rows": len(data.lines),
        "columns": [column.name for column in schema.features],
        "time": data.time and data.time.name,
        "group": data.group and data.group.name,
    }
    if isinstance(trained.model, Pipeline):
        found |= report.of_pipeline(trained.model)
    else:
        found |= report.of_automatic(trained.model, [column.name for column in schema.features])
    if trained.search:
        found |= report.of_search(trained.search)
    if held_out:
        found |= report.of_predictions(
            held_out.y, held_out.predicted, held_out.source, schema.classes
        )
    return found


def _cautions(data: Dataset) -> list[str]:
    """Why rows that were held out at random may be easier than new ones."""
    notes = []
    if not data.time and any(column.kind == "date" for column in data.schema.features):
        notes.append(
            "Rows were held out at random, which flatters a forecast. To judge one, name the "
            "column of dates with --time."
        )
    if isinstance(data.X, pd.DataFrame):
        repeats = int(data.X.duplicated().sum())
        if repeats > len(data.X) / 50 and copies(data.X, data.y) is None:
            notes.append(
                f"{count(repeats, 'row')} repeat earlier ones, and look like new cases that "
                "agree. If they are copies, the scores are too high: remove them."
            )
    return notes
