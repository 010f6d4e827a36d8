"""Runs a model beside its source on forms of the gate's rows that its user may feed, and the other steps never do."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import starmap

import numpy as np

from calibrant.arrays import Array, Feeds
from calibrant.config.gate import GateOptions
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.evaluate.accumulator import Deviation
from calibrant.evaluate.error_budget import fidelity_checks
from calibrant.evaluate.fidelity import Comparison
from calibrant.evaluate.outputs import OutputLayout
from calibrant.evaluate.reference import Expected, Reference
from calibrant.evaluate.source_model import NO_PARTS
from calibrant.graph.parts import open_in_runtime
from calibrant.graph.signature import signature_of
from calibrant.modelio.pooling import is_pooled
from calibrant.records import Record, Ref
from calibrant.results import Check
from calibrant.runtime.heap import returning_memory
from calibrant.runtime.protocol import Session
from calibrant.store.documents import Document
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store

ROWS, GENERATING_ROWS, ODD_BATCH = 8, 1, 7
ALONE, GIVEN, PADDING = "one at a time", "as given", "at padded positions"
BATCH, PROMPTS, LENGTH = "in another batch", "in a padded batch", "at another length"
JOINED = "joined into a long prompt"
SAME_ROWS = ALONE, GIVEN, BATCH
# How many times its limit an error may be. A few rows are a rough measure, and a cut row is like none of the data.
SLACK, WIDE_SLACK = 4, 16

Answer = tuple[Batch, list[Array]]


class FormResult(Record):
    form: str
    deviations: tuple[Deviation, ...] = ()
    failure: str | None = None
    """The shapes that the source runs and this model does not."""


class InUse(Document):
    trials: tuple[FormResult, ...]
    """One for each form that the source runs."""


def try_in_use(store: Store, *, emitted: Ref, reference: Ref, runtime: str, padded_outputs: bool | None = None) -> Ref:
    """`emitted` is any stored model with the source's ports.

    `padded_outputs` says whether those are read. By default they may be, unless a folder's pooling follows.
    """
    stored = Reference.get(store, reference)
    dataset = Dataset(store, stored.rows)
    model = get_graph(store, stored.source)
    ports = signature_of(model).inputs
    if padded_outputs is None:
        padded_outputs = not is_pooled(store, model)
    free = {port.name: [not isinstance(size, int) for size in port.shape or ()] for port in ports}
    forms = _forms(dataset, free, stored.batch_size, padded_outputs)
    drive = dataset.source.unscored().drive
    # One model at a time, as each may be large.
    with returning_memory():
        answered = _answered(forms, drive(open_in_runtime(store, store.path(stored.source), "onnxruntime")))
    candidate = drive(open_in_runtime(store, store.path(emitted), runtime))

    def trial(form: str, answers: list[Answer]) -> FormResult | None:
        comparison = None
        for batch, expected in answers:
            try:
                actual = candidate(stored.follow(dataset.source, batch.feeds, expected))
            except Exception:
                shapes = ", ".join(f"{name} {list(feed.shape)}" for name, feed in batch.feeds.items())
                return FormResult(form=form, failure=shapes)
            layouts = zip(stored.layouts, expected, strict=False)
            comparison = comparison or Comparison([_layout_for(form, batch, *each) for each in layouts])
            comparison.add(Expected(batch, expected, [NO_PARTS] * len(expected)), actual)
        return FormResult(form=form, deviations=comparison.deviations()) if comparison and comparison.judges else None

    return InUse(trials=tuple(filter(None, starmap(trial, answered.items())))).put(store)


def _answered(forms: Iterator[tuple[str, list[Batch]]], source: Session) -> dict[str, list[Answer]]:
    """By form, the batches that the source runs."""
    answered = defaultdict(list)
    for form, batches in forms:
        for batch in batches:
            with suppress(Exception):  # Runtimes' errors share no base class.
                # As copies: the runtime's own arrays would keep its memory alive.
                outputs = list(map(np.array, source(batch.feeds)))
                answered[form].append((batch, outputs))
    return answered


def in_use_check(tried: InUse, usual: Sequence[Deviation], options: GateOptions) -> Check:
    """`usual` are the deviations on all of the gate's rows. An error that they show too is not the form's fault."""

    def worst(deviations: Sequence[Deviation]) -> tuple[float, str]:
        checks = (
            (check, share)
            for deviation in deviations
            for check, share in fidelity_checks(deviation, options)
            if check.name != "agreement" or deviation.agreement < 1 - 1 / ROWS  # One row may fall the other way.
        )
        return max(((share, check.message) for check, share in checks), default=(0, ""))

    # The few rows may be hard ones, but then they are so in every form.
    same_rows = (worst(each.deviations)[0] for each in tried.trials if each.form in SAME_ROWS and not each.failure)
    overall = max(1, worst(usual)[0])
    floor = min(max(overall, min(same_rows, default=0)), SLACK * overall)
    for trial in tried.trials:
        share, message = worst(trial.deviations)
        if trial.failure:
            message = f"the model fails on {trial.failure}, which FP32 runs"
        if trial.failure or share > floor * (WIDE_SLACK if trial.form == LENGTH else SLACK):
            if trial.form == PADDING:
                message += "; say whether they are read, with --set reading.padded_outputs=read or =unread"
            return Check(name="in_use", passed=False, message=f"rows {trial.form}: {message}")
    forms = ", ".join(trial.form for trial in tried.trials)
    return Check(name="in_use", passed=True, message=f"follows FP32 on a few rows {forms}")


def _forms(
    dataset: Dataset, free: dict[str, list[bool]], size: int, padded_outputs: bool
) -> Iterator[tuple[str, list[Batch]]]:
    """`free` says of each input's axes which may have any length."""
    is_plain = dataset.source.outputs is None
    count = ROWS if is_plain else GENERATING_ROWS
    alone, given = dataset.spread_batches(count, 1), dataset.spread_batches(count, size, as_given=True)
    yield ALONE, alone
    if not is_plain:
        yield PROMPTS, [_whole(alone[0], feeds) for feeds in dataset.source.probes(alone[0].feeds)[1:]]
        yield JOINED, [*filter(None, [dataset.source.longest(dataset.batches(1))])]
        return
    yield GIVEN, given
    yield PADDING, [replace(batch, mask=None) for batch in given if padded_outputs and batch.mask is not None]
    # The gate's own batches hold rows of like length, and so have little padding.
    mixed = dataset.spread_batches(count, min(size, ODD_BATCH))
    if any(len(batch) > 1 for batch in mixed):
        yield BATCH, mixed
    elif any(axes[:1] == [True] for axes in free.values()):
        yield BATCH, [_reshaped(batch, free, _doubled) for batch in alone]
    if any(any(axes[1:]) for axes in free.values()):
        yield LENGTH, [_reshaped(batch, free, _halved) for batch in alone if batch.mask is None]


