"""Two quantized models on the same rows: the one in service, and the one that would replace it."""

from pathlib import Path

from calibrant.arrays import Feeds
from calibrant.config.gate import GateOptions
from calibrant.evaluate.fidelity import Comparison, fidelity_of
from calibrant.evaluate.metrics.scorer import MetricChoice, MetricResult
from calibrant.evaluate.reference import Reference
from calibrant.graph.parts import open_in_runtime
from calibrant.graph.replay.session import GIVEN_DURATIONS, replays_alike
from calibrant.graph.signature import fits, signature_of
from calibrant.progress import track
from calibrant.records import Record, Ref
from calibrant.store.graphs import get_graph
from calibrant.store.map_types import load_graph
from calibrant.store.objects import Store


class HeadToHead(Record):
    metric: MetricResult | None
    """`base` is the champion's score and `other` the challenger's."""
    champion_budget_share: float
    """Error against the reference over the error that the gate allows. Fair only if the models share a source."""
    challenger_budget_share: float


def compare_models(
    store: Store, *, champion: Path, challenger: Path, reference: Ref, runtime: str, options: GateOptions
) -> HeadToHead | None:
    """None when the champion cannot be judged on these rows: its inputs or outputs are other ones."""
    stored = Reference.get(store, reference)
    models = load_graph(champion.resolve()), get_graph(store, stored.source)
    signature, source = map(signature_of, models)
    if [port.name for port in signature.outputs] != [port.name for port in source.outputs] or not replays_alike(
        *models
    ):
        return None

    def accepts(feeds: Feeds) -> bool:
        if signature.takes == source.takes:
            return True
        return set(feeds) - {GIVEN_DURATIONS} == {port.name for port in signature.inputs} and all(
            port.dtype == feeds[port.name].dtype.name and fits(feeds[port.name].shape, port.shape)
            for port in signature.inputs
        )

    runs = [stored.drive(store, open_in_runtime(store, path, runtime)) for path in (champion, challenger)]
    comparisons = [Comparison(stored.layouts) for _ in runs]
    choice = comparable_metric(stored)
    metric = choice.scorer(choice, stored.layouts) if choice else None
    for expected in track(stored.batches(store), "Comparing", stored.row_limit, lambda item: len(item.batch)):
        if not accepts(expected.batch.feeds):
            return None
        outputs = [run(expected.batch.feeds) for run in runs]
        for comparison, answer in zip(comparisons, outputs, strict=True):
            comparison.add(expected, answer)
        if any(comparison.is_misshapen for comparison in comparisons):
            return None
        if metric:
            metric.add(expected.batch, *outputs)
    first, second = (fidelity_of(comparison.deviations(), options).budget_share for comparison in comparisons)
    return HeadToHead(
        metric=metric.result() if metric else None, champion_budget_share=first, challenger_budget_share=second
    )


def comparable_metric(reference: Reference) -> MetricChoice | None:
    return None if reference.metric and reference.metric.scorer.favours_base else reference.metric
