"""PyTorch models: checkpoints, model YAML files and the built-in variants."""

import os
import sys
import tempfile


def _import_ultralytics_quietly() -> None:
    """Its first import looks up DNS names, writes a settings file and prints to stdout, unless told not to."""
    import torch  # noqa: F401 - first, or Ultralytics limits it to one thread

    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as settings:
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=settings)
        try:
            import ultralytics  # noqa: F401
        finally:
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


if "ultralytics" not in sys.modules:
    _import_ultralytics_quietly()
