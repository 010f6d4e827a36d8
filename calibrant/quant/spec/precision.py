"""The precisions that a layer can have."""

from enum import Enum, StrEnum, auto
from typing import Self


class Input(Enum):
    """How a layer's input is held."""

    CALIBRATED = auto()
    """In 8 bits, under a scale from calibration."""
    PER_TOKEN = auto()
    """In 8 bits, under a scale that is found for each token at run time."""
    PER_BLOCK = auto()
    """In float, until the kernel takes each block of each token to 8 bits."""
    FLOAT = auto()


class Precision(StrEnum):
    """A weight format and how the input is held, from the fastest to the most accurate. It is stored by its name."""

    bits: int
    in_blocks: bool
    """Whether each block of an output's weights has a scale of its own."""
    input: Input
    meaning: str

    STATIC = "static", 8, False, Input.CALIBRATED, "INT8 weights and inputs, with scales from calibration"
    DYNAMIC = "dynamic", 8, False, Input.PER_TOKEN, "INT8 weights and inputs, with the inputs' scales found at run time"
    BLOCKS4 = "blocks4", 4, True, Input.PER_BLOCK, "4-bit weights and INT8 inputs, with a scale for each block"
    BLOCKS8 = "blocks8", 8, True, Input.PER_BLOCK, "INT8 weights and inputs, with a scale for each block"
    TABLE4 = "table4", 4, True, Input.FLOAT, "a table in 4 bits, with a scale for each block"
    WEIGHTS = "weights", 8, False, Input.FLOAT, "INT8 weights, float compute"
    FLOAT = "float", 32, False, Input.FLOAT, "not quantized"

    def __new__(
        cls, name: str, bits: int = 0, blocks: bool = False, held: Input = Input.FLOAT, meaning: str = ""
    ) -> Self:
        self = str.__new__(cls, name)
        self._value_, self.bits, self.in_blocks, self.input, self.meaning = name, bits, blocks, held, meaning
        return self

    @property
    def is_quantized(self) -> bool:
        return self.bits <= 8

    @property
    def is_integer(self) -> bool:
        """Whether the layer multiplies in integers."""
        return self.input is not Input.FLOAT


STATIC, DYNAMIC, WEIGHTS, FLOAT = Precision.STATIC, Precision.DYNAMIC, Precision.WEIGHTS, Precision.FLOAT
BLOCKS8, BLOCKS4, TABLE4 = Precision.BLOCKS8, Precision.BLOCKS4, Precision.TABLE4
Precisions = dict[str, Precision]
"""By layer."""
