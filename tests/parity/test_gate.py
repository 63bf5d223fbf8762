"""The check fails planted damage, and passes sound artifacts."""

import functools
import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import tfexport
from tests.support import damage, networks
from tests.support.paths import STORED
from tfexport import BadInput, CheckFailed, shapes
from tfexport.core.images import find_files
from tfexport.graph import precision
from tfexport.parity import gate
from tfexport.parity.accuracy import TopOneMeter
from tfexport.parity.tolerances import tolerance
from tfexport.reports.build import build_page
from tfexport.reports.formats import as_text

TINY = STORED / "tiny.pt"  # from `train`, at 96
BAR, ELLIPSE, TRIANGLE = range(3)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return shapes.generate(tmp_path_factory.mktemp("shapes"), train=150, val=40, seed=3)


@pytest.fixture(scope="module")
def subset(dataset, tmp_path_factory):
    def some(count, split="val", without=None):
        folder = tmp_path_factory.mktemp("images")
        labels = {
            it: (dataset.parent / "labels" / split / f"{it.stem}.txt").read_text()
            for it in find_files(dataset.parent / "images" / split)
        }
        for image in [it for it, text in labels.items() if f"\n{without} " not in f"\n{text}"][:count]:
            shutil.copy(image, folder)
        return folder

    return some


@pytest.fixture(scope="module")
def sound(subset, tmp_path_factory):
    @functools.cache
    def export(precision):
        calib, out = subset(40, "train") if precision == "int8" else None, tmp_path_factory.mktemp(precision)
        return tfexport.export_onnx(TINY, imgsz="64x96", precision=precision, calib=calib, out=out)

    return export


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(
    ("plant", "measure", "classes"),
    [
        (damage.resized(0.8), "overlap lost", ()),
        (damage.resized(0.8), "agreement", ()),
        (damage.shifted(1), "overlap lost", ()),
        (damage.scores_times(0.85), "score ratio", ()),
        (damage.colours_reversed, "score scatter", ()),
        (damage.scores_capped(0.7), "group score error", None),
        (damage.silenced(0, 0.6), "group score error", None),
        (damage.scores_times(0, TRIANGLE), "missed boxes", ("triangle",)),
        (damage.scores_times(0.6, BAR), "class score error", ("bar",)),
        (damage.classes_swapped(BAR, ELLIPSE), "class score error", ("bar", "ellipse")),
    ],
)
def test_damage_fails_on_20_images_by_name(sound, subset, tmp_path, precision, plant, measure, classes):
    path = damage.planted(sound(precision).onnx, plant, tmp_path / "damaged.onnx")
    check = tfexport.verify(path, TINY, data=subset(20)).check
    named = {it.name: it.classes for it in check.failures}[measure]
    assert named if classes is None else sorted(named) == list(classes)
    assert all(name in check.complaint for name in (measure, *named))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_sound_artifacts_pass_on_any_number_of_images(sound, dataset, precision):
    for images in (dataset, *find_files(dataset.parent / "images" / "val")[:6]):
        check = tfexport.verify(sound(precision).onnx, TINY, data=images).check
        assert not check.failures, check.complaint


def test_int8_lists_classes_with_few_boxes_as_unjudged(cli, sound, subset):
    images = subset(20, without=TRIANGLE)
    result = cli("verify", sound("int8").onnx, "--against", TINY, "--data", images)
    assert result.exit_code == 0 and "fewer than five confident boxes each: triangle." in result.stdout
    assert not tfexport.verify(sound("fp16").onnx, TINY, data=images).check.unjudged


def test_the_gate_is_the_budget_that_it_was_built_with(sound, dataset, tmp_path):
    options = {"precision": "int8", "calib": sound("int8").calibration, "data": dataset, "out": tmp_path}
    lax = tfexport.export_onnx(TINY, max_loss=30, **options)
    paths = [
        damage.planted(it.onnx, damage.resized(0.93), tmp_path / f"{index}.onnx")
        for index, it in enumerate([sound("int8"), lax])
    ]
    strict, allowed = (tfexport.verify(it, TINY, data=dataset).check for it in paths)
    assert "agreement" in [it.name for it in strict.failures] and not allowed.failures


