"""Agnostic ports, and the Transposes that sink through them."""

import numpy as np
import pytest
from support.graphs import model_of, operators, random_feeds, rewritten

from calibrant.graph.agnostic import AgnosticPort, marked_ports

TO_NCHW, TO_NHWC = "Transpose<perm = [0, 3, 1, 2]>", "Transpose<perm = [0, 2, 3, 1]>"
NHWC = "float[2, 5, 6, 4]"


def conv(source, result):
    """As an NHWC export spells it."""
    return (
        f"{result}_in = {TO_NCHW}({source})  {result}_out = Conv({result}_in, w)  {result} = {TO_NHWC}({result}_out) "
    )


def between_convs(body, **constants):
    """The body makes `b` of `a`, both NHWC. The model's own ports are NCHW, so no Transpose is needed at all."""
    text = f"""g (float[2, 4, 5, 6] x, bool c, int64 trips) => (float[?, 4, ?, ?] y) {{
        first = Conv(x, w)  a = {TO_NHWC}(first)  {body}  last = {TO_NCHW}(b)  y = Conv(last, w) }}"""
    return model_of(text, w=(4, 4, 1, 1), **constants)


def loop(body):
    return f"""Loop(trips, "", a) <body = l (int64 i, bool going, {NHWC} carried) => (bool still, {NHWC} next) {{
        still = Identity(going)  {body} }}>"""


def branches(source):
    return f"""If(c) <then_branch = t () => ({NHWC} taken) {{ {conv(source, "taken")} }},
                     else_branch = e () => ({NHWC} other) {{ other = Relu({source}) }}>"""


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("p = Add(a, bias)  q = Relu(p)  b = Mul(q, half)", {"bias": (4,), "half": 0.5}),
        (conv("a", "p") + "b = Add(a, p)", {}),
        ("m = ReduceMean<axes = [1, 2]>(a)" + conv("m", "p") + "g = Sigmoid(p)  b = Mul(a, g)", {}),
        ("p, q = Split<axis = -1>(a)  b = Concat<axis = 3>(q, p)", {}),
        (
            "p = Pad(a, pads)  b = Slice(p, starts, ends)",
            {"pads": [0, 1, 2, 0, 0, 0, 3, 0], "starts": [0, 1], "ends": [1, 4]},
        ),
        (f"b = {branches('a')}", {}),
        (f"b = {loop(conv('carried', 'next'))}", {}),
        (f"b = {loop('next = ' + branches('carried'))}", {}),
    ],
    ids=["bias", "residual", "squeeze-excite", "split", "pad", "if", "loop", "if in a loop"],
)
def test_an_nhwc_export_runs_without_transposes(store, body, constants):
    source = between_convs(body, **constants)
    feeds = [
        random_feeds(source) | {"c": np.array(c), "trips": np.array(trips)} for c, trips in ((True, 3), (False, 1))
    ]
    assert "Transpose" not in operators(rewritten(store, source, "sink-transposes", *feeds))


def test_a_scan_converts_its_stacks_once(store):
    text = f"""g (float[3, 2, 5, 6, 4] x) => (float[3, 2, 5, 6, 4] y) {{
        stack = Scan(x) <num_scan_inputs = 1, body = s ({NHWC} row) => ({NHWC} made) {{ {conv("row", "made")} }}>
        y = Relu(stack) }}"""
    model = rewritten(store, model_of(text, w=(4, 4, 1, 1)), "sink-transposes")
    assert operators(model)["Transpose"] == [node.op_type for node in model.graph].count("Transpose") == 2


def test_pooling_and_shapes_read_either_layout(store):
    text = f"""g (float[n, 4, m, 6] x) => (float[n, 4] y, int64[4] s) {{
        a = {TO_NHWC}(x)  b = Relu(a)  s = Shape(b)  y = ReduceMean<axes = [1, 2], keepdims = 0>(b) }}"""
    assert "Transpose" not in operators(rewritten(store, model_of(text), "sink-transposes"))


def test_the_models_own_ports_keep_their_layout(store):
    text = f"g ({NHWC} x) => ({NHWC} y, {NHWC} b) {{ {conv('x', 'a')}  b = Relu(a)  {conv('b', 'y')} }}"
    assert operators(rewritten(store, model_of(text, w=(4, 4, 1, 1)), "sink-transposes"))["Transpose"] == 3


def test_a_transpose_is_not_traded_for_two(store):
    text = f"g (float[2, 4, 5, 6] x) => ({NHWC} y, {NHWC} z) {{ a = {TO_NHWC}(x)  y = Relu(a)  z = Neg(a) }}"
    assert operators(rewritten(store, model_of(text), "sink-transposes"))["Transpose"] == 1


def test_data_ports_are_marked_but_not_conditions_or_outputs(store):
    text = """g (float[2] x, int64 trips) => (float[2] y, float[2] kept) {
        free, kept = Loop(trips, "", x, x) <body = l (int64 i, bool going, float[2] p, float[2] q)
            => (bool still, float[2] r, float[2] s) { still = Identity(going)  r = Neg(p)  s = Relu(q) }>
        y = Neg(free) }"""
    node = rewritten(store, model_of(text), "mark-agnostic").graph[0]
    assert marked_ports(node) == [AgnosticPort(input=2, body_input=2, body_output=1, output=0)]
    assert marked_ports(node.attributes["body"].as_graph()[0]) == []
