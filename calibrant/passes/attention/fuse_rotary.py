"""Makes ONNX Runtime's RotaryEmbedding of `x * cos + Concat(-second half, first half) * sin`.

The operator looks its angles up by position. It is given the model's own `cos` and `sin` as tables with one row for
each token of the call, so any `position_ids`, and any scaling of the frequencies, give the source's results.
"""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of
from calibrant.graph.edit import MICROSOFT, Cursor, Editor
from calibrant.graph.operators import BROADCASTING, UNARY, axes_of, sliced_axes, slices_of
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import is_op, operand, producer_of, sole_reader, walk
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.passes.attention.heads import SWAPPED, heads_of
from calibrant.store.objects import Store

MOST_STEPS = 8


@dataclass(frozen=True)
class _Rotation:
    x: ir.Value
    result: ir.Value
    cos: ir.Value
    sin: ir.Value
    width: int
    """How many of each head's first channels turn."""


def fuse_rotary(model: ir.Model, store: Store) -> None:
    if not any(is_op(node, "Neg") for node in walk(model.graph)):
        return
    known, editor = Symbolic(model), Editor(model)
    tables: dict[object, list[ir.Value]] = {}
    for add in walk(model.graph):
        rotation = _rotation(known, add)
        if rotation is None or (heads := heads_of(known, rotation.x)) is None or heads.factor != 1:
            continue
        write = editor.before(add, f"{rotation.result.name}_rotary")
        x = heads.joined(write, known)
        key = rotation.cos, rotation.sin, heads.batch, heads.tokens, add.graph
        if key not in tables:
            tables[key] = _tables(write, rotation, x)
        sizes = {"num_heads": heads.count, "rotary_embedding_dim": rotation.width}
        fused = write.node("RotaryEmbedding", x, *tables[key], domain=MICROSOFT, **sizes)
        inherit(fused, add)
        split = write("Reshape", fused.outputs[0], [0, 0, heads.count, heads.width])
        editor.take_over(rotation.result, write("Transpose", split, perm=list(SWAPPED)))
    if tables:
        infer_shapes(model)


def _tables(write: Cursor, rotation: _Rotation, x: ir.Value) -> list[ir.Value]:
    """The row of each token, and the tables of cosines and of sines."""
    grid, half = write("Shape", x, end=2), rotation.width // 2
    shape = write("Concat", write("Shape", x, end=1), [1], write("Shape", x, start=1, end=2), [half], axis=0)
    halves = (write("Slice", each, [0], [half], [-1]) for each in (rotation.cos, rotation.sin))
    tables = [write("Reshape", write("Expand", each, shape), [-1, half]) for each in halves]
    return [write("Reshape", write("Range", 0, write.reduce("ReduceProd", grid, [0], keepdims=0), 1), grid), *tables]


def _rotation(known: Symbolic, add: ir.Node) -> _Rotation | None:
    products = [producer_of(value, "Mul") for value in add.inputs] if is_op(add, "Add") else []
    for straight, crossed in permutations(filter(None, products), 2):
        for x, cos in permutations(filter(None, straight.inputs)):
            for swapped, sin in permutations(filter(None, crossed.inputs)):
                dims = known.dims(x) or ()
                if len(dims) != 4 or not isinstance(width := dims[3], int) or known.dims(add.outputs[0]) != dims:
                    continue
                if _swaps_halves(swapped, x, width) and all(_is_angles(known, each, width) for each in (cos, sin)):
                    return _Rotation(*_whole_heads(known, x, add.outputs[0], width), cos, sin, width)
    return None


def _swaps_halves(value: ir.Value, x: ir.Value, width: int) -> bool:
    concat = _last_axis_concat(value, 4)
    negate = None if concat is None else producer_of(concat.inputs[0], "Neg")
    if concat is None or negate is None or width % 2:
        return False
    second, first = _channels(operand(negate), width), _channels(operand(concat, 1), width)
    return first == (x, range(width // 2)) and second == (x, range(width // 2, width))


def _whole_heads(known: Symbolic, x: ir.Value, result: ir.Value, turned: int) -> tuple[ir.Value, ir.Value]:
    """Where only the first channels turn: the heads that they are cut from, and the result with the others."""
    cut, reader = producer_of(x, "Slice"), sole_reader(result)
    concat = None if reader is None else _last_axis_concat(reader.outputs[0], 4)
    if cut is not None and concat is not None and isinstance(width := (known.dims(cut.inputs[0]) or (None,))[-1], int):
        whole = operand(cut)
        rest = _channels(operand(concat, 1), width)
        if _channels(x, width) == (whole, range(turned)) and rest == (whole, range(turned, width)):
            return whole, concat.outputs[0]
    return x, result


def _channels(value: ir.Value, width: int) -> tuple[ir.Value, range] | None:
    """The heads, `width` wide, of which the value is some channels, and which."""
    if (cut := producer_of(value, "Slice")) is not None and (slices := slices_of(cut, 4) or {}).keys() == {3}:
        return operand(cut), range(width)[slices[3]]
    split = producer_of(value, "Split")
    if split is not None and split.attributes.get_int("axis", 0) in (-1, 3) and len(split.outputs) == 2:
        size, is_first = (value.shape or (None,))[-1], value is split.outputs[0]
        if isinstance(size, int):
            return operand(split), range(size) if is_first else range(width - size, width)
    return None


def _last_axis_concat(value: ir.Value, rank: int) -> ir.Node | None:
    concat = producer_of(value, "Concat")
    is_pair = concat is not None and len(concat.inputs) == 2 and concat.attributes.get_int("axis") in (-1, rank - 1)
    return concat if is_pair else None


def _is_angles(known: Symbolic, value: ir.Value, width: int) -> bool:
    """Whether all heads get the same factors, and channels half a head apart do too."""
    dims = known.dims(value) or ()
    return dims[-1:] == (width,) and dims[-3:-2] in ((), (1,)) and _has_equal_halves(known, value, MOST_STEPS)


def _has_equal_halves(known: Symbolic, value: ir.Value | None, steps: int) -> bool:
    dims = known.dims(value)
    if value is None or dims is None or not steps:
        return False
    if dims[-1:] in ((), (1,)):
        return True
    if (array := constant_of(value)) is not None:
        first, second = np.array_split(array, 2, axis=-1)
        return np.array_equal(first, second)
    if (concat := _last_axis_concat(value, len(dims))) is not None:
        return concat.inputs[0] is concat.inputs[1]
    node = value.producer()
    if node is not None and is_op(node, *BROADCASTING):
        return all(_has_equal_halves(known, each, steps - 1) for each in node.inputs)
    return node is not None and _keeps_channels(known, node) and _has_equal_halves(known, node.inputs[0], steps - 1)


def _keeps_channels(known: Symbolic, node: ir.Node) -> bool:
    """Whether the node treats all places of its input's last axis alike, and leaves that axis last."""
    rank = len(known.dims(node.inputs[0]) or ()) if node.inputs else 0
    if is_op(node, "Gather") and rank:
        return node.attributes.get_int("axis", 0) % rank != rank - 1
    if is_op(node, "Slice", "Squeeze"):
        axes = sliced_axes(node, rank) if node.op_type == "Slice" else axes_of(node, rank)
        return axes is not None and rank - 1 not in axes
    # An Unsqueeze of the last axis never gets here: its result has one channel.
    return is_op(node, *UNARY, "Unsqueeze", "Expand")
