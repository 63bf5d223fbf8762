"""`tfexport build` and `tfexport export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tfexport.cli import arguments as shared
from tfexport.cli.terminal import show, working
from tfexport.options import DEFAULT_MODEL


def build(
    model: Annotated[str, Argument(help=shared.MODEL_HELP)] = DEFAULT_MODEL,
    imgsz: shared.ImageSize = "640",
    batch: shared.Batch = 1,
    fp16: shared.Fp16 = False,
    fp32: shared.Fp32 = False,
    optimize: shared.Optimize = True,
    out: shared.Out = Path("artifacts"),
    data: shared.Data = None,
    imports: shared.Imports = None,
    builder: Annotated[str, Option(help="auto, tensorrt (standard; needs a GPU) or rtx.")] = "auto",
    target: Annotated[str | None, Option(help="GPUs to build for: sm89, sm86,sm89 or portable.")] = None,
    device: shared.Device = None,
    force: shared.Force = False,
    as_json: shared.Json = False,
) -> None:
    """Export a model to ONNX, check it against PyTorch and build a TensorRT engine."""
    with working(as_json) as progress:
        from tfexport import pipeline
        from tfexport.reports.build import build_page

        artifact = pipeline.build(
            model,
            imgsz=imgsz,
            batch=batch,
            precision=shared.precision(fp16, fp32),
            optimize=optimize,
            out=out,
            data=data,
            imports=imports or (),
            builder=builder,
            target=target,
            device=device,
            force=force,
            progress=progress,
        )
    show(build_page(artifact), as_json)


def export(
    model: Annotated[str, Argument(help=shared.MODEL_HELP)],
    imgsz: shared.ImageSize = "640",
    batch: shared.Batch = 1,
    fp16: shared.Fp16 = False,
    fp32: shared.Fp32 = False,
    optimize: shared.Optimize = True,
    out: shared.Out = Path("artifacts"),
    data: shared.Data = None,
    imports: shared.Imports = None,
    force: shared.Force = False,
    as_json: shared.Json = False,
) -> None:
    """Export a model to ONNX and check it against PyTorch. Needs no TensorRT."""
    with working(as_json) as progress:
        from tfexport import pipeline
        from tfexport.reports.build import build_page

        artifact = pipeline.export_onnx(
            model,
            imgsz=imgsz,
            batch=batch,
            precision=shared.precision(fp16, fp32),
            optimize=optimize,
            out=out,
            data=data,
            imports=imports or (),
            force=force,
            progress=progress,
        )
    show(build_page(artifact), as_json)
