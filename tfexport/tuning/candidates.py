"""One way to build a model, and the input sizes that are worth trying."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tfexport.core.images import image_size
from tfexport.core.options import BuilderOptions, GraphOptions, Size
from tfexport.data.datasets import Sample
from tfexport.models.original import Original

_STEP = 0.05  # of the long side, at least
_SMALLEST = 0.25
_LOOKED_AT = 64


@dataclass(frozen=True)
class Candidate:
    model: str
    graph: GraphOptions
    builder: BuilderOptions

    def with_graph(self, **changes: Any) -> "Candidate":
        return replace(self, graph=replace(self.graph, **changes))

    @property
    def pixels(self) -> int:
        return self.graph.size.height * self.graph.size.width

    @property
    def arithmetic(self) -> str:
        """Candidates with the same have the same accuracy, since the rewrites and the builder's options are exact."""
        return f"{self.model} {self.graph.size} {self.graph.precision.upper()}"

    @property
    def graph_name(self) -> str:
        skipped = f", without {' and '.join(self.graph.skip_rewrites)}" if self.graph.skip_rewrites else ""
        return self.arithmetic + (skipped if self.graph.optimize else ", no rewrites")

    def __str__(self) -> str:
        settings = {"level": self.builder.optimization_level, "streams": self.builder.aux_streams}
        return self.graph_name + "".join(f", {name} {it}" for name, it in settings.items() if it is not None)


def typical_frame(samples: Sequence[Sample]) -> Size:
    """The one with the median proportions."""
    sizes = sorted((Size(*image_size(it.path)) for it in samples[:_LOOKED_AT]), key=lambda it: it.width / it.height)
    return sizes[len(sizes) // 2]


def ladders(model: Original, largest: Size, frame: Size) -> list[list[Size]]:
    """Falling sizes of the largest's shape and, if the model allows it, of the frames' shape."""
    multiple, long = model.size_multiple, max(largest.height, largest.width)
    step = multiple * max(round(_STEP * long / multiple), 1)
    shrunk = [
        Size(*(max(round(side * length / long / multiple), 1) * multiple for side in (largest.height, largest.width)))
        for length in range(long, round(_SMALLEST * long) - 1, -step)
    ]
    fitted = [it.fitted_to(frame, multiple) for it in shrunk] if model.keeps_proportions else shrunk
    return [list(it) for it in dict.fromkeys(tuple(dict.fromkeys(sizes)) for sizes in (fitted, shrunk))]
