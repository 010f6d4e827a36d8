"""The search on a generative model, given tables of costs."""

import pytest
from support.datasets import store_dataset
from support.engine import Engine
from support.generative import decoder, prompts

from calibrant.config.gate import GateOptions
from calibrant.config.metrics import find_metric
from calibrant.config.quantization import CalibrationOptions, SearchOptions
from calibrant.config.reading import SplitOptions
from calibrant.data.generation.ports import find_generation
from calibrant.data.split import Splits, split_data
from calibrant.evaluate.reference import reference_outputs
from calibrant.graph.signature import signature_of
from calibrant.quant.calibrate.step import collect_statistics
from calibrant.quant.fit.step import fit_layers
from calibrant.quant.spec.choice import Choice
from calibrant.runtime.timing import summarize_rounds
from calibrant.search.costs import Costs, measure_costs
from calibrant.search.sensitivity import measure_sensitivity
from calibrant.search.step import choose_precisions
from calibrant.search.trials import Trials
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store


class Search:
    def __init__(self, store):
        self.store, gate = store, GateOptions()
        self.engine = engine = Engine(store, decoder(merged=True), prompts(40))
        generation = find_generation(signature_of(get_graph(store, engine.source)), {}, find_metric("auto")[1], None)
        data = store_dataset(store, engine.source, engine.data)
        splits = Splits.get(
            store, split_data(store, data=data, evaluation=None, options=SplitOptions(), generation=generation)
        )
        self.rows, steps = splits.choosing, {"graph": engine.graph, "plan": engine.plan}
        steps["statistics"] = collect_statistics(store, **steps, rows=splits.statistics, options=CalibrationOptions())
        fit = fit_layers(store, **steps, target=engine.target, precision="auto", options=engine.options, rows=self.rows)
        self.steps = steps | {"fit": fit}
        self.reference = reference_outputs(
            store, source=engine.source, rows=self.rows, outputs=gate.outputs, metric=gate.metric
        )
        self.sensitivity = measure_sensitivity(store, **self.steps, reference=self.reference, outputs=gate.outputs)
        self.dense = [layer.name for layer in engine.planned.layers if layer.reads is not None]

    def table(self, floats, integers, blocks, token=None):
        times = {"floats": floats, "integers": integers, "blocks": blocks}
        by_layer = {name: dict.fromkeys(self.dense, seconds) for name, seconds in times.items()}
        return Costs(timed=True, **by_layer, conversions={}, dynamic={}, rest=0.01, token=token)

    def choose(self, prompt, token, max_kl, min_speedup=1, **options):
        """Each time is of a layer in float, in integers and in blocks. Gives the choice and the precisions in it."""
        ref = choose_precisions(
            self.store,
            **self.steps,
            reference=self.reference,
            sensitivity=self.sensitivity,
            costs=self.table(*prompt, self.table(*token)).put(self.store),
            target=self.engine.target,
            precision="auto",
            gate=GateOptions(max_kl=max_kl, min_speedup=min_speedup),
            options=SearchOptions(**options),
        )
        choice = Choice.get(self.store, ref)
        assert next(trial for trial in choice.trials if trial.chosen).accepted
        return choice, {choice.precisions[name] for name in self.dense}


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    return Search(Store(tmp_path_factory.mktemp("generating")))


def test_a_little_time_is_not_worth_more_error_though_the_gate_would_allow_it(search):
    times = {"prompt": (3, 1.99, 2), "token": (5, 0.999, 1), "max_kl": 0.1}
    choice, precisions = search.choose(**times)
    assert precisions == {"blocks8"} and len(choice.trials) == 1
    assert search.choose(**times, error_price=1e-5)[1] == {"dynamic"}


def test_much_time_is_worth_it_but_never_static_ranges(search):
    assert search.choose((300, 50, 200), (5, 1, 1), 1)[1] == {"dynamic"}


SLOW_BLOCKS = {"prompt": (10, 5, 16), "token": (9, 4, 1), "max_kl": 0.1}


