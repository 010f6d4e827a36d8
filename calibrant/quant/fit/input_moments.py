"""What the sampled inputs of a layer say about how to round its weight."""

from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Floats
from calibrant.quant.calibrate.statistics import read_sample
from calibrant.quant.fit.context import FitContext
from calibrant.quant.fit.rounding import Gptq, prepare_gptq
from calibrant.quant.fit.tails import token_weights
from calibrant.quant.spec.encoding import Encodings
from calibrant.quant.spec.matrices import group_samples, per_row, row_blocks
from calibrant.quant.spec.plan import Layer
from calibrant.quant.spec.precision import BLOCKS8, STATIC, Precision

# A covariance's cost grows with its square, so errors are passed on within blocks of rows.
GPTQ_ROWS = {"conv": 576, "dense": 1536}
MOST_GPTQ_ROWS = 8192
ERROR_POSITIONS = 1024


@dataclass(frozen=True)
class InputMoments:
    """What a layer multiplies by each row of its matrices: all [groups, row]."""

    mean: Floats
    variance: Floats
    error_means: dict[Precision, Floats]
    error_variances: dict[Precision, Floats]
    """Of the error that each encoding of the input makes."""


def study_inputs(
    context: FitContext, layers: list[Layer], encodings: Encodings, *, has_bias: bool
) -> tuple[list[InputMoments], Gptq | None]:
    """The layers share a weight. Without a bias to take the mean error, feedback must cancel that too."""
    inputs, samples = zip(*(_study(context, layer, encodings) for layer in layers), strict=True)
    blocks = row_blocks(layers[0], GPTQ_ROWS[layers[0].kind])
    if not context.options.error_feedback or blocks.shape[1] > MOST_GPTQ_ROWS:
        return list(inputs), None
    deviation = np.sqrt(inputs[0].variance)
    scales = np.broadcast_to(deviation.mean(1, keepdims=True) / 32 + 1e-12, deviation.shape)
    if encoding := encodings[STATIC].get(layers[0].source):
        scales = per_row(layers[0], encoding.channel_scales)
    elif encoding := encodings[BLOCKS8].get(layers[0].source):
        scales = encoding.factors[None] * ((deviation / encoding.factors).mean() / 32 + 1e-12)
    pooled = samples[0] if len(samples) == 1 else np.concatenate(samples, 1)
    return list(inputs), prepare_gptq(pooled, scales, blocks, None if has_bias else inputs[0].mean)


def _study(context: FitContext, layer: Layer, encodings: Encodings) -> tuple[InputMoments, Floats]:
    """Also gives the samples, centred and weighted."""
    stream = context.statistics.patches.get(layer.name) or context.statistics.variables[layer.source]
    values = group_samples(layer, read_sample(context.store, stream).values)
    weights = token_weights(values[0]) if layer.kind == "dense" else np.ones(values.shape[1], np.float32)
    some = slice(None, None, len(weights) // ERROR_POSITIONS | 1)
    shares = weights[some] / weights[some].sum()
    error_means, error_variances = {}, {}
    for precision, by_variable in encodings.items():
        if encoding := by_variable.get(layer.source):
            errors = encoding.errors(values[:, some], lambda figures: per_row(layer, figures)[:, None])
            error_means[precision] = shares @ errors
            error_variances[precision] = np.maximum(
                shares @ np.square(errors, out=errors) - error_means[precision] ** 2, 0
            )
    mean = weights @ values / np.float32(len(weights))
    values -= mean[:, None]
    if layer.kind == "dense":
        values *= np.sqrt(weights)[:, None]
    variance = np.einsum("gpk,gpk->gk", values, values) / np.float32(len(weights))
    return InputMoments(mean, variance, error_means, error_variances), values
