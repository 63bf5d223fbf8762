"""The parts of calibration, on one small graph."""

import itertools
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfexport import BadInput, CheckFailed
from tfexport.artifact.quantization import Calibration
from tfexport.calib import budget, images, narrowing, qdq, scales
from tfexport.calib.final_error import Error
from tfexport.calib.formats import FORMATS
from tfexport.calib.layers import last_layers
from tfexport.calib.options import quantization_options
from tfexport.calib.quantize import quantize
from tfexport.calib.recipe import Recipe
from tfexport.calib.region import Group, Region
from tfexport.calib.statistics import Observer, Statistics
from tfexport.core.progress import silent
from tfexport.data.datasets import Dataset, load_dataset
from tfexport.data.feed import batches, pixels_of
from tfexport.graph.editing import attribute, constant, producer
from tfexport.graph.probe import Probe, values_by_name
from tfexport.graph.simulation.widening import as_fp32

INT8 = FORMATS["int8"]


def chosen(region, blocks, remedy=None, number_format=INT8):
    return Recipe(region, number_format, blocks).scales(dict.fromkeys(region.groups if remedy else (), remedy))


def run(fp16, calib, precision="int8", **options):
    return quantize(
        fp16, precision, quantization_options([precision], calib, device="cpu", **options), load_dataset(None), silent
    )


def tensors(model, names, contract, samples):
    copy = as_fp32(model)
    probe = Probe(copy, [values_by_name(copy)[name] for name in names], contract, None)
    return [np.concatenate(it) for it in zip(*map(probe.run, pixels_of(samples, contract)), strict=True)]


def output_error(fp16, model, scales, number_format, folder):
    names, samples = [node.outputs[0].name for node in last_layers(model.graph)], load_dataset(folder).samples[:6]
    expected, found = (
        tensors(it, names, fp16.contract, samples) for it in (model, qdq.quantized(model, scales, number_format))
    )
    return np.mean([np.linalg.norm(a - b) / np.linalg.norm(b - b.mean()) for a, b in zip(found, expected, strict=True)])


@pytest.mark.parametrize("precision", FORMATS)
def test_placement_follows_tensorrts_rules(observed, precision):
    model, _, blocks = observed
    number_format = FORMATS[precision]
    layers = (region := Region(model, (), number_format)).layers
    graph = qdq.quantized(model, chosen(region, blocks, None, number_format), number_format).graph
    for node in graph:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = map(constant, node.inputs[1:])
            assert scale.dtype == np.float16 and (scale >= 2**-14).all()
            assert zero.dtype == number_format.dtype.numpy() and not zero.astype(float).any()
        if node.op_type == "DequantizeLinear":
            assert {it.op_type for it in node.successors()} <= {
                "Conv",
                "MatMul",
                *["Add", "MaxPool"] * (precision == "int8"),
            }
    products = [node for node in graph if node.op_type in ("Conv", "MatMul")]
    narrow = [node for node in products if producer(node.inputs[0], "DequantizeLinear")]
    assert len(narrow) == len(layers) and {"Conv", "MatMul"} == {node.op_type for node in narrow}
    for node in narrow:
        weights, axis = producer(node.inputs[1], "DequantizeLinear"), int(node.op_type == "MatMul")
        assert attribute(weights, "axis") == axis and weights.inputs[1].shape == [weights.inputs[0].shape[axis]]
    attention = [it for node in graph if node.op_type == "Softmax" for it in (*node.predecessors(), *node.successors())]
    assert sum(it in products for it in attention) == 2 and not set(attention) & set(narrow)


def test_an_equalized_tensor_is_quantized_one_way_for_all_its_readers(observed):
    _, region, blocks = observed
    scales, ways = chosen(region, blocks, "equalized"), {}
    for layer in region.layers:
        it = scales[layer.name]
        for source, channels in layer.parts:
            ways.setdefault(source, []).append((it.scale, it.gain[channels], it.offset[channels]))
            assert layer.takes_offset or not any(it.offset)
    assert any(len(it) > 1 for it in ways.values()) and all(len(set(it)) == 1 for it in ways.values())
    assert list(scales) == [it.name for it in region.layers]  # pools and residuals read the float tensor


def test_gain_and_offset_are_undone_and_beat_one_scale(fp16, observed, folder):
    model, region, blocks = observed
    equalized, plain = (
        output_error(fp16, model, chosen(region, blocks, it), INT8, folder) for it in ("equalized", None)
    )
    assert 0 < equalized < 0.95 * plain < 0.2


def test_the_bias_takes_out_what_rounding_adds_on_average(fp16, observed, folder):
    model, region, blocks = observed
    layer, samples = (group := region.groups[1]).layers[0], load_dataset(folder).samples
    coarse, name = scales.plain(group, blocks, INT8, 16)[layer.name], [layer.node.outputs[0].name]
    exact, corrected, uncorrected = (
        tensors(it, name, fp16.contract, samples)[0].mean(axis=(0, 2, 3))
        for it in (
            model,
            *(qdq.quantized(model, {layer.name: it}, INT8) for it in (coarse, coarse.model_copy(update={"drift": ()}))),
        )
    )
    assert np.linalg.norm(corrected - exact) < 0.5 * np.linalg.norm(uncorrected - exact)


