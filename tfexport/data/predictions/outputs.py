"""What `predict` writes: JSON lines, annotated images and video, and YOLO labels."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from tfexport.core.errors import BadInput
from tfexport.core.files import digest, file_digest, writing
from tfexport.core.images import Image
from tfexport.core.interrupts import uninterrupted
from tfexport.data.frames import Frame, Input
from tfexport.data.predictions.folder import Draft, Folder
from tfexport.data.predictions.names import label_name, label_names, picture_name
from tfexport.data.predictions.record import json_line
from tfexport.data.results import Result
from tfexport.runtime import masks, oriented
from tfexport.runtime.detections import Detections
from tfexport.runtime.drawing import as_picture, draw

if TYPE_CHECKING:
    from tfexport.data.video.encoding import VideoFile

_LONGEST_JPEG_SIDE = 65500


class Outputs:
    def __init__(self, folder: Folder, pictures: bool, labels: bool, keep_results: bool, gpu: int | None) -> None:
        self._folder, self._pictures, self._labels, self._keep_results = folder, pictures, labels, keep_results
        self._gpu, self._numbers = gpu, itertools.count()
        self._videos: dict[Input | None, tuple[Input, VideoFile]] = {}  # files take turns under None
        self.encoders: set[str] = set()
        self.results: list[dict[str, Any]] = []  # this run's lines, if they are kept
        with writing(folder.path):
            names = [picture_name(item) for item in folder.inputs if pictures]
            folder.claim(names + [name for item in folder.inputs if labels for name in label_names(folder.path, item)])

    @uninterrupted()  # a frame's files and its line go together
    def write(self, result: Result) -> None:
        frame, found = result.decoded, result.detections
        item, drafts, line = frame.input, {}, result.as_dict()
        lane = None if isinstance(item.origin, Path) else item
        if lane in self._videos and self._videos[lane][0] is not item:
            self._finish(lane)
        with writing(self._folder.path):
            if self._labels:
                drafts[label_name(item, frame.index)] = self._draft(".txt", _yolo_text(found).encode())
            if self._pictures and item.moving:
                self._add_to_video(lane, frame, found)
            elif self._pictures:
                draw(picture := as_picture(result.image), found)
                drafts[picture_name(item)] = self._draft_picture(item, picture)
            self._folder.add(item, drafts, json_line(line))
        if self._keep_results:
            self.results.append(line)

    @uninterrupted()
    def close(self) -> None:
        """Finish every video, even if one fails."""
        with contextlib.ExitStack() as finishing:
            for lane in self._videos:
                finishing.callback(self._finish, lane)

    def _finish(self, lane: Input | None) -> None:
        item, video = self._videos.pop(lane)
        with self._encoding(item):
            video.close()
        with writing(self._folder.path):
            self._folder.add(item, {picture_name(item): Draft(video.path, file_digest(video.path))})

    def _draft(self, suffix: str, data: bytes) -> Draft:
        (path := self._folder.draft(suffix)).write_bytes(data)
        return Draft(path, digest(data))

    def _draft_picture(self, item: Input, picture: Image) -> Draft:
        suffix = picture_name(item)[-4:]
        if max(picture.shape) > _LONGEST_JPEG_SIDE and suffix == ".jpg":
            raise BadInput(f"{item.origin} is too long for a JPEG picture.", "Pass --no-draw.")
        return self._draft(suffix, cv2.imencode(suffix, picture)[1].tobytes())

    def _add_to_video(self, lane: Input | None, frame: Frame, found: Detections) -> None:
        with self._encoding(frame.input):
            if lane not in self._videos:
                from tfexport.data.video.encoding import VideoFile

                path = self._folder.draft(f".{next(self._numbers)}.mp4")
                self._videos[lane] = frame.input, VideoFile(path, frame, self._gpu)
                self.encoders.add(self._videos[lane][1].encoder)
            video = self._videos[lane][1]
            draw(video.canvas(frame), found)
            video.write(frame)

    @contextlib.contextmanager
    def _encoding(self, item: Input) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadInput(
                f"cannot write the video {self._folder.path / picture_name(item)}: {error}.",
                "Choose a folder with free space, or pass --no-draw.",
            ) from error


def _yolo_text(found: Detections) -> str:
    """Each task's label format, in fractions of the frame. A classifier has none, and gets its confidence."""
    size = np.array(found.frame_size[::-1])
    corners = found.xyxy / np.tile(size, 2)
    rows: Iterable[Any] = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    if found.probabilities is not None:
        rows = found.confidence[:, None]
    elif found.xywhr is not None:
        rows = oriented.corners(found.xywhr) / size
    elif found.mask_patches is not None:
        rows = (masks.as_polygon(*pair) / size for pair in zip(found.mask_patches, found.xyxy, strict=True))
    elif found.keypoints is not None:
        points = found.keypoints / np.append(size, 1)[: found.keypoints.shape[2]]
        rows = map(np.append, rows, points)
    return "".join(
        f"{class_id} {' '.join(f'{number:.6f}' for number in row.ravel().tolist())}\n"
        for class_id, row in zip(found.class_id, rows, strict=True)
    )
