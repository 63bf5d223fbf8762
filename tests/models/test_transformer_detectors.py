"""RT-DETR and the Transformers library's detectors, beside their own libraries' results."""

import functools
import json
import shutil

import cv2
import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from ultralytics import RTDETR

import tfexport
from tests.support import damage, detrs, hub
from tests.support.paths import TRAINED
from tfexport import BadInput, Detector, shapes
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.core.images import find_files, read_image
from tfexport.graph.editing import constant
from tfexport.graph.naming import module_of

ON_THE_CPU = {"builder": "rtx", "device": "cpu"}


def path_of(kind):
    return TRAINED / (kind if kind in detrs.FOLDERS else f"{kind}.pt")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return shapes.generate(tmp_path_factory.mktemp("shapes"), train=16, val=16, seed=1)


@pytest.fixture(scope="module")
def frames(dataset):
    return [cv2.resize(read_image(it), (333, 190)) for it in find_files(dataset.parent / "images" / "val")[:6]]


@pytest.fixture(scope="module")
def built(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("detrs")
    return functools.cache(lambda kind: tfexport.build(path_of(kind), data=dataset, out=out, batch=2, **ON_THE_CPU))


@functools.cache
def pair(folder):
    network = transformers.AutoModelForObjectDetection.from_pretrained(folder, dtype=torch.float32)
    return network, transformers.AutoImageProcessor.from_pretrained(folder)


def own_results(model, frame, **options):
    """Rows of corners, score and class."""
    if model.suffix == ".pt":
        return RTDETR(str(model)).predict(frame, imgsz=detrs.SIDE, conf=0.25, verbose=False)[0].boxes.data.numpy()
    network, processor = pair(model)
    with torch.no_grad():
        outputs = network(**processor(frame[..., ::-1].copy(), return_tensors="pt", **options))
    (found,) = processor.post_process_object_detection(outputs, threshold=0.25, target_sizes=[frame.shape[:2]])
    return np.column_stack([found["boxes"], found["scores"], found["labels"]])


def assert_finds(found, expected, pixels, score):
    """Each side's sure boxes are among the other's."""
    ours, limits = np.column_stack([found.xyxy, found.confidence, found.class_id]), [*[pixels] * 4, score, 0]
    for one, other in ((ours, expected), (expected, ours)):
        for row in one[one[:, 4] > 0.5]:
            assert (np.abs(other - row) <= limits).all(axis=1).any(), (row, other)


def clipped(rows, frame):
    return np.column_stack([rows[:, :4].clip(0, frame.shape[1::-1] * 2), rows[:, 4:]])


@pytest.mark.parametrize("kind", detrs.KINDS)
def test_each_gets_a_checked_engine_with_its_attention_fused(built, kind):
    record = built(kind).record
    check, attentions = record.onnx.check, record.engine.attentions
    assert check["reference mAP"] > 60 and check["agreement"] >= 98 and record.contract.head.nms_free
    assert len(attentions) >= 3 and all(it.fused for it in attentions)
    assert record.onnx.facts.rewrites["deformable"] == 2


@pytest.mark.parametrize("kind", detrs.KINDS)
def test_results_are_the_librarys_own_in_the_frames_pixels(built, frames, kind):
    with Detector(built(kind).onnx, "cpu") as detector:
        found = detector(frames)
    assert sum(np.count_nonzero(it.confidence > 0.5) for it in found) >= 6
    for ours, frame in zip(found, frames, strict=True):
        assert_finds(ours, clipped(own_results(path_of(kind), frame), frame), pixels=1, score=0.05)


def test_detr_resnet_50_gives_its_own_results(photographs, tmp_path):
    try:
        folder = hub.detr_folder()
    except FileNotFoundError:
        pytest.skip(f"needs {hub.DETR}: python -m tests.support.hub")
    artifact = tfexport.build(folder, imgsz=(256, 320), out=tmp_path, **ON_THE_CPU)
    assert [it.fused for it in artifact.record.engine.attentions] == [True] * 17
    with Detector(artifact.onnx, "cpu") as detector:
        found = detector(photographs[1])
    assert "person" in [artifact.record.contract.names[it] for it in found.class_id]
    expected = own_results(folder, photographs[1], size={"height": 256, "width": 320})
    assert_finds(found, clipped(expected, photographs[1]), pixels=6, score=0.1)


@pytest.mark.parametrize("kind", ["rtdetr", "d_fine"])
def test_sampling_coordinates_stay_in_fp32(built, kind):
    graph = OnnxFile.read(built(kind).onnx).graph().graph
    indices = [it for it in graph if it.op_type == "Cast" and it.outputs[0].dtype == ir.DataType.INT32]
    assert len(indices) == 2
    for node in indices:
        while node.op_type != "MatMul" and (value := node.inputs[0]).dtype == ir.DataType.FLOAT:
            node = value.producer()
        assert node.op_type == "Cast" and node not in indices  # straight from a layer's FP16 result


@pytest.mark.parametrize(
    "fault",
    [
        damage.resized(0.94),
        damage.shifted(1),
        damage.scores_times(0.9),
        damage.scores_times(0, 1),
        damage.scores_capped(0.7),
        damage.classes_swapped(0, 2),
        damage.blind_on_the_right,
        damage.colours_reversed,
    ],
)
def test_matching_by_assignment_hides_no_fault(built, dataset, tmp_path, fault):
    path = damage.planted(built("rtdetr").onnx, fault, tmp_path / "damaged.onnx")
    assert not tfexport.verify(path, path_of("rtdetr"), data=dataset).passed


@pytest.mark.parametrize(
    ("kind", "module"),
    [
        ("rtdetr", "model.2.m.1"),
        ("rtdetr", "model.8.decoder.layers.1.linear2"),
        ("rt_detr", "model.decoder.layers.0.encoder_attn.output_proj"),
    ],
)
def test_a_fault_is_blamed_on_its_module(built, dataset, tmp_path, kind, module):
    model = OnnxFile.read(built(kind).onnx).graph()
    weight = next(it for it in model.graph if module_of(it) == module and it.op_type in ("Conv", "MatMul")).inputs[1]
    weight.const_value = ir.tensor(constant(weight)[::-1].copy(), name=weight.name)
    ir.save(model, tmp_path / "damaged.onnx")
    verdict = tfexport.verify(tmp_path / "damaged.onnx", path_of(kind), data=dataset)
    assert not verdict.passed and verdict.check.module == module


def test_int8_keeps_to_its_budget_and_ranks_layers_with_the_queries_held_still(dataset, tmp_path):
    options = {"precision": "int8", "calib": dataset, "data": dataset, "sensitivity": True}
    options["keep_float"] = ["model.[0-7]", "*.layers.1"]
    record = tfexport.build(path_of("rtdetr"), out=tmp_path, **options, **ON_THE_CPU).record
    quantization = record.onnx.quantization
    assert quantization.loss.low <= quantization.max_loss and record.engine.kernels.eight_bit > 5
    assert 0 < quantization.sensitivity[-1].error < quantization.sensitivity[0].error < 0.1


def test_objects_in_memory_give_what_their_files_give(built, dataset, frames, tmp_path):
    network, processor = pair(path_of("rt_detr"))
    assert tfexport.verify(built("rt_detr").onnx, (network, processor), data=dataset).passed
    assert tfexport.verify(built("rt_detr").onnx, network, data=dataset).passed
    assert not tfexport.verify(built("rt_detr_v2").onnx, network, data=dataset).passed
    artifact = tfexport.export_onnx(RTDETR(str(path_of("rtdetr"))), out=tmp_path)
    with Detector(artifact.onnx, "cpu") as detector:
        assert_finds(detector(frames[0]), clipped(own_results(path_of("rtdetr"), frames[0]), frames[0]), 1, 0.05)


def edited_folder(folder, name, **changes):
    path = shutil.copytree(path_of("rt_detr"), folder / "model") / name
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    return path.parent


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json"])
def test_a_folders_own_code_never_runs(tmp_path, name):
    classes = ("AutoConfig", "AutoModelForObjectDetection", "AutoImageProcessor")
    folder = edited_folder(tmp_path, name, auto_map=dict.fromkeys(classes, "own.Thing"))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(BadInput, match="code of its own"):
        tfexport.export_onnx(folder, out=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("config.json", {"decoder_layers": 3}, "lacks"),
        ("config.json", {"model_type": "bert"}, "object detectors"),
        ("preprocessor_config.json", {"resample": 0}, "more than a bilinear resize"),
    ],
)
def test_a_folder_that_would_give_other_results_is_refused(tmp_path, name, changes, words):
    with pytest.raises(BadInput, match=words):
        tfexport.export_onnx(edited_folder(tmp_path, name, **changes), out=tmp_path)


