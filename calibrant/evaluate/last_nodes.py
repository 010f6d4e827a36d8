"""What the last nodes of a model say about an output: a Softmax makes it, or a Concat joins unlike parts in it."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calibrant.arrays import Array

RESHAPING = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
MOVING = RESHAPING | {"Transpose"}


def maker_of(value: ir.Value) -> str:
    """The operator that computes the value's numbers, looking past those that only move them."""
    while (node := value.producer()) and node.op_type in MOVING and node.inputs[0]:
        value = node.inputs[0]
    return node.op_type if node else ""


def unzipped(output: ir.Value) -> ir.Value:
    """The scores that a ZipMap gives their classes' names, or else the output itself."""
    value = output
    while (node := value.producer()) and node.op_type in ("Identity", "ZipMap") and node.inputs[0]:
        value = node.inputs[0]
        if node.op_type == "ZipMap":
            return value
    return output


class Tail:
    """The Concats at the end of an output, nested ones included, with the moves between and after them.

        boxes ---.
                 Concat -> Reshape --.
        scores --'                   Concat -> Transpose -> output
        another head ----------------'

    Replaying these nodes on part numbers, in place of data, tells which part each element of the output is from.
    """

    def __init__(self, output: ir.Value) -> None:
        self.values: list[ir.Value] = []
        """Each after those that it is made of; the output is last."""
        self.parts: list[ir.Value] = []
        seen: set[ir.Value] = set()
        pending = [(output, False)]
        while pending:
            value, expanded = pending.pop()
            if expanded:
                self.values.append(value)
            elif value not in seen:
                seen.add(value)
                pending.append((value, True))
                if maker_of(value) == "Concat":
                    pending.extend((source, False) for source in reversed(_sources(value)))
                else:
                    self.parts.append(value)

    def number_elements(self, shapes: Mapping[ir.Value, NDArray[np.int64]]) -> Array:
        """An array like the output that holds each element's part, given the shapes of `values` in one run."""
        dtype = np.min_scalar_type(len(self.parts))
        numbers = {part: np.full(shapes[part], index, dtype) for index, part in enumerate(self.parts)}
        for value in self.values:
            if value in numbers or not (node := value.producer()):
                continue
            sources = [numbers[source] for source in _sources(value)]
            if node.op_type == "Concat":
                axis = node.attributes.get_int("axis", 1)
                numbers[value] = np.concatenate([source for source in sources if source.size] or sources[:1], axis)
            elif node.op_type == "Transpose":
                numbers[value] = sources[0].transpose(node.attributes.get_ints("perm"))
            else:
                numbers[value] = sources[0]
            numbers[value] = numbers[value].reshape(shapes[value])
        return numbers[self.values[-1]]


def _sources(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    assert node is not None
    return [source for source in (node.inputs if node.op_type == "Concat" else node.inputs[:1]) if source]
