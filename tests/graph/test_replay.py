import numpy as np
import pytest
from support.engine import Engine, decibels, normal
from support.gate import Trial, put_text
from support.graphs import load, model_of, outputs_of

from calibrant.config.gate import GateOptions
from calibrant.errors import InputError
from calibrant.evaluate.fidelity import fidelity_of
from calibrant.gate.candidate import load_candidate
from calibrant.gate.in_use import InUse, in_use_check, try_in_use
from calibrant.graph.parts import open_in_runtime
from calibrant.graph.replay.session import DURATIONS, Replay
from calibrant.store.graphs import get_graph


def opened(store, body, result="float", runtime="onnxruntime", **settings):
    model = model_of(f"g (float[n, m] x) => ({result}[?, ?] y) {{ {body} }}", **settings)
    run = open_in_runtime(store, store.path(load(store, model)), runtime)
    return model, lambda x: run({"x": x})[0]


@pytest.mark.parametrize(
    ("body", "result", "opset"),
    [
        ("y = RandomNormalLike<mean=2.0, scale=3.0>(x)", "float", 9),
        ("y = RandomNormal<shape=[200, 100], dtype=11>()", "double", 17),
        ("y = RandomUniformLike<low=-3.0, high=1.0, seed=1.0>(x)", "float", 17),
        ("y = RandomUniform<shape=[200, 100]>()", "float", 13),
        ("y = Bernoulli(x)", "float", 17),
        ("s = Mul(x, slope)  y = Multinomial<sample_size=100>(s)", "int32", 17),
        ("y = Dropout(x, ratio, on)", "float", 17),
    ],
)
def test_noise_repeats_for_a_batch_differs_between_batches_and_keeps_its_distribution(store, body, result, opset):
    constants = {"ratio": 0.3, "on": True, "slope": np.linspace(0, 9, 100, dtype=np.float32)}
    model, run = opened(store, body, result, opset=opset, **constants)
    x = np.full((200, 100), 0.3, np.float32)
    [real], fixed = outputs_of(model, {"x": x}), run(x)
    assert (fixed.shape, fixed.dtype) == (real.shape, real.dtype)
    assert np.array_equal(fixed, run(x)) and np.mean(fixed != run(x + 1e-6)) > 0.3
    assert np.allclose([fixed.mean(), fixed.std()], [real.mean(), real.std()], atol=0.08 * real.std())


def test_nodes_rows_and_iterations_draw_other_numbers(store):
    step = "(int64 i, bool go) => (bool on, float[?, ?] r) { on = Identity(go)  r = RandomNormalLike(x) }"
    body = f"""looped = Loop<body = b {step}>(two, yes)  a = RandomNormalLike(x)  b = RandomNormalLike(x)
        flat = Flatten<axis=2>(looped)  y = Concat<axis=0>(flat, a, b)"""
    lines = opened(store, body, two=2, yes=True)[1](normal(3, 2000))
    assert np.abs(np.corrcoef(lines) - np.eye(12)).max() < 0.1


def test_openvino_gets_the_same_noise(store):
    runs = [opened(store, "y = RandomNormalLike(x)", runtime=name)[1] for name in ("openvino", "onnxruntime")]
    assert decibels(*(run(normal(4, 50)) for run in runs)) > 40


def test_a_vae_is_calibrated_and_compared_on_one_noise_and_stays_random(store):
    text = """g (float[n, 32] x) => (float[n, 32] y) {
        mean = MatMul(x, encoder)  noise = RandomNormalLike(mean)  z = Add(mean, noise)  y = MatMul(z, decoder) }"""
    engine = Engine(store, model_of(text, encoder=(32, 32), decoder=(32, 32)), normal(64, 32))
    emitted = engine.emit()
    fixed = (open_in_runtime(store, path, "onnxruntime") for path in (emitted.file, store.path(engine.source)))
    assert decibels(*(run(engine.data)[0] for run in fixed)) > 30
    assert decibels(*(emitted.run(engine.data)[0] for _ in range(2))) < 10


def test_a_candidate_without_the_noise_is_refused(store):
    text = "g (float[n, 4] x) => (float[n, 4] y) { y = RandomNormalLike(x) }"
    other = put_text(store, text.replace("RandomNormalLike", "Neg"))
    with pytest.raises(InputError, match="does not draw random numbers"):
        load_candidate(store, source=put_text(store, text), path=store.path(other))


VOICE = """g (int64[1, t] ids) => (float[1, s] y) {
    rows = Squeeze(ids, first)   h = Gather(table, rows)   guess = MatMul(h, pace)   wanted = Exp(guess)
    frames = Ceil(wanted)   flat = Reshape(frames, any)   ends = CumSum(flat, axis)
    total = ReduceMax<keepdims=0>(ends)
    at = Range(zero, total, one)   column = Unsqueeze(at, second)   over = GreaterOrEqual(column, ends)
    counted = Cast<to=7>(over)   which = ReduceSum<keepdims=0>(counted, second)   spread = Gather(h, which)
    noise = RandomNormalLike(spread)   z = Add(spread, noise)   sound = MatMul(z, vocoder)   y = Reshape(sound, line)
}"""
SMALL = {
    "first": [0],
    "second": [1],
    "any": [-1],
    "line": [1, -1],
    "axis": 0,
    "zero": np.float32(0),
    "one": np.float32(1),
}


@pytest.fixture
def voice(store):
    weights = {"table": 1 + normal(50, 8), "pace": np.full((8, 1), 0.15, np.float32), "vocoder": normal(8, 64)}
    rows = [np.random.default_rng(row).integers(0, 50, 10 + row).tolist() for row in range(16)]
    return Trial(store, VOICE, {"ids": rows}, weights | {name: np.array(each) for name, each in SMALL.items()})


def test_a_voice_is_judged_along_the_sources_durations_which_are_judged_apart(store, voice):
    def failing(**weights):
        found = voice.accuracy(**weights).deviations
        return {each.output for each in found if fidelity_of((each,), GateOptions()).budget_share > 1}

    assert {each.name: each.kind for each in voice.stored.layouts} == {"y": "waveform", DURATIONS: "values"}
    pace, vocoder = voice.weights["pace"], voice.weights["vocoder"]
    assert failing(pace=1.02 * pace) == set()
    assert failing(pace=1.2 * pace) == {DURATIONS}
    assert failing(vocoder=vocoder + normal(8, 64, seed=1)) == {"y"}
    tried = try_in_use(
        store, emitted=voice.with_weights(pace=1.02 * pace), reference=voice.reference, runtime="onnxruntime"
    )
    assert InUse.get(store, tried).trials and in_use_check(InUse.get(store, tried), (), GateOptions()).passed


def test_a_length_that_is_rounded_from_a_shape_is_no_duration(store):
    text = """g (float[n, 4] x) => (float[m] y) { h = MatMul(x, w)   size = Size(h)   real = Cast<to=1>(size)
        end = Floor(real)   y = Range(one, end, one) }"""
    assert not Replay(get_graph(store, put_text(store, text, w=normal(4, 4), one=np.array(1, "f")))).is_needed
