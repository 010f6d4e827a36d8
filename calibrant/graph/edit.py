"""Small edits that leave a graph valid: names unique, nodes in order, outputs as declared."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from calibrant.graph.names import Namer
from calibrant.graph.scopes import bodies, is_read, values_read, walk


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

    def add(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        *,
        before: ir.Node | None = None,
        after: ir.Node | None = None,
        stem: str = "",
        **attributes: Any,
    ) -> ir.Value:
        """Adds a node with one output, and returns that."""
        return self.add_node(op, inputs, before=before, after=after, stem=stem, attributes=attributes).outputs[0]

    def reduce(self, op: str, value: ir.Value, axes: list[int], **arguments: Any) -> ir.Value:
        """Adds a reduction other than ReduceSum. Opset 18 moved their axes from an attribute to an input."""
        if self.model.opset_imports[""] < 18:
            return self.add(op, [value], axes=axes, **arguments)
        return self.add(op, [value, self.integers(axes, f"{value.name}_axes")], **arguments)

    def add_node(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        *,
        before: ir.Node | None = None,
        after: ir.Node | None = None,
        graph: ir.Graph | None = None,
        stem: str = "",
        outputs: int = 1,
        domain: str = "",
        attributes: dict[str, Any] | None = None,
    ) -> ir.Node:
        """Adds a node beside another, or else at the end of `graph` (by default the main one)."""
        stem = stem or op
        values = [ir.Value(name=self.namer.fresh(stem)) for _ in range(outputs)]
        name = self.namer.fresh(f"{stem}/{op}")
        node = ir.node(op, inputs, attributes, domain=domain, outputs=values, name=name)
        if before is not None:
            before.prepend(node)
        elif after is not None:
            after.append(node)
        else:
            (self.model.graph if graph is None else graph).append(node)
        return node

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Makes every reader of `old` read `new`, but for the node that makes `new`. Graph outputs keep their names."""
        maker = new.producer()
        for reader, index in old.uses():
            if reader is not maker:
                reader.replace_input_with(index, new)
        if old.is_graph_output():
            self._replace_output(old, new)

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Gives `new` the readers, name and shape of `old`, and prunes the nodes that made `old`."""
        name, producer = old.name, old.producer()
        assert producer is not None
        self.replace(old, new)
        self.prune(producer)
        new.name, new.type, new.shape = name, old.type, old.shape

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

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        graph = old.graph
        assert graph is not None
        # An output is made by a node of its own graph, and has one name.
        if new.producer() is None or new.graph is not graph or new.is_graph_output():
            new = self.add_node("Identity", [new], graph=graph, stem=old.name or "").outputs[0]
        name, old.name = old.name, self.namer.fresh(f"{old.name}_replaced")
        new.name = name
        new.type, new.shape = old.type or new.type, old.shape
        for index, output in enumerate(graph.outputs):
            if output is old:
                graph.outputs[index] = new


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
