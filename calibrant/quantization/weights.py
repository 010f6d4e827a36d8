"""Fits weights to INT8, and works out what that does to the layers that use them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calibrant.calibrate.statistics import read_sample
from calibrant.config.quantization import Precision
from calibrant.quantization.encoding import TOP, Encoding
from calibrant.quantization.fit import Effect, Rounded, Variant
from calibrant.quantization.layers import bias_of
from calibrant.quantization.materials import Materials
from calibrant.quantization.matrices import from_matrices, group_samples, per_row, row_blocks, row_channels, to_matrices
from calibrant.quantization.plan import Layer
from calibrant.quantization.rounding import (
    Bound,
    Feedback,
    Floats,
    choose_steps,
    plan_feedback,
    round_nearest,
    round_with_feedback,
)
from calibrant.store.graphs import put_array

CHUNK_ELEMENTS = 1 << 22
# A covariance's cost grows with its square, so errors are passed on within blocks of rows.
FEEDBACK_ROWS = {"conv": 576, "dense": 1536}
MOST_FEEDBACK_ROWS = 8192
SMALLEST_STEP = np.float32(1e-24)
# A quarter of int32, which leaves room for the products and for bias correction.
LARGEST_INTEGER_BIAS = 2.0**29


@dataclass(frozen=True)
class Inputs:
    """What a layer multiplies by each row of its matrices: all [groups, row]."""

    mean: Floats
    variance: Floats
    rounding_mean: Floats
    rounding_variance: Floats
    """Of the error that the input's static encoding makes."""


def fit_weights(
    materials: Materials, encodings: Mapping[int, Encoding], precision: Precision, batch: list[list[Layer]]
) -> tuple[list[Rounded], list[Effect]]:
    """`batch` has the users of each weight. Several weights come together only if they have one and the same input."""
    observed = [layer for layer in batch[0] if layer.reads in materials.statistics.variables]
    if not observed:
        return [_round_blindly(materials, layers[0]) for layers in batch], []
    encoded = [encodings.get(layer.reads if layer.reads is not None else -1) for layer in observed]
    inputs, feedback = _study(materials, observed, encoded, all(layer.has_bias for each in batch for layer in each))
    weights, effects = [], []
    for layers in batch:
        users = observed if len(batch) == 1 else layers
        matrices = to_matrices(users[0], materials.weight(users[0]))
        for variant, factors, floor in _variants(materials, encodings, precision, users, matrices, inputs[0]):
            bound: Bound = materials.bound(users[0]) if variant == "kernel" else "8-bit"
            rows = per_row(users[0], factors)
            variance = np.mean([each.variance for each in inputs], 0) if feedback is None else feedback.residual
            integers, steps = _round(matrices, rows, bound, floor, variance, feedback)
            stored = put_array(materials.store, from_matrices(users[0], integers))
            kept = factors if (factors != 1).any() else factors[:0]
            weights.append(Rounded(users[0].weight, variant, stored, steps.reshape(-1), kept))
            for layer, encoding, seen in zip(users, encoded, inputs, strict=True):
                restored = _Restored(matrices, integers, steps, rows)
                effects.append(_effect(materials, layer, variant, encoding, seen, variance, restored))
    return weights, effects


def _round_blindly(materials: Materials, layer: Layer) -> Rounded:
    """Rounds to the nearest step, for a weight whose inputs are not known."""
    weight = np.moveaxis(materials.weight(layer), layer.axis, 0)
    integers, steps = np.empty(weight.shape, np.int8), np.empty(len(weight), np.float32)
    for part in _chunks(len(weight), weight[0].size):
        channels = weight[part].reshape(len(steps[part]), -1)
        steps[part] = np.maximum(np.abs(channels).max(1) / 127, SMALLEST_STEP)
        integers[part] = round_nearest(channels / steps[part, None], "8-bit").reshape(integers[part].shape)
    stored = put_array(materials.store, np.moveaxis(integers, 0, layer.axis))
    return Rounded(layer.weight, "storage", stored, steps, steps[:0])


def _study(
    materials: Materials, layers: list[Layer], encodings: list[Encoding | None], centred: bool
) -> tuple[list[Inputs], Feedback | None]:
    """Without a bias to take the mean error, feedback must cancel that too."""
    inputs, samples = [], []
    for layer, encoding in zip(layers, encodings, strict=True):
        streams = materials.statistics
        stream = streams.patches.get(layer.name) or streams.variables[layer.reads or 0]
        values = group_samples(layer, read_sample(materials.store, stream).values)
        errors = np.zeros_like(values[:, :1]) if encoding is None else _rounding_errors(layer, encoding, values)
        mean = values.mean(1)
        values -= mean[:, None]
        variance = np.einsum("gpk,gpk->gk", values, values) / values.shape[1]
        inputs.append(Inputs(mean, variance, errors.mean(1), errors.var(1)))
        samples.append(values)
    blocks = row_blocks(layers[0], FEEDBACK_ROWS[layers[0].kind])
    if not materials.options.error_feedback or blocks.shape[1] > MOST_FEEDBACK_ROWS:
        return inputs, None
    deviation = np.sqrt(inputs[0].variance)
    typical = np.broadcast_to(deviation.mean(1, keepdims=True) / 32 + 1e-12, deviation.shape)
    steps = typical if encodings[0] is None else per_row(layers[0], encodings[0].steps)
    pooled = samples[0] if len(samples) == 1 else np.concatenate(samples, 1)
    return inputs, plan_feedback(pooled, steps, blocks, None if centred else inputs[0].mean)


