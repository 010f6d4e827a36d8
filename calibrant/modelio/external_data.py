"""The tensors of a model file: where their bytes lie, and their way into the store."""

from math import prod
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from calibrant.errors import InputError
from calibrant.graph.protos import all_graphs, graph_protos
from calibrant.modelio.limits import check_sparse_size, check_tensor_size
from calibrant.modelio.wire import external_entries, point_at
from calibrant.store.graphs import INLINE_BYTES
from calibrant.store.objects import Store


def all_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    in_functions = [body for function in model.functions for body in graph_protos(function.node)]
    graphs = [*all_graphs(model), *in_functions]
    nodes = [node for graph in graphs for node in graph.node] + [node for f in model.functions for node in f.node]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    sparse += [attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor")]
    return [
        *(tensor for graph in graphs for tensor in graph.initializer),
        *(attribute.t for attribute in attributes if attribute.HasField("t")),
        *(part for tensor in sparse for part in (tensor.values, tensor.indices)),
    ]


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in all_tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]


def weight_locations(model: onnx.ModelProto) -> list[str]:
    """The files that the model's tensors name, relative to its folder."""
    locations = list(dict.fromkeys(external_entries(tensor).get("location", "") for tensor in external_tensors(model)))
    for location in locations:
        if PurePosixPath(location).is_absolute() or ".." in PurePosixPath(location).parts:
            raise _outside(location)
    return locations


def own_folders(path: Path) -> list[Path]:
    """Where a link beside a model may lead: where the model's own does, and to the blobs of the hub's cache."""
    folder = path.parent.resolve()
    repositories = [each.parent for each in folder.parents if each.match("models--*/snapshots")]
    # Files that came through Xet lie in one folder for all repositories.
    blobs = [place / "blobs" for repository in repositories for place in (repository, repository.parent)]
    return [folder, path.resolve().parent, *blobs]


def weight_files(model: onnx.ModelProto, path: Path) -> dict[str, Path]:
    """The file for each location."""
    folders = own_folders(path)
    files = {location: path.parent / location for location in weight_locations(model)}
    for location, file in files.items():
        if not file.is_file():
            raise InputError(f"The model's weights are in {location!r}, which is missing. Put it in {path.parent}.")
        if not any(map(file.resolve().is_relative_to, folders)):
            raise _outside(location)
    return files


def import_weights(store: Store, model: onnx.ModelProto, path: Path) -> None:
    """Moves large initializers to the store one at a time, and reads other external tensors into the model."""
    files = weight_files(model, path)
    for tensor in all_tensors(model):
        check_tensor_size(tensor.name, tensor.dims)
    initializers: list[onnx.TensorProto] = []
    for graph in all_graphs(model):
        _lift_large_constants(graph)
        initializers += graph.initializer
    stored = {id(tensor) for tensor in initializers}
    for tensor in external_tensors(model):
        content = mapped_content(tensor, files)
        if id(tensor) in stored and len(content) >= INLINE_BYTES:
            point_at(tensor, store.put_bytes(content, ".bin", "weights/"), 0, len(content))
        else:
            tensor.raw_data = bytes(content)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    check_sparse_size(prod(tensor.dims) for graph in all_graphs(model) for tensor in graph.sparse_initializer)
    for graph in all_graphs(model):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")


def _lift_large_constants(graph: onnx.GraphProto) -> None:
    """Some exporters write weights as Constant nodes. Runtimes make initializers of those, and so does this."""
    lifted = []
    for index, node in enumerate(graph.node):
        if node.op_type == "Constant" and node.domain == "" and len(node.attribute) == len(node.output) == 1:
            [value] = node.attribute
            if value.HasField("sparse_tensor"):
                value.sparse_tensor.values.name = node.output[0]
                graph.sparse_initializer.append(value.sparse_tensor)
                lifted.append(index)
            elif value.t.data_location == onnx.TensorProto.EXTERNAL:
                value.t.name = node.output[0]
                graph.initializer.append(value.t)
                lifted.append(index)
    for index in reversed(lifted):
        del graph.node[index]


def mapped_content(tensor: onnx.TensorProto, files: dict[str, Path]) -> memoryview:
    entries = external_entries(tensor)
    file, offset = files[entries.get("location", "")], int(entries.get("offset", 0))
    length = -(-prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)
    if int(entries.get("length", 0)) not in (0, length) or not 0 <= offset <= offset + length <= file.stat().st_size:
        raise InputError(
            f"{file} does not hold the {length:,} bytes of the tensor {tensor.name!r}. "
            "The file is cut short or belongs to another model: copy or export it again."
        )
    return np.memmap(file, np.uint8, "r", offset, length).data if length else memoryview(b"")


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _outside(location: str) -> InputError:
    return InputError(
        f"The model's weights are in {location!r}, which is outside the model's folder. "
        "Save the model again with its weights beside it."
    )
