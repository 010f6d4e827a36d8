"""Rotary embeddings and attention with a cache, spelled as PyTorch exports them."""

import numpy as np
import pytest
from support.graphs import after_passes, load, model_of, operators, rewritten

from calibrant.graph.memory.buffers import value_sizes
from calibrant.graph.scopes import walk
from calibrant.store.graphs import get_graph

WIDTH = 8
MASK = """
    old = Shape<start=2, end=3>(past_key0)   new = Shape<start=1, end=2>(x)   all = Add(old, new)
    first = Squeeze(old)   end = Squeeze(all)   columns = Range(zero, end, one)   places = Range(first, end, one)
    rows = Unsqueeze(places, last)   gap = Sub(rows, columns)
    earlier = GreaterOrEqual(gap, zero)   near = Less(gap, window)   band = And(earlier, near)
    flags = Cast<to=9>(mask)   real = Unsqueeze(flags, middle)   kept = Gather<axis=3>(real, columns)
    seen = And(band, kept)
"""
ANGLES = """
    place = Cast<to=1>(positions)   column = Unsqueeze(place, last)   turns = Mul(column, frequencies)
    twice = Add(turns, turns)
    angles = Concat<axis=-1>(turns, {second_half})   by_head = Unsqueeze(angles, second)
    cos = Cos(by_head)   sin = Sin(by_head)
"""
ROTARY = """
    {x}_turning = Slice({x}, start, turned, last)
    {x}_low = Slice({x}_turning, start, half, last)   {x}_high = Slice({x}_turning, half, far, last)
    {x}_minus = Neg({x}_high)   {x}_swapped = Concat<axis=-1>({x}_minus, {x}_low)
    {x}_a = Mul({x}_turning, cos)   {x}_b = Mul(sin, {x}_swapped)   {x}_sum = Add({x}_a, {x}_b)
    {ending}
"""
CACHE = """
    present_{kind}@ = Concat<axis=-2>(past_{kind}@, {new})
    {kind}_length@ = Shape<start=2, end=3>(present_{kind}@)   {kind}_wide@ = Unsqueeze(present_{kind}@, third)
    {kind}_copies@ = Expand({kind}_wide@, copies)
    {kind}_shape@ = Concat<axis=0>(start, heads, {kind}_length@, width)
    {kind}@ = Reshape({kind}_copies@, {kind}_shape@)
"""
LAYER = """
    q@ = MatMul(h@, wq@)   qb@ = Add(q@, bq@)   qs@ = Reshape(qb@, split)
    square@ = Mul(qs@, qs@)   mean@ = ReduceMean<axes=[{norm_axis}]>(square@)   root@ = Sqrt(mean@)
    unit@ = Div(qs@, root@)   qn@ = Mul(unit@, gain)   qt@ = Transpose<perm=[0,2,1,3]>(qn@)
    k@ = MatMul(h@, wk@)   ks@ = Reshape(k@, split)   kt@ = Transpose<perm=[0,2,1,3]>(ks@)
    v@ = MatMul(h@, wv@)   vs@ = Reshape(v@, split)   vt@ = Transpose<perm=[0,2,1,3]>(vs@)
    {rotary}
    {cache}
    turned_keys@ = Transpose<perm=[0,1,3,2]>(key@)   ka@ = Mul(turned_keys@, scale)   qa@ = Mul(qt@_rotated, scale)
    scores@ = MatMul(qa@, ka@)
    cut@ = Slice(seen, start, key_length@, last)   bias@ = Where(cut@, nothing, lowest)   masked@ = {masking}
    weights@ = Softmax(masked@)   lost@ = IsNaN(weights@)   guarded@ = Where(lost@, nothing, weights@)
    mixed@ = MatMul(guarded@, value@)   back@ = Transpose<perm=[0,2,1,3]>(mixed@)   joined@ = Reshape(back@, merge)
    out@ = MatMul(joined@, wo@)   {result} = Add(out@, h@)
"""


