"""Which layers and variables can be quantized."""
