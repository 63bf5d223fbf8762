"""Stand-ins for the CUDA driver and TensorRT's runtime, held to the real modules' signatures.

Work on a stream happens only when the stream is synchronized, so a missing wait gives a wrong answer.
The "engine" computes with ONNX Runtime. This tests our logic; only `pytest -m gpu` tests a GPU.
"""

import ctypes
import inspect
import itertools
import threading
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import tensorrt_rtx as trt
from cuda.bindings import driver

from tfexport.runtime import cuda, tensorrt
from tfexport.runtime.onnx_runner import open_session

OK = driver.CUresult.CUDA_SUCCESS
NEEDS_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush", "cuCtxGetCurrent")


class FakeDriver:
    def __init__(self, gpus):
        self.gpus = gpus
        self.live = {}  # handle or address -> what it stands for
        self.retained = 0
        self.calls = []
        self.capture_fails = False
        self.memory_left = 2**40
        self.used_contexts = set()
        self._threads = threading.local()
        self._handles = itertools.count(100)

    def __getattr__(self, name):
        real = getattr(driver, name)
        if not name.startswith("cu"):
            return real  # an enum

        def call(*arguments):
            inspect.signature(real).bind(*arguments)
            assert self.stack or name.startswith(NEEDS_NO_CONTEXT), f"{name} without a context"
            self.calls.append(name)
            result = getattr(self, f"_{name[2:]}")(*arguments)
            return (result,) if isinstance(result, driver.CUresult) else (OK,) if result is None else (OK, result)

        return call

    @property
    def stack(self):
        return vars(self._threads).setdefault("stack", [])

    def submit(self, stream, work):
        state = self.live[stream]
        assert state.context == self.stack[-1]
        (state.pending if state.capture is None else state.capture).append(work)

    def view(self, address, shape, dtype):
        return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(np.ctypeslib.as_ctypes_type(dtype))), shape)

    def _new(self, thing):
        handle = next(self._handles)
        self.live[handle] = thing
        return handle

    def _free(self, handle):
        del self.live[handle]

    _MemFree = _MemFreeHost = _StreamDestroy = _GraphDestroy = _GraphExecDestroy = _EventDestroy = _free

    def _Init(self, flags): ...
    def _CtxSynchronize(self): ...
    def _EventRecord(self, event, stream): ...

    def _DeviceGetCount(self):
        return len(self.gpus)

    def _DeviceGet(self, index):
        return index

    def _DeviceGetName(self, length, device):
        return self.gpus[device][0].encode().ljust(length, b"\0")

    def _DeviceGetPCIBusId(self, length, device):
        return f"0000:0{device}:00.0".encode().ljust(length, b"\0")

    def _DeviceGetAttribute(self, attribute, device):
        return divmod(self.gpus[device][1], 10)[attribute.name.endswith("MINOR")]

    def _DevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return device + 1

    def _DevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def _CtxPushCurrent(self, context):
        self.stack.append(context)
        self.used_contexts.add(context)

    def _CtxPopCurrent(self):
        return self.stack.pop()

    def _CtxGetCurrent(self):
        return self.stack[-1]

    def _PointerGetAttribute(self, attribute, address):
        return driver.CUcontext(0)

    def _MemAlloc(self, size, flags=0):
        self.memory_left -= size
        if self.memory_left < 0:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        memory = np.full(size, 0xFF, np.uint8)
        self.live[memory.ctypes.data] = memory
        return memory.ctypes.data

    _MemHostAlloc = _MemAlloc

    def _MemcpyAsync(self, target, source, size, stream):
        self.submit(stream, lambda: ctypes.memmove(target, source, size))

    _MemcpyHtoDAsync = _MemcpyDtoHAsync = _MemcpyAsync

    def _StreamCreate(self, flags):
        return self._new(SimpleNamespace(pending=[], capture=None, context=self.stack[-1]))

    def _StreamSynchronize(self, stream):
        state = self.live[stream]
        assert state.capture is None, "synchronized during capture"
        while state.pending:
            state.pending.pop(0)()

    def _StreamBeginCapture(self, stream, mode):
        self.live[stream].capture = []

    def _StreamEndCapture(self, stream):
        captured, self.live[stream].capture = self.live[stream].capture, None
        return driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED if self.capture_fails else self._new(captured)

    def _GraphInstantiate(self, graph, flags):
        return self._new(self.live[graph])

    def _GraphLaunch(self, graph, stream):
        for work in self.live[graph]:
            self.submit(stream, work)

    def _EventCreate(self, flags):
        return self._new("event")

    def _EventElapsedTime(self, start, end):
        return 1.25


class FakeGpu:
    def __init__(self, monkeypatch, onnx, gpus=(("GeForce RTX 4090", 89),)):
        self.driver = FakeDriver(gpus)
        self.session = open_session(onnx.read_bytes())
        self.capturable = True
        self.refuses_plan = False
        self.loaded_caches = []
        runtime = _like(trt.Runtime)
        runtime.deserialize_cuda_engine.side_effect = lambda plan: None if self.refuses_plan else self._engine()
        monkeypatch.setattr(cuda, "driver", self.driver)
        monkeypatch.setattr(tensorrt.load("rtx").trt, "Runtime", lambda logger: runtime)

    def _engine(self):
        tensors = {it.name: it for it in (*self.session.get_inputs(), *self.session.get_outputs())}
        engine, config, cache = _like(trt.ICudaEngine), _like(trt.IRuntimeConfig), _like(trt.IRuntimeCache)
        engine.get_tensor_shape.side_effect = lambda name: trt.Dims(tensors[name].shape)
        engine.get_tensor_dtype.side_effect = lambda name: getattr(trt, _dtype(tensors[name]))
        engine.device_memory_size_v2 = 1000
        engine.create_runtime_config.return_value = config
        engine.create_execution_context.side_effect = lambda config: self._execution(tensors)
        config.create_runtime_cache.return_value = cache
        cache.serialize.return_value = b"compiled kernels"
        cache.deserialize.side_effect = self.loaded_caches.append
        return engine

    def _execution(self, tensors):
        addresses = {}

        def compute():
            arrays = {
                name: self.driver.view(addresses[name], it.shape, np.dtype(_dtype(it))) for name, it in tensors.items()
            }
            outputs = [it.name for it in self.session.get_outputs()]
            feed = {name: array for name, array in arrays.items() if name not in outputs}
            for name, result in zip(outputs, self.session.run(None, feed), strict=True):
                arrays[name][:] = result

        execution = _like(trt.IExecutionContext)
        execution.set_tensor_address.side_effect = lambda name, address: not addresses.update({name: address})
        execution.is_stream_capturable.side_effect = lambda stream: self.capturable
        execution.execute_async_v3.side_effect = lambda stream: not self.driver.submit(stream, compute)
        return execution


class GpuArray:
    """What torch, CuPy and PyCUDA show of an array."""

    def __init__(self, array):
        self._array = array
        self.__cuda_array_interface__ = {**array.__array_interface__, "version": 3}


def _like(kind):
    return create_autospec(kind, instance=True, spec_set=True)


def _dtype(tensor):
    return {"tensor(uint8)": "uint8", "tensor(int32)": "int32", "tensor(float)": "float32"}[tensor.type]
