"""Writing and reading the `.calib.json` file."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from tfexport.artifact.quantization import Calibration, LayerScales
from tfexport.artifact.stored import parse_stored
from tfexport.core.errors import BadInput
from tfexport.core.files import digest, read_bytes

REMEDY = "Give --calib the images, or the .calib.json file that was built from this checkpoint with these options."
MAX_MEGABYTES = 1024  # after --qat it holds the weights


def checksum(layers: Mapping[str, LayerScales]) -> str:
    """A rebuild has no images to show that the scales are still the measured ones."""
    fields = {name: it.model_dump(exclude_defaults=True) for name, it in layers.items()}
    return digest(json.dumps(fields, sort_keys=True).encode())


def as_bytes(calibration: Calibration) -> bytes:
    """With each list of numbers on one line."""
    text = calibration.model_dump_json(indent=2)
    return re.sub(r"\n +(?=-?\d)|(?<=\d)\n +(?=\])", "", text).encode() + b"\n"


def read_calibration(path: Path) -> Calibration:
    calibration = parse_stored(Calibration, read_bytes(path, MAX_MEGABYTES), str(path), REMEDY)
    if calibration.layers_sha256 != checksum(calibration.layers):
        raise BadInput(f"the scales in {path} were changed after their accuracy was measured.", REMEDY)
    return calibration
