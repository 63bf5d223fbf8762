"""`stream`: the results for files and cameras, frame by frame."""

import contextlib
import itertools
import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from typing_extensions import Unpack

from tfexport.commands.signatures import with_keywords
from tfexport.core.errors import BadInput
from tfexport.core.keywords import CallKeywords, StreamKeywords
from tfexport.core.options import Classes, Size, StrPath
from tfexport.core.progress import silent
from tfexport.data.frames import Input, Reading
from tfexport.data.reading import read_frames
from tfexport.data.results import Camera, Result, in_order
from tfexport.data.sources import find_inputs
from tfexport.runtime.detector import Detector
from tfexport.runtime.letterbox import takes_planes
from tfexport.runtime.tiles import Tiling

if TYPE_CHECKING:
    from tfexport.data.live import LiveSources

Sources = StrPath | int | Iterable[StrPath | int]


@with_keywords
def stream(
    artifact: StrPath | Sequence[StrPath] | Detector, sources: Sources, **options: Unpack[StreamKeywords]
) -> "Stream":
    """The sources are those of `predict`. Nothing is written, and a detector that you pass stays open."""
    require_sensible(options)
    inputs = find_inputs(listed(sources), Path("artifacts", "predictions"))
    return Stream(opened(artifact, options), inputs, options, raises=True)


class Stream:
    """Iterate over it for each frame's `Result`. Close it, or use it in a `with` block, to let the cameras go."""

    def __init__(
        self,
        opening: contextlib.AbstractContextManager[Detector],
        inputs: Sequence[Input],
        options: StreamKeywords,
        raises: bool = False,
    ) -> None:
        """One that `raises` ends with the first error in `unreadable`, once all else has been read."""
        self.unreadable: list[BadInput] = []
        self._raises, self._files, self._progress = raises, len(inputs), options.get("progress", silent)
        self._live: LiveSources | None = None
        self._last: tuple[Input, int, int] | None = None  # with its frame's number, and how many it has
        self._reading_one, self._closed = threading.RLock(), False
        self._done, self._most = 0, options.get("max_frames")
        with contextlib.ExitStack() as held:
            detector = held.enter_context(opening)
            detect = detect_options(detector, options)
            self._reading = _reading(detector, options)
            self._results: Iterator[Result | None]
            if all(isinstance(it.origin, Path) for it in inputs):
                frames = itertools.islice(read_frames(inputs, self._reading, self.unreadable.append), self._most)
                self._results = held.enter_context(contextlib.closing(in_order(detector, frames, detect)))
            else:
                from tfexport.data import live

                self._live = live.LiveSources(detector, inputs, self._reading, detect, self.unreadable.append)
                self._results = held.enter_context(contextlib.closing(self._live)).results()
            self._close = weakref.finalize(self, held.pop_all().close)

    @property
    def cameras(self) -> list[Camera]:
        return self._live.cameras if self._live else []

    @property
    def only_cameras_remain(self) -> bool:
        return bool(self._live and self.cameras and not self._live.reads_files)

    @property
    def decoders(self) -> list[str]:
        return sorted(self._reading.decoders)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Result:
        if self._closed:
            raise StopIteration
        while self._done != self._most and not self._closed:
            self._report()
            with self._reading_one:
                if not self._close.alive:
                    raise StopIteration
                if (result := next(self._results, False)) is False:
                    break
            if isinstance(result, Result):
                self._done, self._last = self._done + 1, (result.decoded.input, result.frame, result.decoded.count)
                return result
        self.close()
        if self._raises and self.unreadable:
            raise self.unreadable[0]
        raise StopIteration

    def _report(self) -> None:
        if self._live:
            if not ((away := ", ".join(it.source for it in self.cameras if it.fault)) or self._done):
                return
            self._progress(f"Detecting; no frames from {away}" if away else "Detecting", self._done, self._most)
        elif self._last and self._last[0].moving:
            item, index, count = self._last
            self._progress(f"Detecting in {item.stem}", index + 1, count or None)
        elif self._last:
            self._progress("Detecting", self._done, self._files)

    def close(self) -> None:
        """Any thread may call it."""
        self._closed = True
        with self._reading_one:
            self._close()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def listed(sources: Sources) -> list[str]:
    return list(map(str, [sources] if isinstance(sources, str | int | os.PathLike) else sources))


def opened(
    artifact: StrPath | Sequence[StrPath] | Detector, options: StreamKeywords
) -> contextlib.AbstractContextManager[Detector]:
    if isinstance(artifact, Detector):
        return contextlib.nullcontext(artifact)
    return Detector(artifact, options.get("device"))


def require_sensible(options: StreamKeywords) -> None:
    if (most := options.get("max_frames")) is not None and not (isinstance(most, int) and most >= 1):
        raise BadInput(f"--max-frames is {most!r}.", "Use a whole number from 1 up.")
    if options.get("exact_pixels") and options.get("reduce_jpeg"):
        raise BadInput("--exact-pixels and --reduce-jpeg exclude each other.", "Pass one of them.")
    if (values := options.get("pixel_range")) and not 0 < values[1] - values[0] < math.inf:
        raise BadInput(
            f"--pixel-range is {values[0]:g} {values[1]:g}.",
            "Give the value for black and then a larger one for white, such as 0 4095 for 12-bit data.",
        )


def detect_options(detector: Detector, options: StreamKeywords) -> CallKeywords:
    """Those for the detector, which has checked them."""
    detect = cast(CallKeywords, {name: options.get(name) for name in CallKeywords.__annotations__})
    detect["classes"] = _classes(options.get("classes"), detector.names)
    detector([], **detect)
    return detect


def video_gpu(detector: Detector, options: StreamKeywords) -> int | None:
    """The GPU whose NVDEC and NVENC are tried."""
    return detector.gpu.index if detector.gpu and options.get("gpu_video") is not False else None


def _reading(detector: Detector, options: StreamKeywords) -> Reading:
    contracts = detector.contracts
    whole = options.get("exact_pixels") or Tiling.of(options, contracts[0]) or not all(map(takes_planes, contracts))
    network = None if whole else Size(*(max(it.input_shape[axis] for it in contracts) for axis in (1, 2)))
    gpu, reduce_jpeg = video_gpu(detector, options), bool(options.get("reduce_jpeg"))
    return Reading(contracts[0].channels, options.get("pixel_range"), network, gpu, reduce_jpeg)


def _classes(given: Classes, names: Sequence[str]) -> Classes:
    """Text may list several, though a name may itself hold commas. A number is an index, unless only a name fits."""
    if given is None:
        return None
    parts: list[int | str] = []
    for it in [given] if isinstance(given, int | str) else given:
        parts += [part.strip() for part in it.split(",")] if isinstance(it, str) and it not in names else [it]
    return [int(it) if isinstance(it, str) and it.isdecimal() and int(it) < len(names) else it for it in parts]
