"""What was found in each frame of files and cameras, and how each camera did."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tfexport.core.errors import BadInput
from tfexport.core.images import Image
from tfexport.core.keywords import CallKeywords
from tfexport.data.frames import Frame
from tfexport.runtime.detections import Detections
from tfexport.runtime.detector import Detector
from tfexport.runtime.planes import Picture, as_pixels


@dataclass
class Camera:
    source: str
    frames: int = 0  # that got a result
    dropped: int = 0  # that a newer one replaced
    reconnections: int = 0
    fault: BadInput | None = None  # why the last try failed, while it is away


@dataclass(frozen=True, eq=False)
class Result:
    """It holds its frame. To keep many, keep their `detections`."""

    decoded: Frame = field(repr=False)
    detections: Detections
    dropped: int = 0  # of this camera's frames, since its last result

    @property
    def source(self) -> str:
        return self.decoded.input.source

    @property
    def frame(self) -> int:
        """Its number in its source, from 0. A camera's dropped frames have numbers too."""
        return self.decoded.index

    @property
    def time(self) -> float | None:
        """Seconds from a video's first frame; for a camera, the Unix time of its arrival; None for an image."""
        return self.decoded.time

    @cached_property
    def image(self) -> Image:
        """The whole frame in BGR. A large one is converted only now."""
        return as_pixels(self.decoded.picture)

    def plot(self) -> Image:
        return self.detections.plot(self.image)

    def as_dict(self) -> dict[str, Any]:
        """Its line in detections.jsonl."""
        line: dict[str, Any] = {"source": self.source, "frame": self.frame, "time": self.time}
        line |= {"dropped": self.dropped} if self.decoded.live else {}
        height, width = self.detections.frame_size
        return line | {"height": height, "width": width, "detections": self.detections.as_dicts()}


def in_order(detector: Detector, frames: Iterable[Frame], options: CallKeywords) -> Generator[Result, None, None]:
    """A result for every frame."""
    waiting = deque[Frame]()

    def pictures() -> Iterator[Picture]:
        for frame in frames:
            waiting.append(frame)
            yield frame.picture

    with closing(detector.stream(pictures(), **options)) as results:
        for found in results:
            yield Result(waiting.popleft(), found)
