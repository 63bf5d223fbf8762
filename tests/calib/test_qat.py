"""Quantization-aware training."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import tfexport
from tests.support.paths import STORED
from tfexport import pipeline, shapes
from tfexport.calib import calibration, narrowing
from tfexport.calib.formats import FORMATS
from tfexport.calib.layers import last_layers
from tfexport.calib.qat import distillation, network
from tfexport.calib.qat.student import Student
from tfexport.calib.recipe import Recipe
from tfexport.calib.simulator import Simulator
from tfexport.calib.stored import read_calibration
from tfexport.core.options import GraphOptions, LoadOptions
from tfexport.core.progress import silent
from tfexport.core.sources import ModelSource
from tfexport.data.datasets import load_dataset
from tfexport.data.feed import pixels_of
from tfexport.graph.probe import Probe
from tfexport.graph.simulation.widening import as_fp32
from tfexport.reports.build import build_page
from tfexport.reports.formats import as_text

CPU = torch.device("cpu")
OPTIONS = {"imgsz": "64x96", "precision": "int8", "device": "cpu"}


def last_outputs(model, contract, pixels):
    return Probe(model, [it.outputs[0] for it in last_layers(model.graph)], contract).run(pixels)


def assert_close(found, expected, share):
    for ours, theirs in zip(found, expected, strict=True):
        assert np.abs(ours.detach().numpy() - theirs).mean() <= share * theirs.std()


@pytest.mark.parametrize("name", ["segment.pt", "rtdetr.pt"])
def test_pytorch_computes_the_graph_with_no_help(name, images, monkeypatch):
    model = pipeline.load(ModelSource.parse(STORED.parent / "trained" / name), LoadOptions(), silent)
    options = GraphOptions(model.usual_size, precision="fp32")
    file = pipeline.export(pipeline.Loaded(pipeline.Job(dataset := load_dataset(images)), model, options)).onnx
    pixels = next(pixels_of(dataset.samples, file.contract))
    monkeypatch.delattr(network, "ReferenceEvaluator")
    found = network.Network(as_fp32(file.graph()), CPU).run(torch.from_numpy(pixels), {})
    assert_close(found[1:], last_outputs(as_fp32(file.graph()), file.contract, pixels), 1e-4)


def test_an_unknown_operator_is_computed_and_stops_the_gradient():
    node = ir.node("Softsign", [ir.val("x")], outputs=[ir.val("y")])
    (result,) = network.compute(node, [torch.tensor([1.0, -3.0], requires_grad=True)])
    assert result.tolist() == [0.5, -0.75] and not result.requires_grad


def test_the_student_is_the_graph_that_gets_written(fp16, observed, folder):
    model, region, blocks = observed
    scales, groups = Recipe(region, FORMATS["int8"], blocks).scales({}), region.groups
    student, pixels = Student(groups, scales, CPU), next(pixels_of(load_dataset(folder).samples, fp16.contract))
    for name, own in student.parameters.items():
        for kind in own.keys() - {"scales"}:
            own[kind].data.normal_(0, 5, generator=torch.Generator().manual_seed(0))
        student.settle(name)
    found = network.Network(as_fp32(model), CPU).run(torch.from_numpy(pixels), {}, student.step)[1:]
    simulator = Simulator(fp16, FORMATS["int8"], "cpu", silent)
    written, before = (
        last_outputs(simulator.simulated(it), fp16.contract, pixels) for it in (student.scales(), scales)
    )
    for ours, theirs, untrained in zip(found, written, before, strict=True):
        assert np.abs(ours.detach().numpy() - theirs).mean() < 0.2 * np.abs(untrained - theirs).mean()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return shapes.generate(tmp_path_factory.mktemp("shapes"), train=32, val=1, seed=5).parent / "images" / "train"


def test_it_learns_from_images_alone_and_its_file_repeats_the_build(images, tmp_path, monkeypatch):
    """From ranges that are too narrow, so that a few steps show."""
    trained_on, distil = [], distillation.distil
    monkeypatch.setattr(distillation, "distil", lambda *given: trained_on.extend(given[-1]) or distil(*given))
    monkeypatch.setattr(distillation, "STEPS", 60)
    monkeypatch.setattr(narrowing, "narrow", lambda groups, *_: dict.fromkeys(groups[1:], 0.5))
    built = tfexport.export_onnx(STORED / "tiny.pt", calib=images, qat=True, max_loss=20, out=tmp_path, **OPTIONS)
    summary = built.record.onnx.quantization
    assert (summary.training.steps, len(trained_on), summary.loss.images, summary.loss.folds) == (60, 24, 8, 1)
    assert summary.training.error_left < 0.85 and "Trained for 60 steps" in as_text(build_page([built]))
    again = tfexport.export_onnx(STORED / "tiny.pt", calib=built.calibration, out=tmp_path / "again", **OPTIONS)
    assert onnx.load(again.onnx).graph == onnx.load(built.onnx).graph
    with pytest.raises(tfexport.BadInput, match="--qat trains on images"):
        tfexport.export_onnx(STORED / "tiny.pt", calib=built.calibration, qat=True, out=tmp_path, **OPTIONS)


def test_training_that_harms_is_not_kept(images, tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "STEPS", 2)
    monkeypatch.setattr(distillation, "RATES", dict.fromkeys(distillation.RATES, 10))
    monkeypatch.setattr(calibration, "_narrowed", lambda simulator, recipe, images: recipe)
    options = {**OPTIONS, "layout": "ultralytics"}
    built = tfexport.export_onnx(STORED / "tiny.pt", calib=images, qat=True, out=tmp_path, **options)
    assert not any(it.trained for it in read_calibration(built.calibration).layers.values())
    assert "did NOT help on the held-out images, and was not kept" in as_text(build_page([built]))
