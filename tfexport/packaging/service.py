"""Answering a batch of requests for detections, so that a bad one fails alone."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tfexport.errors import BadInput, TfexportError
from tfexport.images import Image, decode_image
from tfexport.options import require_choice
from tfexport.runtime.detector import Detector

OPTIONS = ("conf", "iou", "classes", "max_det", "agnostic_nms")
_THREADS = 8  # decoding takes longer than a network on a GPU


class Request(NamedTuple):
    images: Sequence[bytes]
    parameters: Mapping[str, Any]


class Service:
    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._decoders = ThreadPoolExecutor(_THREADS, "tfexport-decode")
        self._workers = ThreadPoolExecutor(_THREADS, "tfexport-answer")

    def answer(self, requests: Sequence[Request]) -> list[list[str] | TfexportError]:
        """For each request, the JSON of each image's detections, or why it fails."""
        alike = defaultdict(list)  # requests with equal parameters share runs of the network
        for index, request in enumerate(requests):
            for position, data in enumerate(request.images):
                alike[json.dumps(request.parameters, sort_keys=True)].append((index, f"image {position}", data))
        size, runs = self._detector.contract.batch, []
        for images in alike.values():
            for start in range(0, len(images), size):
                owners, names, files = zip(*images[start : start + size], strict=True)
                runs.append((owners, self._workers.submit(self._run, files, names, requests[owners[0]].parameters)))

        answers: list[list[str] | TfexportError] = [[] for _ in requests]
        for owners, run in runs:
            for index, result in zip(owners, run.result(), strict=True):
                if isinstance(answer := answers[index], list):
                    answers[index] = [*answer, result] if isinstance(result, str) else result
        return answers

    def _run(
        self, files: Sequence[bytes], names: Sequence[str], parameters: Mapping[str, Any]
    ) -> list[str | TfexportError]:
        frames = list(self._decoders.map(self._decode, files, names))
        found = iter(self._detect([frame for frame in frames if not isinstance(frame, BadInput)], parameters))
        return [frame if isinstance(frame, BadInput) else next(found) for frame in frames]

    def _decode(self, data: bytes, name: str) -> Image | BadInput:
        try:
            return decode_image(data, name, self._detector.contract.channels == 1)
        except BadInput as error:
            return error

    def _detect(self, frames: list[Image], parameters: Mapping[str, Any]) -> list[str | TfexportError]:
        try:
            results = self._detector(frames, **self._options(parameters))
            return [json.dumps(found.as_dicts(self._detector.names)) for found in results]
        except TfexportError as error:
            if len(frames) == 1:
                return [error]
            return [self._detect([frame], parameters)[0] for frame in frames]  # one may have failed them all

    def _options(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        options = dict(parameters)
        for name in options:
            require_choice("parameter", name, OPTIONS)
        if not isinstance(agnostic := options.get("agnostic_nms", False), bool):
            raise BadInput(f"agnostic_nms is {agnostic!r}.", "Use true or false.")
        classes = options.get("classes")
        if isinstance(classes, str) and classes.startswith("[") and classes not in self._detector.names:
            try:  # Triton's parameters cannot be lists
                options["classes"] = json.loads(classes)
            except (ValueError, RecursionError) as error:
                raise BadInput("classes is not a JSON list.", 'Write it as ["person", 2].') from error
        return options

    def close(self) -> None:
        self._workers.shutdown()
        self._decoders.shutdown()
        self._detector.close()
