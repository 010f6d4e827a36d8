"""What a pass is: a rewrite that keeps the model's outputs, and what it assumes and upsets."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

    from calibrant.store.objects import Store


class Fact(StrEnum):
    """Something that is true of a graph at a point in the list of passes."""

    INLINED = "no local functions"
    OPSET = "opset 17 or later"
    INITIALIZERS = "constants as initializers"
    FLOAT32 = "FP32 arithmetic"
    NAMES = "a name on every node"
    FOLDED = "folded constants"
    SHAPES = "inferred shapes"
    AGNOSTIC = "marks on format-agnostic ports"


Rewrite = Callable[["ir.Model", "Store"], None]


@dataclass(frozen=True)
class Pass:
    """A rewrite of the model in place. The runner loads, checks and stores.

    The store is for a pass that makes many weights: `stored_constant` takes each out of memory at once.
    """

    rewrite: Rewrite | str
    """The function, or `module:function`, so that listing the passes imports none of them."""
    needs: tuple[Fact, ...] = ()
    gives: tuple[Fact, ...] = ()
    breaks: tuple[Fact, ...] = ()
    version: str = ""
    """For a pass from another package: change it when the rewrite changes, so that old results are not reused."""
