"""TensorRT engines: pinned buffers, and the network as one CUDA graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import EngineRecord
from tfexport.core.errors import BadInput, Unavailable
from tfexport.runtime import cuda, gpus, kernel_cache, tensorrt
from tfexport.runtime.layouts import feed
from tfexport.runtime.runner import Outputs, Runner


class Engine:
    """A deserialized plan, which lives until the last of its runners closes."""

    contract: Contract

    def __init__(
        self, plan: bytes, contract: Contract | None, record: EngineRecord, gpu: gpus.Gpu, library: tensorrt.Library
    ) -> None:
        self.library = library
        self.backend = f"{library.title} on {gpu.name}"
        self.users = 0
        self._cache_name = kernel_cache.name(record, gpu)
        self._runtime: Any = None
        self._engine: Any = None
        self._config: Any = None
        self._cache: Any = None
        self.context = cuda.using(gpu.index)
        try:
            with self.context:
                self._load(plan, record)
                self.contract = self._described(contract)
        except BaseException:
            self.close()
            raise

    def _load(self, plan: bytes, record: EngineRecord) -> None:
        with self.library.logging() as log:
            self._runtime = self.library.start("Runtime", log)
            if record.version_compatible:  # its plan holds the runtime that it was built with
                self._runtime.engine_host_code_allowed = True
                tensorrt.load_lean()
            self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise Unavailable(
                f"{self.backend} refused the engine: {log.reason}", "Check this machine: `tfexport inspect`."
            )
        self.gpu_bytes: int = len(plan) + self._engine.device_memory_size_v2
        if self.library.flavour == "rtx":  # it compiles kernels on the GPU that runs them
            self._config = self._engine.create_runtime_config()
            self._cache = self._config.create_runtime_cache()
            if stored := kernel_cache.read(self._cache_name):
                self._cache.deserialize(stored)  # refused, and left empty, after a driver or GPU change
            self._config.set_runtime_cache(self._cache)

    def _described(self, contract: Contract | None) -> Contract:
        assert contract
        for name, kind, shape in (contract.input, *contract.outputs):
            dtype = getattr(self.library.trt, kind)
            found = tuple(self._engine.get_tensor_shape(name)), self._engine.get_tensor_dtype(name)
            if found != (shape, dtype):
                raise BadInput(
                    f"the engine's {name!r} is {found}, but its manifest says {(shape, dtype)}.", "Build it again."
                )
        return contract

    def new_execution(self) -> Any:
        with self.library.logging() as log:
            execution = self._engine.create_execution_context(*([] if self._config is None else [self._config]))
        if execution is None:
            raise Unavailable(
                f"{self.backend} cannot start the engine: {log.reason}", "Check free GPU memory with `nvidia-smi`."
            )
        return execution

    def save_cache(self) -> None:
        compiled = None if self._cache is None else self._cache.serialize()
        if compiled is not None:
            kernel_cache.write(self._cache_name, bytes(compiled))

    def close(self) -> None:
        with self.context:  # TensorRT frees on the last reference, and each of these needs the next alive
            self._config = None
            self._cache = None
            self._engine = None
            self._runtime = None


class EngineRunner(Runner):
    on_gpu = captures = True
    clock = "CUDA events"

    def __init__(self, engine: Engine) -> None:
        self.contract, self.backend = engine.contract, engine.backend
        self._engine: Engine | None = engine
        self._context = engine.context
        self._stream: cuda.Stream
        self._execution: Any = None  # the only reference: it must go before the engine does
        self._gpu_slots: set[int] = set()
        engine.users += 1
        try:
            with self._context:
                self._stream = cuda.Stream()
                specs = (self.contract.input, *self.contract.outputs)
                pinned = {spec.name: self._stream.pinned(spec.shape, np.dtype(spec.dtype).type) for spec in specs}
                self._addresses = {name: self._stream.allocate(array.nbytes) for name, array in pinned.items()}
                self._tensor, self._gpu_input = pinned.pop(specs[0].name), self._addresses[specs[0].name]
                self._outputs: Outputs = pinned
                self._native = self.contract.tensors.takes_pixels
                self.input = self._tensor if self._native else np.zeros(self.contract.input_shape, np.uint8)
                self._launch = self._capture(engine)
                if engine.users == 1:
                    engine.save_cache()
        except BaseException:
            self.close()
            raise

    def _run(self) -> Outputs:
        if not self._native:
            (self._tensor[:],) = feed(self.contract, self.input).values()
        with self._context:
            self._upload()
            self._launch()
            for name, array in self._outputs.items():
                self._stream.download(array, self._addresses[name])
            self._stream.synchronize()
        return self._outputs

    def _upload(self) -> None:
        on_gpu, self._gpu_slots = self._gpu_slots, set()
        if not on_gpu:
            self._stream.upload(self._gpu_input, self._tensor)
            return
        for slot, image in enumerate(self.input):
            if slot not in on_gpu:
                self._stream.upload(self._gpu_input + slot * image.nbytes, image)

    def take_gpu_frame(self, slot: int, frame: Any) -> None:
        if not self._native:
            raise BadInput("a frame on the GPU needs the native layout.", "Build the engine without --layout.")
        image = self.input[slot]
        address, producer = _gpu_address(frame.__cuda_array_interface__, image)
        with self._context:
            cuda.await_producer(address, producer)
            self._stream.copy(self._gpu_input + slot * image.nbytes, address, image.nbytes)
            self._stream.synchronize()  # the caller may now overwrite its frame
        self._gpu_slots.add(slot)

    def forget_gpu_frames(self) -> None:
        self._gpu_slots.clear()

    def time_network(self) -> float:
        with self._context:
            return self._stream.time(self._launch)

    def own_gpu_bytes(self) -> int:
        assert self._engine
        return self._engine.gpu_bytes + sum(array.nbytes for array in (self._tensor, *self._outputs.values()))

    def _capture(self, engine: Engine) -> Callable[[], None]:
        """The network as a CUDA graph, or as plain calls where capture fails. The copies stay outside, as in trtexec.

        So one graph serves frames on the host, frames on the GPU and timing, and nothing is captured later.
        """
        library, stream = engine.library, int(self._stream)
        self._execution = engine.new_execution()

        def enqueue(log: tensorrt.Log | None = None) -> None:
            if not self._execution.execute_async_v3(stream):
                reason = f": {log.reason}" if log else "."
                raise Unavailable(
                    f"{self.backend} failed to run the engine{reason}", "Check the GPU with `nvidia-smi`."
                )

        with library.logging() as log:
            for name, address in self._addresses.items():
                self._execution.set_tensor_address(name, address)  # if it is refused, so is the enqueue
            self._upload()
            enqueue(log)  # the first call does set-up work that cannot be captured
        self._stream.synchronize()
        capturable = library.flavour != "rtx" or self._execution.is_stream_capturable(stream)
        graph = self._stream.capture(enqueue) if capturable else None
        if graph is None:
            self.backend += ", without a CUDA graph"
        return graph or enqueue

    def fork(self) -> "EngineRunner":
        assert self._engine
        return EngineRunner(self._engine)

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is None:
            return
        for pinned in ("input", "_tensor", "_outputs", "_launch"):  # these would point at freed memory
            vars(self).pop(pinned, None)
        with self._context:
            if hasattr(self, "_stream"):
                self._stream.close()
            self._execution = None
        engine.users -= 1
        if not engine.users:
            engine.close()


def _gpu_address(interface: dict[str, Any], like: NDArray[np.uint8]) -> tuple[int, int | None]:
    """The address and the producing stream of a GPU array that is laid out as `like`."""
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    fits = shape == like.shape or (*shape, 1) == like.shape
    if not fits or np.dtype(interface["typestr"]) != np.uint8:
        raise BadInput(
            f"the GPU frame is {np.dtype(interface['typestr'])} {shape}; this engine takes uint8 {like.shape}.",
            "Letterbox it to that shape on the GPU, or pass a NumPy array of any size.",
        )
    if strides is not None and tuple(strides) != like.strides[: len(shape)]:
        raise BadInput("the GPU frame is not contiguous.", "Make it so, as with torch's .contiguous().")
    return interface["data"][0], interface.get("stream")
