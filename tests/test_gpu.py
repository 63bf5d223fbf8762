"""What only a card can show: `pytest -m gpu`."""

import cv2
import pytest
import torch

import tfexport
from tests.test_detector import assert_same
from tfexport import Detector
from tfexport.runtime import cuda

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def built(checkpoint, tmp_path_factory):
    return tfexport.build(checkpoint, imgsz=(96, 128), out=tmp_path_factory.mktemp("gpu"))


@pytest.fixture
def frame(photographs):
    return cv2.resize(photographs[0], (128, 96))


def test_default_model_runs_and_fuses(tmp_path):
    engine = tfexport.build(out=tmp_path).record.engine
    assert engine.check.images == 2
    assert [it.fused for it in engine.attentions] == [True] * 3


@pytest.mark.parametrize("name", ["yolo11n", "yolo11n-transformer"])
def test_engines_agree_with_pytorch(data, tmp_path, name):
    artifact = tfexport.build(data / "models" / f"{name}.pt", data=data / "coco" / "data.yaml", out=tmp_path)
    assert artifact.record.engine.check["agreement"] >= 99


def test_graph_and_plain_enqueue_agree(built, frame, monkeypatch):
    with Detector(built.engine) as graph:
        assert "without a CUDA graph" not in graph.backend
        monkeypatch.setattr(cuda.Stream, "capture", lambda stream, work: None)
        with Detector(built.engine) as plain:
            assert_same([plain(frame)], [graph(frame)])


def test_torch_frame(built, frame):
    with Detector(built.engine) as detector:
        assert_same([detector(torch.from_numpy(frame).cuda())], [detector(frame)])


def test_pycuda_frame_in_its_own_context(built, frame):
    pycuda = pytest.importorskip("pycuda.driver")
    from pycuda import gpuarray

    pycuda.init()
    context = pycuda.Device(0).make_context()
    try:
        with Detector(built.engine) as detector:
            assert_same([detector(gpuarray.to_gpu(frame))], [detector(frame)])
        assert (gpuarray.to_gpu(frame).get() == frame).all()
    finally:
        context.pop()


def test_closing_returns_the_memory(built, frame):
    def cycle():
        with Detector(built.engine) as detector:
            detector([frame] * 9)
        return torch.cuda.mem_get_info()[0]

    free = [cycle() for _ in range(12)]
    assert free[1] - free[-1] < 8 * 2**20


def test_onnx_uses_cuda(built, frame):
    with Detector(built.onnx, 0) as detector:
        assert "CUDA on" in detector.backend
        assert len(detector(frame)) > 0
