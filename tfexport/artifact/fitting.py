"""A model's contract for the options of one build."""

from collections.abc import Mapping, Sequence
from typing import Any

from tfexport.artifact.contract import IN_GRAPH, Contract, Head, Preprocessing
from tfexport.core.errors import BadInput
from tfexport.core.options import GraphOptions


def contract_for(
    options: GraphOptions,
    model_name: str,
    head: Head,
    preprocessing: Preprocessing,
    names: Mapping[Any, Any] | Sequence[Any] | None,
    channels: int = 3,
    trained: bool = True,
) -> Contract:
    options.size.require_multiple_of(preprocessing.size_multiple)
    _require_suitable(head, preprocessing, options, model_name)
    return Contract(
        layout=options.layout,
        frame=(options.frame.height, options.frame.width) if options.frame else None,
        batch=options.batch,
        height=options.size.height,
        width=options.size.width,
        channels=channels,
        precision=options.precision,
        head=head,
        names=class_names(names, dict(head.channels)["class"]),
        trained=trained,
        preprocessing=preprocessing,
    )


def class_names(names: Mapping[Any, Any] | Sequence[Any] | None, count: int) -> tuple[str, ...]:
    """A class with no name goes by its index."""
    pairs = names.items() if isinstance(names, Mapping) else enumerate(names or ())
    by_index = {str(key): name for key, name in pairs}
    return tuple(str(by_index.get(str(index), index)) for index in range(count))


def _require_suitable(head: Head, preprocessing: Preprocessing, options: GraphOptions, name: str) -> None:
    if head.task != "detect" and (options.nms or options.tensors.boxes_only):
        raise BadInput(
            f"{'--nms' if options.nms else '--layout ' + options.layout} returns plain boxes only, "
            f"and the task of {name} is {head.task}.",
            "Leave it out.",
        )
    if options.frame and preprocessing.resize not in IN_GRAPH:
        how = "is a classifier, whose frames are cropped" if head.task == "classify" else "pads its frames on two sides"
        raise BadInput(f"{name} {how}.", "Leave --letterbox-in-graph out.")
    if not options.tensors.ultralytics_metadata:
        return
    native = "Leave --layout out, and run the artifact with `Detector` or `predict`."
    if head.nms_free and head.queries:
        raise BadInput(f"Ultralytics would run NMS on the boxes of {name}, which takes none.", native)
    usual = Preprocessing.usual(head, options.size)
    if preprocessing.resize != usual.resize:
        raise BadInput(f"Ultralytics would letterbox the frames of {name}, which are stretched.", native)
    if (preprocessing.before_crop, preprocessing.interpolation) != (usual.before_crop, usual.interpolation):
        raise BadInput(
            f"{name} was saved with a Resize or CenterCrop of its own, and Ultralytics gives every exported "
            "classifier its default ones.",
            native,
        )
