"""Quantization-aware training: the INT8 graph learns to give the results of the same graph in FP32."""