def test_nms_and_whole_frames_in_the_graph_change_no_result(built, frames, tmp_path):
    options = {"nms": True, "source_size": (190, 333), "letterbox_in_graph": True}
    artifact = tfexport.build(path_of("rt_detr"), out=tmp_path, **options, **ON_THE_CPU)
    with Detector(artifact.onnx, "cpu") as detector:
        for frame in frames:
            assert_finds(detector(frame), clipped(own_results(path_of("rt_detr"), frame), frame), 1, 0.05)


def test_bench_and_package_take_them(built, dataset, cli, tmp_path):
    rows = tfexport.benchmark([path_of("rtdetr"), built("rf_detr").onnx], data=dataset, device="cpu", seconds=0).rows
    assert sorted(it.runtime for it in rows if it.network) == ["ONNX Runtime", "ONNX Runtime", "PyTorch"]
    assert cli("package", built("rf_detr").onnx, "--for", "triton", "--out", "served").exit_code == 0
    artifact = tfexport.export_onnx(path_of("rtdetr"), layout="deepstream", out=tmp_path)
    assert cli("package", artifact.onnx, "--for", "deepstream", "--out", "streamed").exit_code == 0
    config = (tmp_path / "streamed" / "config_infer_primary.txt").read_text().splitlines()
    assert {"maintain-aspect-ratio=0", "cluster-mode=4"} <= set(config)
    with pytest.raises(BadInput, match="Ultralytics would"):
        tfexport.export_onnx(path_of("rtdetr"), layout="ultralytics", out=tmp_path)
