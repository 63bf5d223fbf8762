"""Boxes, masks, keypoints and labels on a frame."""

import colorsys
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from tfexport.core.images import Image
from tfexport.runtime import masks, oriented

if TYPE_CHECKING:
    from tfexport.runtime.detections import Detections

Colour = tuple[int, int, int]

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


def draw(frame: Image, found: "Detections", names: Sequence[str], colour: Colour | None = None) -> None:
    """Draw on a BGR frame in place: in one colour, or in one for each class."""
    line = max(round(sum(frame.shape[:2]) / 700), 1)
    scale, weight = max(line / 4, 0.4), max(line // 2, 1)
    colours = [colour or _class_colour(class_id) for class_id in found.class_id]
    boxes = found.xyxy.round().astype(int).tolist()
    # Worst first and labels last, so that what matters most ends on top.
    order = range(len(found))[::-1]
    for index in order:
        if found.mask_patches is not None:
            area, inside = frame[masks.window(found.xyxy[index])], found.mask_patches[index]
            area[inside] = area[inside] // 2 + np.array(colours[index], np.uint8) // 2
        if found.keypoints is not None:
            _draw_keypoints(frame, found.keypoints[index], colours[index], line)
        if found.xywhr is not None:
            corners = oriented.corners(found.xywhr[[index]]).round().astype(np.int32)
            cv2.polylines(frame, list(corners), True, colours[index], line, cv2.LINE_AA)
        elif found.probabilities is None:
            cv2.rectangle(frame, boxes[index][:2], boxes[index][2:], colours[index], line)
    for index in order:
        label = f"{' '.join(names[found.class_id[index]].split())} {found.confidence[index]:.2f}"
        (width, height), descent = cv2.getTextSize(label, _FONT, scale, weight)
        left, top = boxes[index][:2] if found.probabilities is None else (0, (index + 1) * (height + descent))
        x, y = max(min(left, frame.shape[1] - width), 0), max(top, height + descent)
        cv2.rectangle(frame, (x, y - height - descent), (x + width, y), colours[index], cv2.FILLED)
        cv2.putText(frame, label, (x, y - descent), _FONT, scale, (0, 0, 0), weight, cv2.LINE_AA)


def _draw_keypoints(frame: Image, keypoints: NDArray[np.float32], colour: Colour, line: int) -> None:
    rounded = keypoints[:, :2].round().astype(int).tolist()
    points = {index: it for index, it in enumerate(rounded) if (keypoints[index, 2:] >= _VISIBLE).all()}
    for chain in _COCO_LIMBS if len(keypoints) == 17 else ():
        for start, end in itertools.pairwise(chain):
            if start in points and end in points:
                cv2.line(frame, points[start], points[end], colour, line, cv2.LINE_AA)
    for point in points.values():
        cv2.circle(frame, point, 2 * line + 1, (0, 0, 0), cv2.FILLED, cv2.LINE_AA)
        cv2.circle(frame, point, 2 * line, colour, cv2.FILLED, cv2.LINE_AA)


def _class_colour(class_id: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb((0.33 + class_id * _HUE_STEP) % 1, 0.65, 255)
    return int(blue), int(green), int(red)
