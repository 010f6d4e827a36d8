"""Types and shapes, inferred afresh from the model's inputs.

What a file declares for inner values can be stale, as when only its inputs were made dynamic. So declarations
just fill the gaps that inference leaves, only if none of them contradicts it, and with sizes only where they allow
for as many free axes as an input has.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from calibrant.graph.protos import all_graphs
from calibrant.graph.scopes import bodies, defined_values, is_op, scopes
from calibrant.graph.shapes.block_wise import in_float
from calibrant.graph.shapes.dims import dimension_of
from calibrant.graph.shapes.fused import keeps_shape, stand_ins
from calibrant.store.graphs import INLINE_BYTES
from calibrant.store.map_types import hide_maps

Dimensions = tuple[int | str | None, ...]
GENERATED = "unk__"
# Larger constants are weights, which never decide a shape.
MOST_SHAPE_ELEMENTS = 256


def infer_shapes(model: ir.Model) -> None:
    """Sets the type and shape of every inner value. The model's inputs and outputs stay as declared."""
    ports, free = {*model.graph.inputs, *model.graph.outputs}, _most_free_axes(model)
    inner = [value for graph in scopes(model.graph) for value in defined_values(graph) if value not in ports]
    declared = {value: dimensions_of(value) for value in inner}
    symbols = {size for value in model.graph.inputs for size in dimensions_of(value) or () if isinstance(size, str)}
    for value, sizes in declared.items():
        if sizes is not None and not value.is_initializer():
            # Names that an earlier inference generated mean something else in this one.
            hints = [None if str(size).startswith(GENERATED) and size not in symbols else size for size in sizes]
            value.shape = ir.Shape(hints)
            _doubt_sizes(value, free)
    inferred = inferred_types(model)
    found: dict[ir.Value, Dimensions | None] = {}
    for value in inner:
        if value.const_value is not None and value.is_initializer():
            value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
        elif (proto := inferred.get(value.name or "")) is None:
            found[value] = None
        else:
            value.type = ir.serde.deserialize_type_proto_for_type(proto) or value.type
            found[value] = _dimensions_in(proto)
    trusted = not any(_contradicts(declared[value], shape, symbols) for value, shape in found.items())
    for value, shape in found.items():
        merged = _fill_gaps(shape, dimensions_of(value), symbols) if trusted else shape
        value.shape = None if merged is None or value.type is None else ir.Shape(merged)


@contextmanager
def doubting_outputs(model: ir.Model) -> Iterator[None]:
    """Meanwhile the outputs lack the sizes that may be stale. Runtimes do not enforce them, so no rewrite may."""
    declared, free = [value.shape for value in model.graph.outputs], max(1, _most_free_axes(model))
    for value in model.graph.outputs:
        if not (value.is_graph_input() or value.is_initializer()):
            _doubt_sizes(value, free)
    yield
    for value, shape in zip(model.graph.outputs, declared, strict=False):
        value.shape = shape


def inferred_types(model: ir.Model) -> dict[str, onnx.TypeProto]:
    """What ONNX infers, by value name. The model is not changed, and no weight is read."""
    probe = onnx.ModelProto(ir_version=max(model.ir_version, 4))
    for domain, version in model.opset_imports.items():
        probe.opset_import.add(domain=domain, version=version)
    probe.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
    _describe(model.graph, probe.graph, model.opset_imports)
    try:
        probe = onnx.shape_inference.infer_shapes(probe, data_prop=True)
    except onnx.shape_inference.InferenceError:
        # Following the contents of shape tensors gives up on some valid graphs.
        probe = onnx.shape_inference.infer_shapes(probe)
    hide_maps(probe)
    declared = (value for graph in all_graphs(probe) for value in (*graph.input, *graph.value_info, *graph.output))
    return {value.name: value.type for value in declared}


def dimensions_of(value: ir.Value | None) -> Dimensions | None:
    """A size, a name or None for each axis, or None if the rank is unknown."""
    return None if value is None or value.shape is None else tuple(map(dimension_of, value.shape))


def _most_free_axes(model: ir.Model) -> int:
    return max(map(_free_axes, model.graph.inputs), default=0)


def _free_axes(value: ir.Value) -> int:
    return sum(not isinstance(size, int) for size in dimensions_of(value) or ())


