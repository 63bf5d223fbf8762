"""Finding and decoding image files."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tfexport.core.errors import BadInput
from tfexport.core.files import MEGABYTE, read_bytes, reading
from tfexport.core.installation.commands import pip_install
from tfexport.core.options import PixelRange
from tfexport.core.sources import ultralytics_folder

Image = NDArray[np.uint8]

_FORMATS = "avif bmp heic heif jfif jp2 jpeg jpg mpo pgm png ppm tif tiff webp"
IMAGE_SUFFIXES = frozenset(f".{it}" for it in _FORMATS.split())
_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN", "@eaDir")  # the last: a NAS's thumbnails
_MAX_MEGABYTES = 2047  # OpenCV counts a buffer's bytes in 31 bits
MOST_IMAGE_BYTES = _MAX_MEGABYTES * MEGABYTE
_LEAST_LEVELS = 73  # of the 256 that 16 bits are cut to; 14-bit data fills 64, and its faulty pixels a few more


def image_bytes(path: Path) -> bytes:
    return read_bytes(path, _MAX_MEGABYTES)


def read_image(path: Path, grey: bool = False) -> Image:
    return decode_image(image_bytes(path), str(path), grey)


def decode_image(data: bytes, name: str, grey: bool = False) -> Image:
    """Upright 8-bit BGR, or one grey plane."""
    return eight_bits(_decode(data, name, _upright(grey)), name, None)


def image_size(path: Path) -> tuple[int, int]:
    """Height and width, whatever its bands and its depth."""
    height, width = _decode(image_bytes(path), str(path), _upright(grey=True)).shape
    return height, width


def read_for_model(path: Path, channels: int, pixel_range: PixelRange | None = None) -> Image:
    return decode_for_model(image_bytes(path), str(path), channels, pixel_range)


def decode_for_model(data: bytes, name: str, channels: int, pixel_range: PixelRange | None) -> Image:
    """Grey, BGR, or for a multispectral model every band, in the order in which Ultralytics trains on them."""
    image = _decode(
        data, name, _upright(channels == 1) if channels in (1, 3) else cv2.IMREAD_UNCHANGED, bool(pixel_range)
    )
    pages = _further_bands(data, name, image, channels) if data[:2] in (b"II", b"MM") else []
    if pages and channels in (1, 3):
        raise BadInput(
            f"{name} has a band on each of several pages, but the model takes one grey or colour picture.",
            "Use a multispectral model, or save the page that you mean as an image of its own.",
        )
    if len(pages) >= channels:
        raise BadInput(f"{name} has more pages than the model's {channels} bands.", _bands_remedy(channels))
    image = np.dstack([image, *pages]) if pages else image
    require_bands(name, image, channels)
    return eight_bits(image, name, pixel_range)


def require_bands(name: str, image: NDArray[Any], channels: int) -> None:
    """Grey and colour convert into each other, but nothing stands in for a multispectral model's bands."""
    if channels not in (1, 3, bands := np.atleast_3d(image).shape[2]):
        count = "1 band" if bands == 1 else f"{bands} bands"
        raise BadInput(f"{name} has {count}, but the model takes {channels}.", _bands_remedy(channels))


def _bands_remedy(channels: int) -> str:
    return f"Use images like those that it was trained on, such as TIFF files of {channels} pages, one for each band."


def _upright(grey: bool) -> int:
    return cv2.IMREAD_ANYDEPTH | (cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR)