def _reshaped(batch: Batch, free: dict[str, list[bool]], change: Callable[[Array, list[bool]], Array]) -> Batch:
    return _whole(batch, {name: change(feed, free[name]) for name, feed in batch.feeds.items()})


def _doubled(feed: Array, free: list[bool]) -> Array:
    return feed.repeat(2, 0) if free[:1] == [True] else feed


def _halved(feed: Array, free: list[bool]) -> Array:
    for axis in np.flatnonzero(free[1:]) + 1:
        feed = feed.take(range((feed.shape[axis] + 1) // 2), axis)
    return feed


def _whole(batch: Batch, feeds: Feeds) -> Batch:
    """Feeds whose outputs are compared as one row."""
    return Batch(feeds, batch.rows[:1], batch.keys[:1], fed_rows=0)


def _layout_for(form: str, batch: Batch, layout: OutputLayout, output: Array) -> OutputLayout:
    changes: dict[str, object] = {"parts": ()}
    if not batch.fed_rows:
        changes["row_axis"] = None
    if layout.token_axis is None and batch.mask is not None:
        # The gate's own batches had no padding to tell it by.
        sizes = enumerate(zip(output.shape, layout.shape, strict=False))
        along = (
            axis for axis, (size, usual) in sizes if usual != size == batch.mask.shape[1] and axis != layout.row_axis
        )
        changes["token_axis"] = next(along, None)
    # Which things are found in a cut row is a matter of chance.
    if form == LENGTH and (layout.data_dependent or layout.kind == "detections" or not layout.is_float):
        changes["kind"] = "ignore"
    return layout.model_copy(update=changes)
