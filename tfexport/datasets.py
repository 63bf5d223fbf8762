"""The images that `--data` names, with their labels where there are any."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfexport.errors import BadInput, summary
from tfexport.files import StrPath, read_bytes, read_text, read_yaml
from tfexport.images import IMAGE_SUFFIXES, find_files, stock_photographs
from tfexport.labels import Labels, coco_labels, yolo_label_path, yolo_labels

_KINDS = "--data takes a folder of images, an Ultralytics data.yaml or a COCO JSON file."


@dataclass(frozen=True)
class Sample:
    path: Path
    labels: Callable[[int, int], Labels] | None = None  # given the image's height and width


@dataclass(frozen=True)
class Dataset:
    samples: Sequence[Sample]
    names: Sequence[str] = ()  # of the labels' classes
    stock: bool = False

    @property
    def labelled(self) -> bool:
        return self.samples[0].labels is not None

    def classes_in(self, model_names: Sequence[str]) -> NDArray[np.int64] | None:
        """The model's index for each class of the labels, or None if they are not the model's classes."""
        ours, theirs = ([name.strip().casefold() for name in names] for names in (self.names, model_names))
        index = {name: position for position, name in enumerate(theirs)}
        if ours != theirs and len(index) == len(theirs) and all(name in index for name in ours):
            return np.array([index[name] for name in ours], np.int64)
        return np.arange(len(ours)) if len(ours) == len(theirs) else None


def load_dataset(data: StrPath | None, splits: Sequence[str] = ("val", "validation", "test", "train")) -> Dataset:
    """Of a data.yaml, the first of `splits` that it has."""
    if data is None:
        return Dataset([Sample(path) for path in stock_photographs()], stock=True)
    path = Path(data).expanduser()
    suffix = path.suffix.lower()
    if not path.exists():
        raise BadInput(f"{path} does not exist.", _KINDS)
    if path.is_dir() or suffix in IMAGE_SUFFIXES:
        dataset = Dataset([Sample(image) for image in (find_files(path) if path.is_dir() else [path])])
    elif suffix in (".yaml", ".yml"):
        dataset = _from_yaml(path, splits)
    elif suffix == ".json":
        dataset = _from_coco(path)
    else:
        raise BadInput(f"{path} is not a kind of dataset that tfexport reads.", _KINDS)
    if not dataset.samples:
        raise NoImages(f"{path} has no images, so nothing can be checked.", _KINDS)
    return dataset


class NoImages(BadInput):
    """Bad input to most commands, but a failed check to a gate."""


def _from_yaml(path: Path, splits: Sequence[str]) -> Dataset:
    config = read_yaml(path)  # its `download` key is never looked at
    split = next((config[key] for key in splits if config.get(key)), None)
    if split is None:
        raise BadInput(f"{path} names no images.", "Add `val: images/val`, relative to the file.")
    given = Path(_portable(config.get("path") or ".")).expanduser()
    # `path` often names a folder on another machine, or one under Ultralytics' datasets folder.
    roots = [path.parent / given, given, path.parent]
    images = [image for entry in _as_list(split) for image in _images_at(_portable(entry), roots, path)]
    names = _class_names(config, path)
    if not names or not any(yolo_label_path(image).exists() for image in images):
        return Dataset([Sample(image) for image in images])
    read = partial(yolo_labels, keypoints="kpt_shape" in config)
    return Dataset([Sample(it, partial(read, yolo_label_path(it), len(names))) for it in images], names)


def _images_at(entry: str, roots: list[Path], yaml: Path) -> list[Path]:
    # Roboflow writes ../valid/images for a folder that lies beside the file.
    candidates = [root / name for root in roots for name in (entry, entry.removeprefix("../"))]
    found = next((candidate for candidate in candidates if candidate.exists()), None)
    if found is None:
        raise BadInput(
            f"{yaml} names {entry}, which does not exist (tried {candidates[0]}).",
            "Correct `path` or `val`. Nothing is ever downloaded.",
        )
    if found.is_dir():
        return find_files(found)
    listed = [_portable(line.strip()) for line in read_text(found).splitlines() if line.strip()]
    return [found.parent / line if (found.parent / line).exists() else Path(line) for line in listed]


def _class_names(config: dict[str, Any], path: Path) -> list[str]:
    names = config.get("names")
    if names is None:
        return [str(index) for index in range(config["nc"])] if isinstance(config.get("nc"), int) else []
    if not isinstance(names, dict):
        return [str(name) for name in _as_list(names)]
    by_index = {str(key): str(name) for key, name in names.items()}
    if by_index.keys() != {str(index) for index in range(len(names))}:
        raise BadInput(f"the `names` of {path} are not numbered 0 to {len(names) - 1}.", "Number them from 0.")
    return [by_index[str(index)] for index in range(len(names))]


def _from_coco(path: Path) -> Dataset:
    try:
        content = json.loads(read_bytes(path))
        categories = sorted(content.get("categories", []), key=lambda category: category["id"])
        used = {item["category_id"] for item in content.get("annotations", [])}
        if categories and categories[0]["id"] == 0 and 0 not in used:  # Roboflow's parent of all classes
            del categories[0]
        position = {category["id"]: index for index, category in enumerate(categories)}
        rows = defaultdict(list)
        for item in content.get("annotations", []):
            x, y, width, height = map(float, item["bbox"])
            area = float(item.get("area") or width * height)
            rows[item["image_id"]].append(
                (x, y, width, height, area, item.get("iscrowd", 0), position[item["category_id"]])
            )
        files = {image["id"]: _portable(image["file_name"]) for image in content["images"]}
        names = [str(category["name"]) for category in categories]
    except BadInput:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(
            f"{path} is not valid COCO JSON ({type(error).__name__}: {summary(error)}).",
            "It needs `images`, `categories`, and `annotations` with a `bbox` and a listed `category_id`.",
        ) from error
    folder = _coco_image_folder(path, next(iter(files.values()))) if files else path.parent
    samples = [Sample(folder / name, partial(coco_labels, rows[key]) if rows else None) for key, name in files.items()]
    return Dataset(samples, names)


def _coco_image_folder(path: Path, first: str) -> Path:
    split = path.stem.rpartition("_")[2]  # annotations/instances_val2017.json goes with val2017/
    places = (split, f"images/{split}", "", "images", "data")
    folders = [base / place for base in (path.parent, path.absolute().parent.parent) for place in places]
    for folder in folders:
        if (folder / first).is_file():
            return folder
    raise BadInput(
        f"{first}, the first image of {path}, is not near it.",
        f"Put the images beside the file, or in images/ or {split}/ beside it or its folder.",
    )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _portable(path: object) -> str:
    return str(path).replace("\\", "/")