@pytest.mark.parametrize(
    ("kind", "plant", "measure"),
    [
        ("pose", damage.keypoints_moved(1 / 3), "keypoint agreement"),
        ("pose", damage.keypoint_hidden, "visibility error"),
        ("obb", damage.angles_mirrored, "agreement"),
        ("segment", damage.masks_inverted, "mask agreement"),
    ],
)
def test_the_int8_budget_covers_each_heads_extras(learned, tmp_path, kind, plant, measure):
    it = learned(kind)
    path = tfexport.export_onnx(it.model, imgsz=it.imgsz, precision="int8", calib=it.images, out=tmp_path).onnx
    assert tfexport.verify(path, it.model, data=it.images).passed
    check = tfexport.verify(damage.planted(path, plant, tmp_path / "damaged.onnx"), it.model, data=it.images).check
    assert measure in [it.name for it in check.failures]


def test_oriented_boxes_pass_in_fp32(learned, tmp_path):
    it = learned("obb")
    built = tfexport.export_onnx(it.model, imgsz=it.imgsz, precision="fp32", data=it.images, out=tmp_path)
    assert built.record.onnx.check["reference boxes"] > 20 and built.record.onnx.check["agreement"] == 100


def test_two_frames_of_a_still_scene_pass(sound, tmp_path):
    frame = np.zeros((64, 96, 3), np.uint8)
    cv2.imwrite(str(tmp_path / "0.png"), frame)
    frame[0, 0] = 1
    cv2.imwrite(str(tmp_path / "1.png"), frame)
    assert tfexport.verify(sound("fp16").onnx, TINY, data=tmp_path).passed


def test_a_size_that_was_fitted_to_the_frames_is_not_blamed(tmp_path):
    cv2.imwrite(str(image := tmp_path / "empty.png"), np.full((270, 480, 3), 90, np.uint8))
    for options, blamed in (({"source_size": "270x480"}, False), ({"imgsz": 128}, True)):
        notes = tfexport.export_onnx(TINY, data=image, out=tmp_path, **options).record.onnx.check.notes
        assert any("leave --imgsz out" in it for it in notes) == blamed


@pytest.mark.parametrize(("right", "passes"), [(16, False), (170, True)])
def test_a_classifier_of_one_common_label_must_still_work(right, passes):
    meter = TopOneMeter(np.arange(2))
    meter._labels, meter.right = [0] * 184 + [1] * 16, [True] * right + [False] * (200 - right)
    assert all(it.passed for it in gate._top_one(meter, meter, 2, tolerance("fp16"), 99.0)) == passes


def test_a_classifier_is_judged_by_top_1(learned, tmp_path):
    it = learned("classify")
    check = tfexport.verify(it.artifact.onnx, it.model, data=it.images).check
    assert check["top-1"] == check["reference top-1"] > 90
    model = onnx.load(it.artifact.onnx)
    layer = [node for node in model.graph.node if node.op_type in ("Gemm", "MatMul")][-1]
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == layer.input[1])
    weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name))
    onnx.save(model, tmp_path / "damaged.onnx")
    assert "top-1 is" in tfexport.verify(tmp_path / "damaged.onnx", it.model, data=it.images).check.complaint


def test_a_reference_that_finds_nothing_fails_though_it_matches(cli, sound, dataset, tmp_path):
    text = cli("verify", sound("fp16").onnx, "--against", TINY, "--data", dataset).stdout
    assert "recorded mAP" in text and "71.55" in text and "reference mAP" in text
    with pytest.raises(CheckFailed, match=r"(?s)reference mAP.*recorded a score of 71\.\d.*trained at 96x96"):
        tfexport.export_onnx(TINY, imgsz=416, data=dataset, out=tmp_path)
    assert not list(tmp_path.glob("*.onnx"))
    built = tfexport.export_onnx(TINY, data=dataset, out=tmp_path)
    assert "in the reference; the checkpoint recorded 71." in as_text(build_page([built]))


def test_another_checkpoint_is_said_first_even_when_it_passes(cli, artifact, checkpoint, tmp_path):
    resaved = networks.save(networks.load(checkpoint), tmp_path / "resaved.pt", epoch=1)
    result = cli("verify", artifact.onnx, "--against", resaved)
    assert result.exit_code == 0 and result.stdout.splitlines()[1].startswith("ANOTHER CHECKPOINT")
    assert "ANOTHER" not in cli("verify", artifact.onnx, "--against", checkpoint).stdout


def test_a_class_that_calibration_never_saw_keeps_its_accuracy(subset, dataset, tmp_path):
    options = {"imgsz": "64x96", "precision": "int8", "data": dataset, "out": tmp_path}
    for index, name in enumerate(shapes.NAMES):
        built = tfexport.export_onnx(TINY, calib=subset(60, "train", without=index), **options)
        check = built.record.onnx.check
        assert check["agreement"] > 97 and check["missed boxes"] == check["extra boxes"] == 0
        assert f"set their ranges: {name}." in as_text(build_page([built]))


