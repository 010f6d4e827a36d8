"""Nodes that gather the tokens which attention reads into `[1, tokens, width]`, and spread them out again."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from calibrant.graph.edit import Editor
from calibrant.graph.origins import METADATA_PREFIX
from calibrant.passes.attention.pattern import Mask

# A score that a mask lowers by this much has a weight of exactly zero. The mildest masks in use are -10,000.
MASKED_BY = 5000.0
# On a Gather that moves each head's part of a token to that head, or back: the number of heads.
HEADS = f"{METADATA_PREFIX}heads"


class Packer:
    """Keeps each token that some query can attend to or a pooling weighs, and the first of each row.

    A row that is masked throughout attends to all of its tokens, and so keeps them.
    """

    def __init__(
        self,
        editor: Editor,
        masks: Mapping[Mask, bool],
        weights: Sequence[ir.Value],
        example: ir.Value,
        before: ir.Node,
    ) -> None:
        """`example` is any `[batch, sequence, width]` value that is known before the node, as the others must be.

        A mask maps to whether only kept tokens ask through it. `weights` are those of a pooling.
        """
        self._editor, self._write = editor, editor.before(before, "tokens")
        self._splits: dict[int, ir.Value] = {}
        self._merges: dict[int, ir.Value] = {}
        grid = self._write("Shape", example, end=2)
        self._kept = self._read_tokens(masks, weights, grid)
        kept = self._write("Reshape", self._kept, [-1])
        self._length = self._write("Gather", grid, 1)
        self._places = self._write("NonZero", kept)
        # A dropped token gets the slot of the one before it: any finite numbers will do.
        self._slots = self._write("Reshape", self._write("Sub", self._write("CumSum", kept, 0), 1), grid)

    def pack(self, value: ir.Value, width: int, before: ir.Node) -> ir.Value:
        return self._gather(value, width, self._places, before)

    def unpack(self, packed: ir.Value, width: int) -> ir.Value:
        return self._gather(packed, width, self._slots)

    def unpack_heads(self, packed: ir.Value, heads: int, width: int) -> ir.Value:
        """Gives `[batch, heads, sequence, width]` in the one copy that a Transpose would have made."""
        if heads not in self._splits:
            firsts = self._write("Mul", self._write("Unsqueeze", self._slots, [1]), heads)
            self._splits[heads] = self._write("Add", firsts, np.arange(heads)[:, None])
        return _marked(self._gather(packed, width, self._splits[heads]), heads)

    def pack_heads(self, value: ir.Value, heads: int, width: int, before: ir.Node) -> ir.Value:
        """The reverse of `unpack_heads`."""
        if heads not in self._merges:
            places = self._write("Unsqueeze", self._places, [2])
            other_heads = self._write("Mul", self._write("Div", places, self._length), heads - 1)
            offsets = self._write("Mul", self._write("Add", other_heads, np.arange(heads)), self._length)
            self._merges[heads] = self._write("Add", places, offsets)
        gathered = _marked(self._gather(value, width, self._merges[heads], before), heads)
        return self._editor.after(gathered)("Reshape", gathered, [1, -1, heads * width])

    def blank(self, output: ir.Value, rank: int) -> None:
        """Makes a graph's `[batch, sequence, ...]` output zero at the dropped tokens."""
        kept = self._write("Unsqueeze", self._kept, range(2, rank)) if rank > 2 else self._kept
        factor = self._write("Cast", kept, to=int(output.dtype or ir.DataType.FLOAT))
        blanked = self._editor.at_end(output.graph, f"{output.name}_blanked")("Mul", output, factor)
        self._editor.replace(output, blanked, uses=())

    def _read_tokens(self, masks: Mapping[Mask, bool], weights: Sequence[ir.Value], grid: ir.Value) -> ir.Value:
        """`[batch, sequence]`: 1 for each token to keep, and else 0."""
        write = self._write
        read = [self._any(write("Cast", each, to=int(ir.DataType.BOOL)), [2]) for each in dict.fromkeys(weights)]
        blind = []
        for mask, is_asked_by_kept in masks.items():
            added = mask.tensor if mask.fill is None else write("Where", mask.tensor, *map(float, mask.fill))
            most = write.reduce("ReduceMax", added, [3], keepdims=1)
            if is_asked_by_kept:
                # A query that is masked throughout attends to every key, which matters only if it is kept itself.
                blind.append(self._any(write("Less", most, -MASKED_BY / 2), [1, 3]))
                most = write("Max", most, -MASKED_BY / 2)
            read.append(self._any(write("GreaterOrEqual", added, write("Sub", most, MASKED_BY)), [1, 2]))
        later = write("Slice", write("Expand", write("Max", *read), grid), [1], [2**62], [1])
        kept = write("Pad", later, [0, 1, 0, 0], 1.0)
        if blind:
            kept = write("Max", kept, write.reduce("ReduceMax", write("Mul", write("Max", *blind), kept), [1]))
        return write("Cast", kept, to=int(ir.DataType.INT64))

    def _any(self, flags: ir.Value, axes: list[int]) -> ir.Value:
        return self._write.reduce("ReduceMax", self._write("Cast", flags, to=int(ir.DataType.FLOAT)), axes, keepdims=0)

    def _gather(self, value: ir.Value, width: int, indices: ir.Value, before: ir.Node | None = None) -> ir.Value:
        stem = f"{value.name}_tokens"
        write = self._editor.after(value, stem) if before is None else self._editor.before(before, stem)
        return write("Gather", write("Reshape", value, [-1, width]), indices)


def _marked(gathered: ir.Value, heads: int) -> ir.Value:
    gather = gathered.producer()
    assert gather is not None
    gather.metadata_props[HEADS] = str(heads)
    return gathered
