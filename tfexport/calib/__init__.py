"""A finished FP16 graph to INT8 or FP8, within an accuracy budget. Start at `quantize.py`."""
