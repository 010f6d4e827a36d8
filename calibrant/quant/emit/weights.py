"""INT8 weights in the emitted graph: stored once, and read as integers or as float."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array, Floats
from calibrant.graph.edit import Cursor, Editor
from calibrant.quant.spec.blocks import from_blocks, unpack, width_of
from calibrant.quant.spec.fit import Fitted, Rounded
from calibrant.quant.spec.matrices import along_inputs, along_outputs
from calibrant.quant.spec.plan import Layer
from calibrant.quant.spec.precision import Precision, Precisions
from calibrant.store.graphs import stored_tensor
from calibrant.store.objects import Store


def variant_for(fitted: Fitted, users: list[Layer], precisions: Precisions) -> Precision:
    """The one version of a weight that is stored: that for its lowest user, or else any."""
    fitting = [precision for precision in Precision if (users[0].weight, precision) in fitted.weights]
    return next(
        (precision for precision in fitting if any(precisions[layer.name] == precision for layer in users)), fitting[-1]
    )


def multipliers(owner: Layer, rounded: Rounded) -> list[Floats]:
    """What the integers are multiplied by to give the weight."""
    factors = [along_inputs(owner, 1 / rounded.factors)] if rounded.factors.size else []
    return [along_outputs(owner, rounded.scales), *factors]


def read_grid(store: Store, owner: Layer, rounded: Rounded) -> tuple[Floats, Array]:
    """A block-wise weight's scales and packed zero points. Each output has a row."""
    assert rounded.block_scales and rounded.zero_points
    outputs = owner.shape[owner.axis]
    scales = np.fromfile(store.path(rounded.block_scales), np.float32).reshape(outputs, -1)
    return scales, np.fromfile(store.path(rounded.zero_points), np.uint8).reshape(outputs, -1)


def restore(store: Store, owner: Layer, rounded: Rounded) -> Floats:
    if rounded.block:
        (scales, packed), bits = read_grid(store, owner, rounded), rounded.variant.bits
        levels = np.fromfile(store.path(rounded.integers), np.uint8).reshape(*scales.shape, -1)
        blocks = unpack(levels, bits, rounded.block).astype(np.float32)
        blocks -= unpack(packed, bits, scales.shape[1])[..., None]
        blocks *= scales[..., None]
        rows = from_blocks(blocks, width_of(owner))
        rows /= rounded.factors if rounded.factors.size else 1
        return np.ascontiguousarray(np.moveaxis(rows, 0, owner.axis))
    weight = np.fromfile(store.path(rounded.integers), np.int8).reshape(owner.shape).astype(np.float32)
    for multiplier in multipliers(owner, rounded):
        weight *= multiplier
    return weight


@dataclass
class HeldWeight:
    store: Store
    editor: Editor
    expand: Callable[[Cursor, HeldWeight], ir.Value]
    owner: Layer
    """The layer whose view of the weight it was rounded for."""
    rounded: Rounded

    @cached_property
    def integers(self) -> ir.Value:
        tensor = stored_tensor(self.store, self.rounded.integers, ir.DataType.INT8, self.owner.shape)
        return self.editor.constant(tensor, f"{self.owner.weight}_int8")

    @cached_property
    def floats(self) -> ir.Value:
        """Made in the main graph, where runtimes compute it once, at load."""
        weight, factors = self.with_factors, multipliers(self.owner, self.rounded)[1:]
        return self.editor.after(weight)("Mul", weight, factors[0]) if factors else weight

    @cached_property
    def with_factors(self) -> ir.Value:
        """In float, for an input that is divided by the factors."""
        return self.expand(self.editor.after(self.integers), self)

    def dequantized(self, write: Cursor, scales: Floats) -> ir.Value:
        return write("DequantizeLinear", self.integers, scales, np.zeros(len(scales), np.int8), axis=self.owner.axis)

    def rows(self, write: Cursor, indices: ir.Value | None) -> ir.Value:
        """Only the rows that are looked up become float."""
        rows = write("Cast", write("Gather", self.integers, indices), to=int(ir.DataType.FLOAT))
        for multiplier in multipliers(self.owner, self.rounded):
            rows = write("Mul", rows, write("Gather", multiplier, indices) if multiplier.ndim == 2 else multiplier)
        return rows
