"""A folder for DeepStream's nvinfer element, with DeepStream-Yolo's box parser."""

import re

from tfexport.artifact.contract import Contract
from tfexport.core.errors import BadInput
from tfexport.core.layouts import LAYOUTS
from tfexport.runtime.nms import PostprocessOptions
from tfexport.serving.contents import SCRIPT, Contents, build_script, plan_guide
from tfexport.serving.payload import Payload

CONFIG = "config_infer_primary.txt"
PLAN = "model.engine"
PARSER = "nvdsinfer_custom_impl_Yolo/libnvdsinfer_custom_impl_Yolo.so"

_COLOUR_FORMATS = {3: 0, 1: 2}  # by channels: RGB, grey
_LABEL_BYTES = 127  # an object's metadata holds no more, and would cut a character in two
_NOT_IN_A_LINE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]+")


def contents(payload: Payload) -> Contents:
    contract = payload.contract
    _require_parsable(payload.name, contract)
    labels = [_label(name) or str(index) for index, name in enumerate(contract.names)]
    files = {
        **payload.graph_files(),
        **({PLAN: payload.plan} if payload.plan else {}),
        CONFIG: _config(contract).encode(),
        "labels.txt": "".join(f"{line}\n" for line in labels).encode(),
        SCRIPT: build_script(payload, "model.onnx", PLAN),
    }
    guide = [
        f"Give nvinfer {CONFIG}, and leave its batch size at {contract.batch}.",
        f"Build DeepStream-Yolo's parser on the target, and put it here as {PARSER}.",
        *(
            f"labels.txt cannot hold the name of class {index}, {name!r}, and has {line!r}."
            for index, (name, line) in enumerate(zip(contract.names, labels, strict=True))
            if name != line
        ),
        "",
        *plan_guide(payload, "deepstream", "model.onnx"),
    ]
    return Contents(files, PLAN, guide)


def _label(name: str) -> str:
    """The nearest text that nvinfer reads back whole. It has no escapes, and ends a label at a semicolon."""
    line = _NOT_IN_A_LINE.sub(" ", name).replace(";", "\N{FULLWIDTH SEMICOLON}")
    return line.encode()[:_LABEL_BYTES].decode(errors="ignore")


def _require_parsable(name: str, contract: Contract) -> None:
    if contract.head.task != "detect":
        raise BadInput(
            f"the task of {name} is {contract.head.task}, and DeepStream-Yolo's parser reads plain boxes alone.",
            "Use a detection model, or package this one --for triton.",
        )
    if contract.channels not in _COLOUR_FORMATS:
        raise BadInput(
            f"{name} takes {contract.channels} channels, and nvinfer feeds RGB or grey frames.",
            "Use a model with three channels or one.",
        )
    if contract.tensors is not LAYOUTS["deepstream"] or contract.nms:
        trait = "NMS in its graph" if contract.nms else f"the {contract.layout} layout"
        batch = f" --batch {contract.batch}" * (contract.batch > 1)
        raise BadInput(
            f"{name} has {trait}, which DeepStream cannot use.",
            f"Make one that it can: tfexport export MODEL --layout deepstream --imgsz {contract.size}{batch} "
            f"--{contract.precision}",
        )


def _config(contract: Contract) -> str:
    kept, resize = PostprocessOptions(), contract.preprocessing.resize
    return f"""\
[property]
gie-unique-id=1
gpu-id=0
process-mode=1
network-type=0

model-engine-file={PLAN}
# nvinfer can build the plan itself, but a release that ignores strongly-typed changes the checked precision.
#onnx-file=model.onnx
#strongly-typed=1
# The plan's batch is static: nvinfer's must be the same.
batch-size={contract.batch}

net-scale-factor={1 / 255}
model-color-format={_COLOUR_FORMATS[contract.channels]}
maintain-aspect-ratio={int(resize != "stretch")}
symmetric-padding={int(resize == "letterbox")}
# Bilinear, as in training.
scaling-filter=1

labelfile-path=labels.txt
num-detected-classes={len(contract.names)}
custom-lib-path={PARSER}
parse-bbox-func-name=NvDsInferParseYolo
# 2 is non-maximum suppression within each class; 4 is none, for a head that needs none.
cluster-mode={4 if contract.head.nms_free else 2}

[class-attrs-all]
pre-cluster-threshold={kept.conf}
nms-iou-threshold={kept.iou}
topk={kept.max_det}
"""
