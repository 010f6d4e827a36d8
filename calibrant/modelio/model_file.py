"""Reads one ONNX file without its weights, or says what else it is."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from calibrant.errors import InputError
from calibrant.modelio.limits import TOO_DEEP, check_graph_size
from calibrant.modelio.wire import read_skeleton
from calibrant.paths import is_file


def check_is_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the .onnx file in it.")
    try:
        found = is_file(path)
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from error
    if not found:
        raise InputError(f"There is no model file at {path}. Check the path.")


def read_model_file(path: Path) -> onnx.ModelProto:
    check_is_file(path)
    try:
        proto = read_skeleton(path) if path.stat().st_size else onnx.ModelProto()
    except PermissionError as error:
        raise InputError(f"You have no permission to read {path}.") from error
    except DecodeError as error:
        raise InputError(TOO_DEEP if "depth" in str(error).lower() else _why_unreadable(path)) from error
    if not proto.graph.output:
        raise InputError(_why_unreadable(path))
    check_graph_size(proto)
    return proto


def _why_unreadable(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`."
    if start.startswith((b"PK", b"\x80", b"\x89HDF")) or start[4:8] in (b"TFL3", b"ORTM"):
        return f"{path} is an archive or another framework's file, not an ONNX model. Export the model to ONNX."
    return f"{path} is not an ONNX model, or is cut short. Copy or export it again."
