"""All that differs between Ultralytics' releases from 8.0 on, and the YOLOv5, v7 and v9 repositories.

A fork may claim any version, so these go by what a class has. The rest of the family imports no name that 8.0 lacks.
"""

import contextlib
import importlib
import inspect
from types import ModuleType
from typing import Any

import ultralytics
from packaging.specifiers import SpecifierSet
from torch import Tensor, nn

from tfexport.core.errors import Unavailable

_CURRENT = ">=8.4.190,<8.5"  # the trainer's and the YAML parser's private parts change from release to release
ULTRALYTICS, YOLOV5 = "ultralytics.nn.tasks", "models.yolo"  # the module that assembles a network, in each family
LAYER_HOMES = ("ultralytics.nn.", "models.")
# These lie among the layers, but load files.
LOADERS = (
    *("models.experimental.attempt_", "models.tf", "ultralytics.nn.text_model"),
    *("ultralytics.nn.autobackend", "ultralytics.nn.autoshape", "ultralytics.nn.backends"),
    *("models.common.AutoShape", "models.common.autoShape", "models.common.DetectMultiBackend"),
)
# The original YOLOv5's layers that Ultralytics kept, with the same parts and the same forward pass.
_KEPT_FROM_YOLOV5 = (
    *("Bottleneck", "BottleneckCSP", "C3", "C3Ghost", "C3x", "Concat", "Conv", "DWConv", "Focus"),
    *("GhostBottleneck", "GhostConv", "SPP", "SPPF"),
)
RENAMED = {
    **{f"models.common.{name}": f"ultralytics.nn.modules.{name}" for name in _KEPT_FROM_YOLOV5},
    **dict.fromkeys(("models.yolo.Model", "models.yolo.DetectionModel"), f"{ULTRALYTICS}.DetectionModel"),
    f"{ULTRALYTICS}.YOLOv10DetectionModel": f"{ULTRALYTICS}.DetectionModel",
    "ultralytics.nn.modules.block.Silence": "torch.nn.modules.linear.Identity",
}
# YOLOv9 trains with auxiliary branches, and its last one predicts.
_LAST_BRANCH = {
    "dfl3": {"cv2": "cv6", "cv3": "cv7", "dfl": "dfl3"},
    "dfl2": {"cv2": "cv4", "cv3": "cv5", "dfl": "dfl2", "cv4": "cv7", "proto": "proto2"},
}


def installed_version() -> str:
    return str(getattr(ultralytics, "__version__", "of unknown version"))


def require_current(job: str, other_way: str) -> None:
    if not SpecifierSet(_CURRENT).contains(installed_version(), prereleases=True):
        raise Unavailable(
            f"{job} needs Ultralytics{_CURRENT}, and {installed_version()} is installed.",
            f"{other_way}, or run `pip install 'ultralytics{_CURRENT}'` in an environment apart from your fork's.",
        )


def assembler(name: str = ULTRALYTICS) -> ModuleType:
    """That of whichever code is active."""
    return importlib.import_module(name)


def construct(tasks: ModuleType, task: str, config: dict[str, Any], channels: int) -> Any:
    kind = model_class(tasks, task)
    quiet = {"verbose": False} if "verbose" in inspect.signature(kind).parameters else {}
    return kind(config, ch=channels, **quiet)


def model_class(tasks: ModuleType, task: str) -> Any:
    if tasks.__name__ == YOLOV5:
        return getattr(tasks, "DetectionModel", None) or tasks.Model
    names = {"segment": "Segmentation", "pose": "Pose", "obb": "OBB", "classify": "Classification"}
    return getattr(tasks, f"{names.get(task, 'Detection')}Model")


def scale_in(file_name: str) -> str:
    """As the s of yolov8s.yaml. The first releases had a file for each scale."""
    return str(getattr(assembler(), "guess_model_scale", lambda _: "")(file_name))


def is_own_transformer(kind: Any) -> bool:
    """Ultralytics' own TransformerBlock, or none."""
    return kind is None or kind.__module__ in ("ultralytics.nn.modules", "ultralytics.nn.modules.transformer")


def fuse(network: Any) -> None:
    network.fuse(**{"verbose": False} if "verbose" in inspect.signature(network.fuse).parameters else {})


def builds_on(kind: type, *names: str) -> bool:
    return any(it.__name__ in names for it in kind.__mro__)


def reset(network: Any) -> None:
    """Undo what validation or an export left in the head, and add what an older release did not save."""
    head = network.model[-1]
    vars(head).update(export=False, xyxy=False, dynamic=False)
    forget_anchors(head)
    for layer in network.modules():
        if isinstance(layer, nn.GELU):
            vars(layer).setdefault("approximate", "none")
    if hasattr(head, "_make_grid"):
        vars(head).setdefault("inplace", True)
        head.grid = [head.anchors.new_zeros(1) for _ in head.anchors]
        if "i" in inspect.signature(head._make_grid).parameters:  # from YOLOv5 6.0 on, it is a cache
            head._buffers.pop("anchor_grid", None)
            head.anchor_grid = list(head.grid)


def prepare_to_trace(network: Any) -> None:
    """On a CPU, a recent SPPF pools each axis apart, which would double its kernels."""
    for layer in network.modules():
        if builds_on(type(layer), "SPPF") and hasattr(layer, "export"):
            layer.export = True


def forget_anchors(head: Any) -> None:
    vars(head).update(shape=None, shapes=[])


def has_branch(head: Any, one_to_one: bool) -> bool:
    """Fusing removes the branch that it does not need, or leaves an Identity in its place."""
    branch = getattr(head, "one2one_cv2" if one_to_one else "cv2", None)
    return isinstance(branch, nn.Module) and any(True for _ in branch.parameters())


def choose_branch(head: Any, one_to_one: bool) -> None:
    vars(head)["nms_free"] = one_to_one
    with contextlib.suppress(AttributeError):  # early in 8.4 it cannot be set, and both branches always run
        head.end2end = one_to_one


def part_name(head: Any, name: str) -> str:
    """Of the part that does for this head's predictions what `name` does for Detect's."""
    if getattr(head, "nms_free", False) and name.startswith("cv"):
        return f"one2one_{name}"
    return next((parts.get(name, name) for sign, parts in _LAST_BRANCH.items() if hasattr(head, sign)), name)


def decoded_rows(head: Any, result: Any) -> tuple[Tensor, bool]:
    """An anchor-free head's [B, channels, anchors], and whether its boxes are corners and not centres and sizes."""
    branch = "one2one" if getattr(head, "nms_free", False) else "one2many"
    if isinstance(result, dict):  # the YOLOv10 authors' fork
        result = result[branch]
    elif getattr(head, "end2end", False) and has_branch(head, True):  # it returns only its best anchors
        return head._inference(result[1][branch]), not hasattr(head, "ne")
    while isinstance(result, tuple | list):
        result = result[-1 if isinstance(result, list) and hasattr(head, "dfl2") else 0]
    return result, False


def prototypes(result: Any) -> Any:
    if isinstance(result[0], tuple):  # from 8.4 on
        return result[0][1]
    return result[1] if isinstance(result[1], Tensor) else result[1][-1]


def scores_by_objectness(head: Any) -> bool:
    """YOLOv7 ignores the class of a model that has only one, since nothing trains it."""
    return head.nc == 1 and (hasattr(head, "include_nms") or hasattr(head, "ia"))
