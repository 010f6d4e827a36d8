"""The FP32 model's outputs on a split: what every candidate is compared with."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from calibrant.arrays import Array, Feeds
from calibrant.config.gate import MetricOptions, OutputKind, OutputOptions
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.data.feed_source import FeedSource
from calibrant.data.generation.loop import STEP_LOGITS, TOKENS
from calibrant.data.generation.spec import own_name
from calibrant.detection.head import Head
from calibrant.errors import InputError
from calibrant.evaluate.evidence import Evidence
from calibrant.evaluate.finding import find_head
from calibrant.evaluate.metrics.scorer import MetricChoice
from calibrant.evaluate.metrics.selection import choose_metric
from calibrant.evaluate.outputs import OutputLayout
from calibrant.evaluate.source_model import SourceModel
from calibrant.graph.replay.session import DURATIONS, with_durations
from calibrant.progress import track
from calibrant.records import Ref
from calibrant.runtime.protocol import Session
from calibrant.store.documents import Document
from calibrant.store.objects import Store

MIN_ROWS = 16
BATCH_BYTES = 32 << 20
MAPPED_BYTES = 1 << 20
ALIGNMENT = 64


@dataclass(frozen=True)
class Expected:
    """One batch and the FP32 model's answer to it."""

    batch: Batch
    outputs: list[Array]
    part_numbers: list[Array]
    """For each output that ends in a Concat, the part that each element is from."""


