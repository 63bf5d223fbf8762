import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from tfexport.runtime import antialiasing

SIDES = st.tuples(st.integers(40, 150), st.integers(40, 150))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(SIDES, SIDES, st.sampled_from([1, 3]))
@example((72, 128), (48, 64), 3)
@example((108, 192), (64, 64), 3)
@example((64, 200), (64, 50), 1)
def test_it_is_pillows_filter_even_on_noise(before, after, channels):
    frame = np.random.default_rng(0).integers(0, 256, (*before, channels), np.uint8)
    window = np.zeros((after[0] + 2, after[1] + 2, channels), np.uint8)[1:-1, 1:-1]
    antialiasing.resize(frame, window)
    expected = np.asarray(Image.fromarray(frame.squeeze()).resize(after[::-1], Image.BILINEAR), int)
    errors = np.abs(window.squeeze() - expected)[:, 2:-2]
    assert errors.max() <= 2 and errors.mean() < 0.3
