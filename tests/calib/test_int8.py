"""INT8 and FP8 builds, as a user makes them."""

import json
import shutil
from functools import partial

import numpy as np
import onnx
import pytest

import tfexport
from tests.support.fake_gpu import FakeGpu
from tfexport import BadInput, CheckFailed, pipeline, shapes
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.calib import engine, narrowing, scales
from tfexport.core.progress import silent
from tfexport.engines.plans import build_plan
from tfexport.engines.toolchain import choose_toolchain
from tfexport.parity.tolerances import SCORE_RATIO, tolerance
from tfexport.reports.build import build_page
from tfexport.reports.formats import as_text

SIZE = (64, 96)
INT8 = {"imgsz": SIZE, "precision": "int8", "builder": "rtx", "device": "cpu"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return shapes.generate(tmp_path_factory.mktemp("shapes"), train=40, val=24, seed=5)


@pytest.fixture(scope="module")
def model(learned):
    return learned("detect").model


@pytest.fixture(scope="module")
def built(model, dataset, tmp_path_factory):
    return tfexport.build(model, calib=dataset, out=tmp_path_factory.mktemp("int8"), **INT8)


def test_a_build_is_measured_and_really_int8(built, model, dataset):
    summary, listing = built.record.onnx.quantization, built.record.engine.kernels
    loss = summary.loss
    assert summary.images_used == loss.images == 40 and summary.share >= 0.8  # the train split
    assert loss.low <= loss.points <= min(loss.high, 5) and abs(loss.map - loss.reference_map) < 3 < loss.map
    assert listing.eight_bit == len(summary.layers) and built.record.engine.attentions == ()
    text = as_text(build_page([built]))
    assert all(it in text for it in ("40 images", "cross-validation", "95% interval", "mAP", "drift", "Not timed"))
    assert summary.coverage.activations > 0.8 and f"Activations in INT8: {summary.coverage.activations:.0%}" in text
    assert listing.will_not_pay and "INT8 will probably NOT be faster than FP16" in text
    assert tfexport.verify(built.onnx, model, data=dataset).passed


def reversed_weights(graph, tensors):
    node = [it for it in graph.node if it.op_type == "DequantizeLinear" and it.input[0] in tensors][2]
    return tensors[node.input[0]], lambda it: it[::-1]


def wrong_scale(graph, tensors):
    return tensors[next(it for it in graph.node if it.op_type == "QuantizeLinear").input[1]], lambda it: it / 16


@pytest.mark.parametrize("fault", [reversed_weights, wrong_scale])
def test_verify_fails_a_broken_artifact(built, model, dataset, tmp_path, fault):
    broken = onnx.load(built.onnx)
    tensor, change = fault(broken.graph, {it.name: it for it in broken.graph.initializer})
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(change(onnx.numpy_helper.to_array(tensor))), tensor.name))
    onnx.save(broken, tmp_path / "broken.onnx")
    assert not tfexport.verify(tmp_path / "broken.onnx", model, data=dataset).passed


def test_the_score_ratio_widens_only_for_few_boxes():
    assert tolerance("fp16").score_ratio(7) == tolerance("int8").score_ratio(30) == SCORE_RATIO
    assert 0.2 < tolerance("int8").score_ratio(1)[0] < tolerance("int8").score_ratio(9)[0] < SCORE_RATIO[0]


def test_the_calibration_file_repeats_the_build_with_no_images(built, model, tmp_path):
    copy = shutil.copy(built.calibration, tmp_path)
    again = tfexport.build(model, calib=copy, out=tmp_path, **INT8)
    assert onnx.load(again.onnx).graph == onnx.load(built.onnx).graph
    assert again.calibration.read_bytes() == built.calibration.read_bytes()
    assert "the build that wrote it" in as_text(build_page([again]))


def test_the_calibration_file_is_refused_for_anything_else(built, model, checkpoint, tmp_path):
    document = json.loads(built.calibration.read_text())
    name, layer = next(iter(document["layers"].items()))

    def refused(message, text=None, error=BadInput, source=model, **changes):
        (path := tmp_path / "scales.json").write_text(text or json.dumps(document))
        with pytest.raises(error, match=message):
            tfexport.build(source, calib=path, out=tmp_path / "out", **{**INT8, **changes})

    refused("another input shape", imgsz=96)
    refused("another input shape", batch=2)
    refused("--int8 .*, not --fp8", precision="fp8")
    refused("other weights", source=checkpoint)
    refused("--keep-float", keep_float=[name])
    refused("not valid JSON", json.dumps(document)[:500])
    refused("Upgrade", json.dumps({**document, "format": 99}))
    document["summary"]["loss"]["low"] = 3
    refused("over --max-loss 2", error=CheckFailed, max_loss=2)
    layer["scale"] *= 2
    refused("changed after")
    assert not list(tmp_path.glob("out/*.onnx"))


