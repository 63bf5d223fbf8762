"""The files that Ultralytics' own exporter writes: built, checked and run."""

import functools
import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from ultralytics import RTDETR, YOLO

import tfexport
from tests.support import networks, trained
from tests.support.fake_gpu import FakeGpu
from tests.support.paths import TRAINED
from tests.support.sketch import Sketch
from tfexport import BadInput, Detector
from tfexport.core.images import find_files, read_image, stock_photographs
from tfexport.data.datasets import load_dataset
from tfexport.engines.builder import build_engine
from tfexport.engines.toolchain import choose_toolchain
from tfexport.graph.editing import serialized
from tfexport.parity.comparison import predictions
from tfexport.parity.foreign import comparable
from tfexport.runtime.loading import open_artifact

ON_THE_CPU = {"builder": "rtx", "device": "cpu"}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """For a kind of head and the exporter's options: its file, the checkpoint and its images."""
    folder = tmp_path_factory.mktemp("checkpoints")
    checkpoint = functools.cache(lambda kind: trained.trained(kind, folder))

    @functools.cache
    def make(kind, **options):
        queries = kind == "rtdetr"
        source = checkpoint("detect" if queries else kind)
        model = shutil.copy(TRAINED / "rtdetr.pt" if queries else source, tmp_path_factory.mktemp("theirs"))
        imgsz = {"rtdetr": 128, "classify": 96}.get(kind, (64, 96))
        path = (RTDETR if queries else YOLO)(model).export(format="onnx", imgsz=imgsz, simplify=False, **options)
        return path, model, trained.validation_images(source.stem, folder)

    return make


def frames_in(images):
    return [cv2.resize(read_image(it), (333, 190)) for it in find_files(images)[::5]]


def assert_alike(one, other, images, pixels=0.05):
    with Detector(one) as first, Detector(other, "cpu") as second:
        pairs = list(zip(first(frames_in(images)), second(frames_in(images)), strict=True))
    assert sum(len(it) for it, _ in pairs) >= 6
    for found, expected in pairs:
        assert found.class_id.tolist() == expected.class_id.tolist()
        np.testing.assert_allclose(found.confidence, expected.confidence, atol=pixels / 50)
        for name in ("xyxy", "keypoints", "xywhr"):
            if getattr(expected, name, None) is not None:
                np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=pixels)
        assert expected.masks is None or not len(found) or (found.masks != expected.masks).mean() < 1e-3


FILES = [
    *((kind, {}) for kind in ("obb", "classify", "yolo26")),
    ("rtdetr", {"dynamic": True}),
    ("detect", {"opset": 20, "dynamic": True}),
    ("segment", {"dynamic": True}),
    ("detect", {"batch": 2, "half": True}),
    ("detect", {"nms": True, "iou": 0.7, "opset": 12}),  # our default; theirs differs by release
    ("pose", {"nms": True, "iou": 0.7}),
    ("obb", {"nms": True, "iou": 0.7}),
    ("yolov10", {"nms": False}),
]


@pytest.mark.parametrize(("kind", "options"), FILES, ids=str)
def test_a_file_builds_and_runs_as_it_is(theirs, tmp_path, kind, options):
    path, checkpoint, images = theirs(kind, **options)
    artifact = tfexport.build(path, data=images, out=tmp_path, **ON_THE_CPU)
    check = artifact.record.onnx.check
    assert f"{kind}.onnx" in check.reference and check["reference boxes"] >= 20 and artifact.engine.exists()
    assert tfexport.verify(artifact.onnx, checkpoint, data=images).passed
    assert tfexport.verify(path, checkpoint, data=images).passed
    assert_alike(
        path,
        tfexport.export_onnx(path, precision="fp32", out=tmp_path).onnx,
        images,
        0.5 if "half" in options else 0.05,
    )


def test_it_gets_the_checkpoints_kernels(theirs, learned, tmp_path):
    ours = tfexport.build(theirs("detect")[0], out=tmp_path, **ON_THE_CPU).record.engine.kernels
    own = learned("detect").artifact.record.engine.kernels
    assert ours.count <= own.count + 1 and ours.traffic_bytes < 1.1 * own.traffic_bytes
    as_it_is = tfexport.inspect(theirs("detect", batch=2, half=True)[0], **ON_THE_CPU).subject.engine.kernels
    assert as_it_is.count > ours.count and as_it_is.by_precision["fp16"] > 0.8 * as_it_is.count


def test_only_a_dynamic_file_takes_another_shape(theirs, tmp_path):
    path, checkpoint, images = theirs("detect", opset=20, dynamic=True)
    artifact = tfexport.export_onnx(path, source_size=(240, 320), imgsz=128, batch=3, out=tmp_path)
    assert tfexport.verify(artifact.onnx, checkpoint, data=images).passed
    for option, words in (({"imgsz": 128}, "fixed size"), ({"batch": 3}, "fixed batch")):
        with pytest.raises(BadInput, match=words):
            tfexport.export_onnx(theirs("detect")[0], out=tmp_path, **option)


