"""From the user's model file or folder to the source graph in the store."""

import json
from functools import partial
from pathlib import Path
from shutil import copyfile

import onnx
import onnx_ir as ir

from calibrant.errors import InputError
from calibrant.graph.constants import tensor_of
from calibrant.graph.origins import METADATA_PREFIX, record_origins
from calibrant.graph.parts import join
from calibrant.graph.protos import all_graphs
from calibrant.graph.scopes import is_op, producer_of, scopes, walk
from calibrant.graph.shapes.inference import inferred_types
from calibrant.graph.signature import signature_of
from calibrant.modelio.branches import is_branch
from calibrant.modelio.external_data import import_weights
from calibrant.modelio.folder_files import MERGED, FolderFiles
from calibrant.modelio.limits import OLDEST_OPSET, check_tensor_size
from calibrant.modelio.locate import companion_files, model_files
from calibrant.modelio.model_file import read_model_file
from calibrant.modelio.repair import Repair
from calibrant.modelio.stored_folder import FOLDER, StoredFolder
from calibrant.records import Ref
from calibrant.store.graphs import get_graph, put_graph
from calibrant.store.map_types import from_proto
from calibrant.store.objects import Store

RENAMED = f"{METADATA_PREFIX}renamed"
INTEGER_OPERATORS = ("QLinear", "QGemm", "QAttention", "QEmbed", "DynamicQuantize", "MatMulInteger", "ConvInteger")
BLOCK_OPERATORS = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")


def load_model(store: Store, path: Path, *, float_only: bool = True) -> Ref:
    """Checks and stores a file or a folder. It computes what they do, node for node: it is the gate's reference."""
    return _load_folder(store, path, float_only) if path.is_dir() else _load_file(store, path, float_only)


def _load_folder(store: Store, path: Path, float_only: bool) -> Ref:
    found = FolderFiles.at(path)
    graphs = {Path(name).name: get_graph(store, _load_file(store, path / name, float_only)) for name in found.models}
    branches = {}
    for name in found.branches:
        file = _load_file(store, path / name, float_only)
        if is_branch(store, graphs[MERGED], file, signature := signature_of(get_graph(store, file))):
            branches[name] = signature
    folder = StoredFolder(
        models=found.models,
        branches=branches,
        strangers=tuple(name for name in found.branches if name not in branches),
        weights_apart=tuple(
            name for name in (*found.models, *branches) if path / f"{name}_data" in model_files(path / name)
        ),
        companions={
            name: store.put_file(partial(copyfile, file), ".bin") for name, file in companion_files(path).items()
        },
    )
    model = join(graphs) if len(graphs) > 1 else next(iter(graphs.values()))
    model.metadata_props[FOLDER] = folder.model_dump_json()
    return put_graph(store, model)


def _load_file(store: Store, path: Path, float_only: bool) -> Ref:
    proto = read_model_file(path)
    try:
        _check_opset(proto)
        _drop_weights_from_inputs(proto)
        repair = Repair(proto)
        import_weights(store, proto, path)
        model = from_proto(proto)
        ir.external_data.set_base_dir(model.graph, store.objects)
        if not repair.is_sorted:
            model.graph.sort()
        _check_sizes(model)
        if float_only:
            _check_is_float(model)
        record_origins(model, repair.renamed)
        if repair.renamed:
            model.metadata_props[RENAMED] = json.dumps(repair.renamed)
        source = put_graph(store, model)
    except (ValueError, TypeError, IndexError, ir.serde.SerdeError, onnx.shape_inference.InferenceError) as error:
        raise InputError(f"{path} is not a valid ONNX model: {_one_line(error)}. Export it again.") from error
    _check_opens(store, source, path)
    return source


def renamed_on_load(model: ir.Model) -> dict[str, str]:
    """The name in the user's file, by new name, of each tensor or node that shared its name with another."""
    return dict(json.loads(model.metadata_props.get(RENAMED, "{}")))


def load_notes(model: ir.Model) -> tuple[str, ...]:
    """What the user should hear about the loading of this model."""
    folder, notes = StoredFolder.of(model), []
    if renamed := renamed_on_load(model):
        examples = ", ".join(f"{old!r} to {new!r}" for new, old in list(renamed.items())[:3])
        rest = f" and {len(renamed) - 3} more" if len(renamed) > 3 else ""
        notes.append(f"The model uses some names more than once, so these were renamed: {examples}{rest}.")
    for name in folder.strangers if folder else ():
        notes.append(f"{name} is not in the result: it could not be shown to compute what {MERGED} does.")
    return tuple(notes)


def _check_opset(proto: onnx.ModelProto) -> None:
    for opset in proto.opset_import:
        if opset.domain in ("", "ai.onnx"):
            opset.domain = ""
            if opset.version < OLDEST_OPSET:
                raise InputError(f"The model has opset {opset.version}. Export it with opset {OLDEST_OPSET} or later.")


def _drop_weights_from_inputs(proto: onnx.ModelProto) -> None:
    """IR version 3 lists every initializer as an input, and some exporters still do. They are constants."""
    for graph in all_graphs(proto):
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in weights]
        graph.ClearField("input")
        graph.input.extend(inputs)
    proto.ir_version = max(proto.ir_version, 4)


def _check_sizes(model: ir.Model) -> None:
    for name, declared in inferred_types(model).items():
        check_tensor_size(name, (size.dim_value for size in declared.tensor_type.shape.dim if size.dim_value > 0))


def _check_is_float(model: ir.Model) -> None:
    """Refuses integer kernels, QDQ pairs and 8-bit weights. An input that arrives as 8 bits is no such thing."""
    weights = [value for graph in scopes(model.graph) for value in graph.initializers.values()]
    elements = {value: tensor.size for value in weights if (tensor := tensor_of(value)) is not None}
    signs = []
    cast_up = 0
    for node in (node for graph in (model.graph, *(f.graph for f in model.functions.values())) for node in walk(graph)):
        read = node.inputs[0] if node.inputs else None
        is_stored = read in elements or producer_of(read, "QuantizeLinear", "Constant") is not None
        if node.op_type.startswith(INTEGER_OPERATORS + BLOCK_OPERATORS) or (
            node.op_type == "DequantizeLinear" and is_stored
        ):
            signs.append(f"{node.op_type} nodes")
        elif is_op(node, "Cast", "Gather") and read in elements and read.dtype in (ir.DataType.INT8, ir.DataType.UINT8):
            cast_up += elements[read]
    if cast_up > max(sum(elements.values()) / 2, 256):
        signs.append("8-bit weights")
    if signs:
        raise InputError(
            f"The model is already quantized: it has {signs[0]}. Pass the float model that it was made from."
        )


def _check_opens(store: Store, source: Ref, path: Path) -> None:
    from calibrant.graph.node_runner import open_plainly

    try:
        open_plainly(store.path(source))
    except Exception as error:  # ONNX Runtime's errors share no base class.
        cause = _one_line(error).replace(str(store.path(source)), path.name)
        raise InputError(
            f"{path} does not open in ONNX Runtime, so nothing could be measured against it. "
            f"Export it with operators and an opset that ONNX Runtime has. It says: {cause}"
        ) from error


def _one_line(error: BaseException) -> str:
    return "".join(filter(str.isprintable, " ".join(str(error).split())))[:600]
