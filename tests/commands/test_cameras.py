"""Shapes for a camera, the letterbox in the graph, and sets of sizes."""

import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ultralytics.data.augment import LetterBox

import tfexport
from tests.support.fake_gpu import FakeGpu, GpuArray
from tfexport.artifact.contract import Preprocessing
from tfexport.core.images import find_files, read_image
from tfexport.core.options import Size
from tfexport.models.layouts import to_planes
from tfexport.runtime.letterbox import Preprocessor
from tfexport.runtime.onnx_runner import open_session
from tfexport.runtime.sets import best_fit


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(40, 1200), st.integers(40, 1200), st.sampled_from([32, 64]))
def test_the_shape_for_a_camera_is_the_one_that_ultralytics_predicts_at(height, width, stride):
    theirs = LetterBox(640, auto=True, stride=stride)(image=np.zeros((height, width, 3), np.uint8))
    assert Size(640, 640).fitted_to(Size(height, width), stride) == Size(*theirs.shape[:2])


@pytest.fixture(scope="module")
def for_camera(learned, tmp_path_factory):
    options = {"source_size": "270x480", "letterbox_in_graph": True, "nms": True, "builder": "rtx", "device": "cpu"}
    return tfexport.build(learned("detect").model, imgsz=96, out=tmp_path_factory.mktemp("camera"), **options)


def test_the_graphs_letterbox_is_opencvs_to_a_grey_level(for_camera, photographs):
    frame, expected = cv2.resize(photographs[0], (480, 270)), np.empty((64, 96, 3), np.uint8)
    Preprocessor(expected, Preprocessing()).draw(frame)
    ours = to_planes(torch.from_numpy(frame[None]), for_camera.record.contract)[0].permute(1, 2, 0).numpy()
    assert np.abs(ours - expected).max() <= 1


def test_whole_frames_give_boxes_in_their_own_pixels(for_camera, learned, monkeypatch):
    case = learned("detect")
    image = read_image(find_files(case.images)[0])
    frame, plain = cv2.resize(image, (480, 270)), tfexport.Detector(case.artifact.onnx, "cpu")
    expected = plain(frame)
    assert len(expected) and for_camera.onnx.name == "detect-64x96-fp16-from270x480-nms.onnx"
    detections, count, *_ = open_session(for_camera.onnx.read_bytes()).run(None, {"images": frame[None]})
    np.testing.assert_allclose(detections[0, : count[0], :4], expected.xyxy, atol=1)

    gpu = FakeGpu(monkeypatch, for_camera.onnx)
    with tfexport.Detector(for_camera.engine) as detector:
        for options in ({}, {"conf": 0.251}):  # by the graph's NMS, and by the host's
            np.testing.assert_allclose(detector(frame, **options).xyxy, expected.xyxy, atol=1)
            np.testing.assert_allclose(
                detector(np.kron(frame, np.ones((2, 2, 1), np.uint8)), **options).xyxy, 2 * expected.xyxy, atol=2
            )
        gpu.driver.calls.clear()
        detector(GpuArray(frame))  # the first one also prepares its CUDA graph
        np.testing.assert_allclose(detector(GpuArray(frame)).xyxy, expected.xyxy, atol=1)
        assert "cuMemcpyHtoDAsync" not in gpu.driver.calls


@pytest.mark.parametrize(
    ("frame", "chosen"), [((1080, 1920), 1), ((1920, 1080), 2), ((240, 320), 0), ((900, 1000), 3), ((330, 500), 1)]
)
def test_best_fit(frame, chosen):
    assert best_fit(*frame, ((320, 320), (384, 640), (640, 384), (640, 640))) == chosen


def test_a_set_sends_each_frame_to_its_size_and_keeps_order(cli, checkpoint, photographs, tmp_path):
    result = cli("export", checkpoint, "--imgsz", "64x128", "--imgsz", "128x64", "--batch", "2", "--json")
    wide, tall = paths = [it["files"]["onnx"] for it in json.loads(result.stdout)["artifacts"]]
    frames = [photographs[index] for index in (0, 0, 0, 1, 0, 1, 1)]  # the first is tall, the second wide
    alone = [tfexport.Detector(path, "cpu")(frame) for path, frame in zip((tall, wide), photographs, strict=True)]
    with tfexport.Detector(paths, "cpu") as detector:
        for results in (detector(frames), list(detector.stream(iter(frames))), list(map(detector, frames))):
            for found, frame in zip(results, frames, strict=True):
                np.testing.assert_allclose(found.xyxy, alone[frame is photographs[1]].xyxy, atol=1e-3)
        with pytest.raises(tfexport.BadInput, match="NumPy array"):
            detector(None)
    cv2.imwrite("tall.png", photographs[0])
    lines = json.loads(cli("predict", *paths, "tall.png", "--json").stdout)["results"]
    assert len(lines[0]["detections"]) == len(alone[0]) > 0


def test_a_set_of_two_models_is_refused(artifact, learned):
    with pytest.raises(tfexport.BadInput, match="not of one model"):
        tfexport.Detector([artifact.onnx, learned("pose").artifact.onnx])


def test_a_classifier_is_built_at_its_training_size(learned, tmp_path):
    assert tfexport.export_onnx(learned("classify").model, out=tmp_path).onnx.name == "classify-96x96-fp16.onnx"


def test_a_portrait_camera_must_be_meant(cli, checkpoint, tmp_path):
    for command in (["export"], ["inspect"], ["tune", "--data", tmp_path]):
        result = cli(*command, checkpoint, "--source-size", "1920x1080")
        assert result.exit_code == 2 and "write 1080x1920" in " ".join(result.output.split())
    with pytest.raises(tfexport.BadInput, match="taller than it is wide"):
        tfexport.export_onnx(checkpoint, source_size="1080x1920", portrait=True)
    upright = tfexport.export_onnx(checkpoint, imgsz=128, source_size="1920x1080", portrait=True)
    assert str(upright.record.contract.size) == "128x96"
