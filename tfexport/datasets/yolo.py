"""Ultralytics' data.yaml. Its `download` key is never looked at."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tfexport.datasets.dataset import Dataset, Sample, written_path
from tfexport.errors import BadInput
from tfexport.files import read_text, read_yaml
from tfexport.images import IMAGE_SUFFIXES, find_files
from tfexport.labels import yolo_label_path, yolo_labels
from tfexport.options import MAX_CLASSES

_MAX_LIST_MEGABYTES = 256


def from_yaml(path: Path, splits: Sequence[str]) -> Dataset:
    config = read_yaml(path, as_text=("path", "names", "nc", "kpt_shape", *splits))
    split = next((key for key in splits if config.get(key)), None)
    if split is None:
        raise BadInput(f"{path} names no images.", "Add `val: images/val`, relative to the file.")
    root, entries = config.get("path") or ".", config[split] if isinstance(config[split], list) else [config[split]]
    if not all(isinstance(it, str) and it for it in (root, *entries)):
        raise BadInput(f"`path` or `{split}` of {path} is not a path.", f"Write it like `{split}: images/{split}`.")
    names, keypoints = _class_names(config, path), _keypoint_numbers(config, path)
    # `path` often names a folder on another machine, or one under Ultralytics' datasets folder.
    roots = [path.parent / written_path(root), written_path(root), path.parent]
    images = [image for entry in dict.fromkeys(entries) for image in _images_at(entry, roots, path)]
    labels = list(map(yolo_label_path, images))
    missing = [label for label in labels if not label.exists()]
    if not names or len(missing) == len(labels):
        return Dataset([Sample(image) for image in images], notes=[_why_unlabelled(names, labels)] if images else [])
    read = partial(yolo_labels, keypoints=keypoints)
    samples = [Sample(image, partial(read, label, len(names))) for image, label in zip(images, labels, strict=True)]
    background = f"{len(missing)} of the split's {len(images)} images have no label file, and count as background."
    return Dataset(samples, names, named=bool(config.get("names")), notes=[background] if missing else [])


def _why_unlabelled(names: list[str], labels: list[Path]) -> str:
    if not names:
        return "No mAP: the data.yaml has neither `names` nor `nc`."
    where = "in labels/, as it lies in images/" if "labels" in labels[0].parts else "beside its image"
    return f"No mAP: no image has a label file. {labels[0].name} was sought {where}."


def _images_at(entry: str, roots: list[Path], yaml: Path) -> list[Path]:
    # Roboflow writes ../valid/images for a folder that lies beside the file.
    names = (entry, re.sub(r"^\.\.[/\\]", "", entry))
    candidates = [root / written_path(name) for root in roots for name in names]
    found = next((candidate for candidate in candidates if candidate.exists()), None)
    if found is None:
        raise BadInput(
            f"{yaml} names {entry}, which does not exist (tried {candidates[0]}).",
            "Correct `path` or the split. Nothing is ever downloaded.",
        )
    if found.is_dir():
        return find_files(found)
    return [found] if found.suffix.lower() in IMAGE_SUFFIXES else _listed(found, [found.parent, Path(), *roots])


def _listed(listing: Path, roots: list[Path]) -> list[Path]:
    images = []
    for number, line in enumerate(read_text(listing, _MAX_LIST_MEGABYTES).splitlines(), 1):
        if name := line.strip().strip('"'):  # Windows' "Copy as path" adds quotes
            image = written_path(name)
            places = (root / image for root in roots if image.suffix.lower() in IMAGE_SUFFIXES)
            if (found := next(filter(Path.exists, places), None)) is None:
                raise BadInput(
                    f"{listing}, line {number}: there is no image {name[:200]}.",
                    "List one image on each line, relative to the list.",
                )
            images.append(found)
    return images


def _class_names(config: dict[str, Any], path: Path) -> list[str]:
    names, stated = config.get("names") or [], config.get("nc")
    count = None if stated is None else _whole(stated)
    if stated is not None and not (count and count <= MAX_CLASSES):
        raise BadInput(f"the `nc` of {path} is out of range.", f"Use a whole number from 1 to {MAX_CLASSES:,}.")
    if not names:
        return [str(index) for index in range(count or 0)]
    if isinstance(names, dict):
        by_index = {_whole(key): name for key, name in names.items()}
        if by_index.keys() != set(range(len(names))):
            raise BadInput(f"the `names` of {path} are not numbered 0 to {len(names) - 1}.", "Number them from 0.")
        names = [by_index[index] for index in range(len(names))]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise BadInput(
            f"the `names` of {path} are not a list of names.",
            "Write `names: [cat, dog]`, or a line such as `0: cat` for each. Quote a name that has a colon.",
        )
    if count not in (None, len(names)):
        raise BadInput(f"{path} has {len(names)} names, but `nc: {count}`.", "Correct one, or drop `nc`.")
    return names


def _keypoint_numbers(config: dict[str, Any], path: Path) -> int:
    if not (shape := config.get("kpt_shape")):
        return 0
    sides = [_whole(side) or 0 for side in shape] if isinstance(shape, list) else []
    if len(sides) != 2 or not sides[0] or sides[1] not in (2, 3):
        raise BadInput(f"the `kpt_shape` of {path} is not [keypoints, 2 or 3].", "Write it like `kpt_shape: [17, 3]`.")
    return math.prod(sides)


def _whole(text: object) -> int | None:
    match = isinstance(text, str) and re.fullmatch(r"\s*(\d{1,9})(\.0*)?\s*", text)
    return int(match[1]) if match else None
