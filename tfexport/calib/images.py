"""The images that `--calib` names: which are used, and which are kept out to measure on."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

import cv2
import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.core.errors import BadInput
from tfexport.core.files import writing
from tfexport.core.images import Image, image_size
from tfexport.core.prefetch import ahead
from tfexport.core.progress import Progress
from tfexport.data.datasets import Dataset, NoImages, NotADataset, Sample, load_dataset
from tfexport.data.frames import VIDEO_SUFFIXES, Input, Reading
from tfexport.data.reading import read_frames
from tfexport.runtime.planes import as_pixels
from tfexport.runtime.preprocessing import preprocessor_for

MOST_IMAGES = 512
ENOUGH_TO_HOLD_OUT = 200  # with fewer, a hold-out is mostly noise
_MOST_HELD_OUT = 128
_BLOCKS = 4
_SEED = 0
_KINDS = "--calib takes a folder of images, a data.yaml, a COCO JSON file, a video, or a build's .calib.json file."


@dataclass(frozen=True, eq=False)
class Images:
    """Ordered so that any slice is a fair sample of the whole, and can be held out to measure the loss."""

    dataset: Dataset
    found: int
    for_training: bool = False  # which cannot be repeated for each fold

    @property
    def held_out(self) -> Sequence[Sample]:
        """Empty if they are too few, and each block is held out in turn instead."""
        samples = self.dataset.samples
        if self.for_training:
            return samples[: min(_MOST_HELD_OUT, (len(samples) + 2) // 4)]
        return samples[: min(_MOST_HELD_OUT, len(samples) // 2) * (len(samples) >= ENOUGH_TO_HOLD_OUT)]

    @property
    def calibrated(self) -> Sequence[Sample]:
        return self.dataset.samples[len(self.held_out) :]

    @property
    def blocks(self) -> list[Sequence[Sample]]:
        samples = self.calibrated
        count = min(_BLOCKS, len(samples))
        return [samples[len(samples) * index // count : len(samples) * (index + 1) // count] for index in range(count)]

    def spread(self, count: int) -> Dataset:
        """Of those held out, if any are."""
        return replace(self.dataset, samples=spread(self.held_out or self.dataset.samples, count))


def spread(samples: Sequence[Sample], count: int) -> Sequence[Sample]:
    """That many, from all over the set."""
    return samples[:: max(len(samples) // count, 1)][:count]


@dataclass(frozen=True)
class Video:
    path: Path

    def frames(self, channels: int = 3) -> Iterator[Image]:
        def refuse(error: BadInput) -> None:
            raise error

        return (as_pixels(it.picture) for it in read_frames([Input(self.path, PurePath())], Reading(channels), refuse))


ImageSet = Images | Video


def find_images(path: Path, progress: Progress) -> ImageSet:
    """Every image that will be used is decoded once now, so that a damaged one wastes no work."""
    if not path.exists():
        raise BadInput(f"{path} does not exist.", _KINDS)
    if path.is_file() and path.suffix.lower() in VIDEO_SUFFIXES:
        next(Video(path).frames())
        return Video(path)
    try:
        dataset = load_dataset(path, splits=("train", "val", "test"))
    except NoImages as error:
        raise BadInput(f"{path} has no images to calibrate on.", _KINDS) from error
    except NotADataset as error:
        raise BadInput(error.cause, _KINDS) from error
    order = np.random.default_rng(_SEED).permutation(len(dataset.samples))[:MOST_IMAGES]
    samples = [dataset.samples[index] for index in order]
    for done, (_, decoded) in enumerate(ahead(_read, samples, workers=2)):
        progress("Reading the calibration images", done, len(samples))
        decoded.result()
    return Images(replace(dataset, samples=samples), len(dataset.samples))


def as_images(source: ImageSet, contract: Contract, progress: Progress) -> Images:
    """A video's frames are sampled into temporary files, as the network sees them, which last as long as the result.

    They stay in order: neighbouring frames are near copies, so only a stretch of them is fair to keep out.
    """
    if isinstance(source, Images):
        return source
    folder = Path(tempfile.mkdtemp(prefix="tfexport-frames-"))
    try:
        with writing(folder):
            images = _sample_frames(source, contract, folder, progress)
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(images, shutil.rmtree, folder, ignore_errors=True)
    return images


def _sample_frames(video: Video, contract: Contract, folder: Path, progress: Progress) -> Images:
    """A reservoir, since few containers know their length."""
    pixels = np.empty((*contract.input_shape[1:3], 3 if contract.channels == 3 else 1), np.uint8)
    preprocessor, random = preprocessor_for(contract, pixels), np.random.default_rng(_SEED)
    kept: dict[int, int] = {}  # the frame in each file
    for index, frame in enumerate(video.frames(contract.channels)):
        progress("Reading the calibration video", index)
        if (slot := index if index < MOST_IMAGES else int(random.integers(index + 1))) < MOST_IMAGES:
            preprocessor.draw(frame)
            fitted = frame if contract.classifies else pixels  # or its crop would be made twice
            (folder / f"{slot}.png").write_bytes(cv2.imencode(".png", fitted)[1].tobytes())
            kept[slot] = index
    return Images(Dataset([Sample(folder / f"{slot}.png") for slot in sorted(kept, key=kept.__getitem__)]), index + 1)


def _read(sample: Sample) -> None:
    height, width = image_size(sample.path)
    if sample.labels:
        sample.labels(height, width)
