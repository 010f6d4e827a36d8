"""From a path or an address on the hub to the files of a model on this machine."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from calibrant.config.addresses import refuse_address
from calibrant.errors import InputError
from calibrant.modelio.external_data import own_folders, weight_files, weight_locations
from calibrant.modelio.folder_files import FolderFiles
from calibrant.modelio.hub import SCHEME, HubFile
from calibrant.modelio.model_file import check_is_file, read_model_file


class Located(NamedTuple):
    path: Path
    """A file or a folder on this machine."""
    notes: tuple[str, ...] = ()


def find_model(uri: str) -> Located:
    """Of a model on the hub, just the files that are needed are downloaded."""
    refuse_address(uri, "a model", (SCHEME,))
    if uri.startswith(SCHEME):
        return _from_the_hub(uri)
    path = Path(uri).expanduser().absolute()
    if path.is_dir():
        return Located(path, FolderFiles.at(path).notes)
    check_is_file(path)
    return Located(path)


def locate_model(uri: str) -> Path:
    return find_model(uri).path


def sibling(uri: str, filename: str) -> Path | None:
    """A file beside the model, or else at the top of its repository (locally: above a folder named `onnx`)."""
    if uri.startswith(SCHEME):
        return HubFile.parse(uri).nearest(filename)
    path = Path(uri).expanduser().absolute()
    folder = path if path.is_dir() else path.parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder, path / "onnx"]
    return next((place / filename for place in folders if (place / filename).is_file()), None)


def model_files(path: Path) -> list[Path]:
    """Each ONNX file, followed by those of its external weights."""
    if path.is_dir():
        found = FolderFiles.at(path)
        return [file for name in found.models + found.branches for file in model_files(path / name)]
    return list(dict.fromkeys([path, *weight_files(read_model_file(path), path).values()]))


def external_locations(path: Path) -> list[str]:
    """The other files that hold the model's weights, relative to its folder. They need not be there yet."""
    return [location for location in weight_locations(read_model_file(path)) if location != path.name]


def companion_files(path: Path) -> dict[str, Path]:
    """What goes from a model's folder into the result as it is, by name."""
    if not path.is_dir():
        return {}
    found = FolderFiles.at(path)
    folders = [path.resolve(), *own_folders(path / found.models[0])]
    for name in found.companions:
        if not ((path / name).is_file() and any(map((path / name).resolve().is_relative_to, folders))):
            raise InputError(f"{path / name} leads to no file of the model's folder. Put a copy in its place.")
    return {name: path / name for name in found.companions}


def _from_the_hub(uri: str) -> Located:
    source = HubFile.parse(uri)
    if not source.is_folder:
        return Located(_download_graph(source))
    snapshot, names = source.snapshot()
    found = FolderFiles.among(names, uri, exported_from=source.repo)
    for name in found.models + found.branches + found.companions:
        download = _download if name in found.companions else _download_graph
        download(replace(source, revision=snapshot.name, path=source.path / name))
    return Located(snapshot / source.path, found.notes)


def _download_graph(model: HubFile) -> Path:
    path = _download(model)
    # The snapshot's folder is named after its commit: the weights must come from the same one.
    commit = path.parents[len(model.path.parts) - 1].name
    for location in external_locations(path):
        _download(replace(model, revision=commit, path=model.path.parent / location))
    return path


def _download(file: HubFile) -> Path:
    path = file.download()
    if path is None:
        raise InputError(f"{SCHEME}{file.repo} has no file {str(file.path)!r}. Check the repository's list of files.")
    return path
