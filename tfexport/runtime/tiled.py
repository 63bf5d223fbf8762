"""Running a picture's tiles through a static batch."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from tfexport.core.images import Image
from tfexport.runtime import seams, streaming
from tfexport.runtime.detections import Detections
from tfexport.runtime.letterbox import checked
from tfexport.runtime.nms import PostprocessOptions
from tfexport.runtime.sets import MultiSizePool
from tfexport.runtime.tiles import Tiling, Window, view
from tfexport.runtime.workers import Worker


def stream(
    pools: MultiSizePool, frames: Iterable[Any], tiling: Tiling, postprocess: PostprocessOptions
) -> Iterator[Detections]:
    """The next picture's tiles fill what is left of a batch."""
    layouts = deque[list[Window]]()

    def views() -> Iterator[Image]:
        for frame in map(checked, frames):
            layouts.append(windows := tiling.windows(*frame.shape[:2]))
            yield from (view(frame, it) for it in windows)

    with contextlib.closing(streaming.stream(pools, views(), postprocess)) as results:
        for first in results:
            windows = layouts.popleft()
            yield seams.merge([first, *itertools.islice(results, len(windows) - 1)], windows, postprocess)


def on_one_worker(worker: Worker, frame: Image, tiling: Tiling, postprocess: PostprocessOptions) -> Detections:
    """For measuring: nothing overlaps, and no further runner is opened."""
    windows, parts = tiling.windows(*frame.shape[:2]), list[Detections]()
    for count, window in enumerate(windows, 1):
        worker.add(view(frame, window))
        if worker.batch.full or count == len(windows):
            parts += worker.detect(postprocess)
    return seams.merge(parts, windows, postprocess)
