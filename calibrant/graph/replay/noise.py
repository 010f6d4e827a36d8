"""Replaces each random operator by a look-up in a table of noise, so that one seed gives two models the same numbers.

A `seed` attribute would not do: its generator goes on from run to run, and each runtime has another.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array
from calibrant.graph.constants import scalar_of
from calibrant.graph.edit import Cursor, Editor
from calibrant.graph.scopes import bodies, input_at, is_op, is_read, operand, walk

SHAPED = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike")
DRAWING = (*SHAPED, "Bernoulli", "Multinomial", "Dropout")
TABLE_LENGTH = 1 << 18
FLOAT = int(ir.DataType.FLOAT)


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """By the names of their results: passes and other tools reorder nodes, and keep those."""
    return sorted(filter(_draws, walk(model.graph)), key=lambda node: node.outputs[0].name or "")


def fix_noise(editor: Editor, nodes: list[ir.Node], seed: ir.Value) -> None:
    """`seed` is an INT64 scalar below `TABLE_LENGTH`, as OpenVINO's Mod is inexact for large numbers.

    The model has opset 17 or later.
    """
    noise = _Noise(editor, seed)
    for number, node in enumerate(nodes):
        write = editor.before(node, "noise")
        stream = noise.stream(write, node, number)
        results = list(zip(node.outputs, _drawn(write, node, noise, stream), strict=False))
        for old, new in results:
            if is_read(old):
                editor.replace(old, new, rename=True)
        editor.prune(node)


def _draws(node: ir.Node) -> bool:
    if is_op(node, "Dropout"):
        return input_at(node, 2) is not None and scalar_of(node.inputs[2]) != 0
    return is_op(node, *DRAWING)


def _drawn(write: Cursor, node: ir.Node, noise: _Noise, stream: ir.Value) -> list[ir.Value]:
    number, like = node.attributes.get_float, input_at(node, 0)
    dtype = node.attributes.get_int("dtype")
    shape = (
        write("Identity", np.array(node.attributes.get_ints("shape"), int)) if like is None else write("Shape", like)
    )
    if node.op_type.startswith("RandomNormal"):
        drawn = write("Mul", noise.draw(write, "normal", shape, stream), number("scale", 1.0))
        drawn = write("Add", drawn, number("mean", 0.0))
    elif node.op_type.startswith("RandomUniform"):
        drawn = write("Mul", noise.draw(write, "uniform", shape, stream), number("high", 1.0) - number("low", 0.0))
        drawn = write("Add", drawn, number("low", 0.0))
    elif node.op_type == "Bernoulli":
        # As ONNX Runtime draws it, which is the opposite of what the operator's description says.
        drawn = write("Greater", noise.draw(write, "uniform", shape, stream), write("Cast", like, to=FLOAT))
    elif node.op_type == "Multinomial":
        samples = [node.attributes.get_int("sample_size", 1)]
        shape = write("Concat", write("Shape", like, end=1), samples, write("Shape", like, start=1), axis=0)
        logits = write("Unsqueeze", write("Cast", like, to=FLOAT), [1])
        drawn = write("ArgMax", write("Add", logits, noise.draw(write, "gumbel", shape, stream)), axis=2, keepdims=0)
        dtype = dtype or int(ir.DataType.INT32)
    else:
        ratio = 0.5 if node.inputs[1] is None else write("Cast", node.inputs[1], to=FLOAT)
        ratio = write("Where", operand(node, 2), ratio, 0.0)
        kept = write("GreaterOrEqual", noise.draw(write, "uniform", shape, stream), ratio)
        factors = write("Div", write("Cast", kept, to=FLOAT), write("Sub", 1.0, ratio))
        return [write("Mul", like, write("CastLike", factors, like)), kept]
    return [write("Cast", drawn, to=dtype or FLOAT) if dtype or like is None else write("CastLike", drawn, like)]


class _Noise:
    def __init__(self, editor: Editor, seed: ir.Value) -> None:
        self._seed = seed
        self._table = cache(lambda kind: editor.constant(_table(kind), f"{kind}_noise"))
        self._owners = {body: node for node in walk(editor.model.graph) for body in bodies(node)}

    def stream(self, write: Cursor, node: ir.Node, number: int) -> ir.Value:
        """A number that differs with the seed, the node and the iteration of each Loop around it."""
        stream, graph = self._scattered(write, write("Add", self._seed, number)), node.graph
        while graph in self._owners:
            if is_op(self._owners[graph], "Loop"):
                iteration = write("Reshape", graph.inputs[0], np.empty(0, int))
                stream = self._scattered(write, write("Add", stream, iteration))
            graph = self._owners[graph].graph
        return stream

    def draw(self, write: Cursor, kind: str, shape: ir.Value, stream: ir.Value) -> ir.Value:
        """Each line along the last axis is a stretch of the table, so a longer one starts with the same numbers."""
        sizes = write("Concat", [1, 1], shape, axis=0)
        lines = write("ReduceProd", write("Slice", sizes, [0], [-1]), keepdims=0)
        starts = self._scattered(write, write("Add", write("Range", 0, lines, 1), stream))
        places = write("Add", write("Unsqueeze", starts, [1]), write("Range", 0, write("Gather", sizes, -1), 1))
        return write("Reshape", write("Gather", self._table(kind), write("Mod", places, TABLE_LENGTH)), shape)

    def _scattered(self, write: Cursor, numbers: ir.Value) -> ir.Value:
        return write("Gather", self._table("places"), write("Mod", numbers, TABLE_LENGTH))


@cache
def _table(kind: str) -> Array:
    random = np.random.default_rng(list(kind.encode()))
    if kind == "places":
        return random.permutation(TABLE_LENGTH)
    drawn: Array = getattr(random, kind)(size=TABLE_LENGTH)
    return drawn.astype(np.float32)
