"""Everything that the gate needs to know of a model's outputs. No threshold enters, so changing one reruns nothing."""

from collections.abc import Sequence

import numpy as np

from calibrant.data.dataset import Dataset
from calibrant.data.generation.loop import TOKENS
from calibrant.evaluate.accumulator import Deviation
from calibrant.evaluate.centring import MeanOverRows
from calibrant.evaluate.fidelity import Comparison
from calibrant.evaluate.metrics.scorer import MetricResult
from calibrant.evaluate.outputs import OutputLayout
from calibrant.evaluate.reference import Reference
from calibrant.gate.shards import replay
from calibrant.graph.parts import open_in_runtime
from calibrant.progress import track
from calibrant.records import Ref
from calibrant.store.documents import Document
from calibrant.store.objects import Store

ROWS_NAMED = 5


class Accuracy(Document):
    rows: int
    layouts: tuple[OutputLayout, ...]
    deviations: tuple[Deviation, ...]
    centred_noise: dict[str, float]
    """By output: noise power over the power of what varies from row to row."""
    metric: MetricResult | None
    changed_rows: tuple[int, ...]
    """The rows that changed most, worst first."""
    changed_places: tuple[str, ...]
    """The same rows as the user finds them, such as "dev.tsv line 12"."""
    notes: tuple[str, ...]
    same_outputs: float | None = None
    """The share of rows from which a generative model makes all of FP32's tokens."""


def measure_accuracy(
    store: Store, *, emitted: Ref, reference: Ref, runtime: str, metric_source: str = "", shards: Sequence[Ref] = ()
) -> Ref:
    """Runs the emitted file on the reference's rows, or reads what `shards` of them gave.

    `metric_source` is there for the step's key alone.
    """
    stored = Reference.get(store, reference)
    run = (
        replay(store, shards, len(stored.layouts))
        if shards
        else stored.drive(store, open_in_runtime(store, store.path(emitted), runtime))
    )
    comparison = Comparison(stored.layouts)
    means = {index: MeanOverRows(layout) for index, layout in enumerate(stored.layouts) if layout.kind == "values"}
    metric = stored.metric.scorer(stored.metric, stored.layouts) if stored.metric else None
    keys: list[int] = []
    rows: list[int] = []
    same: list[bool] = []
    for expected in track(stored.batches(store), "Validating", stored.row_limit, lambda item: len(item.batch)):
        keys += expected.batch.keys.tolist()
        rows += expected.batch.rows.tolist()
        outputs = run(expected.batch.feeds)
        comparison.add(expected, outputs)
        if stored.layouts[-1].name == TOKENS:
            same.append(np.array_equal(expected.outputs[-1], outputs[-1]))
        for index, mean in means.items():
            mean.add(expected.outputs[index], expected.batch)
        if comparison.is_misshapen:
            metric = None
        if metric:
            metric.add(expected.batch, expected.outputs, outputs)
    errors = np.stack([judge.row_errors() for judge in comparison.judges]).max(axis=0)
    worst = {keys[at]: rows[at] for at in np.argsort(-errors, kind="stable")[:ROWS_NAMED] if errors[at]}
    return Accuracy(
        rows=len(rows),
        layouts=stored.layouts,
        deviations=comparison.deviations(),
        centred_noise={
            mean.layout.name: comparison.accumulators[index].noise_against(mean.varying_share())
            for index, mean in means.items()
        },
        metric=metric.result() if metric else None,
        changed_rows=tuple(worst.values()),
        changed_places=tuple(dict.fromkeys(map(Dataset(store, stored.rows).place, worst))),
        notes=stored.notes,
        same_outputs=sum(same) / len(same) if same else None,
    ).put(store)
