"""From frames to boxes. Nothing here imports PyTorch, Ultralytics or onnx."""
