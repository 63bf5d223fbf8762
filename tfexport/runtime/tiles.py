"""Cutting a large picture into overlapping tiles, so that small objects keep their pixels."""

import itertools
import math
from dataclasses import dataclass
from numbers import Real

from tfexport.artifact.contract import Contract
from tfexport.core.errors import BadInput
from tfexport.core.images import Image
from tfexport.core.keywords import TileKeywords
from tfexport.core.options import Size

Window = tuple[int, int, int, int]  # left, top, right and bottom

_OVERLAP = 0.2
_LEAST_OVERLAP, _MOST_OVERLAP = 0.05, 0.9
_MOST_TILES = 20_000


def view(picture: Image, window: Window) -> Image:
    left, top, right, bottom = window
    return picture[top:bottom, left:right]


@dataclass(frozen=True)
class Tiling:
    size: Size
    overlap: float

    @classmethod
    def of(cls, options: TileKeywords, contract: Contract) -> "Tiling | None":
        tile, size, overlap = options.get("tile"), options.get("tile_size"), options.get("tile_overlap")
        if tile not in (None, True, False):
            raise BadInput(f"tile is {tile!r}.", "Pass tile=True, and any size as tile_size.")
        if not (tile or (tile is None and (size, overlap) != (None, None))):
            return None
        if contract.classifies:
            raise BadInput("a classifier names a whole picture, so it takes no tiles.", "Leave --tile out.")
        if overlap is not None and not (isinstance(overlap, Real) and _LEAST_OVERLAP <= overlap <= _MOST_OVERLAP):
            raise BadInput(
                f"--tile-overlap is {overlap!r}.", f"Use a share of the tile from {_LEAST_OVERLAP} to {_MOST_OVERLAP}."
            )
        own = Size(*contract.input_shape[1:3])
        return cls(own if size is None else Size.parse(size, of_frames=True), _OVERLAP if overlap is None else overlap)

    def __str__(self) -> str:
        return f"tiles of {self.size}" + f" that share {self.overlap:g}" * (self.overlap != _OVERLAP)

    def windows(self, height: int, width: int) -> list[Window]:
        """The tiles, and last the whole picture, in which large objects are found."""
        rows, columns = self._spans(height, self.size.height), self._spans(width, self.size.width)
        if (count := len(rows) * len(columns)) > _MOST_TILES:
            raise BadInput(
                f"a picture of {height}x{width} has {count:,} tiles of {self.size}, past the limit of {_MOST_TILES:,}.",
                "Use a larger --tile-size or a smaller --tile-overlap.",
            )
        tiles = [(left, top, right, bottom) for (top, bottom), (left, right) in itertools.product(rows, columns)]
        return [*tiles, (0, 0, width, height)] if count > 1 else tiles

    def _spans(self, length: int, side: int) -> list[tuple[int, int]]:
        """Evenly spread, so that they overlap by at least the share and none sticks out."""
        if length <= side:
            return [(0, length)]
        steps = math.ceil((length - side) / max(side - int(side * self.overlap), 1))
        starts = ((length - side) * step // steps for step in range(steps + 1))
        return [(start, start + side) for start in starts]
