import numpy as np
import pytest
from support.graphs import (
    assert_same_outputs,
    ernie,
    ernie_rows,
    load,
    model_of,
    outputs_of,
    with_recycled_names,
)

from calibrant.errors import InputError
from calibrant.graph.names import NamePool
from calibrant.graph.origins import matches, origins_of
from calibrant.graph.wiring_check import check_structure
from calibrant.modelio.load import load_notes, renamed_on_load
from calibrant.store.graphs import get_graph

X = np.float32([1, -2])


def repaired(store, text, **feeds):
    graph = load(store, model_of(text))
    check_structure(get_graph(store, graph))
    return get_graph(store, graph), outputs_of(store.path(graph), {"x": X, **feeds})[0].tolist()


def test_a_read_means_the_latest_earlier_write(store):
    text = "g (float[2] x) => (float[2] y) { x = Neg(x)  y = Relu(x)  t = Add(y, x)  t = Mul(t, t)  y = Add(t, y) }"
    model, result = repaired(store, text)
    assert result == [1, 18]
    assert [value.name for value in (*model.graph.inputs, *model.graph.outputs)] == ["x", "y"]
    assert renamed_on_load(model) == {"x_2": "x", "y_2": "y", "t_2": "t"}
    assert "'x' to 'x_2'" in load_notes(model)[0]
    assert {"t", "t_2"} <= set(origins_of(model.graph[3]))


@pytest.mark.parametrize(("taken", "expected"), [(True, [2, -4]), (False, [-1, 4])])
def test_a_body_may_repeat_a_siblings_or_an_outer_name(store, taken, expected):
    text = """g (float[2] x, bool c) => (float[2] y) { t = Neg(x)  r = If(c) <
        then_branch = a () => (float[2] t) { t = Add(x, x)  t = Add(t, x) },
        else_branch = b () => (float[2] t) { t = Relu(t) }>  y = Add(r, t) }"""
    assert repaired(store, text, c=np.array(taken))[1] == expected


def test_a_body_may_return_an_outer_value(store):
    text = """g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = a () => (float[2] x) { }, else_branch = b () => (float[2] t) { t = Neg(x) }> }"""
    assert repaired(store, text, c=np.array(True))[1] == [1, -2]


def test_nodes_out_of_order_are_sorted(store):
    model, result = repaired(store, "g (float[2] x) => (float[2] y) { y = Relu(a)  a = Neg(x) }")
    assert (result, load_notes(model)) == ([0, 2], ())


@pytest.mark.parametrize(
    ("body", "message"), [("y = Relu(a)", "'a', which nothing in it writes"), ("a = Neg(y)  y = Relu(a)", "cycle")]
)
def test_wiring_that_means_nothing_is_refused(store, body, message):
    with pytest.raises(InputError, match=message):
        load(store, model_of(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_an_encoder_with_recycled_names_computes_what_its_twin_does(store):
    clean, feeds = ernie(), ernie_rows(3)
    twin = with_recycled_names(clean)
    assert len({name for node in twin.graph.node for name in node.output}) < len(twin.graph.node) / 5
    assert_same_outputs(outputs_of(store.path(load(store, twin)), feeds), outputs_of(clean, feeds), tolerance=0)


def test_generated_names_do_not_collide():
    pool = NamePool(["x", "x1", "x_2", "x_1_2"])
    names = [pool.fresh(stem) for stem in ("x", "x1", "x", "x_1", "x_1", "x_3", "", "")]
    assert names == ["x_3", "x1_2", "x_4", "x_1", "x_1_3", "x_3_2", "value", "value_2"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("/block[0]/*", True), ("*Conv?", True), ("*", True), ("/block0/*", False), ("*Con??", False), ("/block", False)],
)
def test_only_a_star_is_special_in_a_pattern(pattern, expected):
    assert matches(["other", "/block[0]/Conv?"], ["none", pattern]) is expected
