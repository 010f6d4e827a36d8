"""Chooses the block, factors and shifts of inputs that MatMulNBits quantizes at run time, in blocks of each token.

A block's largest value sets its step, in the inputs as in the weights. Factors trade one side's outliers for the
other's, and take no range from calibration, so nothing is ever clipped.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, product

import numpy as np

from calibrant.arrays import Floats
from calibrant.quant.fit.context import FitContext
from calibrant.quant.fit.tails import token_weights
from calibrant.quant.plan.scale_groups import ScaleGroup
from calibrant.quant.spec.blocks import BLOCKS, block_of, from_blocks, in_blocks
from calibrant.quant.spec.encoding import MIDDLE, Encoding
from calibrant.quant.spec.matrices import to_matrices
from calibrant.quant.spec.plan import Layer
from calibrant.quant.spec.precision import BLOCKS4

POSITIONS, FALLBACK_POSITIONS, OUTPUTS = 512, 160, 64
ROUNDS = 4
# Error feedback hides the rest of the weights' noise.
WEIGHT_NOISE_LEFT = 0.5
# Of 4-bit noise against 8-bit, less than in truth: the same factors serve the weights that keep 8 bits.
COARSER = 64
# Smaller blocks and extra operators must divide the error by their price. An operator's falls as the layers grow.
FINER_BLOCKS = 1.33
OPERATOR_WEIGHTS, DEAREST_OPERATOR = 400_000, 1.5
# No channel is trusted to stay quieter than this share of the mean power.
QUIETEST = 1e-3


@dataclass(frozen=True)
class _Side:
    """The inputs or the weights of a product."""

    squares: Floats
    """[sample, channel]"""
    felt: Floats
    """What a unit of noise in each channel costs: the power of the other side."""

    def noise(self, gains: Floats, block: int) -> tuple[Floats, Floats]:
        """With the squares multiplied by `gains`: the noise that each channel causes, and that which it suffers."""
        squares = in_blocks(self.squares * gains, block)
        largest = squares.max(-1, keepdims=True) + np.float32(1e-30)
        # A soft maximum: a channel that nearly sets the step in this sample will set it in others.
        shares = np.square(np.square(np.maximum(squares / largest, np.float32(1e-4))))
        steps = np.einsum("pbk,pb->bk", shares, largest[..., 0] / shares.sum(-1)) / len(squares)
        felt = in_blocks(self.felt / gains, block)
        caused, suffered = steps * felt.sum(-1, keepdims=True), felt * steps.sum(-1, keepdims=True)
        return from_blocks(caused, len(gains)), from_blocks(suffered, len(gains))


def plain_blocks(width: int) -> Encoding:
    return Encoding(1, MIDDLE, np.ones(width, np.float32), np.zeros(width, np.float32), block=block_of(width))


def encode_blocks(context: FitContext, group: ScaleGroup) -> dict[int, Encoding]:
    """The variables share weights, and so one encoding. It is plain if the data reached none of them."""
    variables = [context.plan.variables[index] for index in group.slots]
    if variables[0].axis != -1 or group.size < min(BLOCKS):
        return {}
    plain = plain_blocks(group.size)
    layers = [layer for index in group.slots for layer in context.readers[index]]
    if not (reached := [layer for layer in layers if context.is_reached(layer)]):
        return dict.fromkeys(group.slots, plain)
    sources = sorted({each.source for each in reached})
    positions = (FALLBACK_POSITIONS if context.blocks_are_a_fallback else POSITIONS) // len(sources) + 1
    values = np.concatenate([context.sample(index, positions).values for index in sources])
    weights = token_weights(values)
    mean = weights @ values / np.float32(len(values))
    variance = _floored(weights @ np.square(values - mean) / np.float32(len(values)))
    outputs, gains = _outputs(context, reached, variance)
    four_bits = BLOCKS4 in context.precisions
    of_weights = _Side(outputs, variance * np.float32(WEIGHT_NOISE_LEFT * (COARSER if four_bits else 1)))
    size = sum({layer.weight: math.prod(layer.shape) for layer in layers}.values())
    operator = min(1 + OPERATOR_WEIGHTS / size, DEAREST_OPERATOR)

    def candidates(shifts: Floats) -> Iterator[tuple[float, Encoding]]:
        inputs = _Side(np.square(values - shifts) * weights[:, None], gains)
        balanced = [_balance(inputs, of_weights, plain.block)] if context.options.channel_factors else []
        # Within a limit on size, the bytes of more scales are better spent on more bits.
        for factors, block in product(
            [plain.factors, *balanced], [plain.block] if four_bits else sorted({plain.block, min(BLOCKS)})
        ):
            draft = replace(plain, factors=factors, shifts=shifts, block=block)
            price = operator ** max(map(draft.operators, variables)) * (FINER_BLOCKS if block < plain.block else 1)
            yield price * float(_slopes(inputs, of_weights, np.square(factors), block)[0].sum()), draft

    # A layer that was not reached has no bias correction to give the shifts back.
    can_shift = context.options.channel_shifts and reached == layers
    is_cheap = operator < DEAREST_OPERATOR or all(each.free_shifts for each in variables)
    tried = chain(*map(candidates, [plain.shifts] + [mean] * (can_shift and is_cheap)))
    return dict.fromkeys(group.slots, min(tried, key=lambda each: each[0])[1])


def _outputs(context: FitContext, layers: list[Layer], variance: Floats) -> tuple[Floats, Floats]:
    """The squared weights of some outputs, and each channel's gain, both as shares of their layer's output variance."""
    some, gains = [], np.zeros_like(variance)
    distinct = {layer.weight: layer for layer in layers}.values()
    for layer in distinct:
        [matrix] = to_matrices(layer, context.weight(layer))
        gain = np.einsum("kn,kn->k", matrix, matrix)
        power = gain @ variance + np.float32(1e-30)
        picked = np.linspace(0, matrix.shape[1] - 1, OUTPUTS).astype(np.intp)
        some.append(np.square(matrix.T[picked]) * np.float32(matrix.shape[1] * len(distinct)) / power)
        gains += gain / power
    return np.concatenate(some), _floored(gains)


def _floored(powers: Floats) -> Floats:
    return np.asarray(powers + powers.mean() * np.float32(QUIETEST) + np.float32(1e-20))


def _slopes(inputs: _Side, weights: _Side, squares: Floats, block: int) -> tuple[Floats, Floats]:
    """The noise that grows with each channel's squared factor, and that which shrinks. Either sums to the whole."""
    (by_input, of_input), (by_weight, of_weight) = inputs.noise(1 / squares, block), weights.noise(squares, block)
    return of_input + by_weight + np.float32(1e-30), by_input + of_weight + np.float32(1e-30)


def _balance(inputs: _Side, weights: _Side, block: int) -> Floats:
    """The factors under which no channel causes more noise than it suffers."""
    squares = np.sqrt(_floored(inputs.squares.mean(0))) / np.sqrt(inputs.felt)
    for _ in range(ROUNDS):
        squares /= np.median(squares)
        growing, shrinking = _slopes(inputs, weights, squares, block)
        squares *= np.clip(shrinking / growing, 1 / 16, 16) ** np.float32(0.25)
    return np.asarray(np.sqrt(squares / np.median(squares)))
