"""`tfexport build` and `tfexport export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tfexport.cli import arguments as shared
from tfexport.cli.terminal import show, working
from tfexport.options import DEFAULT_MODEL
from tfexport.reports import formats
from tfexport.reports.page import Page

if TYPE_CHECKING:
    from tfexport.store import Artifact


def build(
    model: Annotated[str, Argument(help=shared.MODEL_HELP)] = DEFAULT_MODEL,
    imgsz: shared.ImageSize = "640",
    batch: shared.Batch = 1,
    fp16: shared.Fp16 = False,
    fp32: shared.Fp32 = False,
    int8: shared.Int8 = False,
    fp8: shared.Fp8 = False,
    calib: shared.Calib = None,
    max_loss: shared.MaxLoss = None,
    keep_float: shared.KeepFloat = None,
    optimize: shared.Optimize = True,
    out: shared.Out = Path("artifacts"),
    data: shared.Data = None,
    imports: shared.Imports = None,
    builder: Annotated[str, Option(help="auto, tensorrt (standard; needs a GPU) or rtx.")] = "auto",
    target: Annotated[str | None, Option(help="GPUs to build for: sm89, sm86,sm89 or portable.")] = None,
    device: shared.Device = None,
    force: shared.Force = False,
    reports: shared.Reports = None,
    as_json: shared.Json = False,
) -> None:
    """Export a model to ONNX, check it against PyTorch and build a TensorRT engine."""
    with working(as_json) as progress:
        from tfexport import pipeline

        formats.require_writable(reports or [], [Path(model), data, calib])
        artifact = pipeline.build(
            model,
            imgsz=imgsz,
            batch=batch,
            precision=shared.precision(fp16, fp32, int8, fp8),
            calib=calib,
            max_loss=max_loss,
            keep_float=keep_float or (),
            sensitivity=bool(reports),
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
        page = _report(artifact, reports or [])
    show(page, as_json)


def export(
    model: Annotated[str, Argument(help=shared.MODEL_HELP)],
    imgsz: shared.ImageSize = "640",
    batch: shared.Batch = 1,
    fp16: shared.Fp16 = False,
    fp32: shared.Fp32 = False,
    int8: shared.Int8 = False,
    fp8: shared.Fp8 = False,
    calib: shared.Calib = None,
    max_loss: shared.MaxLoss = None,
    keep_float: shared.KeepFloat = None,
    optimize: shared.Optimize = True,
    out: shared.Out = Path("artifacts"),
    data: shared.Data = None,
    imports: shared.Imports = None,
    force: shared.Force = False,
    reports: shared.Reports = None,
    as_json: shared.Json = False,
) -> None:
    """Export a model to ONNX and check it against PyTorch. Needs no TensorRT."""
    with working(as_json) as progress:
        from tfexport import pipeline

        formats.require_writable(reports or [], [Path(model), data, calib])
        artifact = pipeline.export_onnx(
            model,
            imgsz=imgsz,
            batch=batch,
            precision=shared.precision(fp16, fp32, int8, fp8),
            calib=calib,
            max_loss=max_loss,
            keep_float=keep_float or (),
            sensitivity=bool(reports),
            optimize=optimize,
            out=out,
            data=data,
            imports=imports or (),
            force=force,
            progress=progress,
        )
        page = _report(artifact, reports or [])
    show(page, as_json)


def _report(artifact: "Artifact", reports: list[Path]) -> Page:
    from tfexport.reports.build import build_page

    page = build_page(artifact)
    formats.require_writable(reports, [artifact.manifest, artifact.calibration])
    formats.write(page, reports)
    return page
