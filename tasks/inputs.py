"""The first steps, which refuse bad input: finding, reading and splitting."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibrant.buckets.inputs import download_data, download_model
from calibrant.buckets.mirror import origin_of
from calibrant.buckets.results import check_address
from calibrant.config.addresses import is_in_bucket
from calibrant.config.job import IN_MEMORY
from calibrant.config.metrics import find_metric
from calibrant.config.reading import ImageOptions, ReadOptions, SplitOptions
from calibrant.data.dataset import Dataset
from calibrant.data.generation.ports import find_generation, generates
from calibrant.data.image_probe import ImageSettings, is_worth_asking, settle_images
from calibrant.data.load import data_digest, holds_images, load_data, locate_data
from calibrant.data.padding import settle_padding
from calibrant.data.prepare.companions import Companions, read_settings
from calibrant.data.prepare.images import takes_images
from calibrant.data.prepare.ultralytics import with_metadata
from calibrant.data.prepare.zipmap import with_zipped_classes
from calibrant.data.split import Splits, split_data
from calibrant.data.stored import StoredRows
from calibrant.data.user_code import names_function
from calibrant.errors import CalibrantError, redact
from calibrant.evaluate.metrics.custom import metric_source
from calibrant.gate.candidate import load_candidate
from calibrant.graph.missing_values import data_signature
from calibrant.graph.signature import Signature
from calibrant.modelio.destination import check_destination
from calibrant.modelio.load import load_model, load_notes
from calibrant.modelio.locate import Located, companion_files, find_model, model_files
from calibrant.records import Ref
from calibrant.runtime.protocol import load_runtime
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store, file_digest
from calibrant.targets.table import load_target
from calibrant.tasks.job_run import JobRun
from calibrant.tasks.lineage import Lineage
from calibrant.tasks.prefect_task import Step
from calibrant.tracking.registry import fetch_model


class InputSteps:
    def __init__(self, lineage: Lineage) -> None:
        self._lineage, self._run = lineage, lineage.run
        self._images: dict[str, ImageOptions] = {}

    def load_model(self, *, model: str) -> Ref:
        self._run.once("checks", lambda: _check_job(self._run))
        step = Step(self._lineage, "load-model", _load_model, identify=_model_content, local=True)
        source = step(path=_model_path(self._run, model))
        self._lineage.notes.extend(_find_model(self._run, model).notes + _describe(self._run, source)[1])
        return source

    def load_candidate(self, *, source: Ref, candidate: str) -> Ref:
        step = Step(self._lineage, "load-candidate", load_candidate, identify=_candidate_content, local=True)
        loaded = step(source=source, path=_find_model(self._run, candidate, "candidate").path)
        self._lineage.notes.append(f"The candidate is {redact(candidate)}.")
        return loaded

    def load_data(self, name: str = "load-data", /, *, source: Ref, model: str, spec: str) -> Ref:
        run, job = self._run, self._run.job
        beside = _beside(run, model)
        given = run.in_memory.get(name.removeprefix("load-"), _local_data(run, spec))
        signature = _describe(run, source)[0]
        metric = job.gate.metric.name
        digest = run.once((name, model), lambda: _digest(given, beside, signature, job.reading, metric))
        # A function or an iterable cannot be hashed without reading it, so each run reads it once.
        samples = GivenData(given, digest or f"read by {run.id}", beside, signature)
        step = Step(self._lineage, name, _load_data, identify=_data_content, local=True)
        rows = step(source=source, samples=samples, options=self._reading(source, model, samples), metric=metric)
        self._lineage.notes.append(
            f"Read from --{name.removeprefix('load-')}: {StoredRows.get(run.store, rows).reading}"
        )
        return rows

    def _reading(self, source: Ref, model: str, samples: GivenData) -> ReadOptions:
        """The job's settings, with what the model shows of its classes and images. Both kinds of data get the same."""
        run, options, metric = self._run, self._run.job.reading, self._run.job.gate.metric.name
        inputs = [port.name for port in samples.signature.leading.inputs]
        if any(port.dtype == "sequence" for port in samples.signature.outputs):
            options = with_zipped_classes(options, get_graph(run.store, source))
        if not any(map(takes_images, samples.signature.leading.inputs)):
            return options
        companions = Companions(samples.model, options)
        options = with_metadata(options, get_graph(run.store, source), companions, metric)
        if not (
            is_worth_asking(samples.signature, options.image)
            and holds_images(samples.data, options=options, inputs=inputs, metric=metric)
            and not companions.preprocessor
        ):
            return options
        if model not in self._images:
            step = Step(self._lineage, "image-settings", _settle_images, identify=_with_source, local=True)
            found = ImageSettings.get(run.store, step(source=source, samples=samples, options=options, metric=metric))
            self._lineage.notes.extend(found.notes)
            self._images[model] = found.image
        return options.model_copy(update={"image": self._images[model]})

    def padding(self, name: str = "padding", /, *, source: Ref, rows: Ref) -> Ref:
        signature, outputs = _describe(self._run, source)[0], self._run.job.reading.padded_outputs
        return Step(self._lineage, name, settle_padding)(source=source, signature=signature, rows=rows, outputs=outputs)

    def _is_multi_label(self, model: str) -> bool:
        def read() -> bool:
            settings = read_settings(Companions(_beside(self._run, model), self._run.job.reading).model_settings)
            return settings.get("problem_type") == "multi_label_classification"

        return self._run.once(("multi-label", model), read)

    def split(
        self, *, source: Ref, model: str, data: Ref, evaluation: Ref | None, options: SplitOptions | None
    ) -> Splits:
        run, reading, generation = self._run, self._run.job.reading, None
        if generates(signature := _describe(run, source)[0], Dataset(run.store, data)):
            settings = run.once(
                ("generation", model), lambda: Companions(_beside(run, model), reading).generation_settings
            )
            generation = find_generation(
                signature, settings, find_metric(run.job.gate.metric.name)[1], reading.new_tokens
            )
        step = Step(self._lineage, "split", split_data)
        split = step(data=data, evaluation=evaluation, options=options, generation=generation)
        splits = Splits.get(self._run.store, split)
        said = " ".join(self._lineage.notes)
        self._lineage.notes.extend(note for note in splits.notes if note not in said)
        return splits


