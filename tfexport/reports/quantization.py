"""What a build says about its INT8 or FP8 graph and engine."""

from collections.abc import Iterator

from tfexport.artifact.manifest import EngineRecord, listing
from tfexport.artifact.quantization import Loss, Quantization, Training
from tfexport.reports.page import Picture, Table

_LISTED = 10
_PLOTTED = 30


def quantization_lines(summary: Quantization, precision: str) -> Iterator[str]:
    if summary.from_file:
        yield "Scales from the calibration file. The figures below are those of the build that wrote it."
    layers = _count(len(summary.layers), "layer")
    yield f"{summary.share:.1%} of the multiply-adds are in {precision.upper()}, in {layers}."
    if (coverage := summary.coverage) and coverage.convolutions:
        yield (
            f"Activations in {precision.upper()}: {coverage.activations:.0%}. "
            f"{coverage.fused} of {coverage.convolutions} convolutions read and write it."
        )
    text = f"Calibrated on {_count(summary.images_calibrated, 'image')}"
    if held_out := summary.images_used - summary.images_calibrated:
        text += f", with {held_out} more held out"
    if summary.images_used < summary.images_found:
        text += f": {summary.images_used} were sampled from {summary.images_found}"
    yield f"{text}."
    if summary.unseen_classes:
        yield f"Never found in them, so generated patterns set their ranges: {listing(summary.unseen_classes)}."
    if summary.training:
        yield _training(summary.training)
    if summary.loss:
        yield from _loss_lines(summary.loss, summary.max_loss, summary.images_used == 1)
    else:
        yield f"Accuracy was NOT measured, so the budget was not applied: {summary.not_measured}."
    if summary.loss_before_search:
        yield f"Without the remedies below, the loss was {_points(summary.loss_before_search)}."
    if summary.equalized:
        yield f"Channels equalized before: {', '.join(summary.equalized)}"
    if summary.returned:
        yield f"Returned to FP16: {', '.join(summary.returned)}"
    if summary.pinned:
        yield f"Pinned in FP16: {', '.join(summary.pinned)}"


def engine_lines(engine: EngineRecord, summary: Quantization, precision: str) -> Iterator[str]:
    name = precision.upper()
    if engine.kernels:
        yield f"{name} convolutions and matrix products in that listing: {engine.kernels.eight_bit}"
    if not (engine.kernels and engine.kernels.confirms(summary)):
        yield f"The engine's use of {name} for its {_count(len(summary.layers), 'quantized layer')} is NOT confirmed."
    if engine.kernels and not engine.speed and engine.kernels.will_not_pay:
        yield (
            f"{name} will probably NOT be faster than FP16 with this builder: {engine.kernels.eight_bit_unfused} of "
            "those write floats, which a second kernel quantizes. Prefer --fp16, or let `tfexport tune` time both."
        )
    if engine.not_timed:
        yield f"Its speed against FP16 is UNKNOWN, because the timing failed: {engine.not_timed}."
        return
    if not (speed := engine.speed):
        yield "Not timed against FP16, which is often faster for small models. A build on its GPU times both."
        return
    timing = f"{speed.milliseconds:.3g} ms against FP16's {speed.fp16_milliseconds:.3g} ms"
    if speed.slower:
        yield f"{name} is SLOWER than FP16 on this GPU: {timing}. Use --fp16."
    else:
        yield f"{name} takes {timing} on this GPU."


def sensitivity_tables(summary: Quantization | None, precision: str) -> list[Table]:
    if not (summary and summary.sensitivity):
        return []
    rows = [
        [it.layer, f"{it.error:.2%}", f"{it.share:.1%}", precision.upper() if it.layer in summary.layers else "FP16"]
        for it in summary.sensitivity[:_LISTED]
    ]
    note = "Error: relative RMS at the network's last layers, with that layer alone quantized."
    return [Table("The most sensitive layers", ["Layer", "Error", "Multiply-adds", "Built in"], rows, [note])]


def sensitivity_pictures(summary: Quantization | None) -> Iterator[Picture]:
    if summary and summary.sensitivity:
        from tfexport.reports import plots

        shown = summary.sensitivity[:_PLOTTED]
        errors = {it.layer + " (FP16)" * (it.layer in summary.returned): 100 * it.error for it in shown}
        caption = f"The {len(shown)} most sensitive of {len(summary.sensitivity)} layers, each quantized alone."
        yield plots.bars(caption, errors, "relative error at the network's last layers, %")


def _loss_lines(loss: Loss, max_loss: float, alone: bool) -> Iterator[str]:
    verdict = "within" if loss.points <= max_loss else "over, but not clearly over,"
    title = "Agreement" if loss.of == "boxes" else f"Agreement on {loss.of}, which lose more than boxes,"
    yield f"{title} {100 - loss.points:.1f}: a loss of {_points(loss)}, {verdict} the budget of {max_loss:g}."
    accuracy = "" if loss.map is None else f"; mAP {loss.map:.1f} against {loss.reference_map:.1f} in FP32"
    yield f"Score ratio {loss.score_ratio:.3f}, largest score drift {loss.score_drift:.2f}{accuracy}."
    how = "held-out images" if loss.folds == 1 else f"images, by {loss.folds}-fold cross-validation"
    how = "image: the one that was calibrated on, which flatters it" if alone else how
    yield f"Measured on {loss.boxes} boxes in {loss.images} {how}. Simulated by {loss.executed}."


def _training(training: Training) -> str:
    text = f"Trained for {_count(training.steps, 'step')} in {training.seconds:.0f} s on {training.device}"
    if training.kept:
        return f"{text}, which cut the squared error of its results by {1 - training.error_left:.0%}."
    return f"{text}. That did NOT help on the held-out images, and was not kept."


def _points(loss: Loss) -> str:
    return f"{loss.points:.1f} (95% interval {loss.low:.1f} to {loss.high:.1f})"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
