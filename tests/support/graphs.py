"""Small models in ONNX text, and the checks that every pass must meet."""

from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper

from calibrant.config.passes import PassOptions
from calibrant.graph.node_runner import open_plainly
from calibrant.graph.protos import body_protos
from calibrant.graph.scopes import walk
from calibrant.modelio.load import load_model
from calibrant.passes.pipeline import pass_names
from calibrant.passes.registry import OPTIONAL
from calibrant.passes.runner import run_pass
from calibrant.runtime.ort import open_session
from calibrant.store.graphs import get_graph


def model_of(text, opset=17, ir_version=10, imports="", **constants):
    """A constant is an array, a list of INT64 numbers, a number, or the shape of random FP32 weights as a tuple."""
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}{imports}]>\n{text}')
    random = np.random.default_rng(0)
    for name, content in constants.items():
        if isinstance(content, tuple):
            content = random.normal(0, 0.3, content).astype(np.float32)
        array = np.asarray(content, np.float32 if type(content) is float else None)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def random_feeds(model, length=3):
    """Normal floats, true conditions and integers of 2. An axis that is not fixed has `length` entries."""
    random, feeds = np.random.default_rng(1), {}
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in (value for value in model.graph.input if value.name not in weights):
        kind = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        shape = [dim.dim_value or length for dim in kind.shape.dim]
        feeds[value.name] = np.asarray(random.normal(size=shape) if dtype.kind == "f" else np.full(shape, 2), dtype)
    return feeds


def outputs_of(model, feeds):
    """Of a ModelProto or a file, as written."""
    return open_plainly(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, 1).run(None, feeds)


def assert_same_outputs(actual, expected, tolerance=1e-4):
    for got, wanted in zip(actual, expected, strict=True):
        scale = np.abs(wanted[np.isfinite(wanted)].astype(np.float64)).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, strict=True)


def load(store, model):
    path = store.scratch_path(".onnx")
    path.write_bytes(model.SerializeToString())
    return load_model(store, path)


def after_passes(store, graph, until=None, **options):
    """The graph after the default passes, or after those that come before the pass `until`."""
    names = pass_names(PassOptions(extra=(until,)) if until in OPTIONAL else PassOptions(**options))
    for name in names[: names.index(until)] if until else names:
        graph = run_pass(store, graph=graph, name=name)
    return graph


def rewritten(store, model, name, *feeds, tolerance=1e-4):
    """The ir.Model after the named pass, once that is seen to be valid, to keep the outputs and to be idempotent."""
    graph = run_pass(store, graph=after_passes(store, load(store, model), until=name), name=name)
    onnx.checker.check_model(store.path(graph), full_check=True)
    for each in feeds or [random_feeds(model)]:
        expected = outputs_of(model, each)
        assert_same_outputs(outputs_of(store.path(graph), each), expected, tolerance)
        assert_same_outputs(open_session(store.path(graph)).run(None, each), expected, tolerance)
    assert run_pass(store, graph=graph, name=name) == graph
    return get_graph(store, graph)


def operators(model):
    """How often each operator occurs in an ir.Model, bodies included."""
    return Counter(node.op_type for node in walk(model.graph))


