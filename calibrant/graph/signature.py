"""A model's inputs and outputs, as data and runtimes see them."""

from operator import not_

import onnx_ir as ir
from pydantic import Field

from calibrant.graph.parts import Part, parts_of
from calibrant.graph.shapes.dims import dimension_of
from calibrant.records import Record
from calibrant.store.documents import Document

DeclaredShape = tuple[int | str | None, ...]


class Port(Record):
    """One input or output."""

    name: str
    dtype: str
    """A NumPy type's name (`object` for strings), or `sequence` or `optional` where the port is no tensor."""
    shape: DeclaredShape | None
    """A size, a name or None for each axis; only a size is fixed. None when even the rank is unknown."""
    imputed: bool = Field(default=False, exclude_if=not_)
    """Whether the model fills in missing values. Only `data_signature` tells."""


class Signature(Document):
    """The inputs that a caller must feed, and the outputs, in the model's order."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    parts: tuple[Part, ...] = ()
    """Which file each belongs to, in a model of several."""

    @property
    def takes(self) -> list[tuple[object, ...]]:
        """Names, types and fixed sizes: what decides whether the same rows can be fed."""
        return [
            (port.name, port.dtype, [isinstance(size, int) and size for size in port.shape or ()])
            for port in self.inputs
        ]

    @property
    def leading(self) -> Signature:
        """That of the part which data is fed to."""
        if not self.parts:
            return self
        first = self.parts[0]
        return Signature(inputs=self.inputs[: len(first.inputs)], outputs=self.outputs[: len(first.outputs)])


def signature_of(model: ir.Model) -> Signature:
    return Signature(
        inputs=tuple(_port(value) for value in model.graph.inputs if not value.is_initializer()),
        outputs=tuple(_port(value) for value in model.graph.outputs),
        parts=parts_of(model),
    )


def fits(shape: tuple[int, ...], declared: DeclaredShape | None) -> bool:
    return declared is None or (
        len(shape) == len(declared)
        and all(size == axis or not isinstance(axis, int) for size, axis in zip(shape, declared, strict=True))
    )


def _port(value: ir.Value) -> Port:
    name = value.name or ""
    if not isinstance(value.type, ir.TensorType):
        return Port(name=name, dtype="optional" if isinstance(value.type, ir.OptionalType) else "sequence", shape=None)
    shape = None if value.shape is None else tuple(map(dimension_of, value.shape))
    return Port(name=name, dtype=value.type.dtype.numpy().name, shape=shape)
