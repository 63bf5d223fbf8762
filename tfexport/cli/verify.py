"""`tfexport verify`."""

from typing import Annotated, Any

import typer

from tfexport.cli import flags
from tfexport.cli.terminal import show, working
from tfexport.core.errors import CheckFailed
from tfexport.core.keywords import INPUTS, VerifyKeywords
from tfexport.reports import formats

_FLAGS = flags.Flags(VerifyKeywords)


@_FLAGS
def verify(
    artifact: flags.Artifact,
    against: Annotated[
        str, typer.Option(help="The model or the .onnx file that it must match.", rich_help_panel=INPUTS)
    ],
    reports: flags.Reports = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Check an artifact against its model. Exits 1 if it differs, and says where."""
    reports = reports or []
    with working(as_json) as progress:
        from tfexport.commands import verify as command
        from tfexport.reports.verdict import verdict_page

        formats.require_writable(reports, [artifact, given["data"]])
        drawn = any(report.suffix.lower() == ".html" for report in reports)
        verdict = command.verify(artifact, against, trace_modules=drawn, progress=progress, **_FLAGS.read(given))
        page = verdict_page(verdict)
        formats.write(page, reports)
    show(page, as_json)
    raise typer.Exit(0 if verdict.passed else CheckFailed.exit_code)
