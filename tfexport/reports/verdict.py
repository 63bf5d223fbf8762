"""The page for `verify`."""

from collections.abc import Iterator
from functools import partial

import cv2

from tfexport.artifact.manifest import listing
from tfexport.commands.verify import Verdict
from tfexport.data.feed import read_frame
from tfexport.parity.agreement import CONFIDENT
from tfexport.reports.page import UNTRAINED, Case, Page, Picture, Table
from tfexport.runtime.drawing import as_picture, draw

_PICTURE_SIDE = 900
_GREEN, _MAGENTA = (90, 230, 90), (255, 130, 255)


def verdict_page(verdict: Verdict) -> Page:
    check = verdict.check
    summary = []
    if verdict.built_from:
        summary.append(
            f"ANOTHER CHECKPOINT: the artifact was built from {verdict.built_from}, and {verdict.against} is not the "
            "same file. The measures below decide."
        )
    if check.failures and check.images:
        summary.append(f"Failed: {'; '.join(it.complaint for it in check.failures)}.")
    summary += [check.cause] if check.cause else []
    notes = list(check.notes)
    if check.unjudged:
        notes.append(f"Unjudged, with fewer than five confident boxes each: {listing(check.unjudged)}.")
    if check.images:
        summary.append(f"{check.images} images. Executed by {check.executed}. Reference: {check.reference}.")
    if not verdict.contract.trained:
        summary.append(f"The model is {UNTRAINED}")
    rows = [
        [it.name, it.reading, it.limit, "" if not it.limit else "ok" if it.passed else "FAILED"]
        for it in check.measures
    ]
    cases = [
        Case(it.name, f"{it.complaint}. {check.cause if check.cause and not it.passed else ''}", not it.passed)
        for it in check.measures
        if it.limit
    ]
    return Page(
        f"{'PASSED' if verdict.passed else 'FAILED'}: {verdict.artifact} against {verdict.against}",
        summary,
        [Table("Parity", ["Measure", "Value", "Limit", "Result"], rows, notes)],
        {
            "ok": verdict.passed,
            "artifact": verdict.artifact,
            "against": verdict.against,
            "built_from_another_file": verdict.built_from,
            "trained": verdict.contract.trained,
            "check": check.model_dump(),
            "worst_images": [example.sample.path.name for example in verdict.worst],
            "module_errors": verdict.module_errors,
        },
        cases,
        partial(_pictures, verdict),
    )


def _pictures(verdict: Verdict) -> Iterator[Picture]:
    from tfexport.reports import plots

    if verdict.module_errors:
        caption = "Error at each module's output on the worst image: the ONNX graph, on the CPU, against PyTorch."
        yield plots.module_errors(caption, verdict.module_errors, verdict.check.module)
    for example in verdict.worst:
        image = as_picture(read_frame(example.sample, verdict.contract))
        scale = _PICTURE_SIDE / max(image.shape[:2])
        size = [max(round(side * scale), 1) for side in image.shape[1::-1]]
        panels = []
        for found, colour in ((example.reference, _GREEN), (example.candidate, _MAGENTA)):
            panel = image.copy()
            draw(panel, found.above(CONFIDENT), colour)
            panels.append(cv2.resize(panel, size, interpolation=cv2.INTER_AREA))
        caption = f"Among the worst: {example.sample.path.name}. PyTorch's boxes in green, the artifact's in magenta."
        yield Picture(
            caption,
            "image/jpeg",
            cv2.imencode(".jpg", cv2.hconcat(panels), [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes(),
        )
