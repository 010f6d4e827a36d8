"""What a step found, in a few words for Prefect's log. No row of the user's data is quoted."""

from collections import Counter
from collections.abc import Callable

import onnx

from calibrant.data.dataset import Dataset
from calibrant.data.split import Splits
from calibrant.evaluate.accumulator import decibels
from calibrant.evaluate.reference import Reference
from calibrant.gate.accuracy import Accuracy
from calibrant.gate.coverage import Coverage
from calibrant.gate.speed import Timing
from calibrant.gate.verdict import Verdict
from calibrant.graph.memory.buffers import MemoryPlan
from calibrant.quant.calibrate.statistics import Statistics
from calibrant.quant.spec.choice import Choice
from calibrant.quant.spec.plan import Plan
from calibrant.records import Ref
from calibrant.report.units import size, sqnr
from calibrant.store.objects import Store
from calibrant.store.steps import StepRecord


def describe(store: Store, record: StepRecord) -> str:
    if record.name in _RESULTS:
        return _RESULTS[record.name](store, record.artifact)
    if record.artifact in record.parents:
        return "no change"
    if record.artifact.endswith(".onnx"):
        return f"{len(onnx.load(store.path(record.artifact), load_external_data=False).graph.node)} nodes"
    return "done"


def _split(store: Store, ref: Ref) -> str:
    splits = Splits.get(store, ref)
    counts = (len(Dataset(store, rows)) for rows in (splits.statistics, splits.choosing, splits.gate))
    return "{} rows for statistics, {} for choosing and {} for the gate".format(*counts)


def _search(store: Store, ref: Ref) -> str:
    layers = Counter(Choice.get(store, ref).precisions.values())
    return ", ".join(f"{count} {precision}" for precision, count in layers.most_common()) + " layers"


def _accuracy(store: Store, ref: Ref) -> str:
    accuracy = Accuracy.get(store, ref)
    noises = [each.noise for each in accuracy.deviations if each.kind != "exact" and not each.misshapen_rows]
    return f"{accuracy.rows} rows" + (f", SQNR {sqnr(decibels(max(noises)), ' dB')}" if noises else "")


def _rows(store: Store, ref: Ref) -> str:
    return f"{len(Dataset(store, ref))} rows"


_RESULTS: dict[str, Callable[[Store, Ref], str]] = {
    **dict.fromkeys(("load-data", "load-eval", "padding", "eval-padding"), _rows),
    **dict.fromkeys(("reference", "choosing-reference"), lambda *at: f"{Reference.get(*at).row_limit} rows"),
    **dict.fromkeys(("calibrate", "merge-statistics"), lambda *at: f"{Statistics.get(*at).rows} rows"),
    **dict.fromkeys(
        ("plan-memory-fp32", "plan-memory-int8"), lambda *at: f"{size(MemoryPlan.get(*at).peak_bytes)} at the peak"
    ),
    "split": _split,
    "check-passes": lambda *at: "the same outputs as the source",
    "plan": lambda *at: f"{len(Plan.get(*at).layers)} layers",
    "search": _search,
    "coverage": lambda *at: f"{Coverage.get(*at).int8_weight_share:.1%} of weights quantized",
    "accuracy": _accuracy,
    "speed": lambda *at: f"{Timing.get(*at).speed.speedup:.2f}x the speed of FP32",
    "verdict": lambda *at: "passed" if Verdict.get(*at).passed else "failed",
}
