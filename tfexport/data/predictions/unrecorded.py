"""Earlier predictions in a folder that has no record, as tfexport 0.1 left it.

That version wrote each frame's files just after its line in detections.jsonl. Their times are evidence and no proof,
since copying a folder changes them, so what is found here is only ever moved.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfexport.data.frames import Input
from tfexport.data.predictions.earlier import identity
from tfexport.data.predictions.names import LINES, label_name, picture_name
from tfexport.data.predictions.record import json_line

_KEYS = ["source", "frame", "height", "width", "detections"]
_LAST_WRITE_SECONDS = 5  # from a run's last line to its last file
_ROUNDING = 0.05  # pixels


def unrecorded(folder: Path, inputs: Sequence[Input]) -> list[str]:
    """Its detections.jsonl, and the files that this accounts for among those of these inputs."""
    if not identity(folder / LINES):
        return []
    again = {item.source: item for item in inputs}
    pictures: dict[str, None] = {}
    labels: dict[str, None] = {}
    try:
        for result in _results(folder / LINES):
            if item := again.get(result["source"]):
                pictures[picture_name(item)] = None
                if _agrees(folder / (name := label_name(item, result["frame"])), result):
                    labels[name] = None
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    ended = (folder / LINES).stat().st_mtime
    times = {name: (folder / name).stat().st_mtime for name in pictures | labels if identity(folder / name)}
    found = [name for name, time in times.items() if time <= ended + _LAST_WRITE_SECONDS]
    # If every picture is older than the last line, the run drew none, and they are the user's.
    drew = any(times[name] >= ended for name in found if name in pictures)
    return [*(name for name in found if drew or name in labels), LINES]


def _results(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for line in file:
            result = json.loads(line)
            if [it for it in result if it != "time"] != _KEYS or json_line(result) != line:
                raise ValueError("not a line as `predict` writes it")
            yield result


def _agrees(label: Path, result: dict[str, Any]) -> bool:
    """Whether it has the line's classes and, if its task's labels have boxes, the line's boxes."""
    if not identity(label):
        return False
    size = [result["width"], result["height"]]
    try:
        for text, found in zip(label.read_bytes().splitlines(), result["detections"], strict=True):
            class_id, *numbers = map(float, text.split())
            if class_id != found["class_id"]:
                return False
            if len(numbers) > 1 and found.keys().isdisjoint(["polygons", "corners"]):
                centre, sides = np.reshape(numbers[:4], (2, 2)) * size
                if not np.allclose([*centre - sides / 2, *centre + sides / 2], found["xyxy"], atol=_ROUNDING):
                    return False
    except ValueError:
        return False
    return True
