"""Between letterboxed pixels and the input tensor of each layout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfexport.contract import Contract
from tfexport.images import Image


def feed(contract: Contract, pixels: Image) -> dict[str, NDArray[Any]]:
    """The graph's input for a batch of uint8 BGR images."""
    if contract.layout == "native":
        return {contract.input.name: pixels}
    planes = (pixels[..., ::-1] if contract.channels == 3 else pixels).transpose(0, 3, 1, 2)
    return {contract.input.name: np.divide(planes, 255, dtype=np.float32, order="C")}
