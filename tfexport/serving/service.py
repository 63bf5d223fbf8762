"""Answering requests for detections as they arrive, so that a bad one fails alone."""

import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from tfexport.core.errors import BadInput
from tfexport.core.images import Image, decode_image
from tfexport.core.keywords import DetectKeywords
from tfexport.core.options import require_choice
from tfexport.runtime.batching import Batcher
from tfexport.runtime.detector import Detector
from tfexport.runtime.workers import WORKERS

_OPTIONS = list(DetectKeywords.__annotations__)
_DECODERS = 8  # decoding takes longer than a network on a GPU


class _Image(NamedTuple):
    frame: Future[Image]
    options: dict[str, Any]
    result: Future[str]


class Service:
    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._decoders = ThreadPoolExecutor(_DECODERS, "tfexport-decode")
        self._batcher = Batcher(self._run, detector.contract.batch)
        self._room = threading.Semaphore(WORKERS * detector.contract.batch + _DECODERS)

    def submit(self, images: Sequence[bytes], parameters: Mapping[str, Any]) -> Future[list[str]]:
        """The JSON of each encoded image's detections. Blocks while busy, so that the queue stays the server's."""
        options, results = self._options(parameters), []
        for position, data in enumerate(images):
            self._room.acquire()
            frame = self._decoders.submit(
                decode_image, data, f"image {position}", self._detector.contract.channels == 1
            )
            job = _Image(frame, options, Future())
            job.result.add_done_callback(lambda _: self._room.release())
            results.append(job.result)
            self._batcher.add(json.dumps(options, sort_keys=True), job)
        return _gather(results)

    def _run(self, jobs: list[_Image]) -> None:
        for job in jobs:
            if error := job.frame.exception():
                job.result.set_exception(error)
        self._detect([job for job in jobs if not job.result.done()])

    def _detect(self, jobs: list[_Image]) -> None:
        if not jobs:
            return
        try:
            results = self._detector([job.frame.result() for job in jobs], **jobs[0].options)
            documents = [json.dumps(found.as_dicts()) for found in results]
        except Exception as error:  # whatever it is, a client is waiting for it
            if len(jobs) == 1:
                jobs[0].result.set_exception(error)
            else:  # one frame may have failed them all
                for job in jobs:
                    self._detect([job])
        else:
            for job, document in zip(jobs, documents, strict=True):
                job.result.set_result(document)

    def _options(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        options = dict(parameters)
        for name in options:
            require_choice("parameter", name, _OPTIONS)
        if not isinstance(agnostic := options.get("agnostic_nms", False), bool):
            raise BadInput(f"agnostic_nms is {agnostic!r}.", "Use true or false.")
        classes = options.get("classes")
        if isinstance(classes, str) and classes.startswith("[") and classes not in self._detector.names:
            try:  # Triton's parameters cannot be lists
                options["classes"] = json.loads(classes)
            except (ValueError, RecursionError) as error:
                raise BadInput("classes is not a JSON list.", 'Write it as ["person", 2].') from error
        self._detector([], **options)  # which checks the values
        return options

    def close(self) -> None:
        """Answer what was submitted, then free the detector."""
        self._batcher.close()
        self._decoders.shutdown()
        self._detector.close()


def _gather(parts: Sequence[Future[str]]) -> Future[list[str]]:
    """All results, or the first error."""
    whole: Future[list[str]] = Future()

    def proceed(_: object = None) -> None:
        if pending := next((part for part in parts if not part.done()), None):
            pending.add_done_callback(proceed)
        elif error := next(filter(None, (part.exception() for part in parts)), None):
            whole.set_exception(error)
        else:
            whole.set_result([part.result() for part in parts])

    proceed()
    return whole
