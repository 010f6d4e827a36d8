"""What a run's artifacts say, gathered for the report and for `inspect`. A step that did not run gives nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Self

import onnx

from calibrant.data.split import Splits
from calibrant.errors import InputError
from calibrant.gate.coverage import Coverage, LayerResult
from calibrant.gate.depth import Depth
from calibrant.gate.verdict import Verdict
from calibrant.quant.calibrate.statistics import Statistics, get_ranges
from calibrant.quant.spec.choice import Choice
from calibrant.quant.spec.fit import Fit
from calibrant.records import Record, Ref
from calibrant.report.operators import count_changes, count_operators
from calibrant.results import StepUse
from calibrant.store.documents import Document, get_table
from calibrant.store.objects import Store, file_digest
from calibrant.store.runs import Artifacts, RunRecord


class LayerRow(LayerResult):
    sqnr_db: float | None
    """At its output."""

    @property
    def why(self) -> str:
        is_missed = self.precision.is_integer and not self.integer_kernel
        return "; ".join(filter(None, [self.reason, "the runtime computes it in float" * is_missed]))


class Scale(Record):
    """One variable's range in calibration, and how it would be held in 8 bits."""

    variable: str
    seen_low: float
    seen_high: float
    clip_low: float
    clip_high: float
    scale: float
    zero_point: int
    per_channel: bool
    """Whether channels have their own factors or shifts. The clip points are then the outermost ones."""


class PassChange(Record):
    name: str
    changed: bool
    nodes_before: int
    nodes_after: int
    operators: dict[str, int]


def damaged(ref: Ref) -> InputError:
    return InputError(f"The artifact {ref} is damaged or gone. Run its job again to rebuild it.")


@dataclass(frozen=True)
class Account:
    store: Store
    id: str | None
    model: str
    target: str
    steps: Sequence[StepUse]
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, store: Store, run: RunRecord) -> Self:
        return cls(store, run.id, run.model, run.target, run.steps)

    @cached_property
    def made(self) -> Artifacts:
        return Artifacts.of(self.steps)

    def document[Kind: Document](self, kind: type[Kind], ref: Ref | None) -> Kind | None:
        return kind.get(self.store, self._sound(ref)) if ref else None

    def _sound(self, ref: Ref) -> Ref:
        """Only the file itself is checked: its members may be gigabytes that nothing here reads."""
        path = self.store.path(ref)
        if not (path.is_file() and file_digest(path) == path.stem):
            raise damaged(ref)
        return ref

    @cached_property
    def verdict(self) -> Verdict | None:
        return self.document(Verdict, self.made.verdict)

    @cached_property
    def choice(self) -> Choice | None:
        return self.document(Choice, self.made.search)

    @cached_property
    def all_notes(self) -> tuple[str, ...]:
        documents = (self.document(Splits, self.made.split), self.verdict)
        return tuple(dict.fromkeys((*self.notes, *(note for each in documents if each for note in each.notes))))

    @cached_property
    def layers(self) -> list[LayerRow]:
        coverage, depth = self.document(Coverage, self.made.coverage), self.document(Depth, self.made.depth)
        figures = depth.sqnr_db if depth else {}
        return (
            [LayerRow(**dict(layer), sqnr_db=figures.get(layer.name)) for layer in coverage.layers] if coverage else []
        )

    @cached_property
    def most_sensitive(self) -> list[LayerRow]:
        """The layers that the outputs feel, worst first."""
        return sorted(
            (layer for layer in self.layers if layer.sensitivity), key=lambda layer: -(layer.sensitivity or 0)
        )

    @cached_property
    def scales(self) -> list[Scale]:
        fit, statistics = self.document(Fit, self.made.fit), self.document(Statistics, self.made.merge_statistics)
        if not (fit and statistics):
            return []
        ranges, table = (
            get_ranges(self.store, self._sound(statistics.ranges)),
            get_table(self.store, self._sound(fit.scales)),
        )
        channels = zip(table["factors"], table["shifts"], strict=True)
        return [
            Scale(
                **row,
                seen_low=ranges[row["index"]].low.min(),
                seen_high=ranges[row["index"]].high.max(),
                per_channel=any(factor != 1 for factor in factors.as_py()) or any(shifts.as_py()),
            )
            for row, (factors, shifts) in zip(table.drop(["factors", "shifts"]).to_pylist(), channels, strict=True)
        ]

    @cached_property
    def float_graphs(self) -> list[tuple[str, Ref]]:
        """The source model, then the graph after each pass."""
        before_plan = takewhile(lambda use: use.artifact != self.made.plan, self.steps)
        return [(use.name, use.artifact) for use in before_plan if use.artifact.endswith(".onnx")]

    def graph(self, ref: Ref) -> onnx.ModelProto:
        return onnx.load(self.store.path(self._sound(ref)), load_external_data=False)

    @cached_property
    def passes(self) -> list[PassChange]:
        counts = {ref: count_operators(self.graph(ref)) for ref in {ref for _, ref in self.float_graphs}}
        return [
            PassChange(
                name=name,
                changed=before != after,
                nodes_before=sum(counts[before].values()),
                nodes_after=sum(counts[after].values()),
                operators=count_changes(counts[before], counts[after]),
            )
            for (_, before), (name, after) in zip(self.float_graphs, self.float_graphs[1:], strict=False)
        ]
