"""Loading, walking and editing ONNX graphs."""
