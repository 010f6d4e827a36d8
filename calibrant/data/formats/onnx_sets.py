"""The `test_data_set_*` folders that come with ONNX models: one feed in each."""

import re
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from calibrant.arrays import Array
from calibrant.data.formats.npy import MAX_READ_BYTES, ArrayTable, column_of
from calibrant.data.formats.table import positional_name
from calibrant.errors import InputError

INPUT_FILE = re.compile(r"input_(\d+)\.pb")


class OnnxSet(ArrayTable):
    def __init__(self, folder: Path, files: list[Path]) -> None:
        self._files = sorted(files, key=lambda path: int(path.stem.removeprefix("input_")))
        tensors = [_read_tensor(path) for path in self._files]
        names = [name for name, _ in tensors]
        if not all(names) or len(set(names)) < len(names):
            names = [positional_name(at) for at in range(len(names))]
        super().__init__(folder, {name: column_of(array) for name, (_, array) in zip(names, tensors, strict=True)})
        self.may_be_one_feed = self.is_in_input_order = True

    @property
    def files(self) -> list[Path]:
        return self._files


def _read_tensor(path: Path) -> tuple[str, Array]:
    if path.stat().st_size > MAX_READ_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 GiB for one tensor.")
    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(f"{path} keeps its values in another file. Save the tensor with its values.")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged, or is no ONNX tensor ({error}). Save it again.") from None
