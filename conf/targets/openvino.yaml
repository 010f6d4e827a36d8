# OpenVINO's CPU plug-in, which lowers each Q and DQ pair to oneDNN's INT8 kernels.
runtime: openvino
speed_gated: true
spelling: qdq
symmetric: false
saturates: true
integer_chains: false
skip_factors: true
quantizes_early: true
rungs: [static, weights]
# These replace attention that OpenVINO fuses itself.
skips_passes: [fuse-rotary, fuse-attention, share-keys]
