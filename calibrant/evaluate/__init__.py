"""How far a model's outputs are from FP32's."""
