"""The CUDA layer on a real driver, with PyTorch's kernels as the work. These need a GPU, but no TensorRT."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tfexport.bench.monitor import Monitor
from tfexport.runtime import cuda, gpus

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("not torch.cuda.is_available()", reason="this PyTorch cannot use the GPU"),
]
COUNT = 2**20


@pytest.fixture
def stream():
    with cuda.using(0), contextlib.closing(cuda.Stream()) as opened:
        yield opened


def on_gpu(address, shape=(COUNT,), dtype=np.float32):
    interface = {"shape": shape, "typestr": np.dtype(dtype).str, "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def on(stream):
    return torch.cuda.stream(torch.cuda.ExternalStream(int(stream)))


def test_the_driver_nvml_and_pytorch_name_one_gpu():
    gpu, (major, minor) = gpus.choose(0), torch.cuda.get_device_capability(0)
    assert (gpu.name, gpu.capability) == (torch.cuda.get_device_name(0), 10 * major + minor)
    monitor = Monitor(gpu)
    monitor.sample()
    state = monitor.state()
    assert state.name == gpu.name and (state.driver is None or min(state.sm_clock_mhz) > 0)


def test_a_captured_graph_reads_each_new_input(stream):
    host, address = stream.pinned((COUNT,), np.float32), stream.allocate(4 * COUNT)
    tensor = on_gpu(address)

    def work():
        with on(stream):
            tensor.mul_(2).add_(1)

    work()
    stream.synchronize()
    launch = stream.capture(work)
    for seed in range(3):
        host[:] = values = np.random.default_rng(seed).integers(0, 1000, COUNT)
        stream.upload(address, host)
        launch()
        stream.download(host, address)
        stream.synchronize()
        np.testing.assert_array_equal(host, 2 * values + 1)


def test_a_failed_capture_leaves_the_stream_usable(stream):
    assert stream.capture(stream.synchronize) is None
    host, address = stream.pinned((4,), np.float32), stream.allocate(16)
    stream.upload(address, np.arange(4, dtype=np.float32))
    stream.download(host, address)
    stream.synchronize()
    assert host.tolist() == [0, 1, 2, 3]


def test_events_time_what_the_host_waits_for(stream):
    matrix = torch.rand(4096, 4096, device="cuda")
    torch.cuda.synchronize()

    def work():
        with on(stream):
            for _ in range(20):
                matrix @ matrix

    stream.time(work)
    start = time.perf_counter()
    milliseconds = stream.time(work)
    assert 0.8 < milliseconds / ((time.perf_counter() - start) * 1e3) <= 1


@pytest.mark.parametrize("named", [True, False])
def test_a_producer_is_awaited(named):
    producer, matrix = torch.cuda.Stream(), torch.rand(4096, 4096, device="cuda")
    with torch.cuda.stream(producer):
        for _ in range(50):
            matrix @ matrix
    assert not producer.query()
    cuda.await_producer(matrix.data_ptr(), producer.cuda_stream if named else None)
    assert producer.query()


def test_any_thread_may_use_the_context(stream):
    def round_trip(value):
        with cuda.using(0), contextlib.closing(cuda.Stream()) as own:
            host, address = own.pinned((8,), np.int32), own.allocate(32)
            own.upload(address, np.full(8, value, np.int32))
            own.download(host, address)
            own.synchronize()
            return int(host.sum())

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(round_trip, range(16))) == list(range(0, 128, 8))
