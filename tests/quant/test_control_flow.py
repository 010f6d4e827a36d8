"""Layers inside If, Loop and Scan."""

import numpy as np
import pytest
from support.engine import Engine, normal
from support.graphs import model_of, operators

from calibrant.quant.calibrate.statistics import Statistics, get_ranges
from calibrant.search.eligibility import UNREACHED, obstacle

ROWS = 32
LAYERS = {"dense": ("MatMul", "1, 16", (16, 16)), "conv": ("Conv", "1, 8, 4, 4", (8, 8, 1, 1))}


def engine_of(store, kind, body, flags=(True, False), **settings):
    """`OP` in the text is the layer's operator, and `T` the type of its input and output."""
    op, sizes, weight = LAYERS[kind]
    text = f"g (T x, bool flag, int64 trips) => (T y) {{ {body} }}".replace("OP", op).replace("T ", f"float[{sizes}] ")
    data = {
        "x": normal(ROWS, *map(int, sizes.split(",")[1:])),
        "flag": np.resize(flags, ROWS),
        "trips": np.resize([0, 1, 3], ROWS),
    }
    return Engine(store, model_of(text, **dict.fromkeys("wuv", weight)), data, **settings)


def worst_sqnr(emitted, trips=(0, 1, 3)):
    x = emitted.engine.data["x"][:1]
    ways = ({"x": x, "flag": np.array(flag), "trips": np.array(count)} for flag in (True, False) for count in trips)
    return min(map(emitted.sqnr, ways))


def branches(first, second, output="y"):
    """The first ends in `p`, and the second in `q`."""
    both = f"then_branch = a () => (T p) {{ {first} }}, else_branch = b () => (T q) {{ {second} }}"
    return f"{output} = If<{both}>(flag)"


def loop(body, start="x", output="y"):
    """The body takes `state` to `next`."""
    ports = "(int64 step, bool going, T state) => (bool still, T next)"
    return f'{output} = Loop<body = turn {ports} {{ still = Identity(going)  {body} }}>(trips, "", {start})'


@pytest.mark.parametrize("target", ["ort-cpu", "tensorrt"])
@pytest.mark.parametrize("kind", LAYERS)
def test_nested_bodies_run_integer_kernels_on_one_copy_of_an_outer_weight(store, kind, target):
    inner = branches("t = Tanh(state)  p = OP(t, w)", "n = Neg(state)  q = OP(n, w)", "next")
    emitted = engine_of(store, kind, loop(inner), target=target).emit()
    assert emitted.stored(LAYERS[kind][2]) == {"INT8": 1}
    assert [layer.precision for layer in emitted.coverage.layers] == ["static"] * 2
    assert target != "ort-cpu" or emitted.coverage.integer_multiply_share == 1
    assert worst_sqnr(emitted) > 24


@pytest.mark.parametrize("precision", ["auto", "static"])
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    "untaken", ["q = OP(x, w)", "q = OP(x, u)", "n = Neg(x)  q = OP(n, w)", "n = Neg(x)  q = OP(n, u)"]
)
def test_a_branch_that_the_data_never_took_computes_in_float(store, kind, untaken, precision):
    engine = engine_of(store, kind, branches("p = OP(x, w)", untaken), flags=[True], precision=precision)
    reasons = {layer.output: obstacle(layer, engine.fitted, "static") for layer in engine.planned.layers}
    assert reasons == {"p": "", "q": UNREACHED}
    emitted = engine.emit()
    assert "FLOAT" not in emitted.stored(LAYERS[kind][2])
    assert worst_sqnr(emitted, [0]) > 28
    assert emitted.sqnr({"x": 100 * engine.data["x"][:1], "flag": np.array(False), "trips": np.array(0)}) > 30


