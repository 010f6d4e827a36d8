"""Rounds weights, and works out what that does to the layers that use them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from calibrant.arrays import Floats
from calibrant.quant.fit.block_rounding import SMALLEST_SCALE, round_blocks
from calibrant.quant.fit.context import FitContext
from calibrant.quant.fit.input_moments import InputMoments, study_inputs
from calibrant.quant.fit.per_block import plain_blocks
from calibrant.quant.fit.rounding import Bound, Gptq, choose_scales, round_gptq, round_nearest
from calibrant.quant.plan.layers import bias_of
from calibrant.quant.spec.blocks import from_blocks, has_blocks, pack, width_of
from calibrant.quant.spec.encoding import Encoding, Encodings
from calibrant.quant.spec.fit import BiasCorrection, Rounded
from calibrant.quant.spec.matrices import from_matrices, per_row, row_channels, to_matrices
from calibrant.quant.spec.plan import Layer
from calibrant.quant.spec.precision import BLOCKS8, DYNAMIC, STATIC, TABLE4, WEIGHTS, Precision
from calibrant.store.graphs import put_array

CHUNK_ELEMENTS = 1 << 22
# A quarter of int32, which leaves room for the products and for bias correction.
LARGEST_INTEGER_BIAS = 2.0**29


def fit_weights(
    context: FitContext, encodings: Encodings, batch: list[list[Layer]]
) -> tuple[list[Rounded], list[BiasCorrection]]:
    """`batch` has the users of each weight. Several weights come together only if they have one and the same input."""
    observed = [layer for layer in batch[0] if context.is_reached(layer)]
    if not observed:
        return [each for layers in batch for each in _blind_variants(context, encodings, layers[0])], []
    has_bias = all(layer.has_bias for layers in batch for layer in layers)
    inputs, gptq = study_inputs(context, observed, encodings, has_bias=has_bias)
    variance = np.mean([each.variance for each in inputs], 0)
    weights, corrections = [], []
    for layers in batch:
        users = observed if len(batch) == 1 else layers
        matrices = to_matrices(users[0], context.weight(users[0]))
        static: tuple[Floats, Rounded, _Restored] | None = None
        for variant, factors, floor in _variants(context, encodings, users, matrices, inputs[0]):
            feedback = None if variant.in_blocks and context.blocks_are_a_fallback else gptq
            uncancelled = feedback.residual if feedback else variance
            if variant.in_blocks:
                blocks = encodings[variant][users[0].source]
                rounded, restored = _in_blocks(context, users[0], variant, matrices, blocks, uncancelled, feedback)
            elif variant == DYNAMIC and static and np.array_equal(factors, static[0]):
                rounded, restored = replace(static[1], variant=variant), static[2]
            else:
                rounded, restored = _by_output(
                    context, users[0], variant, matrices, factors, floor, uncancelled, feedback
                )
                static = (factors, rounded, restored) if variant == STATIC else static
            weights.append(rounded)
            for layer, seen in zip(users, inputs, strict=True):
                encoding = encodings.get(variant, {}).get(layer.source)
                corrections.append(_correction(context, layer, variant, encoding, seen, uncancelled, restored))
    return weights, corrections


def _blind_variants(context: FitContext, encodings: Encodings, layer: Layer) -> Iterator[Rounded]:
    """Block-wise kernels need no ranges, so they can run a layer that the data never reached."""
    yield _round_blindly(context, layer)
    ways = {
        precision: by_variable[layer.source]
        for precision, by_variable in encodings.items()
        if precision.in_blocks and layer.reads in by_variable
    }
    if layer.kind == "table" and TABLE4 in context.precisions and has_blocks(layer):
        ways[TABLE4] = plain_blocks(width_of(layer))
    for precision, each in ways.items():
        matrix = np.moveaxis(context.weight(layer), layer.axis, 1)
        yield _in_blocks(context, layer, precision, matrix[None], each, np.square(each.factors)[None], None)[0]


def _round_blindly(context: FitContext, layer: Layer) -> Rounded:
    """Rounds to the nearest scale, for a weight whose inputs are not known."""
    weight = np.moveaxis(context.weight(layer), layer.axis, 0)
    integers, scales = np.empty(weight.shape, np.int8), np.empty(len(weight), np.float32)
    for part in _chunks(len(weight), weight[0].size):
        channels = weight[part].reshape(len(scales[part]), -1)
        scales[part] = np.maximum(np.abs(channels).max(1) / 127, SMALLEST_SCALE)
        integers[part] = round_nearest(channels / scales[part, None], "8-bit").reshape(integers[part].shape)
    stored = put_array(context.store, np.moveaxis(integers, 0, layer.axis))
    return Rounded(layer.weight, WEIGHTS, stored, scales, scales[:0])


def _variants(
    context: FitContext, encodings: Encodings, users: list[Layer], matrices: Floats, inputs: InputMoments
) -> Iterator[tuple[Precision, Floats, Floats]]:
    """Each version of the weight that may be needed, with its factors and the least scale of each output."""
    layer, least = users[0], np.full((len(matrices), 1, matrices.shape[2]), SMALLEST_SCALE)
    kernels = [precision for precision in context.precisions if layer.source in encodings.get(precision, {})]
    for precision in kernels:
        floors = [_bias_floor(context, encodings[precision], each, matrices) for each in users if each.kind == "conv"]
        yield precision, encodings[precision][layer.source].factors, np.max([least, *floors], 0)
    # Where time is short, float compute reads the block-wise weight, if there is one.
    if WEIGHTS in context.precisions or not kernels or (BLOCKS8 in context.precisions and BLOCKS8 not in kernels):
        yield WEIGHTS, _storage_factors(context, layer, matrices, inputs), least


def _bias_floor(context: FitContext, encodings: Mapping[int, Encoding], layer: Layer, matrices: Floats) -> Floats:
    """An integer Conv's bias is int32, in units of the input's scale times the weight's scale."""
    source = encodings[layer.source]
    bias = np.abs(bias_of(context.nodes[layer.node], layer.shape[0])[0])
    if layer.writes is not None and layer.writes in encodings:
        bias += np.abs(encodings[layer.writes].shifts)
    if source.has_shifts:
        bias += np.abs(per_row(layer, source.shifts)[:, None] @ matrices).reshape(-1)
    return (bias / np.float32(source.scale * LARGEST_INTEGER_BIAS)).reshape(len(matrices), 1, -1)


