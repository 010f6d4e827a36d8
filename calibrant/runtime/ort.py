"""Sessions of ONNX Runtime's CPU provider."""

from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from calibrant.store.objects import Store

ort.set_default_logger_severity(4)


def session_options(threads: int = 0, *, spin: bool = False) -> ort.SessionOptions:
    """Default options, but for idle threads: spinning ones would take the cores from NumPy between runs."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    if not spin:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(model: Path | bytes, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    return ort.InferenceSession(model, options or session_options(), providers=["CPUExecutionProvider"])


def open_graph(store: Store, model: ir.Model, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    """Opens a graph whose weights may be in the store, without making an artifact of it."""
    options = options or session_options()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(store.objects))
    return open_session(ir.to_proto(model).SerializeToString(), options)
