"""Ultralytics' models and its forks': checkpoints, model YAML files and the built-in variants."""

import sys

import torch  # noqa: F401 - first, or Ultralytics limits it to one thread

from tfexport.core.errors import BadInput
from tfexport.models.code.blame import blame
from tfexport.models.code.importing import contained

if "ultralytics" not in sys.modules:
    try:
        with contained():
            import ultralytics.nn.tasks  # noqa: F401
    except ImportError:
        raise
    except Exception as error:  # it may be the user's fork
        raise BadInput(f"the installed Ultralytics cannot be imported: {blame(error)}", "Correct that.") from error