def test_ranges_narrow_while_the_final_error_falls():
    """The second wavers, the third has room for free, and the sixth lies past three that gain nothing."""
    errors = [[1, 9, 9], [30, 0, 33, 12, 10, 40], [2, 0, 2, 2, 2, 2], [0.01], [5, 0, 20], [30, 1, 1, 1, 1, 1]]
    factors = [1, 1.5, 0.7, 0.5, 0.35, 0.25]
    error = SimpleNamespace(
        of=lambda tried: Error(*[sum(errors[at][factors.index(it)] for at, it in tried.items())] * 2)
    )
    assert narrowing.narrow(range(6), [0, 1, 2], lambda group, factor: {group: factor}, error, silent) == {
        1: 0.35,
        2: 1.5,
    }


def test_the_simulation_is_the_graph(fp16, observed, folder):
    model, region, blocks = observed
    layer = region.layers[1]
    graph = qdq.quantized(model, {layer.name: chosen(region, blocks)[layer.name]}, INT8)
    name, samples = [layer.node.outputs[0].name], load_dataset(folder).samples[:2]
    plain, written, simulated = (
        tensors(it, name, fp16.contract, samples)[0] for it in (model, graph, qdq.simulated(graph))
    )
    assert np.abs(written - simulated).max() < 0.01 * np.abs(written - plain).max()


def test_statistics_are_the_tensors_own_and_add_up(fp16, observed, folder):
    model, _, blocks = observed
    sources = list(blocks[0])
    assert {source.axis for source in sources} == {1, -1}
    found = tensors(model, [it.value.name for it in sources], fp16.contract, load_dataset(folder).samples)
    for source, tensor in zip(sources, found, strict=True):
        rows = np.moveaxis(tensor, source.axis, 0).reshape(source.channels, -1)
        total = blocks[0][source] + blocks[1][source] + blocks[2][source]
        assert total.images == 24 and total.low == pytest.approx(min(rows.min(), 0), abs=1e-4)
        np.testing.assert_allclose(total.peak, np.abs(rows).max(axis=1), rtol=2e-3, atol=1e-4)
        np.testing.assert_allclose(total.mean, rows.mean(axis=1), atol=1e-4)


def made_up(source, peaks):
    """Statistics of one image, from [channels, windows] magnitudes."""
    statistics = Statistics.empty(source.channels)
    statistics.add(1, -peaks.max(), np.zeros((1, source.channels)), peaks.astype(np.float16)[None, :, :, None])
    statistics.sample(peaks.astype(np.float16)[None], 8)
    return {source: statistics}


def reach(layer, blocks):
    it = scales.equalized(Group((layer,)), blocks, INT8)[layer.name]
    return 127 * it.scale / np.array(it.gain)


def test_a_lone_outlier_is_clipped_but_a_range_that_varies_gets_room(observed):
    layer, random = observed[1].layers[1], np.random.default_rng(0)
    ((source, _),) = layer.parts
    usual = [random.uniform(0, 1, (source.channels, 40000)) for _ in range(4)]
    steady = reach(layer, [made_up(source, it) for it in usual])
    varying = reach(layer, [made_up(source, it * 1.3**index) for index, it in enumerate(usual)])
    for block in usual:
        block[0, 0] = 3
    assert 1 <= steady.min() <= steady.max() < 1.3 and varying.min() > 1.2 * 1.3**3
    clipped = reach(layer, [made_up(source, it) for it in usual])
    assert clipped.max() < 2.5 and clipped[1:].max() < 1.5


def test_dead_tensors_get_usable_scales_and_overflow_is_named(observed):
    layer = observed[1].layers[1]
    ((source, _),) = layer.parts
    assert (reach(layer, [made_up(source, np.zeros((source.channels, 4)))] * 2) > 0).all()
    with pytest.raises(CheckFailed, match=f"{layer.name} overflows FP16"):
        scales.plain(Group((layer,)), [made_up(source, np.full((source.channels, 4), np.inf))], INT8)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([1, 9]), st.sampled_from([0, 1e-9, 1, 1000]))
def test_weights_round_within_a_step_and_each_kernels_errors_cancel(seed, taps, size):
    weight = (np.random.default_rng(seed).normal(size=(4, 6, taps)) * size).astype(np.float32)
    rounded, steps = INT8.quantize_rows(weight)
    error = rounded - weight / steps[:, None, None].astype(np.float32)
    assert (steps >= 2**-14).all() and np.abs(error).max() < 1 and np.abs(error.sum(axis=2)).max() < 0.57


def test_same_images_same_scales_and_the_last_one_counts(fp16, folder, tmp_path):
    files = sorted(folder.iterdir())[:5]
    for path in files:
        (tmp_path / path.name).write_bytes(path.read_bytes())
    first = run(fp16, tmp_path)
    assert first.summary.loss.images == len(files)
    assert (again := run(fp16, tmp_path)).onnx.data == first.onnx.data and again.file == first.file
    (tmp_path / files[-1].name).write_bytes(sorted(folder.iterdir())[-1].read_bytes())
    assert run(fp16, tmp_path).onnx.data != first.onnx.data


