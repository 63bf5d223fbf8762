"""Pre- and post-processing against Ultralytics' own."""

from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ultralytics.data.augment import LetterBox
from ultralytics.utils.nms import non_max_suppression
from ultralytics.utils.ops import scale_boxes

from tfexport.artifact.contract import Head, Preprocessing
from tfexport.runtime.layouts import _rows
from tfexport.runtime.letterbox import Preprocessor
from tfexport.runtime.nms import PostprocessOptions

sides = st.integers(1, 400) | st.sampled_from([32, 64, 96, 128, 192, 288, 384, 480])
sizes = st.sampled_from([(64, 64), (64, 96), (128, 32)])


@settings(derandomize=True, deadline=None, max_examples=300)
@example([(1080, 1920), (720, 1280), (2160, 3840), (3200, 1600), (4480, 630)], (640, 640), 3)
@example([(2160, 3840), (1920, 1080)], (1280, 1280), 1)
@given(st.lists(st.tuples(sides, sides), min_size=1, max_size=3), sizes, st.sampled_from([1, 3]))
def test_letterbox_is_pixel_identical(shapes, size, channels):
    pixels = np.zeros((*size, channels), np.uint8)
    preprocessor, random = Preprocessor(pixels, Preprocessing()), np.random.default_rng(0)
    for shape in shapes:
        frame = random.integers(0, 256, (*shape, channels), np.uint8)
        transform = preprocessor.draw(frame)
        np.testing.assert_array_equal(pixels, LetterBox(size)(image=frame).reshape(pixels.shape))
        boxes = random.uniform(-5, 130, (5, 4)).astype(np.float32)
        np.testing.assert_allclose(transform.to_frame(boxes), scale_boxes(size, boxes.copy(), shape), atol=1e-3)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    seed=st.integers(0, 999),
    count=st.sampled_from([1, 2, 30, 700, 3000]),
    conf=st.sampled_from([0, 0.001, 0.25, 0.9]),
    iou=st.sampled_from([0, 0.30103, 0.70711, 1]),  # whole-pixel boxes meet round thresholds exactly
    classes=st.sampled_from([None, [0], [1, 3]]),
    max_det=st.sampled_from([1, 20, 300]),
    agnostic=st.booleans(),
)
def test_selection_equals_ultralytics(seed, count, conf, iou, classes, max_det, agnostic):
    random = np.random.default_rng(seed)
    boxes = np.vstack([random.integers(100, 300, (2, count)), random.integers(20, 90, (2, count))]) + 0.0
    scores = random.permutation(4 * count).reshape(4, count) / (4 * count)
    prediction = torch.tensor(np.vstack([boxes, scores])[None], dtype=torch.float32)
    candidates, _ = _rows(SimpleNamespace(names="abcd"), prediction[0].numpy())
    found = PostprocessOptions(conf, iou, max_det, agnostic, classes)(
        candidates, Head(kind="Detect", strides=[8], channels=[])
    )
    (expected,) = non_max_suppression(prediction, conf, iou, classes, agnostic, max_det=max_det)
    np.testing.assert_array_equal(found, expected.numpy())
