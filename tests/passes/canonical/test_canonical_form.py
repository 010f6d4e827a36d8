"""The passes that give a model one spelling."""

import numpy as np
import onnx
import pytest
from support.graphs import load, model_of, operators, outputs_of, rewritten

from calibrant.errors import InputError
from calibrant.graph.constants import tensor_of
from calibrant.graph.origins import origins_of
from calibrant.graph.scopes import walk
from calibrant.passes.runner import run_pass

IMAGE = "float[1, 2, 6, 6] x"


def test_nested_functions_are_inlined_with_their_attributes(store):
    text = """
        g (float[n, 4] x) => (float[n, 4] y) { [call] a = my.Twice<slope = 0.3>(x, w)  y = my.Layer(a, w) }
        <domain: "my", opset_import: ["": 17]>
        Layer <slope: float = 0.1> (x, w) => (y) { a = MatMul(x, w)  y = LeakyRelu<alpha: float = @slope>(a) }
        <domain: "my", opset_import: ["": 17, "my": 1]>
        Twice <slope> (x, w) => (y) { a = my.Layer<slope: float = @slope>(x, w)  y = my.Layer(a, w) }
    """
    model = rewritten(store, model_of(text, imports=', "my": 1', w=(4, 4)), "inline-functions")
    slopes = [node.attributes.get_float("alpha") for node in model.graph if node.op_type == "LeakyRelu"]
    assert slopes == pytest.approx([0.3, 0.1, 0.1])
    assert not model.functions
    assert "call" in origins_of(model.graph[0])


@pytest.mark.parametrize(
    ("opset", "body", "constants"),
    [
        (7, 'a = Conv(x, w)  y = Upsample<scales = [1.0, 1.0, 2.0, 3.0], mode = "nearest">(a)', {"w": (2, 2, 3, 3)}),
        (9, 'a = Conv(x, w)  y = Upsample<mode = "linear">(a, s)', {"w": (2, 2, 3, 3), "s": np.float32([1, 1, 2, 2])}),
        (10, "y = Resize(x, s)", {"s": np.float32([1, 1, 0.6, 0.6])}),
        (11, "y = Resize(x, none, none, s)", {"none": np.float32([]), "s": [1, 2, 9, 4]}),
        (7, "y = BatchNormalization<spatial = 1>(x, g, g, g, v)", {"g": (2,), "v": np.float32([1, 2])}),
        (7, "a = Clip<min = -0.5>(x)  y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(a)", {}),
        (9, "a = Slice<starts = [1], ends = [5], axes = [2]>(x)  y, places = TopK<k = 2>(a)", {}),
        (8, "y, mask = Dropout<ratio = 0.3>(x)", {}),
        (11, "y = Softmax(x)", {}),
        (11, "y = LogSoftmax<axis = 2>(x)", {}),
        (12, "a = ReduceSum<axes = [1]>(x)  b = Squeeze<axes = [1]>(a)  y = Unsqueeze<axes = [3]>(b)", {}),
        (11, "a, y = Split<axis = 2, split = [2, 4]>(x)", {}),
    ],
)
def test_an_old_opset_is_raised_by_respelling_its_operators(store, opset, body, constants):
    source = model_of(f"g ({IMAGE}) => (float[?, ?, ?, ?] y) {{ {body} }}", opset, ir_version=6, **constants)
    assert rewritten(store, source, "raise-opset").opset_imports[""] == 17


def test_a_form_that_onnx_has_dropped_is_refused(store):
    text = f"g ({IMAGE}) => (float[1, 2, 6, 6] y) {{ [norm] y = BatchNormalization<spatial = 0>(x, v, v, v, v) }}"
    graph = load(store, model_of(text, 7, v=np.ones((2, 6, 6), np.float32)))
    with pytest.raises(InputError, match=r"'norm'.*opset 11 or later"):
        run_pass(store, graph=graph, name="raise-opset")


def test_constants_become_initializers_in_bodies_too(store):
    text = """g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] a) { k = Constant<value_floats = [1.0, 2.0]>()  a = Add(x, k) },
        else_branch = e () => (float[2] b) { b = Constant<value = float[2] {3, 4}>() }> }"""
    feeds = [{"x": np.ones(2, np.float32), "c": np.array(taken)} for taken in (True, False)]
    assert "Constant" not in operators(rewritten(store, model_of(text), "lift-constants", *feeds))


def test_unnamed_nodes_and_omitted_inputs_get_no_shared_name(store):
    text = f'g ({IMAGE}) => (float[1, 2, 8, 8] y) {{ a = Pad(x, p, "")  [Pad] b = Neg(a)  y = Pad(b, p, "") }}'
    model = rewritten(store, model_of(text, p=[0, 0, 1, 1, 0, 0, 0, 0]), "unique-names")
    assert [node.name for node in model.graph] == ["Pad_2", "Pad", "Pad_3"]
    assert model.graph[0].inputs[2:] in ((), (None,))


def test_an_fp16_model_computes_in_fp32_between_its_own_ports(store):
    text = """g (float16[n, 64] x) => (float16[n, 64] y, float16[n, 64] a) {
        a = MatMul(x, w)  s = Shape(a)  z = ConstantOfShape<value = float16[1] {15360}>(s)  y = Add(a, z) }"""
    weight = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float16)
    model = rewritten(store, model_of(text, w=weight), "widen-fp16", tolerance=2e-3)
    assert model.graph.initializers["w"].dtype == onnx.TensorProto.FLOAT
    assert {port.dtype for port in (*model.graph.inputs, *model.graph.outputs)} == {onnx.TensorProto.FLOAT16}
    assert operators(model)["Cast"] == 3


