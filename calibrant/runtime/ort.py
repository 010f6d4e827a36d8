"""ONNX Runtime's CPU provider: a `Runtime`, and the sessions of every step that runs a float graph."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from calibrant.arrays import Array
from calibrant.records import Ref
from calibrant.runtime.machine import thread_limit
from calibrant.runtime.protocol import Kernel, Session
from calibrant.store.map_types import load_graph, to_proto
from calibrant.store.objects import Store

INTEGER_OPS = frozenset(
    {
        "ConvInteger",
        "DynamicQuantizeLSTM",
        "DynamicQuantizeMatMul",
        "MatMulInteger",
        "MatMulIntegerToFloat",
        "MatMulNBits",
        "QAttention",
        "QGemm",
        "QLinearConv",
        "QLinearMatMul",
    }
)

ort.set_default_logger_severity(4)


def session_options(threads: int = 0, *, spin: bool = False) -> ort.SessionOptions:
    """Default options, but for idle threads: spinning ones would take the cores from NumPy between runs."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or thread_limit()
    if not spin:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(model: Path | bytes, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    return ort.InferenceSession(model, options or session_options(), providers=["CPUExecutionProvider"])


def open_graph(store: Store, model: ir.Model, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    """Opens a graph whose weights may be in the store, without making an artifact of it."""
    options = options or session_options()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(store.objects))
    return open_session(to_proto(model).SerializeToString(), options)


def open_model(path: Path, threads: int, *, spin: bool) -> Session:
    return session_run(open_session(path, session_options(threads, spin=spin)))


def session_run(session: ort.InferenceSession) -> Session:
    return lambda feeds: [_as_array(output) for output in session.run(None, feeds)]


def _as_array(output: Any) -> Array:
    """Strings, sequences, maps and empty optionals become plain arrays, so that they can be stored and compared."""
    if isinstance(output, np.ndarray):
        return output.astype(str) if output.dtype == object else output
    if not output:
        return np.empty(0, np.float32)
    if isinstance(output[0], dict):
        return np.array([list(row.values()) for row in output], np.float32)
    return np.concatenate([_as_array(item).ravel() for item in output])


def integer_kernels(store: Store, graph: Ref) -> list[Kernel]:
    return [
        Kernel(node.op_type, tuple(filter(None, (node.name, *(value.name for value in node.outputs)))))
        for node in ir.traversal.RecursiveGraphIterator(optimized_graph(store, graph).graph)
        if node.op_type in INTEGER_OPS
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
        return load_graph(options.optimized_model_filepath)
