"""Refuses an output path that cannot be written, or whose writing would destroy something."""

import os
from collections.abc import Iterable
from pathlib import Path

from calibrant.errors import InputError
from calibrant.modelio.placing import foreign_file
from calibrant.paths import exists
from calibrant.store.objects import MARKER

# What a run reads besides the model and the data: jobs, tokenizers, preprocessing and users' code.
SETTINGS_SUFFIXES = (".yaml", ".yml", ".json", ".py")


def check_destination(out: Path, inputs: Iterable[Path], *, is_folder: bool = False) -> None:
    """`inputs` are the files and folders that the run reads."""
    try:
        problem = _problem(out, inputs, is_folder)
    except OSError as error:
        problem = f"cannot be used ({error.strerror})"
    if problem:
        raise refusal(out, problem, is_folder=is_folder)


def refusal(out: Path | str, problem: str, *, is_folder: bool) -> InputError:
    other = "folder, such as int8" if is_folder else "file, such as int8.onnx"
    return InputError(f"--out {out} {problem}. Name another {other}.")


def _problem(out: Path, inputs: Iterable[Path], is_folder: bool) -> str | None:
    real = Path(os.path.realpath(out))
    if any((folder / MARKER).exists() for folder in real.parents):
        return "is inside a folder that Calibrant manages"
    if out.suffix.lower() in SETTINGS_SUFFIXES:
        return "is named like a file of settings"
    if is_folder and (problem := _folder_problem(real, inputs)):
        return problem
    if not exists(real):
        folder = next(folder for folder in real.parents if os.path.lexists(folder))
        if not folder.is_dir():
            return f"cannot be made, as {folder} is not a folder"
    elif is_folder:
        folder = real.parent
    elif not real.is_file():
        return "is a folder or a device"
    else:
        folder = real.parent
        for path in inputs:
            if path.samefile(real) or (out.suffix != ".onnx" and real.is_relative_to(path.resolve())):
                return "is one of the run's inputs: the model, its weights or the data"
    return None if os.access(folder, os.W_OK | os.X_OK) else f"cannot be written, as {folder} is read-only"


def _folder_problem(real: Path, inputs: Iterable[Path]) -> str | None:
    if real.suffix.lower() == ".onnx" or (real.exists() and not real.is_dir()):
        return "names a file, and a model that comes as a folder is written as one"
    for path in inputs:
        if any(place.resolve().is_relative_to(real) for place in (path, path.parent)):
            return "holds the run's inputs: the model or the data"
        if real.is_relative_to(path.resolve()):
            return "is inside the run's data"
    if real == Path.cwd() or real.is_mount():
        return "is the current folder or a mount point, which cannot be replaced in one move"
    if real.exists() and (foreign := foreign_file(real)):
        return f"holds {foreign}, which Calibrant did not write or which has changed since"
    return None
