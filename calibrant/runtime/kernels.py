"""Which layers a runtime really computes in integers. A graph that looks quantized may still run in float."""

import tempfile
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from calibrant.records import Record, Ref
from calibrant.runtime.ort import open_session, session_options
from calibrant.runtime.protocol import Runtime
from calibrant.store.objects import Store

ORT_INTEGER_OPS = frozenset(
    {
        "ConvInteger",
        "DynamicQuantizeLSTM",
        "DynamicQuantizeMatMul",
        "MatMulInteger",
        "MatMulIntegerToFloat",
        "QAttention",
        "QGemm",
        "QLinearConv",
        "QLinearMatMul",
    }
)


class Kernel(Record):
    name: str
    op: str
    aliases: tuple[str, ...]
    """Other names that lead to the layer, as fusion renames nodes.

    In ONNX Runtime these are the kernel's inputs and outputs; in OpenVINO, the nodes that were fused into it.
    """


def integer_kernels(store: Store, graph: Ref, runtime: Runtime) -> list[Kernel]:
    if runtime == "openvino":
        from calibrant.runtime import openvino

        return openvino.integer_kernels(store.path(graph))
    return [
        Kernel(
            name=node.name or "",
            op=node.op_type,
            aliases=tuple(value.name for value in (*node.inputs, *node.outputs) if value and value.name),
        )
        for node in ir.traversal.RecursiveGraphIterator(optimized_graph(store, graph).graph)
        if node.op_type in ORT_INTEGER_OPS
    ]


def optimized_graph(store: Store, graph: Ref) -> ir.Model:
    """The structure of the graph that ONNX Runtime runs, without its weights."""
    with tempfile.TemporaryDirectory(dir=store.scratch) as folder:
        options = session_options(threads=1)
        # The level above changes only layouts, and renames nodes as it does.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights.bin")
        options.add_session_config_entry("session.disable_prepacking", "1")
        open_session(store.path(graph), options)
        return ir.load(options.optimized_model_filepath)
