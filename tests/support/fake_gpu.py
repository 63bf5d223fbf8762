"""Stand-ins for the CUDA driver and TensorRT's runtime, held to the real modules' signatures.

Work on a stream happens only when the stream is synchronized, so a missing wait gives a wrong answer.
The "engine" computes with ONNX Runtime. This tests our logic; only `pytest -m gpu` tests a GPU.
`pytest -m gpu -p tests.support.fake_gpu` rehearses those tests on the stand-ins, which shows only their own mistakes.
"""

import copy
import ctypes
import functools
import inspect
import itertools
import json
import os
import tempfile
import threading
import weakref
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
from cuda.bindings import driver

from tfexport.engines import builder, toolchain
from tfexport.runtime import cuda, tensorrt

OK = driver.CUresult.CUDA_SUCCESS
NEEDS_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush")
ILLEGAL_IN_CAPTURE = ("cuMemAlloc", "cuMemHostAlloc", "cuMemFree", "cuCtxSynchronize", "cuStreamSynchronize")
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)
def _elapsed_time(milliseconds, start, end):
    milliseconds[0] = 1.25
    return 0


class FakeDriver:
    def __init__(self, gpus):
        self.gpus = gpus
        self.live = {}  # handle or address -> what it stands for
        self.owner = 0  # the context of a caller's array; 0 for memory from a pool
        self.owning_gpu = 0
        self.waits = []  # the contexts, and the default streams, that were synchronized
        self.version = 13000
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
            assert not (vars(self._threads).get("capturing") and name.startswith(ILLEGAL_IN_CAPTURE)), name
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
    def _EventRecord(self, event, stream): ...

    def _CtxSynchronize(self):
        self.waits.append((self.stack[-1], None))

    def _DriverGetVersion(self):
        return self.version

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
        return device + 1

    def _CtxPushCurrent(self, context):
        self.stack.append(int(context))
        self.used_contexts.add(int(context))

    def _CtxPopCurrent(self):
        return self.stack.pop()

    def _PointerGetAttribute(self, attribute, address):
        return {"CONTEXT": driver.CUcontext(self.owner), "ORDINAL": self.owning_gpu}[attribute.name.split("_")[-1]]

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
        if stream in (LEGACY_STREAM, PER_THREAD_STREAM):
            self.waits.append((self.stack[-1], stream))
            return
        state = self.live[stream]
        assert state.capture is None, "synchronized during capture"
        while state.pending:
            state.pending.pop(0)()

    def _StreamBeginCapture(self, stream, mode):
        self.live[stream].capture, self._threads.capturing = [], True

    def _StreamEndCapture(self, stream):
        self._threads.capturing = False
        captured, self.live[stream].capture = self.live[stream].capture, None
        return driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED if self.capture_fails else self._new(captured)

    def _GraphInstantiate(self, graph, flags):
        return self._new(self.live[graph])

    def _GraphLaunch(self, graph, stream):
        for work in self.live[graph]:
            self.submit(stream, work)

    def _EventCreate(self, flags):
        return self._new("event")

    def _GetProcAddress(self, name, version, flags):
        assert name == b"cuEventElapsedTime" and version <= self.version
        return ctypes.cast(_elapsed_time, ctypes.c_void_p).value


