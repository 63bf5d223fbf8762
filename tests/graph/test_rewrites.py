"""Each rewrite fires where it should, declines where it would be wrong, and keeps FP32 outputs to rounding."""

import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfexport
from tests.support import networks
from tests.support.sketch import edited
from tfexport.graph import rewrites
from tfexport.graph.arithmetic import multiply_adds


def apply(name, draw, limit=math.inf, shape=(2, 8, 4, 6)):
    count, model = edited(next(it for it in rewrites.rewrites(limit) if it.name == name).apply, draw, shape)
    return count, [node.op_type for node in model.graph]


def c2f(g, depth=1, shortcut=True, act="SiLU", size=1, swap=False, end=None):
    parts = g.split(g.conv("x", 8, 8, act=act))
    for _ in range(depth):
        branch = g.conv(g.conv(parts[-1], 4, 2, 3), 2, 4, 3)
        parts.append(g.op("Add", parts[-1], branch) if shortcut else branch)
    joined = g.cat(*(parts[::-1] if swap else parts))
    return g.op(end, joined) if end else g.conv(joined, 4 * len(parts), 8, size)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(["read_whole", "split_convolution"]),
    st.fixed_dictionaries(
        {
            "depth": st.integers(1, 3),
            "shortcut": st.booleans(),
            "act": st.sampled_from(["SiLU", "Relu", "LeakyRelu", "Softmax", None]),
            "size": st.sampled_from([1, 3]),
            "swap": st.booleans(),
            "end": st.sampled_from([None, "Relu"]),
        }
    ),
)
def test_any_c2f_keeps_its_numbers(name, options):
    count, operators = apply(name, lambda g: c2f(g, **options))
    assert ("Split" in operators) == (count == 0)


@pytest.mark.parametrize("shared", [False, True])
def test_fold_batch_norm(shared):
    def draw(g):
        y = g.conv("x", 8, 4, 3, act=None)
        normed = g.op("BatchNormalization", y, *g.weights(3, 4), 1 + g.weights(4) ** 2, epsilon=0.1)
        return (normed, y) if shared else normed

    count, operators = apply("fold_batch_norm", draw)
    assert (count, "BatchNormalization" in operators) == (not shared, shared)


@pytest.mark.parametrize("axis", [1, 2])
def test_repeated_split(axis):
    count, operators = apply("repeated_split", lambda g: (g.split("x")[0], g.split("x", axis)[1]))
    assert (count, operators.count("Split")) == (axis == 1, axis)


def test_read_whole():
    count, operators = apply("read_whole", c2f)
    assert (count, "Add" in operators, operators.count("Conv")) == (1, False, 4)
    assert apply("read_whole", lambda g: c2f(g, depth=2, shortcut=False))[0] == 1
    assert apply("read_whole", c2f, limit=0)[0] == 0
    for options in ({"depth": 2}, {"swap": True}, {"end": "Relu"}):
        assert apply("read_whole", lambda g, options=options: c2f(g, **options))[0] == 0


def test_split_convolution():
    assert apply("split_convolution", lambda g: c2f(g, depth=2))[0] == 1
    for wrong in (
        lambda g: c2f(g, act="Softmax"),
        lambda g: tuple(g.split(g.conv("x", 4, 8, group=2))),
        lambda g: tuple(g.split(g.conv("x", 8, 8), axis=2)),
        lambda g: (whole := g.conv("x", 8, 8), *g.split(whole)),
        lambda g: tuple(g.split(g.op("Mul", g.conv("x", 8, 8, act=None), g.op("Sigmoid", "x")))),
    ):
        assert apply("split_convolution", wrong)[0] == 0


def upsampled(g, factor=2, size=1, first=True, **resize):
    small = g.conv("x", 8, 6, strides=[factor] * 2)
    nearest = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    large = g.op("Resize", small, "", np.float32([1, 1, factor, factor]), **{**nearest, **resize})
    return g.conv(g.cat(large, "x") if first else g.cat("x", large), 14, 5, size)


def test_upsample():
    for options in ({}, {"first": False}, {"factor": 3}):
        count, operators = apply("upsample", lambda g, options=options: upsampled(g, **options), shape=(2, 8, 6, 12))
        assert (count, {"Resize", "Concat"} & set(operators)) == (1, set())
    for options in ({"size": 3}, {"mode": "linear"}, {"nearest_mode": "ceil"}):
        assert apply("upsample", lambda g, options=options: upsampled(g, **options))[0] == 0


