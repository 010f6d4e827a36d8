"""The plan: the layers that can be quantized, the variables to observe, and which of them share a scale."""

import math
from typing import Literal

from pydantic import Field

from calibrant.quant.spec.precision import Precisions
from calibrant.records import Record
from calibrant.store.documents import Document


class Window(Record):
    """The part of its input that a Conv reads for one output pixel."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    auto_pad: str

    @property
    def is_padded(self) -> bool:
        return any(self.pads) or (self.auto_pad.startswith("SAME") and max(self.kernel) > 1)

    @property
    def is_pointwise(self) -> bool:
        return max(self.kernel) == 1 and not self.is_padded


class Clamp(Record):
    """A Relu or Clip that an integer result's range can stand in for."""

    low: float
    high: float


class Layer(Record):
    """One use of a weight by one operator."""

    name: str
    node: str
    op: str
    origins: tuple[str, ...]
    kind: Literal["dense", "conv", "table", "stored"]
    """`dense` and `conv` have integer kernels. A `table` is read by rows; a `stored` weight is only kept in INT8."""
    weight: str
    slot: int
    """The weight's place among the node's inputs."""
    shape: tuple[int, ...]
    axis: int
    """The weight's axis of output channels, each of which has its own scale."""
    input: str
    output: str
    """The result after the bias and the clamp."""
    groups: int = 1
    window: Window | None = None
    clamp: Clamp | None = None
    has_bias: bool = True
    reads: int | None = None
    """The variable that an integer kernel reads."""
    writes: int | None = None
    """The variable that an integer Conv writes."""
    excluded: bool = False
    limit: str = ""
    """Why the layer has no integer kernel."""

    @property
    def source(self) -> int:
        """`reads`, of a layer that has a kernel."""
        assert self.reads is not None
        return self.reads


class Variable(Record):
    """A value that may be held in 8 bits. Everything refers to it by its place in the plan."""

    value: str
    axis: Literal[-1, 1]
    channels: int
    """1 where channels cannot be told apart, as across a Reshape."""
    spatial_axes: int = 0
    """How many axes follow the channel's."""
    matters: Clamp | None = None
    """Outside this range, the value's only reader gives the same result."""
    added_to: int | None = None
    """The variable to which its only reader adds it, before a Relu. Below what cancels that, it changes nothing."""
    free_factors: bool = False
    free_shifts: bool = False
    """Whether they fold into the value's producer, and so cost nothing at run time."""


class ChainOp[Key: (str, int)](Record):
    """An operator or a control-flow port that can run on 8-bit values: by their names, or as variables."""

    kind: str
    """Its rule's name."""
    node: str
    inputs: tuple[Key, ...]
    outputs: tuple[Key, ...]
    clamp: Clamp | None = None
    port: int = 0
    """Its place among the node's marked ports."""

    @property
    def values(self) -> tuple[Key, ...]:
        return self.inputs + self.outputs


class MultiplyCount(Record):
    """How to count a node's multiplications: the size of `value`, times `factor`, times one axis of `inner`."""

    name: str
    value: str
    factor: float = 1
    inner: str | None = None
    axis: int = -1


class Plan(Document):
    layers: tuple[Layer, ...]
    variables: tuple[Variable, ...]
    chain_ops: tuple[ChainOp[int], ...] = Field(alias="links")
    products: tuple[MultiplyCount, ...]
    other_weights: int
    """Elements of float matrices and filters that no layer can hold in INT8."""

    @property
    def skip_connections(self) -> list[ChainOp[int]]:
        return [op for op in self.chain_ops if op.kind == "add"]

    def users(self) -> dict[str, list[Layer]]:
        """The layers that may be quantized, by weight. The first of each decides how the weight is stored."""
        users: dict[str, list[Layer]] = {}
        for layer in sorted(self.layers, key=lambda layer: layer.reads is None):
            if not layer.excluded:
                users.setdefault(layer.weight, []).append(layer)
        return users

    def int8_share(self, precisions: Precisions) -> float:
        """The share of weights held in INT8 alone. One that any layer reads in float is stored in float too."""
        sizes = {layer.weight: math.prod(layer.shape) for layer in self.layers}
        floats = {layer.weight for layer in self.layers if not precisions[layer.name].is_quantized}
        return sum(size for name, size in sizes.items() if name not in floats) / (
            sum(sizes.values()) + self.other_weights
        )
