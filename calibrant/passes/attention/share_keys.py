"""Lets the heads of a group read one copy of their keys and values, where the source repeats the cache for each.

queries [batch, key heads * group, tokens, width]  ->  [batch, key heads, group * tokens, width]
"""

import onnx_ir as ir

from calibrant.graph.edit import Editor
from calibrant.graph.origins import inherit
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.passes.attention.block import attention_blocks, summed_masks
from calibrant.passes.attention.heads import TURNED
from calibrant.store.objects import Store


def share_keys(model: ir.Model, store: Store) -> None:
    found = attention_blocks(model, lambda block: block.attention.context)
    if found is None or not (blocks := [each for each in found[0] if each.group > 1]):
        return
    editor = Editor(model)
    biases: dict[object, ir.Value] = {}
    for block in blocks:
        attention, width = block.attention, block.keys.width
        write = editor.before(attention.context, f"{attention.context.outputs[0].name}_shared")
        queries, keys = block.queries.split(write), block.keys.split(write)
        rows = write("Reshape", queries, [0, block.keys.count, -1, width])
        product = write.node("MatMul", rows, write("Transpose", keys, perm=list(TURNED)))
        scores = write("Mul", product.outputs[0], block.scale)
        if attention.masks:
            if (key := (attention.masks, block.queries.tokens, block.group, write.graph)) not in biases:
                shape = write("Concat", [1, 1], write("Shape", queries, start=2, end=3), [1], axis=0)
                bias = write("Expand", summed_masks(write, attention.masks), shape)
                biases[key] = write("Tile", bias, [1, 1, block.group, 1])
            scores = write("Add", scores, biases[key])
        context = write.node("MatMul", write("Softmax", scores, axis=-1), block.values.split(write))
        inherit(product, attention.scores)
        inherit(context, attention.context)
        heads = write("Reshape", context.outputs[0], [0, block.queries.count, -1, width])
        editor.take_over(attention.context.outputs[0], heads)
    infer_shapes(model)
