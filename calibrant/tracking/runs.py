"""Opens and closes MLflow runs. These functions run in the tracker's process."""

import json
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import yaml

from calibrant.config.job import Job
from calibrant.errors import redact
from calibrant.results import Outcome
from calibrant.runtime.machine import cpu_features, cpu_name
from calibrant.store.objects import Store
from calibrant.store.steps import engine_versions
from calibrant.tracking.location import run_url
from calibrant.tracking.stale import close_stale_runs

if TYPE_CHECKING:
    from mlflow import MlflowClient

LONGEST_VALUE = 5000
LONGEST_NAME = 250
LONGEST_DIGEST = 32
PLAIN_KEY = re.compile(r"\w[\w.-]{0,199}")

unfinished: set[str] = set()
# A name, a NumPy type and a shape. Not a `Port`, whose module imports ONNX.
Tensor = tuple[str, str, tuple[int | str | None, ...] | None]


class Opened(NamedTuple):
    """The fields that a run adds to its `Outcome`."""

    mlflow_run_id: str
    run_url: str | None


class ModelFile(NamedTuple):
    path: Path
    """In a folder of its own."""
    artifact: str
    inputs: list[Tensor]
    outputs: list[Tensor]


class Contents(NamedTuple):
    files: Path
    model: ModelFile | None
    digests: dict[str, str]
    datasets: list[tuple[str, Path, str, int]]
    """Each one's name, file, use and number of rows."""
    curves: list[tuple[str, float, int]]


def open_run(
    client: "MlflowClient", store: Store, *, name: str, job: Job, tags: dict[str, str | None], started: float
) -> Opened:
    from mlflow.entities import Param

    from calibrant.tracking.client import experiment_id

    close_stale_runs(client, store)
    experiment, settings = experiment_id(client, store.home, job.tracking.experiment), job.model_dump(mode="json")
    tags |= {
        "calibrant.job": job.name,
        "calibrant.target": job.target[0],
        "calibrant.host": socket.gethostname(),
        "calibrant.pid": str(os.getppid()),
        "calibrant.started": str(psutil.Process(os.getppid()).create_time()),
        "cpu.name": cpu_name(),
        "cpu.features": cpu_features(),
        **{f"version.{library}": version for library, version in engine_versions().items()},
    }
    texts = {key: _text(value) for key, value in tags.items() if value}
    run_id = client.create_run(experiment, int(started * 1000), texts, name[:LONGEST_NAME]).info.run_id
    unfinished.add(run_id)
    client.log_batch(run_id, params=[Param(key, value) for key, value in _flattened(settings)])
    client.log_text(run_id, redact(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)), "job.yaml")
    return Opened(run_id, run_url(store.home, experiment, run_id))


def close_run(client: "MlflowClient", store: Store, *, run_id: str, outcome: Outcome, contents: Contents) -> str | None:
    """Gives the URI of the logged model, if there is one."""
    from mlflow.entities import Metric, RunTag

    from calibrant.tracking.onnx_flavor import log_model

    tags = {"status": outcome.status, "error": outcome.error} | {f"digest.{k}": v for k, v in contents.digests.items()}
    client.log_batch(run_id, tags=[RunTag(f"calibrant.{key}", _text(value)) for key, value in tags.items() if value])
    for dataset in contents.datasets:
        log_dataset(client, run_id, *dataset)
    client.log_artifacts(run_id, str(contents.files))
    model_id = log_model(client, run_id, contents.model, outcome.target) if contents.model else None
    now, seconds = int(time.time() * 1000), sum(step.seconds for step in outcome.steps)
    figures = outcome.metrics | {"passed": float(outcome.passed), "seconds": seconds}
    metrics = [Metric(key, value, now, 0, model_id=model_id) for key, value in figures.items()]
    client.log_batch(run_id, metrics=metrics + [Metric(key, value, now, step) for key, value, step in contents.curves])
    client.set_terminated(run_id, "FINISHED" if outcome.passed else "FAILED")
    unfinished.discard(run_id)
    return model_id and f"models:/{model_id}"


def log_dataset(client: "MlflowClient", run_id: str, name: str, path: Path, use: str, rows: int) -> None:
    from mlflow.entities import Dataset, DatasetInput, InputTag
    from mlflow.exceptions import MlflowException

    source, profile = json.dumps({"uri": str(path)}), json.dumps({"num_rows": rows})
    dataset = Dataset(name, path.stem[:LONGEST_DIGEST], "local", source, profile=profile)
    inputs = [DatasetInput(dataset, [InputTag("mlflow.data.context", use)])]
    try:
        client.log_inputs(run_id, inputs)
    except MlflowException:
        # MLflow looks for the dataset and then inserts it. If another run came between, it is there now.
        client.log_inputs(run_id, inputs)


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        # A table whose keys MLflow may refuse, as it does the tensor name `x[0]`, is one parameter.
        if isinstance(value, dict) and key != "kinds" and all(map(PLAIN_KEY.fullmatch, value)):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _text(value[0] if isinstance(value, list) and len(value) == 1 else value)


def _text(value: object) -> str:
    return redact(value if isinstance(value, str) else json.dumps(value))[:LONGEST_VALUE]
