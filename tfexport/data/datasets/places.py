"""Where the paths in a data.yaml, and in its lists of images, lead."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfexport.core.errors import BadInput
from tfexport.core.files import read_text
from tfexport.core.images import IMAGE_SUFFIXES, find_files
from tfexport.data.datasets.dataset import written_path

_MAX_LIST_MEGABYTES = 256


class Places:
    def __init__(self, yaml: Path, root: str, entries: Sequence[str]) -> None:
        """`root` is the file's `path`, and `entries` are those of all its splits."""
        self._yaml, stated = yaml, written_path(root)
        self.notes: list[str] = []
        # `path` often names a folder on another machine, or one under Ultralytics' datasets folder.
        self._roots = list(dict.fromkeys([yaml.parent / stated, yaml.parent]))
        # Ultralytics reads `path` from the current folder. That is what a project's own file means, unless its
        # dataset lies beside it; a split that is missing there must never be filled from another dataset.
        own = yaml.resolve().is_relative_to(Path.cwd().resolve())
        if own and stated.parts and stated.is_dir() and not any(map(self.find, entries)):
            self._roots.append(stated)
            self.notes.append("The dataset is not beside its data.yaml, so `path` was read from the current folder.")

    def find(self, entry: str) -> Path | None:
        # Roboflow writes ../valid/images for a folder that lies beside the file.
        names = [written_path(it) for it in (entry, re.sub(r"^\.\.[/\\]", "", entry))]
        return next(filter(Path.exists, _candidates(self._roots, names)), None)

    def images_at(self, entry: str) -> list[Path]:
        if (found := self.find(entry)) is None:
            raise BadInput(
                f"{self._yaml} names {entry}, which does not exist (tried {self._roots[0] / written_path(entry)}).",
                "Correct `path` or the split, relative to the file. Nothing is ever downloaded.",
            )
        if found.is_dir():
            return find_files(found)
        return [found] if found.suffix.lower() in IMAGE_SUFFIXES else self._listed(found)

    def _listed(self, listing: Path) -> list[Path]:
        images, roots = [], list(dict.fromkeys([listing.parent, *self._roots]))
        for number, name in listed_names(listing):
            image = written_path(name)
            # CVAT starts each line with data/, a folder that its export does not have.
            names = [image, image.relative_to("data")] if image.parts[:1] == ("data",) else [image]
            found = next(filter(Path.exists, _candidates(roots, names)), None)
            if found is None or image.suffix.lower() not in IMAGE_SUFFIXES:
                raise BadInput(
                    f"{listing}, line {number}: there is no image {name[:200]}.",
                    "List one image on each line, relative to the list.",
                )
            images.append(found)
        return images


def listed_names(listing: Path) -> Iterator[tuple[int, str]]:
    """Each with its line's number."""
    for number, line in enumerate(read_text(listing, _MAX_LIST_MEGABYTES).splitlines(), 1):
        if name := line.strip().strip('"'):  # Windows' "Copy as path" adds quotes
            yield number, name


def _candidates(roots: Sequence[Path], names: Sequence[Path]) -> Iterator[Path]:
    yield from (root / name for root in roots for name in names)
    # A path may be written from a folder above the dataset, as datasets/pets/images is.
    for root in map(Path.resolve, roots):
        above = (parent / names[0] for parent in root.parents)
        yield from (path for path in above if path.is_relative_to(root) and ".." not in path.parts)
