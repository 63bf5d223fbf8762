import json

import cv2
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ultralytics import YOLO
from ultralytics.data.augment import classify_transforms
from ultralytics.utils.metrics import batch_probiou
from ultralytics.utils.nms import TorchNMS

import tfexport
from tests.support import networks, trained
from tests.support.fake_gpu import FakeGpu
from tfexport.artifact.contract import Preprocessing
from tfexport.core.images import find_files, read_image
from tfexport.models.yolo.untrained import untrained_network
from tfexport.runtime import oriented
from tfexport.runtime.masks import window
from tfexport.runtime.preprocessing import CentreCrop

WITH_BOXES = [kind for kind in trained.KINDS if kind not in ("classify", "detect")]


def frames_of(case, count=6):
    """Of another size and shape than the network's, so that the way back to the frame counts."""
    return [cv2.resize(read_image(path), (333, 190)) for path in find_files(case.images)[::3][:count]]


def theirs(case, frames, **options):
    model = YOLO(str(case.model))
    return model.predict(
        frames, imgsz=case.imgsz, rect=False, nms=False, retina_masks=True, verbose=False, iou=0.7, **options
    )


@pytest.mark.parametrize("kind", trained.KINDS)
def test_each_head_builds_and_agrees_with_pytorch(learned, kind):
    case = learned(kind)
    verdict = tfexport.verify(case.artifact.onnx, case.model, data=case.images, device="cpu")
    assert case.artifact.record.engine.kernels.count > 5
    assert verdict.passed, verdict.check.complaint
    assert verdict.check["reference boxes"] >= 20
    assert min(value for name, value in verdict.check.values.items() if "agreement" in name) >= 98


@pytest.mark.parametrize("kind", WITH_BOXES)
def test_results_are_ultralytics_own_in_the_frames_pixels(learned, kind, tmp_path):
    case = learned(kind)
    frames = frames_of(case)
    artifact = tfexport.export_onnx(case.model, imgsz=case.imgsz, precision="fp32", batch=2, out=tmp_path)
    found = tfexport.Detector(artifact.onnx, "cpu")(frames)
    assert sum(map(len, found)) >= 6
    # Their NMS-free head gives an anchor one class only when it is agnostic.
    for ours, result in zip(found, theirs(case, frames, agnostic_nms=kind.startswith("yolo")), strict=True):
        boxes = result.obb if kind == "obb" else result.boxes
        assert ours.class_id.tolist() == boxes.cls.tolist()
        np.testing.assert_allclose(ours.confidence, boxes.conf, atol=1e-4)
        if kind == "obb":
            np.testing.assert_allclose(ours.xywhr, boxes.xywhr, atol=0.02)
            np.testing.assert_allclose(oriented.corners(ours.xywhr), boxes.xyxyxyxy, atol=0.02)
        else:
            np.testing.assert_allclose(ours.xyxy, boxes.xyxy, atol=0.02)
        if kind == "pose":
            np.testing.assert_allclose(ours.keypoints, result.keypoints.data, atol=0.02)
        if kind == "segment" and len(ours):
            for mask, other, box in zip(ours.masks, result.masks.data.numpy() > 0, ours.xyxy, strict=True):
                inside = window(box + np.array([0, 0, -0.5, -0.5]))  # releases differ in the pixels that an edge cuts
                assert (mask & other)[inside].sum() / (mask | other)[inside].sum() > 0.97
                assert mask.sum() == mask[window(box)].sum()


def test_a_classifier_gives_ultralytics_probabilities(learned):
    case = learned("classify")
    frames = frames_of(case)
    for ours, result in zip(tfexport.Detector(case.artifact.onnx)(frames, conf=1), theirs(case, frames), strict=True):
        assert ours.class_id.tolist() == [result.probs.top1]
        assert ours.xyxy[0] == pytest.approx([0, 0, 333, 190])
        np.testing.assert_allclose(ours.probabilities, result.probs.data, atol=0.05)


