"""Ground-truth boxes, from YOLO text files or COCO annotations."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tfexport.errors import BadInput
from tfexport.files import read_text

_SLACK = 0.01  # labelling tools let boxes overhang the image a little; Ultralytics allows the same


@dataclass(frozen=True)
class Labels:
    """One image's objects, in its own pixels."""

    xywh: NDArray[np.float64]  # left, top, width, height
    area: NDArray[np.float64]
    crowd: NDArray[np.bool_]
    class_id: NDArray[np.int64]


def coco_labels(rows: Sequence[Sequence[float]], height: int = 0, width: int = 0) -> Labels:
    """From rows of left, top, width, height, area, crowd and class."""
    table = np.array(rows, np.float64).reshape(-1, 7)
    return Labels(table[:, :4], table[:, 4], table[:, 5] > 0, table[:, 6].astype(np.int64))


def yolo_label_path(image: Path) -> Path:
    """Ultralytics' rule: the last `images` in the path becomes `labels`."""
    parts = list(image.absolute().with_suffix(".txt").parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def yolo_labels(path: Path, classes: int, height: int, width: int, keypoints: bool = False) -> Labels:
    """No file means a background image. With `keypoints`, what follows a box is not a polygon."""
    rows: dict[tuple[float, ...], None] = {}  # Ultralytics drops repeated lines too
    for number, line in enumerate(read_text(path).splitlines() if path.exists() else [], 1):
        if not line.strip():
            continue
        try:
            class_id, box = _parse_line(line.split()[: 5 if keypoints else None], classes)
        except ValueError as error:
            raise BadInput(
                f"{path}, line {number}: {error}.",
                "Write `class x y width height`, or `class` and a polygon's points, in fractions of the image.",
            ) from error
        left, top, wide, high = box * [width, height, width, height]
        rows[left, top, wide, high, wide * high, 0, class_id] = None
    return coco_labels(list(rows))


def _parse_line(words: list[str], classes: int) -> tuple[int, NDArray[np.float64]]:
    first, *rest = map(float, words)
    numbers = np.array(rest)
    if not (first.is_integer() and 0 <= first < classes):
        raise ValueError(f"class {first:g} is not among the dataset's {classes} classes")
    if len(numbers) < 4 or len(numbers) % 2:
        raise ValueError(f"{len(numbers)} numbers follow the class")
    if not np.all((numbers >= -_SLACK) & (numbers <= 1 + _SLACK)):
        raise ValueError("its coordinates are not between 0 and 1")
    if len(numbers) == 4:
        return int(first), np.concatenate([numbers[:2] - numbers[2:] / 2, numbers[2:]])
    points = numbers.reshape(-1, 2)
    return int(first), np.concatenate([points.min(axis=0), np.ptp(points, axis=0)])
