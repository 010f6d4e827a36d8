"""The search, given tables of costs: nothing here is timed."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from support.datasets import store_dataset
from support.engine import Emitted, Engine, graph_of, normal
from support.graphs import model_of

from calibrant.config.gate import GateOptions
from calibrant.config.quantization import SearchOptions
from calibrant.data.split import Splits
from calibrant.evaluate.reference import Reference, reference_outputs
from calibrant.quant.spec.choice import Choice
from calibrant.runtime.timing import summarize_rounds
from calibrant.search import trials
from calibrant.search.costs import Costs, measure_costs
from calibrant.search.sensitivity import Sensitivity, measure_sensitivity
from calibrant.search.step import choose_precisions
from calibrant.search.strategy import FOR_THE_GATE, NO_FASTER, first_accepted
from calibrant.store.objects import Store
from calibrant.store.steps import read_step

WIDTH = 16


@pytest.fixture(autouse=True)
def no_races(monkeypatch):
    monkeypatch.setattr(trials.Race, "measure", lambda *_, **__: pytest.fail("the search timed a model"))


class Search:
    def __init__(self, engine, fresh):
        self.engine, self.store, self.fresh, gate = engine, engine.store, fresh, GateOptions()
        rows = store_dataset(self.store, engine.graph, fresh)
        self.steps = {"graph": engine.graph, "plan": engine.plan, "statistics": engine.statistics, "fit": engine.fit}
        self.reference = reference_outputs(
            self.store, source=engine.source, rows=rows, outputs=gate.outputs, metric=gate.metric
        )
        self.sensitivity = measure_sensitivity(self.store, **self.steps, reference=self.reference, outputs=gate.outputs)

    def costs(self, slow_in_integers=(), timed=True):
        """A second a layer in float, and a fifth of that in integers."""
        layers = [layer for layer in self.engine.planned.layers if layer.reads is not None]
        integers = {layer.name: 1.1 if layer.weight in slow_in_integers else 0.2 for layer in layers}
        dynamic = dict.fromkeys(self.engine.fitted.dynamic, 0.05)
        floats = dict.fromkeys(integers, 1)
        return Costs(timed=timed, floats=floats, integers=integers, conversions={}, dynamic=dynamic, rest=0.01).put(
            self.store
        )

    def choose(self, min_sqnr_db, precision="auto", costs=None):
        """The choice, its precisions by weight, and the file."""
        ref = choose_precisions(
            self.store,
            **self.steps,
            reference=self.reference,
            sensitivity=self.sensitivity if precision == "auto" else None,
            costs=costs or (self.costs() if precision == "auto" else None),
            target=self.engine.target,
            precision=precision,
            gate=GateOptions(min_sqnr_db=min_sqnr_db),
            options=SearchOptions(),
        )
        choice = Choice.get(self.store, ref)
        below = {name for name, chosen in choice.precisions.items() if chosen != precision.replace("auto", "static")}
        assert set(choice.reasons) == below and all(choice.reasons.values())
        assert sum(trial.chosen for trial in choice.trials) == 1
        precisions = {layer.weight: choice.precisions[layer.name] for layer in self.engine.planned.layers}
        return choice, precisions, Emitted(self.engine, ref)


def side_by_side(store, gains, spike=0, width=WIDTH):
    """The sum of one layer for each gain. The choosing rows have a `spike` in the first layer's input."""
    parts, products = ([f"{stem}{index}" for index in range(len(gains))] for stem in "xp")
    layers = "  ".join(f"p{index} = MatMul(x{index}, w{index})" for index in range(len(gains)))
    body = f"{', '.join(parts)} = Split<axis=1>(x)  {layers}  y = Sum({', '.join(products)})"
    weights = {f"w{index}": np.float32(gain) * normal(width, width, seed=index) for index, gain in enumerate(gains)}
    seen, fresh = (normal(rows, width * len(gains), seed=rows) for rows in (256, 48))
    fresh[::2, 0] += spike
    return Search(Engine(store, graph_of(seen.shape[1:], body, **weights), seen), {"x": fresh})


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return side_by_side(Store(tmp_path_factory.mktemp("many")), np.geomspace(1, 0.02, 32))


@pytest.fixture(scope="module")
def spiked(tmp_path_factory):
    return side_by_side(Store(tmp_path_factory.mktemp("spiked")), [1] * 6, spike=30)