@pytest.mark.parametrize("frame", [(1080, 1920), (481, 640), (640, 427), (224, 224), (260, 333), (100, 150)])
@pytest.mark.parametrize("size", [(224, 224), (128, 192)])
def test_the_centre_crop_is_close_to_pillows(photographs, frame, size):
    from PIL import Image

    image, ours = cv2.resize(photographs[0], frame[::-1], interpolation=cv2.INTER_AREA), np.empty((*size, 3), np.uint8)
    CentreCrop(ours, Preprocessing(resize="crop", before_crop=size[0] if size[0] == size[1] else size)).draw(image)
    expected = classify_transforms(size)(Image.fromarray(image)).permute(1, 2, 0).numpy() * 255
    assert np.abs(ours - expected).mean() < 2


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 2**32 - 1), st.integers(2, 700), st.sampled_from([0.1, 0.45, 0.7]), st.sampled_from([5, 300]))
def test_oriented_suppression_is_ultralytics_own(seed, count, iou, max_det):
    random = np.random.default_rng(seed)
    centre, size = random.uniform(0, 200, (count, 2)), random.uniform(5, 60, (count, 2))
    score, angle = np.linspace(1, 0.1, count), random.uniform(-1, 2, count)
    rows = np.column_stack([centre - size / 2, centre + size / 2, score, np.zeros(count), angle]).astype(np.float32)
    boxes = torch.from_numpy(np.column_stack([centre, size, angle]))
    kept = TorchNMS.fast_nms(boxes, torch.from_numpy(score), iou, iou_func=batch_probiou)[:max_det]
    assert np.array_equal(oriented.suppress(rows, iou, max_det, False), rows[kept.numpy()])


@pytest.mark.parametrize(
    ("kind", "layer", "measure"),
    [
        ("pose", "cv4.0.2", "keypoint error"),
        ("obb", "cv4.0.2", "angle error"),
        ("segment", "proto.cv3", "mask error"),
        ("classify", "linear", "logit error"),
    ],
)
def test_verify_fails_a_fault_in_the_extra_channels_alone(learned, kind, layer, measure, tmp_path):
    case = learned(kind)
    graph = onnx.load(case.artifact.onnx)
    weight = next(it for it in graph.graph.initializer if f".{layer}/" in it.name and len(it.dims) > 1)
    weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name))
    onnx.save(graph, tmp_path / "faulty.onnx")
    check = tfexport.verify(tmp_path / "faulty.onnx", case.model, data=case.images, device="cpu").check
    assert measure in [it.name for it in check.failures]
    assert check.module.endswith(layer)


@pytest.mark.parametrize(
    ("kind", "key", "numbers"),
    [("segment", "polygons", None), ("pose", "keypoints", 13), ("obb", "corners", 8), ("classify", "name", 1)],
)
def test_predict_writes_each_tasks_own_results(learned, cli, tmp_path, kind, key, numbers):
    case = learned(kind)
    image = find_files(case.images)[0]
    result = cli("predict", case.artifact.onnx, image, "--labels", "--json", "--out", "p")
    detections = json.loads(result.stdout)["results"][0]["detections"]
    lines = (tmp_path / "p" / "labels" / f"{image.stem}.txt").read_text().splitlines()
    assert detections[0][key] and len(lines) == len(detections)
    assert len(lines[0].split()) - 1 == numbers if numbers else len(lines[0].split()) > 8
    assert not np.array_equal(read_image(tmp_path / "p" / image.name), read_image(image))


def test_an_engine_with_two_outputs_gives_the_same_masks(learned, monkeypatch):
    case = learned("segment")
    frames = frames_of(case, 3)
    expected = tfexport.Detector(case.artifact.onnx, "cpu")(frames)
    FakeGpu(monkeypatch, case.artifact.onnx)
    with tfexport.Detector(case.artifact.engine) as detector:
        assert all(np.array_equal(a.masks, b.masks) for a, b in zip(detector(frames), expected, strict=True))


