"""Keeping Ultralytics' trainer off the network, even in a program that imported it with its own settings."""

import atexit
import contextlib
import functools
import logging
import os
import re
import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib import font_manager
from ultralytics.utils import LOGGER, checks

_DECORATION = re.compile(r"^(WARNING|ERROR) \S+ |\x1b\[\d+m")
# A damaged image is enough to make it install a HEIC reader, and a missing font to make it probe DNS servers.
_ENVIRONMENT = {"ULTRALYTICS_SKIP_REQUIREMENTS_CHECKS": "1", "YOLO_OFFLINE": "true"}


class _Log(logging.FileHandler):
    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self.warnings: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        if record.levelno >= logging.WARNING:
            self.warnings[_DECORATION.sub("", record.getMessage())] = None


@contextlib.contextmanager
def isolated(log: Path) -> Iterator[dict[str, None]]:
    """Send Ultralytics' messages to `log`, and yield its warnings as they come."""
    with contextlib.ExitStack() as undo:
        handler = undo.enter_context(contextlib.closing(_Log(log)))
        undo.callback(LOGGER.removeHandler, handler)
        undo.callback(LOGGER.setLevel, LOGGER.level)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(warnings.catch_warnings())
        undo.callback(_finish_plots)
        undo.callback(setattr, checks, "USER_CONFIG_DIR", checks.USER_CONFIG_DIR)
        checks.USER_CONFIG_DIR = _fonts()
        for name in _ENVIRONMENT.keys() - os.environ.keys():
            os.environ[name] = _ENVIRONMENT[name]
            undo.callback(os.environ.pop, name)
        LOGGER.addHandler(handler)
        LOGGER.setLevel(logging.INFO)
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield handler.warnings


@functools.cache
def _fonts() -> Path:
    """Ultralytics downloads these, even offline, unless its settings folder has files of such names."""
    folder = Path(tempfile.mkdtemp(prefix="tfexport-fonts-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name in ("Arial.ttf", "Arial.Unicode.ttf"):
        shutil.copyfile(font_manager.findfont("DejaVu Sans"), folder / name)
    return folder


def _finish_plots() -> None:
    for thread in threading.enumerate():
        if thread.name.endswith("(plot_images)"):
            thread.join()
