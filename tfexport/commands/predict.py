"""`predict`: an artifact over files and cameras, with the results written to a folder."""

import contextlib
import itertools
import math
import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from typing_extensions import Unpack

from tfexport.commands.signatures import with_keywords
from tfexport.core.errors import BadInput
from tfexport.core.files import user_path
from tfexport.core.images import Image
from tfexport.core.keywords import DetectKeywords, PredictKeywords
from tfexport.core.options import Classes, StrPath
from tfexport.core.progress import silent
from tfexport.data.frames import Frame, Input, read_frames
from tfexport.data.predictions.folder import taking_turn
from tfexport.data.predictions.outputs import Outputs
from tfexport.data.sources import find_inputs
from tfexport.runtime.detector import Detector

Source = StrPath | int  # a file, a folder, a glob, a list, or a camera's index


@dataclass
class Predictions:
    folder: Path
    executed: str
    trained: bool
    frames: int = 0
    seconds: float = 0
    found: Counter[str] = field(default_factory=Counter)  # by class name
    unreadable: list[BadInput] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # the lines of detections.jsonl, with `keep_results`
    set_aside: Path | None = None  # where earlier predictions that had no record were moved

    @property
    def frames_per_second(self) -> float:
        return self.frames / self.seconds if self.seconds else 0


@with_keywords
def predict(
    artifact: StrPath | Sequence[StrPath], sources: Source | Iterable[Source], **options: Unpack[PredictKeywords]
) -> Predictions:
    """A source that cannot be read is listed in the result's `unreadable`, and the rest are processed."""
    listed = [sources] if isinstance(sources, str | int | os.PathLike) else sources
    return write_predictions(artifact, list(map(str, listed)), options, time.time())


def write_predictions(
    artifact: StrPath | Sequence[StrPath], sources: Sequence[str], options: PredictKeywords, began: float
) -> Predictions:
    """Another run in the same folder that was still going when this one `began` keeps its results."""
    _require_sensible(options)
    out = user_path(options.get("out") or Path("artifacts", "predictions"))
    inputs = find_inputs(sources, out)
    with Detector(artifact, options.get("device")) as detector:
        detect = cast(DetectKeywords, {name: options.get(name) for name in DetectKeywords.__annotations__})
        detect["classes"] = _classes(options.get("classes"), detector.names)
        detector([], **detect)  # a bad option is refused before any wait
        run = Predictions(out, detector.backend, detector.contract.trained)
        with taking_turn(out, inputs, bool(options.get("append")), began, options.get("progress", silent)) as folder:
            wanted = options.get("draw") is not False, bool(options.get("labels")), bool(options.get("keep_results"))
            with contextlib.closing(Outputs(folder, *wanted)) as outputs:
                _detect(detector, folder.inputs, outputs, detect, options, run)
    run.results, run.set_aside = outputs.results, folder.set_aside
    return run


def _detect(
    detector: Detector,
    inputs: Sequence[Input],
    outputs: Outputs,
    detect: DetectKeywords,
    options: PredictKeywords,
    run: Predictions,
) -> None:
    progress, start, waiting = options.get("progress", silent), time.perf_counter(), deque[Frame]()

    def pixels() -> Iterator[Image]:
        frames = read_frames(inputs, detector.contract.channels, run.unreadable.append, options.get("pixel_range"))
        for frame in itertools.islice(frames, options.get("max_frames")):
            waiting.append(frame)
            yield frame.pixels

    # Ctrl-C is how a camera is meant to be stopped.
    stops = [KeyboardInterrupt] if any(isinstance(item.origin, int) for item in inputs) else []
    with contextlib.suppress(*stops), contextlib.closing(detector.stream(pixels(), **detect)) as results:
        for found in results:
            frame = waiting.popleft()
            outputs.write(frame, found)
            run.frames += 1
            run.seconds = time.perf_counter() - start
            run.found.update(detector.names[class_id] for class_id in found.class_id)
            if frame.input.moving:
                progress(f"Detecting in {frame.input.stem}", frame.index + 1, frame.count or None)
            else:
                progress("Detecting", run.frames, len(inputs))


def _require_sensible(options: PredictKeywords) -> None:
    if (most := options.get("max_frames")) is not None and not (isinstance(most, int) and most >= 1):
        raise BadInput(f"--max-frames is {most!r}.", "Use a whole number from 1 up.")
    if (values := options.get("pixel_range")) and not 0 < values[1] - values[0] < math.inf:
        raise BadInput(
            f"--pixel-range is {values[0]:g} {values[1]:g}.",
            "Give the value for black and then a larger one for white, such as 0 4095 for 12-bit data.",
        )


def _classes(given: Classes, names: Sequence[str]) -> Classes:
    """Text may list several, though a name may itself hold commas. A number is an index, unless only a name fits."""
    if given is None:
        return None
    parts: list[int | str] = []
    for it in [given] if isinstance(given, int | str) else given:
        parts += [part.strip() for part in it.split(",")] if isinstance(it, str) and it not in names else [it]
    return [int(it) if isinstance(it, str) and it.isdecimal() and int(it) < len(names) else it for it in parts]