def _storage_factors(context: FitContext, layer: Layer, matrices: Floats, inputs: InputMoments) -> Floats:
    """With float inputs, factors need only suit the weights: finer scales for loud inputs and small weights."""
    # For a narrow layer, the factors would take as much space as the weights.
    if layer.groups > 1 or matrices[0].size < 16 * layer.shape[1 - layer.axis] or not context.options.channel_factors:
        return np.ones(1, np.float32)
    channels = row_channels(layer)[0]
    loudness, size = (
        np.bincount(channels, each[0]) for each in (inputs.variance, np.einsum("gkn,gkn->gk", matrices, matrices))
    )
    loudness, size = (each + each.mean() * 1e-3 + 1e-30 for each in (loudness, size))
    factors = (loudness / size) ** 0.25
    return np.asarray(factors / np.median(factors), np.float32)


@dataclass(frozen=True)
class _Restored:
    source: Floats
    factors: Floats
    """[groups, row]"""
    columns: Callable[[slice], Floats]
    """Some outputs of the rounded weight, with the factors in it. It is never held in float as a whole."""
    square_steps: Floats
    """For each row, summed over the outputs."""

    def times(self, vectors: Floats) -> Floats:
        """[groups, vector, row] by the rounded weight."""
        scaled, parts = vectors / self.factors[:, None], _chunks(self.source.shape[2], self.factors.size)
        return np.concatenate([scaled @ self.columns(part) for part in parts], 2)


