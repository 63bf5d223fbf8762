"""The page for `predict`."""

from tfexport.commands.predict import Predictions
from tfexport.reports.page import UNTRAINED, Page


def predictions_page(run: Predictions) -> Page:
    document = {
        "ok": not run.unreadable,
        "executed": run.executed,
        "trained": run.trained,
        "frames_per_second": run.frames_per_second,
        "unreadable": [error.cause for error in run.unreadable],
        "set_aside": run.set_aside and str(run.set_aside),
        "decoders": run.decoders,
        "encoders": run.encoders,
        "cameras": [{**vars(it), "fault": it.fault and it.fault.cause} for it in run.cameras],
        "results": run.results,
    }
    found = ", ".join(f"{count} {name}" for name, count in run.found.most_common()) or "nothing"
    summary = [f"Found: {found}" if run.trained else f"The model is {UNTRAINED}"]
    summary += [
        f"{it.source}: {it.frames} frames, {it.dropped} dropped, {it.reconnections} reconnections" for it in run.cameras
    ]
    if run.decoders:
        encoded = f". Encoded with {' and '.join(run.encoders)}" if run.encoders else ""
        summary.append(f"Decoded: {', '.join(run.decoders)}{encoded}")
    summary.append(f"Results: {run.folder}" if run.frames else f"Nothing was changed in {run.folder}")
    if run.set_aside:
        summary.append(f"Earlier predictions, of which there was no record, were moved to {run.set_aside}")
    title = f"{run.frames} frames at {run.frames_per_second:.1f} frames per second on {run.executed}"
    return Page(title, summary, [], document)
