"""What a MODEL argument means, and the name that its artifacts get."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tfexport.core.errors import BadInput, Unavailable
from tfexport.core.files import digest, reading, require_file, user_path

BUILT_IN = re.compile(r"yolo11(?P<scale>[nsmlx])(?P<neck>-tf-p5|-tf)?")
_CONFIG = "config.json"
_YAML = (".yaml", ".yml")
_KINDS = (
    "MODEL is a .pt checkpoint, a model .yaml, a Transformers folder, Ultralytics' .onnx file, "
    "or yolo11{n,s,m,l,x} with an optional -tf or -tf-p5."
)

ModelLike = Any  # a path or a built-in name; a module or a pipeline; or a Transformers model with its processor


@dataclass(frozen=True, eq=False)
class ModelSource:
    name: str  # without any folder
    path: Path | None  # None for a built-in model, and for one in memory
    held: Any = None  # a module in memory
    processor: Any = None

    @classmethod
    def parse(cls, model: ModelLike) -> "ModelSource":
        if not isinstance(model, str | os.PathLike):
            return cls._in_memory(model)
        if BUILT_IN.fullmatch(str(model)):
            return cls(str(model), None)
        path = user_path(model)
        suffix = path.suffix.lower()
        with reading(path):
            if path.is_dir():
                return cls._folder(path)
            found = path if path.exists() else _scaled_yaml(path) if suffix in _YAML else None
        if suffix == ".engine":
            raise BadInput(f"{path} is already an engine.", _KINDS)
        if found is None:
            raise BadInput(f"{path} does not exist, and nothing is ever downloaded.", _KINDS)
        require_file(found)
        if suffix == ".safetensors" or path.name in (_CONFIG, "pytorch_model.bin"):
            raise BadInput(f"{path} is only a part of a model.", "Pass the Transformers folder that holds it.")
        return cls(_text(path.name), found)

    @classmethod
    def _folder(cls, path: Path) -> "ModelSource":
        if not (path / _CONFIG).exists():
            raise BadInput(
                f"{path} is a folder with no {_CONFIG}, so it is not a Transformers model.",
                "Pass the checkpoint in it, such as weights/best.pt.",
            )
        path = path.resolve()
        in_the_hubs_cache = path.parent.name == "snapshots"  # as models--facebook--detr-resnet-50/snapshots/<commit>
        return cls(_text(path.parents[1].name.rpartition("--")[2] if in_the_hubs_cache else path.name), path)

    @classmethod
    def _in_memory(cls, model: Any) -> "ModelSource":
        held, processor = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
        if hasattr(type(held), "preprocess") and hasattr(held, "image_processor"):  # a pipeline
            held, processor = held.model, held.image_processor
        if not hasattr(held, "state_dict"):
            raise BadInput(f"a model is a path or a PyTorch module, not {type(held).__name__}.", _KINDS)
        return cls(type(held).__name__, None, held, processor)

    @property
    def is_folder(self) -> bool:
        return self.path is not None and self.path.is_dir()

    @property
    def is_onnx(self) -> bool:
        return self.path is not None and self.path.suffix.lower() == ".onnx" and not self.is_folder

    @property
    def is_yolo_file(self) -> bool:
        """A checkpoint, a model YAML or a built-in model."""
        return self.held is None and not (self.is_folder or self.is_onnx)

    @property
    def is_built_in(self) -> bool:
        return self.path is None and self.held is None

    @property
    def is_checkpoint(self) -> bool:
        return self.is_yolo_file and self.path is not None and self.path.suffix.lower() not in _YAML

    @property
    def stem(self) -> str:
        """The model's part of an artifact's name. Every training run has a best.pt, so add the run."""
        stem = self.name if self.is_folder else Path(self.name).stem
        if self.path is None or not re.fullmatch(r"best|last|checkpoint-\d+", stem):
            return stem
        folder = self.path.parent.resolve()
        run = folder.parent if folder.name == "weights" else folder
        return f"{run.name}-{stem}".lstrip("-.")

    @property
    def origin(self) -> str:
        """Stands for the path in a manifest, without revealing it. A model in memory has only its weights."""
        if self.held is not None:
            return self.weights_sha256[:16]
        place = self.path if self.is_folder else self.path and self.path.parent.resolve() / self.name
        return digest(os.fsencode(place or self.name))[:16]

    @cached_property
    def weights_sha256(self) -> str:
        """Of a model in memory."""
        tensors = (it for it in self.held.state_dict().values() if hasattr(it, "detach"))
        return digest("".join(digest(it.detach().cpu().float().numpy().tobytes()) for it in tensors).encode())


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def ultralytics_folder() -> Path:
    """Where Ultralytics is installed, found without importing it."""
    spec = find_spec("ultralytics")
    if not spec or not spec.origin:
        raise Unavailable("Ultralytics is not installed.", "Install tfexport with its dependencies.")
    return Path(spec.origin).parent


def _scaled_yaml(path: Path) -> Path | None:
    """As in Ultralytics, yolov8s.yaml means yolov8.yaml at scale s: the one beside it, or the stock one."""
    unscaled = path.with_name(re.sub(r"(\d)[nsmlx]", r"\1", path.name, count=1))
    if unscaled.is_file():
        return unscaled
    stock = {file.name: file for file in (ultralytics_folder() / "cfg" / "models").glob("*/*.yaml")}
    return stock.get(str(path)) or stock.get(str(unscaled))
