"""Writes a run of nodes at one place in a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from calibrant.graph.edit import Editor

Operand = ir.Value | ArrayLike | None


class Cursor:
    """Operands that are not values become initializers."""

    def __init__(
        self, editor: Editor, stem: str | None, *, before: ir.Node | None = None, after: ir.Node | None = None
    ):
        self._editor, self._stem, self._before, self._after = editor, stem or "", before, after

    @classmethod
    def following(cls, editor: Editor, value: ir.Value) -> "Cursor":
        """Right where the value is defined, so that all its readers can see what is written."""
        assert value.graph is not None
        if (producer := value.producer()) is None:
            return cls(editor, value.name, before=value.graph[0])
        return cls(editor, value.name, after=producer)

    def constant(self, operand: Operand, role: str = "constant") -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        return self._editor.constant(
            array.astype(np.float32) if array.dtype.kind == "f" else array, f"{self._stem}_{role}"
        )

    def node(self, op: str, *operands: Operand, outputs: int = 1, **attributes: Any) -> ir.Node:
        inputs = [self.constant(operand) for operand in operands]
        where: dict[str, Any] = {"before": self._before, "after": self._after}
        node = self._editor.add_node(op, inputs, stem=self._stem, outputs=outputs, attributes=attributes, **where)
        if self._after is not None:
            self._after = node
        return node

    def __call__(self, op: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.node(op, *operands, **attributes).outputs[0]


def reroute(old: ir.Value, write: Callable[[], ir.Value]) -> ir.Value:
    """Hands the readers and the name of `old` to what `write` makes, which may itself read `old`."""
    uses, graph = list(old.uses()), old.graph
    assert graph is not None
    new = write()
    for reader, index in uses:
        reader.replace_input_with(index, new)
    if not old.is_graph_input():
        old.name, new.name = new.name, old.name
    new.type, new.shape = ir.TensorType(ir.DataType.FLOAT), old.shape
    for index, output in enumerate(graph.outputs):
        if output is old:
            graph.outputs[index] = new
    return new
