"""Targets, read from the tables in `conf/targets`."""

from importlib.resources import files
from json import dumps
from typing import Any, NamedTuple, Self

import yaml
from pydantic import Field, ValidationError, model_validator

from calibrant.config.section import Section
from calibrant.errors import InputError
from calibrant.runtime.protocol import RUNTIMES

_TABLES = files("calibrant.conf") / "targets"


class Spelling(NamedTuple):
    """What one way of writing integer layers can do. Its nodes come from its `Emitter`."""

    runtimes: tuple[str, ...]
    symmetric: tuple[bool, ...]
    precisions: tuple[str, ...]
    names_kernels: bool
    """Whether the graph names ONNX Runtime's kernels: their sums are known, and a Conv's result is 8-bit."""


SPELLINGS = {
    "operators": Spelling(("onnxruntime",), (False,), ("static", "dynamic", "blocks8", "weights"), names_kernels=True),
    "qdq": Spelling(tuple(RUNTIMES), (False, True), ("static", "weights"), names_kernels=False),
}


class Target(Section):
    """What one runtime wants of an INT8 graph."""

    name: str
    runtime: str
    """Where the emitted model is validated."""
    speed_gated: bool
    """Whether that runtime's speed is the deployed speed."""
    spelling: str
    """Integer operators, or float operators between QuantizeLinear and DequantizeLinear."""
    symmetric: bool
    """int8 activations with zero point 0, in place of uint8 with any zero point."""
    saturates: bool
    """Whether a kernel may add two products in 16 bits."""
    integer_chains: bool
    """Whether Conv outputs are quantized too, and stay so through Add, pooling and data movement."""
    skip_factors: bool
    """Whether a skip connection may carry per-channel factors."""
    precisions: tuple[str, ...] = Field(alias="rungs")
    integer_tables: bool = True
    """Whether a Gather may read INT8 rows. Otherwise it reads the whole table through a DequantizeLinear."""
    quantizes_early: bool = False
    """Whether a Q and DQ pair stands before the MaxPool, Resize or Concat that makes its value."""
    skips_passes: tuple[str, ...] = ()
    """Float passes whose result the runtime takes badly."""
    note: str = ""
    """What every report on this target must say."""

    @property
    def style(self) -> Spelling:
        return SPELLINGS[self.spelling]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.spelling not in SPELLINGS:
            raise ValueError(f"`spelling` must be {' or '.join(SPELLINGS)}, not {self.spelling}")
        for key, given, allowed in (
            ("runtime", [self.runtime], self.style.runtimes),
            ("symmetric", [self.symmetric], self.style.symmetric),
            ("integer_chains", [self.integer_chains], [self.style.names_kernels]),
            ("rungs", self.precisions, self.style.precisions),
        ):
            if wrong := [each for each in given if each not in allowed]:
                raise ValueError(f"with {self.spelling}, `{key}` is one of {dumps(allowed)}, not {dumps(wrong[0])}")
        if not {"static", "weights"} <= set(self.precisions):
            raise ValueError("`rungs` needs static and weights, where the search starts and ends")
        return self


def target_names() -> tuple[str, ...]:
    return tuple(sorted(table.name.removesuffix(".yaml") for table in _TABLES.iterdir()))


def _read_table(name: str) -> dict[str, Any]:
    if name not in target_names():
        raise InputError(f"There is no target {name!r}. Choose one of: {', '.join(target_names())}.")
    return dict(yaml.safe_load((_TABLES / f"{name}.yaml").read_text("utf-8")))


def load_target(name: str) -> Target:
    keys = _read_table(name)
    if like := keys.pop("like", None):
        keys = _read_table(like) | keys
    try:
        return Target(name=name, **keys)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
        raise InputError(f"The table of the target {name} cannot work: {cause}.") from error