class Reference(Document):
    source: Ref
    rows: Ref
    arrays: Ref
    """Consecutive arrays in NumPy's format: for each batch, every output and its part numbers."""
    offsets: tuple[int, ...]
    batch_size: int
    row_limit: int
    layouts: tuple[OutputLayout, ...]
    metric: MetricChoice | None
    notes: tuple[str, ...]
    telling: tuple[int, ...] = ()
    """The batches in which a detector finds something."""

    def drive(self, store: Store, session: Session) -> Session:
        """A model's session as one that answers this reference's batches."""
        return Dataset(store, self.rows).source.drive(session)

    def follow(self, source: FeedSource, feeds: Feeds, expected: list[Array]) -> Feeds:
        """The feeds with which another model goes along FP32's tokens or durations."""
        if self.layouts[-1].name == DURATIONS:
            return with_durations(feeds, expected)
        return source.follow(feeds, expected)

    def batches(self, store: Store, limit: int | None = None) -> Iterator[Expected]:
        """With a limit, batches of about that many rows in all, spread evenly over short and long rows."""
        total = len(self.offsets)
        count = total if limit is None else min(total, max(1, round(total * limit / self.row_limit)))
        among = self.telling if count < len(self.telling) else range(total)
        chosen = {among[(2 * index + 1) * len(among) // (2 * count)] for index in range(count)}
        dataset = Dataset(store, self.rows)
        batches = dataset.batches(self.batch_size, limit=self.row_limit)
        with store.path(self.arrays).open("rb") as file:
            for index, batch in zip(range(max(chosen) + 1), batches, strict=False):
                if index in chosen:
                    file.seek(self.offsets[index])
                    arrays = [_map_array(file) for _ in range(2 * len(self.layouts))]
                    followed = replace(batch, feeds=self.follow(dataset.source, batch.feeds, arrays[::2]))
                    yield Expected(followed, arrays[::2], arrays[1::2])


def _map_array(file: BinaryIO) -> Array:
    """The next array, in place: copying a language model's logits takes a third as long as comparing them."""
    file.seek(-file.tell() % ALIGNMENT, os.SEEK_CUR)
    np.lib.format.read_magic(file)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    start, size = file.tell(), math.prod(shape) * dtype.itemsize
    order: Literal["F", "C"] = "F" if is_fortran else "C"
    if size < MAPPED_BYTES:
        return np.frombuffer(file.read(size), dtype).reshape(shape, order=order)
    array = np.asarray(np.memmap(file, dtype, "r", start, shape, order))
    file.seek(start + size)
    return array


def reference_outputs(
    store: Store,
    *,
    source: Ref,
    rows: Ref,
    outputs: OutputOptions,
    metric: MetricOptions,
    most_rows: int | None = None,
    multi_label: bool = False,
) -> Ref:
    """Runs the source model on the rows, stores its outputs and decides how each is judged."""
    dataset = Dataset(store, rows)
    model = SourceModel(store, source, dataset.source)
    kinds = _set_kinds(model, dataset.source, outputs, metric)
    row_axes, row_bytes = model.probe(dataset)
    # Only in a batch of one can an output without a row axis be traced to its row.
    batch_size = (
        1 if None in row_axes or not dataset.batched else max(1, min(outputs.batch_size, BATCH_BYTES // row_bytes))
    )
    limit = min(len(dataset), most_rows or max(MIN_ROWS, (outputs.disk_limit_mb << 20) // row_bytes))
    known = zip(model.output_names, model.makers, model.parts, row_axes, strict=True)
    evidence = [Evidence(*facts, model.vocabulary) for facts in known]
    offsets: list[int] = []
    labels: list[Array] = []

    def write(path: Path) -> None:
        with path.open("wb") as file:
            for batch in track(dataset.batches(batch_size, limit=limit), "FP32 outputs", limit, len):
                offsets.append(file.tell())
                if batch.labels is not None:
                    labels.append(batch.labels)
                for seen, (output, part_numbers) in zip(evidence, model.run(batch), strict=True):
                    seen.add(output, batch)
                    for array in (output, part_numbers):
                        file.write(bytes(-file.tell() % ALIGNMENT))
                        np.save(file, array, allow_pickle=False)

    arrays = store.put_file(write, ".bin")
    unjudged = Reference(
        source=source,
        rows=rows,
        arrays=arrays,
        offsets=tuple(offsets),
        batch_size=batch_size,
        row_limit=limit,
        layouts=tuple(seen.layout("ignore") for seen in evidence),
        metric=None,
        notes=(),
    )

    def answers(limit: int | None = None) -> Iterator[tuple[Batch, list[Array]]]:
        return ((expected.batch, expected.outputs) for expected in unjudged.batches(store, limit))

    # A few rows need not show anything: whoever asks for them knows the layouts.
    is_plain = not (most_rows or dataset.source.outputs)
    head, telling = find_head(model.clues, model.output_names, answers, outputs) if is_plain else (None, ())
    if head:
        evidence[head.box.output].head = head
    choice, notes = choose_metric(
        metric, [seen for seen in evidence if seen.name not in (STEP_LOGITS, DURATIONS)], labels, dataset
    )
    scored = choice.output if choice and choice.scorer.reads_classes else None
    if limit < len(dataset):
        notes += (f"Measured on {limit} of {len(dataset)} rows: raise gate.outputs.disk_limit_mb to use more.",)
    floats = [seen for seen in evidence if seen.is_float]
    heads = [seen for seen in floats if seen.looks_like_scores or seen.name == scored] or floats[:1]
    tagged = {seen.name: "multi-label in config.json" for seen in heads if multi_label}
    if choice and choice.scorer.reads_tags:
        tagged[choice.output] = "scored as tags by the metric"
    layouts = tuple(
        _generated(seen, kinds.get(seen.name))
        if dataset.source.outputs and (index == 0 or seen.name in (STEP_LOGITS, TOKENS))
        else _detections(seen, head)
        if head and index in head.outputs
        else seen.layout(kinds.get(seen.name), labelled=seen.name == scored, tagged=tagged.get(seen.name, ""))
        for index, seen in enumerate(evidence)
    )
    if choice and head:
        choice.scorer(choice, layouts).check_base(answers())
    return unjudged.model_copy(update={"layouts": layouts, "metric": choice, "notes": notes, "telling": telling}).put(
        store
    )


def _detections(seen: Evidence, head: Head) -> OutputLayout:
    return seen.layout("ignore").model_copy(update={"kind": "detections", "reason": head.name, "head": seen.head})


def _generated(seen: Evidence, setting: OutputKind | None) -> OutputLayout:
    """Logits are judged along FP32's tokens. A model's own tokens may part from those at any near tie."""
    is_logits = setting in (None, "scores")
    layout = seen.layout("values" if is_logits else setting)
    known = {"kind": "logits"} if is_logits else {}
    known |= {"reason": "generated"} if is_logits or seen.name == TOKENS else {}
    return layout.model_copy(update={**known, "data_dependent": False, "token_axis": None})


def _set_kinds(
    model: SourceModel, source: FeedSource, options: OutputOptions, metric: MetricOptions
) -> dict[str, OutputKind]:
    """By output, as the job sets them. A generative model's steps are judged as its prompt's logits are."""
    names, kinds = model.output_names, dict(options.kinds)
    if source.outputs:
        kinds = {own_name(name): kind for name, kind in kinds.items()}
        kinds = {STEP_LOGITS: kinds.get(names[0], "scores"), **kinds, TOKENS: "ignore"}
    for name in (*options.kinds, *filter(None, [metric.output])):
        if name not in (*names, *model.own_names):
            raise InputError(f"The settings name an output {name!r}, but the model's outputs are {', '.join(names)}.")
    if all(kinds.get(name) == "ignore" for name in names if name != DURATIONS):
        raise InputError("Every output is set to `ignore`, so the gate would pass any model. Leave at least one.")
    return kinds
