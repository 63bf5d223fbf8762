"""From an FP16 graph to an eight-bit one, with scales from images or from a calibration file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx

from tfexport.artifact.contract import METADATA_KEY
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.artifact.quantization import CALIBRATION_KIND, Calibration, Quantization
from tfexport.calib import budget, qdq, stored
from tfexport.calib.calibration import calibrate
from tfexport.calib.formats import FORMATS
from tfexport.calib.images import Images, as_images
from tfexport.calib.layers import Reader, find_layers, find_readers
from tfexport.calib.options import QuantizationOptions
from tfexport.calib.region import Region, class_layers, pinned_by
from tfexport.calib.simulator import Scales, Simulator
from tfexport.core.errors import BadInput, CheckFailed
from tfexport.core.options import EIGHT_BITS, EightBit, Precision
from tfexport.core.progress import Progress
from tfexport.data.datasets import Dataset
from tfexport.graph.editing import serialized
from tfexport.runtime.runner import Runner

_CHECKED_IMAGES = 8


@dataclass(frozen=True)
class Quantized:
    onnx: OnnxFile
    summary: Quantization
    file: bytes  # the .calib.json
    dataset: Dataset  # to check it on
    reference: Runner | None = None  # to check it against, if not PyTorch
    images: Images | None = None  # a video's frames last as long as this


def quantize(
    fp16: OnnxFile, precision: Precision, options: QuantizationOptions, data: Dataset, progress: Progress
) -> Quantized:
    """`data` is what the user gave to check on, or else the stock photographs.

    The scales need not suit those, so then the check is made on calibration images. A rebuild has none, so it is
    held to the graph's own arithmetic in FP32.
    """
    assert precision in EIGHT_BITS
    simulator = Simulator(fp16, FORMATS[precision], options.device, progress)
    pinned = pinned_by(options.keep_float, simulator.model, find_layers(simulator.model))
    images = reference = None
    if isinstance(options.source, Calibration):
        calibration = options.source
        _require_fit(calibration, fp16, find_readers(simulator.model), pinned, options.max_loss)
        budget_now = calibration.summary.max_loss if options.max_loss is None else options.max_loss
        summary = calibration.summary.model_copy(update={"from_file": True, "max_loss": budget_now})
        if data.stock:
            reference = simulator.runner(calibration.layers)
            reference.backend = f"its own graph in FP32 ({reference.backend})"
    else:
        floats = [*pinned, *class_layers(simulator.model, len(fp16.contract.names))]
        region = Region(simulator.model, floats, simulator.number_format)
        images = as_images(options.source, fp16.contract, progress)
        scales, summary = calibrate(simulator, region, images, options)
        summary = summary.model_copy(update={"pinned": tuple(pinned)})
        calibration = _record(fp16, precision, scales, summary)
        data = images.spread(_CHECKED_IMAGES) if data.stock else data
    result = _write(simulator, fp16, precision, calibration.layers)
    return Quantized(result, summary, stored.as_bytes(calibration), data, reference, images)


def _record(fp16: OnnxFile, precision: EightBit, scales: Scales, summary: Quantization) -> Calibration:
    contract = fp16.contract
    return Calibration(
        kind=CALIBRATION_KIND,
        format=Calibration.newest_format,
        precision=precision,
        source_sha256=fp16.facts.source_sha256,
        parameters=fp16.facts.parameters,
        input_shape=(contract.batch, contract.height, contract.width, contract.channels),
        merged_blocks=True,
        summary=summary,
        layers_sha256=stored.checksum(scales),
        layers=dict(scales),
    )


def _require_fit(
    calibration: Calibration, fp16: OnnxFile, readers: Sequence[Reader], pinned: Sequence[str], max_loss: float | None
) -> None:
    """`require_quantizable` has compared the input shape."""
    if (calibration.source_sha256, calibration.parameters) != (fp16.facts.source_sha256, fp16.facts.parameters):
        raise BadInput("the calibration file was made for other weights.", stored.REMEDY)
    present = {it.name: it.signature for it in readers}
    if odd := [name for name, it in calibration.layers.items() if present.get(name) != it.signature]:
        raise BadInput(
            f"the calibration file does not fit this graph at {odd[0]}: the export options or versions differ.",
            stored.REMEDY,
        )
    if changed := [name for name in pinned if name in calibration.layers]:
        raise BadInput(
            f"the calibration file has {changed[0]} quantized, and --keep-float would make its measurements untrue.",
            "Give --calib the images.",
        )
    loss = calibration.summary.loss
    if loss and max_loss is not None and budget.clearly_over(loss, max_loss):
        raise CheckFailed(
            f"the calibration file is over --max-loss {max_loss:g}: {budget.describe(loss)}.",
            "Give --calib the images, so that remedies can be chosen for that budget.",
        )


def _write(simulator: Simulator, fp16: OnnxFile, precision: EightBit, scales: Scales) -> OnnxFile:
    model = qdq.quantized(simulator.model, scales, simulator.number_format)
    contract = fp16.contract.model_copy(update={"precision": precision})
    model.metadata_props[METADATA_KEY] = contract.model_dump_json()
    data = serialized(model)
    onnx.checker.check_model(data, full_check=True)
    return replace(fp16, data=data, contract=contract)
