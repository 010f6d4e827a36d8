"""Which inputs a model expects NaN in, for values that are missing."""

import math

import onnx_ir as ir

from calibrant.graph.signature import Signature, signature_of

# What pipelines do to their columns before they fill them.
_CARRIERS = {
    *("Identity", "Cast", "Concat", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather"),
    *("ArrayFeatureExtractor", "FeatureVectorizer", "Scaler", "Add", "Sub", "Mul", "Div"),
}


def data_signature(model: ir.Model) -> Signature:
    """The model's signature, with its imputed inputs marked."""
    signature = signature_of(model)
    imputed = {value.name for value in model.graph.inputs if _is_imputed(value)}
    inputs = tuple(port.model_copy(update={"imputed": port.name in imputed}) for port in signature.inputs)
    return signature.model_copy(update={"inputs": inputs})


def _is_imputed(value: ir.Value) -> bool:
    waiting, seen = list(value.consumers()), set()
    while waiting:
        if _handles_nan(node := waiting.pop()):
            return True
        if node.op_type in _CARRIERS and node not in seen:
            seen.add(node)
            waiting.extend(reader for output in node.outputs for reader in output.consumers())
    return False


def _handles_nan(node: ir.Node) -> bool:
    if node.op_type == "Imputer":
        return math.isnan(node.attributes.get_float("replaced_value_float", 0.0))
    return node.op_type == "IsNaN" or node.op_type.startswith("TreeEnsemble")
