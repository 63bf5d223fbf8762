"""Damage, planted in a finished ONNX file as more nodes. Its metadata stays, so only a measure can tell."""

import numpy as np
import onnx_ir as ir

from tfexport.artifact.onnx_file import OnnxFile
from tfexport.graph.editing import Builder, shape

BOOL, FLOAT = ir.DataType.BOOL, ir.DataType.FLOAT


class Rows:
    """The graph's candidates, column by column."""

    def __init__(self, model, contract):
        self.graph, self.contract, self._output = model.graph, contract, model.graph.outputs[0]
        self.build = Builder(self._output.producer())
        self.columns = [self.build.slice(self._output, 2, it, it + 1) for it in range(shape(self._output)[2])]

    def op(self, kind, *operands, dtype=FLOAT):
        values = [it if isinstance(it, ir.Value) else self.build.constant(it, np.float32) for it in operands]
        return self.build.op(kind, values, dtype=dtype)

    def change(self, index, kind, operand):
        self.columns[index] = self.op(kind, self.columns[index], operand)

    def index(self, name):
        return self.contract.names.index(name) if isinstance(name, str) else name

    def is_class(self, *classes):
        tests = (self.op("Equal", self.columns[5], self.index(it), dtype=BOOL) for it in classes)
        return self.op("Sum", *(self.build.cast(it, FLOAT) for it in tests))

    def in_level(self, index):
        inside = np.zeros((self.contract.anchors, 1))
        inside[self.contract.levels[index].anchors] = 1
        return inside

    def side(self, axis):
        return self.op("Sub", self.columns[2 + axis], self.columns[axis])

    def finish(self):
        joined = self.build.op("Concat", self.columns, shape(self._output), axis=2)
        joined.name, self._output.name = self._output.name, "sound"
        self.graph.outputs[0] = joined


def planted(path, damage, out):
    file = OnnxFile.read(path)
    rows = Rows(model := file.graph(), file.contract)
    damage(rows)
    rows.finish()
    model.graph.sort()
    ir.save(model, out)
    return out


def resized(factor):
    def damage(rows):
        for axis in (0, 1):
            step = rows.op("Mul", rows.side(axis), (1 - factor) / 2)
            rows.change(axis, "Add", step)
            rows.change(2 + axis, "Sub", step)

    return damage


def shifted(pixels, level=None):
    def damage(rows):
        for index in range(4):
            rows.change(index, "Add", pixels * (1 if level is None else rows.in_level(level)))

    return damage


def snapped(pixels):
    def damage(rows):
        rows.columns[:4] = [
            rows.op("Mul", rows.op("Round", rows.op("Div", it, pixels)), pixels) for it in rows.columns[:4]
        ]

    return damage


def transposed(rows):
    rows.columns[:4] = [rows.columns[it] for it in (1, 0, 3, 2)]


def scores_times(factor, *classes):
    def damage(rows):
        chosen = rows.is_class(*classes) if classes else 1
        rows.change(4, "Mul", rows.op("Add", rows.op("Mul", chosen, factor - 1), 1))

    return damage


def scores_rooted(rows):
    rows.change(4, "Pow", 0.5)


def scores_capped(highest):
    return lambda rows: rows.change(4, "Min", highest)


def silenced(level, share=1):
    return lambda rows: rows.change(4, "Mul", 1 - share * rows.in_level(level))


def blind_on_the_right(rows):
    left = rows.op("Less", rows.columns[0], rows.contract.width / 2, dtype=BOOL)
    rows.change(4, "Mul", rows.build.cast(left, FLOAT))


def classes_swapped(one, other):
    def damage(rows):
        direction = rows.op("Sub", rows.is_class(one), rows.is_class(other))
        rows.change(5, "Add", rows.op("Mul", direction, rows.index(other) - rows.index(one)))

    return damage


def classes_off_by_one(rows):
    rows.change(
        5, "Add", rows.op("Sub", 1, rows.op("Mul", rows.is_class(last := len(rows.contract.names) - 1), last + 1))
    )


def colours_reversed(rows):
    uses, build = list((image := rows.graph.inputs[0]).uses()), rows.build
    flipped = build.op("Gather", [image, build.constant([2, 1, 0], np.int64)], shape(image), axis=3)
    for use in uses:
        use.node.replace_input_with(use.idx, flipped)


def keypoints_moved(share):
    def damage(rows):
        for index in range(6, len(rows.columns), rows.contract.head.keypoints[1]):
            rows.change(index, "Add", rows.op("Mul", rows.side(0), share))

    return damage


def keypoint_hidden(rows):
    rows.change(8, "Mul", 0)


def angles_mirrored(rows):
    """The upright box around each stays the same."""
    rows.change(6, "Mul", -1)


def masks_inverted(rows):
    for index in range(6, len(rows.columns)):
        rows.change(index, "Mul", -1)
