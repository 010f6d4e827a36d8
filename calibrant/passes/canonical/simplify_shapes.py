"""Removes the shape arithmetic that exporters leave, and the operators that it proves to do nothing."""

import numpy as np
import onnx_ir as ir

from calibrant.graph.edit import Editor
from calibrant.graph.operators import BROADCASTING, RESHAPING, integers_of, permutation_of
from calibrant.graph.scopes import input_at, is_op, producer_of, walk
from calibrant.graph.shapes.contents import WIDE_INTEGERS
from calibrant.graph.shapes.dims import Dim, Dims, constant_target
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.passes.canonical.fold_constants import take_branch
from calibrant.store.objects import Store

# A constant shape lets inference go further, which can make more shapes constant.
MOST_ROUNDS = 4


def simplify_shapes(model: ir.Model, store: Store) -> None:
    for _ in range(MOST_ROUNDS):
        if not _Simplifier(model).run():
            return
        infer_shapes(model)


class _Simplifier:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.editor, self.known = model, Editor(model), Symbolic(model)
        self.input_axes = {
            dim: (value, axis)
            for value in reversed(model.graph.inputs)
            for axis, dim in enumerate(self.known.dims(value) or ())
        }
        self.lengths: dict[tuple[Dim, int], ir.Value] = {}
        self.computed: dict[tuple[object, ...], ir.Value] = {}
        self.targets: dict[tuple[int, ...], ir.Value] = {}
        self.released: list[ir.Value | None] = []

    def run(self) -> bool:
        changed = False
        rules = self._bypass, self._fold, self._reuse, self._turn_in_place, self._reshape, self._skip_expands
        for node in list(walk(self.model.graph)):
            if node.domain == "" and node.inputs and node.outputs:
                changed |= any(rule(node) for rule in rules)
        self.editor.release(*self.released)
        for node in walk(self.model.graph):
            if is_op(node, "If") and (condition := self.known.contents(node.inputs[0])) in ((0,), (1,)):
                take_branch(self.editor, node, condition == (1,))
                changed = True
        return changed

    def _bypass(self, node: ir.Node) -> bool:
        """Drops a node whose output is its input."""
        if not is_op(node, *RESHAPING, "Expand", "Slice", "Cast") or node.outputs[0].is_graph_output():
            return False
        source, result = node.inputs[0], node.outputs[0]
        assert source is not None
        dims = self.known.dims(source)
        if node.op_type == "Cast":
            idle = source.dtype == node.attributes.get_int("to")
        else:
            idle = dims is not None and dims == self.known.dims(result)
            # A Slice that goes backwards keeps the length too.
            if node.op_type == "Slice" and input_at(node, 4) is not None:
                idle = idle and min(integers_of(node.inputs[4]) or [0]) > 0
        if idle:
            self._replace(node, source)
        return idle

    def _fold(self, node: ir.Node) -> bool:
        """Makes a known number a constant, and reads a length from the model's input, not from an activation."""
        result = node.outputs[0]
        contents, dims = self.known.contents(result), self.known.dims(result)
        if not contents or dims is None or result.dtype not in WIDE_INTEGERS or result.is_graph_output():
            return False
        assert result.dtype is not None
        if all(isinstance(dim, int) for dim in contents):
            numbers = np.array(contents).astype(result.dtype.numpy()).reshape([-1] * len(dims))
            self._replace(node, self.editor.constant(numbers, f"{result.name}_folded"))
            return True
        shape = node if is_op(node, "Shape") else producer_of(node.inputs[0], "Shape")
        if shape is None or shape.inputs[0] in self.model.graph.inputs or result.dtype != ir.DataType.INT64:
            return False
        if len(contents) != 1 or contents[0] is None or contents[0] not in self.input_axes:
            return False
        self._replace(node, self._length(contents[0], len(dims)))
        return True

    def _reuse(self, node: ir.Node) -> bool:
        """Computes a length once in a scope, where each layer would measure its own cache."""
        result = node.outputs[0]
        contents, dims = self.known.contents(result), self.known.dims(result)
        if not contents or None in contents or dims is None or result.dtype is None or result.is_graph_output():
            return False
        first = self.computed.setdefault((contents, dims, result.dtype, node.graph), result)
        if first is not result:
            self._replace(node, first)
        return first is not result

    def _length(self, dim: Dim, rank: int) -> ir.Value:
        if (dim, rank) not in self.lengths:
            if rank:
                value, axis = self.input_axes[dim]
                length = self.editor.after(value, "length")("Shape", value, start=axis, end=axis + 1)
            else:
                vector = self._length(dim, 1)
                length = self.editor.after(vector, "length")("Squeeze", vector)
            self.lengths[dim, rank] = length
        return self.lengths[dim, rank]

    def _turn_in_place(self, node: ir.Node) -> bool:
        """Exporters swap the last two axes by merging the others into one, transposing, and splitting them again."""
        transpose = producer_of(node.inputs[0], "Transpose") if is_op(node, "Reshape") else None
        merge = None if transpose is None else producer_of(transpose.inputs[0], "Reshape")
        if transpose is None or merge is None or permutation_of(transpose, 3) != (0, 2, 1):
            return False
        source, merged, result = map(self.known.dims, (merge.inputs[0], merge.outputs[0], node.outputs[0]))
        if not source or not merged or merged[1:] != source[-2:] or result != (*source[:-2], *merged[:0:-1]):
            return False
        order = [*range(len(source) - 2), len(source) - 1, len(source) - 2]
        turned = self.editor.before(node, "Transpose").node("Transpose", merge.inputs[0], perm=order)
        self.known.visit(turned)
        self._replace(node, turned.outputs[0])
        return True

    def _reshape(self, node: ir.Node) -> bool:
        """Gives a Reshape a constant shape, and lets it read past the reshaping before it."""
        result = self.known.dims(node.outputs[0])
        if not is_op(node, "Reshape") or result is None:
            return False
        source = node.inputs[0]
        earlier = producer_of(source, *RESHAPING)
        candidates = [earlier.inputs[0]] if earlier else []
        if integers_of(node.inputs[1]) is None:
            candidates.append(source)
        for candidate in candidates:
            target = self._target(node, self.known.dims(candidate) or (), result)
            if target is not None:
                self._rewire(node, [candidate, self._constant(target)])
                node.attributes.pop("allowzero", None)
                self._bypass(node)
                return True
        return False

    def _target(self, reshape: ir.Node, source: Dims, result: Dims) -> list[int] | None:
        target = constant_target(source, result)
        # Beside a copied length that turns out to be 0, a -1 fails. The model may only gain one that it had.
        if target and -1 in target and 0 in target and -1 not in (self.known.contents(reshape.inputs[1]) or ()):
            return None
        return target

    def _constant(self, target: list[int]) -> ir.Value:
        key = tuple(target)
        if key not in self.targets:
            self.targets[key] = self.editor.integers(target, "shape")
        return self.targets[key]

    def _skip_expands(self, node: ir.Node) -> bool:
        """An operator that broadcasts anyway has no use for an expanded operand."""
        if not is_op(node, *BROADCASTING) or is_op(node, "PRelu"):
            return False
        changed = False
        for index, value in enumerate(node.inputs):
            if (expand := producer_of(value, "Expand")) is None:
                continue
            inputs = [*node.inputs[:index], expand.inputs[0], *node.inputs[index + 1 :]]
            shapes = [dims for operand in inputs if (dims := self.known.dims(operand)) is not None]
            result = self.known.dims(node.outputs[0])
            if len(shapes) == len(inputs) and self.known.algebra.broadcast_shapes(*shapes) == result:
                self._rewire(node, inputs)
                changed = True
        return changed

    def _rewire(self, node: ir.Node, inputs: list[ir.Value | None]) -> None:
        self.released.extend(node.inputs)
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)

    def _replace(self, node: ir.Node, value: ir.Value) -> None:
        self.editor.replace(node.outputs[0], value)
        self.released.append(node.outputs[0])
