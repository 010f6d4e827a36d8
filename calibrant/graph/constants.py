"""Values that are known before the model runs."""

import onnx_ir as ir

from calibrant.arrays import Array
from calibrant.store.graphs import INLINE_BYTES, put_array, read_tensor, stored_tensor
from calibrant.store.objects import Store


def tensor_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of an initializer of any scope, unread: its type and shape cost nothing."""
    if value is None or not value.is_initializer() or value.is_graph_input():
        return None
    return value.const_value


def constant_of(value: ir.Value | None) -> Array | None:
    """The values of an initializer of any scope."""
    tensor = tensor_of(value)
    return None if tensor is None else read_tensor(tensor)


def scalar_of(value: ir.Value | None) -> float | None:
    """The number in an initializer with one element, whatever its rank."""
    tensor = tensor_of(value)
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    return float(read_tensor(tensor).item())


def stored_constant(store: Store, array: Array) -> ir.TensorProtocol:
    """A tensor for a new initializer. A large one goes to the store now, so that memory holds one at a time."""
    if array.nbytes < INLINE_BYTES:
        return ir.Tensor(array)
    return stored_tensor(store, put_array(store, array), ir.DataType.from_numpy(array.dtype), array.shape)
