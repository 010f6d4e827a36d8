"""OpenVINO with its float layers held to FP32, as a `Runtime`."""

from functools import partial

from calibrant.runtime import openvino

open_model = partial(openvino.open_model, INFERENCE_PRECISION_HINT="f32")
integer_kernels = partial(openvino.integer_kernels, INFERENCE_PRECISION_HINT="f32")
