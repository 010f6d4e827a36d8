"""Block-wise weights in the emitted graph, for ONNX Runtime's MatMulNBits and GatherBlockQuantized."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Floats
from calibrant.graph.constants import stored_constant
from calibrant.graph.edit import MICROSOFT, Cursor, Operand
from calibrant.quant.emit.layers import Site, bias_node
from calibrant.quant.emit.weights import HeldWeight, read_grid
from calibrant.quant.spec.blocks import width_of
from calibrant.quant.spec.tags import tag
from calibrant.store.graphs import stored_tensor

# At this level the kernel quantizes its inputs and multiplies in integers. At any other it is many times slower.
INTEGER_LEVEL = 4


@dataclass
class HeldBlocks(HeldWeight):
    _scales: dict[bytes, ir.Value] = field(default_factory=dict)

    @cached_property
    def integers(self) -> ir.Value:
        bits = self.rounded.variant.bits
        shape = self._outputs, self._blocks, self.rounded.block * bits // 8
        tensor = stored_tensor(self.store, self.rounded.integers, ir.DataType.UINT8, shape)
        return self.editor.constant(tensor, f"{self.owner.weight}_int{bits}")

    @cached_property
    def floats(self) -> ir.Value:
        """In standard operators, as ONNX Runtime does not fold a GatherBlockQuantized at load."""
        write = self.editor.after(self.integers)
        blocks = self._unpacked(write, self.integers, [0, 0, -1])
        zero_points = write("Slice", self._unpacked(write, self._zero_points, [0, -1, 1]), [0], [self._blocks], [1])
        blocks = write("Mul", write("Sub", blocks, zero_points), write("Unsqueeze", self._own_scales, [2]))
        rows = self._finished(write, write("Reshape", blocks, [0, -1]))
        return write("Transpose", rows, perm=[1, 0]) if self.owner.axis else rows

    def rows(self, write: Cursor, indices: ir.Value | None) -> ir.Value:
        if self.owner.axis:
            return write("Gather", self.floats, indices)
        grid = self._own_scales, self._zero_points
        rows = write("GatherBlockQuantized", self._end_to_end, indices, *grid, domain=MICROSOFT, **self._format)
        rows.type = ir.TensorType(ir.DataType.FLOAT)
        return self._finished(write, rows)

    def multiply(self, site: Site, value: ir.Value) -> None:
        scales = self._scaled(site.gain * np.float32(site.node.attributes.get_float("alpha", 1.0)))
        operands: list[Operand] = [value, self.integers, scales, self._zero_points]
        operands += [None, site.bias] if site.bias.any() else []
        sizes = {"K": width_of(self.owner), "N": self._outputs}
        product = site.write(
            "MatMulNBits", *operands, domain=MICROSOFT, accuracy_level=INTEGER_LEVEL, **sizes, **self._format
        )
        tag(product.producer(), site.layer.name)
        self.editor.take_over(bias_node(site.layer, site.node).outputs[0], product)

    @property
    def _outputs(self) -> int:
        return self.owner.shape[self.owner.axis]

    @property
    def _blocks(self) -> int:
        return math.ceil(width_of(self.owner) / self.rounded.block)

    @property
    def _format(self) -> dict[str, int]:
        return {"bits": self.rounded.variant.bits, "block_size": self.rounded.block}

    @cached_property
    def _zero_points(self) -> ir.Value:
        packed = read_grid(self.store, self.owner, self.rounded)[1]
        return self.editor.constant(packed, f"{self.owner.weight}_zero_points")

    def _scaled(self, gain: Floats) -> ir.Value:
        """Layers that share the weight share its scales too, if the same was folded into them."""
        key = gain.tobytes()
        if key not in self._scales:
            scales = read_grid(self.store, self.owner, self.rounded)[0] * gain[:, None]
            self._scales[key] = self.editor.constant(stored_constant(self.store, scales), f"{self.owner.weight}_scales")
        return self._scales[key]

    @property
    def _own_scales(self) -> ir.Value:
        return self._scaled(np.ones(self._outputs, np.float32))

    @cached_property
    def _end_to_end(self) -> ir.Value:
        """The same bytes, as GatherBlockQuantized reads them."""
        return self.editor.after(self.integers)("Reshape", self.integers, [0, -1])

    def _unpacked(self, write: Cursor, packed: ir.Value, shape: list[int]) -> ir.Value:
        levels = write("Cast", packed, to=int(ir.DataType.FLOAT))
        if self.rounded.variant.bits == 4:
            pairs = write("Floor", write("Div", write("Unsqueeze", levels, [-1]), [1.0, 16.0]))
            levels = write("Mod", pairs, 16.0, fmod=1)
        return write("Reshape", levels, shape)

    def _finished(self, write: Cursor, rows: ir.Value) -> ir.Value:
        """Without the padding and the factors."""
        if width_of(self.owner) % self.rounded.block:
            rows = write("Slice", rows, [0], [width_of(self.owner)], [-1])
        return write("Mul", rows, 1 / self.rounded.factors) if self.rounded.factors.size else rows
