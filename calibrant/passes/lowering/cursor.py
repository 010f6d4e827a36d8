"""Writes the nodes that take one node's place."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from calibrant.graph.edit import Cursor, Editor, Operand
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import is_read
from calibrant.graph.shapes.symbolic import Symbolic


class Lowering(Cursor):
    """Each node that it writes has the old one's origins, and dims that are known at once."""

    def __init__(self, editor: Editor, old: ir.Node, known: Symbolic) -> None:
        assert old.graph is not None
        super().__init__(editor, old.name, old.graph, old)
        self.old, self.known = old, known
        self._written: list[ir.Node] = []

    def node(self, op: str, *operands: Operand, outputs: int = 1, domain: str = "", **attributes: Any) -> ir.Node:
        node = super().node(op, *operands, outputs=outputs, domain=domain, **attributes)
        inherit(node, self.old)
        self.known.visit(node)
        self._written.append(node)
        return node

    def finish(self, results: Sequence[ir.Value | None]) -> None:
        """Puts the results in the place of the old node's outputs."""
        for old, new in zip(self.old.outputs, results, strict=False):
            if new is not None and is_read(old):
                self.editor.replace(old, new, rename=True)
        self.editor.prune(*self._written, self.old)