def _decode(data: bytes, name: str, flags: int, raw: bool = False) -> NDArray[Any]:
    if data[4:8] == b"ftyp":
        photograph = _decode_heif(data, name, flags)
        deep = re.search(rb"(?s)pixi.{5}[\x09-\x10]", data[:65536]) and data[8:12] == b"avif"
        if not (deep and (raw or _levels(photograph) < _LEAST_LEVELS)):  # sensor data keeps its own values
            return photograph
    with _decoding(name):
        if (image := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is not None:
            return image
    raise BadInput(f"{name} is damaged, or not an image that OpenCV reads.", "Save it again as JPEG or PNG.")


def _decode_heif(data: bytes, name: str, flags: int) -> NDArray[Any]:
    """OpenCV reads no HEIC, and leaves a rotated AVIF on its side."""
    from PIL import Image, ImageOps

    if data[8:11] == b"hei" or b"heic" in data[16:32]:
        try:
            import_module("pillow_heif").register_heif_opener()
        except ImportError:
            remedy = f"{pip_install('pillow-heif').text}\nOr save it as JPEG."
            raise BadInput(f"{name} is a HEIC image, which needs another package.", remedy) from None
    try:
        with Image.open(io.BytesIO(data)) as image:
            alpha = flags == cv2.IMREAD_UNCHANGED and image.has_transparency_data
            pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGBA" if alpha else "RGB"))
    except (OSError, ValueError, RuntimeError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise BadInput(f"{name} is damaged, too large or not an image.", "Save it again as JPEG or PNG.") from error
    grey = flags == _upright(grey=True)
    return cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA if alpha else cv2.COLOR_RGB2GRAY if grey else cv2.COLOR_RGB2BGR)


def _further_bands(data: bytes, name: str, first: NDArray[Any], most: int) -> list[NDArray[Any]]:
    """A TIFF's later pages, if each is one plane of the first's size. Thumbnails and overviews are not."""
    with _decoding(name):
        pages = cv2.imdecodemulti(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED, range=(1, 1 + most))[1]
        if all(page.shape == first.shape[:2] for page in pages):
            return list(pages)
    return []


@contextlib.contextmanager
def _decoding(name: str) -> Iterator[None]:
    """Report a limit that OpenCV meets. Any other failure only ends the block."""
    try:
        yield
    except cv2.error as error:
        if "CV_IO_MAX_IMAGE" in str(error):
            raise BadInput(
                f"{name} has too many pixels: the limit is {_pixel_limit():,}.", "Scale it down, or cut it into tiles."
            ) from error
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError from error


def eight_bits(image: NDArray[Any], name: str, pixel_range: PixelRange | None) -> Image:
    if image.dtype == np.uint8:
        return image
    if pixel_range:
        black, white = pixel_range
        scaled = (image.astype(np.float32) - black) * (255 / (white - black))
        return np.asarray(np.nan_to_num(scaled).clip(0, 255).round(), np.uint8)
    if image.dtype == np.uint16:
        high: Image = (image >> 8).astype(np.uint8)
        if _levels(high) >= _LEAST_LEVELS or np.array_equal(high, image.astype(np.uint8)):  # or widened from 8 bits
            return high
    # Thermal or 10- to 14-bit sensor data: cut to its high byte, it is a flat picture in which nothing is found.
    low, top = np.percentile(np.nan_to_num(image), [0.1, 99.9], method="nearest")
    raise BadInput(
        f"{name} holds {image.dtype} values, nearly all from {low:g} to {top:g}, so its white level is unknown.",
        "Convert it to 8 bits in the way that the training images were. `predict` can: give it --pixel-range.",
    )


def _levels(image: Image) -> int:
    """How many grey levels it uses. The median leaves out hot and dead pixels."""
    counts = sum(cv2.calcHist([cv2.medianBlur(band, 3)], [0], None, [256], [0, 256]) for band in cv2.split(image))
    return int(np.count_nonzero(counts))


def _pixel_limit() -> int:
    """OpenCV holds a header to this before it allocates. The command sets it, since it is read once, on import."""
    return int(os.environ.get("OPENCV_IO_MAX_IMAGE_PIXELS", 2**30))


def find_files(folder: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES, skip: Path | None = None) -> list[Path]:
    """Matching files at any depth, sorted. Hidden entries, such as macOS's `._` files, are passed over."""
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
    """The two photographs that Ultralytics ships or, since forks delete them, the one of matplotlib."""
    shipped = [path for name in ("bus.jpg", "zidane.jpg") if (path := ultralytics_folder() / "assets" / name).is_file()]
    if shipped:
        return shipped
    from matplotlib import cbook

    return [Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))]