def pooled(g, pools=3, axis=1):
    parts = ["x"]
    for _ in range(pools):
        parts.append(g.op("MaxPool", parts[-1], kernel_shape=[3, 3], pads=[1] * 4))
    return g.cat(*parts, axis=axis)


def test_pooled_concat():
    assert apply("pooled_concat", pooled)[0] == 1
    assert apply("pooled_concat", lambda g: pooled(g, pools=1))[0] == 0
    assert apply("pooled_concat", lambda g: pooled(g, axis=2))[0] == 0


def test_gather_heads():
    def heads(shape):
        return lambda g: tuple(g.split(g.op("Reshape", g.conv("x", 8, 12, act=None), shape), axis=2))

    assert apply("gather_heads", heads([2, 3, 4, 24]))[0] == 1
    assert apply("gather_heads", heads([2, 3, 8, 12]))[0] == 0
    assert apply("gather_heads", heads([1, 6, 4, 24]))[0] == 0


def feed_forward(g, size=1, leak=False, gain=None, axis=-1):
    tokens = g.op("Tanh", g.op("Transpose", "x", perm=[0, 2, 3, 1]))
    x = g.op("Transpose", tokens, perm=[0, 3, 1, 2])
    hidden = g.conv(x, 8, 16, size)
    branch = g.op("Mul", g.conv(hidden, 16, 8), np.float32(0.5) if gain is None else g.weights(*gain))
    summed = g.op("Transpose", g.op("Add", "x", branch), perm=[0, 2, 3, 1])
    normed = g.op("LayerNormalization", summed, g.weights(*(6, 8)[axis:]), axis=axis)
    return (normed, hidden) if leak else normed


def test_token_major():
    count, operators = apply("token_major", feed_forward)
    assert (count, "Conv" in operators, operators.count("MatMul")) == (1, False, 2)
    for options in ({"size": 3}, {"leak": True}, {"gain": (8, 1, 1)}, {"gain": (1, 1, 1, 1)}, {"axis": -2}):
        assert apply("token_major", lambda g, options=options: feed_forward(g, **options))[0] == 0


def best(g, axis=3, **argmax):
    tied = g.op("Round", g.op("Mul", "x", np.float32(3)))
    index = g.op("Cast", g.op("ArgMax", tied, axis=axis, **argmax), to=onnx.TensorProto.FLOAT)
    return g.op("ReduceMax", tied, [3]), index


def test_best_class_takes_the_first_of_a_tie():
    count, operators = apply("best_class", best)
    assert (count, "ArgMax" in operators) == (1, False)
    assert apply("best_class", lambda g: best(g, select_last_index=1))[0] == 0
    assert apply("best_class", lambda g: best(g, axis=1))[0] == 0


@pytest.mark.parametrize("name", ["yolo11n-tf", "yolov8n.yaml"])
def test_whole_models(tmp_path, name):
    options = {"imgsz": "256x320", "out": tmp_path, "builder": "rtx", "device": "cpu"}
    plain, tuned = (tfexport.build(name, optimize=optimize, **options) for optimize in (False, True))
    assert plain.onnx != tuned.onnx and not plain.record.onnx.facts.rewrites
    before, after = plain.record.engine.kernels, tuned.record.engine.kernels
    assert after.count < 0.9 * before.count and after.traffic_bytes < 0.85 * before.traffic_bytes
    assert multiply_adds(ir.load(tuned.onnx)) <= 1.05 * tuned.record.onnx.facts.multiply_adds


def test_fp32_of_a_trained_model_stays_at_rounding(data, tmp_path):
    model = data / "models" / "yolo11n-transformer.pt"
    record = tfexport.export_onnx(model, precision="fp32", out=tmp_path).record.onnx
    for_yolo = "read_whole split_convolution upsample pooled_concat gather_heads token_major best_class"
    assert list(record.facts.rewrites) == for_yolo.split()
    assert record.check["largest box error"] < 0.01 and record.check["largest score error"] < 1e-4


def test_every_convolution_can_still_be_blamed(data, tmp_path):
    path = data / "models" / "yolo11n-transformer.pt"
    verdict = tfexport.verify(tfexport.export_onnx(path, imgsz=320, out=tmp_path).onnx, path, trace_modules=True)
    modules = networks.load(path).named_modules()
    assert {name for name, module in modules if hasattr(module, "bn")} <= verdict.module_errors.keys()
    assert max(verdict.module_errors.values()) < 0.02
