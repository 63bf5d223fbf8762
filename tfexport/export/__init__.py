"""PyTorch to a static ONNX graph."""
