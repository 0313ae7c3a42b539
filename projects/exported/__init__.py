"""A ready ONNX file as a model."""
