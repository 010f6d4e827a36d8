"""Skipping padding under several masks, masks of pairs of tokens, and pooling."""

import json

import numpy as np
import onnx
import pytest
from support.graphs import after_passes, assert_same_outputs, ernie, ernie_rows, model_of, outputs_of, rewritten

from calibrant.config.loading import load_job
from calibrant.modelio.load import load_model
from calibrant.passes.equivalence import guilty_pass
from calibrant.store.graphs import put_graph
from calibrant.targets.pass_lists import pass_lists

LOWEST = -3e38
PAIRS = "turned = Transpose<perm=[0,1,3,2]>(real)   pairs = And(real, turned)"
WINDOW = "local = Where(near, bias, lowest)"
NEAR = abs(np.arange(12) - np.arange(12)[:, None]) <= 2


def spliced(model, text, before, **constants):
    """With more nodes ahead of the one that makes `before`."""
    extra = model_of(f"g () => () {{ {text} }}", **constants).graph
    place = next(index for index, node in enumerate(model.graph.node) if before in node.output)
    for node in reversed(extra.node):
        model.graph.node.insert(place, node)
    model.graph.initializer.extend(extra.initializer)
    return model


def node_making(model, name):
    return next(node for node in model.graph.node if name in node.output)


def windowed():
    """As ModernBERT: one layer sees every token, the others their neighbours."""
    model = spliced(twelve_long(ernie(3, lowest=LOWEST)), WINDOW, "q0", near=NEAR)
    for layer in (0, 2):
        node_making(model, f"masked{layer}").input[1] = "local"
    return model


def disentangled():
    """As DeBERTa: scores with a term that keys look up by position, and a mask that hides padded queries too."""
    masking = """Transpose<perm=[0,1,3,2]>(kt{i})   looked{i} = MatMul(masked{i}, relative)
        size{i} = Shape(scaled{i})   spots{i} = Expand(distances, size{i})
        picked{i} = GatherElements<axis=3>(looked{i}, spots{i})   term{i} = Transpose<perm=[0,1,3,2]>(picked{i})
        both{i} = Sum(scaled{i}, term{i})   hidden{i} = Where(pairs, both{i}, lowest)"""
    model = twelve_long(ernie(3, lowest=LOWEST, masking=masking, softmax="Softmax(hidden{i})"))
    return spliced(model, PAIRS, "q0", relative=(8, 12), distances=abs(np.arange(12) - np.arange(12)[:, None]))


def with_heads_in_the_batch():
    """DeBERTa mixes its values so, and in a classifier only the first query's weights are then read."""
    softmax = """Softmax(masked{i})   size{i} = Shape<start=3>(weights{i})
        square{i} = Concat<axis=0>(rest, size{i}, size{i})   flat{i} = Reshape(weights{i}, square{i})
        tall{i} = Concat<axis=0>(rest, size{i}, eight)   values{i} = Reshape(vt{i}, tall{i})
        product{i} = MatMul(flat{i}, values{i})   whole{i} = Shape(vt{i})"""
    model = ernie(3, lowest=LOWEST, masking="Where(pairs, scaled{i}, lowest)", softmax=softmax)
    for layer in range(3):
        mixed = node_making(model, f"mixed{layer}")
        mixed.op_type, mixed.input[:] = "Reshape", [f"product{layer}", f"whole{layer}"]
    return spliced(model, PAIRS, "q0", rest=[-1], eight=[8])


def pooled(weights):
    model = ernie(every_token=True)
    text = f"column = Unsqueeze({weights}, end)  weight = Cast<to=1>(column)  weighed = Mul(h2, weight)"
    spliced(model, f"{text}  summed = ReduceSum<keepdims=0>(weighed, along)", "features", end=[2], along=[1])
    node_making(model, "features").input[0] = "summed"
    del model.graph.output[0].type.tensor_type.shape.dim[1]
    return model


def twelve_long(model):
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[1].dim_value = 12
    return model


def tokens_kept(store, model, feeds):
    [places] = (node.outputs[0] for node in model.graph if node.op_type == "NonZero")
    model.graph.outputs.append(places)
    return outputs_of(store.path(put_graph(store, model)), feeds)[-1].size


def odd_rows():
    """Padded on the left, with holes, and masked throughout."""
    return ernie_rows(3) | {"attention_mask": np.array([[0] * 5 + [1] * 7, [1, 0, 0] * 4, [0] * 12])}


@pytest.mark.parametrize("build", [windowed, disentangled, with_heads_in_the_batch, lambda: pooled("attention_mask")])
def test_only_real_tokens_are_computed(store, build):
    feeds = ernie_rows(4)
    model = rewritten(store, build(), "skip-padding", feeds, odd_rows())
    assert tokens_kept(store, model, feeds) == feeds["attention_mask"].sum() < 48


def test_a_masked_token_that_pooling_weighs_is_computed(store):
    feeds = ernie_rows(4)
    feeds["sent_ids"][:, -1] = 1
    model = rewritten(store, pooled("sent_ids"), "skip-padding", feeds, odd_rows())
    assert tokens_kept(store, model, feeds) == (feeds["attention_mask"] | feeds["sent_ids"]).sum()


@pytest.mark.parametrize(
    ("later", "is_skipped"),
    [
        (["sentence_transformers.models.Pooling", "sentence_transformers.models.Normalize"], True),
        (["sentence_transformers.models.CNN", "sentence_transformers.models.Pooling"], False),
        (["sentence_transformers.models.Pooling", "custom_st.Dense"], False),
        (["custom_st.Pooling"], False),
        ([7], False),
    ],
)
def test_a_folder_s_modules_show_whether_padded_outputs_are_read(store, tmp_path, later, is_skipped):
    model, feeds, folder = ernie(1, every_token=True), ernie_rows(4), tmp_path / "folder"
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    modules = [{"type": each} for each in ("sentence_transformers.models.Transformer", *later)]
    (folder / "modules.json").write_text(json.dumps(modules))
    source, real = load_model(store, folder), feeds["attention_mask"] > 0
    graph = after_passes(store, source)
    expected = outputs_of(model, feeds)[0] * (real[..., None] if is_skipped else 1)
    assert_same_outputs(outputs_of(store.path(graph), feeds), [expected])
    assert guilty_pass(store, source, [("skip-unpooled-padding", graph)], feeds, real) is None


@pytest.mark.parametrize(("said", "is_listed"), [(None, True), ("read", False)])
def test_outputs_that_you_say_you_read_are_computed(said, is_listed):
    [names] = pass_lists(load_job(None, {"model": "folder", "data": "a.txt", "reading.padded_outputs": said}))
    assert ("skip-unpooled-padding" in names) == is_listed
