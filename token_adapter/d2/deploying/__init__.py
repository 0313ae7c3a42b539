"""ONNX files that take a photo and return its predictions."""
