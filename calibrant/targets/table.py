"""Targets, read from the tables in `conf/targets`."""

from importlib.resources import files
from typing import Literal

import yaml
from pydantic import Field

from calibrant.config.section import Section
from calibrant.errors import InputError

_TABLES = files("calibrant.conf") / "targets"


class Target(Section):
    """What one runtime wants of an INT8 graph."""

    name: str
    runtime: Literal["onnxruntime", "openvino"]
    """Where the emitted model is validated."""
    speed_gated: bool
    """Whether that runtime's speed is the deployed speed."""
    spelling: Literal["operators", "qdq"]
    """Integer operators, or float operators between QuantizeLinear and DequantizeLinear."""
    symmetric: bool
    """int8 activations with zero point 0, in place of uint8 with any zero point."""
    saturates: bool
    """Whether a kernel may add two products in 16 bits."""
    integer_chains: bool
    """Whether Conv outputs are quantized too, and stay so through Add, pooling and data movement."""
    skip_factors: bool
    """Whether a skip connection may carry per-channel factors."""
    precisions: tuple[Literal["static", "dynamic", "weights"], ...] = Field(alias="rungs")
    integer_tables: bool = True
    """Whether a Gather may read INT8 rows. Otherwise it reads the whole table through a DequantizeLinear."""
    skips_passes: tuple[str, ...] = ()
    """Float passes whose result the runtime takes badly. A job leaves out those of all its targets."""
    note: str = ""
    """What every report on this target must say."""


def target_names() -> tuple[str, ...]:
    return tuple(sorted(table.name.removesuffix(".yaml") for table in _TABLES.iterdir()))


def load_target(name: str) -> Target:
    if name not in target_names():
        raise InputError(f"There is no target {name!r}. Choose one of: {', '.join(target_names())}.")
    return Target(name=name, **yaml.safe_load((_TABLES / f"{name}.yaml").read_text("utf-8")))
