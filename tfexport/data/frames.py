"""The inputs of `predict`, and their frames."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import cv2
import numpy as np

from tfexport.core.errors import BadInput
from tfexport.core.files import require_file
from tfexport.core.images import Image, read_for_model, require_bands
from tfexport.core.options import PixelRange
from tfexport.core.prefetch import ahead

VIDEO_SUFFIXES = frozenset([".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"])
FRAME_NUMBER = r"[0-9]{6,}"  # as a video's label files are named
_COUNTED = (".avi", ".m4v", ".mov", ".mp4")  # these store their frame count; others estimate it
_MAX_FRAME_PIXELS = 2**26  # twice 8K; a dozen frames are in flight
_DECODERS = min(os.cpu_count() or 1, 6)


@dataclass(frozen=True)
class Input:
    origin: Path | int  # a file, or a camera
    stem: PurePath  # of its outputs, relative to their folder

    @property
    def source(self) -> str:
        """As detections.jsonl names it."""
        return str(self.origin)

    @cached_property
    def moving(self) -> bool:
        return isinstance(self.origin, int) or self.origin.suffix.lower() in VIDEO_SUFFIXES


@dataclass(frozen=True)
class Frame:
    input: Input
    pixels: Image
    index: int = 0
    rate: float = 0  # frames per second
    count: int = 1  # frames in its input; 0 if unknown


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


def read_frames(
    inputs: Sequence[Input],
    channels: int,
    unreadable: Callable[[BadInput], None],
    pixel_range: PixelRange | None = None,
) -> Iterator[Frame]:
    """Every frame in order. An input that cannot be read is reported, and the rest go on."""

    def decode(item: Input) -> Iterable[Frame]:
        if item.moving:
            return _video(item, channels)
        return [Frame(item, read_for_model(Path(item.source), channels, pixel_range))]

    for _, frames in ahead(decode, inputs, _DECODERS):
        try:
            yield from frames.result()
        except BadInput as error:
            unreadable(error)


def video_name(path: Path) -> Any:
    """Absolute, so that FFmpeg cannot mistake it for a protocol. OpenCV crashes on a name that was not UTF-8."""
    name = str(path.absolute())
    return os.fsencode(name) if re.search("[\udc80-\udcff]", name) else name


def _video(item: Input, channels: int) -> Iterator[Frame]:
    origin = item.origin
    if isinstance(origin, Path):
        require_file(origin)
    capture = cv2.VideoCapture(origin if isinstance(origin, int) else video_name(origin))
    try:
        height, width = (int(capture.get(side)) for side in (cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_WIDTH))
        if height * width > _MAX_FRAME_PIXELS:
            raise BadInput(
                f"the frames of {origin} are {height}x{width}, past the limit of {_MAX_FRAME_PIXELS:,} pixels.",
                "Scale the video down.",
            )
        rate, count = capture.get(cv2.CAP_PROP_FPS), max(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        for index in itertools.count():
            ok, pixels = capture.read()
            if not ok:
                break
            require_bands(f"camera {origin}" if isinstance(origin, int) else str(origin), pixels, channels)
            yield Frame(item, np.asarray(pixels, np.uint8), index, rate if rate > 0 else 30, count)
    finally:
        capture.release()
    if isinstance(origin, int):
        raise BadInput(f"camera {origin} gives no frames.", "Check that it is connected and not in use.")
    if not index or (origin.suffix.lower() in _COUNTED and index < 0.9 * count):
        raise BadInput(
            f"{origin} is damaged or in a codec that OpenCV lacks: {index} frames could be read.",
            "Copy it again, or convert it to H.264.",
        )
