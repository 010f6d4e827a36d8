"""`max_size`."""

import re
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import store_dataset
from support.engine import Emitted, Engine, normal
from support.graphs import model_of

import calibrant
from calibrant.config.gate import GateOptions
from calibrant.config.quantization import SearchOptions
from calibrant.errors import InputError
from calibrant.evaluate.reference import reference_outputs
from calibrant.quant.fit.step import fit_layers
from calibrant.search.sensitivity import measure_sensitivity
from calibrant.search.size_limit import limit_size
from calibrant.search.sizing import _cheapest
from calibrant.search.step import choose_precisions
from calibrant.store.objects import Store

GAINS = {"loud": 1, "middling": 0.1, "quiet": 0.01}
# What 4 bits save of one matrix.
SAVED = 128 * 512 // 2 - 512
IDS = np.random.default_rng(0).integers(512, size=96)


def model():
    layers = "  ".join(f"{name}_y = MatMul(e, {name})" for name in GAINS)
    body = f"e = Gather(table, x)  {layers}  y = Sum(loud_y, middling_y, quiet_y)"
    weights = {name: normal(128, 512, seed=len(name)) * np.float32(gain) for name, gain in GAINS.items()}
    return model_of(f"g (int64[n] x) => (float[n, 512] y) {{ {body} }}", table=(512, 128), **weights)


@pytest.fixture(scope="module")
def within(tmp_path_factory):
    """From a size, the file and the weights that have 4 bits."""
    store, gate = Store(tmp_path_factory.mktemp("sizes")), GateOptions()
    engine = Engine(store, model(), IDS, error_feedback=False)
    steps = {"graph": engine.graph, "plan": engine.plan, "statistics": engine.statistics}
    engine.fit = fit_layers(
        store, **steps, target=engine.target, precision="auto", options=engine.options, four_bits=True
    )
    rows = store_dataset(store, engine.graph, engine.data)
    reference = reference_outputs(store, source=engine.source, rows=rows, outputs=gate.outputs, metric=gate.metric)
    steps |= {"fit": engine.fit, "reference": reference}
    steps["sensitivity"] = measure_sensitivity(store, **steps, outputs=gate.outputs)

    def choose(size):
        limit = limit_size(
            store, source=engine.source, graph=engine.graph, plan=engine.plan, target=engine.target, max_size=size
        )
        settings = {"target": engine.target, "precision": "auto", "gate": gate, "options": SearchOptions()}
        emitted = Emitted(engine, choose_precisions(store, **steps, **settings, costs=None, size_limit=limit))
        layers = zip(engine.planned.layers, emitted.coverage.layers, strict=True)
        return emitted, {layer.weight for layer, result in layers if result.precision.bits == 4}

    return choose


def test_the_weights_that_the_outputs_feel_least_get_four_bits_and_only_as_many_as_needed(within):
    roomy, none = within(0.5)
    size = roomy.file.stat().st_size
    assert none == within(size)[1] == set()
    for limit, weights in ((size - 1, {"quiet"}), (size - 1.5 * SAVED, {"quiet", "middling"})):
        emitted, four = within(limit)
        assert four == weights and emitted.file.stat().st_size <= limit
        assert emitted.coverage.int8_weight_share > 0.95 and emitted.sqnr() > 34


def test_a_size_out_of_reach_is_refused_with_one_that_works(within):
    with pytest.raises(InputError, match="about") as early:
        within(0.01)
    emitted, four = within(int(re.search(r"about ([\d,]+)", str(early.value))[1].replace(",", "")))
    assert four == {*GAINS, "table"}
    least = emitted.file.stat().st_size
    with pytest.raises(InputError, match=f"takes {least:,} "):
        within(least - 1)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 9)), min_size=1, max_size=6), st.floats(0, 1))
def test_no_other_set_saves_as_much_for_less(items, share):
    saved, added = np.array(items).T
    needed = round(share * saved.sum())
    chosen = _cheapest(saved.tolist(), added.tolist(), needed)
    sets = [each for each in product((0, 1), repeat=len(items)) if saved @ each >= needed]
    assert saved[chosen].sum() >= needed and added[chosen].sum() == min(added @ each for each in sets)


def test_the_gate_keeps_its_limits_and_names_those_that_the_model_would_meet(prefect, home, tmp_path):
    def run(**settings):
        quick = {"gate.min_speedup": 0, "gate.timing.seconds": 0.05, "gate.outputs.kinds.y": "values"}
        options = {"max_size": "175kB", "out": tmp_path / "small.onnx", "home": home, "check": False}
        return calibrant.quantize(model(), {"x": IDS}, **options, settings=quick | settings)

    refused = run(**{"gate.min_sqnr_db": 30})
    [advice] = refused.advice
    assert not refused.passed and "--max-size" in advice
    accepted = run(**dict(re.findall(r"--set (\S+)=(\S+)", advice)))
    assert accepted.passed and (tmp_path / "small.onnx").stat().st_size <= 175_000
    assert {step.name for step in accepted.steps if step.reused} >= {"fit", "sensitivity"}
