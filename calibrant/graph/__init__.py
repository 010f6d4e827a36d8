"""Walking and editing ONNX graphs."""
