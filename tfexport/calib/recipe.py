"""All that was learnt of a graph's ranges, from which the scales follow for any choice of remedies."""

from dataclasses import dataclass, field

from tfexport.artifact.quantization import LayerScales
from tfexport.calib import scales
from tfexport.calib.formats import NumberFormat
from tfexport.calib.region import Group, Region
from tfexport.calib.remedies import Remedies
from tfexport.calib.simulator import Scales


@dataclass(frozen=True)
class Recipe:
    region: Region
    number_format: NumberFormat
    blocks: scales.Blocks
    narrowed: dict[Group, float] = field(default_factory=dict)
    trained: Scales = field(default_factory=dict)  # by --qat, for the groups that get no remedy
    _known: dict[tuple[Group, bool], Scales] = field(default_factory=dict, init=False)

    def scales(self, remedies: Remedies) -> dict[str, LayerScales]:
        """The layers first, in the graph's order."""
        groups = (it for it in self.region.groups if remedies.get(it) != "float")
        found = {name: it for group in groups for name, it in self._of(group, group in remedies).items()}
        ordered = {it.name: found[it.name] for it in self.region.layers if it.name in found}
        return self.region.without_idle(ordered | found)

    def left_by_equalizing(self, group: Group) -> float:
        """The part of its error, going by the steps that its channels would have."""
        if not (self.number_format.uniform and group.layers):
            return 1
        before, after = (
            sum(scales.rounding_noise(layer, self._of(group, it)[layer.name]) for layer in group.layers)
            for it in (False, True)
        )
        return after / before if before else 1

    def _of(self, group: Group, equalized: bool) -> Scales:
        if (group, equalized) not in self._known:
            choose = scales.equalized if equalized else scales.plain
            chosen = choose(group, self.blocks, self.number_format, self.narrowed.get(group, 1))
            self._known[group, equalized] = {
                name: it if equalized else self.trained.get(name, it) for name, it in chosen.items()
            }
        return self._known[group, equalized]
