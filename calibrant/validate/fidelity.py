"""How closely a model follows the FP32 reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from calibrant.config.gate import GateOptions
from calibrant.runtime.sessions import Run
from calibrant.store.store import Ref, Store
from calibrant.validate.checks import fidelity_checks
from calibrant.validate.layout import Layout
from calibrant.validate.reference import Expected, Reference
from calibrant.validate.tally import RATIO_LIMIT, Deviation, Tally


@dataclass(frozen=True)
class Fidelity:
    strain: float
    """The worst error over the error allowed, in units that add up like noise power. Up to 1 passes."""
    noise: float
    """Noise over signal power, summed over outputs and parts; exact outputs add their share of disagreement."""
    deviations: tuple[Deviation, ...]


class Comparison:
    """Tallies every judged output of one model."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.tallies = {index: Tally(layout) for index, layout in enumerate(layouts) if layout.kind != "ignore"}

    def add(self, expected: Expected, outputs: Sequence[NDArray[Any]]) -> None:
        for index, tally in self.tallies.items():
            tally.add(expected.batch, expected.outputs[index], outputs[index], expected.part_numbers[index])

    @property
    def is_misshapen(self) -> bool:
        return any(tally.misshapen for tally in self.tallies.values())

    def deviations(self) -> tuple[Deviation, ...]:
        return tuple(deviation for tally in self.tallies.values() for deviation in tally.deviations())


def measure_fidelity(
    store: Store, reference: Ref, run: Run, options: GateOptions, *, limit: int | None = None
) -> Fidelity:
    """Runs a model on the reference's rows, or on about `limit` of them: always the same ones."""
    stored = Reference.get(store, reference)
    comparison = Comparison(stored.layouts)
    for expected in stored.batches(store, limit):
        comparison.add(expected, run(expected.batch.feeds))
    return fidelity_of(comparison.deviations(), options)


def fidelity_of(deviations: tuple[Deviation, ...], options: GateOptions) -> Fidelity:
    strain = max(strain for deviation in deviations for _, strain in fidelity_checks(deviation, options))
    return Fidelity(strain, sum(map(_noise, deviations)), deviations)


def _noise(deviation: Deviation) -> float:
    if deviation.not_finite_rows or deviation.misshapen_rows:
        return RATIO_LIMIT
    return 1 - deviation.agreement if deviation.kind == "exact" else deviation.noise
