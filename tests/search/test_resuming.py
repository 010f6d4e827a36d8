import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.engine import graph_of, normal
from support.graphs import after_passes, assert_same_outputs, load, outputs_of
from support.random_graphs import random_model

from calibrant.runtime.ort import open_graph, session_run
from calibrant.search.resuming import Resuming
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store


@settings(max_examples=25, derandomize=True, deadline=None, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32 - 1))
def test_any_graph_gives_the_same_outputs_from_where_it_differs(tmp_path_factory, seed):
    store, (model, (usual, other)) = Store(tmp_path_factory.mktemp("resuming")), random_model(seed, steps=16)
    graph = get_graph(store, after_passes(store, load(store, model)))
    run = Resuming(
        graph, {name: usual[name] for name in ("flag", "trips")}, lambda each: session_run(open_graph(store, each))
    )
    for x in (usual["x"], -usual["x"]):
        for changes in ({"flag": other["flag"]}, {}, {"trips": other["trips"]}):
            assert_same_outputs(run({"x": x}, changes), outputs_of(model, usual | {"x": x} | changes), 1e-3)


def test_what_comes_before_a_change_runs_once_for_a_batch(store):
    model = graph_of((4,), "a = Sin(x)  b = Cos(a)  c = Tanh(b)  y = Mul(c, gain)", inputs=", float gain")
    ran = []

    def open_one(piece):
        session = session_run(open_graph(store, piece))
        return lambda feeds: ran.extend(node.op_type for node in piece.graph) or session(feeds)

    run = Resuming(get_graph(store, after_passes(store, load(store, model))), {"gain": np.array(1, "f")}, open_one)
    twice, thrice = (run({"x": normal(2, 4)}, {"gain": np.array(gain, "f")})[0] for gain in (2, 3))
    np.testing.assert_allclose(twice * 1.5, thrice, rtol=1e-6)
    assert ran == ["Sin", "Cos", "Tanh", "Mul", "Mul", "Mul"]
