"""On its way out: use `Editor.before`, `after` and `replace`."""

from collections.abc import Callable

import onnx_ir as ir

from calibrant.graph import edit

Operand = edit.Operand


class Cursor(edit.Cursor):
    def __init__(self, editor: edit.Editor, stem: str | None, *, before: ir.Node):
        super().__init__(**vars(editor.before(before, stem)))

    @staticmethod
    def following(editor: edit.Editor, value: ir.Value) -> edit.Cursor:
        return editor.after(value)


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
