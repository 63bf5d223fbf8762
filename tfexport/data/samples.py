"""Images for a job that was given none, on a machine that may lack Ultralytics and its photographs."""

import tempfile
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tfexport import shapes
from tfexport.core.options import StrPath
from tfexport.data.datasets import Dataset, load_dataset


def given_or_stock(data: StrPath | None) -> Dataset:
    if data is not None or find_spec("ultralytics"):
        return load_dataset(data)
    return Dataset([replace(it, stand_in=True) for it in load_dataset(_generated().name).samples], stock=True)


@cache
def _generated() -> "tempfile.TemporaryDirectory[str]":
    folder = tempfile.TemporaryDirectory(prefix="tfexport-shapes-")  # it goes when the process ends
    shapes.generate(Path(folder.name), train=1, val=1)
    return folder
