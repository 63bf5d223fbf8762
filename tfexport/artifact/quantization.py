"""What is stored about an INT8 or FP8 build: a summary in the manifest, and the file that repeats the build."""

from typing import Annotated, ClassVar, Final, Literal

from pydantic import Field, model_validator

from tfexport.artifact.stored import Stored
from tfexport.core.options import EightBit

CALIBRATION_KIND: Final = "tfexport calibration"

_Half = Annotated[float, Field(ge=-65504, le=65504)]
_PositiveHalf = Annotated[float, Field(gt=0, le=65504)]


class Loss(Stored):
    """What the quantized graph loses against the same graph in FP32, on images kept out of calibration."""

    of: str = "boxes"  # or masks or keypoints, where those lose more
    points: float  # 100 minus agreement
    low: float  # a 95% interval
    high: float
    images: int
    folds: int  # 1 for a plain hold-out
    boxes: int  # the reference's confident ones
    score_ratio: float | None  # None if no box was found again
    score_band: tuple[float, float] = (0.95, 1.05)  # that it must lie in; wider for few boxes
    score_drift: float
    score_scatter: float = 0  # in logits; with the next, what later checks may expect of sound rounding
    overlap_lost: float = 0
    reference_map: float | None = None  # with labels
    map: float | None = None
    executed: str


class Sensitivity(Stored):
    layer: str
    share: float  # of the graph's multiply-adds
    error: float  # relative RMS error at the network's last layers, with this layer alone quantized


class Coverage(Stored):
    """The convolutions that read eight bits, and whose results nothing reads but a quantizer."""

    convolutions: int
    fused: int
    activations: float  # their share of all convolutions' output values


class Training(Stored):
    """What --qat did."""

    steps: int
    seconds: float
    device: str
    error_left: float = 1  # the final error on held-out images, as a share of that before
    kept: bool = False


class Quantization(Stored):
    images_found: int
    images_used: int  # fewer if they were sampled
    images_calibrated: int  # fewer if some were held out
    max_loss: float
    loss: Loss | None
    not_measured: str | None = None  # why there is no loss
    unseen_classes: tuple[str, ...] = ()  # that the model finds in no calibration image
    share: float  # of the graph's multiply-adds
    layers: tuple[str, ...]
    coverage: Coverage | None = None
    training: Training | None = None
    pinned: tuple[str, ...] = ()  # by --keep-float
    returned: tuple[str, ...] = ()  # to FP16, to meet the budget
    equalized: tuple[str, ...] = ()  # likewise, the layers whose input has a gain for each channel
    loss_before_search: Loss | None = None
    sensitivity: tuple[Sensitivity, ...] = ()  # the worst first
    from_file: bool = False  # if so, all of the above is the first build's


class Speed(Stored):
    """The engine and an FP16 engine of the same model, timed in turns on a GPU."""

    milliseconds: float
    fp16_milliseconds: float
    slower: bool  # beyond the noise of the timing


class TrainedWeights(Stored):
    """They take the place of the checkpoint's."""

    rounded: str  # [outputs, inputs, taps] of INT8, in Base64
    steps: tuple[_PositiveHalf, ...]  # these two have one number for each output channel
    bias_change: tuple[_Half, ...]


class LayerScales(Stored):
    """The layer reads `quantize((x * gain + offset) / scale)`. Its weights and bias undo gain and offset.

    A pool or a residual has only a scale.
    """

    signature: str  # the operator and its weights' shape
    scale: _PositiveHalf
    gain: tuple[_PositiveHalf, ...] = ()  # these four have one number for each input channel, or none
    offset: tuple[_Half, ...] = ()
    mean: tuple[_Half, ...] = ()  # of x; it corrects the bias for the rounding of the weights
    drift: tuple[_Half, ...] = ()  # what rounding adds to x on average, which the bias takes out
    trained: TrainedWeights | None = None

    @model_validator(mode="after")
    def _same_lengths(self) -> "LayerScales":
        lengths = {len(it) for it in (self.gain, self.offset, self.drift) if it} | {len(self.mean)}
        if len(lengths) > 1 or len(self.gain) != len(self.offset):
            raise ValueError("gain, offset, mean and drift differ in length")
        return self


class Calibration(Stored):
    """The `.calib.json` file. With the checkpoint, it determines the graph."""

    newest_format: ClassVar[int] = 2  # 1 has only layers, each with gains
    kind: Literal["tfexport calibration"]
    format: int = 1
    precision: EightBit
    source_sha256: str | None
    parameters: int  # tells built-in models apart, which have no file
    input_shape: tuple[int, int, int, int]  # batch, height, width, channels
    merged_blocks: bool = False  # 0.1 left re-parameterizable blocks and their BatchNorm as they were trained
    summary: Quantization
    layers_sha256: str
    layers: dict[str, LayerScales] = Field(min_length=1)