@pytest.mark.parametrize("count", [1, 3])
def test_the_loss_is_measured_on_any_number_of_images(subset, tmp_path, count):
    built = tfexport.export_onnx(TINY, imgsz="64x96", precision="int8", calib=subset(count), out=tmp_path)
    loss = built.record.onnx.quantization.loss
    assert loss.images == count and loss.high - loss.low > 10
    assert ("flatters" in as_text(build_page([built]))) == (count == 1)


def test_an_empty_scene_writes_nothing(cli, tmp_path):
    (tmp_path / "empty").mkdir()
    for index in range(12):
        cv2.imwrite(str(tmp_path / "empty" / f"{index}.png"), np.full((128, 192, 3), 90 + index, np.uint8))
    result = cli("export", TINY, "--imgsz", "64x96", "--int8", "--calib", "empty")
    assert result.exit_code == 2 and "finds nothing in the calibration images" in result.stderr
    assert not list(tmp_path.glob("artifacts/*.*[nx]"))


class Shuffle(torch.nn.Module):
    """It reads each value at an index that it computes, past 2,048, and a little beside it through a grid."""

    def forward(self, x):
        flat, nudge = x.flatten(1), x.mean() * 1e-6
        places = (torch.arange(flat.shape[1]) + 0.5 + nudge).long()
        x = flat.gather(1, places.expand(flat.shape)).reshape(x.shape)
        rows, columns = ((torch.arange(it) * 2 + 1) / it - 1 for it in x.shape[2:])
        grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1) + nudge
        return functional.grid_sample(x, grid.expand(len(x), -1, -1, -1), align_corners=False)


class Cancels(torch.nn.Module):
    """The identity, but not once its middle is stored in FP16."""

    def forward(self, x):
        return (x + 4000).relu() - 4000


def with_own_layer(layer, folder):
    return networks.save(networks.with_layer(networks.tiny(), 2, layer), folder / "own.pt")


def test_indices_and_grids_stay_in_fp32(tmp_path, monkeypatch):
    options = {"imgsz": (96, 128), "imports": [__name__], "out": tmp_path, "device": "cpu"}
    checkpoint = with_own_layer(Shuffle(), tmp_path)
    assert tfexport.build(checkpoint, **options).record.onnx.check["logit error"] < 1
    monkeypatch.setattr(precision, "coordinate_nodes", lambda graph: set())
    with pytest.raises(CheckFailed, match=r"GatherElements|rounding every FP16 tensor"):
        tfexport.export_onnx(checkpoint, **options)


def test_lost_precision_fails_and_keep_float_mends_it(tmp_path):
    options, checkpoint = {"imgsz": 64, "imports": [__name__], "out": tmp_path}, with_own_layer(Cancels(), tmp_path)
    with pytest.raises(CheckFailed, match=r"--keep-float model\.2") as caught:
        tfexport.export_onnx(checkpoint, **options)
    built = tfexport.export_onnx(checkpoint, keep_float=[caught.value.check.module], **options)
    assert "model.2.1" in built.record.onnx.facts.pinned_fp32
    for changes, message in (({}, "matches no layer"), ({"precision": "fp32"}, "nothing to do")):
        with pytest.raises(BadInput, match=message):
            tfexport.export_onnx(checkpoint, keep_float=["model.99"], **options, **changes)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or os.cpu_count() < 2, reason="needs Linux and two cores")
def test_verify_neither_spins_nor_leaves_its_cores(sound):
    program = f"""
import contextlib, json, os
os.sched_setaffinity(0, [core := min(os.sched_getaffinity(0))])
import tfexport
cores = set()
def look(*_):
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            cores.update(os.sched_getaffinity(int(thread)))
assert tfexport.verify({str(sound("fp16").onnx)!r}, {str(TINY)!r}, progress=lambda *_: look()).passed
print(json.dumps([cores == {{core}}, os.environ.get("OMP_WAIT_POLICY")]))
"""
    environment = {**os.environ, "OMP_DISPLAY_ENV": "VERBOSE"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert json.loads(result.stdout) == [True, None] and "GOMP_SPINCOUNT = '0'" in result.stderr


def test_the_sound_segmenter_on_its_hardest_image(data, tmp_path):
    checkpoint, image = data / "models" / "yolo11n-seg.pt", data / "coco/images/val/000000010995.jpg"
    assert tfexport.export_onnx(checkpoint, imgsz=160, data=image, out=tmp_path).record.onnx.check["reference boxes"]