class FakeGpu:
    """Every plan computes `onnx`; with None, each computes the graph that the real builder made it from.

    With `standard`, TensorRT-RTX also goes by the name of standard TensorRT, whose calls it mostly has.
    """

    def __init__(self, monkeypatch, onnx=None, gpus=(("GeForce RTX 4090", 89),), standard=False):
        self.trt = trt = pytest.importorskip("tensorrt_rtx")  # not at the top: a Jetson runs its importers' GPU tests
        self.driver = FakeDriver(gpus)
        self.session = onnx and _open_session(onnx.read_bytes())
        self.capturable = True
        self.refuses_plan = False
        self.complaint = None  # with which every enqueue fails
        self.loaded_caches = []
        self.executions = weakref.WeakSet()
        self._library, self._graphs, build = tensorrt.load("rtx"), {}, builder._build

        def remembering(graph, *arguments):
            built = build(graph, *arguments)
            self._graphs[built.plan] = graph
            return built

        runtime = _like(trt.Runtime)
        runtime.deserialize_cuda_engine.side_effect = lambda plan: None if self.refuses_plan else self._engine(plan)
        monkeypatch.setattr(builder, "_build", remembering)
        monkeypatch.setattr(cuda, "driver", self.driver)
        monkeypatch.setattr(cuda, "using", functools.cache(cuda.using.__wrapped__))  # of this driver's contexts
        monkeypatch.setattr(cuda, "_elapsed_time", cuda._elapsed_time.__wrapped__)
        monkeypatch.setattr(self._library.trt, "Runtime", lambda logger: runtime)
        monkeypatch.setattr(toolchain, "_has_standard", lambda: standard)
        if standard:
            other = copy.copy(self._library)
            other.flavour, other.version, other.title = "tensorrt", "10.3.0", "TensorRT 10.3.0"
            monkeypatch.setattr(tensorrt, "load", {"rtx": self._library, "tensorrt": other}.get)

    def _engine(self, plan):
        assert self.driver.stack, "an engine was loaded without a context"
        trt, session = self.trt, self.session or _open_session(self._graphs[bytes(plan)])
        tensors = {it.name: it for it in (*session.get_inputs(), *session.get_outputs())}
        engine, config, cache = _like(trt.ICudaEngine), _like(trt.IRuntimeConfig), _like(trt.IRuntimeCache)
        engine.get_tensor_shape.side_effect = lambda name: trt.Dims(tensors[name].shape)
        engine.get_tensor_dtype.side_effect = lambda name: getattr(trt, _dtype(tensors[name]))
        engine.num_io_tensors, engine.get_tensor_name.side_effect = len(tensors), list(tensors).__getitem__
        engine.get_tensor_mode.side_effect = lambda name: (
            trt.TensorIOMode.INPUT if name == session.get_inputs()[0].name else trt.TensorIOMode.OUTPUT
        )
        engine.device_memory_size_v2 = 1000
        engine.create_runtime_config.return_value = config
        engine.create_execution_context.side_effect = lambda *config: FakeExecution(self, session, tensors)
        engine.create_engine_inspector.return_value = inspector = _like(trt.EngineInspector)
        inspector.get_engine_information.return_value = json.dumps({"Layers": [{"Name": "all of it"}]})
        config.create_runtime_cache.return_value = cache
        cache.serialize.return_value = b"compiled kernels"
        cache.deserialize.side_effect = self.loaded_caches.append
        return engine

    def log_error(self, message):
        self._library.logger.log(self.trt.ILogger.Severity.ERROR, message)


class FakeExecution:
    """No mock, whose cycles would hide when the last reference goes."""

    def __init__(self, gpu, session, tensors):
        assert all(hasattr(gpu.trt.IExecutionContext, name) for name in vars(FakeExecution) if name[0] != "_")
        self._gpu, self._session, self._tensors, self._addresses, self._warm = gpu, session, tensors, {}, False
        gpu.executions.add(self)

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def get_tensor_shape(self, name):
        return self._gpu.trt.Dims(self._tensors[name].shape)

    def is_stream_capturable(self, stream):
        return self._gpu.capturable

    def execute_async_v3(self, stream_handle):
        assert type(stream_handle) is int  # TensorRT 10.3 takes nothing else
        assert self._warm or self._gpu.driver.live[stream_handle].capture is None, "the first enqueue was captured"
        self._warm = True
        if self._gpu.complaint:
            self._gpu.log_error(self._gpu.complaint)
            return False
        self._gpu.driver.submit(stream_handle, self._compute)
        return True

    def _compute(self):
        view, outputs = self._gpu.driver.view, [it.name for it in self._session.get_outputs()]
        arrays = {
            name: view(self._addresses[name], it.shape, np.dtype(_dtype(it))) for name, it in self._tensors.items()
        }
        feed = {name: array for name, array in arrays.items() if name not in outputs}
        for name, result in zip(outputs, self._session.run(None, feed), strict=True):
            arrays[name][:] = result


class GpuArray:
    """What torch, CuPy and PyCUDA show of an array."""

    def __init__(self, array, **keys):
        self._array = array
        self.__cuda_array_interface__ = {**array.__array_interface__, "version": 3, **keys}


def pytest_addoption(parser):
    parser.addoption("--as-standard", action="store_true", help="let the stand-in pass for standard TensorRT")


def pytest_configure(config):
    os.environ["TFEXPORT_CACHE"] = tempfile.mkdtemp()  # the GPU tests use the machine's own
    FakeGpu(pytest.MonkeyPatch(), standard=config.getoption("--as-standard"))


def _open_session(model):
    from tfexport.runtime.onnx_runner import open_session

    return open_session(model)


def _like(kind):
    return create_autospec(kind, instance=True, spec_set=True)


def _dtype(tensor):
    return {"tensor(uint8)": "uint8", "tensor(int32)": "int32", "tensor(float)": "float32"}[tensor.type]