def test_memory_is_flat(fp16, observed, folder):
    model, _, blocks = observed
    observer, samples, peaks = Observer(model, fp16.contract, list(blocks[0]), None), load_dataset(folder).samples, []
    for repeats in (1, 8):
        tracemalloc.start()
        observer.observe(batches([*samples] * repeats, fp16.contract), len(samples) * repeats)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(("count", "held"), [(1, 0), (3, 0), (199, 0), (200, 100), (512, 128)])
def test_blocks_and_hold_out_share_no_image_and_miss_none(count, held):
    split = images.Images(Dataset(list(range(count))), count)
    assert len(split.held_out) == held and all(split.blocks)
    assert sorted([*split.held_out, *(it for block in split.blocks for it in block)]) == list(range(count))


def test_each_fold_is_judged_with_scales_from_the_others(fp16, folder, monkeypatch):
    folds, evaluator = [], budget.LossEvaluator
    monkeypatch.setattr(narrowing, "narrow", lambda *_: {})  # its few factors are shared by the folds
    monkeypatch.setattr(budget, "LossEvaluator", lambda *given: folds.extend(given[2]) or evaluator(*given))
    result = run(fp16, folder, max_loss=100)
    assert (result.summary.loss.folds, result.summary.loss.images) == (4, 24)
    others = [it for fold in folds[1:] for it in fold.samples]
    options = replace(quantization_options(["int8"], folder), source=images.Images(Dataset(others), 18), max_loss=100)
    monkeypatch.setattr(images, "_BLOCKS", 3)
    expected = quantize(fp16, "int8", options, load_dataset(None), silent)
    assert _layers(expected) == folds[0].recipe.scales({}) != _layers(result)


def _layers(result):
    return Calibration.model_validate_json(result.file).layers


def test_large_sets_are_sampled_with_a_seed_and_held_out(fp16, folder, monkeypatch):
    monkeypatch.setattr(images, "MOST_IMAGES", 20)
    monkeypatch.setattr(images, "ENOUGH_TO_HOLD_OUT", 20)
    first, second = (images.find_images(folder, silent).dataset.samples for _ in range(2))
    assert first == second and {it.path for it in first} != set(sorted(folder.iterdir())[:20])
    summary = run(fp16, folder, max_loss=100).summary
    assert (summary.images_found, summary.images_used, summary.images_calibrated) == (24, 20, 10)
    assert (summary.loss.images, summary.loss.folds) == (10, 1)


def test_a_video_is_sampled_in_order_as_the_network_sees_it(fp16, tmp_path, monkeypatch):
    writer = cv2.VideoWriter(str(path := tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (160, 80))
    for index in range(30):
        writer.write(np.full((80, 160, 3), 8 * index, np.uint8))
    writer.release()
    monkeypatch.setattr(images, "MOST_IMAGES", 6)
    frames = images.as_images(images.find_images(path, silent), fp16.contract, silent)
    seen = np.concatenate(list(pixels_of(frames.dataset.samples, fp16.contract)))
    levels = seen[:, 32, 48, 0].tolist()
    assert frames.found == 30 and len(levels) == 6 and levels == sorted(set(levels)) and levels[-1] > 8 * 15
    assert (seen[:, :8] == 114).all()
    temporary = frames.dataset.samples[0].path.parent
    del frames
    assert not temporary.exists()


def test_keep_float(fp16, folder):
    one = next(folder.iterdir())
    summary = run(fp16, one, keep_float=["model.3", "*.ffn.?", "model.0"]).summary
    assert {"model.3.cv1", "model.6.ffn.0"} <= set(summary.pinned) and not set(summary.pinned) & set(summary.layers)
    for globs, message in ((["model.3", "model.33"], "'model.33' matches no layer"), (["*"], "no layer is left")):
        with pytest.raises(BadInput, match=message):
            run(fp16, one, keep_float=globs)


def test_a_model_that_finds_nothing_is_not_calibrated(fp16, folder):
    model = fp16.graph()
    for node in last_layers(model.graph):
        node.inputs[2].const_value = ir.tensor(np.full(node.inputs[2].shape.numpy(), -30, np.float16))
    with pytest.raises(BadInput, match=r"finds nothing in the calibration images \(24\)"):
        run(replace(fp16, data=ir.to_proto(model).SerializeToString()), folder)
    untrained = replace(fp16, contract=fp16.contract.model_copy(update={"trained": False}))
    assert "untrained" in run(untrained, folder).summary.not_measured


def test_shrunken_scores_are_over_any_budget(fp16, folder, monkeypatch):
    predictions, calls = budget.predictions, itertools.count()

    def shrunken(runner, samples):
        factors = np.float32([1, 1, 1, 1, 0.8 if next(calls) else 1, 1])  # the reference runs first
        return ((entry, it._replace(candidates=it.candidates * factors)) for entry, it in predictions(runner, samples))

    monkeypatch.setattr(budget, "predictions", shrunken)
    with pytest.raises(CheckFailed, match=r"score ratio is 0\.[78]"):
        run(fp16, folder, max_loss=100)
