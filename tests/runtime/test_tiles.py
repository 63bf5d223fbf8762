import itertools
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfexport
from tfexport import BadInput, Detections, Detector
from tfexport.core.options import NmsOptions, Size
from tfexport.runtime import masks, oriented, seams
from tfexport.runtime.tiles import Tiling, view

TILING = Tiling(Size(100, 100), 0.2)
WINDOWS = TILING.windows(260, 340)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 900), st.integers(1, 900), st.integers(20, 300), st.floats(0.05, 0.6))
def test_tiles_cover_the_picture_and_overlap(height, width, side, overlap):
    windows = Tiling(Size(side, side), overlap).windows(height, width)
    assert windows[-1] == (0, 0, width, height)
    for axis, length in enumerate((width, height)):
        spans = sorted({(it[axis], it[axis + 2]) for it in windows[:-1] or windows})
        assert (spans[0][0], spans[-1][1]) == (0, length)
        assert {end - start for start, end in spans} == {min(side, length)}
        assert all(one[1] - other[0] >= int(side * overlap) for one, other in itertools.pairwise(spans))


def seen(shapes, turned=False):
    """What a faultless model finds of these masks in each tile. In the whole picture, it finds nothing."""
    parts = []
    for window in WINDOWS:
        visible = [it for shape in shapes if (it := view(shape, window)).sum() > 10 and window != WINDOWS[-1]]
        boxes = np.array([cv2.boundingRect(it.astype(np.uint8)) for it in visible], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        patches = np.empty(len(visible), object)
        for index, (mask, box) in enumerate(zip(visible, boxes, strict=True)):
            patches[index] = mask[masks.window(box)]
        found = Detections(boxes, np.full(len(boxes), 0.45, np.float32), np.zeros(len(boxes), np.int64), (260, 340))
        rectangles = [cv2.minAreaRect(np.argwhere(it)[:, ::-1]) for it in visible]
        xywhr = np.array([[*at, *sides, np.radians(angle)] for at, sides, angle in rectangles], np.float32)
        parts.append(replace(found, xywhr=xywhr.reshape(-1, 5)) if turned else replace(found, mask_patches=patches))
    return parts


def shape(*xywhr):
    corners = oriented.corners(np.array([xywhr], np.float32)).round().astype(np.int32)
    return cv2.fillConvexPoly(np.zeros((260, 340), np.uint8), corners[0], 1) > 0


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(10, 330), st.integers(10, 250), st.integers(8, 300), st.integers(8, 200))
def test_an_object_anywhere_and_of_any_size_is_found_once_and_whole(x, y, width, height):
    found = seams.merge(seen([mask := shape(x, y, width, height, 0)]), WINDOWS, NmsOptions())
    assert len(found) == 1
    np.testing.assert_array_equal(found.masks[0], mask)


def test_an_object_in_front_of_another_stays_apart():
    shapes = [shape(170, 130, 150, 150, 0), shape(170, 130, 12, 12, 0)]
    found = seams.merge(seen(shapes), WINDOWS, NmsOptions())
    assert sorted(found.masks.sum(axis=(1, 2))) == [13 * 13, 151 * 151]


def test_ships_side_by_side_across_seams():
    ships = np.array([[150 + 9 * index, 120 - 9 * index, 170, 8, np.pi / 4] for index in range(3)], np.float32)
    found = seams.merge(seen([shape(*it) for it in ships], turned=True), WINDOWS, NmsOptions())
    ordered = found.xywhr[found.xywhr[:, 0].argsort()]
    np.testing.assert_allclose(ordered[:, :2], ships[:, :2], atol=2)
    np.testing.assert_allclose(np.sort(ordered[:, 2:4]), [[8, 170]] * 3, atol=4)


def test_a_mask_and_keypoints_keep_their_place_far_from_the_origin():
    windows, box = Tiling(Size(100, 100), 0.2).windows(100, 9000), np.array([[40.00001, 5, 50, 9]], np.float32)
    (patches := np.empty(1, object))[0] = np.ones((4, 9), np.bool_)
    one = Detections(box, np.ones(1, np.float32), np.zeros(1, np.int64), (100, 9000), mask_patches=patches)
    one = replace(one, keypoints=np.array([[[45, 7, 1]]], np.float32))
    found = seams.merge([one[:0]] * (len(windows) - 2) + [one, one[:0]], windows, NmsOptions())
    assert found.masks[0, 5:9, 8941:8950].all()
    assert found.keypoints.tolist() == [[[8945, 7, 1]]]


@pytest.fixture(scope="module")
def large(photographs):
    return cv2.resize(photographs[0], (400, 300))


def test_every_way_of_calling_agrees(cli, artifact, batched, large):
    cv2.imwrite("a.png", large)
    with Detector(artifact.onnx) as detector, Detector(batched.onnx) as in_threes:
        found, small = detector(large, tile=True), large[:90, :120]
        assert len(found) > len(detector(large)) and found.frame_size == (300, 400)
        assert detector(small, tile=True).as_dicts() == detector(small).as_dicts()
        assert len(detector(large, tile=True, max_det=2)) == 2
        first, _, third = in_threes([large, small, large], tile=True)
        assert len(first) == len(third) == pytest.approx(len(found), rel=0.02)
        for options in ({"tile": 640}, {"tile_overlap": 20}, {"tile_size": 1}):
            with pytest.raises(BadInput, match="tile"):
                detector(large, **options)
    printed = json.loads(cli("predict", artifact.onnx, "a.png", "--tile", "--json").stdout)
    assert printed["results"][0]["detections"] == found.as_dicts()


def test_small_objects_are_found_and_verify_and_bench_measure_it(cli, data, tmp_path):
    """Nine COCO photographs make one picture, in which their objects are too small for an input of 160."""
    model, wall, lines = data / "models" / "yolo11n.pt", np.zeros((480, 480, 3), np.uint8), []
    for index, path in enumerate(sorted((data / "coco" / "images").rglob("*.jpg"))[:9]):
        place = np.array([index % 3, index // 3])
        view(wall, (*place * 160, *place * 160 + 160))[:] = cv2.resize(cv2.imread(str(path)), (160, 160))
        for row in np.loadtxt(str(path).replace("images", "labels")[:-3] + "txt", ndmin=2):
            lines.append(" ".join(map(str, [int(row[0]), *(row[1:3] + place) / 3, *row[3:] / 3])))
    (tmp_path / "images").mkdir(), (tmp_path / "labels").mkdir()
    cv2.imwrite("images/a.png", wall)
    (tmp_path / "labels" / "a.txt").write_text("\n".join(lines))
    onnx = tfexport.export_onnx(model, imgsz=160, precision="fp32", out=tmp_path).onnx
    with Detector(onnx) as detector:
        (tmp_path / "data.yaml").write_text(json.dumps({"val": "images", "names": detector.names}))

    verdict = tfexport.verify(onnx, model, data="data.yaml", tile=True)
    assert (verdict.passed, verdict.check.images) == (True, 17)
    assert verdict.check["mAP"] > verdict.check["mAP without tiles"] + 10
    (row,) = json.loads(cli("bench", onnx, "--data", "data.yaml", "--tile", "--seconds", 0, "--json").stdout)["rows"]
    assert row["variant"] == "tiles of 160x160"
    assert {it["name"]: it["value"] for it in row["parity"]["measures"]}["mAP"] == pytest.approx(verdict.check["mAP"])
