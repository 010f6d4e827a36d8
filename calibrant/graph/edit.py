"""Small edits that leave a graph valid: names unique, nodes in order, outputs as declared."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from calibrant.graph.names import Namer
from calibrant.graph.scopes import bodies, is_read, values_read, walk

Operand = ir.Value | ArrayLike | None
MICROSOFT = "com.microsoft"


class Editor:
    """Edits one model. Making one walks the model, so a pass makes just one."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.namer = Namer(model)

    def constant(self, array: ArrayLike | ir.TensorProtocol, stem: str, graph: ir.Graph | None = None) -> ir.Value:
        """A new initializer, by default of the main graph, where every scope can read it."""
        is_array = isinstance(array, np.ndarray | np.generic | Sequence | int | float)
        tensor: Any = ir.Tensor(np.asarray(array)) if is_array else array
        name = self.namer.fresh(stem)
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
        (self.model.graph if graph is None else graph).initializers.add(value)
        return value

    def before(self, node: ir.Node, stem: str | None = None) -> Cursor:
        assert node.graph is not None
        return Cursor(self, stem or node.name, node.graph, node)

    def after(self, value: ir.Value, stem: str | None = None) -> Cursor:
        """Right where the value is defined, so that all its readers can see what is written."""
        assert value.graph is not None
        if (producer := value.producer()) is None:
            return Cursor(self, stem or value.name, value.graph, next(iter(value.graph), None))
        return Cursor(self, stem or value.name, value.graph, producer, follows=True)

    def at_end(self, graph: ir.Graph | None, stem: str | None) -> Cursor:
        assert graph is not None
        return Cursor(self, stem, graph, None)

    def replace(
        self, old: ir.Value, new: ir.Value, *, uses: Iterable[tuple[ir.Node, int]] | None = None, rename: bool = False
    ) -> None:
        """Makes the readers of `old` (or just these `uses`) read `new`, but for the node that makes `new`.

        Where `old` is a graph's output, or with `rename`, its name, type and shape go along. An input keeps its name.
        """
        maker, graph = new.producer(), old.graph
        for reader, index in old.uses() if uses is None else uses:
            if reader is not maker:
                reader.replace_input_with(index, new)
        if graph is not None and old.is_graph_output():
            # An output is made by a node of its own graph, and has one name.
            if maker is None or new.graph is not graph or new.is_graph_output():
                new = self.at_end(graph, old.name)("Identity", new)
            for index, output in enumerate(graph.outputs):
                if output is old:
                    graph.outputs[index] = new
        elif not rename:
            return
        new.type, new.shape = old.type or new.type, old.shape
        if old.name and not old.is_graph_input():
            old.name, new.name = self.namer.fresh(f"{old.name}_replaced"), old.name

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Replaces and renames, and then prunes the nodes that made `old`."""
        self.replace(old, new, rename=True)
        self.release(old)

    def replace_by_constants(self, node: ir.Node, tensors: Sequence[ir.TensorProtocol]) -> None:
        """Puts initializers in the node's place, under the names of its outputs."""
        for output, tensor in zip(node.outputs, tensors, strict=True):
            if is_read(output):
                constant = self.constant(tensor, f"{output.name}_value", node.graph)
                if not output.is_graph_output():
                    constant.name = output.name
                self.replace(output, constant)
        self.prune(node)

    def prune(self, *nodes: ir.Node) -> None:
        """Removes each node if nothing reads it, and then the nodes and initializers that only it read."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node.graph is None or any(map(is_read, node.outputs)):
                continue
            for value in detach(node):
                if (producer := value.producer()) is not None:
                    pending.append(producer)
                else:
                    drop_if_unread(value)

    def release(self, *values: ir.Value | None) -> None:
        """Removes whatever only served to make these values, where nothing reads them any more."""
        for value in values:
            if value is not None and (producer := value.producer()) is not None:
                self.prune(producer)
            else:
                drop_if_unread(value)

    def rewire(self, node: ir.Node, index: int, value: ir.Value) -> None:
        """Gives a node another input, and releases the old one."""
        old = node.inputs[index]
        node.replace_input_with(index, value)
        self.release(old)

    def integers(self, numbers: ArrayLike, stem: str) -> ir.Value:
        """A new INT64 initializer, as for a shape or axes."""
        return self.constant(np.array(numbers, np.int64), stem)


@dataclass
class Cursor:
    """Writes a run of nodes at one place: `write("Mul", x, 2.0)`. `Editor.before`, `after` and `at_end` give one."""

    editor: Editor
    stem: str | None
    graph: ir.Graph
    anchor: ir.Node | None
    follows: bool = False

    def __call__(self, op: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.node(op, *operands, **attributes).outputs[0]

    def node(self, op: str, *operands: Operand, outputs: int = 1, domain: str = "", **attributes: Any) -> ir.Node:
        """A domain that the model lacks, such as `MICROSOFT`, is imported at version 1."""
        inputs, fresh, stem = [self.constant(each) for each in operands], self.editor.namer.fresh, self.stem or op
        values = [ir.Value(name=fresh(stem)) for _ in range(outputs)]
        node = ir.node(op, inputs, attributes, domain=domain, outputs=values, name=fresh(f"{stem}/{op}"))
        self.editor.model.opset_imports.setdefault(domain, 1)
        if self.anchor is None:
            self.graph.append(node)
        elif self.follows:
            self.anchor.append(node)
            self.anchor = node
        else:
            self.anchor.prepend(node)
        return node

    def constant(self, operand: Operand, role: str = "constant") -> ir.Value | None:
        """An operand that is no value becomes an initializer, in FP32 if it is of floats."""
        if operand is None or isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        return self.editor.constant(
            array.astype(np.float32) if array.dtype.kind == "f" else array, f"{self.stem}_{role}"
        )

    def reduce(self, op: str, value: ir.Value, axes: list[int], **attributes: Any) -> ir.Value:
        """The axes were an attribute until opset 18, and for ReduceSum until 13."""
        if self.editor.model.opset_imports[""] < (13 if op == "ReduceSum" else 18):
            return self(op, value, axes=axes, **attributes)
        return self(op, value, axes, **attributes)


def detach(node: ir.Node) -> list[ir.Value]:
    """Takes a node out of its graph, and returns the values that it and its bodies read."""
    read = values_read(node)
    for reader in (node, *(inner for body in bodies(node) for inner in walk(body))):
        for index in range(len(reader.inputs)):
            reader.replace_input_with(index, None)
    assert node.graph is not None
    node.graph.remove(node)
    return read


def drop_if_unread(value: ir.Value | None) -> None:
    """Removes an initializer that nothing reads."""
    if value is not None and value.is_initializer() and not is_read(value) and not value.is_graph_input():
        assert value.graph is not None and value.name
        del value.graph.initializers[value.name]
