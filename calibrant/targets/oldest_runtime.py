"""The oldest ONNX Runtime that a model is known to load in."""

import onnx_ir as ir
import onnxruntime as ort

from calibrant.graph.scopes import walk
from calibrant.graph.shapes.fused import keeps_shape

# The Makefile installs it, and the tests run emitted files in it.
OLDEST = "1.20"
NEWEST_OPSETS = {"": 21, "ai.onnx.ml": 4}


def oldest_runtime(model: ir.Model) -> str:
    """The runtime's own operators change without a new opset, so for those only the gate's version is vouched for.

    The two that the attention passes write are tested in the oldest.
    """
    is_standard = all(node.domain in NEWEST_OPSETS or keeps_shape(node) for node in walk(model.graph))
    is_old = all(model.opset_imports.get(domain, 0) <= newest for domain, newest in NEWEST_OPSETS.items())
    return OLDEST if is_standard and is_old else ".".join(ort.__version__.split(".")[:2])
