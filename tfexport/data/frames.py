"""The inputs of `predict` and `stream`, and their frames."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath

from tfexport.core.options import PixelRange, Size
from tfexport.data.addresses import Address, Device
from tfexport.runtime.planes import Picture

_CONTAINERS = "3g2 3gp asf avi dav flv gif h264 h265 m2ts m4v mjpeg mkv mov mp4 mpeg mpg mts mxf ogv ts webm wmv"
VIDEO_SUFFIXES = frozenset(f".{it}" for it in _CONTAINERS.split())
FRAME_NUMBER = r"[0-9]{6,}"  # as a video's label files are named
MOST_FRAME_PIXELS = 2**26  # twice 8K; a dozen frames are in flight


@dataclass(frozen=True)
class Input:
    origin: Path | Address | Device
    stem: PurePath  # of its outputs, relative to their folder

    @cached_property
    def source(self) -> str:
        """As detections.jsonl names it."""
        return str(self.origin)

    @cached_property
    def moving(self) -> bool:
        if isinstance(self.origin, Path):
            return self.origin.suffix.lower() in VIDEO_SUFFIXES
        return not (isinstance(self.origin, Address) and self.origin.is_image)


@dataclass(frozen=True)
class Frame:
    input: Input
    picture: Picture
    index: int = 0
    time: float | None = None  # seconds: from a recording's first frame or, for a camera, since 1970
    rate: float = 0  # frames per second
    count: int = 1  # about how many its input has; 0 if unknown
    live: bool = False
    aspect: float = 1  # a pixel's width over its height


@dataclass(frozen=True)
class Reading:
    """How inputs are to be read, and what has decoded them."""

    channels: int = 3
    pixel_range: PixelRange | None = None
    network: Size | None = None  # its input, if frames may be resized before their colours are converted
    gpu: int | None = None  # whose NVDEC to try
    reduce_jpeg: bool = False
    decoders: set[str] = field(default_factory=set)

    def shrinks(self, height: int, width: int, times: int) -> bool:
        """Whether such a frame may be resized first, and is that many times too large."""
        return bool(self.network and max(height / self.network.height, width / self.network.width) >= times)


def with_distinct_stems(inputs: Sequence[Input], taken: Iterable[str] = ()) -> list[Input]:
    """a/1.jpg, b/1.jpg and 1.png must not share an output, even where case is ignored."""
    counts = dict.fromkeys(map(str.casefold, taken), 1)
    stems = (stem.rpartition("/") for stem in [*counts, *(_folded(item.stem) for item in inputs)])
    # Nor may clip.mp4 and its extracted clip/000000.jpg share a label file.
    extracted = {folder for folder, _, name in stems if re.fullmatch(FRAME_NUMBER, name)}
    distinct = []
    for item in inputs:
        key, stem = _folded(item.stem), item.stem
        while _folded(stem) in counts or (item.moving and _folded(stem) in extracted):
            counts[key] = counts.get(key, 1) + 1
            stem = item.stem.with_name(f"{item.stem.name}-{counts[key]}")
        counts[_folded(stem)] = 1
        distinct.append(Input(item.origin, stem))
    return distinct


def _folded(stem: PurePath) -> str:
    return stem.as_posix().casefold()
