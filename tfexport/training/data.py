"""A data.yaml, resolved into what Ultralytics' trainer needs. Its own reader downloads, and runs `download:`."""

from pathlib import Path
from typing import Any

from tfexport.datasets import _as_list, _class_names, _images_at, _portable
from tfexport.errors import BadInput
from tfexport.files import StrPath, read_yaml
from tfexport.labels import yolo_label_path

_OPTIONAL = ("channels", "kpt_shape", "kpt_names", "kpt_oks_sigmas", "flip_idx")


def read_data(data: StrPath) -> dict[str, Any]:
    path = Path(data).expanduser()
    if path.is_dir() and (path / "data.yaml").is_file():
        path /= "data.yaml"
    if path.suffix.lower() not in (".yaml", ".yml") or not path.is_file():
        raise BadInput(
            f"{path} is not a data.yaml." if path.exists() else f"{path} does not exist, and nothing is downloaded.",
            "--data takes an Ultralytics data.yaml with `train`, `val` and `names`.",
        )
    config = read_yaml(path)
    names = _class_names(config, path)
    if not names:
        raise BadInput(f"{path} names no classes.", "Add `names: [cat, dog]`, in the order of the labels' numbers.")
    if str(config.get("nc") or len(names)) != str(len(names)):
        raise BadInput(f"{path} has {len(names)} names, but `nc: {config['nc']}`.", "Correct one, or drop `nc`.")
    return {
        **{key: config[key] for key in _OPTIONAL if config.get(key) is not None},
        "yaml_file": str(path.absolute()),
        "path": path.absolute().parent,
        "names": dict(enumerate(names)),
        "train": _images(config.get("train"), "train", config, path),
        "val": _images(config.get("val") or config.get("validation"), "val", config, path),
    }


def _images(entries: Any, split: str, config: dict[str, Any], path: Path) -> list[str]:
    if not entries:
        raise BadInput(f"{path} has no `{split}` images.", f"Add `{split}: images/{split}`, relative to the file.")
    given = Path(_portable(config.get("path") or ".")).expanduser()
    roots = [path.parent / given, given, path.parent]
    images = [image for entry in _as_list(entries) for image in _images_at(_portable(entry), roots, path)]
    if not images:
        raise BadInput(f"`{split}` of {path} holds no images.", "Point it at a folder of images, or a list of them.")
    if not any(yolo_label_path(image).exists() for image in images):
        raise BadInput(
            f"the `{split}` images of {path} have no labels: there is no {yolo_label_path(images[0])}.",
            "Put each image's .txt file in labels/, as it lies in images/.",
        )
    return [str(image.absolute()) for image in images]
