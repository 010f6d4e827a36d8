"""How closely a model follows the FP32 reference."""

from collections.abc import Sequence
from dataclasses import dataclass

from calibrant.arrays import Array
from calibrant.config.gate import GateOptions
from calibrant.evaluate.accumulator import RATIO_LIMIT, Deviation, ErrorAccumulator
from calibrant.evaluate.detections import DetectionAccumulator
from calibrant.evaluate.error_budget import fidelity_checks
from calibrant.evaluate.outputs import OutputLayout
from calibrant.evaluate.reference import Expected, Reference
from calibrant.records import Ref
from calibrant.runtime.protocol import Session
from calibrant.store.objects import Store


@dataclass(frozen=True)
class Fidelity:
    budget_share: float
    """The worst error over the error allowed, in units that add up like noise power. Up to 1 passes."""
    noise: float
    """Noise over signal power, summed over outputs and parts; exact outputs add their share of disagreement."""
    deviations: tuple[Deviation, ...]


class Comparison:
    """Tallies every judged output of one model."""

    def __init__(self, layouts: Sequence[OutputLayout]) -> None:
        self.accumulators = {
            index: ErrorAccumulator(layout)
            for index, layout in enumerate(layouts)
            if layout.kind not in ("ignore", "detections")
        }
        heads = (layout.head for layout in layouts if layout.kind == "detections")
        self._detectors = [DetectionAccumulator(head, layouts) for head in heads if head]
        self.judges: list[ErrorAccumulator | DetectionAccumulator] = [*self._detectors, *self.accumulators.values()]

    def add(self, expected: Expected, outputs: Sequence[Array]) -> None:
        for index, accumulator in self.accumulators.items():
            accumulator.add(expected.batch, expected.outputs[index], outputs[index], expected.part_numbers[index])
        for detector in self._detectors:
            detector.add(expected.batch, expected.outputs, outputs)

    @property
    def is_misshapen(self) -> bool:
        return any(judge.misshapen for judge in self.judges)

    def deviations(self) -> tuple[Deviation, ...]:
        return tuple(deviation for judge in self.judges for deviation in judge.deviations())


def measure_fidelity(
    store: Store, reference: Ref, run: Session, options: GateOptions, *, limit: int | None = None
) -> Fidelity:
    """Runs a model on the reference's rows, or on about `limit` of them: always the same ones."""
    stored = Reference.get(store, reference)
    comparison, run = Comparison(stored.layouts), stored.drive(store, run)
    for expected in stored.batches(store, limit):
        comparison.add(expected, run(expected.batch.feeds))
    return fidelity_of(comparison.deviations(), options)


def fidelity_of(deviations: tuple[Deviation, ...], options: GateOptions) -> Fidelity:
    budget_share = max(
        budget_share for deviation in deviations for _, budget_share in fidelity_checks(deviation, options)
    )
    return Fidelity(budget_share, sum(map(_noise, deviations)), deviations)


def _noise(deviation: Deviation) -> float:
    if deviation.not_finite_rows or deviation.misshapen_rows:
        return RATIO_LIMIT
    if deviation.smooth_noise is not None:
        return deviation.smooth_noise
    return 1 - deviation.agreement if deviation.kind == "exact" else deviation.noise
