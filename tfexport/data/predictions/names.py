"""Where each result lies in the folder."""

import re
from collections.abc import Iterator
from pathlib import Path

from tfexport.data.frames import FRAME_NUMBER, Input

LINES = "detections.jsonl"


def picture_name(item: Input) -> str:
    lossless = item.source.lower().endswith(".png")
    return f"{item.stem.as_posix()}.{'mp4' if item.moving else 'png' if lossless else 'jpg'}"


def label_name(item: Input, index: int) -> str:
    return f"labels/{item.stem.as_posix()}" + (f"/{index:06d}.txt" if item.moving else ".txt")


def stem_of(name: str) -> str:
    """Of a camera's or an address's picture or label file."""
    folder, inside, _ = (name := name.removeprefix("labels/")).partition("/")
    return folder if inside else name.rpartition(".")[0]


def label_names(folder: Path, item: Input) -> Iterator[str]:
    """The first that it needs, and for a video of unknown length any that exist and that it may come to."""
    yield (first := label_name(item, 0))
    if item.moving and (frames := (folder / first).parent).is_dir():
        numbers = (re.fullmatch(rf"({FRAME_NUMBER})\.txt", it.name) for it in sorted(frames.iterdir()))
        yield from (label_name(item, int(number[1])) for number in numbers if number)
