"""OpenVINO's CPU device, as a `Runtime`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Array, Feeds
from calibrant.errors import InputError
from calibrant.records import Ref
from calibrant.runtime.protocol import Kernel, Session
from calibrant.store.objects import Store

# Importing OpenVINO reports the import to Intel, unless this is set first.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

try:
    import openvino as ov
except ModuleNotFoundError as error:
    raise InputError("The openvino target needs OpenVINO. Install Calibrant with its `openvino` extra.") from error

MULTIPLYING_LAYERS = frozenset({"Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNCell", "RNNSeq"})


def open_model(path: Path, threads: int, *, spin: bool) -> Session:
    request = _compile(path, threads).create_infer_request()

    def run(feeds: Feeds) -> list[Array]:
        return [np.asarray(output) for output in request.infer(feeds).to_tuple()]

    return run


def integer_kernels(store: Store, graph: Ref) -> list[Kernel]:
    kernels = []
    for node in _compile(store.path(graph), threads=1).get_runtime_model().get_ordered_ops():
        facts = {key: value.astype(str) for key, value in node.get_rt_info().items()}
        if facts["layerType"] in MULTIPLYING_LAYERS and facts["runtimePrecision"].lower() in ("i8", "u8"):
            fused = facts["originalLayersNames"].split(",")
            kernels.append(Kernel(facts["layerType"], (node.get_friendly_name(), *fused)))
    return kernels


def _compile(path: Path, threads: int) -> Any:
    # At the default precision, as users load it: on some CPUs float layers then run in bfloat16 or float16.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    try:
        return ov.Core().compile_model(path, "CPU", settings)
    except RuntimeError as error:
        cause = " ".join(line for line in str(error).splitlines() if line and "src/" not in line)
        raise InputError(f"OpenVINO cannot compile this model: {cause} Try --target ort-cpu.") from error