@pytest.mark.parametrize(
    ("carrier", "constants"),
    [
        ("w = Reshape(stored, shape)", {"stored": (4096,), "shape": [64, 64]}),
        ("w = Transpose(stored)", {"stored": (64, 64)}),
        ("w = Cast<to = 1>(stored)", {"stored": np.eye(64, dtype=np.float16)}),
        ("w = CastLike(stored, x)", {"stored": np.eye(64)}),
        ("v = Identity(stored)  w = Squeeze(v)", {"stored": (1, 64, 64)}),
    ],
)
def test_a_weight_behind_another_operator_feeds_its_layer_directly(store, carrier, constants):
    text = f"g (float[n, 64] x) => (float[n, 64] y) {{ {carrier}  y = Gemm(x, w) }}"
    [layer] = rewritten(store, model_of(text, **constants), "fold-constants").graph
    assert tensor_of(layer.inputs[1]).shape == (64, 64)


def test_folding_does_not_enlarge_the_model(store):
    text = """g (int64[n] ids) => (float[n, 100] y, float[99, 99] mask) {
        rows = Gather(table, ids)  head = Transpose(table)  y = MatMul(rows, head)  mask = Expand(one, square) }"""
    model = rewritten(store, model_of(text, table=(100, 32), one=1.0, square=[99, 99]), "fold-constants")
    assert operators(model) == {"Gather": 1, "Transpose": 1, "MatMul": 1, "Expand": 1}


def test_a_branch_on_a_fixed_length_is_taken(store):
    text = """g (float[n, 4] x) => (float[n, 4] y) { s = Shape(x)  width = Gather(s, one)  c = Equal(width, four)
        y = If(c) <then_branch = t () => (float[n, 4] a) { a = Relu(x) },
                   else_branch = e () => (float[n, 4] b) { b = Neg(x) }> }"""
    assert operators(rewritten(store, model_of(text, one=1, four=4), "fold-constants")) == {"Relu": 1}


def test_identities_go_unless_they_add_axes_or_make_an_output(store):
    text = """g (float[4] x) => (float[1, 4] y, float[4] copy) {
        a = Identity(x)  b = Dropout(a)  c = Cast<to = 1>(b)  d = Mul(one, c)  e = Sub(zero, d)
        y = Add(e, wide_zero)  copy = Identity(x) }"""
    source = model_of(text, one=1.0, zero=0.0, wide_zero=np.zeros((1, 1), np.float32))
    assert operators(rewritten(store, source, "remove-identities")) == {"Sub": 1, "Add": 1, "Identity": 1}


def test_a_body_reuses_outer_results_but_not_its_siblings(store):
    text = """g (float[n, 64] x, bool c) => (float[n, 64] y) { outer = MatMul(x, w)  r = If(c) <
        then_branch = t () => (float[n, 64] a) { p = MatMul(x, twin)  q = Exp(x)  a = Add(p, q) },
        else_branch = e () => (float[n, 64] b) { u = Exp(x)  b = Neg(u) }>  y = Add(outer, r) }"""
    weight = np.eye(64, dtype=np.float32)
    model = rewritten(store, model_of(text, w=weight, twin=weight), "merge-subexpressions")
    assert (operators(model)["MatMul"], operators(model)["Exp"]) == (1, 2)
    assert len(model.graph.initializers) == 1


def test_random_draws_are_neither_merged_nor_folded(store):
    text = "g (float[8] x) => (float[8] y) { a = RandomNormalLike(w)  b = RandomNormalLike(w)  y = Sub(a, b) }"
    graph = load(store, model_of(text, w=(8,)))
    for name in ("fold-constants", "merge-subexpressions"):
        graph = run_pass(store, graph=graph, name=name)
    assert outputs_of(store.path(graph), {"x": np.zeros(8, np.float32)})[0].all()


def test_dead_code_goes_with_the_outer_weights_that_only_it_read(store):
    text = """g (float[n, 4] x, bool c) => (float[n, 4] y) { y = Relu(x)  unread = If(c) <
        then_branch = t () => (float[n, 4] a) { a = MatMul(x, w) },
        else_branch = e () => (float[n, 4] b) { b = Neg(x) }> }"""
    model = rewritten(store, model_of(text, w=(4, 4)), "remove-dead-code")
    assert operators(model) == {"Relu": 1}
    assert not model.graph.initializers


def test_stale_declared_shapes_are_replaced(store):
    text = "g (float[n, 4] x) => (float[n, 4] y) <float[1, 4] a> { a = Relu(x)  y = Neg(a) }"
    assert rewritten(store, model_of(text), "infer-shapes").graph[0].outputs[0].shape == ["n", 4]


def test_a_body_knows_the_type_of_an_outer_weight(store):
    text = """g (float[n, 64] x, bool c) => (float[n, 64] y) { y = If(c) <
        then_branch = t () => (float[n, 64] a) { p = MatMul(x, w)  a = Relu(p) },
        else_branch = e () => (float[n, 64] b) { b = Neg(x) }> }"""
    model = rewritten(store, model_of(text, w=(64, 64)), "infer-shapes")
    [product] = (node.outputs[0] for node in walk(model.graph) if node.op_type == "MatMul")
    assert (product.dtype, product.shape) == (onnx.TensorProto.FLOAT, ["n", 64])


def test_another_domains_operators_pass_through(store):
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        k = com.microsoft.Inverse(w)  a = MatMul(x, k)  b = com.microsoft.Trilu(a)  y = Identity(b) }"""
    model = rewritten(store, model_of(text, imports=', "com.microsoft": 1', w=(4, 4)), "plan-memory")
    assert operators(model) == {"Inverse": 1, "MatMul": 1, "Trilu": 1}
