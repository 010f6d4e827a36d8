"""Logs a stored graph as a model in MLflow's ONNX flavor, without holding its weights in memory."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import mlflow.onnx
import numpy as np
import onnx
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from calibrant.graph.export import write_model
from calibrant.graph.signature import Port, signature_of
from calibrant.store.graphs import get_graph
from calibrant.store.store import Ref, Store


def log_model(
    client: MlflowClient, store: Store, run_id: str, graph: Ref, tags: Mapping[str, str], folder: Path
) -> str:
    """Gives the logged model's id. `folder` is a place for its files that does not exist yet."""
    experiment = client.get_run(run_id).info.experiment_id
    logged = client.create_logged_model(experiment, "model", run_id, {**tags, "calibrant.artifact": graph})
    description = Model(logged.artifact_location, run_id, model_uuid=logged.model_id, model_id=logged.model_id)
    ports = signature_of(get_graph(store, graph))
    inputs, outputs = _schema(ports.inputs), _schema(ports.outputs)
    # The flavor would load and rewrite the weights. So it describes an empty model, which the real file replaces.
    mlflow.onnx.save_model(
        onnx.ModelProto(),
        folder,
        mlflow_model=description,
        signature=ModelSignature(inputs, outputs) if inputs or outputs else None,
        pip_requirements=[f"{name}=={version(name)}" for name in ("onnx", "onnxruntime")],
        onnx_execution_providers=["CPUExecutionProvider"],
        save_as_external_data=False,
    )
    write_model(store, graph, folder / "model.onnx")
    description.model_size_bytes = sum(path.stat().st_size for path in folder.iterdir())
    description.save(folder / "MLmodel")
    client.log_model_artifacts(logged.model_id, str(folder))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    return str(logged.model_id)


def _schema(ports: tuple[Port, ...]) -> Schema | None:
    """MLflow can describe only tensors of a known rank."""
    specs = []
    for port in ports:
        if port.shape is None:
            return None
        shape = tuple(size if isinstance(size, int) else -1 for size in port.shape)
        specs.append(TensorSpec(np.dtype(str if port.dtype == "object" else port.dtype), shape, port.name))
    return Schema(specs) if specs else None
