"""The command line that builds an artifact again."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from tfexport.artifact.store import Artifact
from tfexport.core.keywords import TuneKeywords
from tfexport.core.options import GraphOptions
from tfexport.core.sources import ModelSource
from tfexport.engines.toolchain import Toolchain

_AS_GIVEN = ("layout", "branch", "nms", "conf", "iou", "max_det", "agnostic_nms", "device")
_FOR_THE_BUILDER = ("builder", "hardware_compatible", "version_compatible", "workspace")


def build_command(
    source: ModelSource, graph: GraphOptions, toolchain: Toolchain | None, artifact: Artifact, options: TuneKeywords
) -> str:
    """The images are named only if they decided what stays in FP32."""
    model = str(source.path.with_name(source.name) if source.is_yolo_file and source.path else source.path or "MODEL")
    given = {name: options.get(name) for name in (*_AS_GIVEN, *(_FOR_THE_BUILDER if toolchain else ()))}
    chosen = {
        "imgsz": graph.size,
        "batch": graph.batch if graph.batch > 1 else None,
        graph.precision: True,
        "calib": artifact.calibration,
        "no_optimize": not graph.optimize,
        "skip_rewrite": graph.skip_rewrites,
        "optimization_level": toolchain and toolchain.options.optimization_level,
        "aux_streams": toolchain and toolchain.options.aux_streams,
        "data": options.get("data") if artifact.record.onnx.facts.kept_fp32 else None,
        "import": tuple([it] if isinstance(it := options.get("imports") or (), str | Path) else it),
    }
    flags = [word for name, it in {**chosen, **given, "out": artifact.onnx.parent}.items() for word in _words(name, it)]
    return shlex.join(["tfexport", "build" if toolchain else "export", "./" * model.startswith("-") + model, *flags])


def _words(name: str, value: object) -> Iterator[str]:
    for it in value if isinstance(value, tuple) else [value]:
        if it is not None and it is not False:
            yield from [f"--{name.replace('_', '-')}", *[str(it)] * (it is not True)]
