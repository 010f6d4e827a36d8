"""The precisions that a layer can have."""

from typing import Literal

Precision = Literal["static", "dynamic", "weights", "float"]
LADDER: tuple[Precision, ...] = ("static", "dynamic", "weights", "float")
INTEGER_PRECISIONS = ("static", "dynamic")
