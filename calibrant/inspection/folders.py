"""A model's folder as it lies, and how two differ."""

from pathlib import Path

from calibrant.inspection.graph_diff import Changes, GraphDiff, diff_graphs
from calibrant.inspection.models import ModelFacts, ModelOutline
from calibrant.modelio.folder_files import FolderFiles
from calibrant.modelio.locate import companion_files
from calibrant.records import Record
from calibrant.store.objects import file_digest


class FolderFacts(Record):
    path: Path
    models: tuple[ModelFacts, ...]
    """Those that a run quantizes. Data is fed to the first."""
    branches: tuple[str, ...]
    companions: tuple[str, ...]
    passed_over: tuple[str, ...]


class FolderDiff(Record):
    same: bool
    files: Changes
    graphs: dict[str, GraphDiff]
    """Of each ONNX file that both have."""


def describe_folder(path: Path) -> FolderFacts:
    found = FolderFiles.at(path)
    first, *later = (ModelOutline(path / name).facts() for name in found.models)
    return FolderFacts(
        path=path,
        models=(first, *(model.model_copy(update={"data": ()}) for model in later)),
        branches=found.branches,
        companions=found.companions,
        passed_over=found.others,
    )


def diff_folders(first: Path, second: Path) -> FolderDiff:
    before, after = (found.models + found.branches for found in map(FolderFiles.at, (first, second)))
    graphs = {name: diff_graphs(first / name, second / name) for name in before if name in after}
    files = Changes.between(
        dict.fromkeys(before, True) | _digests(first),
        {name: name not in graphs or graphs[name].same for name in after} | _digests(second),
    )
    return FolderDiff(same=not files, files=files, graphs=graphs)


def _digests(folder: Path) -> dict[str, object]:
    return {name: file_digest(file) for name, file in companion_files(folder).items()}
