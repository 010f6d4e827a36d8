"""Names that are unique in the whole model, and the same on every run."""

from collections.abc import Iterable

import onnx_ir as ir

from calibrant.graph.scopes import defined_values, scopes, walk


class NamePool:
    """Hands out `stem`, then `stem_2`, `stem_3` and so on, passing over those that are taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {"", *taken}
        self._last_number: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem = stem or "value"
        while name in self._taken:
            number = self._last_number[stem] = self._last_number.get(stem, 1) + 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name


class Namer(NamePool):
    """Fresh names for a model: no node or value of any scope has them."""

    def __init__(self, model: ir.Model) -> None:
        names = (*(value.name for value in _values(model)), *(node.name for node in walk(model.graph)))
        super().__init__(filter(None, names))


def make_names_unique(model: ir.Model) -> None:
    """Renames values and nodes that have no name or another's. The model's inputs and outputs keep theirs."""
    namer = Namer(model)
    interface = dict.fromkeys((*model.graph.inputs, *model.graph.outputs))
    seen = {"", None}
    for value in dict.fromkeys((*interface, *_values(model))):
        if value.name in seen:
            value.name = namer.fresh(value.name or "")
        seen.add(value.name)
    seen = {"", None}
    for node in walk(model.graph):
        if node.name in seen:
            node.name = namer.fresh(node.name or node.op_type)
        seen.add(node.name)


def _values(model: ir.Model) -> list[ir.Value]:
    return [value for graph in scopes(model.graph) for value in defined_values(graph)]
