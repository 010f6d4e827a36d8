"""The passes that remove shape arithmetic, unread rows and padded tokens."""

import numpy as np
import pytest
from support.graphs import (
    after_passes,
    assert_same_outputs,
    ernie,
    ernie_rows,
    load,
    model_of,
    operators,
    outputs_of,
    random_feeds,
    rewritten,
)

from calibrant.passes.equivalence import guilty_pass
from calibrant.quant.calibrate.probe import Probe
from calibrant.store.graphs import get_graph, put_graph

GUARDED = "Softmax(masked{i})  nan{i} = IsNaN(weights{i})  safe{i} = Where(nan{i}, nothing, weights{i})"
ODD_MASKS = np.array([[1, 1, 0, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 0, 1], [1, 1, 1, 1, 1]])


def guarded_ernie(lowest):
    model = ernie(lowest=lowest, softmax=GUARDED)
    for node in model.graph.node:
        if node.output[0].startswith("mixed"):
            node.input[0] = node.input[0].replace("weights", "safe")
    return model


def oddly_masked():
    """Padding on the right, on the left, throughout, in between, and none."""
    return ernie_rows(5, tokens=5) | {"attention_mask": ODD_MASKS}


def rows_multiplied(store, model, weight, feeds):
    """How many rows the layer with that weight takes."""
    [(layer, _)] = model.graph.initializers[weight].uses()
    name = layer.inputs[0].name
    shapes = Probe(store, put_graph(store, model), values=[], shapes=[name]).run(feeds).shapes
    return np.prod(shapes[name][0][:-1])


def test_computed_shapes_become_constants(store):
    text = """g (float[n, m, 8] x) => (float[n, m, 2, 4] y) {
        a = Relu(x)  s = Shape(a)  lead = Slice(s, start, two)  target = Concat<axis = 0>(lead, heads)
        same = Expand(a, s)  y = Reshape(same, target) }"""
    source = model_of(text, start=[0], two=[2], heads=[2, 4])
    feeds = [{"x": np.ones(shape, np.float32)} for shape in ((2, 3, 8), (1, 5, 8))]
    assert operators(rewritten(store, source, "simplify-shapes", *feeds)) == {"Relu": 1, "Reshape": 1}


def test_axes_of_one_name_in_one_input_are_not_taken_to_be_equal(store):
    text = "g (float[m, m] x) => (float[?, ?] y) { t = Transpose(x)  s = Shape(t)  a = Reshape(x, s)  y = Relu(a) }"
    model = rewritten(store, model_of(text), "simplify-shapes", {"x": np.ones((2, 3), np.float32)})
    assert operators(model)["Reshape"] == 1


def test_a_transpose_needs_no_reshapes_around_it(store):
    text = """g (float[2, 3, 4, 5] x) => (float[2, 3, 5, 4] y) {
        a = Reshape(x, merged)  b = Transpose<perm = [0, 2, 1]>(a)  y = Reshape(b, restored) }"""
    source = model_of(text, merged=[6, 4, 5], restored=[2, 3, 5, 4])
    assert operators(rewritten(store, source, "simplify-shapes")) == {"Transpose": 1}


@pytest.mark.parametrize("turned", [0, 1])
def test_a_flattened_gemm_becomes_a_matmul_on_tokens(store, turned):
    text = f"""g (float[n, m, 8] x) => (float[n, m, 8] y) {{
        rows = Reshape(x, flat)  a = Gemm<transB = {turned}>(rows, w, b)  s = Shape(x)  y = Reshape(a, s) }}"""
    source = model_of(text, flat=[-1, 8], w=(8, 8), b=(8,))
    assert operators(rewritten(store, source, "unflatten-gemm")) == {"MatMul": 1, "Add": 1}


def test_the_last_layer_computes_the_first_token_alone(store):
    feeds = ernie_rows(3)
    model = rewritten(store, ernie(), "drop-unread-rows", feeds, oddly_masked(), ernie_rows(1, tokens=3))
    rows = {weight: rows_multiplied(store, model, weight, feeds) for weight in ("wd0", "wk1", "wo1", "wd1")}
    assert rows == {"wd0": 36, "wk1": 36, "wo1": 3, "wd1": 3}


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("b = Relu(a)  y = Gather<axis = 1>(b, last)", 3),
        ("b = Slice(a, tail, end, middle)  y = Squeeze(b, middle)", 3),
        ("b = Softmax<axis = 1>(a)  y = Gather<axis = 1>(b, last)", 9),
        ("b = Gather<axis = 1>(a, last)  c = ReduceSum<keepdims = 0>(a, middle)  y = Add(b, c)", 9),
    ],
)
def test_rows_are_dropped_only_if_nothing_reads_them(store, body, rows):
    text = f"g (float[n, m, 8] x) => (float[n, 8] y) {{ a = MatMul(x, w)  {body} }}"
    source = model_of(text, w=(8, 8), last=-1, tail=[-1], end=[2**62], middle=[1])
    assert rows_multiplied(store, rewritten(store, source, "drop-unread-rows"), "w", random_feeds(source)) == rows


@pytest.mark.parametrize(("lowest", "wheres"), [(-1e9, 1), (-np.inf, 2)])
def test_nan_guards_go_and_fully_masked_rows_keep_their_results(store, lowest, wheres):
    found = operators(rewritten(store, guarded_ernie(lowest), "remove-nan-guards", oddly_masked()))
    assert (found["IsNaN"], found["Where"]) == (0, wheres)


@pytest.mark.parametrize(
    "source",
    [
        ernie(3, lowest=-1e30),
        ernie(3, masking="Where(real, scaled{i}, lowest)"),
        ernie(
            3,
            lowest=-1e30,
            masking="Add(scaled{i}, root)  biased{i} = Add(bias, masked{i})",
            softmax="Softmax(biased{i})",
        ),
        guarded_ernie(-np.inf),
    ],
    ids=["added", "filled", "beside a bias", "infinite"],
)
def test_layers_run_on_real_tokens_alone(store, source):
    feeds = ernie_rows(4)
    model = rewritten(store, source, "skip-padding", feeds, oddly_masked(), ernie_rows(1, tokens=3))
    for weight in ("wk0", "wo0", "wd0", "wv1"):
        assert rows_multiplied(store, model, weight, feeds) == feeds["attention_mask"].sum() < 48


def test_a_mask_too_mild_to_hide_tokens_drops_none(store):
    model = rewritten(store, ernie(3, lowest=-3.0), "skip-padding", ernie_rows(4))
    assert rows_multiplied(store, model, "wd0", ernie_rows(4)) == 48


def test_padding_is_computed_where_an_output_shows_it(store):
    assert "NonZero" not in operators(rewritten(store, ernie(every_token=True), "skip-padding", ernie_rows(4)))


def test_padded_outputs_become_zeros_on_request(store):
    model, feeds = ernie(every_token=True), ernie_rows(4)
    source, real = load(store, model), feeds["attention_mask"] > 0
    graph = after_passes(store, source, extra=("skip-padded-outputs",))
    assert_same_outputs(outputs_of(store.path(graph), feeds), [outputs_of(model, feeds)[0] * real[..., None]])
    assert rows_multiplied(store, get_graph(store, graph), "wd1", feeds) == real.sum()
    assert guilty_pass(store, source, [("skip-padded-outputs", graph)], feeds, real) is None
    assert guilty_pass(store, source, [("another", graph)], feeds, real) == "another"
