"""Settings of calibration, fitting and the search."""

from typing import Literal

from pydantic import Field

from calibrant.config.section import Section

PrecisionSetting = Literal["auto", "static", "dynamic", "blocks8", "weights"]
RangeMethod = Literal["auto", "minmax", "percentile", "mse", "entropy"]


class LayerOptions(Section):
    """Which layers may be quantized."""

    exclude: tuple[str, ...] = ()
    """Layers to leave in float, by node, output or weight name in the source model. `*` matches any text."""


class CalibrationOptions(Section):
    """How statistics are collected."""

    batch_size: int = Field(8, ge=1)
    """The most rows in one run of the model. Scales do not depend on it."""
    memory_limit_mb: int = Field(128, ge=1)
    """Batches shrink until their activations fit in this much memory."""
    sampled_positions: int = Field(4096, ge=64)
    """Tokens or pixels kept per variable, for choosing ranges and for error-feedback rounding."""
    noisy_share: float = Field(0.04, ge=0, le=1)
    """Noisy copies of colour photos to calibrate on as well, as a share of the rows."""


class FitOptions(Section):
    """How statistics become scales and integer weights."""

    ranges: RangeMethod = "auto"
    """How a variable's range is chosen. `auto` minimizes the error on rows that the range did not come from."""
    percentile: float = Field(99.99, gt=50, le=100)
    """The share of values, in percent, that `ranges: percentile` keeps on each side."""
    channel_factors: bool = True
    """Give each activation channel its own step, folded into the weights."""
    channel_shifts: bool = True
    """Centre each activation channel in the integer range, folded into the bias."""
    pair_bound: bool = True
    """Avoid 16-bit saturation by bounding pairs of weights. When off, weights have 7 bits."""
    bias_correction: bool = True
    """Cancel the mean error that rounding the weights leaves in each output channel."""
    error_feedback: bool = True
    """Round weights one input channel at a time, passing each error on to correlated channels."""


class SearchOptions(Section):
    """How each layer's precision is chosen."""

    speed_slack: float = Field(0.05, ge=0)
    """The share of the fastest plan's time that may be spent on accuracy."""
    float_share: float = Field(0.04, ge=0, le=0.5)
    """The share of weights that may stay in float for accuracy, beyond what the gate demands."""
    error_price: float = Field(5.0, gt=0, le=1e6)
    """For a generative model: each 1% of the gate's limit on KL must save this many percent of the time."""
    margin: float = Field(0.7, gt=0, le=1)
    """A plan is accepted when its error is at most this share of what the gate allows."""