@pytest.fixture
def spoiled(monkeypatch, built):
    """For "plain" or "equalized": the layers whose steps are then 64 times too coarse."""
    names = {"plain": set(), "equalized": set()}

    def coarse(choose, group, *given):
        found = choose(group, *given)
        factor = 1 if names[choose.__name__].isdisjoint(found) else 64
        return {name: it.model_copy(update={"scale": it.scale * factor}) for name, it in found.items()}

    for kind in names:
        monkeypatch.setattr(scales, kind, partial(coarse, getattr(scales, kind)))
    monkeypatch.setattr(narrowing, "narrow", lambda *_: {})
    return names


@pytest.mark.parametrize("remedy", ["equalized", "returned"])
def test_the_search_mends_the_harmful_layer_and_reports_it(cli, spoiled, built, model, dataset, tmp_path, remedy):
    before = built.record.onnx.quantization
    spoiled["plain"].add(culprit := before.layers[1])
    spoiled["equalized"].update([culprit] * (remedy == "returned"))
    result = cli("export", model, "--imgsz", "64x96", "--int8", "--calib", dataset, "--report", "r.html", "--json")
    summary = json.loads(result.stdout)["onnx"]["quantization"]
    assert summary[remedy] == summary["equalized"] + summary["returned"] == [culprit]
    assert summary["sensitivity"][0]["layer"] == culprit and (culprit in summary["layers"]) == (remedy == "equalized")
    assert summary["loss"]["points"] <= 5 < summary["loss_before_search"]["low"]
    assert before.coverage.fused - summary["coverage"]["fused"] == (1 if remedy == "equalized" else 2)
    page = (tmp_path / "r.html").read_text()
    assert "image/svg+xml" in page and ("Returned to FP16" if remedy == "returned" else "Channels equalized") in page


def test_a_budget_that_nothing_meets_exits_1_and_names_layers(cli, spoiled, built, model, dataset, tmp_path):
    for names in spoiled.values():
        names.update(built.record.onnx.quantization.layers)
    result = cli("export", model, "--imgsz", "64x96", "--int8", "--calib", dataset, "--max-loss", "0")
    assert result.exit_code == 1 and "no choice of layers" in result.stderr
    assert any(name in result.stderr for name in names) and not list(tmp_path.glob("artifacts/*int8*"))


def test_one_image_fills_a_batch_in_fp8(checkpoint, dataset, tmp_path):
    image = next(dataset.parent.glob("images/train/*"))
    artifact = tfexport.build(checkpoint, calib=image, batch=3, out=tmp_path, **{**INT8, "precision": "fp8"})
    record = artifact.record
    assert record.engine.target == (89, 120, 121) and record.engine.attentions[0].fused
    assert record.engine.kernels.by_precision["fp8"] >= record.engine.kernels.eight_bit > 0
    assert "the one that was calibrated on" in as_text(build_page([artifact]))


@pytest.mark.parametrize(("kind", "layout"), [("segment", "ultralytics"), ("classify", "native")])
def test_other_heads_and_layouts(learned, kind, layout, tmp_path):
    it = learned(kind)
    options = {"imgsz": it.imgsz, "layout": layout, "precision": "int8", "calib": it.images, "sensitivity": True}
    summary = tfexport.export_onnx(it.model, out=tmp_path, **options).record.onnx.quantization
    assert summary.loss.points < 5 and 0 < summary.sensitivity[0].error < 0.1


def test_a_fallback_to_float_shows_in_the_listing(built):
    record = build_plan(OnnxFile.read(built.onnx), choose_toolchain("rtx", "sm75", "cpu"), silent)[1]
    with pytest.raises(CheckFailed, match="fell back to float for sm75: its listing has 0 INT8 kernels"):
        engine.require_eight_bits(record, "int8", built.record.onnx.quantization)