def _doubt_sizes(value: ir.Value, free: int) -> None:
    if value.shape is not None and _free_axes(value) < free:
        value.shape = ir.Shape([None if isinstance(size, int) else size for size in value.shape])


def _describe(graph: ir.Graph, proto: onnx.GraphProto, opsets: dict[str, int]) -> None:
    proto.name = "probe"
    for value in graph.inputs:
        _declare(proto.input.add(), value)
    # Inference in a body does not see the contents of outer initializers, so each scope gets those that it reads.
    constants = dict.fromkeys(graph.initializers.values())
    for node in graph:
        constants |= dict.fromkeys(value for value in node.inputs if value is not None and value.is_initializer())
        if standard := stand_ins(node) if keeps_shape(node) else in_float(node):
            proto.node.extend(standard)
            continue
        described = proto.node.add(
            op_type=node.op_type,
            domain=node.domain,
            overload=node.overload,
            input=["" if value is None else value.name or "" for value in node.inputs],
            output=[value.name or "" for value in node.outputs],
        )
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                body = described.attribute.add(name=attribute.name, type=onnx.AttributeProto.GRAPH)
                _describe(attribute.as_graph(), body.g, opsets)
            else:
                ir.serde.serialize_attribute_into(described.attribute.add(), attribute)
        if not onnx.defs.has(node.op_type, opsets.get(node.domain, 1), node.domain):
            for value in node.outputs:
                if value.name and value.type is not None:
                    _declare(proto.value_info.add(), value)
        elif is_op(node, "Loop"):
            _declare_carried(node, proto)
    for value in constants:
        tensor = value.const_value
        if tensor is None or value.is_graph_input():
            continue
        if tensor.size <= MOST_SHAPE_ELEMENTS and (tensor.dtype == ir.DataType.STRING or tensor.nbytes < INLINE_BYTES):
            ir.serde.serialize_tensor_into(initializer := proto.initializer.add(), tensor)
            initializer.name = value.name or ""
        else:
            proto.value_info.append(
                onnx.helper.make_tensor_value_info(value.name or "", tensor.dtype, tensor.shape.numpy())
            )
    for value in graph.outputs:
        proto.output.add(name=value.name)


def _declare_carried(loop: ir.Node, proto: onnx.GraphProto) -> None:
    """ONNX forgets even the ranks of loop-carried values, though the body declares them."""
    [body] = bodies(loop)
    for entry, end, result in zip(body.inputs[2:], body.outputs[1:], loop.outputs, strict=False):
        is_ranked = entry.shape is not None and end.shape is not None and len(entry.shape) == len(end.shape)
        if result.name and is_ranked and isinstance(entry.type, ir.TensorType):
            unsized = [None] * len(entry.shape or ())
            proto.value_info.append(onnx.helper.make_tensor_value_info(result.name, entry.type.dtype, unsized))


def _declare(proto: onnx.ValueInfoProto, value: ir.Value) -> None:
    proto.name = value.name or ""
    if isinstance(value.type, ir.TensorType):
        proto.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.dtype, dimensions_of(value)))
    elif value.type is not None:
        ir.serde.serialize_type_into(proto.type, value.type)


def _dimensions_in(proto: onnx.TypeProto) -> Dimensions | None:
    if not proto.tensor_type.HasField("shape"):
        return None
    return tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
        for size in proto.tensor_type.shape.dim
    )


def _is_known(size: int | str | None, symbols: set[str]) -> bool:
    return isinstance(size, int) or size in symbols


def _contradicts(declared: Dimensions | None, inferred: Dimensions | None, symbols: set[str]) -> bool:
    if declared is None or inferred is None:
        return False
    return len(declared) != len(inferred) or any(
        old != new and _is_known(old, symbols) and _is_known(new, symbols) and int in (type(old), type(new))
        for old, new in zip(declared, inferred, strict=True)
    )


def _fill_gaps(inferred: Dimensions | None, declared: Dimensions | None, symbols: set[str]) -> Dimensions | None:
    if declared is None:
        return inferred
    if inferred is None:
        return declared
    return tuple(
        new if old is None or _is_known(new, symbols) else old for new, old in zip(inferred, declared, strict=True)
    )
