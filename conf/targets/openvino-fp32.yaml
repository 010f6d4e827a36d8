# For a model that cannot stand the 16-bit floats that OpenVINO prefers on some CPUs.
like: openvino
runtime: openvino-fp32
note: The figures hold only if OpenVINO compiles the model with INFERENCE_PRECISION_HINT set to f32.
