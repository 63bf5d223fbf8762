"""The logic of the TensorRT runner, on stand-ins. test_gpu.py has what needs a card."""

import json
import os
import shutil

import cv2
import numpy as np
import pytest

from tests.runtime.test_detector import assert_same
from tests.support.fake_gpu import LEGACY_STREAM, PER_THREAD_STREAM, FakeGpu, GpuArray
from tfexport import BadInput, Detector, Unavailable
from tfexport.runtime import gpus, kernel_cache, onnx_runner
from tfexport.runtime.loading import open_artifact
from tfexport.runtime.workers import WORKERS


@pytest.fixture
def gpu(monkeypatch, batched):
    return FakeGpu(monkeypatch, batched.onnx, [("GeForce RTX 4090", 89), ("RTX A4000", 86), ("H100", 90)])


@pytest.fixture
def expected(batched, photographs):
    with Detector(batched.onnx, "cpu") as detector:
        return detector(photographs)


@pytest.fixture
def engine(batched, tmp_path):
    shutil.copytree(batched.engine.parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / batched.engine.name


def test_a_call_is_one_graph_launch(gpu, engine, photographs, expected):
    with Detector(engine) as detector:
        gpu.driver.calls.clear()
        assert_same(detector(photographs), expected)
        work = ["cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync", "cuStreamSynchronize"]
        assert gpu.driver.calls == ["cuCtxPushCurrent", *work, "cuCtxPopCurrent"]


def test_nothing_is_captured_once_the_detector_is_open(gpu, engine, photographs):
    """The caller's torch.cuda.synchronize() would be illegal just then."""
    with Detector(engine) as detector:
        assert gpu.driver.calls.count("cuStreamBeginCapture") == WORKERS
        gpu.driver.calls.clear()
        assert len(list(detector.stream(photographs * 20))) == 40
        detector(GpuArray(np.zeros((96, 128, 3), np.uint8)))
        assert "cuStreamBeginCapture" not in gpu.driver.calls


def test_a_gpu_with_room_for_one_batch_still_streams(gpu, engine, photographs, expected):
    gpu.driver.memory_left = 300_000
    with Detector(engine) as detector:
        assert_same(list(detector.stream(photographs * 9)), expected * 9)
        assert len(gpu.executions) == 1


@pytest.mark.parametrize("fault", ["capture fails", "not capturable"])
def test_plain_enqueue_gives_the_same(gpu, engine, photographs, expected, fault):
    gpu.driver.capture_fails, gpu.capturable = fault == "capture fails", fault != "not capturable"
    with Detector(engine) as detector:
        assert_same(detector(photographs), expected)
        assert "without a CUDA graph" in detector.backend
    assert "cuGraphLaunch" not in gpu.driver.calls


def test_device_is_the_one_asked_for_and_others_contexts_survive(gpu, engine, photographs):
    gpu.driver.stack.append("PyCUDA's")
    with Detector(engine, "cuda:1") as detector:
        detector(photographs * 9)
        assert "A4000" in detector.backend
    assert (gpu.driver.used_contexts, gpu.driver.stack) == ({2}, ["PyCUDA's"])


@pytest.mark.parametrize("ending", ["close", "garbage", "refused", "out of memory"])
def test_everything_is_freed(gpu, engine, photographs, ending):
    if ending in ("close", "garbage"):
        detector = Detector(engine)
        detector(photographs * 9)
        assert gpu.driver.live
        if ending == "close":
            detector.close()
        del detector
    else:
        gpu.refuses_plan, gpu.driver.memory_left = ending == "refused", 150_000
        with pytest.raises(Unavailable, match=r"refused|OUT_OF_MEMORY"):
            Detector(engine)
    assert not gpu.driver.live and not gpu.executions


def test_the_context_outlives_every_detector(gpu, engine):
    for _ in range(2):
        Detector(engine).close()
    assert [it for it in gpu.driver.calls if "PrimaryCtx" in it] == ["cuDevicePrimaryCtxRetain"]


def test_a_failed_enqueue_gives_its_reason_and_leaves_no_execution_in_the_traceback(gpu, engine):
    gpu.complaint = "Cask Error in checkCaskExecError"
    with pytest.raises(Unavailable, match="Cask Error") as caught:
        Detector(engine)
    assert caught.tb and not gpu.executions


def test_a_runtime_that_cannot_start(gpu, engine, monkeypatch):
    def null(logger):
        gpu.log_error("CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr("tensorrt_rtx.Runtime", null)
    with pytest.raises(Unavailable, match=r"(?s)error: 35.*update the driver"):
        Detector(engine)


def test_timing_on_a_driver_older_than_the_bindings(gpu, engine):
    runner, gpu.driver.version = open_artifact(engine), 12060
    with runner:
        assert runner.time_network() == 1.25


@pytest.mark.parametrize(
    ("owner", "stream", "wait"),
    [(77, None, (77, None)), (77, LEGACY_STREAM, (77, 1)), (77, PER_THREAD_STREAM, (77, None)), (0, None, (2, None))],
)
def test_a_gpu_frame_waits_for_its_producer(gpu, engine, owner, stream, wait):
    gpu.driver.owner, gpu.driver.owning_gpu = owner, 1
    with Detector(engine) as detector:
        detector(GpuArray(np.zeros((96, 128, 3), np.uint8), stream=stream))
    assert gpu.driver.waits == [wait]


def test_runtime_cache_persists(gpu, engine, monkeypatch, tmp_path):
    monkeypatch.setenv("TFEXPORT_CACHE", str(tmp_path / "cache"))
    for _ in range(2):
        Detector(engine).close()
    assert gpu.loaded_caches == [b"compiled kernels"]


def test_only_the_runtime_caches_used_last_are_kept(gpu, engine, monkeypatch, tmp_path):
    monkeypatch.setenv("TFEXPORT_CACHE", str(folder := tmp_path / "cache"))
    folder.mkdir()
    old = [f"runtime-{index:024x}-sm89.bin" for index in range(kernel_cache.KEPT + 3)]
    others = ["runtime-notes.bin", "timing-10.3.0-Orin.bin"]
    for age, name in enumerate(others + old):
        (folder / name).write_bytes(b"old")
        os.utime(folder / name, (age, age))
    assert kernel_cache.read(old[0]) == b"old"
    Detector(engine).close()
    left = {path.name for path in folder.iterdir()}
    assert len(left) == kernel_cache.KEPT + len(others)
    assert set(others + old) - left == set(old[1:5])


def test_gpu_frames_never_visit_the_host(gpu, engine, photographs):
    frames = [cv2.resize(photograph, (128, 96)) for photograph in (*photographs, photographs[0][::2])]
    with Detector(engine) as detector:
        expected = detector(frames)
        gpu.driver.calls.clear()
        assert_same(detector([GpuArray(frame) for frame in frames[::-1]]), expected[::-1])
        assert "cuMemcpyHtoDAsync" not in gpu.driver.calls
        assert "cuCtxSynchronize" in gpu.driver.calls
        assert_same(detector([frames[1], GpuArray(frames[0])]), expected[1::-1])
        for bad, message in [(photographs[0], "takes uint8"), (np.asfortranarray(frames[0]), "contiguous")]:
            with pytest.raises(BadInput, match=message):
                detector([GpuArray(frames[2]), GpuArray(bad)])
        assert_same(detector(frames), expected)


def test_wrong_gpu_or_version(gpu, engine):
    with pytest.raises(Unavailable, match=r"(?s)Built for: .*sm89.*Present: H100 \(sm90\).*tfexport build"):
        Detector(engine, 2)
    with pytest.raises(Unavailable, match="no GPU 3"):
        Detector(engine, 3)
    manifest = json.loads(engine.with_suffix(".json").read_text())
    manifest["engine"]["version"] = "1.2.0.44"
    engine.with_suffix(".json").write_text(json.dumps(manifest))
    with pytest.raises(Unavailable, match=r"(?s)Built for: TensorRT-RTX 1\.2.*Present: Tensor.*rtx-cu13==1\.2\.0"):
        Detector(engine)


def test_no_gpu_wrong_hash_or_no_manifest(engine, monkeypatch):
    monkeypatch.setattr(gpus, "present", list)
    with pytest.raises(Unavailable, match=r"(?s)Present: no NVIDIA GPU.*\.onnx"):
        Detector(engine)
    engine.write_bytes(engine.read_bytes()[:-1])
    with pytest.raises(BadInput, match=r"Built: SHA-256 .* Present: "):
        Detector(engine)
    engine.with_suffix(".json").unlink()
    with pytest.raises(BadInput, match="has no manifest"):
        Detector(engine)


def test_onnx_falls_back_to_the_cpu_and_says_so(gpu, batched, monkeypatch):
    real = onnx_runner.open_session

    def without_cudnn(model, cuda_device, **options):
        if cuda_device is not None:
            raise RuntimeError("libcudnn.so.9 is missing")
        return real(model)

    monkeypatch.setattr(onnx_runner, "open_session", without_cudnn)
    monkeypatch.setattr(onnx_runner.ort, "preload_dlls", lambda: None)
    with Detector(batched.onnx) as detector:
        assert "CPU (no CUDA: " in detector.backend
    with pytest.raises(Unavailable, match="cannot use GPU 0"):
        Detector(batched.onnx, 0)
