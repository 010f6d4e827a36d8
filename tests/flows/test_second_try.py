"""The default path: `auto`, with the speed check on, and a second plan after a refusal."""

import numpy as np
import pytest
from support.graphs import model_of

import calibrant
from calibrant.gate.verdict import Verdict
from calibrant.runtime import timing
from calibrant.store.objects import Store

WIDTH = 128


@pytest.fixture
def paced(monkeypatch):
    """Sessions open and run as ever, but a race's clock reads what the test says: so load cannot decide anything."""
    burst, pace = timing.Race._burst, {"other": 0.5}

    def scripted(race, run, runs, seconds):
        burst(race, run, runs, 0)
        return 1.0 if run is race._sessions[0] else pace["other"]

    monkeypatch.setattr(timing.Race, "_burst", scripted)
    return pace


def quantize(home, scale, **options):
    """The gate's rows are `scale` times as large as those of calibration, so static scales clip them."""
    random = np.random.default_rng(0)
    text = f"g (float[n, 64, {WIDTH}] x) => (float[n, 64, 512] y) {{ h = MatMul(x, v) t = Tanh(h) y = MatMul(t, w) }}"
    model = model_of(text, v=(WIDTH, WIDTH), w=(WIDTH, 512))
    data, held_out = random.uniform(-1, 1, (2, 24, 64, WIDTH)).astype(np.float32)
    settings = {"gate.timing.seconds": 0.01}
    return calibrant.quantize(model, data, eval=scale * held_out, home=home, settings=settings, check=False, **options)


def speed_check(result):
    return next(check for check in result.checks if check.name == "speed")


def test_the_default_path_gates_speed_and_measures_a_failure_again(prefect, home, paced):
    paced["other"] = 2
    slow = quantize(home, 1)
    assert [check.name for check in slow.checks if check.is_failure] == ["speed"]
    paced["other"] = 0.5
    fast = quantize(home, 1)
    assert fast.passed and speed_check(fast).gated and fast.metrics["speedup"] == 2
    assert {"costs", "sensitivity", "search"} <= {step.name for step in fast.steps}
    assert fast.step("fit").reused and not fast.step("speed").reused


def test_a_plan_that_the_gate_refuses_is_followed_by_a_safer_one(prefect, home):
    result = quantize(home, 2, precision="static")
    store = Store(home)
    first, second = (Verdict.get(store, step.artifact) for step in result.steps if step.name == "verdict")
    assert (first.passed, second.passed, result.passed) == (False, True, True)
    assert any(first.failures[0] in note for note in result.notes)
