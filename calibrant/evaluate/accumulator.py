"""Gathers one output's differences from FP32, batch by batch, into the figures that the gate reads."""

import math

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.evaluate import row_sums as d
from calibrant.evaluate.outputs import CLASS_SCORES, Kind, OutputLayout, place_of
from calibrant.evaluate.waveforms import waveform_sums
from calibrant.records import Record

# Noise over signal stays within 300 dB of 1, so that it can be added, ranked and logged.
RATIO_LIMIT = 1e30
# The worst rows are one in this many, so that a larger gate is not a stricter one.
RAREST = 1000


class Deviation(Record):
    """How far an output, or one part of it, is from FP32."""

    output: str
    part: str | None
    kind: Kind
    noise: float
    """Noise power over signal power."""
    worst_noise: float
    """The same, with the noise of the worst twentieth of rows."""
    cosine: float
    kl: float
    sharpness: float
    """The error of a model that answers nothing: the KL divergence of equal scores, or the share that is not 0."""
    agreement: float
    """Of top classes for class scores; of elements for exact outputs; of boxes for detections."""
    not_finite_rows: tuple[int, ...]
    misshapen_rows: tuple[int, ...]
    place: str | None = None
    """Where the part lies in the output, such as "columns 4 to 83"."""
    sigmoid_kl: float | None = None
    """Of logits that may be read either way. `kl` is then through a softmax."""
    rarest_error: float | None = None
    """Of the worst row in a thousand: its KL divergence, or its noise over its own or the mean signal power."""
    rarest_rows: tuple[int, ...] = ()
    boxes: int | None = None
    """Of detections: how many FP32 finds. `noise` is then of their scores, and a `rarest_error` of 1 is ruin."""
    smooth_noise: float | None = None
    """Of detections: an error of boxes and scores that adds up like noise power."""

    @property
    def title(self) -> str:
        return f"{self.output} ({self.place or f'part {self.part}'})" if self.part else self.output


def decibels(noise: float) -> float:
    return -10 * math.log10(max(noise, 1 / RATIO_LIMIT))


def noise_ratio(noise: float, signal: float) -> float:
    if noise == 0:
        return 0.0
    return float(noise / signal) if noise < signal * RATIO_LIMIT else RATIO_LIMIT


