"""Where the quantizers go, which convolutions that leaves fused, and the order of remedies."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfexport.artifact.quantization import LayerScales
from tfexport.calib import qdq, remedies
from tfexport.calib.formats import FORMATS
from tfexport.calib.fusions import coverage
from tfexport.calib.layers import Layer
from tfexport.calib.recipe import Recipe
from tfexport.calib.region import Region, share_of
from tfexport.graph.editing import constant, producer

INT8 = FORMATS["int8"]


def graph(body):
    """`w` is a 1x1 convolution's weights, `d` a depthwise one's, and `wide` reads two maps joined."""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 19]> g (float16[1,16,4,4] x) => (float16[1,16,?,?] y) {{ {body} }}'
    )
    for name, dims in {"w": (16, 16, 1, 1), "d": (16, 1, 1, 1), "wide": (16, 32, 1, 1), "k": (1,)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(dims, np.float16), name))
    for node in model.graph.node:
        node.name = f"{node.output[0]}/{node.op_type}"
    return ir.from_proto(onnx.shape_inference.infer_shapes(model, strict_mode=True))


def quantized(body, pinned=()):
    """Each group's scale is its number."""
    region = Region(model := graph(body), pinned, INT8)
    scales = {
        it.name: LayerScales(signature="", scale=number, mean=(0,) * it.input.shape[1] * isinstance(it, Layer))
        for number, group in enumerate(region.groups, 1)
        for it in group.readers
    }
    return qdq.quantized(model, region.without_idle(scales), INT8).graph


def scales_read(graph):
    """By each node's first output."""
    found = {
        node.outputs[0].name: [
            float(constant(it.inputs[1]))
            for value in node.inputs
            if (it := producer(value, "DequantizeLinear")) and constant(it.inputs[0]) is None
        ]
        for node in graph
    }
    return {name: it for name, it in found.items() if it}


RESIDUAL = "a = Conv(x, w) b = Conv(a, w) s = Sigmoid(b) m = Mul(b, s) r = Add(a, m)"


@pytest.mark.parametrize(
    ("body", "read", "fused"),
    [
        (f"{RESIDUAL} y = Conv(r, w)", {"a": [1], "b": [2], "r": [2], "y": [3]}, 2),
        (f"{RESIDUAL} t = Tanh(r) y = Conv(t, w)", {"a": [1], "b": [2], "y": [3]}, 0),
        (
            "a = Conv(x, w) b = Conv(x, w) r = Add(b, a) t = Relu(r) y = Conv(t, w)",
            {"a": [1], "b": [1], "r": [3], "y": [2]},
            2,
        ),
        ("a = Conv<group=16>(x, d) y = Conv(a, w)", {"a": [1], "y": [2]}, 1),
        ("a = Conv(x, w) b = Conv(a, w) c = Concat<axis=1>(a, b) y = Conv(c, wide)", {"a": [1], "b": [2], "y": [2]}, 2),
        ("a = Conv(x, w) p = MaxPool<kernel_shape=[2,2]>(a) y = Conv(p, w)", {"a": [1], "p": [2], "y": [2]}, 1),
        ("a = Conv(x, w) p = AveragePool<kernel_shape=[2,2]>(a) y = Conv(p, w)", {"a": [1], "p": [3], "y": [2]}, 1),
        ("a = Conv(x, w) m = Mul(a, k) y = Conv(m, w)", {"a": [1], "y": [2]}, 0),
        (
            "a = Conv(x, w) p = GlobalAveragePool(a) g = Conv(p, w) m = Mul(a, g) y = Conv(m, w)",
            {"a": [1], "y": [2]},
            0,
        ),
    ],
    ids=["residual", "read in float", "projected skip", "depthwise", "concat", "max", "average", "gain", "gate"],
)
def test_patterns(body, read, fused):
    found = quantized(body)
    assert scales_read(found) == read and coverage(found).fused == fused


def test_a_pinned_branch_keeps_its_residual_in_float():
    assert scales_read(quantized(f"{RESIDUAL} y = Conv(r, w)", ["b"])) == {"a": [1], "y": [2]}


def test_nothing_lies_between_an_activation_and_its_quantizer(observed):
    model, region, blocks = observed
    graph = qdq.quantized(model, Recipe(region, INT8, blocks).scales({}), INT8).graph
    own = {value.name for node in model.graph for value in node.outputs}
    assert all(node.inputs[0].name in own for node in graph if node.op_type == "QuantizeLinear")
    assert {"MaxPool", "Conv"} <= {
        it.op_type for node in graph if node.op_type == "DequantizeLinear" for it in node.successors()
    }
    assert coverage(graph).fused == len(region.needs) > 10 and coverage(model.graph).fused == 0


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, 999))
def test_each_remedy_only_adds_to_the_last_and_a_tenth_always_stays(observed, seed):
    _, region, _ = observed
    errors, left = (
        dict(zip(region.groups, row, strict=True))
        for row in np.random.default_rng(seed).uniform(0, 1.2, (2, len(region.groups)))
    )
    order = list(remedies.in_order(region, errors, left))
    for before, after in itertools.pairwise([{}, *order]):
        ((group, remedy),) = after.items() - before.items()
        assert before.get(group) != "float" and (remedy == "float" or left[group] < 1)
    assert (
        0.1 <= share_of([it for group in region.groups if order[-1].get(group) != "float" for it in group.layers]) < 0.5
    )


def test_remedies_go_where_they_break_the_fewest_fusions():
    region = Region(graph("a = Conv(x, w) b = Conv(a, w) t = Tanh(b) c = Conv(t, w) y = Conv(c, w)"), (), INT8)
    first, second, after_tanh, _ = groups = region.groups
    order = list(remedies.in_order(region, dict(zip(groups, [0, 3, 1, 0], strict=True)), dict.fromkeys(groups, 0.5)))
    assert order[0] == {after_tanh: "equalized"} and second in order[1] and first not in order[2]
