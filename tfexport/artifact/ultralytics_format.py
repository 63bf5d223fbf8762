"""What Ultralytics expects to find in an ONNX file's metadata, and before an engine's plan."""

import contextlib
import json
from typing import Any

from tfexport.artifact.contract import Contract

_LENGTH = 4  # bytes, which hold the length of an engine's JSON


def metadata(contract: Contract) -> dict[str, Any]:
    """Its loader turns every key into an attribute, and reads the text of nested values as Python literals."""
    head = contract.head
    return {
        "task": head.task,
        "stride": max(head.strides, default=32),
        "batch": contract.batch,
        "channels": contract.channels,
        "imgsz": [contract.height, contract.width],
        "names": dict(enumerate(contract.names)),
        "end2end": False,
        "args": {"batch": contract.batch, "dynamic": False, "nms": False},
        **({"kpt_shape": list(head.keypoints)} if head.keypoints else {}),
    }


def engine_file(plan: bytes, contract: Contract) -> bytes:
    """Every other layout's engine is the bare plan."""
    if not contract.tensors.ultralytics_metadata:
        return plan
    header = json.dumps(metadata(contract)).encode()
    return len(header).to_bytes(_LENGTH, "little") + header + plan


def bare_plan(engine: bytes, contract: Contract) -> bytes:
    if not contract.tensors.ultralytics_metadata:
        return engine
    return engine[_LENGTH + int.from_bytes(engine[:_LENGTH], "little") :]


def split_engine(data: bytes) -> tuple[dict[str, Any], bytes] | None:
    """The metadata and the plan of an engine that Ultralytics wrote."""
    end = _LENGTH + int.from_bytes(data[:_LENGTH], "little")
    with contextlib.suppress(ValueError, RecursionError):
        if end < len(data) and isinstance(metadata := json.loads(data[_LENGTH:end]), dict) and "names" in metadata:
            return metadata, data[end:]
    return None
