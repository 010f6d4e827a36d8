"""Gives each variable of a scale group its encoding."""

import math
from dataclasses import replace

import numpy as np

from calibrant.arrays import Floats
from calibrant.quant.fit.classic_ranges import classic_range
from calibrant.quant.fit.context import FitContext
from calibrant.quant.fit.equalization import Equalizer, Member, Reader, Solution
from calibrant.quant.fit.per_token import dynamic_encoding
from calibrant.quant.fit.tails import TailProfile, joined, profile_of
from calibrant.quant.plan.chain_rules import RULES
from calibrant.quant.plan.scale_groups import ScaleGroup
from calibrant.quant.spec.encoding import MIDDLE, TOP, Encoding, Encodings
from calibrant.quant.spec.matrices import per_row, to_matrices
from calibrant.quant.spec.precision import DYNAMIC, STATIC

WIDEST_OUTPUTS, OTHER_OUTPUTS = 16, 32
# What an extra operator at run time must save of a variable's error.
WORTH_FACTORS = 0.07
WORTH_SHIFTS = 0.2
# The same for the kernel that takes factors out of the input of a gate.
WORTH_GATE = 1.0
# A channel that no weight reads may still be read by a float operator.
LEAST_IMPORTANCE = 0.02
MEAN_HEADROOM = 1.25
# Enough to choose a dynamic encoding by.
TOKENS = 768


def encode_group(context: FitContext, group: ScaleGroup) -> Encodings:
    """Variables that the data never reached get no encoding."""
    plan, options = context.plan, context.options
    profiles = {
        index: profile_of(context.sample(index), context.ranges[index], plan.variables[index])
        for index in group.slots
        if context.is_wanted(index)
    }
    if not profiles:
        return {}
    scales = [seen for shared in group.scales if (seen := [index for index in shared if index in profiles])]
    # A mean that no Conv reads has no say in the factors.
    means = {
        op.outputs[0]: op.inputs[0]
        for op in context.chain_ops
        if RULES[op.kind].ends and [*op.outputs] in scales and op.outputs[0] not in context.read_in_8_bits
    }
    scales = [shared for shared in scales if shared[0] not in means]
    members = [
        Member(joined([profiles[index] for index in shared]), np.concatenate([group.slots[index] for index in shared]))
        for shared in scales
    ]
    readers, importance = _readers(context, group, profiles)
    solution = _best_solution(context, group, members, readers, importance)
    factors = solution.factors / np.float32(np.median(solution.factors))
    encodings: dict[int, Encoding] = {}
    for shared, span in zip(scales, solution.spans, strict=True):
        drafts = {i: Encoding(1, 0, factors[group.slots[i]], solution.shifts[group.slots[i]]) for i in shared}
        low, high = span * [-1, 1] * np.median(solution.factors)
        if options.ranges != "auto":
            low, high = _classic_range(context, drafts, profiles)
        scale, zero_point = _scale_and_zero_point(low, high, context.target.symmetric)
        encodings |= {index: replace(draft, scale=scale, zero_point=zero_point) for index, draft in drafts.items()}
    # Variables that share a weight keep the factors that they have in common.
    free = readers if len(group.slots) == 1 else []
    dynamic = {
        index: dynamic_encoding(
            static,
            plan.variables[index],
            context.sample(index, TOKENS).values,
            profiles[index],
            free,
            importance,
            open_ended=context.open_ended,
        )
        for index, static in encodings.items()
        if DYNAMIC in context.precisions and plan.variables[index].axis == -1
    }
    if len(group.scales) - len(means) == 1:
        encodings = _within_clamps(context, group, encodings)
    encodings |= {mean: _mean_encoding(encodings[pixels], profiles[mean]) for mean, pixels in means.items()}
    return {STATIC: encodings, DYNAMIC: dynamic}


def _readers(context: FitContext, group: ScaleGroup, profiles: dict[int, TailProfile]) -> tuple[list[Reader], Floats]:
    """The layers that read the scale group, and how much they feel noise in each of its slots."""
    readers, importance = [], np.zeros(group.size, np.float32)
    for index, profile in profiles.items():
        for layer in context.readers[index]:
            matrices = to_matrices(layer, context.weight(layer))
            slots, variance = per_row(layer, group.slots[index]), per_row(layer, profile.variance[2])
            gains = np.einsum("gkn,gkn->gk", matrices, matrices)
            if (power := float(np.vdot(gains, variance))) > 1e-30:
                np.add.at(importance, slots, gains / power)
                some = _some_outputs(matrices, per_row(layer, profile.extremes[2].sum(0))) / np.float32(
                    math.sqrt(power)
                )
                readers.append(Reader(some, slots, variance, context.bound(layer)))
    if not readers:
        largest = max(float(profile.extremes.max()) for profile in profiles.values())
        importance += 1 / max(largest, 1e-12) ** 2
    return readers, importance + LEAST_IMPORTANCE * importance.mean()


