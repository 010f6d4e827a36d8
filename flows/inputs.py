"""The flow's first steps, which refuse bad input: finding, reading and splitting."""

from dataclasses import dataclass
from pathlib import Path

from calibrant.config.job import IN_MEMORY
from calibrant.data.load import data_digest, locate_data
from calibrant.data.split import Splits
from calibrant.data.user_code import names_function
from calibrant.evaluate.metrics.custom import metric_source
from calibrant.graph.signature import Signature, signature_of
from calibrant.modelio.destination import check_destination
from calibrant.modelio.load import load_notes, locate_model, model_files
from calibrant.records import Ref
from calibrant.runtime.protocol import load_runtime
from calibrant.store.graphs import get_graph
from calibrant.targets.table import load_target
from calibrant.tasks import data, graphs
from calibrant.tasks.lineage import Lineage
from calibrant.tasks.run import Run
from calibrant.tracking.registry import fetch_model


@dataclass(frozen=True)
class Inputs:
    source: Ref
    splits: Splits


def read_ahead(run: Run) -> None:
    """Does these steps while Prefect's server starts, so bad input never waits for it. The tasks adopt the results."""
    for model in run.job.model:
        read_inputs(Lineage(run), model)


def read_inputs(lineage: Lineage, model: str) -> Inputs:
    run, job = lineage.run, lineage.run.job
    run.once("checks", lambda: _check_job(run))
    source = graphs.load_model(lineage, path=_model_path(run, model))
    signature, notes = run.once(source, lambda: _describe(run, source))
    beside = None if model == IN_MEMORY else str(_model_path(run, model)) if _is_registered(model) else model

    def load(role: str, spec: str) -> Ref:
        given = run.in_memory.get(role, spec)
        digest = run.once((role, model), lambda: data_digest(given, model=beside, options=job.reading))
        # A function or an iterable cannot be hashed without reading it, so each run reads it once.
        samples = data.Samples(given, digest or f"read by {run.id}", beside, signature)
        step = data.load_data.named(f"load-{role}")
        return step(lineage, source=source, samples=samples, options=job.reading, metric=job.gate.metric.name)

    calibration, evaluation = load("data", job.data), load("eval", job.eval) if job.eval else None
    splits = Splits.get(run.store, data.split_data(lineage, data=calibration, evaluation=evaluation, options=job.split))
    lineage.notes.extend([*notes, *splits.notes])
    return Inputs(source, splits)


def _describe(run: Run, source: Ref) -> tuple[Signature, tuple[str, ...]]:
    model = get_graph(run.store, source)
    return signature_of(model), load_notes(model)


def _check_job(run: Run) -> None:
    job = run.job
    metric_source(job.gate.metric)
    for name in job.target:
        load_runtime(load_target(name).runtime)
    if outs := [out for model in job.model for target in job.target if (out := job.out_of(model, target))]:
        read = [path for model in job.model for path in model_files(_model_path(run, model))]
        for spec in (job.data, job.eval):
            if spec and spec != IN_MEMORY and not names_function(spec):
                read += locate_data(spec, options=job.reading)
        for out in outs:
            check_destination(out, read)


def _model_path(run: Run, model: str) -> Path:
    if model == IN_MEMORY:
        return Path(str(run.in_memory["model"]))
    if _is_registered(model):
        return run.once(model, lambda: run.tracker.call(fetch_model, uri=model))
    return run.once(model, lambda: locate_model(model))


def _is_registered(model: str) -> bool:
    return model.startswith("models:/")
