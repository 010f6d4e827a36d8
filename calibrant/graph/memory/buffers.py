"""The memory that a model's activations need, and a table of buffers that they can share. Nothing is renamed."""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import onnx_ir as ir
import pyarrow as pa

from calibrant.graph.constant_nodes import lift_literals
from calibrant.graph.memory.liveness import Lifetime, constant_values, lifetimes
from calibrant.graph.scopes import is_op, operand, values_by_name, walk
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.records import Ref
from calibrant.store.documents import Document, put_table
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store

MOST_ROUNDS = 8
TABLE = pa.schema(
    [
        ("value", pa.string()),
        ("buffer", pa.int64()),
        ("bytes", pa.int64()),
        ("first_step", pa.int64()),
        ("last_step", pa.int64()),
    ]
)


class MemoryPlan(Document):
    """For one set of input shapes, with the nodes run in the graph's order. Weights do not count."""

    peak_bytes: int
    """The most that is live at once."""
    buffer_bytes: int
    """The sum of the buffers, each as large as its largest value."""
    unsized: int
    """How many values are left out, because their shapes depend on the data."""
    table: Ref
    """Parquet, with a row for each value: its buffer, its bytes, and the steps between which it is live."""


def plan_memory(store: Store, *, graph: Ref, shapes: dict[str, tuple[int, ...]]) -> Ref:
    """The plan of a float or an INT8 graph, given the shapes of its inputs."""
    model = get_graph(store, graph)
    sizes = value_sizes(model, shapes)
    spans = lifetimes(model, sizes)
    buffers, capacities = _assign_buffers(spans)
    rows = [
        dict(zip(TABLE.names, (value.name, buffer, span.size, span.first, span.last), strict=True))
        for span, buffer in zip(spans, buffers, strict=True)
        for value in span.values
    ]
    constants = constant_values(model)
    return MemoryPlan(
        peak_bytes=_peak(spans),
        buffer_bytes=sum(capacities),
        unsized=sum(name not in sizes and value not in constants for name, value in values_by_name(model).items()),
        table=put_table(store, pa.Table.from_pylist(rows, TABLE)),
    ).put(store)


def peak_bytes(model: ir.Model, sizes: Mapping[str, int]) -> int:
    """The most bytes of activations that are live at once, given each value's bytes by name."""
    return _peak(lifetimes(model, sizes))


def value_sizes(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The bytes of each value that the inputs' shapes decide. The model is left fit for nothing but `lifetimes`."""
    lift_literals(model)
    for value in model.graph.inputs:
        if value.name and value.name in shapes:
            value.shape = ir.Shape(shapes[value.name])
    # ONNX knows every operator, and Symbolic follows computed shapes: each goes on from where the other stops.
    for _ in range(MOST_ROUNDS):
        infer_shapes(model)
        if not _fill_in_shapes(model):
            break
    return {
        name: math.ceil(math.prod(value.shape.numpy()) * value.dtype.itemsize)
        for name, value in values_by_name(model).items()
        if _is_static(value) and value.shape is not None and value.dtype not in (None, ir.DataType.STRING)
    }


def _fill_in_shapes(model: ir.Model) -> bool:
    filled = sum(_assume_most(model, node) for node in walk(model.graph) if is_op(node, "NonZero")) > 0
    known = Symbolic(model)
    for value in (value for node in walk(model.graph) for value in node.outputs if not _is_static(value)):
        dims = known.dims(value)
        if dims is not None and len(numbers := [dim for dim in dims if isinstance(dim, int)]) == len(dims):
            value.shape, filled = ir.Shape(numbers), True
    return filled


def _assume_most(model: ir.Model, non_zero: ir.Node) -> bool:
    """Puts a node in the place of a NonZero that has the largest shape that it can give."""
    shape = operand(non_zero).shape
    if shape is None or not _is_static(operand(non_zero)):
        return False
    most = ir.Tensor(np.array([len(shape), math.prod(shape.numpy())], np.int64))
    non_zero.replace_input_with(0, ir.Value(name=f"{non_zero.outputs[0].name} at most", const_value=most))
    model.graph.initializers.add(operand(non_zero))
    non_zero.op_type = "ConstantOfShape"
    non_zero.attributes.add(ir.AttrTensor("value", ir.Tensor(np.zeros(1, np.int64))))
    return True


def _is_static(value: ir.Value) -> bool:
    return value.shape is not None and all(isinstance(dim, int) and dim >= 0 for dim in value.shape)


def _peak(spans: list[Lifetime]) -> int:
    changes = Counter[int]()
    for span in spans:
        changes[span.first] += span.size
        changes[span.last + 1] -= span.size
    return max(accumulate(changes[step] for step in sorted(changes)), default=0)


def _assign_buffers(spans: list[Lifetime]) -> tuple[list[int], list[int]]:
    """Each takes the smallest free buffer that fits, or else enlarges the largest. Returns buffers and their sizes."""
    buffers: list[int] = []
    capacities: list[int] = []
    busy: list[tuple[int, int]] = []
    free: list[tuple[int, int]] = []
    for span in spans:
        while busy and busy[0][0] < span.first:
            buffer = heapq.heappop(busy)[1]
            insort(free, (capacities[buffer], buffer))
        if free:
            buffer = free.pop(min(bisect_left(free, (span.size, 0)), len(free) - 1))[1]
            capacities[buffer] = max(capacities[buffer], span.size)
        else:
            buffer = len(capacities)
            capacities.append(span.size)
        heapq.heappush(busy, (span.last, buffer))
        buffers.append(buffer)
    return buffers, capacities
