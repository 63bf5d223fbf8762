"""From the keywords that commands share to what the pipeline takes: graphs, a quantization and a builder."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from tfexport.calib.options import QuantizationOptions, as_globs, quantization_options, require_precision_support
from tfexport.core.errors import BadInput, Unavailable
from tfexport.core.installation.commands import Mismatch
from tfexport.core.keywords import (
    BuilderKeywords,
    BuildSetKeywords,
    EngineKeywords,
    GraphKeywords,
    PipelineKeywords,
    TuneKeywords,
)
from tfexport.core.options import (
    DEFAULT_SIZE,
    EIGHT_BITS,
    BuilderOptions,
    GraphOptions,
    LoadOptions,
    NmsOptions,
    Precision,
    Size,
    SizeLike,
    require_choice,
)
from tfexport.core.progress import silent
from tfexport.core.quantities import size_in_bytes
from tfexport.core.sources import ModelSource
from tfexport.engines.toolchain import Toolchain, choose_toolchain

if TYPE_CHECKING:
    from tfexport.models.original import Original


def graphs(
    options: BuildSetKeywords, usual: Size = DEFAULT_SIZE, size_multiple: int = 32, keeps_proportions: bool = True
) -> list[GraphOptions]:
    """One for each size. The other arguments come from the model, once that is loaded."""
    in_graph, precision, batch = (
        options.get("letterbox_in_graph"),
        options.get("precision", "fp16"),
        options.get("batch"),
    )
    frames: list[Size | None] = [*cameras(options.get("source_size") or (), options.get("portrait"))]
    if in_graph and not frames:
        raise BadInput("--letterbox-in-graph needs the frames' size.", "Add --source-size, such as 1080x1920.")
    found = []
    for size, frame in itertools.product([*map(Size.parse, options.get("imgsz") or ())] or [usual], frames or [None]):
        size.require_multiple_of(size_multiple)
        found.append(
            GraphOptions(
                size.fitted_to(frame, size_multiple) if frame and keeps_proportions else size,
                1 if batch is None else batch,
                precision or "fp16",
                options.get("optimize") is not False,
                layout=options.get("layout") or "native",
                nms=_nms(options),
                branch=options.get("branch"),
                frame=frame if in_graph else None,
                keep_fp32=() if precision in EIGHT_BITS else as_globs(options.get("keep_float") or ()),
                skip_rewrites=_skipped(options),
            )
        )
    return list(dict.fromkeys(found))


def cameras(given: Sequence[SizeLike], portrait: bool | None) -> list[Size]:
    """People name a camera by its width first, so a size that is taller than wide must be meant."""
    sizes = [Size.parse(it, of_frames=True) for it in given]
    tall = next((it for it in sizes if it.height > it.width), None)
    if tall and not portrait:
        raise BadInput(
            f"--source-size {tall} is a portrait camera, since the height comes first.",
            f"For a landscape one, write {tall.width}x{tall.height}. If it is upright, add --portrait.",
        )
    if portrait and not tall:
        raise BadInput(
            "--portrait needs a --source-size that is taller than it is wide.",
            "Write the height first, as in 1920x1080, or leave --portrait out.",
        )
    return sizes


def graphs_for(model: "Original", options: BuildSetKeywords) -> list[GraphOptions]:
    """An ONNX file supplies its fixed batch, and its precision if it holds scales."""
    from tfexport.models.imported.model import ImportedModel

    if isinstance(model, ImportedModel):
        if model.quantized and (options.get("precision") in ("fp32", "fp8") or options.get("calib")):
            raise BadInput(
                f"{model.source.name} holds INT8 scales of its own, which are kept.",
                "Leave the precision and --calib out, or pass the floating-point file.",
            )
        given = options.get("batch")
        options = {**options, "batch": model.fixed_batch if given is None else given}
        options["precision"] = "int8" if model.quantized else options.get("precision", "fp16")
    usual = DEFAULT_SIZE if options.get("imgsz") else model.usual_size
    return graphs(options, usual, model.size_multiple, model.keeps_proportions)


def first_graph(options: BuildSetKeywords, source: ModelSource) -> GraphOptions:
    """Before the model is loaded. The largest batch depends on the size, which may have to come from the model."""
    multiple = 32 if source.is_yolo_file else 1
    return graphs(options if options.get("imgsz") else {**options, "batch": None}, DEFAULT_SIZE, multiple)[0]


def loading(options: PipelineKeywords | TuneKeywords, among_others: bool = False) -> LoadOptions:
    """Other tools run NMS, so by default they get the branch that needs it."""
    native = options.get("layout") in (None, "native")
    return LoadOptions(options.get("imports") or (), options.get("branch"), native, among_others)


def quantization(options: PipelineKeywords, precisions: Collection[Precision]) -> QuantizationOptions | None:
    calib, max_loss, keep_float = options.get("calib"), options.get("max_loss"), options.get("keep_float") or ()
    progress, sensitivity = options.get("progress", silent), bool(options.get("sensitivity"))
    device, qat = options.get("device"), bool(options.get("qat"))
    return quantization_options(precisions, calib, max_loss, keep_float, sensitivity, device, progress, qat)


def with_calibrated_shape(options: BuildSetKeywords, quantization: QuantizationOptions | None) -> BuildSetKeywords:
    """A calibration file fits one input shape, so it supplies what was left out."""
    if not (quantization and quantization.shape):
        return options
    batch, size = quantization.shape
    sizes: Sequence[str] = [str(size)]
    return {**options, "imgsz": options.get("imgsz") or sizes, "batch": options.get("batch", batch)}


def builder_options(options: BuilderKeywords) -> BuilderOptions:
    workspace = None if (given := options.get("workspace")) is None else size_in_bytes(given, "--workspace")
    return BuilderOptions(options.get("optimization_level"), options.get("aux_streams"), workspace)


def toolchain(options: EngineKeywords | TuneKeywords, graph: GraphOptions, optional: bool = False) -> Toolchain | None:
    """None if the engine is `optional`, and is for another tool's layout that nothing here can build."""
    builder, target = options.get("builder") or "auto", cast(EngineKeywords, options).get("target")
    wanted = builder_options(options)
    compatible = bool(options.get("hardware_compatible")), bool(options.get("version_compatible"))
    if graph.tensors.for_other_tool:
        if builder == "rtx":
            raise BadInput(
                f"the consumer of --layout {graph.layout} cannot load a TensorRT-RTX plan.",
                "Leave --builder out. Without standard TensorRT, you get the ONNX file and a command.",
            )
        optional = optional and not (builder != "auto" or target or any(compatible))
        builder = "tensorrt" if builder == "auto" else builder
    try:
        chosen = choose_toolchain(builder, target, options.get("device"))
    except Unavailable as error:
        if not graph.tensors.for_other_tool:
            raise
        if optional:
            return None
        needs = f"--layout {graph.layout} needs standard TensorRT, on the target."
        raise Unavailable(error.cause, f"{needs}\n{error.remedy}" if isinstance(error, Mismatch) else needs) from error
    return require_precision_support(replace(chosen.compatible(*compatible), options=wanted), graph.precision)


def toolchain_or_fault(options: EngineKeywords | TuneKeywords, graph: GraphOptions) -> Toolchain | Unavailable:
    """For a command that can time other runtimes instead, unless a builder was asked for."""
    try:
        chosen = toolchain(options, graph)
    except Unavailable as error:
        if options.get("builder") not in (None, "auto"):
            raise
        return error
    assert chosen
    return chosen


def _skipped(options: PipelineKeywords) -> tuple[str, ...]:
    if names := as_globs(options.get("skip_rewrites") or ()):
        from tfexport.graph.rewrites import rewrites

        for name in names:
            require_choice("rewrite", name, [it.name for it in rewrites(0)])
    return names


def _nms(options: GraphKeywords) -> NmsOptions | None:
    named = {name: options.get(name) for name in ("conf", "iou", "max_det")}
    given: dict[str, Any] = {name: it for name, it in named.items() if it is not None}
    given |= {"agnostic": True} if options.get("agnostic_nms") else {}
    if given and not options.get("nms"):
        raise BadInput(
            "--conf, --iou, --max-det and --agnostic-nms are for NMS in the graph.",
            "Add --nms, or pass them to `predict` or `Detector` instead.",
        )
    return NmsOptions(**given) if options.get("nms") else None
