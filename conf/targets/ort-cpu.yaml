# ONNX Runtime's CPU provider, on any x86 or Arm processor.
runtime: onnxruntime
speed_gated: true
spelling: operators
symmetric: false
saturates: true
integer_chains: true
skip_factors: true
rungs: [static, dynamic, blocks8, weights]
