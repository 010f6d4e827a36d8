"""Random graphs, with a random precision for each layer, for each target."""

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.engine import Engine, decibels, normal
from support.graphs import model_of, with_recycled_names
from support.random_graphs import random_model

from calibrant.errors import InputError
from calibrant.graph.node_runner import open_plainly
from calibrant.quant.spec.precision import Precision
from calibrant.runtime.ort import open_session, session_run
from calibrant.search.eligibility import obstacle
from calibrant.search.switched_graph import SwitchedGraph
from calibrant.store.objects import Store

SEEDS, TARGETS = st.integers(0, 2**32), st.sampled_from(["ort-cpu", "ort-cpu", "tensorrt", "openvino"])
SHAPE = "float[1, 4, 4, 4]"
# From `{a}` and `{b}` to `{y}`, all of one shape. `{w}`, `{m}` and `{c}` are constants, which may be used again.
STEPS = [
    *["{y} = Conv({a}, {w}, {c})", "{y}_ = Conv({a}, {w})  {y} = Relu({y}_)"] * 3,
    *["{y}_ = MatMul({a}, {m})  {y} = Add({y}_, {c})", "{y} = MatMul({a}, {m})", "{y} = Add({a}, {b})"] * 2,
    "{y} = Conv<pads=[1,1,1,1], group=4>({a}, depthwise)",
    "{y} = Clip({a}, zero, two)",
    "{y} = LeakyRelu<alpha=0.3>({a})",
    "{y} = HardSwish({a})",
    "{y} = LayerNormalization({a}, gain, {c})",
    "{y}_ = Tanh({b})  {y} = Mul({a}, {y}_)",
    "{y} = MaxPool<kernel_shape=[2,2], pads=[0,0,1,1]>({a})",
    "{y} = AveragePool<kernel_shape=[2,2], pads=[0,0,1,1]>({a})",
    "{y}_ = Concat<axis=1>({a}, {b})  {y} = Conv({y}_, narrowing)",
    "{y}_, {y}__ = Split<axis=1>({a}, parts)  {y} = Concat<axis=1>({y}__, {y}_)",
    "{y} = Transpose<perm=[0,3,2,1]>({a})",
]


def random_network(random):
    """Layers and what integer chains and folds look for, far more densely than in `random_model`."""
    names, constants = (f"v{number}" for number in range(1000)), {}

    def constant(kind, make):
        name = f"{kind}{random.integers(6)}"
        constants.setdefault(name, np.float32(make()))
        return name

    def mixing():
        return np.linalg.qr(random.normal(size=(4, 4)))[0] * random.uniform(0.5, 1.7, (4, 1))

    def block(values, steps, depth):
        """The text, and the values that can be read after it."""
        values, lines = list(values), []
        for _ in range(steps):
            y, a, b = (
                next(names),
                values[-1 if random.random() < 0.8 else random.integers(len(values))],
                random.choice(values),
            )
            kind = random.random() if depth < 2 else 1
            if kind < 0.1:
                (one, [*_, p]), (other, [*_, q]) = (
                    block([*values, a], random.integers(1, 3), depth + 1) for _ in range(2)
                )
                lines.append(f"{y} = If<then_branch = a () => ({SHAPE} {p}) {{ {one} }},")
                lines.append(f"else_branch = b () => ({SHAPE} {q}) {{ {other} }}>(flag)")
            elif kind < 0.18:
                text, [*_, end] = block([*values, f"{y}_in"], 2, depth + 1)
                ports = f"(int64 {y}_step, bool {y}_go, {SHAPE} {y}_in) => (bool {y}_on, {SHAPE} {end})"
                lines.append(f'{y} = Loop<body = c {ports} {{ {y}_on = Identity({y}_go) {text} }}>(trips, "", {a})')
            else:
                w, m = constant("w", lambda: mixing()[..., None, None]), constant("m", mixing)
                c = constant("c", lambda: random.normal(size=4))
                lines.append(random.choice(STEPS).format(y=y, a=a, b=b, w=w, m=m, c=c))
            values.append(y)
        return "  ".join(lines), values

    text, values = block(["x"], 8, 0)
    outputs = ", ".join(f"{SHAPE} {name}" for name in dict.fromkeys([values[-1], random.choice(values[1:])]))
    fixed = {"depthwise": (4, 1, 3, 3), "narrowing": (4, 8, 1, 1), "zero": 0.0, "two": 2.0, "parts": [1, 3]}
    model = model_of(
        f"g ({SHAPE} x, bool flag, int64 trips) => ({outputs}) {{ {text} }}",
        gain=np.float32([0.3, 1, 2, -1]),
        **fixed,
        **constants,
    )
    rows = normal(12, 1, 4, 4, 4) * np.float32([0.3, 1, 2, 1]) + np.float32([1, 0, -2, 0])[:, None, None]
    return model, [{"x": x, "flag": np.array(at % 2 == 0), "trips": np.array(at % 3)} for at, x in enumerate(rows)]


