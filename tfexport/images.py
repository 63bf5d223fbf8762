"""Finding and decoding image files."""

import os
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from tfexport.errors import BadInput
from tfexport.files import read_bytes, reading
from tfexport.sources import ultralytics_folder

Image = NDArray[np.uint8]

IMAGE_SUFFIXES = frozenset(
    [".avif", ".bmp", ".heic", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"]
)
_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN", "@eaDir")  # the last: a NAS's thumbnails
_MAX_MEGABYTES = 2047  # OpenCV counts a buffer's bytes in 31 bits


def read_image(path: Path, grey: bool = False) -> Image:
    return decode_image(read_bytes(path, _MAX_MEGABYTES), str(path), grey)


def decode_image(data: bytes, name: str, grey: bool = False) -> Image:
    """Upright 8-bit BGR, or one grey plane."""
    flags = cv2.IMREAD_ANYDEPTH | (cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR)
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error as error:
        if "CV_IO_MAX_IMAGE" in str(error):
            raise BadInput(
                f"{name} has too many pixels: the limit is {_pixel_limit():,}.", "Scale it down, or cut it into tiles."
            ) from error
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError from error
        image = None
    if image is None:
        raise BadInput(f"{name} is damaged, or not an image that OpenCV reads.", "Save it again as JPEG or PNG.")
    if image.dtype == np.uint16 and image.max() >= 1 << 14:
        image = (image // 256).astype(np.uint8)
    if image.dtype != np.uint8:
        # 10-, 12- or 14-bit sensor data, or a dark 16-bit picture: scaled as 16-bit, the former is black.
        raise BadInput(
            f"{name} holds {image.dtype} values up to {image.max()}, so its white level is unknown.",
            "Convert it to 8 bits in the way that the training images were.",
        )
    return np.asarray(image, np.uint8)


def _pixel_limit() -> int:
    """OpenCV holds a header to this before it allocates. The command sets it, since it is read once, on import."""
    return int(os.environ.get("OPENCV_IO_MAX_IMAGE_PIXELS", 2**30))


def find_files(folder: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES, skip: Path | None = None) -> list[Path]:
    """Matching files at any depth, sorted. Hidden entries, such as macOS's `._` twins, are passed over."""
    found: list[Path] = []
    visited = {skip.resolve()} - {folder.resolve()} if skip else set()
    for root, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        real = Path(root).resolve()
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _SYSTEM_FOLDERS)
        found += (Path(root, name) for name in files if not name.startswith("."))
    return sorted(path for path in found if path.suffix.lower() in suffixes)


def _refuse(error: OSError) -> None:
    with reading(Path(error.filename)):
        raise error


def stock_photographs() -> list[Path]:
    """The two photographs that Ultralytics ships."""
    return find_files(ultralytics_folder() / "assets")
