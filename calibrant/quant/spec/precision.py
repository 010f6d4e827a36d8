"""The precisions that a layer can have."""

from enum import Enum, StrEnum, auto
from typing import Self


class Input(Enum):
    """How a layer's input is held."""

    CALIBRATED = auto()
    """In 8 bits, under a scale from calibration."""
    PER_TOKEN = auto()
    """In 8 bits, under a scale that is found for each token at run time."""
    FLOAT = auto()


class Precision(StrEnum):
    """A weight format and how the input is held, from the fastest to the most accurate. It is stored by its name."""

    bits: int
    block: int
    """How many of an output's weights share a scale. 0 is all of them."""
    input: Input
    meaning: str

    STATIC = "static", 8, 0, Input.CALIBRATED, "INT8 weights and inputs, with scales from calibration"
    DYNAMIC = "dynamic", 8, 0, Input.PER_TOKEN, "INT8 weights and inputs, with the inputs' scales found at run time"
    WEIGHTS = "weights", 8, 0, Input.FLOAT, "INT8 weights, float compute"
    FLOAT = "float", 32, 0, Input.FLOAT, "not quantized"

    def __new__(cls, name: str, bits: int = 0, block: int = 0, held: Input = Input.FLOAT, meaning: str = "") -> Self:
        self = str.__new__(cls, name)
        self._value_, self.bits, self.block, self.input, self.meaning = name, bits, block, held, meaning
        return self

    @property
    def is_quantized(self) -> bool:
        return self.bits <= 8

    @property
    def is_integer(self) -> bool:
        """Whether the layer multiplies in integers."""
        return self.input is not Input.FLOAT


STATIC, DYNAMIC, WEIGHTS, FLOAT = Precision.STATIC, Precision.DYNAMIC, Precision.WEIGHTS, Precision.FLOAT
Precisions = dict[str, Precision]
"""By layer."""