def random_precisions(engine, random):
    """Dense layers that read one variable share their integer precision."""
    integer = {index: random.choice(engine.target.precisions[:-1]) for index in range(len(engine.planned.variables))}
    precisions = {}
    for layer in engine.planned.layers:
        wanted = "static" if layer.kind == "conv" else str(integer.get(layer.reads, "static"))
        wanted = str(random.choice([wanted, "weights", "float"], p=[0.7, 0.2, 0.1]))
        precisions[layer.name] = (
            "weights" if wanted != "float" and obstacle(layer, engine.fitted, Precision(wanted)) else wanted
        )
    return precisions


def check(store, model, feeds, target, random):
    recycled = with_recycled_names(model)
    data = {name: np.stack([each[name] for each in feeds]) for name in feeds[0]}
    try:
        engine = Engine(store, recycled, data, target=target)
    except InputError as error:
        assert "nothing to quantize" in str(error)
        return

    def joined(run):
        return [np.concatenate([part.ravel() for part in parts]) for parts in zip(*map(run, feeds), strict=True)]

    expected = joined(session_run(open_plainly(model.SerializeToString())))

    def closeness(outputs, others=expected):
        """Of the worst output. One that cancels to nothing has no signal to compare."""
        pairs = zip(outputs, others, expected, strict=True)
        return min((decibels(one, other) for one, other, signal in pairs if abs(signal).max() > 1e-3), default=99)

    gated = SwitchedGraph(store, engine.graph, engine.planned, engine.fitted)
    assert closeness(joined(gated.rounding([], []))) > 60
    # Some random graphs magnify any error. Rounding the variables in the float graph shows how much.
    least = min(20, closeness(joined(gated.rounding(engine.fitted.encodings, []))) - 15)
    for emitted in (engine.emit(), engine.emit_precisions(random_precisions(engine, random))):
        # Every target's spelling must be right in ONNX Runtime.
        got = joined(session_run(open_session(emitted.file)))
        assert closeness(got) > least
        assert closeness(got, joined(session_run(open_plainly(emitted.file)))) > least
        if target == "ort-cpu":
            for layer in emitted.coverage.layers:
                assert layer.integer_kernel == (layer.precision in ("static", "dynamic"))


@settings(max_examples=24, derandomize=True, deadline=None, phases=[Phase.generate])
@given(seed=SEEDS, target=TARGETS)
def test_any_precisions_on_a_network_of_chains_and_folds(tmp_path_factory, seed, target):
    random = np.random.default_rng(seed)
    check(Store(tmp_path_factory.mktemp("network")), *random_network(random), target, random)


@settings(max_examples=12, derandomize=True, deadline=None, phases=[Phase.generate])
@given(seed=SEEDS, target=TARGETS)
def test_any_precisions_on_any_graph(tmp_path_factory, seed, target):
    model, feeds = random_model(seed, named_axes=False)
    check(Store(tmp_path_factory.mktemp("graph")), model, feeds, target, np.random.default_rng(seed))
