"""Emits plans and measures them on the choosing rows."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from calibrant.config.gate import GateOptions
from calibrant.data.dataset import Dataset
from calibrant.evaluate.accumulator import RATIO_LIMIT, decibels
from calibrant.evaluate.fidelity import fidelity_of, measure_fidelity
from calibrant.evaluate.reference import Reference
from calibrant.graph.parts import open_in_runtime
from calibrant.progress import announce
from calibrant.quant.spec.choice import Trial
from calibrant.quant.spec.precision import Precision, Precisions
from calibrant.records import Ref
from calibrant.runtime.protocol import Session
from calibrant.runtime.timing import Race, Speed
from calibrant.store.objects import Store
from calibrant.targets.table import Target

# Multiplications in a first look at a plan, which settles the matter if it is this many times off the margin.
GLANCE_BUDGET = 1e11
FEWEST_ROWS = 16
CLEAR = 3
RACE_SECONDS = 0.6
# A few boxes are a rough measure, so the gate's limit on them is wide. Quantizing may use this share of it.
DETECTION_SHARE = 1 / 3


class Trials:
    def __init__(
        self,
        store: Store,
        emit: Callable[[Precisions], Ref],
        reference: Ref,
        target: Target,
        gate: GateOptions,
        margin: float,
        row_multiplies: float,
    ) -> None:
        self._store, self._emit, self._reference, self._target, self.margin = store, emit, reference, target, margin
        self._stored = Reference.get(store, reference)
        self._glance = max(FEWEST_ROWS, round(GLANCE_BUDGET / (row_multiplies + 1)))
        self._gate = gate
        if metric := self._stored.metric:
            allowed = metric.scorer.max_kl(gate.max_metric_loss)
            self._gate = gate.model_copy(update={"max_kl": min(gate.max_kl, allowed)})
        self._limits = self._gate
        if any(layout.head for layout in self._stored.layouts):
            self._gate = self._gate.model_copy(update={"min_detection_agreement": self._aim_for_detections()})
        self._made: dict[tuple[Precision, ...], Trial] = {}
        self._sufficient: set[tuple[Precision, ...]] = set()
        self.lost_while_busy = False

    @property
    def max_kl(self) -> float:
        return self._gate.max_kl

    @property
    def min_speedup(self) -> float:
        return self._gate.min_speedup if self._target.speed_gated else 0

    def suffices(self, precisions: Precisions) -> bool:
        """Whether it keeps the margin to the gate's own limits. The higher aim for detections is not worth size."""
        self.budget_share(precisions)
        return tuple(precisions.values()) in self._sufficient

    def accepts(self, precisions: Precisions) -> bool:
        return self.budget_share(precisions) <= self.margin

    def budget_share(self, precisions: Precisions) -> float:
        key = tuple(precisions.values())
        if key not in self._made:
            announce(f"Trying plan {len(self._made) + 1}")
            run = self._open(self._emit(precisions))
            for limit in (self._glance, None) if 2 * self._glance <= self._stored.row_limit else (None,):
                fidelity = measure_fidelity(self._store, self._reference, run, self._gate, limit=limit)
                if not self.margin / CLEAR < fidelity.budget_share < self.margin * CLEAR:
                    break
            if fidelity_of(fidelity.deviations, self._limits).budget_share <= self.margin:
                self._sufficient.add(key)
            self._made[key] = Trial(
                layers=Counter(precisions.values()),
                predicted_speedup=None,
                sqnr_db=decibels(fidelity.noise),
                budget_share=min(fidelity.budget_share, RATIO_LIMIT),
                accepted=fidelity.budget_share <= self.margin,
            )
        return self._made[key].budget_share

    def outruns(self, precisions: Precisions, other: Precisions, lead: float = 0) -> bool:
        """Whether the first plan is faster beyond doubt, by more than that share."""
        for speed in self._race(self._emit(other), self._emit(precisions)):
            if speed.speedup <= 1 + lead + min(speed.noise, 0.1):
                self.lost_while_busy |= speed.busy
                return False
        return True

    def speeds(self, precisions: Precisions) -> list[Speed]:
        """Against the source model, for each workload that the gate will time."""
        speeds = list(self._race(self._stored.source, self._emit(precisions)))
        self.lost_while_busy |= any(speed.busy for speed in speeds)
        return speeds

    def record(self, chosen: Precisions, speedup_of: Callable[[Precisions], float | None]) -> tuple[Trial, ...]:
        plans = (dict(zip(chosen, key, strict=True)) for key in self._made)
        return tuple(
            trial.model_copy(update={"chosen": precisions == chosen, "predicted_speedup": speedup_of(precisions)})
            for precisions, trial in zip(plans, self._made.values(), strict=True)
        )

    def _aim_for_detections(self) -> float:
        """What the runtime itself loses, as OpenVINO does in bfloat16, is no plan's fault."""
        source = self._open(self._stored.source)
        deviations = measure_fidelity(self._store, self._reference, source, self._gate).deviations
        found = next(each for each in deviations if each.kind == "detections")
        own = max(1 - found.agreement, 0)
        allowed = 1 - self._gate.min_detection_agreement
        return 1 - min(allowed, DETECTION_SHARE * allowed + own / self.margin)

    def _race(self, base: Ref, rival: Ref) -> Iterator[Speed]:
        """Times each workload only when it is asked for."""
        race = Race(
            partial(self._open, base, spin=True), partial(self._open, rival, spin=True), self._gate.timing.threads
        )
        for workload in Dataset(self._store, self._stored.rows).workloads(race.base, self._gate.timing.batch_size):
            yield race.measure(workload.runs, RACE_SECONDS, hasty=True)

    def _open(self, model: Ref, threads: int = 0, *, spin: bool = False) -> Session:
        return open_in_runtime(self._store, self._store.path(model), self._target.runtime, threads, spin=spin)
