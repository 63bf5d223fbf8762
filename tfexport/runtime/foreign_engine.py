"""An engine that Ultralytics wrote. It has no manifest, so the plan itself says what it takes and gives."""

import contextlib
from typing import Any

import numpy as np

from tfexport.artifact import foreign
from tfexport.artifact.contract import Contract, TensorSpec
from tfexport.artifact.manifest import EngineRecord
from tfexport.artifact.reading import ArtifactFile
from tfexport.core.errors import Unavailable
from tfexport.core.files import digest
from tfexport.runtime import cuda, gpus, tensorrt
from tfexport.runtime.engine_runner import Engine


class ForeignEngine(Engine):
    def __init__(self, file: ArtifactFile, gpu: gpus.Gpu, library: tensorrt.Library) -> None:
        self._name, self._metadata = str(file.path), file.header or {}
        self._image: TensorSpec
        known: dict[str, Any] = {"flavour": library.flavour, "version": library.version, "target": (gpu.capability,)}
        record = EngineRecord(sha256=digest(file.data), kernels=None, attentions=(), **known)
        try:
            super().__init__(file.data, None, record, gpu, library)
        except Unavailable as error:
            remedy = "It runs only with the TensorRT release and the kind of GPU that built it. Or pass its .onnx file."
            raise Unavailable(error.cause, remedy) from error

    def _described(self, contract: Contract | None) -> Contract:
        engine, trt = self._engine, self.library.trt
        names = sorted(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        types = {it: np.dtype(trt.nptype(engine.get_tensor_dtype(it))) for it in names}
        taken = [it for it in names if engine.get_tensor_mode(it) == trt.TensorIOMode.INPUT]
        declared = [(it, types[it].name, list(engine.get_tensor_shape(it))) for it in taken]
        self._image = image = foreign.image_input(self._name, self._metadata, declared)
        execution = self.new_execution()
        arrays = {it: np.empty(tuple(execution.get_tensor_shape(it)), types[it]) for it in names if it not in taken}
        with contextlib.closing(cuda.Stream()) as stream:
            addresses: dict[str, int] = {}
            for name, array in {image.name: (trial := foreign.trial_image(image)), **arrays}.items():
                execution.set_tensor_address(name, addresses.setdefault(name, stream.allocate(array.nbytes)))
            stream.upload(addresses[image.name], trial)
            if not execution.execute_async_v3(int(stream)):
                raise Unavailable(f"{self.backend} failed to run {self._name}.", "")
            for name, array in arrays.items():
                stream.download(array, addresses[name])
            stream.synchronize()
        return foreign.foreign_contract(
            self._name, self._metadata, image, arrays, foreign.precision_of(self._metadata, image)
        )

    def new_execution(self) -> Any:
        execution = super().new_execution()
        if -1 in tuple(self._engine.get_tensor_shape(self._image.name)):
            execution.set_input_shape(self._image.name, self._image.shape)
        return execution
