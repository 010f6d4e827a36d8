"""Makes ONNX Runtime's MultiHeadAttention of a block of attention and its cache.

The operator is given the model's own mask as its bias, so padding on either side, holes and windows give the source's
results. GroupQueryAttention takes lengths, and refuses a batch of several tokens after a past. So where heads share
their keys, each token's group of queries becomes that many rows, and no key is repeated:

    [batch, tokens, group * key heads * width]  ->  [batch, tokens * group, key heads * width]
"""

import onnx_ir as ir

from calibrant.graph.edit import MICROSOFT, Cursor, Editor
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import operand, producer_of, use_count
from calibrant.graph.shapes.fused import FUSED_ATTENTION
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.passes.attention.block import Block, attention_blocks, summed_masks
from calibrant.passes.attention.head_order import interleave_groups
from calibrant.passes.attention.heads import AS_IT_IS, Heads, heads_of
from calibrant.store.objects import Store

# The kernel gives each head of keys to one thread. With fewer, the MatMuls of `share-keys` read prompts faster.
FEWEST_KEY_HEADS = 3


def fuse_attention(model: ir.Model, store: Store) -> None:
    if (found := attention_blocks(model, lambda block: block.merge)) is None:
        return
    blocks, known = found
    fuser = _Fuser(Editor(model), known)
    chosen = [block for block in blocks if block.keys.count >= FEWEST_KEY_HEADS]
    for block in chosen:
        if block.group == 1 or interleave_groups(fuser.editor, store, known, block):
            fuser.fuse(block)
    if chosen:
        infer_shapes(model)


class _Fuser:
    def __init__(self, editor: Editor, known: Symbolic) -> None:
        self.editor, self.known = editor, known
        self.shared: dict[object, ir.Value] = {}

    def fuse(self, block: Block) -> None:
        result, width = block.merge.outputs[0], block.keys.width
        write = self.editor.before(block.merge, f"{result.name}_attention")
        queries = block.queries.joined(write, self.known)
        is_split = block.keys.order == block.values.order == AS_IT_IS
        keys, values = (
            each.value if is_split else each.joined(write, self.known) for each in (block.keys, block.values)
        )
        bias = self._bias(write, block, queries, keys, key_axis=2 if is_split else 1)
        if block.group > 1:
            queries = write("Reshape", queries, [0, -1, block.keys.count * width])
        inputs = [queries, keys, values, *([] if bias is None else [None, None, bias])]
        fused = write.node(
            "MultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=block.keys.count, scale=block.scale
        )
        fused.metadata_props[FUSED_ATTENTION] = "1"
        inherit(fused, block.attention.scores, block.attention.context)
        context = fused.outputs[0]
        if block.group > 1:
            context = write("Reshape", context, [0, -1, block.queries.count * width])
        if block.visible is not None:
            if (key := (block.visible, write.graph)) not in self.shared:
                self.shared[key] = write("Squeeze", block.visible, [1])
            context = write("Mul", context, self.shared[key])
        self.editor.take_over(result, context)
        if is_split:
            self._take_in_cache(fused)

    def _bias(self, write: Cursor, block: Block, queries: ir.Value, keys: ir.Value, key_axis: int) -> ir.Value | None:
        """The sum of the masks with a row for each query: the kernel broadcasts only over the batch and the heads."""
        masks = block.attention.masks
        key = masks, write.graph, *((each.batch, each.count, each.tokens) for each in (block.queries, block.keys))
        if masks and key not in self.shared:
            rows, columns = write("Shape", queries, start=1, end=2), self._length(write, keys, key_axis)
            # ONNX Runtime 1.20 misreads a bias that has several rows of the batch and one head.
            heads = write("Where", write("Equal", write("Shape", queries, end=1), 1), [1], [block.keys.count])
            bias = write("Expand", summed_masks(write, masks), write("Concat", [1], heads, rows, columns, axis=0))
            if block.group > 1:
                copies = write("Tile", bias, [1, 1, 1, block.group])
                bias = write("Reshape", copies, write("Concat", [0, 0, -1], columns, axis=0))
            self.shared[key] = bias
        return self.shared.get(key)

    def _length(self, write: Cursor, keys: ir.Value, axis: int) -> ir.Value:
        """Not read from the joined cache, which the fused node is to make."""
        if (cache := self._cache(keys)) is None:
            return write("Shape", keys, start=axis, end=axis + 1)
        past, new = cache
        added = write("Shape", new.value, start=new.order[2], end=new.order[2] + 1)
        return write("Add", write("Shape", past, start=2, end=3), added)

    def _cache(self, present: ir.Value) -> tuple[ir.Value, Heads] | None:
        """The past and the new heads of which these keys or values are joined."""
        concat = producer_of(present, "Concat")
        if concat is None or len(concat.inputs) != 2 or concat.attributes.get_int("axis") not in (2, -2):
            return None
        new = heads_of(self.known, operand(concat, 1))
        return (operand(concat), new) if new is not None and new.factor == 1 else None

    def _take_in_cache(self, fused: ir.Node) -> None:
        """Lets the node append to the cache itself, if no other node reads the result."""
        presents = [operand(fused, 1), operand(fused, 2)]
        caches = [each for each in map(self._cache, presents) if each is not None]
        if len(caches) != 2 or caches[0][1].tokens != caches[1][1].tokens:
            return
        if any(use_count(each) != 1 or each.graph is not fused.graph for each in presents):
            return
        write = self.editor.before(fused, f"{fused.outputs[0].name}_cached")
        fused.resize_inputs(8)
        fused.resize_outputs(3)
        for index, (present, (past, new)) in enumerate(zip(presents, caches, strict=True), start=1):
            fused.replace_input_with(index, new.joined(write, self.known))
            fused.replace_input_with(index + 5, past)
            fused.outputs[index].name = self.editor.namer.fresh(f"{present.name}_cached")
            self.editor.take_over(present, fused.outputs[index])
