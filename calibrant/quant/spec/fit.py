"""The fit: each variable's encoding, each weight in INT8, and what they add to the biases."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from calibrant.arrays import Floats
from calibrant.quant.spec.encoding import Encoding, Encodings, get_encodings, put_encodings
from calibrant.quant.spec.plan import Plan
from calibrant.quant.spec.precision import BLOCKS4, BLOCKS8, DYNAMIC, STATIC, Precision
from calibrant.records import Ref
from calibrant.store.documents import Document, get_table, put_table
from calibrant.store.objects import Store

# Where the store's format names a column otherwise.
COLUMNS = {"scales": "steps"}


class Fit(Document):
    scales: Ref
    """Parquet, one row for each observed variable: see `encoding.SCHEMA`."""
    dynamic_scales: Ref
    """The same, for the inputs of dense layers with a scale for each token."""
    block_scales: Ref | None = None
    """The same, for those of block-wise layers."""
    weights: Ref
    """Parquet of `Rounded`."""
    corrections: Ref = Field(alias="effects")
    """Parquet of `BiasCorrection`."""
    integers: tuple[Ref, ...]
    """The files that `weights` names."""


@dataclass(frozen=True)
class Rounded:
    """weight = integers * scales / factors, with a scale for each output and a factor for each input channel."""

    weight: str
    variant: Precision
    """What it was rounded for. For an integer kernel it has its input's factors, and cannot saturate."""
    integers: Ref
    """INT8, in the source's layout. Or block-wise: see `blocks.py`."""
    scales: Floats
    """Empty if it is block-wise."""
    factors: Floats
    """Empty if there are none."""
    block: int = 0
    block_scales: Ref | None = None
    zero_points: Ref | None = None

    @property
    def files(self) -> list[Ref]:
        return [each for each in (self.integers, self.block_scales, self.zero_points) if each]


@dataclass(frozen=True)
class BiasCorrection:
    """What rounding does to one dense or Conv layer."""

    layer: str
    variant: Precision
    weight_bias: Floats
    shift_bias: Floats
    input_bias: Floats
    """Each cancels the mean error that its cause leaves in the output."""
    weight_noise: float
    input_noise: float
    """Predicted, as shares of the output's variance."""

    def bias(self, precision: Precision) -> Floats:
        return self.weight_bias + precision.is_integer * self.shift_bias + (precision == self.variant) * self.input_bias


@dataclass(frozen=True)
class Fitted:
    """A fit, read into memory."""

    encodings: dict[int, Encoding]
    dynamic: dict[int, Encoding]
    blocks: dict[int, Encoding]
    weights: dict[tuple[str, Precision], Rounded]
    corrections: dict[tuple[str, Precision], BiasCorrection]

    @classmethod
    def get(cls, store: Store, ref: Ref) -> Fitted:
        fit = Fit.get(store, ref)
        return cls(
            get_encodings(store, fit.scales),
            get_encodings(store, fit.dynamic_scales),
            get_encodings(store, fit.block_scales) if fit.block_scales else {},
            {(row["weight"], row["variant"]): Rounded(**row) for row in _rows(store, fit.weights)},
            {(row["layer"], row["variant"]): BiasCorrection(**row) for row in _rows(store, fit.corrections)},
        )

    def encoding(self, variable: int, precision: Precision) -> Encoding:
        return {STATIC: self.encodings, DYNAMIC: self.dynamic, BLOCKS8: self.blocks, BLOCKS4: self.blocks}[precision][
            variable
        ]


def put_fit(
    store: Store, plan: Plan, encodings: Encodings, weights: list[Rounded], corrections: list[BiasCorrection]
) -> Ref:
    return Fit(
        scales=put_encodings(store, plan, encodings[STATIC]),
        dynamic_scales=put_encodings(store, plan, encodings[DYNAMIC]),
        block_scales=put_encodings(store, plan, encodings[BLOCKS8]),
        weights=_put_rows(store, Rounded, weights),
        corrections=_put_rows(store, BiasCorrection, corrections),
        integers=tuple(dict.fromkeys(file for each in weights for file in each.files)),
    ).put(store)


def _put_rows(store: Store, kind: type, rows: list[Any]) -> Ref:
    return put_table(
        store,
        pa.table(
            {COLUMNS.get(field.name, field.name): [getattr(row, field.name) for row in rows] for field in fields(kind)}
        ),
    )


def _rows(store: Store, ref: Ref) -> Iterable[dict[str, Any]]:
    fields_by_column = {column: name for name, column in COLUMNS.items()}
    for row in get_table(store, ref).to_pylist():
        row["variant"] = Precision(row["variant"])
        row = {fields_by_column.get(name, name): cell for name, cell in row.items()}
        yield {name: np.array(cell, np.float32) if isinstance(cell, list) else cell for name, cell in row.items()}