class ErrorAccumulator:
    def __init__(self, layout: OutputLayout) -> None:
        self.layout = layout
        self._parts = max(1, len(layout.parts))
        self._rows: list[int] = []
        self._keys: list[int] = []
        self._sums: list[d.Sums] = []
        self._places: list[str | None] = [None] * self._parts
        self.misshapen: list[int] = []

    def add(self, batch: Batch, expected: Array, actual: Array, part_numbers: Array) -> None:
        rows = batch.rows.tolist()
        self._rows += rows
        self._keys += batch.keys.tolist()
        if self.layout.parts and None in self._places:
            self._places = [known or place_of(part_numbers == part) for part, known in enumerate(self._places)]
        # Overflow and NaN are looked for in the results.
        with np.errstate(all="ignore"):
            if self._are_alike(expected.shape, actual.shape) and expected.dtype.kind == actual.dtype.kind:
                self._sums += self._compare(batch, expected, actual, part_numbers)
            elif self._may_differ_in_shape(expected, actual):
                self._sums += [self._compare_overlap(expected, actual, part_numbers)] * len(rows)
            else:
                self.misshapen += rows
                self._sums += [np.zeros((self._parts, d.COLUMNS))] * len(rows)

    def deviations(self) -> list[Deviation]:
        sums = np.array(self._sums)
        parts = zip(self.layout.parts or [None], self._places, strict=True)
        return [self._deviation(name, place, sums[:, index]) for index, (name, place) in enumerate(parts)]

    def noise_against(self, signal_share: float) -> float:
        """The whole output's noise power over a share of its signal power."""
        total = np.sum(self._sums, (0, 1))
        return noise_ratio(total[d.NOISE], total[d.SIGNAL] * signal_share)

    def row_errors(self) -> NDArray[np.float64]:
        """Each row's error in its worst part: KL, noise over mean signal, or share of disagreement."""
        sums = np.array(self._sums)
        if self.layout.kind in CLASS_SCORES:
            errors = sums[..., [d.DIVERGENCE, d.SIGMOID_DIVERGENCE]].max(-1)
        elif self.layout.kind == "exact":
            errors = sums[..., d.COUNT] - sums[..., d.AGREEING]
        else:
            signal = sums[..., d.SIGNAL].sum(0) / np.maximum(sums[..., d.COUNT].sum(0), 1)
            errors = sums[..., d.NOISE] / np.where(signal > 0, signal, 1)
        errors = np.where(sums[..., d.NOT_FINITE] > 0, np.inf, errors / np.maximum(sums[..., d.COUNT], 1))
        return np.where(np.isin(self._rows, self.misshapen), np.inf, errors.max(1))

    def _compare(self, batch: Batch, expected: Array, actual: Array, part_numbers: Array) -> list[d.Sums]:
        layout = self.layout
        numbers = layout.rows_of(part_numbers, batch) if layout.parts else [None] * len(batch)
        shares = zip(layout.rows_of(expected, batch), layout.rows_of(actual, batch), numbers, strict=True)
        return [self._sum(*share) for share in shares]

    def _sum(self, expected: Array, actual: Array, numbers: Array | None) -> d.Sums:
        if self.layout.kind == "values":
            return d.value_sums(expected, actual, numbers, self._parts)
        if self.layout.kind == "waveform":
            return waveform_sums(expected, actual)
        if self.layout.kind == "exact":
            return d.exact_sums(expected, actual)
        if self.layout.kind == "sigmoid":
            return d.sigmoid_sums(expected, actual)
        sums = d.score_sums(expected, actual, probabilities=self.layout.kind == "probabilities")
        if self.layout.may_be_sigmoid:
            sums[:, d.SIGMOID_DIVERGENCE] = d.sigmoid_sums(expected, actual)[:, d.DIVERGENCE]
        return sums

    def _are_alike(self, expected: tuple[int, ...], actual: tuple[int, ...]) -> bool:
        """Waveforms may differ in length."""
        if self.layout.kind == "waveform" and len(expected) == len(actual) > 0:
            time = np.argmax(expected)
            return np.array_equal(np.delete(expected, time), np.delete(actual, time))
        return expected == actual

    def _may_differ_in_shape(self, expected: Array, actual: Array) -> bool:
        alike = expected.ndim == actual.ndim and expected.dtype.kind == actual.dtype.kind
        return alike and self.layout.data_dependent and self.layout.kind not in CLASS_SCORES

    def _compare_overlap(self, expected: Array, actual: Array, part_numbers: Array) -> d.Sums:
        """For outputs such as a list of detections: what only one model has is wholly wrong."""
        shape = np.maximum(expected.shape, actual.shape)
        if self.layout.kind == "exact":
            overlap = tuple(slice(size) for size in np.minimum(expected.shape, actual.shape))
            sums = d.exact_sums(expected[overlap], actual[overlap])
            sums[0, d.COUNT] = shape.prod()
            return sums

        def grow(array: Array) -> Array:
            return np.pad(array, [(0, missing) for missing in shape - array.shape])

        return self._sum(grow(expected), grow(actual), grow(part_numbers) if self.layout.parts else None)

    def _rarest(self, sums: d.Sums) -> tuple[float | None, tuple[int, ...]]:
        """None for answers that a near tie changes wholly. A row that is run in several steps counts once."""
        if self.layout.kind == "exact" or self.layout.data_dependent:
            return None, ()
        _, firsts, numbers = np.unique(np.array(self._keys, np.uint64), return_index=True, return_inverse=True)
        pooled = np.zeros((len(firsts), d.COLUMNS))
        np.add.at(pooled, numbers, sums)
        means = pooled / np.maximum(pooled[:, [d.COUNT]], 1)
        if self.layout.kind in CLASS_SCORES:
            errors = means[:, [d.DIVERGENCE, d.SIGMOID_DIVERGENCE]].max(1)
        else:
            # Neither a loud row nor a quiet one is a failure for that alone.
            signals = np.maximum(means[:, d.SIGNAL], sums[:, d.SIGNAL].sum() / max(sums[:, d.COUNT].sum(), 1))
            errors = np.array(list(map(noise_ratio, means[:, d.NOISE], signals, strict=True)))
        worst = np.argsort(errors)[-math.ceil(len(errors) / RAREST) :]
        return errors[worst].mean(), tuple(self._rows[first] for first in firsts[worst])

    def _deviation(self, part: str | None, place: str | None, sums: d.Sums) -> Deviation:
        rarest_error, rarest_rows = self._rarest(sums)
        total = sums.sum(0)
        count = max(total[d.COUNT], 1)
        row_noise = np.sort(sums[:, d.NOISE] / np.maximum(sums[:, d.COUNT], 1))
        norms = np.sqrt(sums[:, d.SIGNAL]) * np.sqrt(sums[:, d.POWER])
        products = (sums[:, d.SIGNAL] + sums[:, d.POWER] - sums[:, d.NOISE]) / 2
        cosines = np.divide(products, norms, out=(sums[:, d.NOISE] == 0).astype(float), where=norms > 0)
        return Deviation(
            output=self.layout.name,
            part=part,
            kind=self.layout.kind,
            noise=noise_ratio(total[d.NOISE], total[d.SIGNAL]),
            worst_noise=noise_ratio(row_noise[-math.ceil(len(sums) / 20) :].mean(), total[d.SIGNAL] / count),
            cosine=cosines.clip(-1, 1).mean(),
            kl=total[d.DIVERGENCE] / count,
            sharpness=total[d.SHARPNESS] / count,
            agreement=1 - (total[d.COUNT] - total[d.AGREEING]) / count,
            not_finite_rows=tuple(np.compress(sums[:, d.NOT_FINITE] > 0, self._rows).tolist()),
            misshapen_rows=tuple(self.misshapen),
            place=place,
            sigmoid_kl=total[d.SIGMOID_DIVERGENCE] / count if self.layout.may_be_sigmoid else None,
            rarest_error=rarest_error,
            rarest_rows=rarest_rows,
        )
