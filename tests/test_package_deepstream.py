import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tfexport
from tests import deepstream_rules as rules
from tests.package_artifacts import NAMES, edited
from tfexport import BadInput
from tfexport.contract import Contract, Port
from tfexport.packaging import deepstream
from tfexport.packaging.payload import Payload
from tfexport.runtime.letterbox import place
from tfexport.runtime.loading import open_artifact
from tfexport.runtime.nms import Selection


def packaged(artifact, folder, **changes):
    return tfexport.package(edited(artifact, folder, layout="deepstream", **changes), "deepstream", out=folder / "out")


def contents(artifact, **changes):
    contract = artifact.record.contract.model_copy(update={"layout": "deepstream", **changes})
    return deepstream.contents(Payload("x.onnx", contract, b"", None))


def test_the_parser_finds_our_boxes(batched, photographs, tmp_path):
    frame = cv2.resize(photographs[0], (128, 96))
    found = rules.detect(packaged(batched, tmp_path).folder, frame)
    with open_artifact(batched.onnx, "cpu") as runner:
        runner.input[:] = frame
        output = runner.run()[0].copy()
    output[:, :4] = output[:, :4].clip(0, [128, 96] * 2)  # the parser clips before NMS; Detector, after
    expected = Selection()(output, place(96, 128, 96, 128))
    assert 5 < len(expected) < (output[:, 4] > 0.25).sum()
    assert [it.label for it in found] == [batched.record.contract.names[index] for index in expected.class_id]
    np.testing.assert_allclose([it.xyxy for it in found], expected.xyxy, atol=1e-3)
    np.testing.assert_allclose([it.confidence for it in found], expected.confidence)


def test_a_trained_model_on_padded_frames(yolo11n, photographs, tmp_path):
    folder = packaged(yolo11n, tmp_path).folder
    with tfexport.Detector(yolo11n.onnx, "cpu") as detector:
        for frame in photographs:
            found, expected = rules.detect(folder, frame), detector(frame, conf=0.7).as_dicts(detector.names)
            assert expected
            for box in expected:
                assert max(rules.overlap(it.xyxy, box["xyxy"]) for it in found if it.label == box["name"]) > 0.9


def test_names_stay_on_their_lines(artifact, tmp_path):
    package = packaged(artifact, tmp_path, names=tuple(NAMES))
    labels = rules.read_labels(package.folder / "labels.txt")
    assert labels == [NAMES[0], "semi\uff1bcolon", "two lines ", "猫", "4", NAMES[5], "長" * 42, " "]
    assert rules.read_config(package.folder)["property"].getint("num-detected-classes") == len(NAMES)
    assert sum("labels.txt cannot hold" in line for line in package.guide) == 5


@settings(max_examples=60, derandomize=True, deadline=None)
@given(names=st.lists(st.text(max_size=60), min_size=1, max_size=6))
@example(names=["\ud800", ";", "\n", "x" * 126 + ";"])
def test_any_names_keep_their_indices(artifact, tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "labels.txt"
    path.write_bytes(contents(artifact, names=names).files["labels.txt"])
    labels = rules.read_labels(path)
    assert labels == path.read_bytes().decode().splitlines()
    for name, label in zip(names, labels, strict=True):
        assert label == name or not (name.isprintable() and 0 < len(name.encode()) < 128 and ";" not in name)


def test_colour_formats(artifact):
    assert b"\nmodel-color-format=2\n" in contents(artifact, channels=1).files[deepstream.CONFIG]
    with pytest.raises(BadInput, match="4 channels"):
        contents(artifact, channels=4)


@pytest.mark.parametrize("shapes", [[(1, 300, 6), (1,)], [(1, 240, 38)]])
def test_other_outputs_are_refused(artifact, monkeypatch, shapes):
    monkeypatch.setattr(Contract, "outputs", [Port("output", "float32", shape) for shape in shapes])
    with pytest.raises(BadInput, match="one output of boxes"):
        contents(artifact)
