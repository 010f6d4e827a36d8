"""OpenVINO's CPU device, as a `Runtime`."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Array, Feeds
from calibrant.errors import InputError
from calibrant.records import Ref
from calibrant.runtime.machine import thread_limit
from calibrant.runtime.protocol import Kernel, Session
from calibrant.store.objects import Store

# Importing OpenVINO reports the import to Intel, unless this is set first.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

try:
    import openvino as ov
except ModuleNotFoundError as error:
    raise InputError("The openvino target needs OpenVINO. Install Calibrant with its `openvino` extra.") from error

MULTIPLYING_LAYERS = frozenset({"Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNCell", "RNNSeq"})


def open_model(path: Path, threads: int, *, spin: bool, **settings: object) -> Session:
    request = _compile(path, threads, **settings).create_infer_request()

    def run(feeds: Feeds) -> list[Array]:
        return [np.asarray(output) for output in request.infer(feeds).to_tuple()]

    return run


def integer_kernels(store: Store, graph: Ref, **settings: object) -> list[Kernel]:
    kernels = []
    for node in _compile(store.path(graph), threads=1, **settings).get_runtime_model().get_ordered_ops():
        is_integer = node.get_rt_info()["runtimePrecision"].astype(str).lower() in ("i8", "u8")
        if is_integer and (kernel := _kernel(node)).op in MULTIPLYING_LAYERS:
            kernels.append(kernel)
    return kernels


def time_kernels(path: Path, feeds: Iterable[Feeds], threads: int) -> list[tuple[Kernel, float]]:
    """Each kernel with its best seconds over these runs, by the performance counters.

    Float layers are held to FP32. In 16 bits they would look as cheap as integers, and their error would go unpriced.
    """
    compiled = _compile(path, threads or thread_limit(), PERF_COUNT=True, INFERENCE_PRECISION_HINT="f32")
    kernels = {node.get_friendly_name(): _kernel(node) for node in compiled.get_runtime_model().get_ordered_ops()}
    request, best, sums = compiled.create_infer_request(), dict[str, float](), defaultdict[str, float](float)
    for count, each in enumerate(feeds, 1):
        request.infer(each)
        for entry in request.profiling_info:
            # A counter holds the mean of all runs so far, in whole microseconds. So this run took at most:
            name, total = entry.node_name, entry.real_time.total_seconds() * count
            seconds, sums[name] = total - sums[name] + count * 1e-6, total
            best[name] = min(best.get(name, seconds), seconds)
    return [(kernels[name], seconds) for name, seconds in best.items() if sums[name] and name in kernels]


def _kernel(node: Any) -> Kernel:
    kind, fused = (node.get_rt_info()[key].astype(str) for key in ("layerType", "originalLayersNames"))
    return Kernel(kind, (node.get_friendly_name(), *fused.split(",")))


def _compile(path: Path, threads: int, **more: object) -> Any:
    # At the default precision, as users load it: on some CPUs float layers then run in bfloat16 or float16.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, **more}
    try:
        return ov.Core().compile_model(path, "CPU", settings)
    except RuntimeError as error:
        cause = " ".join(line for line in str(error).splitlines() if line and "src/" not in line)
        raise InputError(f"OpenVINO cannot compile this model: {cause} Try --target ort-cpu.") from error
