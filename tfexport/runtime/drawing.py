"""Boxes and labels on a frame."""

import colorsys
from collections.abc import Sequence

import cv2

from tfexport.images import Image
from tfexport.runtime.detections import Detections

Colour = tuple[int, int, int]

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_HUE_STEP = 0.283  # of the hue circle: no two of the first seven classes look alike


def draw(frame: Image, found: Detections, names: Sequence[str], colour: Colour | None = None) -> None:
    """Draw on a BGR frame in place: in one colour, or in one for each class."""
    line = max(round(sum(frame.shape[:2]) / 700), 1)
    scale, weight = max(line / 4, 0.4), max(line // 2, 1)
    # Worst first and labels last, so that what matters most ends on top.
    rows = list(zip(found.xyxy.round().astype(int).tolist(), found.confidence, found.class_id, strict=True))[::-1]
    for (left, top, right, bottom), _, class_id in rows:
        cv2.rectangle(frame, (left, top), (right, bottom), colour or _class_colour(class_id), line)
    for (left, top, _, _), confidence, class_id in rows:
        label = f"{' '.join(names[class_id].split())} {confidence:.2f}"
        (width, height), descent = cv2.getTextSize(label, _FONT, scale, weight)
        x, y = max(min(left, frame.shape[1] - width), 0), max(top, height + descent)
        cv2.rectangle(frame, (x, y - height - descent), (x + width, y), colour or _class_colour(class_id), cv2.FILLED)
        cv2.putText(frame, label, (x, y - descent), _FONT, scale, (0, 0, 0), weight, cv2.LINE_AA)


def _class_colour(class_id: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb((0.33 + class_id * _HUE_STEP) % 1, 0.65, 255)
    return int(blue), int(green), int(red)