@pytest.mark.parametrize(
    "middle",
    [
        branches("p = OP(h, u)", "q = Identity(h)", "r"),
        branches("p = OP(h, u)", "m = OP(h, w)  q = Relu(m)", "r"),
        loop("m = OP(state, u)  next = Relu(m)", "h", "r"),
        loop("m = OP(state, u)  next = Add(m, state)", "h", "r"),
        loop(branches("p = OP(state, u)", "q = Identity(state)", "next"), "h", "r"),
    ],
    ids=["branch that hands on", "branches that compute", "loop", "residual loop", "branch in a loop"],
)
def test_a_tensor_stays_in_8_bits_across_control_flow_under_one_scale(store, middle):
    engine = engine_of(store, "conv", f"h = OP(x, w)  {middle}  y = OP(r, v)")
    emitted = engine.emit()
    assert emitted.kernels["QuantizeLinear"] == emitted.kernels["DequantizeLinear"] == 1
    assert emitted.coverage.integer_multiply_share == 1
    for op in engine.planned.chain_ops:
        if op.kind in ("branch", "carry"):
            sides = [engine.fitted.encodings[index] for index in op.values]
            assert len({(each.zero_point, *each.channel_scales) for each in sides}) == 1
    assert worst_sqnr(emitted) > 18
    for weight in "wuv":
        assert worst_sqnr(engine.emit(**{weight: "weights"})) > 18


def test_statistics_cover_every_iteration(store):
    engine = engine_of(store, "dense", loop("m = OP(state, w)  t = Tanh(m)  next = Sum(state, state, t)"))
    seen = Statistics.get(store, engine.statistics)
    [state] = get_ranges(store, seen.ranges)
    weight = next(each for each in engine.model.graph.initializer if each.name == "w")
    matrix, states = np.frombuffer(weight.raw_data, np.float32).reshape(16, 16), []
    for row, trips in zip(engine.data["x"], engine.data["trips"], strict=True):
        for _ in range(trips):
            states.append(row)
            row = 2 * row + np.tanh(row @ matrix)
    assert state.count.sum() == len(states)
    np.testing.assert_allclose(state.high.max(0), np.max(states, 0), rtol=1e-4)
    assert sum(seen.multiplies.values()) == len(states) * 16 * 16


@pytest.mark.parametrize("precision", ["static", "dynamic"])
@pytest.mark.parametrize("settings", ["", ", scan_input_directions=[1], scan_output_directions=[1]"])
def test_a_recurrence_written_as_scan_runs_in_integers(store, precision, settings):
    text = f"""g (float[n, 5, 16] x) => (float[n, 5, 16] y) {{
        start = ReduceMean<axes=[1], keepdims=0>(x)
        last, all = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1]{settings}, body = cell
            (float[n, 16] state, float[n, 16] token) => (float[n, 16] next, float[n, 16] shown) {{
                a = MatMul(token, w)  b = MatMul(state, u)  s = Add(a, b)  next = Tanh(s)  shown = Neg(next)
            }}>(start, x)
        y = MatMul(all, v)
    }}"""
    emitted = Engine(store, model_of(text, **dict.fromkeys("wuv", (16, 16))), normal(ROWS, 5, 16)).emit(precision)
    assert operators(emitted.model)["Scan"] == 1
    assert emitted.coverage.integer_multiply_share == 1
    assert emitted.sqnr() > 27


@pytest.mark.parametrize("target", ["ort-cpu", "tensorrt"])
def test_a_layer_in_a_branch_may_read_an_outer_value(store, target):
    text = """g (float[1, 3, 16] x, bool flag, int64 trips) => (float[1, 3, 16] y) {
        y = If<then_branch = a () => (float[1, 3, 16] p) { p = MatMul(x, w) },
               else_branch = b () => (float[1, 3, 16] q) { q = MatMul(x, u) }>(flag)
    }"""
    data = {"x": normal(ROWS, 3, 16), "flag": np.resize([True, False], ROWS), "trips": np.zeros(ROWS, np.int64)}
    engine = Engine(store, model_of(text, w=(16, 16), u=(16, 16)), data, target=target, bias_correction=False)
    assert worst_sqnr(engine.emit(), [0]) > 33
