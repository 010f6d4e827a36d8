"""One copy of each model in MLflow, for as long as something needs it. These functions run in the tracker's process."""

import hashlib
import re
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from calibrant.store.objects import Store, file_digest
from calibrant.tracking.client_calls import all_pages, ignoring
from calibrant.tracking.location import artifacts_folder, home_database, registry_uri, tracking_uri
from calibrant.tracking.registry import ARTIFACT_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import LoggedModel, Run

# On a model that a run of another home has logged or used. The `gc` of this one cannot tell when that run is over.
SHARED_TAG = "calibrant.shared"
LONGEST_TITLE = 100

# A name, a NumPy type and a shape. Not a `Port`, whose module imports ONNX.
Tensor = tuple[str, str, tuple[int | str | None, ...] | None]


class ModelFile(NamedTuple):
    path: Path
    """In a folder of its own."""
    artifact: str
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def only_file(self) -> str | None:
        """None for a folder, and for a model whose weights lie beside it."""
        return self.path.name if list(self.folder.iterdir()) == [self.path] else None


def log_once(client: MlflowClient, store: Store, run: Run, model: ModelFile) -> str:
    """Makes the model an output of the run, and gives its id."""
    from mlflow.entities import LoggedModelOutput

    from calibrant.tracking.onnx_flavor import write_flavor

    files = {path.relative_to(model.folder).as_posix(): path for path in model.folder.rglob("*") if path.is_file()}
    # Of the files, as another version of Calibrant may write the same graph otherwise.
    digest = hashlib.sha256(" ".join(file_digest(files[name]) for name in sorted(files)).encode()).hexdigest()
    tags = {ARTIFACT_TAG: model.artifact, "calibrant.files": digest}
    tags["calibrant.target"] = run.data.tags["calibrant.target"]
    condition = " and ".join(f"tags.`{key}` = '{value}'" for key, value in tags.items())
    earlier = client.search_logged_models([run.info.experiment_id], condition)
    logged = next((each for each in earlier if _is_whole(client, each, files)), None)
    if logged is None:
        title = re.sub(r"""[/:.%"']""", "-", run.data.tags["calibrant.job"])[:LONGEST_TITLE]
        logged = client.create_logged_model(
            run.info.experiment_id, f"{title}-int8-{model.artifact[:6]}", run.info.run_id, tags
        )
        write_flavor(logged, model)
        client.log_model_artifacts(logged.model_id, str(model.folder))
        client.finalize_logged_model(logged.model_id, "READY")
    if tracking_uri(store.home) != home_database(store.home):
        client.set_logged_model_tags(logged.model_id, {SHARED_TAG: "true"})
    client.log_outputs(run.info.run_id, [LoggedModelOutput(logged.model_id, step=0)])
    return str(logged.model_id)


def unneeded_models(client: MlflowClient, store: Store, *, kept_runs: Collection[str]) -> list[Path]:
    """The folders of this home's own models that no kept run made and no version names. Each is named by its id."""
    if {tracking_uri(store.home), registry_uri(store.home)} != {home_database(store.home)}:
        return []
    needed = set(_models_of(client, kept_runs))
    # A version that was registered by hand may know its model by its id, its path or its run.
    named = " ".join(f"{version.model_id} {version.source}" for version in all_pages(client.search_model_versions))
    experiments = [experiment.experiment_id for experiment in all_pages(client.search_experiments)]
    folders = []
    for model in all_pages(partial(client.search_logged_models, experiments)):
        folder = artifacts_folder(store.home) / "models" / model.model_id
        is_ours = ARTIFACT_TAG in model.tags and SHARED_TAG not in model.tags
        is_here = model.artifact_location.startswith(folder.as_uri())
        is_needed = model.model_id in needed or model.model_id in named or f"runs:/{model.source_run_id}" in named
        if is_ours and is_here and not is_needed:
            folders.append(folder)
    return folders


def forget_models(client: MlflowClient, store: Store, *, ids: Collection[str]) -> None:
    for model_id in ids:
        with ignoring("RESOURCE_DOES_NOT_EXIST"):
            client.delete_logged_model(model_id)


def _models_of(client: MlflowClient, run_ids: Collection[str]) -> Iterator[str]:
    for run_id in run_ids:
        # A home's runs may be in several MLflow stores.
        with ignoring("RESOURCE_DOES_NOT_EXIST"):
            outputs = client.get_run(run_id).outputs
            yield from (output.model_id for output in (outputs.model_outputs if outputs else ()))


def _is_whole(client: MlflowClient, logged: LoggedModel, files: dict[str, Path]) -> bool:
    """Whether it has each of these files, at its size."""
    listings = (
        client.list_logged_model_artifacts(logged.model_id, place or None)
        for place in {name.rpartition("/")[0] for name in files}
    )
    held = {file.path: file.file_size for listing in listings for file in listing}
    has_all = all(held.get(name) == path.stat().st_size for name, path in files.items())
    return logged.status == "READY" and "MLmodel" in held and has_all