def test_sensitivities_rank_the_layers_and_add_up_to_the_model_s_noise(many):
    felt = Sensitivity.get(many.store, many.sensitivity)
    noises = [felt.static[many.engine.index(f"x{at}")] + felt.weights[f"w{at}"]["static"] for at in range(32)]
    assert noises[0] > 10 * noises[15] > 100 * noises[31] > 0
    assert -10 * math.log10(sum(noises)) == pytest.approx(many.engine.emit().sqnr(many.fresh), abs=2)


def test_a_plan_that_passes_at_once_takes_one_trial(many):
    choice, precisions, _ = many.choose(20)
    assert len(choice.trials) == 1
    assert choice.trials[0].predicted_speedup > 4.5
    assert not set(precisions.values()) & {"weights", "float"}


@pytest.mark.parametrize("precision", ["auto", "static"])
def test_a_strict_gate_is_met_in_about_log_n_trials(many, precision):
    wanted = many.engine.emit().sqnr(many.fresh) + 3
    choice, precisions, emitted = many.choose(wanted, precision)
    assert 1 < len(choice.trials) <= math.log2(2 * 32) + 3
    assert emitted.sqnr(many.fresh) > wanted
    assert (precisions["w0"] != "static", precisions["w31"]) == (True, "static")
    assert FOR_THE_GATE in choice.reasons.values()
    assert many.choose(wanted, precision)[0] == choice


def test_a_layer_whose_input_outgrows_its_range_alone_gets_dynamic_scales(spiked):
    _, precisions, emitted = spiked.choose(25)
    assert (precisions.pop("w0"), set(precisions.values())) == ("dynamic", {"static"})
    assert emitted.sqnr(spiked.fresh) > 25


def test_blocks_come_before_float_compute_where_they_save_time(store):
    search = side_by_side(store, [1, 0.01], width=32)
    between = (search.engine.emit("dynamic").sqnr(search.fresh) + search.engine.emit("blocks8").sqnr(search.fresh)) / 2
    table = Costs.get(store, search.costs())
    for seconds, precision in ((0.5, "blocks8"), (0.99, "weights")):
        costs = table.model_copy(update={"blocks": dict.fromkeys(table.floats, seconds)}).put(store)
        assert search.choose(between - 1.55, costs=costs)[1] == {"w0": precision, "w1": "static"}


def test_an_explicit_precision_gives_way_to_float_alone(spiked):
    choice, precisions, _ = spiked.choose(25, "static")
    assert (precisions.pop("w0"), set(precisions.values())) == ("float", {"static"})
    assert {trial.predicted_speedup for trial in choice.trials} == {None}


@pytest.mark.parametrize("precision", ["static", "dynamic", "weights"])
def test_an_explicit_precision_that_passes_is_every_layer_s(many, precision):
    choice, precisions, _ = many.choose(20, precision)
    assert (set(precisions.values()), len(choice.trials), choice.sensitivity) == ({precision}, 1, {})


def test_accuracy_is_not_spent_on_a_layer_that_is_slower_in_integers(many):
    choice, precisions, _ = many.choose(20, costs=many.costs(["w20"]))
    assert [weight for weight, precision in precisions.items() if precision == "weights"] == ["w20"]
    assert NO_FASTER in choice.reasons.values()


def test_where_integers_are_slower_weights_stay_int8_and_the_choice_says_so(many):
    choice, precisions, emitted = many.choose(20, costs=many.costs([f"w{index}" for index in range(32)]))
    assert set(precisions.values()) <= {"weights", "float"}
    assert emitted.coverage.int8_weight_share > 0.95
    assert "no faster" in emitted.coverage.notes[0] == choice.notes[0]


@pytest.mark.parametrize("precision", ["auto", "static", "weights"])
def test_a_gate_out_of_reach_gets_the_best_plan_that_is_still_quantized(spiked, precision):
    choice, _, emitted = spiked.choose(90, precision)
    assert not any(trial.accepted for trial in choice.trials)
    assert emitted.coverage.int8_weight_share == 0.5
    assert precision != "auto" or "not accurate enough" in choice.notes[0]


