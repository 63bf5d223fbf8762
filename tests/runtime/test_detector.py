"""The Detector on ONNX Runtime, on stand-ins for a GPU, and on a real one."""

import itertools
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import tfexport
from tests.support.fake_gpu import FakeGpu
from tfexport import BadInput, Detector


def assert_same(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one.class_id, other.class_id)
        np.testing.assert_allclose(one.xyxy, other.xyxy, atol=0.01)
        np.testing.assert_allclose(one.confidence, other.confidence, atol=1e-4)


@pytest.fixture(scope="module")
def frames(photographs):
    random = np.random.default_rng(0)
    return [cv2.resize(photographs[index % 2], random.integers(60, 400, 2).tolist()) for index in range(11)]


@pytest.fixture(params=["onnx", "stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def detector(request, checkpoint, monkeypatch, tmp_path):
    batched = None if request.param == "gpu" else request.getfixturevalue("batched")  # which needs TensorRT-RTX
    if request.param == "onnx":
        arguments = batched.onnx, "cpu"
    elif request.param == "stand-in":
        FakeGpu(monkeypatch, batched.onnx)
        arguments = (batched.engine,)
    else:
        arguments = (tfexport.build(checkpoint, imgsz=(96, 128), batch=3, out=tmp_path).engine,)
    with Detector(*arguments) as opened:
        yield opened


@pytest.fixture
def serial(detector, frames):
    results = [detector(frame) for frame in frames]
    assert len({len(found) for found in results}) > 2
    return results


@pytest.mark.parametrize("count", [0, 1, 3, 4, 11])
def test_lists_of_any_length(detector, frames, serial, count):
    assert_same(detector(frames[:count]), serial[:count])


def test_threads(detector, frames, serial):
    with ThreadPoolExecutor(6) as threads:
        assert_same(list(threads.map(detector, frames * 4)), serial * 4)


def test_results_outlive_the_buffers(detector, frames):
    first = detector(frames[0])
    copies = first.xyxy.copy(), first.confidence.copy()
    detector(frames)
    detector.close()
    np.testing.assert_array_equal(first.xyxy, copies[0])
    np.testing.assert_array_equal(first.confidence, copies[1])
    with pytest.raises(BadInput, match="closed"):
        detector(frames[0])


def test_stream_copes_with_a_source_that_reuses_its_buffer(detector, frames):
    alike = [cv2.resize(frame, (200, 100)) for frame in frames]
    buffer = np.empty_like(alike[0])
    assert_same(list(detector.stream(np.copyto(buffer, it) or buffer for it in alike)), detector(alike))


def test_stream_is_bounded_and_stops(detector, frames, serial):
    pulled = itertools.count()
    stream = detector.stream(frames[0] for _ in pulled)
    next(stream)
    time.sleep(0.2)
    assert_same([detector(frames[1])], serial[1:2])
    stream.close()
    assert next(pulled) <= 4 * 3
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tfexport")]


def test_stream_gives_results_before_the_source_ends(artifact, frames):
    answered = threading.Event()

    def camera():
        yield frames[0]
        assert answered.wait(5)

    with Detector(artifact.onnx) as detector:
        assert [answered.set() for _ in detector.stream(camera())] == [None]


def test_stream_yields_all_that_came_before_a_bad_frame(detector, frames, serial):
    results = []
    with pytest.raises(BadInput, match="NoneType"):
        for found in detector.stream([*frames[:4], None, frames[5]]):
            results.append(found)
    assert_same(results, serial[:4])
    assert_same(detector(frames), serial)


def test_grey_and_strided_frames(detector, frames):
    grey = cv2.cvtColor(frames[0], cv2.COLOR_BGR2GRAY)
    assert_same([detector(grey)], [detector(cv2.merge([grey] * 3))])
    view = frames[0][::-1, 5:, ::-1]
    assert_same([detector(view)], [detector(view.copy())])


def test_classes_by_name_or_index(detector, frames):
    found = detector(frames[0], classes=["猫", 0], conf=0.01)
    assert set(found.class_id) == {0, 2}


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), {}, "float32, not uint8"),
        (np.zeros((0, 8, 3), np.uint8), {}, "non-empty"),
        (np.zeros((3, 8, 8), np.uint8), {}, "channels last"),
        (np.zeros((2, 2, 8, 8, 3), np.uint8), {}, "a list of them"),
        (7, {}, "not int"),
        (np.zeros((8, 8), np.uint8), {"conf": 25}, "from 0 to 1"),
        (np.zeros((8, 8), np.uint8), {"max_det": 0}, "whole number"),
        (np.zeros((8, 8), np.uint8), {"classes": [3]}, "no class 3"),
    ],
)
def test_bad_input(artifact, frame, options, message):
    with Detector(artifact.onnx) as detector, pytest.raises(BadInput, match=message):
        detector(frame, **options)


def test_no_image_sized_allocation(yolo11n, photographs):
    frames = [cv2.resize(photographs[0], size) for size in ((640, 480), (1280, 720), (1920, 1080))]
    with Detector(yolo11n.onnx) as detector:
        tracemalloc.start()
        for frame in frames:
            detector(frame)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 640 * 360


def test_boxes_are_ultralytics_own(data, yolo11n, photographs):
    from ultralytics import YOLO

    with Detector(yolo11n.onnx, "cpu") as detector:
        for photograph in photographs:
            found = detector(photograph)
            (result,) = YOLO(data / "models" / "yolo11n.pt")(
                photograph, iou=0.7, rect=False, device="cpu", verbose=False
            )
            np.testing.assert_array_equal(found.class_id, result.boxes.cls)
            np.testing.assert_allclose(found.xyxy, result.boxes.xyxy, atol=1)


def test_stalled_streams_give_their_results_and_block_nobody(detector, frames, serial):
    resumed = threading.Event()

    def stalling():
        yield frames[0]
        resumed.wait(30)
        yield frames[1]

    streams = [detector.stream(stalling()) for _ in range(4)]
    start, firsts = time.monotonic(), [next(it) for it in streams]
    assert len(detector(frames[0])) == len(firsts[0]) and time.monotonic() - start < 20
    resumed.set()
    assert [len(found) for it in streams for found in it] == [len(serial[1])] * 4


def test_a_forked_child_can_close_it_and_exit(artifact):
    program = """
import os, sys, numpy, onnxruntime as ort, tfexport
made = ort.InferenceSession.__init__
def threaded(self, model, options, *rest, **named):  # as on any machine with several cores
    options.intra_op_num_threads = 4
    made(self, model, options, *rest, **named)
ort.InferenceSession.__init__ = threaded
detector = tfexport.Detector(sys.argv[1], "cpu")
detector(numpy.zeros((9, 9, 3), "uint8"))
if os.fork():
    sys.exit(os.wait()[1] or not detector.names)
__import__("signal").alarm(20)
detector.close()
"""
    assert subprocess.run([sys.executable, "-c", program, artifact.onnx], timeout=60).returncode == 0
