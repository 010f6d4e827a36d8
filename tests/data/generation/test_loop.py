import numpy as np
import pytest
from onnx.numpy_helper import from_array, to_array
from support.datasets import store_dataset
from support.generative import WIDTH, WORDS, decoder, encoder_decoder, prompts
from support.graphs import load, outputs_of

from calibrant.config.gate import GateOptions, MetricOptions, OutputOptions
from calibrant.config.metrics import find_metric
from calibrant.config.reading import SplitOptions
from calibrant.data.dataset import Dataset
from calibrant.data.generation.ports import find_generation, generates
from calibrant.data.split import Splits, split_data
from calibrant.errors import InputError
from calibrant.evaluate.fidelity import measure_fidelity
from calibrant.evaluate.reference import Reference, reference_outputs
from calibrant.gate.head_to_head import compare_models
from calibrant.gate.in_use import InUse, in_use_check, try_in_use
from calibrant.graph.parts import open_in_runtime
from calibrant.graph.signature import signature_of
from calibrant.store.graphs import get_graph

EMPTY = {f"past_key_values.0.{kind}": np.zeros((1, 1, 0, WIDTH), np.float32) for kind in ("key", "value")}


def gate_rows(store, source, metric="auto", **settings):
    signature, rows = signature_of(get_graph(store, source)), store_dataset(store, source, prompts())
    assert generates(signature, Dataset(store, rows))
    generation = find_generation(signature, settings, find_metric(metric)[1], None)
    split = split_data(store, data=rows, evaluation=None, options=SplitOptions(), generation=generation)
    return Splits.get(store, split).gate


def reference_of(store, source, metric="auto", kinds=(), **settings):
    rows, outputs = gate_rows(store, source, metric, **settings), OutputOptions(kinds=dict(kinds))
    return reference_outputs(store, source=source, rows=rows, outputs=outputs, metric=MetricOptions(name=metric))


def session_of(store, graph):
    return open_in_runtime(store, store.path(graph), "onnxruntime", 1)


def uncached_logits(tokens):
    positions = np.arange(tokens.shape[1])[None]
    feeds = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": positions}
    return outputs_of(decoder(), feeds | EMPTY)[0]


@pytest.mark.parametrize("merged", [False, True])
def test_cached_steps_give_what_one_run_over_the_whole_text_does(store, merged):
    reference = Reference.get(store, reference_of(store, load(store, decoder(merged=merged)), suppress_tokens=[7]))
    expected = next(reference.batches(store))
    prompt, steps, tokens = expected.outputs
    whole = uncached_logits(np.concatenate([expected.batch.feeds["input_ids"], tokens[:, :-1]], 1))
    assert steps.shape == (1, 16, WORDS)
    np.testing.assert_allclose(np.concatenate([prompt, steps], 1), whole, atol=1e-4)
    whole[..., 7] = -np.inf
    assert tokens.tolist() == whole[:, 11:].argmax(-1).tolist()


def test_damage_to_the_cached_branch_alone_is_seen(store):
    reference = reference_of(store, load(store, decoder(merged=True)))
    damaged = decoder(merged=True, edit=lambda text: text.replace("MatMul(x_cached, wv)", "MatMul(x_cached, wk)"))
    fidelity = measure_fidelity(store, reference, session_of(store, load(store, damaged)), GateOptions())
    prompt, steps = fidelity.deviations
    assert prompt.kl < 1e-6 and steps.kl > GateOptions().max_kl and fidelity.budget_share > 1


def test_a_model_feeds_on_its_own_cache(store):
    """This one's prompt logits are right, and only the keys that it hands on are wrong."""
    reference = reference_of(store, load(store, decoder(merged=True)))
    session = session_of(store, Reference.get(store, reference).source)

    def forgetful(feeds):
        logits, keys, values = session(feeds)
        return [logits, keys if feeds["use_cache_branch"] else -keys, values]

    prompt, steps = measure_fidelity(store, reference, forgetful, GateOptions()).deviations
    assert prompt.kl < 1e-6 and steps.kl > GateOptions().max_kl


def with_second_head(weight):
    def edit(text):
        text = text.replace("=> (", f"=> (float[batch, n, {WIDTH}] value, ")
        return text.replace("logits = ", f"value = MatMul(y, {weight}) logits = ")

    return decoder(edit=edit)


def test_damage_to_an_output_beside_the_logits_is_seen(store):
    reference = reference_of(store, load(store, with_second_head("wq")))
    damaged = session_of(store, load(store, with_second_head("wk")))
    fidelity = measure_fidelity(store, reference, damaged, GateOptions())
    prompt, value, steps = fidelity.deviations
    assert max(prompt.kl, steps.kl) < 1e-6 and value.output == "value" and fidelity.budget_share > 1


def test_the_jobs_kind_of_the_logits_holds_for_the_steps_too(store):
    source = load(store, decoder())
    reference = Reference.get(store, reference_of(store, source, kinds={"logits": "values", "present.0.key": "ignore"}))
    assert [layout.kind for layout in reference.layouts] == ["values", "values", "ignore"]
    with pytest.raises(InputError, match="Every output is set to `ignore`"):
        reference_of(store, source, kinds={"logits": "ignore"})


