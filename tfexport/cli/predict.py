"""`tfexport predict`."""

import itertools
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from tfexport.cli import flags
from tfexport.cli.terminal import complain, show, working
from tfexport.core.errors import BadInput
from tfexport.core.keywords import PredictKeywords

_FLAGS = flags.Flags(PredictKeywords)
_SOURCES = "Images, videos, folders, globs, addresses, camera indices or .txt lists, after any further artifacts."


@_FLAGS
def predict(
    artifact: flags.Artifact,
    sources: Annotated[list[str], typer.Argument(help=_SOURCES)],
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Find objects in images, videos or cameras' frames."""
    began = time.time()
    with working(as_json) as progress:
        from tfexport.artifact.reading import is_artifact
        from tfexport.commands.predict import write_predictions
        from tfexport.reports.predictions import predictions_page

        others = list(itertools.takewhile(is_artifact, map(Path, sources[:-1])))
        options = _FLAGS.read(given) | {"keep_results": as_json, "progress": progress}
        found = write_predictions([artifact, *others], sources[len(others) :], options, began)
    for error in found.unreadable:
        complain(error)
    show(predictions_page(found), as_json)
    if found.unreadable:
        raise typer.Exit(BadInput.exit_code)
