"""Tiny generative models with random weights and Optimum's ports: one layer of attention with a cache."""

import numpy as np
from support.graphs import load, model_of

from calibrant.graph.parts import join
from calibrant.store.graphs import get_graph, put_graph

WORDS, WIDTH = 200, 32
CACHE = f"float[batch, 1, {{}}, {WIDTH}]"
SQUARE = (WIDTH, WIDTH)
CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "second": [1], "middle": [1, 2], "shut": -1e9}
WEIGHTS = {"table": (WORDS, WIDTH), "places": (128, WIDTH), "head": (WIDTH, WORDS)} | {f"w{n}": SQUARE for n in "qkvo"}


def _layer(end, *, past, positions="position_ids", mask="attention_mask", context=""):
    """Each name ends in `end`. With `context`, the decoder adds that value to each token."""
    keep = "Concat <axis = 2> (past_key_values.0.{0}, new_{0}@)" if past else "Identity(new_{0}@)"
    text = f"""
        words@ = Gather(table, input_ids)  place@ = Gather(places, {positions})  x@ = Sum(words@, place@{context})
        q@ = MatMul(x@, wq)  k@ = MatMul(x@, wk)  v@ = MatMul(x@, wv)
        query@ = Unsqueeze(q@, second)  new_key@ = Unsqueeze(k@, second)  new_value@ = Unsqueeze(v@, second)
        "present.0.key@" = {keep.format("key")}  "present.0.value@" = {keep.format("value")}
        sizes@ = Shape("present.0.key@")  two@ = Add(one, one)  total@ = Gather(sizes@, two@)
        given@ = Shape(input_ids)  count@ = Gather(given@, one)  from@ = Sub(total@, count@)
        all@ = Range(zero, total@, one)  own@ = Range(from@, total@, one)  column@ = Unsqueeze(own@, second)
        earlier@ = LessOrEqual(all@, column@)
        {f"wide@ = Unsqueeze({mask}, middle) real@ = Cast <to = 9> (wide@)" if mask else "real@ = Identity(earlier@)"}
        seen@ = And(earlier@, real@)  turned@ = Transpose <perm = [0, 1, 3, 2]> ("present.0.key@")
        scores@ = MatMul(query@, turned@)  masked@ = Where(seen@, scores@, shut)  weights@ = Softmax(masked@)
        mixed@ = MatMul(weights@, "present.0.value@")  flat@ = Squeeze(mixed@, second)
        o@ = MatMul(flat@, wo)  y@ = Add(x@, o@)  logits@ = MatMul(y@, head)
    """
    for kind in ("key", "value"):
        text = text.replace(f"past_key_values.0.{kind}", f'"past_key_values.0.{kind}"')
    return text.replace("@", end)


def _outputs(end=""):
    cache = CACHE.format("total")
    return f'float[batch, n, {WORDS}] logits{end}, {cache} "present.0.key{end}", {cache} "present.0.value{end}"'


PASTS = ", ".join(f'{CACHE.format("past")} "past_key_values.0.{kind}"' for kind in ("key", "value"))


def decoder(*, merged=False, edit=lambda text: text):
    """`edit` changes the text of the graph. The names of a merged decoder's cached branch end in `_cached`."""
    inputs = f"int64[batch, n] input_ids, int64[batch, total] attention_mask, int64[batch, n] position_ids, {PASTS}"
    body = _layer("", past=True)
    if merged:
        inputs += ", bool[1] use_cache_branch"
        body = f"""logits, "present.0.key", "present.0.value" = If(use_cache_branch) <
            then_branch = cached () => ({_outputs("_cached")}) {{ {_layer("_cached", past=True)} }},
            else_branch = first () => ({_outputs("_first")}) {{ {_layer("_first", past=False)} }} >"""
    return model_of(edit(f"g ({inputs}) => ({_outputs()}) {{ {body} }}"), **CONSTANTS, **WEIGHTS)


def encoder_decoder(store, *, cached=True):
    """The stored graph of a folder with an encoder, a decoder and perhaps a decoder with a past."""
    states = f"float[batch, read, {WIDTH}]"
    files = {
        "encoder_model.onnx": model_of(
            f"g (int64[batch, read] input_ids) => ({states} last_hidden_state)"
            "{ words = Gather(table, input_ids) last_hidden_state = MatMul(words, wq) }",
            **WEIGHTS,
        )
    }
    for file, past in (("decoder_model.onnx", False), ("decoder_with_past_model.onnx", True))[: 1 + cached]:
        inputs = f"int64[batch, n] input_ids, {states} encoder_hidden_states" + f", {PASTS}" * past
        body = _layer("", past=past, positions="zero", mask=None, context=", summary")
        summary = "summary = ReduceMean <axes = [1]> (encoder_hidden_states)"
        files[file] = model_of(f"g ({inputs}) => ({_outputs()}) {{ {summary} {body} }}", **CONSTANTS, **WEIGHTS)
    return put_graph(store, join({file: get_graph(store, load(store, model)) for file, model in files.items()}))


def prompts(rows=80, length=12):
    return {"input_ids": np.random.default_rng(3).integers(WORDS, size=(rows, length))}