def _rounding_errors(layer: Layer, encoding: Encoding, values: Floats) -> Floats:
    steps, shifts = (per_row(layer, each)[:, None] for each in (encoding.steps, encoding.shifts))
    ideal = (values[:, :: values.shape[1] // 1024 | 1] - shifts) / steps
    ideal -= np.clip(np.rint(ideal), -encoding.zero_point, TOP - encoding.zero_point)
    ideal *= steps
    return ideal


def _variants(
    materials: Materials,
    encodings: Mapping[int, Encoding],
    precision: Precision,
    users: list[Layer],
    matrices: Floats,
    inputs: Inputs,
) -> Iterator[tuple[Variant, Floats, Floats]]:
    """Each version of the weight that may be needed, with its factors and the least step of each output."""
    layer, least = users[0], np.full((len(matrices), 1, matrices.shape[2]), SMALLEST_STEP)
    has_kernel = precision != "weights" and (precision != "dynamic" or layer.kind == "dense")
    if has_kernel:
        floors = [_bias_floor(materials, encodings, each, matrices) for each in users if each.kind == "conv"]
        yield "kernel", encodings[layer.reads or 0].factors, np.max([least, *floors], 0)
    if precision == "auto" or not has_kernel:
        yield "storage", _storage_factors(materials, layer, matrices, inputs), least


def _bias_floor(materials: Materials, encodings: Mapping[int, Encoding], layer: Layer, matrices: Floats) -> Floats:
    """An integer Conv's bias is int32, in units of the input's scale times the weight's step."""
    source = encodings[layer.reads or 0]
    bias = np.abs(bias_of(materials.nodes[layer.node], layer.shape[0])[0])
    if layer.writes in encodings:
        bias += np.abs(encodings[layer.writes].shifts)
    if source.has_shifts:
        bias += np.abs(per_row(layer, source.shifts)[:, None] @ matrices).reshape(-1)
    return (bias / np.float32(source.scale * LARGEST_INTEGER_BIAS)).reshape(len(matrices), 1, -1)


def _storage_factors(materials: Materials, layer: Layer, matrices: Floats, inputs: Inputs) -> Floats:
    """With float inputs, factors need only suit the weights: finer steps for loud inputs and small weights."""
    # For a narrow layer, the factors would take as much space as the weights.
    if layer.groups > 1 or matrices[0].size < 16 * layer.shape[1 - layer.axis] or not materials.options.channel_factors:
        return np.ones(1, np.float32)
    channels = row_channels(layer)[0]
    loudness, size = (
        np.bincount(channels, each[0]) for each in (inputs.variance, np.einsum("gkn,gkn->gk", matrices, matrices))
    )
    loudness, size = (each + each.mean() * 1e-3 + 1e-30 for each in (loudness, size))
    factors = (loudness / size) ** 0.25
    return np.asarray(factors / np.median(factors), np.float32)


def _round(
    matrices: Floats, factors: Floats, bound: Bound, floor: Floats, variance: Floats, feedback: Feedback | None
) -> tuple[NDArray[np.int8], Floats]:
    integers, steps = np.empty(matrices.shape, np.int8), floor.copy()
    for part in _chunks(matrices.shape[2], factors.size):
        ideal = np.multiply(matrices[:, :, part], factors[:, :, None], order="C")
        steps[:, :, part] = np.maximum(choose_steps(ideal, bound, variance / np.square(factors)), floor[:, :, part])
        ideal /= steps[:, :, part]
        rounded = (
            round_nearest(ideal, bound) if feedback is None else round_with_feedback(ideal, bound, feedback, factors)
        )
        integers[:, :, part] = rounded
    return integers, steps


@dataclass(frozen=True)
class _Restored:
    source: Floats
    integers: NDArray[np.int8]
    steps: Floats
    factors: Floats

    def times(self, vectors: Floats) -> Floats:
        """[groups, vector, row] by the rounded weight, which is never held in float as a whole."""
        parts = _chunks(self.integers.shape[2], self.factors.size)
        scaled = vectors / self.factors[:, None]
        return np.concatenate([scaled @ self.integers[:, :, part].astype(np.float32) for part in parts], 2) * self.steps


def _effect(
    materials: Materials,
    layer: Layer,
    variant: Variant,
    encoding: Encoding | None,
    inputs: Inputs,
    uncancelled: Floats,
    weight: _Restored,
) -> Effect:
    shifts = np.zeros_like(inputs.mean) if encoding is None else per_row(layer, encoding.shifts)
    mean, shift, rounding = weight.times(np.stack([inputs.mean, shifts, inputs.rounding_mean], 1)).swapaxes(0, 1)
    gain = np.float32(materials.nodes[layer.node].attributes.get_float("alpha", 1.0))
    correcting = gain * materials.options.bias_correction
    gains = np.einsum("gkn,gkn->gk", weight.source, weight.source)
    power = float(np.vdot(gains, inputs.variance)) + 1e-30
    weight_noise = np.square(weight.steps).sum((1, 2)) @ (uncancelled / np.square(weight.factors)).sum(1) / 12
    return Effect(
        layer.name,
        variant,
        weight_bias=correcting * ((inputs.mean[:, None] @ weight.source)[:, 0] - mean).reshape(-1),
        shift_bias=gain * shift.reshape(-1),
        input_bias=correcting * rounding.reshape(-1),
        weight_noise=float(weight_noise) / power,
        input_noise=float(np.vdot(gains, inputs.rounding_variance)) / power,
    )


def _chunks(count: int, size: int) -> list[slice]:
    """Even parts of `count` items of `size` elements each, small enough to copy."""
    each = math.ceil(count / math.ceil(count * size / CHUNK_ELEMENTS))
    return [slice(start, start + each) for start in range(0, count, each)]
