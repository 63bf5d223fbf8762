"""`tfexport tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tfexport.cli import flags
from tfexport.cli.terminal import show, working
from tfexport.core.keywords import TuneKeywords
from tfexport.reports import formats

_FLAGS = flags.Flags(TuneKeywords)
_MODELS = typer.Argument(metavar="MODEL", help="One or more, as for `build`. The loss is counted from the first.")


@_FLAGS
def tune(
    models: Annotated[list[str], _MODELS], reports: flags.Reports = None, as_json: flags.Json = False, **given: Any
) -> None:
    """Measure sizes, precisions, rewrites and builder options on this machine, and write the best artifact."""
    with working(as_json) as progress:
        options = _FLAGS.read(given)
        formats.require_writable(reports or [], [*map(Path, models), options.get("data"), options.get("calib")])
        from tfexport.commands.tune import tune
        from tfexport.reports import tuning

        result = tune(models, progress=progress, **options)
        formats.require_writable(reports or [], [result.artifact.manifest, result.artifact.calibration])
        page = tuning.write_beside_artifact(result)
        formats.write(page, reports or [])
    show(page, as_json)
