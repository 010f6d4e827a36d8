"""Edits that the speed passes share."""

from collections.abc import Iterable

import onnx_ir as ir

from calibrant.graph.edit import Editor, drop_if_unread


def release(editor: Editor, values: Iterable[ir.Value | None]) -> None:
    """Removes whatever only served to make these values, where nothing reads them any more."""
    for value in values:
        if value is not None and (producer := value.producer()) is not None:
            editor.prune(producer)
        else:
            drop_if_unread(value)


def rewire(editor: Editor, node: ir.Node, index: int, value: ir.Value) -> None:
    """Gives a node another input, and releases the old one."""
    old = node.inputs[index]
    node.replace_input_with(index, value)
    release(editor, [old])
