"""What the sampled inputs of a layer say about how to round its weight."""

from dataclasses import dataclass

import numpy as np

from calibrant.calibrate.profile import token_weights
from calibrant.calibrate.statistics import read_sample
from calibrant.quantization.encoding import Encodings
from calibrant.quantization.materials import Materials
from calibrant.quantization.matrices import group_samples, per_row, row_blocks
from calibrant.quantization.plan import Layer, Rung
from calibrant.quantization.rounding import Feedback, Floats, plan_feedback

# A covariance's cost grows with its square, so errors are passed on within blocks of rows.
FEEDBACK_ROWS = {"conv": 576, "dense": 1536}
MOST_FEEDBACK_ROWS = 8192
ERROR_POSITIONS = 1024


@dataclass(frozen=True)
class Inputs:
    """What a layer multiplies by each row of its matrices: all [groups, row]."""

    mean: Floats
    variance: Floats
    error_means: dict[Rung, Floats]
    error_variances: dict[Rung, Floats]
    """Of the error that each encoding of the input makes."""


def study_inputs(
    materials: Materials, layers: list[Layer], encodings: Encodings, *, has_bias: bool
) -> tuple[list[Inputs], Feedback | None]:
    """The layers share a weight. Without a bias to take the mean error, feedback must cancel that too."""
    inputs, samples = zip(*(_study(materials, layer, encodings) for layer in layers), strict=True)
    blocks = row_blocks(layers[0], FEEDBACK_ROWS[layers[0].kind])
    if not materials.options.error_feedback or blocks.shape[1] > MOST_FEEDBACK_ROWS:
        return list(inputs), None
    deviation = np.sqrt(inputs[0].variance)
    steps = np.broadcast_to(deviation.mean(1, keepdims=True) / 32 + 1e-12, deviation.shape)
    if encoding := encodings["static"].get(layers[0].source):
        steps = per_row(layers[0], encoding.steps)
    pooled = samples[0] if len(samples) == 1 else np.concatenate(samples, 1)
    return list(inputs), plan_feedback(pooled, steps, blocks, None if has_bias else inputs[0].mean)


def _study(materials: Materials, layer: Layer, encodings: Encodings) -> tuple[Inputs, Floats]:
    """Also gives the samples, centred and weighted."""
    stream = materials.statistics.patches.get(layer.name) or materials.statistics.variables[layer.source]
    values = group_samples(layer, read_sample(materials.store, stream).values)
    weights = token_weights(values[0]) if layer.kind == "dense" else np.ones(values.shape[1], np.float32)
    some = slice(None, None, len(weights) // ERROR_POSITIONS | 1)
    shares = weights[some] / weights[some].sum()
    error_means, error_variances = {}, {}
    for rung, by_variable in encodings.items():
        if encoding := by_variable.get(layer.source):
            errors = encoding.errors(values[:, some], lambda figures: per_row(layer, figures)[:, None])
            error_means[rung] = shares @ errors
            error_variances[rung] = np.maximum(shares @ np.square(errors, out=errors) - error_means[rung] ** 2, 0)
    mean = weights @ values / np.float32(len(weights))
    values -= mean[:, None]
    if layer.kind == "dense":
        values *= np.sqrt(weights)[:, None]
    variance = np.einsum("gpk,gpk->gk", values, values) / np.float32(len(weights))
    return Inputs(mean, variance, error_means, error_variances), values
