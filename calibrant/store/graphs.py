"""Graphs in the store: a small `.onnx` whose large weights are shared, content-named files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array
from calibrant.records import Ref
from calibrant.store.map_types import load_graph, to_proto
from calibrant.store.objects import Store

# Shape inference and the runtimes need to read small constants in place.
INLINE_BYTES = 8192


def put_array(store: Store, array: Array) -> Ref:
    """Stores an array's bytes where graphs can use them as a weight."""
    return store.put_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, ".bin", "weights/")


def stored_tensor(
    store: Store, ref: Ref, dtype: ir.DataType, shape: Sequence[int], name: str = ""
) -> ir.ExternalTensor:
    length = store.path(ref).stat().st_size
    return ir.ExternalTensor(ref, 0, length, dtype, shape=ir.Shape(shape), name=name, base_dir=store.objects)


def read_tensor(tensor: ir.TensorProtocol) -> Array:
    """A tensor's values. External ones are read, not left mapped, so their memory goes with the array."""
    if isinstance(tensor, ir.ExternalTensor) and _is_in_a_store(tensor) and tensor.dtype.bitwidth >= 8:
        return np.fromfile(tensor.path, tensor.dtype.numpy()).reshape(tensor.shape.numpy())
    return tensor.numpy()


def put_graph(store: Store, model: ir.Model) -> Ref:
    """Stores the model. Its large initializers become references to the store, in place."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is None or tensor.dtype == ir.DataType.STRING:
                continue
            if tensor.nbytes < INLINE_BYTES:
                if isinstance(tensor, ir.ExternalTensor):
                    value.const_value = ir.Tensor(np.array(read_tensor(tensor)), tensor.dtype, name=value.name)
            elif not (isinstance(tensor, ir.ExternalTensor) and Path(tensor.base_dir) == store.objects):
                ref = store.put_bytes(tensor.tobytes(), ".bin", "weights/")
                value.const_value = stored_tensor(store, ref, tensor.dtype, tensor.shape.numpy(), value.name or "")
                if isinstance(tensor, ir.ExternalTensor):
                    tensor.release()
    return store.put_bytes(to_proto(model).SerializeToString(deterministic=True), ".onnx")


def get_graph(store: Store, ref: Ref) -> ir.Model:
    """A fresh copy that the caller may edit. Weights are read only when asked for."""
    return load_graph(store.path(ref))


def _is_in_a_store(tensor: ir.ExternalTensor) -> bool:
    return Path(tensor.base_dir).parts[-2:] == ("store", "objects")