def test_every_layer_that_cannot_be_static_has_its_reason(store):
    text = """g (int64[1] ids, bool flag) => (float[1, 16] y) {
        e = Gather(table, ids)   a = MatMul(e, kept)   h = MatMul(a, w)
        y = If<then_branch = a () => (float[1, 16] p) { p = MatMul(h, u) },
               else_branch = b () => (float[1, 16] q) { q = MatMul(h, never) }>(flag)
    }"""
    model = model_of(text, table=(64, 16), **dict.fromkeys(["kept", "w", "u", "never"], (16, 16)))
    data = {"ids": np.arange(64), "flag": np.ones(64, bool)}
    search = Search(Engine(store, model, data, exclude=["kept"]), data)
    for precision in ("auto", "static"):
        *_, emitted = search.choose(20, precision)
        reasons = {
            layer.weight: result.reason
            for layer, result in zip(search.engine.planned.layers, emitted.coverage.layers, strict=True)
        }
        assert "look-up" in reasons["table"] and "excluded" in reasons["kept"] and "never reached" in reasons["never"]
        assert "never reached 1 layer" in emitted.coverage.notes[0]


@pytest.mark.parametrize(("target", "timed"), [("ort-cpu", True), ("openvino", True), ("tensorrt", False)])
def test_costs_cover_each_kernel_and_are_timed_only_where_the_model_will_run(store, target, timed):
    model = graph_of((8, 8, 8), "a = Conv(x, w)  f = Flatten(a)  y = MatMul(f, v)", 2, w=(8, 8, 3, 3), v=(288, 8))
    engine = Engine(store, model, normal(16, 8, 8, 8), target=target)
    steps = {"graph": engine.graph, "plan": engine.plan, "statistics": engine.statistics, "fit": engine.fit}
    rows = store_dataset(store, engine.graph, engine.data)
    ref = measure_costs(store, **steps, rows=rows, target=engine.target, batch_size=8, threads=1, machine="")
    costs = Costs.get(store, ref)
    assert costs.timed == timed
    assert costs.floats.keys() == costs.integers.keys() == {layer.name for layer in engine.planned.layers}
    assert min(*costs.floats.values(), *costs.integers.values()) > 0


@pytest.mark.parametrize(("integer_seconds", "wins"), [(0.5, True), (1.0, False), (2.0, False)])
def test_where_costs_cannot_tell_integers_must_win_a_race(many, monkeypatch, integer_seconds, wins):
    monkeypatch.setattr(
        trials.Race, "measure", lambda *_, **__: summarize_rounds([(1, integer_seconds)] * 8, busy=True)
    )
    choice, precisions, _ = many.choose(20, costs=many.costs(timed=False))
    assert ("static" in precisions.values()) == wins != choice.busy
    assert any("no faster" in note for note in choice.notes) != wins


def test_a_run_fits_and_chooses_without_the_gate_s_rows(tiny_run):
    job, result = tiny_run
    store, steps = Store(job.home), {step.name: step for step in result.steps}
    splits = Splits.get(store, steps["split"].artifact)

    def inputs(name):
        return read_step(store.steps / f"{steps[name].key}.json").inputs

    assert inputs("calibrate")["rows"] == splits.statistics != splits.gate
    assert Reference.get(store, inputs("search")["reference"]).rows == splits.choosing != splits.gate


@pytest.mark.parametrize(
    ("shares", "margin", "first"),
    [
        ([2, 0.85, 0.8, 0.79], 0.7, 1),
        ([0.66, 0.63, 0.6, 0.58], 0.33, 3),
        ([1.2, 1.1, 1.1], 1, 2),
        ([2, 0.9, 0.6], 0.7, 2),
    ],
)
def test_speed_is_not_given_up_for_nothing_where_every_plan_narrowly_misses_the_margin(shares, margin, first):
    measured = SimpleNamespace(margin=margin, budget_share=float, accepts=lambda share: share <= margin)
    assert first_accepted([SimpleNamespace(precisions=share) for share in shares], measured) == first


@pytest.mark.parametrize(
    "text",
    [
        "(float[1, 8] y, float[1, 8] p) { y = MatMul(x, w)  a = Sin(y)  p = Softmax(a) }",
        "(float[n, 8] y) { a = MatMul(x, w)  b = Cast<to=16>(a)  c = Cast<to=1>(b)  y = MatMul(c, v) }",
    ],
    ids=["an outdated size", "bfloat16"],
)
def test_sensitivity_resumes_from_no_value_that_cannot_be_fed(store, text):
    model = model_of(f"g (float[n, 16] x) => {text}", w=(16, 8), v=(8, 8))
    search = Search(Engine(store, model, normal(32, 16)), {"x": normal(32, 16, seed=1)})
    assert 0 < sum(Sensitivity.get(store, search.sensitivity).static.values()) < 0.01
