"""Settings of the gate: what is measured, and what a model must reach."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from calibrant.config.metrics import find_metric
from calibrant.config.section import Section

OutputKind = Literal["scores", "sigmoid", "values", "waveform", "exact", "ignore"]


class MetricOptions(Section):
    """The task metric."""

    name: str = "auto"
    """A built-in metric, `none`, or `module:function`. `auto` is accuracy when there are class labels."""
    output: str | None = None
    """The output that the metric reads, when the model has several that fit."""
    direction: Literal["higher", "lower"] | None = None
    """Whether a higher or a lower value of a `module:function` metric is better."""
    confidence: float = Field(default=0.95, ge=0.5, lt=1)
    """The coverage of the paired interval around the metric's loss."""

    @property
    def is_custom(self) -> bool:
        return ":" in self.name

    @model_validator(mode="before")
    @classmethod
    def _accept_a_name(cls, given: object) -> object:
        return {"name": given} if isinstance(given, str) else given

    @field_validator("name")
    @classmethod
    def _spell(cls, name: str) -> str:
        return find_metric(name)[0]

    @model_validator(mode="after")
    def _check_direction(self) -> Self:
        if self.is_custom and self.direction is None:
            raise ValueError(f"say which way {self.name} improves: set gate.metric.direction to higher or lower")
        return self


class OutputOptions(Section):
    """How the models' outputs are collected and read."""

    kinds: dict[str, OutputKind] = Field(default_factory=dict)
    """By output name: `scores` or `sigmoid` (KL divergence), `values` or `waveform` (SQNR), `exact` or `ignore`."""
    min_score: float = Field(default=0.25, gt=0, le=0.8)
    """The score from which a detector's box counts as found."""
    boxes: Literal["xyxy", "yxyx", "cxcywh"] | None = None
    """The order of the four numbers of a detector's box. By default its boxes tell, but they cannot show `yxyx`."""
    batch_size: int = Field(default=8, ge=1)
    """The most rows in one run while accuracy is measured. Large outputs get smaller batches."""
    disk_limit_mb: int = Field(default=2048, ge=1)
    """About the most disk space that the FP32 outputs of one split take. Beyond it, fewer rows are used."""


class TimingOptions(Section):
    """How speed is measured."""

    batch_size: int | None = Field(default=None, ge=1)
    """Rows in the timed batch: 8, or 1 for a generative model. Set it to what the model will serve."""
    threads: int = Field(default=0, ge=0, le=1024)
    """The runtime's threads. 0 is the runtime's default."""
    seconds: float | None = Field(default=None, gt=0, le=600)
    """How long to measure: 1.5, or less for a clear gain. A model that seems too slow is measured for longer."""


class GateOptions(Section):
    """What a model must reach to pass."""

    max_kl: float = Field(default=0.025, ge=0)
    """The highest mean KL divergence of class scores from FP32, in nats."""
    min_sqnr_db: float = Field(default=20.0, ge=-300, le=300)
    """The lowest signal-to-noise ratio of other float outputs."""
    min_worst_sqnr_db: float = Field(default=10.0, ge=-300, le=300)
    """The lowest signal-to-noise ratio on the worst twentieth of rows, against the mean signal power."""
    min_agreement: float = Field(default=0.99, ge=0, le=1)
    """The lowest share of integer and boolean elements that equal FP32's."""
    min_detection_agreement: float = Field(default=0.95, ge=0, le=1)
    """The lowest agreement of a detector's boxes with FP32's."""
    max_metric_loss: float = Field(default=0.01, ge=0)
    """The highest loss of the task metric, as a share of the FP32 score."""
    min_int8_share: float = Field(default=0.5, ge=0, le=1)
    """The lowest share of weights stored as INT8."""
    min_speedup: float = Field(default=1.0, ge=0)
    """The lowest speed-up over FP32, within measured noise. 0 turns the check off."""
    metric: MetricOptions = MetricOptions()
    outputs: OutputOptions = OutputOptions()
    timing: TimingOptions = TimingOptions()
