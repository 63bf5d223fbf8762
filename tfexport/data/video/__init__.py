"""Decoding and encoding with FFmpeg, through PyAV."""
