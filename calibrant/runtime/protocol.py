"""One way to run a model, whichever runtime does it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime as ort

from calibrant.arrays import Array, Feeds
from calibrant.runtime.ort import open_session, session_options

Runtime = Literal["onnxruntime", "openvino"]
Session = Callable[[Feeds], list[Array]]


def open_model(path: Path, runtime: Runtime, threads: int = 0, *, spin: bool = False) -> Session:
    """Opens a model file. For timing, `spin` leaves ONNX Runtime's idle threads as a user's session has them."""
    if runtime == "openvino":
        from calibrant.runtime import openvino

        return openvino.open_model(path, threads)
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