def test_with_a_gpu_it_is_timed_against_fp16(built, model, tmp_path, monkeypatch):
    FakeGpu(monkeypatch, built.onnx)
    open_plan = engine.open_plan

    def timed(*given):
        runner = open_plan(*given)
        runner.time_network = lambda: 2.0 if runner.contract.precision == "int8" else 1.5
        return runner

    monkeypatch.setattr(engine, "open_plan", timed)
    monkeypatch.setattr(pipeline, "open_plan", timed)
    monkeypatch.setattr(engine, "_SECONDS", 0)
    artifact = tfexport.build(model, calib=built.calibration, out=tmp_path, **{**INT8, "device": None})
    assert "INT8 is SLOWER than FP16 on this GPU: 2 ms against FP16's 1.5 ms" in (
        text := as_text(build_page([artifact]))
    )
    assert "probably" not in text  # a timing overrules the listing


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_neither_a_failed_timing_nor_a_strange_listing_costs_the_engine(built, model, tmp_path, monkeypatch):
    gpu = FakeGpu(monkeypatch, built.onnx, standard=True)  # whose listing shows no INT8 kernel
    gpu.driver._EventCreate = lambda flags: gpu.driver.CUresult.CUDA_ERROR_NOT_SUPPORTED
    artifact = tfexport.build(
        model, calib=built.calibration, out=tmp_path, **{**INT8, "device": None, "builder": "auto"}
    )
    text = as_text(build_page([artifact]))
    assert artifact.engine.exists() and artifact.record.engine.check and "is NOT confirmed" in text
    assert "speed against FP16 is UNKNOWN, because the timing failed: CUDA reported CUDA_ERROR_NOT_SUPPORTED" in text


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--int8", 2, "--int8 needs --calib"),
        ("--calib photos", 2, "--calib is for INT8 and FP8"),
        ("--max-loss 3", 2, "--max-loss is for INT8 and FP8"),
        ("--int8 --fp8 --calib photos", 2, "exclude each other"),
        ("--int8 --calib empty", 2, "no images to calibrate on"),
        ("--int8 --calib missing", 2, "does not exist"),
        ("--int8 --calib damaged", 2, "b.jpg is damaged"),
        ("--int8 --calib damaged/clip.mp4", 2, "clip.mp4 is damaged"),
        ("--int8 --calib damaged/notes.txt", 2, "--calib takes"),
        ("--int8 --calib photos --max-loss nan", 2, "from 0 to 100"),
        ("--qat", 2, "--qat is for INT8"),
        ("--fp8 --qat --calib photos", 2, "--qat is for INT8"),
        ("--fp8 --calib photos --target sm86,sm89", 2, "needs Ada"),
        ("--int8 --calib photos --target sm75", 1, "falls back to float"),
    ],
)
def test_refusals_come_before_any_work(cli, checkpoint, dataset, tmp_path, arguments, code, message):
    for name in ("empty", "photos", "damaged"):
        (tmp_path / name).mkdir()
    for name in ("photos", "damaged"):
        shutil.copy(next(dataset.parent.glob("images/train/*")), tmp_path / name)
    for name in ("b.jpg", "clip.mp4", "notes.txt"):
        (tmp_path / "damaged" / name).write_text("not a picture")
    result = cli("build", checkpoint, "--builder", "rtx", "--device", "cpu", *arguments.split())
    assert result.exit_code == code and message in result.stderr and "Loading" not in result.stderr


def test_yolo11n(data, tmp_path):
    """At a quarter of the pixels; benchmarks/int8.py has the targets."""
    options = {**INT8, "imgsz": 320, "calib": data / "coco" / "data.yaml", "target": "sm89"}
    record = tfexport.build(data / "models" / "yolo11n.pt", out=tmp_path, **options).record
    summary = record.onnx.quantization
    assert summary.loss.points < 0.7 * 8.8 and summary.coverage.activations >= 0.85 and not summary.returned
    assert record.engine.kernels.eight_bit == len(summary.layers) and record.engine.attentions[0].fused


def test_a_runtime_that_misrounds_is_refused_but_can_still_check(built, model, dataset, monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.23.2")
    with pytest.raises(tfexport.Unavailable, match="rounds INT8 wrongly"):
        tfexport.Detector(built.onnx, "cpu")
    verdict = tfexport.verify(built.onnx, model, data=dataset, device="cpu")
    assert verdict.passed and verdict.check.executed.endswith("rounding every FP16 tensor")
