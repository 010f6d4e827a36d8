"""Describes a model file or folder in MLflow's ONNX flavor.

`mlflow.onnx.log_model` would hold the weights in memory and write other bytes than those that passed the gate. So the
flavor's description is written here, beside the file as it is. A test holds it to what MLflow writes.
"""

import platform
from importlib.metadata import version
from pathlib import Path

import numpy as np
import yaml
from mlflow.entities import LoggedModel
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec

from calibrant.modelio.folder_files import FolderFiles
from calibrant.tracking.logged_models import ModelFile, Tensor

ENVIRONMENTS = {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}


def write_flavor(logged: LoggedModel, model: ModelFile) -> None:
    folder = model.folder
    files = FolderFiles.at(folder).models if model.path.is_dir() else (model.path.name,)
    inputs, outputs = _schema(model.inputs), _schema(model.outputs)
    description = Model(
        logged.artifact_location,
        logged.source_run_id,
        signature=ModelSignature(inputs, outputs) if inputs or outputs else None,
        model_uuid=logged.model_id,
        model_id=logged.model_id,
        model_size_bytes=sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
    )
    python = platform.python_version()
    runtime = {"onnx_version": version("onnx"), "providers": ["CPUExecutionProvider"], "onnx_session_options": None}
    loading = {"loader_module": "mlflow.onnx", "python_version": python, "env": ENVIRONMENTS}
    if len(files) == 1:
        description.add_flavor("onnx", data=files[0], code=None, **runtime)
        description.add_flavor("python_function", data=files[0], **loading)
    else:  # MLflow's flavor runs one file.
        description.add_flavor("onnx_folder", files=list(files))
    description.save(folder / "MLmodel")
    _write_environments(folder, python)


def _write_environments(folder: Path, python: str) -> None:
    packages = [f"{name}=={version(name)}" for name in ("mlflow", "onnx", "onnxruntime")]
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": packages}]}
    virtual = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / "requirements.txt").write_text("\n".join(packages))
    (folder / ENVIRONMENTS["conda"]).write_text(yaml.safe_dump(conda | {"name": "mlflow-env"}))
    (folder / ENVIRONMENTS["virtualenv"]).write_text(yaml.safe_dump(virtual))


def _schema(ports: list[Tensor]) -> Schema | None:
    """MLflow can describe only tensors of a known rank."""
    specs: list[ColSpec | TensorSpec] = []
    for name, dtype, shape in ports:
        if shape is None:
            return None
        sizes = tuple(size if isinstance(size, int) else -1 for size in shape)
        specs.append(TensorSpec(np.dtype(str if dtype == "object" else dtype), sizes, name))
    return Schema(specs) if specs else None
