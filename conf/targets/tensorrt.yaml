# TensorRT's explicit quantization. Accuracy is measured in ONNX Runtime.
runtime: onnxruntime
speed_gated: false
spelling: qdq
symmetric: true
# TensorRT does not saturate, but the CPU that validates the model may.
saturates: true
integer_chains: false
skip_factors: false
rungs: [static, weights]
# Its builder takes an INT8 constant only before a DequantizeLinear.
integer_tables: false
# The first three make shapes depend on the data. The others replace attention that TensorRT fuses itself.
skips_passes: [skip-padding, skip-padded-outputs, skip-unpooled-padding, fuse-rotary, fuse-attention, share-keys]
note: This model was not run on TensorRT. Its accuracy was measured in ONNX Runtime, and its speed there says nothing about a GPU.
