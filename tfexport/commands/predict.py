"""`predict`: an artifact over files and cameras, with the results written to a folder."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from tfexport.commands.signatures import with_keywords
from tfexport.commands.stream import Sources, Stream, detect_options, listed, opened, require_sensible, video_gpu
from tfexport.core.errors import BadInput
from tfexport.core.files import user_path
from tfexport.core.keywords import PredictKeywords
from tfexport.core.options import StrPath
from tfexport.core.progress import silent
from tfexport.data.predictions.folder import taking_turn
from tfexport.data.predictions.outputs import Outputs
from tfexport.data.results import Camera
from tfexport.data.sources import find_inputs
from tfexport.runtime.detector import Detector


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
    cameras: list[Camera] = field(default_factory=list)
    decoders: list[str] = field(default_factory=list)  # of video, such as "h264 on NVDEC"
    encoders: list[str] = field(default_factory=list)

    @property
    def frames_per_second(self) -> float:
        return self.frames / self.seconds if self.seconds else 0


@with_keywords
def predict(
    artifact: StrPath | Sequence[StrPath] | Detector, sources: Sources, **options: Unpack[PredictKeywords]
) -> Predictions:
    """A source that cannot be read is listed in the result's `unreadable`, and the rest are processed."""
    return write_predictions(artifact, listed(sources), options, time.time())


def write_predictions(
    artifact: StrPath | Sequence[StrPath] | Detector, sources: Sequence[str], options: PredictKeywords, began: float
) -> Predictions:
    """Another run in the same folder that was still going when this one `began` keeps its results."""
    require_sensible(options)
    out = user_path(options.get("out") or Path("artifacts", "predictions"))
    inputs = find_inputs(sources, out)
    with opened(artifact, options) as detector:
        detect_options(detector, options)  # a bad option is refused before any wait
        run = Predictions(out, detector.backend, detector.contract.trained)
        with taking_turn(out, inputs, bool(options.get("append")), began, options.get("progress", silent)) as folder:
            wanted = options.get("draw") is not False, bool(options.get("labels")), bool(options.get("keep_results"))
            with (
                contextlib.closing(Outputs(folder, *wanted, video_gpu(detector, options))) as outputs,
                Stream(contextlib.nullcontext(detector), folder.inputs, options) as results,
            ):
                _write(results, outputs, run)
    run.results, run.set_aside, run.encoders = outputs.results, folder.set_aside, sorted(outputs.encoders)
    run.unreadable, run.cameras, run.decoders = results.unreadable, results.cameras, results.decoders
    return run


def _write(results: Stream, outputs: Outputs, run: Predictions) -> None:
    start = time.perf_counter()
    try:
        for result in results:
            outputs.write(result)
            run.frames += 1
            run.seconds = time.perf_counter() - start
            run.found.update(result.detections.names[it] for it in result.detections.class_id.tolist())
    except KeyboardInterrupt:  # which is how a camera is meant to be stopped
        if not results.only_cameras_remain:
            raise
