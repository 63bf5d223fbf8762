"""The images that `--data` names, with their labels where there are any."""

from collections.abc import Sequence
from pathlib import Path

from tfexport.datasets.coco import from_coco
from tfexport.datasets.dataset import Dataset, Sample
from tfexport.datasets.yolo import from_yaml
from tfexport.errors import BadInput
from tfexport.files import StrPath, reading, user_path
from tfexport.images import IMAGE_SUFFIXES, find_files, stock_photographs

__all__ = ["Dataset", "NoImages", "Sample", "load_dataset"]

_KINDS = "--data takes a folder of images, an Ultralytics data.yaml or a COCO JSON file."


class NoImages(BadInput):
    """Bad input to most commands, but a failed check to a gate."""


def load_dataset(data: StrPath | None, splits: Sequence[str] = ("val", "validation", "test", "train")) -> Dataset:
    """Of a data.yaml or a classifier's folders, the first of `splits` that it has."""
    if data is None:
        return Dataset([Sample(path) for path in stock_photographs()], stock=True)
    path = user_path(data)
    with reading(path):
        dataset = _load(path, splits)
    if not dataset.samples:
        raise NoImages(f"{path} has no images, so nothing can be checked.", _KINDS)
    return dataset


def _load(path: Path, splits: Sequence[str]) -> Dataset:
    suffix = path.suffix.lower()
    if not path.exists():
        raise BadInput(f"{path} does not exist.", _KINDS)
    if path.is_dir():
        return _from_folder(path, splits)
    if suffix in IMAGE_SUFFIXES:
        return Dataset([Sample(path)])
    if suffix in (".yaml", ".yml"):
        return from_yaml(path, splits)
    if suffix == ".json":
        return from_coco(path)
    raise BadInput(f"{path} is not a kind of dataset that tfexport reads.", _KINDS)


def _from_folder(folder: Path, splits: Sequence[str]) -> Dataset:
    images, notes = find_files(folder), []
    places = {image.relative_to(folder).parts[:-1] for image in images}
    if described := [it.name for name in ("data.yaml", "_annotations.coco.json") if (it := folder / name).is_file()]:
        notes.append(f"No mAP: a folder gives no labels. Pass the {described[0]} in it.")
    elif split := _classifier_split(places, splits):
        images = [image for image in images if image.relative_to(folder).parts[0] == split]
        notes.append(f"Of a classifier's folders, {split}/ was used. Their names are not scored as labels.")
    return Dataset([Sample(image) for image in images], notes=notes)


def _classifier_split(places: set[tuple[str, ...]], splits: Sequence[str]) -> str | None:
    """Ultralytics' layout is train/<class>/ and val/<class>/; Roboflow's has valid/."""
    if not all(len(place) > 1 and place[1] != "images" for place in places):
        return None
    present = {place[0] for place in places}
    wanted = [name for split in splits for name in ((split, "valid") if split == "validation" else (split,))]
    return next((name for name in wanted if name in present), None) if present <= set(wanted) else None
