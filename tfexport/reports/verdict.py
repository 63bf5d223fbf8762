"""The page for `verify`."""

from collections.abc import Iterator
from functools import partial

import cv2

from tfexport.bench.boxes import CONFIDENT
from tfexport.images import read_image
from tfexport.reports.page import UNTRAINED, Case, Page, Picture, Table
from tfexport.runtime.drawing import draw
from tfexport.verifying import Verdict

_PICTURE_SIDE = 900
_GREEN, _MAGENTA = (90, 230, 90), (255, 130, 255)


def verdict_page(verdict: Verdict) -> Page:
    check = verdict.check
    summary = [check.cause] if check.cause else []
    if check.images:
        summary.append(f"{check.images} images. Executed by {check.executed}. Reference: {check.reference}.")
    if not verdict.contract.trained:
        summary.append(f"The model is {UNTRAINED}")
    rows = [
        [it.name, it.reading, it.limit, "" if not it.limit else "ok" if it.passed else "FAILED"]
        for it in check.measures
    ]
    cases = [
        Case(
            it.name, f"{it.reading} ({it.limit}). {check.cause if check.cause and not it.passed else ''}", not it.passed
        )
        for it in check.measures
        if it.limit
    ]
    return Page(
        f"{'PASSED' if verdict.passed else 'FAILED'}: {verdict.artifact} against {verdict.against}",
        summary,
        [Table("Parity", ["Measure", "Value", "Limit", "Result"], rows, check.notes)],
        {
            "ok": verdict.passed,
            "artifact": verdict.artifact,
            "against": verdict.against,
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
        caption = "Error at each module's output on the worst image: the ONNX graph, run in FP32, against PyTorch."
        yield plots.module_errors(caption, verdict.module_errors, verdict.check.module)
    for example in verdict.worst:
        image = read_image(example.sample.path)
        scale = _PICTURE_SIDE / max(image.shape[:2])
        size = [max(round(side * scale), 1) for side in image.shape[1::-1]]
        panels = []
        for found, colour in ((example.reference, _GREEN), (example.candidate, _MAGENTA)):
            panel = image.copy()
            draw(panel, found.above(CONFIDENT), verdict.contract.names, colour)
            panels.append(cv2.resize(panel, size, interpolation=cv2.INTER_AREA))
        caption = f"Among the worst: {example.sample.path.name}. PyTorch's boxes in green, the artifact's in magenta."
        yield Picture(
            caption,
            "image/jpeg",
            cv2.imencode(".jpg", cv2.hconcat(panels), [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes(),
        )
