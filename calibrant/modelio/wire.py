"""Takes weights out of a serialized model, and puts them in, without parsing or copying them.

Protobuf parses and writes whole messages, which costs two to three times the model's size in memory. So the few
messages that lead to a tensor are split here by their lengths, and everything else is passed on as it is.
"""

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from calibrant.errors import InputError
from calibrant.modelio.limits import MOST_NESTING, MOST_NODES, TOO_DEEP, TOO_MANY_NODES
from calibrant.store.graphs import INLINE_BYTES

Buffer = bytes | mmap.mmap
# Bytes, or a file that stands for its content.
Piece = bytes | Path

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
FLOAT_DATA, RAW_DATA = onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER, onnx.TensorProto.RAW_DATA_FIELD_NUMBER
# For each kind of message, the fields of onnx.proto that lead to tensors.
PATHS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}


class WireField(NamedTuple):
    number: int
    delimited: bool
    start: int
    content: int
    end: int


def read_skeleton(path: Path) -> onnx.ModelProto:
    """The model in a file. Each large tensor in it has become an external one that points back into the file."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:

        def point_back(start: int, end: int) -> list[Piece]:
            fields = list(_fields(buffer, start, end))
            # Packed floats have the layout of raw data.
            payloads = [field for field in fields if field.delimited and field.number in (FLOAT_DATA, RAW_DATA)]
            if len(payloads) != 1:
                return [buffer[start:end]]
            [payload] = payloads
            tensor = onnx.TensorProto.FromString(buffer[start : payload.start] + buffer[payload.end : end])
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                point_at(tensor, path.name, payload.content, payload.end - payload.content)
            return [tensor.SerializeToString()]

        splicer = _Splicer(buffer, lambda start, end: end - start >= INLINE_BYTES, point_back)
        pieces = splicer.splice("model", 0, len(buffer))
    return onnx.ModelProto.FromString(b"".join(piece for piece in pieces if isinstance(piece, bytes)))


def embed_weights(model: onnx.ModelProto, folder: Path) -> list[Piece]:
    """The pieces of one file that holds the model and its external tensors, each of which is a whole file."""
    buffer = model.SerializeToString(deterministic=True)

    def embed(start: int, end: int) -> list[Piece]:
        tensor = onnx.TensorProto.FromString(buffer[start:end])
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return [buffer[start:end]]
        weights = folder / external_entries(tensor)["location"]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        return [tensor.SerializeToString(), *_delimit(RAW_DATA, [weights])]

    splicer = _Splicer(buffer, lambda start, end: buffer.find(b"location", start, end) >= 0, embed, limited=False)
    return splicer.splice("model", 0, len(buffer))


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Makes the tensor an external one."""
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def size_of(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.stat().st_size for piece in pieces)


class _Splicer:
    """Copies a message, but for the tensors below the fields that it is told to enter."""

    def __init__(
        self,
        buffer: Buffer,
        enters: Callable[[int, int], bool],
        rewrite_tensor: Callable[[int, int], list[Piece]],
        limited: bool = True,
    ) -> None:
        self.buffer, self.enters, self.rewrite_tensor, self.limited = buffer, enters, rewrite_tensor, limited
        self.nodes = 0

    def splice(self, kind: str, start: int, end: int, nesting: int = -1) -> list[Piece]:
        if kind == "tensor":
            return self.rewrite_tensor(start, end)
        nesting += kind == "graph"
        if nesting > MOST_NESTING:
            raise InputError(TOO_DEEP)
        pieces: list[Piece] = []
        copied = start
        for field in _fields(self.buffer, start, end):
            inner = PATHS[kind].get(field.number) if field.delimited else None
            self.nodes += inner == "node"
            if self.limited and self.nodes > MOST_NODES:
                raise InputError(TOO_MANY_NODES)
            if inner and self.enters(field.content, field.end):
                pieces.append(self.buffer[copied : field.start])
                pieces += _delimit(field.number, self.splice(inner, field.content, field.end, nesting))
                copied = field.end
        return [*pieces, self.buffer[copied:end]]


def _fields(buffer: Buffer, start: int, end: int) -> Iterator[WireField]:
    while start < end:
        tag, content = _read_varint(buffer, start, end)
        number, encoding = tag >> 3, tag & 7
        if encoding == DELIMITED:
            length, content = _read_varint(buffer, content, end)
            stop = content + length
        elif encoding == VARINT:
            _, stop = _read_varint(buffer, content, end)
        elif encoding in (FIXED32, FIXED64):
            stop = content + (4 if encoding == FIXED32 else 8)
        else:
            raise DecodeError("unknown encoding")
        if stop > end or number == 0:
            raise DecodeError("bad field")
        yield WireField(number, encoding == DELIMITED, start, content, stop)
        start = stop


def _read_varint(buffer: Buffer, start: int, end: int) -> tuple[int, int]:
    number = 0
    for position in range(start, min(end, start + 10)):
        number |= (buffer[position] & 0x7F) << 7 * (position - start)
        if buffer[position] < 0x80:
            return number, position + 1
    raise DecodeError("unfinished number")


def _delimit(number: int, content: list[Piece]) -> list[Piece]:
    return [_varint(number << 3 | DELIMITED) + _varint(size_of(content)), *content]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