def _some_outputs(matrices: Floats, widths: Floats) -> Floats:
    """The outputs whose scales factors would widen most, and a few that stand for all the others."""
    if matrices.shape[2] <= WIDEST_OUTPUTS + OTHER_OUTPUTS:
        return matrices
    order = np.argsort(-np.einsum("gkn,gkn,gk->n", matrices, matrices, np.square(widths)), kind="stable")
    others = order[WIDEST_OUTPUTS:]
    picked = others[(2 * np.arange(OTHER_OUTPUTS) + 1) * len(others) // (2 * OTHER_OUTPUTS)]
    share = np.float32(math.sqrt(len(others) / OTHER_OUTPUTS))
    return np.concatenate([matrices.take(order[:WIDEST_OUTPUTS], 2), matrices.take(picked, 2) * share], 2)


def _best_solution(
    context: FitContext, group: ScaleGroup, members: list[Member], readers: list[Reader], importance: Floats
) -> Solution:
    options, target = context.options, context.target
    first, *others = group.slots
    variable, alone = context.plan.variables[first], not others
    skips = not target.skip_factors and not context.skips.isdisjoint(group.slots)
    # A Conv pads with the zero point, and a clamp relies on it too: both need it to mean 0.
    padded = any(layer.window and layer.window.is_padded for layer in context.readers[first])
    # A shift on a skip connection keeps its Add out of the Conv's kernel.
    unshifted = padded or first in context.skips or first in context.clamps
    # With a batch of one pixel, OpenVINO's Conv gives wrong results if it must quantize by channel.
    fragile = not target.integer_chains and any(map(context.is_lone_pixel, group.slots))
    can_shift = options.channel_shifts and alone and not (unshifted or fragile)
    can_scale = options.channel_factors and not skips and (not fragile or (alone and variable.free_factors))
    gated = any(RULES[op.kind].pays_for_factors and op.inputs[0] in group.slots for op in context.chain_ops)
    candidates = []
    for shifted in (False, True) if can_shift else (False,):
        equalizer = Equalizer(
            members, readers, importance, symmetric=target.symmetric, shifted=shifted, of_pixels=variable.axis == 1
        )
        price = 1 + WORTH_SHIFTS * (shifted and not variable.free_shifts)
        candidates.append((equalizer.flat(), price))
        if can_scale and group.size > 1:
            price += WORTH_FACTORS * (alone and not variable.free_factors) + WORTH_GATE * gated
            candidates.append((equalizer.equalized(), price))
    return min(candidates, key=lambda candidate: candidate[0].error * candidate[1])[0]


def _classic_range(
    context: FitContext, drafts: dict[int, Encoding], profiles: dict[int, TailProfile]
) -> tuple[float, float]:
    values, lows, highs = [], [], []
    for index, draft in drafts.items():
        low, high = (profiles[index].extremes[2] * [[-1], [1]] - draft.shifts) / draft.factors
        values.append(np.clip((context.sample(index).values - draft.shifts) / draft.factors, low, high).reshape(-1))
        lows.append(low.min())
        highs.append(high.max())
    return classic_range(np.concatenate(values), min(lows), max(highs), context.options)


def _scale_and_zero_point(low: float, high: float, symmetric: bool) -> tuple[float, int]:
    """A scale and zero point that cover the range. A variable that was always 0 gets a range of 1."""
    if high - low < 1e-30:
        high = 1
    if symmetric:
        return float(np.float32(max(-low, high) / (MIDDLE - 1))), MIDDLE
    # A centred range lies on a tie, which float rounding must not decide.
    zero_point = min(max(round(TOP * low / (low - high) + 0.01), int(low < 0)), TOP - (high > 0))
    scale = max(-low / max(zero_point, 1), high / max(TOP - zero_point, 1))
    return float(np.float32(min(scale, (high - low) / (TOP - 2)))), zero_point


def _within_clamps(context: FitContext, group: ScaleGroup, encodings: dict[int, Encoding]) -> dict[int, Encoding]:
    """Ends a range at its Clip's bound, so that the range does the clipping at no cost."""
    ceilings = np.full(group.size, np.inf, np.float32)
    for index, encoding in encodings.items():
        if clamp := context.clamps.get(index):
            ceilings[group.slots[index]] = clamp.high / max(TOP - encoding.zero_point, 1) / encoding.scale
    return {
        index: replace(encoding, factors=np.minimum(encoding.factors, ceilings[group.slots[index]]))
        for index, encoding in encodings.items()
    }


def _mean_encoding(pixels: Encoding, profile: TailProfile) -> Encoding:
    """A global pool keeps its input's factors. With one sample a row its tails are unknown, so its range has room."""
    low, high = (profile.extremes[2] / pixels.factors).max(1).clip(0) * MEAN_HEADROOM
    scale, zero_point = _scale_and_zero_point(-low, high, symmetric=False)
    return replace(pixels, scale=scale, zero_point=zero_point) if scale < pixels.scale else pixels
