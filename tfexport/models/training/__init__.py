"""Training with Ultralytics' own trainer: subclassed, never patched."""
