"""The class that Triton's Python backend drives. It can be imported only there."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton  # type: ignore[import-not-found]

from tfexport.errors import TfexportError, Unavailable
from tfexport.packaging.service import Request, Service
from tfexport.packaging.triton import DETECTIONS, IMAGE
from tfexport.runtime.detector import Detector


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        folder = Path(arguments["model_repository"], arguments["model_version"])
        on_gpu = arguments["model_instance_kind"] == "GPU"
        engine = folder / "model.engine"
        artifact = engine if on_gpu and engine.exists() else folder / "model.onnx"
        detector = Detector(artifact, arguments["model_instance_device_id"] if on_gpu else "cpu")
        self._service = Service(detector)
        triton.Logger.log_info(f"{arguments['model_instance_name']} runs {artifact.name} on {detector.backend}")

    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(_response, self._service.answer(list(map(_request, requests)))))

    def finalize(self) -> None:
        self._service.close()


def _request(request: Any) -> Request:
    images = triton.get_input_tensor_by_name(request, IMAGE).as_numpy()
    return Request(images.ravel().tolist(), json.loads(request.parameters() or "{}"))


def _response(answer: list[str] | TfexportError) -> Any:
    if isinstance(answer, TfexportError):
        code = triton.TritonError.UNAVAILABLE if isinstance(answer, Unavailable) else triton.TritonError.INVALID_ARG
        return triton.InferenceResponse(error=triton.TritonError(f"{answer.cause} {answer.remedy}", code))
    documents = np.array([[text.encode()] for text in answer], object)
    return triton.InferenceResponse([triton.Tensor(DETECTIONS, documents)])
