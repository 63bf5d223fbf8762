"""ONNX files as models: Ultralytics' and its forks', and our own. Nothing here needs PyTorch."""
