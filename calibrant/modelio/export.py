"""From a graph in the store to a model file or folder that stands alone."""

import hashlib
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import onnx

from calibrant.graph.origins import METADATA_PREFIX
from calibrant.graph.protos import all_graphs
from calibrant.modelio.external_data import external_tensors
from calibrant.modelio.folder_files import RECEIPT
from calibrant.modelio.placing import Receipt, move_folder, staging_beside
from calibrant.modelio.stored_folder import StoredFolder, stored_folder
from calibrant.modelio.wire import Piece, embed_weights, external_entries, point_at, size_of
from calibrant.records import Ref
from calibrant.store.graphs import get_graph
from calibrant.store.map_types import to_proto
from calibrant.store.objects import Store, sync

# Protobuf cannot read a larger message.
ONE_FILE_LIMIT = 2**31 - 1
# Runtimes map a weight in place if it starts on a page.
PAGE = 4096
COMMON_IR_VERSION = 10


def write_model(store: Store, ref: Ref, out: Path) -> list[Path]:
    """Writes a file or a folder, and returns its files, the model first. A reader sees the old or the new, whole."""
    out.parent.mkdir(parents=True, exist_ok=True)
    if folder := stored_folder(store, ref):
        return _write_folder(store, ref, folder, out)
    files = _file_layout(store, ref, out.name)
    for name, pieces in files.items():
        write_file(out.with_name(name), pieces)
    return [out.with_name(name) for name in reversed(files)]


def model_bytes(store: Store, ref: Ref) -> int:
    """The size of the ONNX files and weights that `write_model` writes, but for a merged decoder's branches."""
    folder = stored_folder(store, ref)
    files = _folder_layout(store, ref, folder) if folder else _file_layout(store, ref, "model.onnx")
    return sum(map(size_of, files.values()))


def _write_folder(store: Store, ref: Ref, folder: StoredFolder, out: Path) -> list[Path]:
    files = _folder_layout(store, ref, folder, with_branches=True)
    files |= {name: [store.path(file)] for name, file in folder.companions.items()}
    with staging_beside(out) as staged:
        for name, pieces in files.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(staged / name, pieces)
        write_file(staged / RECEIPT, [Receipt.of(staged).to_bytes()])
        move_folder(staged, out)
    return [out / name for name in files]


def _folder_layout(
    store: Store, ref: Ref, folder: StoredFolder, *, with_branches: bool = False
) -> dict[str, list[Piece]]:
    files: dict[str, list[Piece]] = {}
    for file, graph in folder.graphs(get_graph(store, ref), with_branches=with_branches).items():
        path = PurePosixPath(file)
        layout = _layout(store, to_proto(graph), path.name, f"{path.name}_data", apart=file in folder.weights_apart)
        files |= {str(path.with_name(name)): pieces for name, pieces in reversed(layout.items())}
    return files


def _file_layout(store: Store, ref: Ref, name: str) -> dict[str, list[Piece]]:
    return _layout(store, onnx.ModelProto.FromString(store.path(ref).read_bytes()), name)


def _layout(
    store: Store, model: onnx.ModelProto, name: str, data_name: str = "", *, apart: bool = False
) -> dict[str, list[Piece]]:
    _strip(model)
    # Exporters stamp their own IR version, and a runtime refuses one that is newer than itself.
    needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = min(model.ir_version, max(needed, COMMON_IR_VERSION))
    whole = embed_weights(model, store.objects)
    if size_of(whole) < ONE_FILE_LIMIT and not apart:
        return {name: whole}
    tensors = [(tensor, Ref(external_entries(tensor)["location"])) for tensor in external_tensors(model)]
    offsets = dict.fromkeys((weights for _, weights in tensors), 0)
    # Each weight is named by its content, so the list of their names stands for the file's.
    data_name = data_name or f"{name}.{hashlib.sha256(' '.join(offsets).encode()).hexdigest()[:16]}.data"
    data: list[Piece] = []
    end = 0
    for weights in offsets:
        data += [bytes(-end % PAGE), store.path(weights)]
        offsets[weights] = end + -end % PAGE
        end += size_of(data[-2:])
    for tensor, weights in tensors:
        point_at(tensor, data_name, offsets[weights], store.path(weights).stat().st_size)
    return {data_name: data, name: [model.SerializeToString(deterministic=True)]}


def _strip(model: onnx.ModelProto) -> None:
    """Drops Calibrant's own notes, and declarations that only repeat an initializer's type."""
    _drop_notes([model])
    for graph in all_graphs(model):
        _drop_notes([graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer])
        weights = {tensor.name for tensor in graph.initializer}
        declared = [value for value in graph.value_info if value.name not in weights and value.HasField("type")]
        graph.ClearField("value_info")
        graph.value_info.extend(declared)


def _drop_notes(messages: Iterable[Any]) -> None:
    for message in messages:
        for index in reversed(range(len(message.metadata_props))):
            if message.metadata_props[index].key.startswith(METADATA_PREFIX):
                del message.metadata_props[index]


def write_file(path: Path, pieces: list[Piece]) -> None:
    pending = path.with_name(f".calibrant-{uuid.uuid4().hex}.part")
    try:
        with pending.open("xb") as file:
            for piece in pieces:
                if isinstance(piece, bytes):
                    file.write(piece)
                else:
                    with piece.open("rb") as weights:
                        shutil.copyfileobj(weights, file, 2**20)
        sync(pending)
        pending.replace(path)
        sync(path.parent)
    finally:
        pending.unlink(missing_ok=True)
