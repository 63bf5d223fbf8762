"""From a model folder, or from the library's own objects, to a model. No code of the folder's is ever run."""

import contextlib
import json
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tfexport.artifact.manifest import Source
from tfexport.core.errors import BadInput, summary
from tfexport.core.files import digest, file_digest, read_bytes
from tfexport.core.sources import ModelSource
from tfexport.models.code.importing import contained
from tfexport.models.code.results import own_copy
from tfexport.models.detr.postprocessing import postprocessing_of
from tfexport.models.detr.preprocessing import preprocessing_of
from tfexport.models.wrapped import WrappedModel

_SAVE = "Save both the model and its image processor there, each with save_pretrained."
_KINDS = "tfexport takes the library's object detectors, such as DETR, RT-DETR and v2, D-FINE and RF-DETR."
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_MAX_MEGABYTES = 16
_LONGEST_REASON = 240
_LOCAL = {"local_files_only": True, "trust_remote_code": False}


def load_folder(source: ModelSource) -> WrappedModel:
    folder = source.path
    assert folder
    _require_own_code(folder)
    with _library() as transformers:
        try:
            network, report = transformers.AutoModelForObjectDetection.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **_LOCAL
            )
            processor = transformers.AutoImageProcessor.from_pretrained(folder, **_LOCAL)
        except Exception as error:  # the library's errors have no common base
            remedy = _KINDS if "Unrecognized" in str(error) or "not recognize" in str(error) else _SAVE
            remedy = "Install the package that it names." if isinstance(error, ImportError) else remedy
            reason = textwrap.shorten(str(error), _LONGEST_REASON)  # its first line may only announce the rest
            raise BadInput(f"Transformers cannot load {folder}: {reason}", remedy) from error
    if missing := sorted(report["missing_keys"]):  # the library fills these with random numbers
        raise BadInput(
            f"{folder} lacks {len(missing)} of the weights that its config.json describes, such as {missing[0]}.",
            "Save the whole detector again, with this release of Transformers.",
        )
    files = sorted(
        it
        for it in folder.iterdir()
        if it.suffix in (".safetensors", ".bin") and it.name.startswith(("model", "pytorch_model"))
    )
    sha256 = digest("".join(map(file_digest, files)).encode())
    return _model(network.eval(), processor, Source(name=source.name, sha256=sha256, origin=source.origin))


def load_object(network: Any, processor: Any, source: Source) -> WrappedModel:
    network = own_copy(network)
    with _library() as transformers:
        network.set_attn_implementation("eager")
        try:
            processor = processor or transformers.AutoImageProcessor.from_pretrained(network.name_or_path, **_LOCAL)
        except Exception as error:
            raise BadInput(
                f"the image processor of this {source.name} is unknown, and says how its frames are prepared.",
                "Pass both as a pair: tfexport.build((model, processor)).",
            ) from error
    return _model(network, processor, source)


def _model(network: Any, processor: Any, source: Source) -> WrappedModel:
    config, processor = network.config, getattr(processor, "image_processor", processor)
    if not type(network).__name__.endswith("ForObjectDetection"):
        raise BadInput(f"{source.name} is a {type(network).__name__}, not a detector of boxes alone.", _KINDS)
    with _library():
        preprocessing, size, keeps_proportions = preprocessing_of(
            processor, network, _size_multiple(config), source.name
        )
        call = postprocessing_of(processor, config, source.name)
    note = (
        "Its processor gives each image a size of its own. A static input cannot, so frames are stretched: "
        "--source-size gives the input your frames' proportions."
    )
    notes = (note,) * (keeps_proportions and preprocessing.resize == "stretch")
    return WrappedModel(network, call, source, preprocessing, config.id2label, size, True, keeps_proportions, notes)


def _size_multiple(config: Any) -> int:
    backbone = getattr(config, "backbone_config", None) or config
    patch = getattr(backbone, "patch_size", 1)
    windows = (patch if isinstance(patch, int) else math.lcm(*patch)) * getattr(backbone, "num_windows", 1)
    return math.lcm(windows, *getattr(config, "feat_strides", ()))


def _require_own_code(folder: Path) -> None:
    """A class of the same name in the library may compute something else."""
    if not any((folder / it).exists() for it in _PROCESSORS):
        raise BadInput(f"{folder} has no {_PROCESSORS[0]}, which says how its frames are prepared.", _SAVE)
    for path in filter(Path.exists, (folder / it for it in ("config.json", *_PROCESSORS))):
        try:
            remote = json.loads(read_bytes(path, _MAX_MEGABYTES)).get("auto_map")
        except (ValueError, AttributeError, RecursionError) as error:
            raise BadInput(f"{path} is not a JSON object: {summary(error)}", _SAVE) from error
        if remote:
            raise BadInput(
                f"{path} asks for code of its own (auto_map), which is never run.",
                "If you trust it, load the model in Python and pass it to tfexport.build.",
            )


@contextlib.contextmanager
def _library() -> Iterator[Any]:
    """Quiet, and with no connection."""
    with contained():
        import transformers

        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        try:
            yield transformers
        finally:
            transformers.logging.set_verbosity(verbosity)
