"""What every kind of dataset is read into."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tfexport.core.files import user_path
from tfexport.core.images import Image
from tfexport.data.labels import Labels


@dataclass(frozen=True)
class Sample:
    path: Path
    labels: Callable[[int, int], Labels] | None = None  # given the image's height and width
    class_id: int | None = None  # of the folder that it lies in, among the dataset's names
    stand_in: bool = False  # not the user's own image, so it need not have the model's bands
    tile: Callable[[], Image] | None = None  # its pixels, if it is only a part of the image


@dataclass(frozen=True)
class Dataset:
    samples: Sequence[Sample]
    names: Sequence[str] = ()  # of the labels' classes, or of a classifier's folders
    stock: bool = False
    named: bool = True  # or the names are only the indices
    notes: Sequence[str] = ()  # on labels that were not found or not used; they are stored, so they hold no path

    @property
    def labelled(self) -> bool:
        return self.samples[0].labels is not None

    def classes_in(self, model_names: Sequence[str]) -> NDArray[np.int64] | None:
        """The model's index for each class of the labels, or None if they are not the model's classes."""
        if self.samples[0].class_id is not None:
            return _by_name(self.names, model_names)  # any folder has subfolders, so their number proves nothing
        ours, theirs = (list(map(_plain, names)) for names in (self.names, model_names))
        index = {name: position for position, name in enumerate(theirs)} if self.named else {}
        if ours != theirs and len(index) == len(theirs) and all(name in index for name in ours):
            return np.array([index[name] for name in ours], np.int64)
        if len(ours) != len(theirs):
            return None
        # Some names differ, so only the order is left to go by, and a shared name in another place disproves it.
        moved = any(name != other and name in index for name, other in zip(ours, theirs, strict=True))
        return None if moved else np.arange(len(ours))


def _by_name(names: Sequence[str], model_names: Sequence[str]) -> NDArray[np.int64] | None:
    exact, plain = defaultdict(list), defaultdict(list)
    for position, name in enumerate(model_names):
        exact[name].append(position)
        plain[_plain(name)].append(position)
    matches = [exact[name] or plain[_plain(name)] for name in names]
    return np.array(matches, np.int64).ravel() if all(len(it) == 1 for it in matches) else None


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def written_path(text: str) -> Path:
    """A path from a file that may have been saved on Windows."""
    return user_path(text.replace("\\", "/"))
