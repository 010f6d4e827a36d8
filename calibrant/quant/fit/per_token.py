"""Chooses how a dense layer's input is held when each token gets a scale of its own at run time."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from calibrant.arrays import Floats
from calibrant.quant.fit.equalization import WEIGHT_NOISE_WEIGHT, Reader
from calibrant.quant.fit.tails import TailProfile, token_weights
from calibrant.quant.spec.encoding import TOP, Encoding
from calibrant.quant.spec.plan import Variable

ZERO_POINTS = np.array([1, 8, 12, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224], np.float32)[:, None]
HEADROOM = 1.1
BOUNDED_SHARE = 0.1
# What one more pass over the variable must save of its error.
WORTH_A_PASS = 0.3


def dynamic_encoding(
    static: Encoding,
    variable: Variable,
    values: Floats,
    profile: TailProfile,
    readers: list[Reader],
    importance: Floats,
    *,
    open_ended: bool,
) -> Encoding:
    """Tries the static factors at full, half and no strength. Without `readers`, they and the shifts stay.

    For an `open_ended` model, only what never goes far below 0 is trusted to stay above its lowest value.
    """
    weights = token_weights(values) / len(values)
    drafts = [static]
    if readers:
        shifts = [static.shifts] * static.has_shifts + [np.zeros_like(static.shifts)]
        powers = (1, 0.5, 0) if static.has_factors else (1,)
        drafts = [replace(static, factors=static.factors**power, shifts=each) for power in powers for each in shifts]

    def scored(draft: Encoding) -> Iterator[tuple[float, Encoding]]:
        of_weights = WEIGHT_NOISE_WEIGHT * sum(reader.noise(draft.factors) for reader in readers)
        passes = draft.operators(variable)
        for square_step, encoding in _zero_points(draft, values, weights, profile):
            error = square_step / 12 * float(np.square(draft.factors) @ importance) + of_weights
            yield error * (1 + WORTH_A_PASS * (passes + encoding.sides - 1)), encoding

    below, above = profile.extremes[2].max(1)
    fewest_sides = 2 if open_ended and below > BOUNDED_SHARE * above else 1
    allowed = (each for draft in drafts for each in scored(draft) if each[1].sides >= fewest_sides)
    return min(allowed, key=lambda each: each[0])[1]


def _zero_points(
    draft: Encoding, values: Floats, weights: Floats, profile: TailProfile
) -> Iterator[tuple[float, Encoding]]:
    """The best zero point with one and with both sides measured, each with its mean square step."""
    normalized = (values - draft.shifts) / draft.factors
    above, below = normalized.max(1) / (TOP - ZERO_POINTS), -normalized.min(1) / ZERO_POINTS
    # After GELU or Relu the low side is bounded, so a floor under the scale can stand in for measuring it.
    lowest = HEADROOM * ((profile.extremes[2, 0] + draft.shifts) / draft.factors).max() / ZERO_POINTS
    least = np.full_like(ZERO_POINTS, max(draft.scale * 1e-6, 1e-30))
    for sides, floors, scales in ((1, np.maximum(lowest, least), above), (2, least, np.maximum(above, below))):
        errors = np.square(np.maximum(scales, floors)) @ weights
        best = errors.argmin()
        yield (
            float(errors[best]),
            replace(draft, scale=float(floors[best, 0]), zero_point=int(ZERO_POINTS[best, 0]), sides=sides),
        )