def test_a_classifier_with_caches_does_not_generate(store):
    def pooled(text):
        text = text.replace(f"float[batch, n, {WORDS}] logits", f"float[batch, {WORDS}] logits")
        return text.replace(
            "logits = MatMul(y, head)", "z = MatMul(y, head) logits = ReduceSum <keepdims = 0> (z, second)"
        )

    source = load(store, decoder(edit=pooled))
    assert not generates(
        signature_of(get_graph(store, source)), Dataset(store, store_dataset(store, source, prompts()))
    )


def test_a_prompt_that_fills_all_positions_is_scored_whole_and_still_has_cached_steps(store):
    source = load(store, decoder())
    reference = Reference.get(store, reference_of(store, source, "perplexity", n_positions=12))
    prompt, steps, _ = next(reference.batches(store)).outputs
    assert prompt.shape[1] == 12 and steps.shape[1] == 6
    _, token = Dataset(store, reference.rows).workloads(session_of(store, source), None)
    assert token.runs[0]["position_ids"].max() < 12


def test_a_champion_whose_exporter_named_its_axes_otherwise_is_compared(store):
    source, older = load(store, decoder()), load(store, decoder(edit=lambda text: text.replace("[batch,", "[rows,")))
    paths, reference = {"champion": store.path(older), "challenger": store.path(source)}, reference_of(store, source)
    contest = compare_models(store, **paths, reference=reference, runtime="onnxruntime", options=GateOptions())
    assert contest.champion_budget_share < 1e-3


def test_a_cache_that_is_not_what_its_name_says_is_refused(store):
    swapped = decoder(
        edit=lambda text: text.replace('("past_key_values.0.key", new_key', '("past_key_values.0.value", new_key')
    )
    with pytest.raises(InputError, match="other logits with its cache than without"):
        reference_of(store, load(store, swapped))


def test_some_gate_prompts_are_longer_within_the_models_limit(store):
    rows = gate_rows(store, load(store, decoder()), max_position_embeddings=60)
    lengths = [batch.feeds["input_ids"].shape[1] for batch in Dataset(store, rows).batches(8)]
    assert set(lengths) == {12, 60 - 16} and lengths.count(12) > 0.8 * len(lengths)


def test_a_model_that_goes_wrong_only_at_late_positions_fails_in_use(store):
    source, late = load(store, decoder()), decoder()
    [places] = (each for each in late.graph.initializer if each.name == "places")
    places.CopyFrom(from_array(to_array(places) * np.where(np.arange(128) < 100, 1, -8)[:, None].astype("f"), "places"))
    reference = reference_of(store, source, max_position_embeddings=128)

    def check(model):
        usual = measure_fidelity(store, reference, session_of(store, model), GateOptions())
        assert usual.budget_share < 1
        tried = try_in_use(store, emitted=model, reference=reference, runtime="onnxruntime")
        return in_use_check(InUse.get(store, tried), usual.deviations, GateOptions())

    assert check(source).passed
    assert check(load(store, late)).message.startswith("rows joined into a long prompt")


def test_a_left_padded_row_is_run_as_it_would_be_alone(store):
    source = load(store, decoder(merged=True))
    dataset = Dataset(store, gate_rows(store, source))
    feeds = dataset.typical_batch(1).feeds
    run = dataset.source.drive(session_of(store, source))
    alone, pair = run({"input_ids": feeds["input_ids"][:, 4:]}), run(dataset.source.probes(feeds)[1])
    for one, both in zip(alone, pair, strict=True):
        np.testing.assert_allclose(both[1:], one, atol=1e-4)


def test_recorded_feeds_with_caches_are_run_as_they_are(store):
    ids, cache = prompts(length=1)["input_ids"], np.ones((80, 1, 3, WIDTH), np.float32)
    data = {"input_ids": ids, "attention_mask": np.ones((80, 4), int), "position_ids": np.full((80, 1), 3)}
    source = load(store, decoder())
    rows = store_dataset(store, source, data | dict.fromkeys(EMPTY, cache))
    assert not generates(signature_of(get_graph(store, source)), Dataset(store, rows))


def test_perplexity_reads_every_token_of_the_prompt(store):
    reference = Reference.get(store, reference_of(store, load(store, decoder()), "perplexity"))
    assert reference.metric.output == "logits"


def test_a_decoder_is_started_as_its_settings_say_and_stops_at_its_end(store):
    settings = {"decoder_start_token_id": 5, "lang_to_id": {"a": 8, "b": 9}, "no_timestamps_token_id": 11}
    answers = [
        next(Reference.get(store, reference_of(store, encoder_decoder(store, cached=each), **settings)).batches(store))
        for each in (True, False)
    ]
    for with_cache, without in zip(answers[0].outputs, answers[1].outputs, strict=True):
        np.testing.assert_allclose(with_cache, without, atol=1e-4)
    prompt, _, [tokens] = answers[0].outputs
    assert tokens[:3].tolist() == [5, 8 + prompt[0, 0, 8:10].argmax(), 11] and len(tokens) == 3 + 1 + 48

    end = int(tokens[6])
    ended = Reference.get(store, reference_of(store, encoder_decoder(store), eos_token_id=end, **settings))
    [shorter] = next(ended.batches(store)).outputs[2]
    assert len(shorter) <= 7 and shorter.tolist() == tokens[: len(shorter)].tolist()
