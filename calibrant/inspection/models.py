"""A model file as it lies: its ports, operators and weights, and the data that it needs."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from calibrant.data.prepare.input_roles import InputRoles, describe
from calibrant.errors import InputError
from calibrant.graph.signature import Port, Signature, signature_of
from calibrant.modelio.external_data import all_tensors
from calibrant.modelio.locate import model_files, sibling
from calibrant.modelio.wire import read_skeleton
from calibrant.records import Record
from calibrant.report.operators import count_operators
from calibrant.store.map_types import from_proto


class ModelFacts(Record):
    path: Path
    size_bytes: int
    """With external weights."""
    opset: int | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: int
    operators: dict[str, int]
    weight_bytes: dict[str, int]
    """By element type."""
    data: tuple[str, ...]
    """What `--data` must hold."""


class ModelOutline:
    """Large weights stay on the disk."""

    def __init__(self, path: Path) -> None:
        self.path, self.files = path, model_files(path)
        self.proto = read_skeleton(path)

    def facts(self) -> ModelFacts:
        try:
            signature, weights = signature_of(from_proto(self.proto)), _weight_bytes(self.proto)
        except (ValueError, TypeError, ir.serde.SerdeError) as error:
            raise InputError(f"{self.path} is not a valid ONNX model: {error}. Export it again.") from error
        operators = count_operators(self.proto)
        return ModelFacts(
            path=self.path,
            size_bytes=sum(file.stat().st_size for file in self.files),
            opset=next((opset.version for opset in self.proto.opset_import if opset.domain in ("", "ai.onnx")), None),
            inputs=signature.inputs,
            outputs=signature.outputs,
            nodes=sum(operators.values()),
            operators=operators,
            weight_bytes=weights,
            data=tuple(_data_needed(signature, self.path)),
        )


def _weight_bytes(model: onnx.ModelProto) -> dict[str, int]:
    sizes = Counter[str]()
    for tensor in all_tensors(model):
        if (dtype := ir.DataType(tensor.data_type)) != ir.DataType.STRING:
            sizes[dtype.numpy().name] += math.ceil(math.prod(tensor.dims) * dtype.itemsize)
    return dict(sizes.most_common())


def _data_needed(signature: Signature, path: Path) -> Iterator[str]:
    try:
        roles = InputRoles(signature)
    except InputError as error:
        yield str(error)
        return

    def prepared_by(filename: str, setting: str) -> str:
        found = sibling(str(path), filename)
        return str(found) if found else f"{setting} (there is no {filename} beside the model)"

    needed = [port for port in signature.inputs if port.name not in roles.derivable]
    if roles.token_ids and len(needed) == 1:
        tokenizer = prepared_by("tokenizer.json", "reading.tokenizer")
        yield f"Text in .txt, CSV, TSV, JSON Lines or Parquet, tokenized by {tokenizer}."
    elif len(needed) == 1 and _looks_like_images(needed[0]):
        yield f"A folder of images, prepared as in {prepared_by('preprocessor_config.json', 'reading.image')}."
    yield f"Tensors in .npz, Parquet or Arrow, with {'; '.join(map(describe, needed))}."
    if derived := [name for name in roles.inputs if name in roles.derivable]:
        yield f"Made from the tokens, unless the data has it: {', '.join(derived)}."
    if roles.class_count:
        yield f"For accuracy, a column `label` with class numbers from 0 to {max(roles.class_count, 2) - 1}."


def _looks_like_images(port: Port) -> bool:
    """With no data to go by. The readers take any input of rank 3 or 4, once the data is known to be images."""
    shape = port.shape or ()
    return len(shape) == 4 and (bool({shape[1], shape[3]} & {1, 3}) or port.name == "pixel_values")
