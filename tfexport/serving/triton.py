"""A Triton model repository: a Python model around Detector, and the bare plan."""

import io
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfexport.artifact import ultralytics_format
from tfexport.artifact.contract import Contract, TensorSpec
from tfexport.core.errors import BadInput
from tfexport.core.files import read_bytes, read_text
from tfexport.core.installation import remedies, wheels
from tfexport.core.installation.commands import requirements_list
from tfexport.serving.contents import SCRIPT, Contents, build_script, describe_engine, plan_guide
from tfexport.serving.payload import Payload

DEFAULT_NAME = "detector"
IMAGE = "image"
DETECTIONS = "detections"

_ROOT = Path(__file__).parents[1]
_X86, _NOT_X86 = (f"platform_machine {test} 'x86_64 AMD64'" for test in ("in", "not in"))
_MODEL_PY = b'''\
"""Triton loads this file. The model's code is in tfexport.zip, beside it."""

import os
import sys

os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(2**28))  # a small request can unpack to gigabytes
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "tfexport.zip"))

from tfexport.serving.triton_model import TritonPythonModel
'''


def contents(payload: Payload, name: str | None) -> Contents:
    name = DEFAULT_NAME if name is None else name
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name):
        raise BadInput(
            f"{name!r} cannot be a model's name, which is part of a URL.",
            "Use up to 100 ASCII letters, digits, - and _, starting with a letter or digit.",
        )
    if payload.contract.channels not in (1, 3):
        raise BadInput(
            f"{payload.name} takes {payload.contract.channels} channels, and an encoded image is colour or grey.",
            "Use a model with three channels or one.",
        )
    version, bare = f"{name}/1/", f"{name}_plan"
    onnx, plan, config = f"{version}model.onnx", f"{bare}/1/model.plan", f"{bare}/config.pbtxt"
    files = {
        **payload.graph_files(version),
        **({f"{version}model.engine": payload.engine_file} if payload.engine_file else {}),
        f"{version}model.py": _MODEL_PY,
        f"{version}tfexport.zip": _own_source(),
        f"{name}/config.pbtxt": _python_config(payload.contract).encode(),
        "requirements.txt": _requirements(payload).encode(),
    }
    if payload.plan:
        files |= {
            plan: payload.plan,
            config: _plan_config(payload.contract).encode(),
            SCRIPT: build_script(payload, onnx, plan),
        }
    else:  # Triton takes every folder for a model, and exits if one has no plan; it passes over files
        waiting = f"{bare}.pbtxt"
        script = build_script(payload, onnx, plan, f"test -e {config} || cp {waiting} {config}")
        files |= {waiting: _plan_config(payload.contract).encode(), SCRIPT: script}

    runs = ["  It runs the ONNX file, on each GPU or, with none, on the CPU."]
    if _needs_new_onnxruntime(payload):
        runs.append("  On a GPU, its ONNX Runtime needs driver 580 or newer. For an older one, package the engine.")
    if payload.engine:
        runs = [
            "  It runs the engine on each GPU or, with none, the ONNX file on the CPU.",
            f"  The engine needs {describe_engine(payload.engine)}.",
        ]
    compatible = payload.plan is not None and payload.engine is not None and payload.engine.version_compatible
    trust = " --backend-config tensorrt,version-compatible=true" * compatible
    guide = [
        "In this folder, on the server:",
        "  pip install -r requirements.txt",
        f"  tritonserver --model-repository .{trust}",  # it hands the path to a shell, where a quote hangs it
        "",
        f"Model {name} takes encoded images and returns named detections as JSON.",
        *runs,
        f"Model {bare} is the network alone, as a TensorRT plan."
        + " The server starts without it." * (not payload.plan),
        "",
        *plan_guide(payload, "triton", onnx, f" --name {name}" * (name != DEFAULT_NAME)),
    ]
    return Contents(files, plan, guide)


def _python_config(contract: Contract) -> str:
    return f"""\
backend: "python"
max_batch_size: {max(32, contract.batch)}
input {{ name: "{IMAGE}" data_type: TYPE_STRING dims: [1] }}
output {{ name: "{DETECTIONS}" data_type: TYPE_STRING dims: [1] }}
dynamic_batching {{}}
# Triton starts one instance on each GPU, or one on the CPU if there is none. To leave the GPUs alone:
# instance_group {{ kind: KIND_CPU }}
{_parameter("names", json.dumps(contract.names))}
"""


def _plan_config(contract: Contract) -> str:
    lines = [
        'platform: "tensorrt_plan"',
        "# The batch is static, so it is part of each shape.",
        "max_batch_size: 0",
        "optimization { cuda { graphs: true } }",
        *_tensors("input", [contract.input]),
        *_tensors("output", contract.outputs),
        _parameter("names", json.dumps(contract.names)),
    ]
    if contract.tensors.ultralytics_metadata:  # its client reads names and size from here
        lines.append(_parameter("metadata", ascii(ultralytics_format.metadata(contract))))
    return "\n".join([*lines, ""])


def _tensors(kind: str, specs: Sequence[TensorSpec]) -> Iterator[str]:
    for name, dtype, shape in specs:
        yield f'{kind} {{ name: "{name}" data_type: TYPE_{dtype.upper().replace("FLOAT", "FP")} dims: {list(shape)} }}'


def _parameter(key: str, value: str) -> str:
    """For printable ASCII, which JSON and protobuf's text format quote alike."""
    return f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(value)} }} }}'


def _own_source() -> bytes:
    """This tfexport, so that the server needs no installed one and runs the code that packaged the model."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(_ROOT.rglob("*.py")):
            undated = zipfile.ZipInfo(f"tfexport/{path.relative_to(_ROOT).as_posix()}")
            undated.external_attr = 0o644 << 16
            archive.writestr(undated, read_bytes(path), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _requirements(payload: Payload) -> str:
    """The server's CUDA is unknown. Wheels for CUDA 12 that bring their own libraries run in either container."""
    listed, engine = read_text(requirements_list("runtime")).splitlines(), payload.engine
    lines = [
        "# For the Python that Triton's Python backend uses.",
        *(line for line in listed if not line.startswith(("#", "tensorrt", "onnxruntime"))),
        "numpy<2; python_version < '3.13'  # releases of that backend built for NumPy 1 fail with 2",
    ]
    if engine:
        release = ".".join(map(str, wheels.release(engine.version)))
        # A standard plan depends on its CUDA, and format 1 did not record that: it came with the plain package.
        unknown = engine.flavour == "tensorrt" and engine.cuda is None
        package = "tensorrt" if unknown else wheels.tensorrt_package(engine.flavour, engine.cuda or 12)
        lines.append(f"{package}=={release}.*; {_X86}")
        if engine.cuda != 12:  # on Arm the wheels are for CUDA 13, and a Jetson has its own TensorRT
            arm = f"{_NOT_X86} and 'tegra' not in platform_release"
            lines.append(f"{wheels.tensorrt_package(engine.flavour, 13)}=={release}.*; {arm}")
        lines.append("onnxruntime>=1.23")
    else:
        releases = ">=1.23" if _needs_new_onnxruntime(payload) else remedies.ONNXRUNTIME_FOR_CUDA_12
        lines += [f"onnxruntime-gpu[cuda,cudnn]{releases}; {_X86}", f"onnxruntime>=1.23; {_NOT_X86}"]
    return "\n".join([*lines, ""])


def _needs_new_onnxruntime(payload: Payload) -> bool:
    """The releases for CUDA 12 all round INT8 wrongly on a CPU."""
    return payload.engine is None and payload.contract.precision == "int8"
