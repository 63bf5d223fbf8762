"""PyTorch to a static ONNX graph."""

import tfexport.models  # noqa: F401 - it imports Ultralytics offline, so it must come first
