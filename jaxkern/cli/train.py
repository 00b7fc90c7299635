"""The commands `tune` and `fit`."""

import time

from sklearn.pipeline import Pipeline

from jaxkern.cli import design, files, report, terminal
from jaxkern.cli.display import print_report
from jaxkern.cli.learning import Learner, Trained
from jaxkern.cli.options import Job
from jaxkern.cli.scores import Predictions
from jaxkern.io.atomic import is_stream, write_atomically
from jaxkern.saving.files import Saved, write_saved
from jaxkern.tables.schema import Dataset


def run(job: Job) -> None:
    began, outputs = time.perf_counter(), job.outputs
    # All that can be wrong with the input is found before the long work.
    checkpoint = job.search.checkpoint if job.search else None
    files.check_outputs([outputs.model, outputs.page, checkpoint], [job.train, job.test])
    kernel = design.read_kernel(job.design.kernel or design.DEFAULT_KERNEL, job.design.scale)
    data = files.training_data(job.train, job.dialect, job.roles)
    obstacle, notes = None if job.design.kernel else design.obstacle(job, data), []
    automatic = None if job.design.kernel or obstacle else design.automatic(job, data)
    if obstacle:
        notes.append(f"With {obstacle}, one SVM is tuned, with the kernel {design.DEFAULT_KERNEL}.")
    if automatic is None:
        prepared = design.preprocessor(data, job.design.scale)
        kernel = design.on_features(kernel, list(prepared.feature_sources()))
        notes += prepared.notes(data.X)
    terminal.say(*notes)
    test = files.later_data(job.test, data.schema, job.dialect, True) if job.test else None
    learner = Learner(job, design.pipeline(job.design, kernel, data), automatic, data)

    trained = learner.train()
    # Save now, in case the process is killed during scoring, which can take five times as long.
    if outputs.model and not is_stream(outputs.model):
        write_saved(Saved(trained.model, data.schema), outputs.model)
    terminal.say(*(own := learner.notes(trained)))
    if job.test and test:
        terminal.say_of(job.test, files.preprocessing_notes(trained.model, test.X))
    held_out = learner.score(trained, test)
    terminal.say(*(cautions := _cautions(data, trained, held_out) if held_out else []))

    notes += own + cautions
    found = _report(job, data, trained, held_out) | {"notes": data.notes + notes}
    found = report.plain(found | {"seconds": time.perf_counter() - began})
    if outputs.model:
        write_saved(Saved(trained.model, data.schema, found), outputs.model)
    if outputs.page:
        # matplotlib takes a second to import.
        from jaxkern.cli.page import page

        content = page(found, data, trained, held_out)
        write_atomically(outputs.page, content.encode(errors="backslashreplace"))
    print_report(found, outputs.json)
    saved = f"Saved the model to {outputs.model}." if outputs.model else "Add -o to save the model."
    terminal.say(f"{saved} Wrote the report to {outputs.page}." if outputs.page else saved)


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
        "weight": schema.weight or None,
        "total_weight": None if data.weights is None else data.weights.sum(),
    }
    if isinstance(trained.model, Pipeline):
        found |= report.of_pipeline(trained.model)
    else:
        found |= report.of_automatic(trained.model, trained.warned)
    if trained.search:
        found |= report.of_search(trained.search)
    if held_out:
        found |= report.of_predictions(held_out, schema.classes)
    return found


def _cautions(data: Dataset, trained: Trained, scored: Predictions) -> list[str]:
    """What a reader of the scores must know of the rows that gave them."""
    notes = report.lone_target_notes(scored, data.schema.classes)
    if scored.source == "test":
        return notes
    if trained.left_out is not None:
        assert data.y is not None
        lone = data.y[trained.left_out]
        notes.append(f"The scores leave out the target {lone:g}, as the model does.")
    if not data.time and any(column.kind == "date" for column in data.schema.features):
        notes.append(
            "Rows were held out at random, which flatters a forecast. To judge one, name the "
            "column of dates with --time."
        )
    return notes