@dataclass(frozen=True)
class GivenData:
    """Data as the user gave it, and what it is read for."""

    data: object
    digest: str
    model: str | None
    """The address that a tokenizer or a preprocessor is looked for beside."""
    signature: Signature


def _load_model(store: Store, *, path: Path) -> Ref:
    """Checks the source model and stores it as it is."""
    return load_model(store, path)


def _model_content(arguments: dict[str, Any]) -> dict[str, object]:
    path = arguments["path"]
    content: dict[str, object] = {"sha256": [file_digest(file) for file in model_files(path)]}
    if path.is_dir():
        content["files"] = [file.relative_to(path).as_posix() for file in model_files(path)]
        content["companions"] = {name: file_digest(file) for name, file in companion_files(path).items()}
    return content


def _candidate_content(arguments: dict[str, Any]) -> dict[str, object]:
    return _model_content(arguments) | {"source": arguments["source"]}


def _load_data(store: Store, *, source: Ref, samples: GivenData, options: ReadOptions, metric: str) -> Ref:
    """Reads the samples into rows that the source model can run."""
    data, model = samples.data, samples.model
    rows = load_data(store, data, signature=samples.signature, model=model, options=options, metric=metric)
    if _digest(data, model, samples.signature, options, metric) not in (None, samples.digest):
        raise CalibrantError(f"{data} changed while it was being read. Run the job again.")
    return rows


def _settle_images(store: Store, *, source: Ref, samples: GivenData, options: ReadOptions, metric: str) -> Ref:
    """Tries the source model on a few images, for the settings that the job leaves open."""
    signature = samples.signature
    return settle_images(store, source=source, signature=signature, data=samples.data, options=options, metric=metric)


def _with_source(arguments: dict[str, Any]) -> dict[str, object]:
    return _data_content(arguments) | {"source": arguments["source"]}


def _digest(data: object, model: str | None, signature: Signature, options: ReadOptions, metric: str) -> str | None:
    inputs = [port.name for port in signature.leading.inputs]
    return data_digest(data, model=model, options=options, inputs=inputs, metric=metric)


def _data_content(arguments: dict[str, Any]) -> dict[str, object]:
    """Of the model only its signature counts, so new weights do not have the data read again."""
    samples = arguments["samples"]
    return {"sha256": samples.digest, "signature": samples.signature} | {
        name: arguments[name] for name in ("options", "metric")
    }


def _describe(run: JobRun, source: Ref) -> tuple[Signature, tuple[str, ...]]:
    def read() -> tuple[Signature, tuple[str, ...]]:
        model = get_graph(run.store, source)
        return data_signature(model), load_notes(model)

    return run.once(source, read)


def _check_job(run: JobRun) -> None:
    job = run.job
    metric_source(job.gate.metric)
    for name in job.target:
        load_runtime(load_target(name).runtime)
    if outs := [(model, out) for model in job.model for target in job.target if (out := job.out_of(model, target))]:
        read = [path for model in job.model for path in model_files(_model_path(run, model))]
        read += model_files(_find_model(run, job.candidate, "candidate").path) if job.candidate else []
        for spec in (job.data, job.eval):
            if spec and spec != IN_MEMORY and not names_function(spec):
                read += locate_data(_local_data(run, spec), options=job.reading, metric=job.gate.metric.name)
        origins = [origin for path in read if (origin := origin_of(run.store, path))]
        for model, out in outs:
            is_folder = _model_path(run, model).is_dir()
            if isinstance(out, str):
                # A folder's files among the data would be read as data by the next run.
                data = [job.data, job.eval or job.data] if is_folder else []
                check_address(run.store, out, origins + data, is_folder=is_folder)
            else:
                check_destination(out, read, is_folder=is_folder)


def _local_data(run: JobRun, spec: str) -> str:
    return str(run.once(("data", spec), lambda: download_data(run.store, spec))) if is_in_bucket(spec) else spec


def _beside(run: JobRun, model: str) -> str | None:
    """The address that the model's companions are looked for beside."""
    if _is_registered(model) or is_in_bucket(model):
        return str(_model_path(run, model))
    return None if model == IN_MEMORY else model


def _model_path(run: JobRun, model: str) -> Path:
    return _find_model(run, model).path


def _find_model(run: JobRun, model: str, role: str = "model") -> Located:
    if model == IN_MEMORY:
        return Located(Path(str(run.in_memory[role])))
    if _is_registered(model):
        return run.once(model, lambda: find_model(str(run.tracker.call(fetch_model, uri=model))))
    return run.once(model, lambda: download_model(run.store, model) if is_in_bucket(model) else find_model(model))


def _is_registered(model: str) -> bool:
    return model.startswith("models:/")
