"""Weights that no layer holds: where they are, and what to export instead."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from calibrant.errors import InputError
from calibrant.graph.constants import tensor_of
from calibrant.graph.scopes import scopes, walk
from calibrant.quant.spec.plan import Layer
from calibrant.store.map_types import ML_DOMAIN

CAUSES_SHOWN = 3
ESTIMATORS = ("TreeEnsemble", "Linear", "SVM")
FLOAT64 = "float64 tensors", "Export the model in float32; in skl2onnx, with FloatTensorType inputs."
NCHWC = (
    "NCHWc operators, which ONNX Runtime writes for one CPU at its highest level of optimization",
    "Pass the model from before that, or save it at ORT_ENABLE_EXTENDED.",
)
ADVICE = "Export those layers as Conv, MatMul or Gemm."


def check_reach(graph: ir.Graph, layers: Sequence[Layer], least_share: float) -> None:
    """Refuses a model of whose weights the layers hold none, or less than the gate will ask for."""
    held = {layer.weight: math.prod(layer.shape) for layer in layers}
    causes = Counter[tuple[str, str]]()
    for cause, size in _other_weights(graph, held):
        causes[cause] += size
    total = causes.total() + sum(held.values())
    if layers and sum(held.values()) >= least_share * total:
        return
    if not causes:
        estimators = (
            node.op_type for node in walk(graph) if node.domain == ML_DOMAIN and node.op_type.startswith(ESTIMATORS)
        )
        more = "".join(f" A {name} has no INT8 form: serve it as it is." for name in dict.fromkeys(estimators))
        raise InputError(
            f"The model has nothing to quantize: it has no Conv, MatMul, Gemm, LSTM or table with float weights.{more}"
        )
    largest = causes.most_common(CAUSES_SHOWN)
    places = "; ".join(f"{size / total:.0%} of its weights are in {place}" for (place, _), size in largest)
    advice = " ".join(dict.fromkeys(cure for (_, cure), _ in largest))
    if not layers:
        raise InputError(f"The model has nothing to quantize: {places}. {advice}")
    raise InputError(
        f"Too little of the model can be quantized: {places}. {advice} "
        f"To quantize just the rest, give --set gate.min_int8_share=0."
    )


def _other_weights(graph: ir.Graph, held: dict[str, int]) -> Iterator[tuple[tuple[str, str], int]]:
    for value in (value for scope in scopes(graph) for value in scope.initializers.values()):
        tensor, reader = tensor_of(value), next(iter(value.consumers()), None)
        if tensor is None or reader is None or value.name in held or not tensor.dtype.is_floating_point():
            continue
        if sum(size > 1 for size in tensor.shape.numpy()) > 1:
            yield _cause(tensor, reader), tensor.size


def _cause(tensor: ir.TensorProtocol, reader: ir.Node) -> tuple[str, str]:
    if tensor.dtype == ir.DataType.DOUBLE:
        return FLOAT64
    if reader.domain == "com.microsoft.nchwc":
        return NCHWC
    if tensor.dtype != ir.DataType.FLOAT:
        return f"{tensor.dtype.name.lower()} tensors", "Export the model in float32."
    return f"{f'{reader.domain}.'.lstrip('.')}{reader.op_type} nodes", ADVICE
