"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tfexport.errors import BadInput
from tfexport.options import Precision

MODEL_HELP = "A .pt checkpoint, a model .yaml, or an untrained yolo11{n,s,m,l,x}, plain or with -tf or -tf-p5."

ImageSize = Annotated[str, Option("--imgsz", help="640, or 384x640 with the height first.")]
Batch = Annotated[int, Option("--batch", help="Images in each run of the network.")]
Fp16 = Annotated[bool, Option("--fp16", help="Half precision (the default).")]
Fp32 = Annotated[bool, Option("--fp32", help="Full precision.")]
Optimize = Annotated[bool, Option("--optimize/--no-optimize", help="Apply the exact graph rewrites.")]
Out = Annotated[Path, Option("--out", help="The folder to write to.")]
Data = Annotated[Path | None, Option("--data", help="Images to check on: a folder, a data.yaml or a COCO JSON file.")]
Imports = Annotated[
    list[str] | None,
    Option("--import", metavar="MODULE_OR_FILE", help="Your code that defines a checkpoint's classes. Repeatable."),
]
Device = Annotated[str | None, Option("--device", help="A GPU's index, or cpu. By default the first GPU, if any.")]
Artifact = Annotated[Path, Argument(help="An .engine or .onnx file from `tfexport build`.")]
Reports = Annotated[
    list[Path] | None, Option("--report", help="Write a .md, .xml (JUnit), .html or .json report. Repeatable.")
]
Force = Annotated[bool, Option("--force", help="Replace an artifact of this name that came from another file.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]


def precision(fp16: bool, fp32: bool) -> Precision:
    if fp16 and fp32:
        raise BadInput("--fp16 and --fp32 exclude each other.", "Pass one of them.")
    return "fp32" if fp32 else "fp16"
