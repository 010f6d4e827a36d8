"""How a variable is held in 8 bits, and the scale table that stores this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from calibrant.arrays import Floats
from calibrant.quant.spec.blocks import from_blocks, in_blocks
from calibrant.quant.spec.plan import Plan, Variable
from calibrant.quant.spec.precision import Precision
from calibrant.records import Ref
from calibrant.store.documents import get_table, put_table
from calibrant.store.objects import Store

TOP = 255
MIDDLE = 128


class Scales(NamedTuple):
    """As operands of QuantizeLinear. The zero point is always written: it gives the integers' type."""

    scale: np.float32
    zero_point: np.integer[Any]


@dataclass(frozen=True)
class Encoding:
    """value = (q - zero_point) * scale * factors + shifts, for q from 0 to 255, with a factor and shift per channel."""

    scale: float
    zero_point: int
    factors: Floats
    shifts: Floats
    sides: int = 0
    """For a dynamic encoding, 1 if a token's highest value sets its scale, and 2 if its lowest does too.

    `scale` is then the least that a token gets.
    """
    block: int = 0
    """If not 0, the kernel finds a scale for each block of this many channels of each token."""

    @property
    def channel_scales(self) -> Floats:
        return self.factors * np.float32(self.scale)

    @property
    def limits(self) -> tuple[Floats, Floats]:
        """Each channel's clip points."""
        return self.shifts - self.zero_point * self.channel_scales, self.shifts + (
            TOP - self.zero_point
        ) * self.channel_scales

    @property
    def has_factors(self) -> bool:
        return bool((self.factors != 1).any())

    @property
    def has_shifts(self) -> bool:
        return bool(self.shifts.any())

    def scales(self, *, signed: bool = False) -> Scales:
        zero_point = np.int8(self.zero_point - MIDDLE) if signed else np.uint8(self.zero_point)
        return Scales(np.float32(self.scale), zero_point)

    def operators(self, variable: Variable) -> int:
        """How many operators its factors and shifts take at run time: those that do not fold away."""
        return (self.has_factors and not variable.free_factors) + (self.has_shifts and not variable.free_shifts)

    def errors(self, values: Floats, spread: Callable[[Floats], Floats] = np.asarray) -> Floats:
        """The values less what they are held as. `spread` shapes a figure for each channel like the values."""
        scales = spread(self.channel_scales)
        ideal = (values - spread(self.shifts)) / scales
        if self.block:
            steps = np.abs(in_blocks(ideal, self.block)).max(-1, keepdims=True) / (MIDDLE - 1) + np.float32(1e-30)
            growth = from_blocks(steps.repeat(self.block, -1), ideal.shape[-1])
            ideal, scales = ideal / growth, scales * growth
        elif self.sides:
            growth = np.maximum(ideal.max(-1, keepdims=True) / (TOP - self.zero_point), 1)
            if self.sides == 2:
                growth = np.maximum(growth, ideal.min(-1, keepdims=True) / -self.zero_point)
            ideal, scales = ideal / growth, scales * growth
        ideal -= np.clip(np.rint(ideal), -self.zero_point, TOP - self.zero_point)
        ideal *= scales
        return ideal


Encodings = dict[Precision, dict[int, Encoding]]
"""Those of each integer precision, by variable."""

SCHEMA = pa.schema(
    {
        "index": pa.int32(),
        "variable": pa.string(),
        "scale": pa.float32(),
        "zero_point": pa.uint8(),
        "sides": pa.uint8(),
        "block": pa.int32(),
        "clip_low": pa.float32(),
        "clip_high": pa.float32(),
        "factors": pa.list_(pa.float32()),
        "shifts": pa.list_(pa.float32()),
    }
)


def put_encodings(store: Store, plan: Plan, encodings: Mapping[int, Encoding]) -> Ref:
    rows = [
        vars(encoding)
        | {
            "index": index,
            "variable": plan.variables[index].value,
            "clip_low": encoding.limits[0].min(),
            "clip_high": encoding.limits[1].max(),
        }
        for index, encoding in sorted(encodings.items())
    ]
    return put_table(store, pa.Table.from_pylist(rows, SCHEMA))


def get_encodings(store: Store, ref: Ref) -> dict[int, Encoding]:
    return {
        row["index"]: Encoding(
            row["scale"],
            row["zero_point"],
            _floats(row["factors"]),
            _floats(row["shifts"]),
            row["sides"],
            row.get("block", 0),
        )
        for row in get_table(store, ref).to_pylist()
    }


def _floats(cell: list[float]) -> Floats:
    return np.array(cell, np.float32)