def encoder_layer(index, width=32, heads=4, masking="Add(scaled{i}, bias)", softmax="Softmax(masked{i})"):
    """The text and the constants of a post-norm layer from `h{index}` to `h{index + 1}`."""
    text = f"""
        q{{i}} = MatMul(h{{i}}, wq{{i}})   qb{{i}} = Add(q{{i}}, bq{{i}})   qs{{i}} = Reshape(qb{{i}}, split)
        k{{i}} = MatMul(h{{i}}, wk{{i}})   kb{{i}} = Add(k{{i}}, bk{{i}})   ks{{i}} = Reshape(kb{{i}}, split)
        v{{i}} = MatMul(h{{i}}, wv{{i}})   vb{{i}} = Add(v{{i}}, bv{{i}})   vs{{i}} = Reshape(vb{{i}}, split)
        qt{{i}} = Transpose<perm=[0,2,1,3]>(qs{{i}})
        kt{{i}} = Transpose<perm=[0,2,3,1]>(ks{{i}})
        vt{{i}} = Transpose<perm=[0,2,1,3]>(vs{{i}})
        scores{{i}} = MatMul(qt{{i}}, kt{{i}})   scaled{{i}} = Div(scores{{i}}, root)   masked{{i}} = {masking}
        weights{{i}} = {softmax}
        mixed{{i}} = MatMul(weights{{i}}, vt{{i}})
        mt{{i}} = Transpose<perm=[0,2,1,3]>(mixed{{i}})   merged{{i}} = Reshape(mt{{i}}, merge)
        o{{i}} = MatMul(merged{{i}}, wo{{i}})   ob{{i}} = Add(o{{i}}, bo{{i}})   sum{{i}} = Add(ob{{i}}, h{{i}})
        n{{i}} = LayerNormalization(sum{{i}}, gain)
        up{{i}} = MatMul(n{{i}}, wu{{i}})   active{{i}} = Relu(up{{i}})   down{{i}} = MatMul(active{{i}}, wd{{i}})
        total{{i}} = Add(down{{i}}, n{{i}})
        h{index + 1} = LayerNormalization(total{{i}}, gain)
    """.replace("{i}", str(index))
    constants = {
        **{f"w{part}{index}": (width, width) for part in "qkvo"},
        **{f"b{part}{index}": (width,) for part in "qkvo"},
        f"wu{index}": (width, 2 * width),
        f"wd{index}": (2 * width, width),
        "gain": np.ones(width, np.float32),
        "split": [0, 0, heads, width // heads],
        "merge": [0, 0, width],
        "root": float(width // heads),
    }
    return text, constants


def ernie(layers=2, every_token=False, lowest=-10000.0, **spelling):
    """An encoder with ERNIE's four inputs. It returns a pooled first token, or else every token."""
    texts, constants = zip(*(encoder_layer(index, **spelling) for index in range(layers)), strict=True)
    first_token = f"first = Gather<axis=1>(h{layers}, zero)  dense = MatMul(first, pooler)  features = Tanh(dense)"
    return model_of(
        f"""
        ernie (int64[batch, tokens] src_ids, int64[batch, tokens] sent_ids, int64[batch, tokens] pos_ids,
               int64[batch, tokens] attention_mask) => (float[batch, {"tokens, " * every_token}32] features) {{
            word = Gather(words, src_ids)   sentence = Gather(sentences, sent_ids)   place = Gather(places, pos_ids)
            both = Add(word, sentence)   embedded = Add(both, place)   h0 = LayerNormalization(embedded, gain)
            wide = Unsqueeze(attention_mask, middle)   real = Cast<to=9>(wide)   bias = Where(real, nothing, lowest)
            {"".join(texts)}
            {f"features = Identity(h{layers})" if every_token else first_token}
        }}""",
        **{name: content for each in constants for name, content in each.items()},
        **{"words": (100, 32), "sentences": (2, 32), "places": (16, 32), "pooler": (32, 32)},
        **{"middle": [1, 2], "zero": 0, "nothing": 0.0, "lowest": lowest},
    )


def ernie_rows(count, tokens=12):
    """Padded inputs for `ernie`."""
    random, places = np.random.default_rng(2), np.tile(np.arange(tokens), (count, 1))
    lengths = random.integers(3, tokens + 1, (count, 1))
    mask = (places < lengths).astype(np.int64)
    return {
        "src_ids": random.integers(1, 100, (count, tokens)) * mask,
        "sent_ids": (places >= lengths // 2) * mask,
        "pos_ids": places * mask,
        "attention_mask": mask,
    }


def with_recycled_names(model):
    """A twin as a buffer-reuse pass would leave it: a result takes the name of a tensor that is no longer read.

    Each body starts its own buffers from the same names.
    """
    twin = onnx.ModelProto.FromString(model.SerializeToString())
    _recycle(twin.graph, {}, kept={value.name for value in twin.graph.output}, depth=0)
    return twin


def _recycle(graph, outer, kept, depth):
    last_read = {name: index for index, node in enumerate(graph.node) for name in _names_read(node)}
    last_read |= {value.name: len(graph.node) for value in graph.output}
    names, busy_until = dict(outer), []
    for index, node in enumerate(graph.node):
        node.input[:] = [names.get(name, name) for name in node.input]
        for body in body_protos(node):
            _recycle(body, names, set(), depth + 1)
        for name in (name for name in node.output if name and name not in kept):
            buffer = next((buffer for buffer, last in enumerate(busy_until) if last < index), len(busy_until))
            busy_until[buffer : buffer + 1] = [last_read.get(name, index)]
            names[name] = f"buffer_{depth}_{buffer}"
        node.output[:] = [names.get(name, name) for name in node.output]
    for value in graph.output:
        value.name = names.get(value.name, value.name)


def _names_read(node):
    yield from node.input
    for body in body_protos(node):
        yield from (name for inner in body.node for name in _names_read(inner))