def test_a_damaged_file_is_blamed_on_its_module(theirs, learned, tmp_path):
    path, checkpoint, images = theirs("detect")
    proto = onnx.load(path)
    weight = next(it for it in proto.graph.initializer if it.name == "model.3.cv2.conv.weight")
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight)[::-1], weight.name))
    onnx.save(proto, damaged := tmp_path / "damaged.onnx")
    for artifact, against in ((learned("detect").artifact.onnx, damaged), (damaged, checkpoint)):
        verdict = tfexport.verify(artifact, against, data=images)
        assert not verdict.passed and verdict.check.module == "model.3.cv2"


class AsYolov5(torch.nn.Module):
    """Its rows go anchor by anchor within a level."""

    def __init__(self, network):
        super().__init__()
        self.model, self.run = network.model, network.forward

    def forward(self, images):
        maps, head = [], self.model[-1]
        hooks = [it.register_forward_hook(lambda *seen: maps.append(seen[2])) for it in head.m]
        self.run(images)
        rows = []
        for hook, raw, stride, anchors in zip(hooks, maps, head.stride, head.anchors, strict=True):
            hook.remove()
            cells = torch.stack(torch.meshgrid(*map(torch.arange, raw.shape[:1:-1]), indexing="xy"), -1)
            xy, wh, rest = raw.unflatten(1, (3, -1)).permute(0, 1, 3, 4, 2).sigmoid().split([2, 2, 81], -1)
            boxes = torch.cat([2 * xy - 0.5 + cells, 4 * wh**2 * anchors[:, None, None]], -1)
            rows.append(torch.cat([stride * boxes, rest], -1).flatten(1, 3))
        return torch.cat(rows, 1)


def test_a_nameless_yolov5_file_with_its_weights_beside_it(data, tmp_path):
    checkpoint, path = data / "models" / "yolov5n.pt", tmp_path / "v5.onnx"
    torch.onnx.export(AsYolov5(networks.load(checkpoint)).eval(), (torch.zeros(1, 3, 192, 256),), path, dynamo=False)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="v5.data")
    artifact = tfexport.export_onnx(path, out=tmp_path / "out").onnx
    for one, other in ((path, checkpoint), (artifact, checkpoint), (path, artifact)):
        verdict = tfexport.verify(one, other, trace_modules=True)
        assert verdict.passed and verdict.check["reference boxes"] >= 4, verdict.check.complaint
        assert max(verdict.module_errors.values()) < 0.02  # SPPF's pooling runs three times
    with Detector(path, "cpu") as detector:
        assert 0 in detector(read_image(stock_photographs()[1])).class_id


def test_an_earlier_releases_rt_detr_keeps_its_size(theirs, tmp_path):
    proto = onnx.load(theirs("rtdetr", dynamic=True)[0])
    next(it for it in proto.metadata_props if it.key == "version").value = "8.3.253"
    onnx.save(proto, tmp_path / "earlier.onnx")
    with pytest.raises(BadInput, match="right only at 128x128"):
        tfexport.export_onnx(tmp_path / "earlier.onnx", imgsz=160, out=tmp_path)


def test_int8_and_the_check_need_no_pytorch(theirs, tmp_path):
    path, _, images = theirs("detect")
    program = f"""
import sys
sys.modules.update(torch=None, ultralytics=None)
import tfexport
made = tfexport.build({path!r}, precision="int8", calib={str(images)!r}, builder="rtx", device="cpu")
assert made.record.engine.kernels.eight_bit and tfexport.verify(made.onnx, {path!r}, data={str(images)!r}).passed
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_our_own_file_can_be_quantized(learned, tmp_path):
    case = learned("detect")
    artifact = tfexport.build(case.artifact.onnx, precision="int8", calib=case.images, out=tmp_path, **ON_THE_CPU)
    assert artifact.onnx.name == "detect-64x96-int8.onnx" and artifact.record.engine.kernels.eight_bit
    assert tfexport.verify(artifact.onnx, case.model, data=case.images).passed


def with_scales(path, images, out, **options):
    """Q/DQ nodes as ONNX Runtime's quantizer writes them."""
    planes = (cv2.dnn.blobFromImage(it, 1 / 255, (96, 64), swapRB=True) for it in frames_in(images))
    reader = type("Reader", (), {"get_next": functools.partial(next, ({"images": it} for it in planes), None)})()
    head = [it.name for it in onnx.load(path).graph.node if it.name.startswith("/model.9/")]
    extra = {"ActivationSymmetric": True, "OpTypesToExcludeOutputQuantization": ["Conv"]}
    options = {"op_types_to_quantize": ["Conv"], "per_channel": True, "extra_options": extra, **options}
    quantization.quantize_static(path, out, reader, nodes_to_exclude=head, **options)
    return out


