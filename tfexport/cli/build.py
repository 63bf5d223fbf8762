"""`tfexport build` and `tfexport export`."""

from pathlib import Path
from typing import Any

from tfexport.cli import flags
from tfexport.cli.terminal import show, working
from tfexport.core.keywords import BuildSetKeywords, ExportSetKeywords
from tfexport.core.options import DEFAULT_MODEL
from tfexport.reports import formats

_BUILD, _EXPORT = flags.Flags(BuildSetKeywords), flags.Flags(ExportSetKeywords)


@_BUILD
def build(
    model: flags.Model = DEFAULT_MODEL, reports: flags.Reports = None, as_json: flags.Json = False, **given: Any
) -> None:
    """Export a model to ONNX, check it against the original and build a TensorRT engine. Repeat --imgsz for a set."""
    _run(model, _BUILD, given, reports or [], as_json)


@_EXPORT
def export(model: flags.Model, reports: flags.Reports = None, as_json: flags.Json = False, **given: Any) -> None:
    """Export a model to ONNX and check it against the original. Needs no TensorRT."""
    _run(model, _EXPORT, given, reports or [], as_json)


def _run(model: str, own: flags.Flags, given: dict[str, Any], reports: list[Path], as_json: bool) -> None:
    with working(as_json) as progress:
        options = own.read(given) | {"sensitivity": bool(reports), "progress": progress}
        formats.require_writable(reports, [Path(model), options.get("data"), options.get("calib")])
        from tfexport.commands.build import write_artifacts
        from tfexport.reports.build import build_page

        artifacts = write_artifacts(model, options, engines=own is _BUILD)
        page = build_page(artifacts)
        formats.require_writable(reports, [path for it in artifacts for path in (it.manifest, it.calibration)])
        formats.write(build_page(artifacts, to_share=True), reports)
    show(page, as_json)
