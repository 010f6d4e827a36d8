"""Computes now what does not depend on the inputs' values, so that weights feed their layers directly.

A fold never makes the model much larger: a mask that is expanded from a scalar stays a node, and a table that
Gather reads is not stored a second time for its Transpose.
"""

from math import prod

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of, scalar_of, stored_constant, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.node_runner import NodeEvaluator
from calibrant.graph.operators import WEIGHT_CARRIERS, integers_of, measured_axes
from calibrant.graph.scopes import is_op, is_pure, is_read, producer_of, walk
from calibrant.graph.shapes.contents import pick
from calibrant.graph.shapes.inference import dimensions_of, infer_shapes
from calibrant.passes.canonical.remove_identities import passed_through
from calibrant.store.objects import Store

# How many elements a fold may add to the model.
FREE_ELEMENTS = 1024
# Folding reveals shapes, and shapes allow more folding. The bound keeps the time linear.
MOST_ROUNDS = 8


def fold_constants(model: ir.Model, store: Store) -> None:
    infer_shapes(model)
    evaluator = NodeEvaluator(model)
    for _ in range(MOST_ROUNDS):
        folder = _Folder(model, store, evaluator)
        if not sum(map(folder.fold, walk(model.graph))):
            break
        infer_shapes(model)


class _Folder:
    def __init__(self, model: ir.Model, store: Store, evaluator: NodeEvaluator) -> None:
        self.editor, self.store, self.evaluator = Editor(model), store, evaluator
        self.static: set[ir.Node | None] = set()
        """The nodes that depend on constants alone."""
        self.kept: set[str | None] = set()
        """By name, which folding keeps: values that a node reads at run time."""
        self.tables: set[str | None] = set()
        for node in walk(model.graph):
            inputs = [value for value in node.inputs if value is not None]
            if is_pure(node) and all(value.is_initializer() or value.producer() in self.static for value in inputs):
                self.static.add(node)
                continue
            self.kept.update(value.name for value in inputs)
            if is_op(node, "Gather"):
                table = inputs[0]
                while (producer := table.producer()) is not None and (source := passed_through(producer)) is not None:
                    table = source
                self.tables.add(table.name)

    def fold(self, node: ir.Node) -> bool:
        if not any(map(is_read, node.outputs)):
            return False
        if is_op(node, "If") and (condition := scalar_of(node.inputs[0])) is not None:
            take_branch(self.editor, node, bool(condition))
            return True
        if not is_pure(node) or is_op(node, "QuantizeLinear", "DequantizeLinear"):
            return False
        if is_op(node, "Range"):
            self._make_scalars(node)
        if all(value is None or tensor_of(value) is not None for value in node.inputs):
            return self._compute(node)
        if is_op(node, "CastLike"):
            return _spell_as_cast(node)
        return is_op(node, "Shape", "Gather", "Slice") and self._read_shape(node)

    def _compute(self, node: ir.Node) -> bool:
        if (source := passed_through(node)) is not None:
            if node.outputs[0].is_graph_output():
                return False
            self.editor.replace(node.outputs[0], source)
            self.editor.prune(node)
            return True
        if is_op(node, "Shape"):
            return self._read_shape(node)
        shapes = self.evaluator.output_sizes(node, [tensor_of(value) for value in node.inputs])
        if shapes is None or sum(map(prod, shapes)) > FREE_ELEMENTS + self._allowance(node):
            return False
        results = self.evaluator.run(node, [constant_of(value) for value in node.inputs])
        if results is None:
            return False
        # A step on the way to another fold is not worth a file.
        tensors = [
            stored_constant(self.store, result) if output.name in self.kept else ir.Tensor(result)
            for output, result in zip(node.outputs, results, strict=True)
        ]
        self.editor.replace_by_constants(node, tensors)
        return True

    def _make_scalars(self, node: ir.Node) -> None:
        """Runtimes accept a bound of shape [1] while it is computed, and refuse the model once it is a constant."""
        for index, value in enumerate(node.inputs):
            if (bound := constant_of(value)) is not None and bound.shape == (1,):
                self.editor.rewire(node, index, self.editor.constant(bound[0], f"{node.name}_bound"))

    def _allowance(self, node: ir.Node) -> int:
        """The elements of the inputs that folding will free, or that a layer needs in another layout."""
        staying = self.tables if is_op(node, *WEIGHT_CARRIERS) else self.kept
        freed = {value for value in node.inputs if value is not None and value.name not in staying}
        return sum(tensor.size for tensor in map(tensor_of, freed) if tensor is not None)

    def _read_shape(self, node: ir.Node) -> bool:
        """Folds a Shape, or a Gather or Slice of one, that gives only fixed sizes."""
        shape = node if is_op(node, "Shape") else producer_of(node.inputs[0], "Shape")
        measured = None if shape is None else shape.inputs[0]
        dimensions = dimensions_of(measured)
        # An output's shape is as its author declared it, which runtimes do not enforce.
        if shape is None or measured is None or dimensions is None or measured.is_graph_output():
            return False
        sizes = tuple(size if isinstance(size, int) else None for size in dimensions[measured_axes(shape)])
        picked = sizes if node is shape else pick(node, sizes, integers_of(node.inputs[1]))
        if picked is None or None in picked:
            return False
        layout = np.asarray(constant_of(node.inputs[1])).shape if is_op(node, "Gather") else (len(picked),)
        self.editor.replace_by_constants(node, [ir.Tensor(np.array(picked, np.int64).reshape(layout))])
        return True


def take_branch(editor: Editor, node: ir.Node, condition: bool) -> None:
    """Puts the nodes of one branch in the place of an If."""
    assert node.graph is not None
    branch = node.attributes["then_branch" if condition else "else_branch"].as_graph()
    results, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    for name in list(branch.initializers):
        node.graph.initializers.add(branch.initializers.pop(name))
    branch.remove(nodes)
    node.append(nodes)
    for output, result in zip(node.outputs, results, strict=True):
        editor.replace(output, result)
    editor.prune(node)


def _spell_as_cast(node: ir.Node) -> bool:
    """CastLike reads only the type of its second input. As a Cast it can be folded, or removed."""
    example = node.inputs[1]
    if example is None or example.dtype is None:
        return False
    node.op_type = "Cast"
    node.resize_inputs(1)
    node.attributes.add(ir.AttrInt64("to", int(example.dtype)))
    return True