def test_a_files_own_scales_are_kept(theirs, tmp_path):
    def scales(path):
        graph = onnx.load(path).graph
        arrays = {it.name: onnx.numpy_helper.to_array(it) for it in graph.initializer}
        return sorted(float(arrays[it.input[1]]) for it in graph.node if it.op_type == "QuantizeLinear")

    path, checkpoint, images = theirs("detect")
    quantized = with_scales(path, images, tmp_path / "qat.onnx")
    artifact = tfexport.build(quantized, data=images, out=tmp_path / "out", **ON_THE_CPU)
    assert artifact.record.contract.precision == "int8" and artifact.record.engine.kernels.eight_bit >= 5
    assert len(scales(quantized)) >= 5
    np.testing.assert_allclose(scales(artifact.onnx), scales(quantized), rtol=1e-3)
    assert tfexport.verify(artifact.onnx, checkpoint, data=images).passed
    assert tfexport.inspect(quantized, **ON_THE_CPU).subject.contract.precision == "int8"
    with pytest.raises(BadInput, match="scales of its own"):
        tfexport.export_onnx(quantized, precision="int8", calib=images, out=tmp_path)
    with pytest.raises(BadInput, match="zero points of 0"):
        tfexport.export_onnx(with_scales(path, images, tmp_path / "other.onnx", extra_options={}), out=tmp_path)


def test_an_engine_of_theirs_runs_as_it_is(theirs, tmp_path, monkeypatch):
    path, checkpoint, images = theirs("pose")
    proto = onnx.load(path)
    header = {it.key: it.value for it in proto.metadata_props}
    header = json.dumps(
        header | {"names": YOLO(checkpoint).names, "kpt_shape": [3, 3], "args": {"half": True}}
    ).encode()
    FakeGpu(monkeypatch, standard=True)
    plan = build_engine(proto.SerializeToString(), choose_toolchain("rtx", "sm89", "cpu")).plan
    (engine := tmp_path / "pose.engine").write_bytes(len(header).to_bytes(4, "little") + header + plan)
    assert_alike(engine, path, images)
    assert tfexport.verify(engine, checkpoint, data=images).passed
    assert tfexport.inspect(engine).subject.contract.head.task == "pose"


def test_the_reference_is_cut_down_as_their_default_nms_does(theirs, tmp_path):
    """As for an engine, whose NMS cannot be taken off."""
    path, checkpoint, images = theirs("pose", nms=True)
    ours = tfexport.export_onnx(checkpoint, imgsz=(64, 96), precision="fp32", out=tmp_path).onnx
    samples, counts = load_dataset(images).samples, []
    with open_artifact(path, "cpu") as file, open_artifact(ours, "cpu") as reference:
        for (_, found), (_, whole) in zip(predictions(file, samples), predictions(reference, samples), strict=True):
            expected = comparable(whole, reference.contract, file.contract)
            counts.append([(it.candidates[:, 4] > 0).sum() for it in (found, expected)])
    np.testing.assert_array_equal(*np.transpose(counts))
    assert np.sum(counts) >= 40


def test_an_if_goes_with_the_nms_that_it_reads(theirs, tmp_path):
    """Some releases write one for a squeeze."""
    proto = onnx.load(theirs("pose", nms=True)[0])
    graph, make = proto.graph, onnx.helper
    graph.node[-1].output[0], result = "kept", make.make_tensor_value_info("same", onnx.TensorProto.FLOAT, None)
    branch = make.make_graph([make.make_node("Identity", ["kept"], ["same"])], "branch", [], [result])
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "always"))
    graph.node.append(make.make_node("If", ["always"], ["output0"], then_branch=branch, else_branch=branch))
    onnx.save(proto, tmp_path / "if.onnx")
    assert tfexport.export_onnx(tmp_path / "if.onnx", out=tmp_path).record.contract.anchors == 126


def test_any_other_graph_is_refused_with_what_was_expected(cli, tmp_path):
    g = Sketch((1, 3, 32, 32))
    (tmp_path / "other.onnx").write_bytes(serialized(g.model([g.conv("x", 3, 4)])))
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    for command in (["build"], ["inspect"], ["predict"], ["bench"]):
        result = cli(*command, "other.onnx", *[stock_photographs()[0]] * (command == ["predict"]))
        assert result.exit_code == 2 and "4 + classes" in " ".join(result.output.split()), result.output
    assert "git lfs pull" in cli("build", "text.onnx").output
