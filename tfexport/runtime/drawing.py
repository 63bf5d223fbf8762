"""Boxes, masks, keypoints and labels on a frame."""

import colorsys
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tfexport.core.images import Image
from tfexport.runtime import masks, oriented
from tfexport.runtime.planes import Planes

if TYPE_CHECKING:
    from tfexport.runtime.detections import Detections

Colour = tuple[int, int, int]

_BLACK = (0, 0, 0)
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_HUE_STEP = 0.283  # of the hue circle: no two of the first seven classes look alike
_VISIBLE = 0.5
# Chains of COCO's 17 keypoints: the face, the arms through the shoulders, the legs through the hips, the sides.
_COCO_LIMBS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))


def as_picture(frame: Image) -> Image:
    """BGR to draw on, which a BGR frame is itself. Of a multispectral frame, Ultralytics shows the first bands."""
    bands = np.atleast_3d(frame)
    if bands.shape[2] == 1:
        return bands.repeat(3, axis=2)
    return (
        np.dstack([bands, np.zeros_like(bands[..., 0])])
        if bands.shape[2] == 2
        else np.ascontiguousarray(bands[..., :3])
    )


class _Pen:
    """Draws on a BGR frame, or on each of its upright 4:2:0 planes."""

    def __init__(self, frame: Image | Planes, tile_size: tuple[int, int] | None) -> None:
        """Lines and labels suit a tile, or they would bury its small objects."""
        self._frame, self.width = frame, max(round(sum(tile_size or frame.shape[:2]) / 700), 1)

    def _layers(self, colour: Colour) -> Iterator[tuple[Image, int, Any]]:
        """Each with how many of the frame's pixels lie along one of its own, and its share of the colour."""
        if isinstance(it := self._frame, Planes):
            yield from zip((it.y, it.u, it.v), (1, 2, 2), it.colour(colour), strict=True)
        else:
            yield it, 1, colour

    def rectangle(self, xyxy: list[int], colour: Colour, filled: bool = False) -> None:
        for layer, step, ink in self._layers(colour):
            left, top, right, bottom = (it // step for it in xyxy)
            cv2.rectangle(layer, (left, top), (right, bottom), ink, cv2.FILLED if filled else -(-self.width // step))

    def lines(self, points: Any, colour: Colour, closed: bool = False) -> None:
        for layer, step, ink in self._layers(colour):
            cv2.polylines(layer, [np.array(points, np.int32) // step], closed, ink, -(-self.width // step), cv2.LINE_AA)

    def dot(self, x: int, y: int, radius: int, colour: Colour) -> None:
        for layer, step, ink in self._layers(colour):
            cv2.circle(layer, (x // step, y // step), radius // step, ink, cv2.FILLED, cv2.LINE_AA)

    def tint(self, xyxy: NDArray[np.float32], mask: masks.Patch, colour: Colour) -> None:
        rows, columns = masks.window(xyxy)
        for layer, step, ink in self._layers(colour):
            inside = mask[-rows.start % step :: step, -columns.start % step :: step]
            area = layer[-(-rows.start // step) :, -(-columns.start // step) :][: len(inside), : inside.shape[1]]
            area[inside] = area[inside] // 2 + np.array(ink, np.uint8) // 2

    def label(self, text: str, left: int, top: int, colour: Colour, line: int = 0) -> None:
        scale, weight = max(self.width / 4, 0.4), max(self.width // 2, 1)
        (width, height), descent = cv2.getTextSize(text, _FONT, scale, weight)
        x, y = max(min(left, self._frame.shape[1] - width), 0), max(top, (line + 1) * (height + descent))
        self.rectangle([x, y - height - descent, x + width, y], colour, filled=True)
        layer, _, ink = next(self._layers(_BLACK))
        cv2.putText(layer, text, (x, y - descent), _FONT, scale, ink, weight, cv2.LINE_AA)


def draw(frame: Image | Planes, found: "Detections", colour: Colour | None = None) -> None:
    """Draw in place: in one colour, or in one for each class."""
    pen, colours = (
        _Pen(frame, found.tile_size),
        [colour or _class_colour(class_id) for class_id in found.class_id.tolist()],
    )
    boxes = found.xyxy.round().astype(int).tolist()
    # Worst first and labels last, so that what matters most ends on top.
    order = range(len(found))[::-1]
    for index in order:
        if found.mask_patches is not None:
            pen.tint(found.xyxy[index], found.mask_patches[index], colours[index])
        if found.keypoints is not None:
            _draw_keypoints(pen, found.keypoints[index], colours[index])
        if found.xywhr is not None:
            pen.lines(oriented.corners(found.xywhr[[index]])[0].round(), colours[index], closed=True)
        elif found.probabilities is None:
            pen.rectangle(boxes[index], colours[index])
    for index in order:
        text = f"{' '.join(found.names[found.class_id[index]].split())} {found.confidence[index]:.2f}"
        pen.label(text, boxes[index][0], boxes[index][1], colours[index], 0 if found.probabilities is None else index)


def _draw_keypoints(pen: _Pen, keypoints: NDArray[np.float32], colour: Colour) -> None:
    rounded = keypoints[:, :2].round().astype(int).tolist()
    points = {index: it for index, it in enumerate(rounded) if (keypoints[index, 2:] >= _VISIBLE).all()}
    for chain in _COCO_LIMBS if len(keypoints) == 17 else ():
        for start, end in itertools.pairwise(chain):
            if start in points and end in points:
                pen.lines([points[start], points[end]], colour)
    for x, y in points.values():
        pen.dot(x, y, 2 * pen.width + 1, _BLACK)
        pen.dot(x, y, 2 * pen.width, colour)


def _class_colour(class_id: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb((0.33 + class_id * _HUE_STEP) % 1, 0.65, 255)
    return int(blue), int(green), int(red)