@pytest.mark.parametrize(
    ("head", "keys"),
    [
        (["Segment26", ["nc", 8, 16]], {"end2end": True, "reg_max": 1}),
        (["Pose26", ["nc", [2, 2]]], {"end2end": True, "reg_max": 1, "kpt_shape": [2, 2]}),
        (["OBB26", ["nc", 1]], {"end2end": True, "reg_max": 1, "nc": 1}),
    ],
)
def test_nms_free_heads_with_extra_channels_match(head, keys, tmp_path):
    network = untrained_network({**networks.TINY, "head": [[[3, 4], 1, *head]], **keys}, "tiny")
    record = tfexport.export_onnx(networks.save(network, tmp_path / "m.pt"), imgsz=64, out=tmp_path).record
    assert record.contract.head.nms_free and record.contract.head.extra


def test_five_levels_match(tmp_path):
    backbone = [[-1, 1, "Conv", [16, 3, 2]]] * 6
    network = untrained_network({"nc": 1, "backbone": backbone, "head": [[[1, 2, 3, 4, 5], 1, "Detect", ["nc"]]]}, "p")
    model = networks.save(network, tmp_path / "m.pt")
    assert tfexport.export_onnx(model, imgsz=128, out=tmp_path).record.contract.head.strides == (4, 8, 16, 32, 64)
    with pytest.raises(tfexport.BadInput, match="--imgsz 64x64 or 128x128"):
        tfexport.export_onnx(model, imgsz=96, out=tmp_path)


def test_an_original_yolov5_checkpoint_opens_and_finds_objects(data, tmp_path):
    model = data / "models" / "yolov5n.pt"
    artifact = tfexport.export_onnx(model, precision="fp32", out=tmp_path)
    assert artifact.record.contract.anchors == 25200
    (row,) = tfexport.benchmark([artifact.onnx], data=data / "coco" / "data.yaml", seconds=0).rows
    assert row.parity["mAP"] == pytest.approx(33.1, abs=0.3)


@pytest.mark.parametrize(
    ("model", "head"), [("yolov8n-worldv2.yaml", "WorldDetect"), ("yoloe-11n.yaml", "YOLOEDetect")]
)
def test_other_heads_are_refused_by_name(model, head, tmp_path):
    with pytest.raises(tfexport.BadInput, match=f"{head} head, which is not supported"):
        tfexport.export_onnx(model, imgsz=64, out=tmp_path)


@pytest.mark.parametrize("kind", ["segment", "pose", "obb", "classify", "yolo26"])
def test_ultralytics_gets_its_own_results_from_its_layout(learned, kind, tmp_path):
    case = learned(kind)
    path = tfexport.export_onnx(case.model, imgsz=case.imgsz, layout="ultralytics", precision="fp32", out=tmp_path).onnx
    frame = read_image(find_files(case.images)[0])
    ours, theirs = (YOLO(str(it))(frame, imgsz=case.imgsz, rect=False, verbose=False)[0] for it in (path, case.model))
    parts = [name for name in ("boxes", "masks", "keypoints", "obb", "probs") if getattr(theirs, name) is not None]
    for name in parts:
        assert len(getattr(ours, name).data)
        np.testing.assert_allclose(getattr(ours, name).data, getattr(theirs, name).data, atol=0.01)
    assert parts


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("segment", {"nms": True}, "plain boxes only"),
        ("pose", {"layout": "deepstream"}, "plain boxes only"),
        ("classify", {"source_size": "200x300", "letterbox_in_graph": True}, "are cropped"),
        ("pose", {"letterbox_in_graph": True}, "Add --source-size"),
        ("pose", {"conf": 0.5}, "Add --nms"),
        ("pose", {"layout": "onnx"}, "not a known layout"),
        ("pose", {"hardware_compatible": True, "builder": "rtx"}, "for standard TensorRT"),
    ],
)
def test_options_that_a_head_cannot_have_are_refused(learned, tmp_path, kind, options, reason):
    with pytest.raises(tfexport.BadInput, match=reason):
        tfexport.build(learned(kind).model, out=tmp_path, **options)


def test_an_nms_free_head_takes_nms_in_the_graph_as_a_plain_selection(learned, tmp_path):
    case = learned("yolov10")
    artifact = tfexport.export_onnx(case.model, imgsz=case.imgsz, nms=True, data=case.images, out=tmp_path)
    assert artifact.record.onnx.check["images with other NMS"] == 0 < artifact.record.onnx.check["reference boxes"]