def decoder(key_heads=3, group=2, turned=WIDTH, window=99, lowest=-np.inf, sizes="batch tokens past total", **spelling):
    """Two layers with normalized queries, rotary embeddings, shared keys and a cache."""
    spelling = {"norm_axis": 3, "second_half": "turns", "masking": "Add(scores@, bias@)"} | spelling
    heads, (batch, tokens, past, total) = key_heads * group, sizes.split()
    partly = "{x}_rest = Slice({x}, turned, far, last)   {x}_rotated = Concat<axis=3>({x}_sum, {x}_rest)"
    ending = "{x}_rotated = Identity({x}_sum)" if turned == WIDTH else partly
    layer = LAYER.format(
        rotary="".join(ROTARY.format(x=x, ending=ending.format(x=x)) for x in ("qt@", "kt@")),
        cache=CACHE.format(kind="key", new="kt@_rotated") + CACHE.format(kind="value", new="vt@"),
        result="RESULT",
        **spelling,
    )
    layers = "".join(layer.replace("@", str(index)).replace("RESULT", f"h{index + 1}") for index in range(2))
    caches = [f"{kind}{index}" for index in range(2) for kind in ("key", "value")]
    pasts = ", ".join(f"float[{batch}, {key_heads}, {past}, {WIDTH}] past_{name}" for name in caches)
    presents = ", ".join(f"float[{batch}, {key_heads}, {total}, {WIDTH}] present_{name}" for name in caches)
    wide, narrow = heads * WIDTH, key_heads * WIDTH
    shapes = {"wq": (16, wide), "bq": (wide,), "wk": (16, narrow), "wv": (16, narrow), "wo": (wide, 16)}
    return model_of(
        f"""decoder (float[{batch}, {tokens}, 16] x, int64[{batch}, {total}] mask, int64[{batch}, {tokens}] positions,
                     {pasts}) => (float[{batch}, {tokens}, 16] h2, {presents}) {{
            h0 = Identity(x)  {MASK}
            {ANGLES.format(**spelling)} {layers} }}""",
        **{f"{name}{index}": shape for name, shape in shapes.items() for index in range(2)},
        **{"zero": 0, "one": 1, "window": window, "nothing": 0.0, "lowest": float(lowest), "scale": 0.6},
        **{"start": [0], "second": [1], "third": [2], "last": [-1], "middle": [1, 2], "far": [2**62]},
        **{"turned": [turned], "half": [turned // 2], "heads": [heads], "width": [WIDTH], "gain": (WIDTH,)},
        **{"split": [0, 0, -1, WIDTH], "merge": [0, 0, wide], "copies": [1, 1, group, 1, 1]},
        frequencies=(turned // 2,),
    )


def call(model, mask, tokens):
    """Feeds whose last `tokens` places are new, at positions in no order."""
    random, mask = np.random.default_rng(3), np.array(mask)
    batch, past = len(mask), mask.shape[1] - tokens
    feeds = {"mask": mask, "positions": random.integers(0, 50, (batch, tokens))}
    feeds["x"] = random.standard_normal((batch, tokens, 16), np.float32)
    for value in model.graph.input[3:]:
        heads = value.type.tensor_type.shape.dim[1].dim_value
        feeds[value.name] = random.standard_normal((batch, heads, past, WIDTH), np.float32)
    return feeds


def calls(model):
    """Padding on both sides and holes; a prompt, several tokens after a past, and one."""
    mask = [[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0], [1, 0, 1, 0, 1, 1]]
    return [call(model, mask, tokens) for tokens in (6, 3, 1)] + [call(model, [[1]], 1)]


@pytest.mark.parametrize("turned", [WIDTH, 4])
def test_rotary_embeddings_are_fused_and_share_their_tables(store, turned):
    model = decoder(turned=turned)
    fused = rewritten(store, model, "fuse-rotary", *calls(model))
    nodes = [node for node in walk(fused.graph) if node.op_type == "RotaryEmbedding"]
    assert len(nodes) == 4 and len({node.inputs[1:] for node in nodes}) == 1
    assert {node.attributes.get_int("rotary_embedding_dim") for node in nodes} == {turned}
    assert not operators(fused)["Neg"]


def test_angles_that_differ_between_the_halves_are_no_rotation(store):
    model = decoder(second_half="twice")
    assert not operators(rewritten(store, model, "fuse-rotary", *calls(model)))["RotaryEmbedding"]


@pytest.mark.parametrize(
    "options",
    [{}, {"group": 1}, {"window": 2}, {"lowest": -3e38}, {"lowest": -3e38, "masking": "Where(cut@, scores@, lowest)"}],
    ids=str,
)
def test_attention_takes_in_its_cache_and_keeps_any_mask(store, options):
    model = decoder(**options)
    fused = rewritten(store, model, "fuse-attention", *calls(model))
    nodes = [node for node in walk(fused.graph) if node.op_type == "MultiHeadAttention"]
    assert [[value.name for value in node.outputs[1:]] for node in nodes] == [
        [f"present_key{index}", f"present_value{index}"] for index in range(2)
    ]
    assert nodes[0].inputs[5] is nodes[1].inputs[5], "the mask is worked out once"
    assert not operators(fused)["Softmax"] and not operators(fused)["Transpose"]


def test_fixed_lengths_are_fused_too(store):
    model = decoder(sizes="1 2 3 5")
    fused = rewritten(store, model, "fuse-attention", call(model, [[0, 1, 1, 1, 1]], 2))
    assert operators(fused)["MultiHeadAttention"] == 2


def test_blocks_that_end_in_another_order_than_they_begin_share_a_mask(store):
    block = """qs@ = Reshape(@, split)  q@ = Transpose<perm=[0,2,1,3]>(qs@)  k@ = Transpose<perm=[0,2,3,1]>(qs@)
        s@ = MatMul(q@, k@)  m@ = Add(s@, bias)  p@ = Softmax(m@)  c@ = MatMul(p@, q@)
        t@ = Transpose<perm=[0,2,1,3]>(c@)  """
    text = f"""g (float[n, m, 16] a, float[n, m, 16] b, float[n, 1, 1, m] bias) => (float[n, m, 16] y) {{
        {block.replace("@", "a")} {block.replace("@", "b")}
        rb = Reshape(tb, merge)  ra = Reshape(ta, merge)  y = Add(ra, rb) }}"""
    fused = rewritten(store, model_of(text, split=[0, 0, 4, 4], merge=[0, 0, 16]), "fuse-attention")
    assert operators(fused)["MultiHeadAttention"] == 2


def test_a_mild_fill_is_not_taken_for_an_added_mask(store):
    model = decoder(lowest=-3, masking="Where(cut@, scores@, lowest)")
    assert operators(rewritten(store, model, "share-keys", *calls(model)))["Softmax"] == 2


@pytest.mark.parametrize("options", [{"key_heads": 1}, {"key_heads": 2, "window": 2}, {"norm_axis": 2}], ids=str)
def test_keys_are_not_repeated_where_attention_stays_unfused(store, options):
    """A norm across the heads might depend on their order, which fusing changes."""
    model = decoder(**options)
    shared = rewritten(store, model, "share-keys", *calls(model))
    assert operators(shared)["Softmax"] == 2
    assert {node.op_type for node, _ in shared.graph.outputs[2].uses()} == {"MatMul"}


def test_memory_planning_sees_through_the_fused_nodes(store):
    model = decoder()
    fused = get_graph(store, after_passes(store, load(store, model)))
    sizes = value_sizes(fused, {name: array.shape for name, array in calls(model)[1].items()})
    assert (sizes["h1"], sizes["present_key1"]) == (4 * 3 * 3 * 16, 4 * 3 * 3 * 6 * WIDTH)
