"""From the keywords of `tune` to its models, limits and precisions, before any model is loaded."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast, get_args

from tfexport.calib.images import MOST_IMAGES, Images
from tfexport.calib.options import QuantizationOptions, require_points
from tfexport.commands import settings, unapplied
from tfexport.core.errors import BadInput, Unavailable
from tfexport.core.keywords import TuneKeywords
from tfexport.core.options import EIGHT_BITS, GraphOptions, Precision, require_choice
from tfexport.core.quantities import seconds
from tfexport.core.sources import ModelLike, ModelSource
from tfexport.data.datasets import Dataset
from tfexport.engines import limits
from tfexport.engines.toolchain import Toolchain
from tfexport.runtime import gpus
from tfexport.tuning.halves import Half, first


def sources_of(models: ModelLike | Sequence[ModelLike]) -> dict[str, ModelSource]:
    """By names that tell them apart. A model in memory with its processor is a pair, and one model."""
    several = isinstance(models, list) or (isinstance(models, tuple) and isinstance(models[0], str | os.PathLike))
    sources: dict[str, ModelSource] = {}
    for source in map(ModelSource.parse, models if several else [models]):
        sources[f"{source.stem} ({len(sources) + 1})" if source.stem in sources else source.stem] = source
    if not sources:
        raise BadInput("there is nothing to tune.", "Name at least one model.")
    return sources


def limits_of(options: TuneKeywords) -> tuple[float | None, float]:
    """The latency in milliseconds, and the search's time in seconds."""
    latency, limit = options.get("max_latency"), options.get("time_limit")
    require_points(options.get("max_loss"), "points of mAP or of agreement")
    return (
        None if latency is None else round(1e3 * seconds(latency, "--max-latency", "ms", "5ms"), 6),
        math.inf if limit is None else seconds(limit, "--time-limit", "s", "90s, 20m or 2h"),
    )


def toolchain_for(
    options: TuneKeywords, graph: GraphOptions, gpu: gpus.Gpu | None
) -> tuple[Toolchain | None, list[str]]:
    """Without one, ONNX Runtime is timed."""
    if gpu is None:
        return None, unapplied.notes(unapplied.engine_options(options), "no engine is built")
    if isinstance(found := settings.toolchain_or_fault(options, graph), Unavailable):
        return None, [f"No engine, since {found.cause} `tfexport inspect` has the remedy."]
    return found, []


def precisions_for(options: TuneKeywords, toolchain: Toolchain | None, on_gpu: bool) -> Sequence[Precision]:
    """Besides FP16. ONNX Runtime only simulates eight bits, and a CPU has no use for FP16."""
    for precision in (asked := options.get("precisions") or ()):
        require_choice("precision", precision, get_args(Precision))
    if asked:
        return asked
    wanted = options.get("calib") or options.get("qat") or (toolchain and not limits.is_rtx_on_turing(toolchain))
    usual: dict[Precision, object] = {"fp32": not on_gpu, "int8": wanted}
    return [precision for precision, tried in usual.items() if tried]


def quantization_for(
    options: TuneKeywords, precisions: Sequence[Precision], images: Mapping[Half, Dataset]
) -> QuantizationOptions | None:
    """On --calib, or else on the images that choose, but never on those that confirm."""
    found = settings.quantization(cast(Any, {**options, "max_loss": None}), precisions)
    if not found and set(precisions) & set(EIGHT_BITS):
        usual = first(images["choosing"], MOST_IMAGES)
        return QuantizationOptions(
            Images(usual, len(usual.samples)), None, (), False, options.get("device"), bool(options.get("qat"))
        )
    if found and found.shape:
        raise BadInput("a calibration file fits one input size, and tune tries several.", "Give --calib the images.")
    if not (found and isinstance(found.source, Images)):
        return found
    unseen, dataset = {it.path.resolve() for it in images["confirming"].samples}, found.source.dataset
    if not (kept := [it for it in dataset.samples if it.path.resolve() not in unseen]):
        raise BadInput("every image of --calib is needed to confirm the accuracy.", "Give it more, or leave it out.")
    return replace(found, source=Images(replace(dataset, samples=kept), len(kept)))
