"""The builder's own account of an engine: its kernels, what they move and what was fused."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tfexport.artifact.manifest import Attention, GraphInfo, KernelSummary
from tfexport.core.options import EIGHT_BITS, Precision

_LARGEST_HEAD = 256  # that a fused attention kernel takes
_NOT_KERNELS = frozenset(["signal", "wait", "NoOp", "Constant"])
# TensorRT spells a type differently in each version and layout: "Half", "Channel major FP16 format ...".
_TYPES = {
    "fp16": (2, r"Half|FP16"),
    "fp32": (4, r"Float|FP32"),
    "uint8": (1, r"UInt8|UINT8"),
    "int8": (1, r"Int8|INT8"),
    "fp8": (1, r"FP8|Fp8|E4M3"),
    "int32": (4, r"Int32|INT32"),
    "int64": (8, r"Int64|INT64"),
    "bool": (1, r"Bool|BOOL"),
}
_ROW = re.compile(
    r"^Name: (?P<name>.*?), LayerType: (?P<kind>\w+), Inputs: (?P<inputs>.*?), (?:Constants: .*?, )?"
    r"Outputs: (?P<outputs>.*?\}\]|\[\])(?P<rest>.*)$",
    re.MULTILINE,
)
_TENSOR = re.compile(r"Dimensions: \[([\d,]*)\].*?Datatype: (\w+)")
_PRODUCT = re.compile(r"/(Conv|MatMul)_\d")
_ONNX_NODE = re.compile(r"\[ONNX Layer: (.*?)\]")


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, shape: Sequence[int], described: str) -> "Tensor":
        known = (name for name, (_, spellings) in _TYPES.items() if re.search(spellings, described))
        return cls(tuple(shape), next(known, "other"))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * _TYPES.get(self.dtype, (4,))[0]


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    inputs: tuple[Tensor, ...]  # constants excluded
    outputs: tuple[Tensor, ...]
    nodes: tuple[str, ...]  # the ONNX nodes that it computes

    @property
    def traffic(self) -> int:
        return sum(tensor.bytes for tensor in (*self.inputs, *self.outputs))

    @property
    def writes_floats(self) -> bool:
        return any(tensor.dtype in ("fp16", "fp32") for tensor in self.outputs)

    @property
    def multiplies_eight_bits(self) -> bool:
        """Not a kernel that only moves such numbers, nor one that adds a layer's bias to floats and joins them."""
        # Standard TensorRT lists a matrix product's alpha, beta, scales and bias among its inputs, after the matrix.
        operands = [tensor for tensor in self.inputs if math.prod(tensor.shape) > 1]
        operands = operands[:1] if re.search("gemm|MatrixMultiply", self.kind, re.IGNORECASE) else operands
        narrow = bool(operands) and all(tensor.dtype in EIGHT_BITS for tensor in operands)
        return narrow and any(_PRODUCT.search(name) for name in (self.name, *self.nodes))


def from_log(listing: str) -> list[Kernel]:
    """Read the "Layers:" message of TensorRT-RTX, which needs no GPU."""

    def tensors(text: str) -> tuple[Tensor, ...]:
        return tuple(Tensor.of(json.loads(f"[{dims}]"), dtype) for dims, dtype in _TENSOR.findall(text))

    return [
        Kernel(row["name"], row["kind"], tensors(row["inputs"]), tensors(row["outputs"]), _nodes(row["rest"]))
        for row in _ROW.finditer(listing)
        if row["kind"] not in _NOT_KERNELS
    ]


def from_inspector(document: str) -> list[Kernel]:
    """Read the JSON of standard TensorRT's engine inspector."""

    def tensors(entries: list[dict[str, Sequence[int]]]) -> tuple[Tensor, ...]:
        return tuple(
            Tensor.of(it.get("Dimensions", ()), str(it.get("Datatype") or it.get("Format/Datatype"))) for it in entries
        )

    return [
        Kernel(
            layer["Name"],
            layer.get("LayerType", ""),
            tensors(layer.get("Inputs", [])),
            tensors(layer.get("Outputs", [])),
            _nodes(layer.get("Metadata", "")),
        )
        for layer in json.loads(document, strict=False)["Layers"]  # Metadata is joined by control characters
        if layer.get("LayerType") not in _NOT_KERNELS
    ]


def _nodes(metadata: str) -> tuple[str, ...]:
    return tuple(_ONNX_NODE.findall(metadata))


def summarize(kernels: Sequence[Kernel]) -> KernelSummary | None:
    if not kernels:
        return None
    precisions = Counter((*kernel.inputs, *kernel.outputs, Tensor((), "other"))[0].dtype for kernel in kernels)
    return KernelSummary(
        count=len(kernels),
        traffic_bytes=sum(kernel.traffic for kernel in kernels),
        by_precision=dict(precisions.most_common()),
        eight_bit=sum(kernel.multiplies_eight_bits for kernel in kernels),
        eight_bit_unfused=sum(it.multiplies_eight_bits and it.writes_floats for it in kernels),
    )


def mark_fused(info: GraphInfo, precision: Precision, kernels: Sequence[Kernel]) -> tuple[Attention, ...]:
    """An attention is fused if its Softmax went into a multi-head attention kernel."""
    if not kernels:
        return info.attentions
    softmaxes = {node for kernel in kernels if "mha" in kernel.name for node in kernel.nodes if "/Softmax" in node}
    found = Counter(node.rpartition("/")[0] for node in softmaxes)
    total = Counter(it.module for it in info.attentions if not it.reason)

    def why_not(attention: Attention) -> str | None:
        if attention.reason or found[attention.module] >= total[attention.module]:
            return attention.reason
        if precision == "fp32" or attention.module in (*info.kept_fp32, *info.pinned_fp32):
            return "it computes in FP32"
        if (attention.head_size or 0) > _LARGEST_HEAD:
            return f"its head size is above {_LARGEST_HEAD}"
        return "this builder has no kernel for its shapes"

    return tuple(it.model_copy(update={"fused": not why_not(it), "reason": why_not(it)}) for it in info.attentions)
