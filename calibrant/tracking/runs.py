"""Opens and closes MLflow runs. These functions run in the tracker's process."""

import json
import os
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import yaml
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag

from calibrant.errors import redact
from calibrant.runtime.machine import cpu_features, cpu_name
from calibrant.store.objects import Store
from calibrant.store.steps import engine_versions
from calibrant.tracking.client import experiment_id
from calibrant.tracking.location import run_url
from calibrant.tracking.onnx_flavor import log_model
from calibrant.tracking.stale import close_stale_runs

LONGEST_VALUE = 5000
LONGEST_DIGEST = 32

unfinished: set[str] = set()


def open_run(
    client: MlflowClient, store: Store, *, name: str, settings: dict[str, Any], tags: dict[str, str], started: float
) -> dict[str, str]:
    """Gives the fields that the run adds to its `Outcome`."""
    close_stale_runs(client, store)
    experiment = experiment_id(client, store.home, settings["tracking"]["experiment"])
    tags |= {
        "calibrant.job": settings["name"],
        "calibrant.target": settings["target"][0],
        "calibrant.host": socket.gethostname(),
        "calibrant.pid": str(os.getppid()),
        "calibrant.started": str(psutil.Process(os.getppid()).create_time()),
        "cpu.name": cpu_name(),
        "cpu.features": cpu_features(),
        **{f"version.{library}": version for library, version in engine_versions().items()},
    }
    tags = {key: _text(value) for key, value in tags.items() if value}
    run_id = client.create_run(experiment, int(started * 1000), tags, name).info.run_id
    unfinished.add(run_id)
    client.log_batch(run_id, params=[Param(key, value) for key, value in _flattened(settings)])
    client.log_text(run_id, redact(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)), "job.yaml")
    return {"mlflow_run_id": run_id, "run_url": run_url(store.home, experiment, run_id)}


def close_run(
    client: MlflowClient,
    store: Store,
    *,
    outcome: dict[str, Any],
    files: str,
    model: dict[str, Any] | None,
    digests: dict[str, str],
    datasets: list[dict[str, Any]],
    curves: list[tuple[str, float, int]],
) -> str | None:
    """Logs what `contents.gather` gave. Gives the URI of the logged model, if there is one."""
    run_id, model_id, now = outcome["mlflow_run_id"], None, int(time.time() * 1000)
    tags = {"status": outcome["status"], "error": outcome["error"]} | {f"digest.{k}": v for k, v in digests.items()}
    client.log_batch(run_id, tags=[RunTag(f"calibrant.{key}", _text(value)) for key, value in tags.items() if value])
    if datasets:
        client.log_inputs(run_id, [_dataset(**each) for each in datasets])
    client.log_artifacts(run_id, files)
    if model:
        model_tags = {"calibrant.target": outcome["target"], "calibrant.artifact": model["artifact"]}
        model_id = log_model(client, run_id, Path(model["file"]), model["ports"], model_tags)
    passed, seconds = outcome["status"] == "passed", sum(step["seconds"] for step in outcome["steps"])
    figures = outcome["metrics"] | {"passed": float(passed), "seconds": seconds}
    metrics = [Metric(key, value, now, 0, model_id=model_id) for key, value in figures.items()]
    client.log_batch(run_id, metrics=metrics + [Metric(key, value, now, step) for key, value, step in curves])
    client.set_terminated(run_id, "FINISHED" if passed else "FAILED")
    unfinished.discard(run_id)
    return model_id and f"models:/{model_id}"


def _dataset(name: str, path: str, use: str, rows: int) -> DatasetInput:
    source, profile = json.dumps({"uri": path}), json.dumps({"num_rows": rows})
    dataset = Dataset(name, Path(path).stem[:LONGEST_DIGEST], "local", source, profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", use)])


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        # The keys of `kinds` are tensor names, which MLflow may refuse.
        if isinstance(value, dict) and key != "kinds":
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _text(value[0] if isinstance(value, list) and len(value) == 1 else value)


def _text(value: object) -> str:
    return redact(value if isinstance(value, str) else json.dumps(value))[:LONGEST_VALUE]
