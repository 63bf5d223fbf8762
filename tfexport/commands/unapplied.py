"""The options that cannot apply to a file that is already built."""

from collections.abc import Mapping
from typing import Any

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import GraphInfo
from tfexport.core.options import Size


def graph_options(options: Mapping[str, Any], contract: Contract, info: GraphInfo | None) -> list[str]:
    """An option that only repeats what the file is does no harm."""
    nms = contract.nms
    own = {
        **dict.fromkeys(("imgsz", "sizes"), (contract.size,)),
        "letterbox_in_graph": contract.frame is not None,
        "batch": contract.batch,
        "batches": (contract.batch,),
        "precision": contract.precision,
        "precisions": (contract.precision,),
        "optimize": bool(info and info.optimized),
        "skip_rewrites": info.skipped_rewrites if info else (),
        "layout": contract.layout,
        "branch": "one-to-one" if contract.head.nms_free else "one-to-many",
        "nms": nms is not None,
        "agnostic_nms": bool(nms and nms.agnostic),
        **{name: getattr(nms, name, None) for name in ("conf", "iou", "max_det")},
        **dict.fromkeys(("source_size", "calib", "max_loss", "keep_float", "imports")),
        **dict.fromkeys(("qat", "portrait"), False),
    }
    asked = {name: tuple(it) if isinstance(it, list) else it for name, it in options.items()}
    asked |= {name: tuple(map(Size.parse, asked.get(name) or ())) for name in ("imgsz", "sizes")}
    return [name for name, it in own.items() if asked.get(name) not in (None, (), it)]


def engine_options(options: Mapping[str, Any]) -> list[str]:
    names = ("builder", "target", "hardware_compatible", "version_compatible")
    given = [name for name in ("optimization_level", "aux_streams", "workspace") if options.get(name) is not None]
    return [name for name in names if options.get(name) not in (None, False, "auto")] + given


def notes(options: list[str], why: str) -> list[str]:
    return [f"Not applied, since {why}: {', '.join(it.replace('_', ' ') for it in options)}."] if options else []
