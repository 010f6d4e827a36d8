"""A job: everything that a run depends on, in one frozen value."""

import re
from pathlib import Path, PurePosixPath
from typing import Self

from pydantic import Field, field_validator, model_validator

from calibrant.config.execution import ExecutionOptions, TrackingOptions
from calibrant.config.gate import GateOptions
from calibrant.config.operations import RegistryOptions, ScheduleOptions, plain_name
from calibrant.config.passes import PassOptions
from calibrant.config.quantization import CalibrationOptions, FitOptions, LayerOptions, PrecisionSetting, SearchOptions
from calibrant.config.reading import ReadOptions, SplitOptions
from calibrant.config.section import Section
from calibrant.config.size import MaxSize
from calibrant.records import Destination

IN_MEMORY = "memory://"
"""Stands for a model or data that Python passed as an object."""
TELLS_NOTHING = {"", "model", "onnx"}


class Job(Section):
    """What to quantize, with which data, and for what."""

    name: str = Field(min_length=1, max_length=200)
    """The job's name in Prefect and MLflow. Default: the job file's name, else the model's."""
    model: tuple[str, ...] = Field(min_length=1)
    """The FP32 model: a file or a folder, on a disk, in a bucket, at `hf://` or `models:/`. A list quantizes each."""
    data: str = Field(min_length=1)
    """Samples to calibrate on: a file, a folder or a glob, on a disk or in a bucket; or `module:function`."""
    eval: str | None = Field(default=None, min_length=1)
    """Samples for the gate. Without them, a part of `data` is held out."""
    candidate: str | None = Field(default=None, min_length=1)
    """A quantized model to judge in place of making one, on all of `eval` or else of `data`: `calibrant check`."""
    target: tuple[str, ...] = Field(default=("ort-cpu",), min_length=1)
    """The runtime to write the model for. In a list, those with the same passes share the calibration."""
    precision: PrecisionSetting = "auto"
    """`auto` searches on this machine. The others are for other hardware, so speed is reported but not gated."""
    max_size: MaxSize | None = None
    """The most that the ONNX files may take: `90MB`, or a share of the source such as `0.2`. Allows 4-bit weights."""
    out: Destination | None = None
    """Where a passed model goes, on a disk or in a bucket. For several of them, use `{model}` or `{target}`."""
    home: Path
    """The folder of the store and of Prefect's and MLflow's state. Default: `CALIBRANT_HOME`, else `./artifacts`."""

    reading: ReadOptions = ReadOptions()
    split: SplitOptions = SplitOptions()
    passes: PassOptions = PassOptions()
    layers: LayerOptions = LayerOptions()
    calibration: CalibrationOptions = CalibrationOptions()
    fit: FitOptions = FitOptions()
    search: SearchOptions = SearchOptions()
    gate: GateOptions = GateOptions()
    execution: ExecutionOptions = ExecutionOptions()
    tracking: TrackingOptions = TrackingOptions()
    registry: RegistryOptions = RegistryOptions()
    schedule: ScheduleOptions = ScheduleOptions()

    @field_validator("model", "target")
    @classmethod
    def _once_each(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names))

    @model_validator(mode="after")
    def _one_way_to_choose(self) -> Self:
        if self.max_size is not None and self.precision != "auto" and not self.candidate:
            raise ValueError("`max_size` chooses each layer's precision, so leave `precision` out")
        return self

    @model_validator(mode="after")
    def _one_file_each(self) -> Self:
        for key, names in (("model", self.model), ("target", self.target)):
            if self.out and len(names) > 1 and f"{{{key}}}" not in str(self.out):
                raise ValueError(f"With several {key}s, `out` needs `{{{key}}}` in it, as in int8-{{{key}}}.onnx")
        return self

    @model_validator(mode="after")
    def _one_source_for_a_candidate(self) -> Self:
        if self.candidate and len(self.model) > 1:
            raise ValueError("A candidate is checked against one model, but the job names several")
        return self

    @model_validator(mode="after")
    def _spares_its_sources(self) -> Self:
        sources = {
            re.split("[/@]", uri.split(":", 1)[1].lstrip("/"))[0].casefold()
            for uri in self.model
            if uri.startswith("models:/")
        }
        for name in (self.registered_name(model, target) for model in self.model for target in self.target):
            if name and name.casefold() in sources:
                raise ValueError(
                    f"The result would be registered as {name!r}, its own source. Set another `registry.name`"
                )
        return self

    def registered_name(self, model: str, target: str) -> str | None:
        """With several models or targets, each has a registered model of its own."""
        if self.registry.name is None:
            return None
        parts = ((self.title_of(model), self.model), (target, self.target))
        return "-".join([self.registry.name, *(plain_name(part) for part, among in parts if among[1:])])

    def title_of(self, model: str) -> str:
        """A short name that tells this model from the job's others."""
        titles = [model_title(uri) for uri in self.model]
        index = self.model.index(model)
        return titles[index] if len(set(titles)) == len(titles) else f"{titles[index]}-{index + 1}"

    def out_of(self, model: str, target: str) -> Path | str | None:
        if self.out is None:
            return None
        return type(self.out)(str(self.out).replace("{model}", self.title_of(model)).replace("{target}", target))


def model_title(uri: str) -> str:
    """The last telling part of a model's address: `minilm` for `minilm/onnx/model.onnx`."""
    parts = PurePosixPath(uri.removesuffix(".onnx")).parts[1:]
    return next((part for part in reversed(parts) if part.lower() not in TELLS_NOTHING), "model")[:100]
