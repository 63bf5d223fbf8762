"""What a script for Ultralytics gives to a model, and does with its results."""

import pickle
import re
import sys

import cv2
import numpy as np
import pytest
import supervision as sv
import torch
from PIL import Image

from tests.runtime.test_detector import assert_same
from tests.support.paths import ROOT
from tfexport import BadInput, Detector, Unavailable
from tfexport.core.images import find_files
from tfexport.runtime import oriented


@pytest.fixture(scope="module")
def detector(batched):
    with Detector(batched.onnx, "cpu") as opened:
        yield opened


@pytest.fixture(scope="module")
def frame(photographs):
    return cv2.resize(photographs[0], (150, 110))


def planes(frame):
    return torch.from_numpy(frame).flip(2).permute(2, 0, 1)


def test_every_kind_of_frame_gives_the_arrays_result(detector, frame, tmp_path):
    expected, path, exif = detector(frame), tmp_path / "a 猫.png", Image.Exif()
    assert len(expected) and not np.array_equal(expected.confidence, detector(frame[..., ::-1]).confidence)
    (image := Image.fromarray(frame[..., ::-1])).save(path)
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    kinds = [
        path,
        str(path),
        image,
        image.convert("RGBA"),
        Image.open(tmp_path / "turned.png"),
        tmp_path / "turned.png",
    ]
    kinds += [
        torch.from_numpy(frame),
        planes(frame),
        (planes(frame) / 255).requires_grad_(),
        planes(frame).half() / 255,
    ]
    for results in (list(map(detector, kinds)), detector(kinds), list(detector.stream(kinds))):
        assert_same(results, [expected] * len(kinds))


def test_grey_frames_of_every_kind(detector, frame):
    grey = cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
    kinds = [Image.fromarray(grey), Image.fromarray(grey * np.uint16(257)), torch.from_numpy(grey)[None] / 255]
    assert_same(detector(kinds), [detector(grey)] * len(kinds))


@pytest.mark.parametrize("count", [0, 1, 3, 4])
def test_a_stack_gives_a_list(detector, frame, count):
    frames = [np.roll(frame, 30 * index, axis=1) for index in range(4)]
    for stack in (np.stack(frames), torch.stack(list(map(planes, frames))) / 255):
        assert_same(detector(stack[:count]), detector(frames[:count]))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("missing.jpg", "missing.jpg"),
        (__file__, "tfexport.stream takes videos"),
        ("rtsp://user:secret@camera/1", "opens no address"),
        (torch.full((3, 8, 8), 200.0), "from 200 to 200"),
        (torch.full((3, 8, 8), torch.nan), "from nan"),
        (torch.rand(8, 8, 3), "not uint8"),
        (Image.fromarray(np.arange(28000, 28064, dtype=np.uint16).reshape(8, 8)), "white level is unknown"),
    ],
    ids=range(7),
)
def test_a_frame_that_could_be_misread_is_refused(detector, given, message):
    with pytest.raises(BadInput, match=message) as caught:
        detector(given)
    assert "secret" not in str(caught.value)


def test_a_path_is_no_stream(detector):
    with pytest.raises(BadInput, match="stream takes videos"):
        next(detector.stream("clip.mp4"))


def test_a_result_draws_on_a_copy_of_its_own_frame(detector, frame):
    found, before = detector(frame)[:1], frame.copy()
    picture = found.plot(frame)
    assert (picture != frame).any() and np.array_equal(frame, before)
    np.testing.assert_array_equal(found.plot(Image.fromarray(frame[..., ::-1])), picture)
    np.testing.assert_array_equal(found[:0].plot(frame), frame)
    with pytest.raises(BadInput, match="Pass the frame that the detector was given"):
        found.plot(frame[:50])


def test_it_is_never_taken_for_an_empty_result_of_ultralytics(detector, frame):
    found = detector(frame)
    with pytest.raises(BadInput, match="to_supervision"):
        sv.Detections.from_ultralytics(found)
    assert not hasattr(found, "other") and pickle.loads(pickle.dumps(found)).as_dicts() == found.as_dicts(
        detector.names
    )


@pytest.mark.parametrize("kind", ["segment", "pose", "obb"])
def test_supervision_gets_each_heads_results(learned, kind):
    case = learned(kind)
    with Detector(case.artifact.onnx, "cpu") as detector:
        found = max(detector(find_files(case.images)[:4]), key=len)
    theirs = found.to_supervision()
    assert len(theirs) == len(found) > 0 and found[:0].to_supervision().is_empty()
    assert list(theirs["class_name"]) == [it["name"] for it in found.as_dicts()]
    pairs = [(theirs.xyxy, found.xyxy), (theirs.confidence, found.confidence), (theirs.mask, found.masks)]
    pairs += [(theirs["keypoints"], found.keypoints)]
    for pair in [*pairs, (theirs["xyxyxyxy"], oriented.corners(found.xywhr) if kind == "obb" else None)]:
        np.testing.assert_array_equal(*pair)


def test_without_supervision_it_says_what_to_install(detector, frame, monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(Unavailable, match="pip install supervision"):
        detector(frame).to_supervision()


def test_the_manuals_recipe_counts_the_people_who_cross(yolo11n, photographs, tmp_path, monkeypatch):
    """Two people of the bus photograph slide from the left half into the right."""
    pytest.importorskip("trackers")
    monkeypatch.chdir(tmp_path)
    people = cv2.resize(photographs[0][380:920, 30:370], None, fx=0.5, fy=0.5)
    writer = cv2.VideoWriter("street.avi", cv2.VideoWriter.fourcc(*"MJPG"), 30, (480, 270))
    for left in range(30, 290, 10):
        writer.write(cv2.copyMakeBorder(people, 0, 0, left, 310 - left, cv2.BORDER_CONSTANT, value=(114,) * 3))
    writer.release()
    recipe = re.findall(r"```python\n(.*?)```", (ROOT / "docs/from-ultralytics.md").read_text(), re.DOTALL)[-1]
    exec(recipe.replace('"artifacts/yolo11n-640x640-fp16.onnx"', repr(str(yolo11n.onnx))), names := {})
    assert (names["line"].in_count, names["line"].out_count) == (2, 0)
