"""Exact rewrites that remove kernels which only move data. Each matches structure, never names."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from tfexport.graph.editing import tidy
from tfexport.graph.passes import FP32, STATIC_SHAPES, graph_pass
from tfexport.graph.rewrites import (
    batch_norm,
    best_class,
    constant_weights,
    deformable,
    gather_heads,
    inverse_sigmoid,
    masked_tokens,
    padding,
    pooled_concat,
    pooled_part,
    projections,
    read_whole,
    repeated_split,
    split_convolution,
    token_major,
    upsample,
)

MORE_ARITHMETIC = 1.049  # times the multiply-adds of the network as it was traced


class Rewrite(NamedTuple):
    name: str
    apply: Callable[[ir.Model], int]  # it returns the number of places that it changed
    suits_eight_bits: bool = True
    merges_blocks: bool = False  # it changes the layers that a calibration file of 0.1 has scales for


def rewrites(traced_multiply_adds: int, pinned: Sequence[str] = ()) -> list[Rewrite]:
    """In the order that they run. `pinned` are the globs of modules that are to stay in FP32."""
    return [
        Rewrite("fold_batch_norm", batch_norm.apply, merges_blocks=True),
        Rewrite("repeated_split", repeated_split.apply, merges_blocks=True),
        Rewrite("read_whole", partial(read_whole.apply, limit=MORE_ARITHMETIC * traced_multiply_adds)),
        # For the Splits that read_whole left. It makes two layers of one, and in eight bits each costs a kernel more.
        Rewrite("split_convolution", split_convolution.apply, suits_eight_bits=False),
        Rewrite("upsample", upsample.apply, suits_eight_bits=False),  # a transposed convolution has no such kernel
        Rewrite(
            "pooled_concat", pooled_concat.apply, suits_eight_bits=False
        ),  # a quantizer would stop at its Transposes
        Rewrite("pooled_part", pooled_part.apply, suits_eight_bits=False),
        Rewrite("gather_heads", gather_heads.apply),
        Rewrite("token_major", token_major.apply),
        # In eight bits, a convolution with no padding of its own may have an offset on its input.
        Rewrite("padding", padding.apply, suits_eight_bits=False),
        Rewrite("constant_weights", constant_weights.apply),
        # In eight bits each layer stays apart, so that the budget can return it alone.
        Rewrite("projections", partial(projections.apply, apart=pinned), suits_eight_bits=False),
        Rewrite("masked_tokens", masked_tokens.apply, suits_eight_bits=False),
        Rewrite("deformable", deformable.apply),
        Rewrite("inverse_sigmoid", inverse_sigmoid.apply),
        Rewrite("best_class", best_class.apply),
    ]


def optimize(model: ir.Model, chosen: Iterable[Rewrite]) -> dict[str, int]:
    """Returns how many places each rewrite changed."""
    changed = {}
    for rewrite in chosen:
        if count := graph_pass(rewrite.name, STATIC_SHAPES, FP32, optional=True)(rewrite.apply)(model):
            changed[rewrite.name] = count
            tidy(model)
    return changed