def _in_blocks(
    context: FitContext,
    layer: Layer,
    variant: Precision,
    matrices: Floats,
    encoding: Encoding,
    variance: Floats,
    gptq: Gptq | None,
) -> tuple[Rounded, _Restored]:
    (width, outputs), factors = matrices.shape[1:], encoding.factors
    block, loudness = encoding.block, variance[0] / np.square(factors)
    levels = np.empty((outputs, math.ceil(width / block), block), np.uint8)
    scales, zero_points = np.empty((2, *levels.shape[:2], 1), np.float32)
    for part in _chunks(outputs, width):
        ideal = np.multiply(matrices[0, :, part], factors[:, None], order="C")
        levels[part], grid = round_blocks(ideal, variant, block, loudness, gptq, factors)
        scales[part], zero_points[part] = grid.scales, grid.zero_points
    store, bits = context.store, variant.bits
    rounded = Rounded(
        layer.weight,
        variant,
        put_array(store, pack(levels, bits)),
        factors[:0],
        _unless_plain(factors),
        block,
        put_array(store, scales),
        put_array(store, pack(zero_points[..., 0], bits)),
    )
    return rounded, _Restored(
        matrices,
        factors[None],
        lambda part: from_blocks((levels[part] - zero_points[part]) * scales[part], width).T[None],
        np.square(scales).sum((0, 2)).repeat(block)[None, :width],
    )


def _unless_plain(factors: Floats) -> Floats:
    return factors if (factors != 1).any() else factors[:0]


def _by_output(
    context: FitContext,
    layer: Layer,
    variant: Precision,
    matrices: Floats,
    by_channel: Floats,
    floor: Floats,
    variance: Floats,
    gptq: Gptq | None,
) -> tuple[Rounded, _Restored]:
    bound: Bound = "8-bit" if variant == WEIGHTS else context.bound(layer)
    factors = per_row(layer, by_channel)
    integers, scales = np.empty(matrices.shape, np.int8), floor.copy()
    for part in _chunks(matrices.shape[2], factors.size):
        ideal = np.multiply(matrices[:, :, part], factors[:, :, None], order="C")
        scales[:, :, part] = np.maximum(choose_scales(ideal, bound, variance / np.square(factors)), floor[:, :, part])
        ideal /= scales[:, :, part]
        rounded = round_nearest(ideal, bound) if gptq is None else round_gptq(ideal, bound, gptq, factors)
        integers[:, :, part] = rounded
    stored = put_array(context.store, from_matrices(layer, integers))
    return Rounded(layer.weight, variant, stored, scales.reshape(-1), _unless_plain(by_channel)), _Restored(
        matrices, factors, lambda part: integers[:, :, part] * scales[:, :, part], np.square(scales).sum(2)
    )


def _correction(
    context: FitContext,
    layer: Layer,
    variant: Precision,
    encoding: Encoding | None,
    inputs: InputMoments,
    uncancelled: Floats,
    weight: _Restored,
) -> BiasCorrection:
    zeros = np.zeros_like(inputs.mean)
    shifts = zeros if encoding is None else per_row(layer, encoding.shifts)
    mean, shift, rounding = weight.times(
        np.stack([inputs.mean, shifts, inputs.error_means.get(variant, zeros)], 1)
    ).swapaxes(0, 1)
    gain = np.float32(context.nodes[layer.node].attributes.get_float("alpha", 1.0))
    correcting = gain * context.options.bias_correction
    gains = np.einsum("gkn,gkn->gk", weight.source, weight.source)
    power = float(np.vdot(gains, inputs.variance)) + 1e-30
    weight_noise = (weight.square_steps * uncancelled / np.square(weight.factors)).sum() / 12
    return BiasCorrection(
        layer.name,
        variant,
        weight_bias=correcting * ((inputs.mean[:, None] @ weight.source)[:, 0] - mean).reshape(-1),
        shift_bias=gain * shift.reshape(-1),
        input_bias=correcting * rounding.reshape(-1),
        weight_noise=float(weight_noise) / power,
        input_noise=float(np.vdot(gains, inputs.error_variances.get(variant, zeros))) / power,
    )


def _chunks(count: int, size: int) -> list[slice]:
    """Even parts of `count` items of `size` elements each, small enough to copy."""
    each = math.ceil(count / math.ceil(count * size / CHUNK_ELEMENTS))
    return [slice(start, start + each) for start in range(0, count, each)]
