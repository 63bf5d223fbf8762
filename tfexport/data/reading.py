"""The frames of image and video files, in order."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path

from tfexport.core.errors import BadInput
from tfexport.core.images import decode_for_model, image_bytes
from tfexport.core.prefetch import ahead
from tfexport.data.frames import Frame, Input, Reading
from tfexport.runtime.planes import Picture

_DECODERS = min(os.cpu_count() or 1, 6)
_LEAST_LARGE_BYTES = 300_000  # a smaller file is not worth a look at its header


def read_frames(
    inputs: Sequence[Input], reading: Reading, unreadable: Callable[[BadInput], None]
) -> Generator[Frame, None, None]:
    """An input that cannot be read is reported, and the rest go on."""

    def decode(item: Input) -> Iterable[Frame]:
        assert isinstance(item.origin, Path)
        if not item.moving:
            return [Frame(item, decode_picture(image_bytes(item.origin), item.source, reading))]
        from tfexport.data.video.recordings import from_file

        return from_file(item, reading)

    for _, frames in ahead(decode, inputs, _DECODERS):
        try:
            yield from frames.result()
        except BadInput as error:
            unreadable(error)


def decode_picture(data: bytes, name: str, reading: Reading) -> Picture:
    if reading.network and (reading.reduce_jpeg or len(data) >= _LEAST_LARGE_BYTES) and data.startswith(b"\xff\xd8"):
        from tfexport.data.jpeg import decode_jpeg

        if picture := decode_jpeg(data, reading):
            return picture
    return decode_for_model(data, name, reading.channels, reading.pixel_range)
