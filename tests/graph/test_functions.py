import numpy as np
import onnx_ir as ir
import pytest

from calibrant.errors import InputError
from calibrant.graph.functions import inline_calls
from calibrant.graph.wiring_check import check_structure
from tests.support.graphs import assert_same_outputs, model_of, outputs_of, random_feeds

CALLS = "g (float[2] x) => (float[2] y) { a, b = my.F(x)  c, d = my.F(a)  y = Sum(b, c, d) }"
LOOP = """n = Constant<value = int64 {2}>()  b = Neg(x)
    a = Loop(n, "", x) <body = each (int64 i, bool go, float[2] s) => (bool on, float[2] t) <float[2] w = {2, 3}> {
        on = Identity(go)  t = Mul(s, w) }>"""


def with_function(function, calls=CALLS, opset=17):
    return model_of(f'{calls} <domain: "my", opset_import: ["": {opset}]> {function}', imports=', "my": 1')


def inlined(proto):
    model = ir.from_proto(proto)
    inline_calls(model)
    check_structure(model)
    assert not model.functions
    return ir.to_proto(model)


@pytest.mark.parametrize(("body", "opset", "gain"), [(LOOP, 17, [11, 71]), ("a = Add(x, x)  b = Neg(x)", 16, 1)])
def test_each_call_gets_a_copy(body, opset, gain):
    source = with_function(f"F (x) => (a, b) {{ {body} }}", opset=opset)
    feeds = random_feeds(source)
    assert_same_outputs(outputs_of(inlined(source), feeds), [feeds["x"] * np.float32(gain)])


def test_a_returned_argument_keeps_its_name():
    source = with_function("F (x) => (a, x) { a = Neg(x) }")
    feeds = random_feeds(source)
    assert_same_outputs(outputs_of(inlined(source), feeds), [feeds["x"]])


def test_a_call_may_leave_out_the_last_outputs():
    source = with_function(
        "F (x) => (a, b) { a = Neg(x)  b = Abs(x) }", "g (float[2] x) => (float[2] y) { y = my.F(x) }"
    )
    feeds = random_feeds(source)
    assert_same_outputs(outputs_of(inlined(source), feeds), [-feeds["x"]])


def test_a_call_that_does_not_fit_is_bad_input():
    with pytest.raises(InputError, match="2 inputs"):
        inlined(with_function("F (x) => (a) { a = Neg(x) }", "g (float[2] x) => (float[2] y) { y = my.F(x, x) }"))
