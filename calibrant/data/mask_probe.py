"""Asks the source model what a mask means. Both models get the same rows, so the gate cannot see a wrong guess."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from calibrant.arrays import Array, Feeds
from calibrant.data.masking import Masking, Real
from calibrant.data.stored import StoredRows
from calibrant.graph.node_runner import open_plainly
from calibrant.graph.parts import open_stored
from calibrant.records import Ref
from calibrant.runtime.ort import session_run
from calibrant.runtime.protocol import Session
from calibrant.store.objects import Store

# Both are noise over signal power. What a mask hides changes nothing at all; a shorter row reorders sums.
NO_LEAK, ROUNDING = 1e-10, 1e-6
# Where some of the padding gets through, as it does through a Conv, the right reading lets through far less.
CLEAR_LEAD = 100
SHORTEST_PROBE = 6


class MaskProbe:
    def __init__(self, store: Store, source: Ref, stored: StoredRows, samples: Sequence[Feeds]) -> None:
        self._open = partial(open_stored, store, store.path(source), _open_file, seed=0)
        self._stored, self._samples = stored, samples

    def choose(self, readings: Sequence[Masking], fixed_length: int | None) -> Masking | None:
        """The first reading under which hidden tokens change no output. None if the model does not tell them apart."""
        first = readings[0]
        row = sorted(self._samples, key=lambda row: row[first.name].shape[1])[len(self._samples) // 2]
        given = row[first.name].shape[1]
        places = np.arange(length := fixed_length or max(given, SHORTEST_PROBE))
        row = first.taken(row, places % given)
        # Most of the row is hidden, for a model that reads only the mask's sum. A causal one ignores any tail.
        tail, middle = places < length / 3, (places < length / 6) | (places >= length * 5 // 6)
        found = []
        for real in (tail, middle):
            found.append(leaks := [self.leak(each, each.marked(row, real)) for each in readings])
            if min(leaks) <= NO_LEAK and max(leaks[:2]) > CLEAR_LEAD * NO_LEAK:
                return next(each for each, leak in zip(readings, leaks, strict=True) if leak <= NO_LEAK)
        least, runner_up, *_ = sorted(found[0])
        return readings[found[0].index(least)] if runner_up > CLEAR_LEAD * max(least, NO_LEAK) else None

    def leak(self, masking: Masking, row: Feeds) -> float:
        """How much the outputs at real tokens change with what stands under the mask."""
        real = masking.real(row)
        other = row | {name: self._disturbed(name, row[name], real) for name in masking.followers}
        return _distance(*([_at(output, real) for output in self._run(each)] for each in (row, other)))

    def trims_freely(self, masking: Masking, row: Feeds) -> bool:
        """Whether the outputs at real tokens are the same without the padding."""
        span = masking.span(row)
        whole, short = self._run(row), self._run(masking.taken(row, span))
        length = row[masking.name].shape[1]
        for at, (output, shorter) in enumerate(zip(whole, short, strict=False)):
            for axis, sizes in enumerate(zip(output.shape, shorter.shape, strict=False)):
                if sizes == (length, len(span)):
                    whole[at] = whole[at].take(span, axis)
        return _distance(whole, short) <= ROUNDING

    def answers_each_token(self, masking: Masking, row: Feeds) -> bool:
        return any(row[masking.name].shape[1] in output.shape[1:] for output in self._run(row))

    @cached_property
    def _session(self) -> Session:
        return self._open()

    def _run(self, row: Feeds) -> list[Array]:
        """No outputs, if the model refuses the row."""
        session, count = self._session, self._stored.fixed_batch or 1
        feeds = {
            field.name: row[field.name] if field.shared or count == 1 else row[field.name].repeat(count, 0)
            for field in self._stored.inputs
        }
        try:
            return [output for output in session(feeds) if output is not None]
        except Exception:  # ONNX Runtime's errors share no base class.
            return []

    def _disturbed(self, name: str, array: Array, real: Real) -> Array:
        """Other values under the mask. Integers may be indices, so they are swapped for ones that the data has."""
        seen = np.concatenate([row[name].ravel() for row in self._samples])
        if array.dtype.kind == "f":
            other = array + np.random.default_rng(0).normal(0, seen.astype(float).std() or 1, array.shape)
        else:
            values = np.unique(seen)
            other = values.take(np.searchsorted(values, array) + 1, mode="wrap")
        return np.where(real.reshape(-1, *[1] * (array.ndim - 2)), array, other).astype(array.dtype)


def _open_file(path: Path) -> Session:
    return session_run(open_plainly(path))


def _at(output: Array, real: Real) -> Array:
    for axis in np.flatnonzero(np.equal(output.shape, len(real))):
        output = output.compress(real, axis)
    return output


def _distance(expected: list[Array], actual: list[Array]) -> float:
    """Of the output that changed most. Infinite where the model fails, or answers nothing but zeros."""
    if [each.shape for each in expected] != [each.shape for each in actual] or not any(map(np.count_nonzero, expected)):
        return math.inf
    worst = 0.0
    for want, got in zip(expected, actual, strict=True):
        if want.dtype.kind != "f":
            worst = max(worst, np.count_nonzero(want != got) / max(want.size, 1))
            continue
        # Scores that are masked with the lowest float would drown the others.
        with np.errstate(all="ignore"):
            noise = np.square(np.where(want == got, 0, want - got), dtype=float).sum()
            ratio = noise / np.square(want[abs(want) < 1e9], dtype=float).sum() if noise else 0.0
        worst = max(worst, math.inf if math.isnan(ratio) else ratio)
    return worst
