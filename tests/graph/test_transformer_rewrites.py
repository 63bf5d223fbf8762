"""The rewrites for Transformer detectors: each keeps FP32 outputs, and declines where it would not."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graph.test_rewrites import apply
from tests.support.sketch import Sketch, edited
from tfexport.graph.editing import MODULE, serialized
from tfexport.graph.rewrites import deformable, projections
from tfexport.graph.views import traced
from tfexport.runtime.onnx_runner import open_session

QUERIES = 5


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.data())
def test_any_chain_of_views_is_traced(data):
    g, x, dims = Sketch((2, 4, 6)), "x", [2, 4, 6]
    for kind in data.draw(st.lists(st.sampled_from(["Transpose", "Reshape", "Slice", "Split", "Concat"]), max_size=5)):
        axis, order = data.draw(st.integers(-3, 2)), data.draw(st.permutations(range(3)))
        if kind in ("Transpose", "Reshape"):
            dims = [dims[it] for it in order]
            x = g.op(kind, x, perm=order) if kind == "Transpose" else g.op(kind, x, dims)
        elif kind == "Concat":
            x, dims[axis] = g.cat(x, x, axis=axis), 2 * dims[axis]
        elif dims[axis] % 2 == 0:
            x = g.split(x, axis)[1] if kind == "Split" else g.op(kind, x, [-1], [-(2**63)], [axis], [-2])
            dims[axis] //= 2
    model, numbers = g.model([x]), g.weights(2, 4, 6)
    origin, indices = traced(model.graph[-1].inputs[0])
    assert origin is model.graph.inputs[0]
    np.testing.assert_array_equal(-numbers.take(indices), open_session(serialized(model)).run(None, {"x": numbers})[0])


def sampled(g, levels=((4, 6), (2, 3)), points=(2, 2), heads=2, stack=False, reach=3.0, planes=False, **sampling):
    """Values are x, as [images, tokens, 8]. Points fall inside the maps, on their borders and far outside."""
    (batch, tokens, _), size, count = g.shape, 8 // heads, sum(points)
    maps = batch * heads
    apart = g.op("Transpose", g.op("Reshape", "x", [batch, tokens, heads, size]), perm=[0, 2, 3, 1])
    values = g.op("Reshape", "x" if planes else apart, [maps, size, tokens])
    grid = g.op("Mul", g.weights(batch, QUERIES, heads, count, 2), np.float32(reach))
    grid = g.op("Reshape", g.op("Transpose", grid, perm=[0, 2, 1, 3, 4]), [maps, QUERIES, count, 2])
    parts, cells, taken = [], 0, 0
    for level, own in zip(levels, points, strict=True):
        image = g.op("Slice", values, [cells], [cells := cells + math.prod(level)], [2])
        places = g.op("Slice", grid, [taken], [taken := taken + own], [2])
        parts.append(g.op("GridSample", g.op("Reshape", image, [maps, size, *level]), places, **sampling))
    if stack:
        parts = [g.op("Unsqueeze", it, [stack]) for it in parts]
    samples = g.op("Reshape", g.cat(*parts, axis=stack or -1), [maps, size, QUERIES, count])
    total = g.op("ReduceSum", g.op("Mul", samples, g.weights(maps, 1, QUERIES, count)), [-1], keepdims=0)
    return g.op("Transpose", g.op("Reshape", total, [batch, 8, QUERIES]), perm=[0, 2, 1])


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.tuples(st.tuples(st.integers(2, 5), st.integers(2, 5)), st.integers(1, 3)), min_size=1, max_size=3),
    st.sampled_from([1, 2, 4]),
    st.integers(1, 3),
    st.sampled_from([1.0, 4.0, 1e12]),
)
def test_deformable_attention_is_one_gather(spec, heads, batch, reach):
    levels, points = zip(*spec, strict=True)
    shape = batch, sum(map(math.prod, levels)), 8
    count, operators = apply("deformable", lambda g: sampled(g, levels, points, heads, reach=reach), shape=shape)
    assert (count, operators.count("Gather"), {"GridSample", "Transpose"} & set(operators[-4:])) == (1, 1, set())


def test_only_plain_sampling_of_tokens_is_gathered():
    def count(tokens=30, **options):
        return apply("deformable", lambda g: sampled(g, **options), shape=(2, tokens, 8))[0]

    assert count(stack=-2) == 1
    others = {"align_corners": 1, "mode": "nearest", "padding_mode": "border", "planes": True, "stack": -1}
    assert [count(**{key: it}) for key, it in others.items()] == [0] * 5
    assert count(27, levels=((4, 6), (1, 3))) == 0


def test_a_point_that_is_not_a_number_reads_no_other_memory():
    g = Sketch((1, 30, 8))
    model = g.model([sampled(g, reach=math.nan)])
    assert deformable.apply(model) == 1
    model.graph.sort()
    assert np.isnan(open_session(serialized(model)).run(None, {"x": g.weights(1, 30, 8)})[0]).all()


def attended(g, table=(1, 6, 8), turned=False, bias=True, leak=False):
    """Queries and keys see x with its position table, and values see it alone."""
    placed, batch, leaked = g.op("Add", "x", g.weights(*table)), g.shape[0], []

    def heads(x):
        product = g.op("MatMul", g.op("Transpose", x, perm=[1, 0, 2]) if turned else x, g.weights(8, 8))
        leaked.append(total := g.op("Add", product, g.weights(8)) if bias else product)
        if turned:
            return g.op("Transpose", g.op("Reshape", total, [6, 2 * batch, 4]), perm=[1, 0, 2])
        apart = g.op("Transpose", g.op("Reshape", total, [batch, 6, 2, 4]), perm=[0, 2, 1, 3])
        return g.op("Reshape", apart, [2 * batch, 6, 4])

    scores = g.op("MatMul", g.op("Mul", heads(placed), np.float32(2)), g.op("Transpose", heads(placed), perm=[0, 2, 1]))
    return g.op("MatMul", g.op("Softmax", scores), heads("x")), *leaked[:leak]


@pytest.mark.parametrize(
    ("options", "products"),
    [({}, 1), ({"turned": True}, 1), ({"bias": False}, 1), ({"table": (2, 6, 8)}, 2), ({"leak": True}, 2)],
)
def test_projections(options, products):
    _, operators = apply("projections", lambda g: attended(g, **options), shape=(2, 6, 8))
    assert operators.count("MatMul") == 2 + products


@pytest.mark.parametrize(("apart", "modules"), [((), ["a"]), (["a.q"], ["a.q", "a"]), (["a"], ["a.q", "a.k", "a.v"])])
def test_a_projection_that_is_to_stay_in_fp32_stays_apart(apart, modules):
    def layers(model):
        return [it for it in model.graph if it.op_type == "MatMul" and it.inputs[1].const_value]

    def edit(model):
        for node, name in zip(layers(model), "qkv", strict=True):
            node.meta[MODULE] = f"a.{name}"
        projections.apply(model, apart)

    assert [it.meta[MODULE] for it in layers(edited(edit, attended, (2, 6, 8))[1])] == modules


def test_constant_weights():
    def draw(g):
        return tuple(g.op("MatMul", "x", g.op("Transpose", it)) for it in g.split(g.weights(10, 6), 0))

    assert apply("constant_weights", draw) == (1, ["MatMul", "MatMul", "Neg", "Neg"])


def refined(g, least=1e-5, other=None, most=1, whole=1):
    share = g.op("Clip", g.op("Sigmoid", g.op("Mul", "x", np.float32(3))), np.float32(0), np.float32(most))
    rest = g.op("Max", g.op("Sub", np.float32(whole), share), np.float32(other or least))
    return g.op("Log", g.op("Div", g.op("Clip", share, np.float32(least)), rest))


def test_inverse_sigmoid():
    assert apply("inverse_sigmoid", refined) == (1, ["Mul", "Clip", "Neg"])
    for options in ({"least": 0.1}, {"other": 1e-6}, {"most": 0.7}, {"whole": 2}):
        assert apply("inverse_sigmoid", lambda g, options=options: refined(g, **options))[0] == 0


def stem(g, act="Relu", pads=(0, 0, 0, 0, 0, 0, 1, 1), fill=0, width=4):
    padded = g.op("Pad", g.conv("x", 8, 8, act=act), pads, np.float32(fill))
    pooled = g.op("MaxPool", padded, kernel_shape=[2, 2], ceil_mode=1)
    return g.conv(g.cat(pooled, g.conv(padded, 8, 8, 2, pads=[0] * 4)), 16, width, 3)


def test_padding():
    count, operators = apply("padding", stem)
    assert (count, "Pad" in operators) == (1, False)
    for options in ({"act": "SiLU"}, {"fill": 1}, {"pads": (0, 0, 2, 0, 0, 0, 0, 0)}, {"pads": (0, 0, -1, *[0] * 5)}):
        assert apply("padding", lambda g, options=options: stem(g, **options))[0] == 0


def test_pooled_part():
    count, operators = apply("pooled_part", stem)
    assert (count, "Concat" in operators) == (1, False)
    assert apply("pooled_part", lambda g: stem(g, width=8))[0] == 0


@pytest.mark.parametrize(("mask", "count"), [([[1], [0], [1], [1]], 1), ([1, 0, 1, 1, 0, 1], 0), ([[1e-3]] * 4, 0)])
def test_masked_tokens(mask, count):
    found, operators = apply(
        "masked_tokens", lambda g: g.op("MatMul", g.op("Mul", np.float32(mask), "x"), g.weights(6, 3))
    )
    assert (found, operators.index("Mul")) == (count, count)
