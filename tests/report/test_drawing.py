import onnx
from onnx.helper import make_graph, make_node, make_tensor_value_info

from calibrant.report import drawing
from calibrant.report.drawing import draw


def parsed(body):
    return onnx.parser.parse_graph(f"g (float[N,4] x, bool c) => (float[N,4] y) {{ {body} }}")


def graph_of(nodes):
    return make_graph(nodes, "g", [make_tensor_value_info("v0", onnx.TensorProto.FLOAT, None)], [])


def dots(picture):
    return [dot for panel in picture.panels for dot in panel.dots]


def test_a_skip_connection_keeps_its_lane_until_it_is_read():
    picture = draw(parsed("a = Neg(x) [dense] b = MatMul(a, w) r = Relu(b) y = Add(a, r)"), {"dense": "static"})
    assert [(dot.op, dot.x, dot.precision) for dot in dots(picture)] == [
        ("Neg", 9, "other"),
        ("MatMul", 18, "static"),
        ("Relu", 18, "other"),
        ("Add", 9, "other"),
    ]
    assert {"M9 16L18 24", "M9 32v16", "M9 48L9 56", "M18 48L9 56"} <= set(picture.panels[0].edges)


def test_shape_arithmetic_is_left_out():
    picture = draw(parsed("s = Shape(x) t = Mul(s, one) y = Reshape(x, t)"), {})
    assert ([dot.op for dot in dots(picture)], picture.hidden) == (["Reshape"], 2)


def test_bodies_are_drawn_before_their_owner():
    branches = "then_branch = a () => (float p) { p = Neg(x) }, else_branch = b () => (float q) { q = Abs(x) }"
    assert [dot.op for dot in dots(draw(parsed(f"y = If(c) <{branches}>"), {}))] == ["Neg", "Abs", "If"]


def test_thousands_of_parallel_nodes_keep_their_labels_clear_and_the_page_small():
    nodes = [make_node("Neg", ["v0"], [f"n{index}"], "/long" * 30) for index in range(2000)]
    picture = draw(graph_of([*nodes, make_node("Sum", [node.output[0] for node in nodes], ["y"])]), {})
    assert len(dots(picture)) == 2001
    assert max(dot.x for dot in dots(picture)) == drawing.LANES * drawing.LANE_WIDTH
    assert max(len(dot.op + dot.label) for dot in dots(picture)) == drawing.LABEL_LETTERS
    assert sum(len(panel.edges) for panel in picture.panels) < 2001 * (drawing.LANES + 2)


def test_a_larger_graph_is_cut_and_says_so():
    nodes = [make_node("Neg", [f"v{index}"], [f"v{index + 1}"]) for index in range(drawing.MOST_NODES + 7)]
    picture = draw(graph_of(nodes), {})
    assert (len(dots(picture)), picture.cut) == (drawing.MOST_NODES, 7)
