"""Other tools' layouts, and what each combination of options gives."""

import itertools
import json

import numpy as np
import pytest
from ultralytics import YOLO
from ultralytics.nn.backends.base import BaseBackend

import tfexport
from tests.support import networks
from tests.support.fake_gpu import FakeGpu
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.artifact.ultralytics_format import bare_plan
from tfexport.core.progress import silent
from tfexport.engines.plans import build_plan
from tfexport.engines.toolchain import choose_toolchain
from tfexport.runtime.loading import open_plan

NAMES = ["it's\nlate", 'a "b", c\\', "猫"]


@pytest.fixture(scope="module")
def for_ultralytics(tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("layout"), networks.tiny()
    network.names = dict(enumerate(NAMES))
    model = networks.save(network, folder / "m.pt")
    return tfexport.build(model, imgsz=(96, 128), layout="ultralytics", out=folder, device="cpu")


def test_ultralytics_loads_it_with_names_size_and_the_same_boxes(for_ultralytics, artifact, photographs):
    model = YOLO(str(for_ultralytics.onnx))
    boxes = model.predict(photographs[0], iou=0.7, device="cpu", verbose=False)[0].boxes
    assert (model.task, list(model.names.values())) == ("detect", NAMES)
    for path in (for_ultralytics.onnx, artifact.onnx):
        ours = tfexport.Detector(path, "cpu")(photographs[0])
        assert len(ours) == len(boxes) > 0
        np.testing.assert_allclose(np.sort(ours.xyxy, axis=0), np.sort(boxes.xyxy, axis=0), atol=2)


def test_only_its_engine_has_the_prefix_and_detector_reads_past_it(for_ultralytics, tmp_path, monkeypatch, photographs):
    onnx, path = OnnxFile.read(for_ultralytics.onnx), tmp_path / "m.engine"
    plan, record = build_plan(onnx, choose_toolchain("rtx", device="cpu"), silent)
    path.write_bytes(plan)
    offset, metadata = BaseBackend.engine_header(path)
    assert plan[offset:] == bare_plan(plan, onnx.contract) and plan[offset + 1 : offset + 4] == b"trt"
    assert (list(metadata["names"].values()), metadata["imgsz"]) == (NAMES, [96, 128])

    expected = tfexport.Detector(for_ultralytics.onnx, "cpu")(photographs[0])
    FakeGpu(monkeypatch, for_ultralytics.onnx)
    with tfexport.Detector(open_plan(plan, "m", onnx.contract, record, 0)) as detector:
        assert np.array_equal(detector(photographs[0]).xyxy, expected.xyxy)


def test_another_tool_never_gets_an_rtx_plan(cli, checkpoint, for_ultralytics):
    assert for_ultralytics.engine is None and not list(for_ultralytics.onnx.parent.glob("*.engine"))
    options = "--imgsz", "64", "--layout", "deepstream", "--device", "cpu"
    document = json.loads(cli("build", checkpoint, *options, "--json").stdout)
    assert document["build_on_target"] == "tfexport build ./tiny-64x64-fp16-deepstream.onnx --builder tensorrt"
    assert "cannot load a TensorRT-RTX plan" in cli("build", checkpoint, *options, "--builder", "rtx").stderr
    assert cli("build", for_ultralytics.onnx, "--device", "cpu").exit_code == 3


@pytest.mark.parametrize("nms", [False, True])
@pytest.mark.parametrize(
    ("layout", "precision"),
    [*itertools.product(["native", "ultralytics", "deepstream"], ["fp32", "fp16", "int8"]), ("native", "fp8")],
)
def test_each_combination_passes_verify_or_is_refused(learned, tmp_path, layout, precision, nms):
    case = learned("detect")
    options = {"layout": layout, "precision": precision, "nms": nms, "imgsz": case.imgsz, "out": tmp_path}
    options["calib"] = case.images if "8" in precision else None
    if nms and layout != "native":
        with pytest.raises(tfexport.BadInput, match="does that step itself"):
            tfexport.build(case.model, **options)
        return
    artifact = tfexport.build(case.model, device="cpu", **options)
    assert (artifact.engine is not None) == (layout == "native")
    check = tfexport.verify(artifact.onnx, case.model, data=case.images, device="cpu").check
    assert check["reference boxes"] and not check.failures