def race_by_table(monkeypatch, search, source, token=2, **seconds):
    """Stands in for the clock: what a layer takes for a prompt in the source model, and at each precision."""

    def speedup(_, precisions):
        return source * len(search.dense) / sum(seconds[precisions[name]] for name in search.dense)

    def speeds(*plan):
        return [summarize_rounds([(each, 1)] * 3) for each in (speedup(*plan), token)]

    monkeypatch.setattr(Trials, "speeds", speeds)
    return lambda choice: speedup(None, choice.precisions)


@pytest.mark.parametrize("dynamic", [5, 12], ids=["as profiled", "slower than profiled"])
def test_where_blocks_are_slow_just_enough_layers_leave_them_for_the_prompt_to_keep_pace(search, monkeypatch, dynamic):
    speedup = race_by_table(monkeypatch, search, 15, dynamic=dynamic, blocks8=16)
    choice, precisions = search.choose(**SLOW_BLOCKS)
    assert precisions == {"dynamic", "blocks8"} and 1 <= speedup(choice) < 1.2
    assert "gate.min_speedup=0" in choice.notes[-1]


def test_slow_blocks_stay_if_fusions_make_up_for_them_or_speed_is_not_gated(search, monkeypatch):
    race_by_table(monkeypatch, search, 17, blocks8=16)
    assert search.choose(**SLOW_BLOCKS)[1] == {"blocks8"}
    race_by_table(monkeypatch, search, 12, blocks8=16)
    assert search.choose(**SLOW_BLOCKS, min_speedup=0)[1] == {"blocks8"}


def test_where_no_integer_kernel_keeps_pace_the_model_computes_in_float(search, monkeypatch):
    race_by_table(monkeypatch, search, 10, dynamic=14, blocks8=16)
    choice, precisions = search.choose((10, 14, 16), (9, 4, 1), 0.1)
    assert precisions == {"weights"} and "no faster" in choice.notes[-1]


def test_the_fastest_plan_is_kept_if_it_is_within_the_gate_s_noise(search, monkeypatch):
    race_by_table(monkeypatch, search, 15.8, blocks8=16)
    choice, precisions = search.choose((10, 17, 16), (9, 4, 1), 0.1)
    assert precisions == {"blocks8"} and not choice.notes


def test_a_speed_up_out_of_reach_gets_the_fastest_plan(search, monkeypatch):
    race_by_table(monkeypatch, search, 10, dynamic=5, blocks8=16)
    assert search.choose(**SLOW_BLOCKS, min_speedup=3)[1] == {"dynamic"}


def test_a_plan_whose_tokens_are_slower_than_fp32_s_is_no_answer(search, monkeypatch):
    race_by_table(monkeypatch, search, 10, token=0.7, dynamic=5, blocks8=16)
    assert search.choose(**SLOW_BLOCKS)[1] == {"weights"}


def test_real_races_end_by_the_time_that_the_fastest_plan_has_lost(search, monkeypatch):
    raced, race = [], Trials.speeds
    monkeypatch.setattr(Trials, "speeds", lambda trials, plan: raced.append(plan) or race(trials, plan))
    search.choose(**SLOW_BLOCKS, min_speedup=1000)
    precisions = [{plan[name] for name in search.dense} for plan in raced]
    assert precisions in ([{"blocks8"}], [{"blocks8"}, {"dynamic"}])


def test_a_prompt_and_a_token_each_cost_only_the_branch_that_they_take(search):
    settings = {"rows": search.rows, "target": search.engine.target, "batch_size": None, "threads": 1, "machine": ""}
    costs = Costs.get(search.store, measure_costs(search.store, **search.steps, **settings))
    for kind in ("floats", "integers", "blocks"):
        prompt, token = (
            {name for name, seconds in getattr(each, kind).items() if seconds} for each in (costs, costs.token)
        )
        assert len(prompt) == len(token) == 5 and prompt | token == set(search.dense)
