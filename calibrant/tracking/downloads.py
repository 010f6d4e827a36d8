"""Local copies of the models in MLflow that jobs read."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
from mlflow.models import Model

from calibrant.errors import InputError
from calibrant.modelio.folder_files import RECEIPT
from calibrant.store.gc import held_download
from calibrant.store.objects import Store, file_digest


def onnx_file(store: Store, uri: str, created: int) -> Path:
    """Or a model's folder. `uri` names one version, so it is downloaded once, and again only if the copy is damaged."""
    with held_download(store, f"{mlflow.get_registry_uri()} {uri} {created}") as folder:
        copy, listing = folder / "model", folder / "digests.json"
        if not _matches(copy, listing):
            with TemporaryDirectory(dir=store.scratch) as scratch:
                fetched = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(Path(scratch, "model"))))
                shutil.rmtree(copy, ignore_errors=True)
                listing.write_text(json.dumps(_digests(fetched)))
                fetched.rename(copy)
    flavors = Model.load(copy).flavors if (copy / "MLmodel").exists() else {}
    if (copy / RECEIPT).exists() or ("onnx" not in flavors and any(copy.rglob("*.onnx"))):
        return copy
    path = Path(copy, flavors.get("onnx", {}).get("data", "")).resolve()
    if not (path.is_relative_to(copy) and path.is_file()):
        raise InputError(f"{uri} is not in MLflow's ONNX flavor. Log the model with mlflow.onnx.log_model.")
    return path


def _matches(copy: Path, listing: Path) -> bool:
    with suppress(FileNotFoundError, ValueError):
        return bool(json.loads(listing.read_text()) == _digests(copy))
    return False


def _digests(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in folder.rglob("*") if path.is_file()}
