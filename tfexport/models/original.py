"""What every family of models supplies, with PyTorch or without it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import Source
from tfexport.core.images import Image
from tfexport.core.options import GraphOptions, Size


class Original(Protocol):
    """The model that an artifact is made from, and checked against."""

    @property
    def source(self) -> Source: ...

    @property
    def trained(self) -> bool: ...

    @property
    def recorded_score(self) -> float | None:
        """Box mAP50-95 or top-1 on its own validation images, from 0 to 100."""

    @property
    def training_size(self) -> Size | None: ...

    @property
    def usual_size(self) -> Size:
        """What to build when no size is asked for."""

    @property
    def size_multiple(self) -> int: ...

    @property
    def keeps_proportions(self) -> bool:
        """Whether it knows objects in their own proportions, so that its input may take the frames' shape."""

    @property
    def head_name(self) -> str:
        """The module that is blamed for a fault in decoding."""

    @property
    def transformer_blocks(self) -> Sequence[str]: ...

    @property
    def notes(self) -> Sequence[str]:
        """What a user should know of how it was opened and converted."""

    def contract(self, options: GraphOptions) -> Contract: ...

    def unmerged(self) -> "Original":
        """The same model, to be traced with the branches of its re-parameterizable blocks apart."""

    def explain(self, contract: Contract, image: Image, output: np.ndarray) -> str | None:
        """A known mistake that would turn the right answer for `image` into `output`."""
