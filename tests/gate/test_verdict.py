import json
import shlex

import numpy as np
import pytest
from support.gate import Trial, normal

from calibrant.config.gate import GateOptions, TimingOptions
from calibrant.gate.coverage import Coverage, LayerResult
from calibrant.gate.depth import Depth
from calibrant.gate.speed import Timing, measure_speed, speed_passed
from calibrant.gate.verdict import Verdict, judge
from calibrant.runtime.timing import Speed

DENSE = "g (float[N,8] x) => (float[N,5] y) { p = MatMul(x, w) y = Add(p, b) }"
X, W, B = normal(400, 8), normal(8, 5, seed=1), np.zeros(5, np.float32)


def layer(name, precision="static", sensitivity=None, reason=""):
    facts = {"op": "MatMul", "origins": (f"{name}'s source",), "weights": 40, "multiplies": 40, "integer_kernel": True}
    return LayerResult(name=name, precision=precision, sensitivity=sensitivity, reason=reason, **facts)


def verdict_on(
    trial, weights=None, *, layers=None, share=1, speedup=2, min_speedup=1, depth=None, max_size=None, **settings
):
    store, weights = trial.store, weights or {}
    speed = Speed(base_ms=speedup, other_ms=1, speedup=speedup, noise=0.05, scatter=0.02)
    timing = Timing(speed=speed, min_speedup=min_speedup, runtime="onnxruntime", machine="", threads=0, shapes={})
    measured = {
        "accuracy": trial.accuracy(**weights),
        "timing": timing,
        "depth": Depth(rows=1, sqnr_db=depth or {}),
        "coverage": Coverage(
            layers=layers or [layer("a")], int8_weight_share=share, integer_multiply_share=1, notes=()
        ),
    }
    refs = {name: document.put(store) for name, document in measured.items()}
    emitted, options = trial.with_weights(**weights), GateOptions(**settings)
    return Verdict.get(
        store, judge(store, source=trial.source, emitted=emitted, options=options, max_size=max_size, **refs)
    )


def failed(verdict):
    assert verdict.passed == (not verdict.failures)
    return {check.name for check in verdict.checks if check.is_failure}


@pytest.fixture
def trial(store):
    return Trial(store, DENSE, {"x": X}, {"w": W, "b": B})


@pytest.mark.parametrize(
    ("facts", "failures"),
    [
        ({}, set()),
        ({"share": 0.5}, set()),
        ({"share": 0.49}, {"int8_share"}),
        ({"share": 0.49, "min_int8_share": 0.4}, set()),
        ({"max_size": 1}, set()),
        ({"max_size": 0.9}, {"size"}),
        ({"speedup": 0.98}, set()),
        ({"speedup": 0.96}, {"speed"}),
        ({"speedup": 0.1, "min_speedup": 0}, set()),
        ({"weights": {"w": 1.09 * W}}, set()),
        ({"weights": {"w": 1.11 * W}}, {"sqnr"}),
        ({"weights": {"w": 1.11 * W}, "min_sqnr_db": 19}, set()),
    ],
)
def test_each_rule_at_its_edge(trial, facts, failures):
    verdict = verdict_on(trial, **facts)
    assert failed(verdict) == failures
    assert bool(verdict.advice) == bool(failures)


def test_a_model_of_nans_fails_with_finite_figures(store):
    trial = Trial(store, DENSE, {"x": X, "label": (X @ W).argmax(1)}, {"w": W, "b": B})
    verdict = verdict_on(trial, {"w": W * np.nan})
    assert failed(verdict) == {"finite", "kl", "sigmoid_kl", "ruined_row", "metric"}
    assert np.isfinite(list(verdict.metrics.values())).all()


@pytest.mark.parametrize(("rows", "failures", "is_unproven"), [(400, {"metric"}, False), (30, set(), True)])
def test_a_metrics_loss_fails_unless_it_may_be_chance(store, rows, failures, is_unproven):
    trial = Trial(store, DENSE, {"x": X[:rows], "label": (X[:rows] @ W).argmax(1)}, {"w": W, "b": B})
    verdict = verdict_on(trial, {"b": np.float32([0.3, 0, 0, -0.3, 0])})
    (check,) = (check for check in verdict.checks if check.name == "metric")
    assert verdict.metric.loss > 0.01
    assert (failed(verdict), "too few to prove 99%" in check.message) == (failures, is_unproven)


def test_an_offset_that_flatters_sqnr_is_called_out(store):
    verdict = verdict_on(Trial(store, DENSE, {"x": X}, {"w": W, "b": B + 1000}), {"w": 0 * W})
    assert verdict.metrics["sqnr_db"] > 40 and verdict.metrics["centred_sqnr_db"] == pytest.approx(0, abs=0.1)
    assert any("rows differ too little" in check.message for check in verdict.checks)


def test_a_failure_names_the_layers_in_a_setting_that_can_be_pasted(trial):
    layers = [
        layer("a", sensitivity=0.2),
        layer("b", "dynamic", 0.9),
        layer("raised", "weights", 3),
        layer("c", "float", 5),
        layer("d", "static", 1e-3),
    ]
    verdict = verdict_on(trial, {"w": 2 * W}, layers=layers)
    assert verdict.layers_at_fault == ("b's source", "a's source")
    (setting,) = shlex.split(verdict.advice[0].partition("--set")[2])
    assert json.loads(setting.removeprefix("layers.exclude=")) == list(verdict.layers_at_fault)


def test_advice_never_excludes_every_layer_or_breaks_the_share(trial):
    alone = verdict_on(trial, {"w": 2 * W}, layers=[layer("a", "weights", 1)])
    assert alone.advice and "exclude" not in " ".join(alone.advice)
    three = verdict_on(trial, {"w": 2 * W}, layers=[layer(name, sensitivity=1) for name in "abc"])
    assert shlex.split(three.advice[0])[-3:] == [
        'layers.exclude=["a\'s source", "b\'s source"]',
        "--set",
        "gate.min_int8_share=0.33",
    ]


@pytest.mark.parametrize(("speedup", "is_claimed"), [(1.04, False), (1.06, True)])
def test_a_speed_up_within_the_noise_is_not_claimed(trial, speedup, is_claimed):
    assert ("no speed-up was shown" not in verdict_on(trial, speedup=speedup).checks[-1].message) == is_claimed


def test_without_sensitivities_the_layer_where_error_enters_is_named(trial):
    verdict = verdict_on(trial, {"w": 2 * W}, layers=map(layer, "abc"), depth={"a": 40, "b": 6, "c": 6.1})
    assert verdict.layers_at_fault == ("b's source",)


def test_too_few_int8_weights_names_the_float_layers(trial):
    verdict = verdict_on(trial, layers=[layer("a", "float", reason="excluded in the job")], share=0)
    assert verdict.advice[0] == "a keeps 40 weights in float: excluded in the job."
    assert verdict.layers_at_fault == ()


@pytest.mark.parametrize(("min_speedup", "lasts"), [(0, True), (1e6, False)])
def test_the_timed_batch_is_as_set_and_a_speed_failure_is_not_kept(trial, min_speedup, lasts):
    models = {"source": trial.source, "emitted": trial.source, "rows": trial.rows, "runtime": "onnxruntime"}
    options = TimingOptions(batch_size=3, threads=1, seconds=0.01)
    timing = measure_speed(trial.store, **models, options=options, min_speedup=min_speedup, machine="")
    assert Timing.get(trial.store, timing).shapes == {"x": (3, 8)}
    assert speed_passed(trial.store, timing) is lasts
