"""From what the user named to the facts about it, with a word for its kind."""

from pathlib import Path
from tempfile import TemporaryDirectory

from calibrant.errors import InputError
from calibrant.inspection.artifacts import describe_artifact
from calibrant.inspection.folders import describe_folder, diff_folders
from calibrant.inspection.graph_diff import diff_graphs
from calibrant.inspection.models import ModelOutline
from calibrant.inspection.references import Artifact, StoredRun, resolve
from calibrant.inspection.runs import RunLine, RunList, describe_run, diff_runs
from calibrant.modelio.export import write_model
from calibrant.modelio.folder_files import FolderFiles
from calibrant.modelio.stored_folder import stored_folder
from calibrant.records import Record
from calibrant.store.runs import all_runs
from calibrant.store.verify import existing_store


def describe(text: str | None, home: Path) -> tuple[str, Record]:
    if text is None:
        return "runs", RunList(runs=tuple(map(RunLine.of, all_runs(existing_store(home)))))
    found = resolve(text, home)
    if isinstance(found, StoredRun):
        return "run", describe_run(found)
    if isinstance(found, Artifact):
        return "artifact", describe_artifact(found)
    if found.is_dir():
        return "folder", describe_folder(found)
    return "model", ModelOutline(found).facts()


def compare(first: str, second: str, home: Path) -> tuple[str, Record]:
    before, after = resolve(first, home), resolve(second, home)
    if isinstance(before, StoredRun) and isinstance(after, StoredRun):
        return "runs", diff_runs(before, after)
    sides = [found if isinstance(found, Path) else found.graph() for found in (before, after)]
    if not all(side.is_dir() if isinstance(side, Path) else stored_folder(side.store, side.ref) for side in sides):
        return "graphs", diff_graphs(*map(_graph_file, sides))
    with TemporaryDirectory() as scratch:
        return "folders", diff_folders(*(_written(side, Path(scratch)) for side in sides))


def _written(side: Path | Artifact, scratch: Path) -> Path:
    if isinstance(side, Path):
        return side
    write_model(side.store, side.ref, folder := scratch / side.path.stem)
    return folder


def _graph_file(side: Path | Artifact) -> Path:
    if isinstance(side, Artifact):
        return side.path
    first, *others = [side / name for name in FolderFiles.at(side).models] if side.is_dir() else [side]
    if others:
        raise InputError(f"{side} has several ONNX files. Compare it with a folder, or name one, such as {first}.")
    return first
